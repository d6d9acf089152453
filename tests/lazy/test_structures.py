"""Each structured node against its dense value, and the operations under which its structure survives."""

import pickle

import pytest
import torch

import lazyein as le
from lazyein.lazy import DiagLazyTensor, KroneckerLazyTensor, MatmulLazyTensor, ToeplitzLazyTensor
from lazyein.lazy.block_diag import BlockDiagLazyTensor
from lazyein.lazy.cat import CatLazyTensor
from lazyein.lazy.identity import IdentityLazyTensor
from lazyein.lazy.permutation import PermutationLazyTensor
from lazyein.lazy.scaled import ScaledLazyTensor
from lazyein.lazy.sum import SumLazyTensor
from lazyein.lazy.triangular import TriangularLazyTensor
from lazyein.lazy.zero import ZeroLazyTensor
from lazyein.testing import check_lazy
from tests.support.algebra import DENSE, LAZY
from tests.support.checks import assert_matches, assert_matches_with_gradients, cases, randn
from tests.support.nodes import NODES

# Each takes the constructors, and a function that draws a tensor of a shape.
STRUCTURES = {
    "toeplitz": lambda c, draw: c["toeplitz"](draw(30)),
    "wide toeplitz": lambda c, draw: c["toeplitz"](draw(2, 1, 21), draw(3, 34)),
    "kronecker": lambda c, draw: c["kron"](c["kron"](draw(2, 3, 2), draw(1, 4)), c["toeplitz"](draw(3))),
    "blocks": lambda c, draw: c["blocks"](c["stored"](draw(2, 3, 2)), c["diag"](draw(3))),
    "cat": lambda c, draw: torch.cat([c["diag"](draw(4)), draw(4, 3)], 1),
    "triangle": lambda c, draw: c["stored"](draw(2, 5, 5)).tril(),
    "toeplitz triangle": lambda c, draw: c["toeplitz"](draw(30), draw(30)).triu(),
    "sum": lambda c, draw: c["toeplitz"](draw(5)) * 2 - draw(2, 1, 1) * c["diag"](draw(5)) + draw(5, 5),
    "sparse": lambda c, draw: le.lazify(draw(2, 5, 6).triu().to_sparse()) if c is LAZY else draw(2, 5, 6).triu(),
}


def both(build, dtype):
    def run(constructors):
        generator = torch.Generator().manual_seed(0)

        def draw(*shape):
            if dtype.is_floating_point or dtype.is_complex:
                return torch.randn(shape, dtype=dtype, generator=generator)
            return torch.randint(-(2**30), 2**30, shape, generator=generator).to(dtype)

        return build(constructors, draw)

    return run(LAZY), run(DENSE)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex64, torch.int64], ids=str)
@cases("build", STRUCTURES)
def test_structure_conforms_in_every_kind_of_dtype(build, dtype):
    check_lazy(*both(build, dtype))


@cases("build", STRUCTURES)
def test_structure_is_conjugated_and_widened(build):
    lazy, dense = both(build, torch.complex64)
    assert_matches(lazy.mH, dense.mH)
    assert_matches(lazy.mH @ dense, dense.mH @ dense, 1e-3)
    lazy, dense = both(build, torch.float32)
    assert_matches(lazy.double(), dense.double(), 1e-6)
    assert_matches(lazy.double() @ dense.mT.double(), dense.double() @ dense.mT.double(), 1e-5)


MADE_COMPLEX = {
    "cast": lambda A, z: A.to(z.dtype),
    "conjugate of complex weights": lambda A, z: (A * z).conj(),
}


@cases("change", MADE_COMPLEX)
def test_a_route_survives_becoming_complex(change):
    lazy, dense, _ = NODES["user_products"]()
    z = torch.randn(6, dtype=torch.complex128, requires_grad=True)
    lazy, dense = change(lazy, z), change(dense, z)
    assert lazy._route.is_hidden
    check_lazy(lazy, dense)
    assert_matches(pickle.loads(pickle.dumps(lazy.detach())) @ z, dense @ z)


@cases("build", STRUCTURES)
def test_product_under_torch_func(build):
    lazy, dense = both(build, torch.float64)
    vectors = randn(3, dense.shape[-1])
    assert_matches(torch.vmap(lambda v: lazy @ v)(vectors), torch.vmap(lambda v: dense @ v)(vectors))
    assert_matches(*(torch.func.grad(lambda v, a=a: (a @ v).square().sum())(vectors[0]) for a in (lazy, dense)), 1e-8)


def toeplitz(n=8):
    return le.toeplitz(randn(n))


def stored(*shape):
    return le.lazify(randn(*shape))


SURVIVORS = {
    "sum": (SumLazyTensor, lambda: toeplitz() - randn(8, 8)),
    "sum with a number": (SumLazyTensor, lambda: 1 - toeplitz()),
    "slice of a sum": (SumLazyTensor, lambda: (toeplitz() + le.eye(8))[2:, 2:]),
    "scaling": (ScaledLazyTensor, lambda: randn(3, 1, 1) * toeplitz()),
    "division": (ScaledLazyTensor, lambda: toeplitz() / 3),
    "negation": (ScaledLazyTensor, lambda: -toeplitz()),
    "slice of a Toeplitz": (ToeplitzLazyTensor, lambda: toeplitz()[1::2, 4::2]),
    "transposed Toeplitz": (ToeplitzLazyTensor, lambda: le.toeplitz(randn(3), randn(5)).mT),
    "cast Toeplitz": (ToeplitzLazyTensor, lambda: toeplitz().float()),
    "Toeplitz times Toeplitz": (ToeplitzLazyTensor, lambda: toeplitz() * toeplitz()),
    "diagonal times anything": (DiagLazyTensor, lambda: stored(8, 8) * le.diag(randn(8))),
    "blocks of a Kronecker": (KroneckerLazyTensor, lambda: torch.kron(toeplitz(), randn(2, 3))[2:6, 3:]),
    "one of a batch": (KroneckerLazyTensor, lambda: KroneckerLazyTensor(randn(2, 3, 3), toeplitz())[1].mT),
    "slice of blocks": (BlockDiagLazyTensor, lambda: torch.block_diag(toeplitz(), toeplitz(), toeplitz())[3:12, 5:]),
    "one block": (ToeplitzLazyTensor, lambda: torch.block_diag(stored(2, 2), toeplitz())[2:, 2:]),
    "slice of a cat": (CatLazyTensor, lambda: torch.cat([toeplitz(), toeplitz()])[5:11].mT),
    "triangle": (TriangularLazyTensor, lambda: stored(5, 5).tril().mT[1:, 1:]),
    "identity": (IdentityLazyTensor, lambda: le.eye(5)[1:, 1:].double()),
    "permutation": (PermutationLazyTensor, lambda: le.eye(3)[:, [2, 0, 1]]),
    "zero": (ZeroLazyTensor, lambda: le.eye(5)[:2, 2:].mT),
    "einsum": (MatmulLazyTensor, lambda: torch.einsum("kj,ki->ij", toeplitz(), randn(8, 2))),
}


@cases("case", SURVIVORS)
def test_operation_returns_its_node(case):
    node, build = case
    lazy = build()
    assert isinstance(lazy, node)
    dense = lazy.evaluate()
    assert_matches(lazy @ dense.mT, dense @ dense.mT)


OPERANDS = [2, 0.5, 1j, True, torch.tensor(3), torch.tensor(0.1, dtype=torch.float64), torch.ones(2, 1, 1).half()]
OPERANDS += [torch.arange(1, 5), torch.full((4, 1), 0.3), torch.full((3, 4, 4), 0.7, dtype=torch.float64)]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("operation", [torch.add, torch.sub, torch.mul, torch.div], ids=lambda f: f.__name__)
def test_arithmetic_promotes_and_broadcasts_as_in_torch(operation, dtype):
    column = torch.tensor([4, 3, 1, 2], dtype=dtype)
    lazy, dense = le.toeplitz(column), DENSE["toeplitz"](column)
    for other in OPERANDS:
        if (other is True and operation is torch.sub) or (type(other) is complex and dtype == torch.float16):
            continue  # torch has no such operation
        result, expected = operation(lazy, other), operation(dense, other)
        v = torch.arange(4).to(expected.dtype)
        assert_matches(result, expected)
        assert_matches(result @ v, expected @ v)


@pytest.mark.parametrize(
    "shapes", [[(), ()], [(3,), (2,)], [(3,), (2, 2)], [(2, 2, 3), (3, 2, 1)], [(2, 2, 3), (0, 2)]]
)
def test_kron_follows_torch_at_any_rank(shapes):
    a, b = (randn(*shape, requires_grad=True) for shape in shapes)
    assert_matches_with_gradients(torch.kron(le.lazify(a), b), torch.kron(a, b), [a, b])


def test_block_diag_and_cat_follow_torch():
    parts = [torch.tensor(2), torch.randn(3), randn(2, 0), randn(2, 3)]
    check_lazy(torch.block_diag(*map(le.lazify, parts)), torch.block_diag(*parts))
    parts = [torch.arange(6).view(2, 3), torch.empty(0), randn(0, 3), randn(1, 3)]
    check_lazy(torch.cat([le.lazify(part) for part in parts]), torch.cat(parts))
    with pytest.raises(le.ShapeError):
        torch.cat([stored(2, 3), stored(2, 4)])


def test_blocks_of_one_tensor_multiply_as_a_batch():
    stack = randn(7, 3, 2)
    for blocks in (stack.unbind(), stack[1::2].mT.unbind(), [stack[0], stack[1], stack[3]], [stack[1], stack[0]]):
        check_lazy(torch.block_diag(*map(le.lazify, blocks)), torch.block_diag(*blocks))


@pytest.mark.parametrize("equation", ["ij,jk,kl->li", "ij,jk,kl", "ij,ij,ij->", "ii,jk,kj->i", "ij,ij,jk->ik"])
def test_einsum_follows_torch(equation):
    c, a, b = (randn(*shape, requires_grad=True) for shape in [(4,), (4, 4), (4, 4)])
    result = torch.einsum(equation, le.toeplitz(c), le.lazify(a), b)
    assert_matches_with_gradients(result, torch.einsum(equation, DENSE["toeplitz"](c), a, b), [c, a, b])


@pytest.mark.parametrize("upper", [False, True])
def test_triangle_of_several_panels_ignores_the_other_half(upper):
    a, v = randn(600, 600), randn(600, 2)
    triangle = a.triu() if upper else a.tril()
    assert_matches(TriangularLazyTensor(triangle.where(triangle != 0, torch.nan), upper) @ v, triangle @ v)


LAYOUTS = {
    "coo": lambda a: a.to_sparse(),
    "hybrid": lambda a: a.to_sparse(1),
    "csr": lambda a: a.to_sparse_csr(),
    "csc": lambda a: a.to_sparse_csc(),
    "bsr": lambda a: a.to_sparse_bsr((2, 3)),
    "bsc": lambda a: a.to_sparse_bsc((2, 3)),
}


@pytest.mark.filterwarnings("ignore:Sparse .* beta")
@pytest.mark.parametrize("batch", [(), (2,)])
@cases("convert", LAYOUTS)
def test_sparse_tensor_of_any_layout(convert, batch):
    dense = randn(*batch, 4, 6).triu(3)
    lazy = le.lazify(convert(dense))
    check_lazy(lazy, dense)
    assert_matches(pickle.loads(pickle.dumps(lazy)), dense)


@pytest.mark.filterwarnings("ignore:Sparse .* beta")
@cases("convert", {name: LAYOUTS[name] for name in ("coo", "csr")})
def test_gradient_of_a_sparse_tensor_is_sparse(convert):
    dense, v = randn(4, 6).triu(2), randn(6, requires_grad=True)
    tensor = convert(dense).requires_grad_()
    (le.lazify(tensor) @ v).sum().backward()
    assert tensor.grad.layout != torch.strided
    assert_matches(tensor.grad.to_dense(), (dense != 0) * v.detach())
    (gradient,) = torch.autograd.grad((le.lazify(tensor.detach()) @ v).sum(), v)
    assert_matches(gradient, dense.sum(0))


def test_sparse_tensor_changed_in_place_is_stale():
    tensor = torch.eye(3).to_sparse()
    lazy = le.lazify(tensor)[1:]
    tensor.mul_(2)
    with pytest.raises(le.StaleTensorError):
        lazy.evaluate()


EMPTY = {
    "toeplitz": ((0, 3), lambda: le.toeplitz(randn(0), randn(3))),
    "kronecker": ((6, 0), lambda: torch.kron(stored(2, 0), stored(3, 3))),
    "batch": ((0, 8, 8), lambda: le.toeplitz(randn(0, 8)) + toeplitz()),
    "blocks": ((2, 0), lambda: torch.block_diag(stored(2, 0), stored(0, 0))),
    "triangle": ((0, 0), lambda: stored(0, 0).tril()),
    "sparse": ((3, 4), lambda: le.lazify(torch.zeros(3, 4, dtype=torch.float64).to_sparse())),
}


@cases("case", EMPTY)
def test_structure_with_no_entries(case):
    shape, build = case
    check_lazy(build(), torch.zeros(shape, dtype=torch.float64))


def test_row_past_the_end_of_a_toeplitz_matrix_is_an_error():
    for row in (7, torch.tensor(7), torch.tensor([7])):
        with pytest.raises(IndexError):
            toeplitz(3)[row].evaluate()


def test_diagonal_of_a_kronecker_product_of_rectangles():
    lazy = torch.kron(le.lazify(torch.tensor([[1.0, 2.0]])), le.lazify(torch.tensor([[3.0], [4.0]])))
    assert lazy.diag().tolist() == [3, 8]


def test_elementwise_product_is_exact():
    product = le.lazify(torch.tensor([[2.0, 1.0], [0.0, 2.0]])) @ le.eye(2)
    assert (le.toeplitz(torch.tensor([2.0, 1.0])) * product).evaluate().tolist() == [[4, 1], [0, 4]]


def test_batches_broadcast_forward_and_backward():
    a, b = inputs = [randn(1, 2, 3, 1, requires_grad=True), randn(2, 2, 1, 4, requires_grad=True)]
    v = randn(4, 2)
    for join, dense in ((MatmulLazyTensor, a @ b), (KroneckerLazyTensor, a * b)):
        assert_matches_with_gradients(join(a, b), dense, inputs)
        assert_matches_with_gradients(join(a, b) @ v, dense @ v, inputs)


def test_structure_built_without_gradients_is_a_constant():
    c = randn(6, requires_grad=True)
    with torch.no_grad():
        lazy = (le.toeplitz(c) * c[0].item())[1:4, 1:4].mT
    assert not lazy.evaluate().requires_grad
    assert not (lazy @ randn(3)).requires_grad

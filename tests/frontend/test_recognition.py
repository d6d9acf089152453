"""`le.ein` returns the structure that it recognises, and only where that structure is really there."""

import pytest
import torch

import lazyein as le
from lazyein.lazy import DiagLazyTensor, FormulaLazyTensor, IndexLazyTensor, MatmulLazyTensor
from tests.support.checks import assert_matches, cases, loop, randn, strategies
from tests.support.kernels import dense_gaussian, gaussian

generator = torch.Generator().manual_seed(0)
x, y, A, B, d = (
    torch.randn(shape, dtype=torch.float64, generator=generator) for shape in [(5, 3), (5, 3), (5, 4), (4, 5), (5,)]
)
p, q = torch.tensor([4, 0, 0, -1, 2]), torch.tensor([3, -4, 1, 1, 0])

# All are 5 × 5.
RECOGNISED = {
    "dot": (MatmulLazyTensor, lambda i, j: torch.dot(x[i], y[j])),
    "dot the other way": (MatmulLazyTensor, lambda i, j: torch.dot(x[j], y[i])),
    "sum of a product": (MatmulLazyTensor, lambda i, j: (x[i] * y[j]).sum()),
    "where on equality": (DiagLazyTensor, lambda i, j: torch.where(i == j, d[i], 0)),
    "product with equality": (DiagLazyTensor, lambda i, j: (i == j) * d[j]),
    "gather": (IndexLazyTensor, lambda i, j: A[p[i], q[j]]),
    "distance": (FormulaLazyTensor, lambda i, j: torch.exp(-((x[i] - y[j]) ** 2).sum())),
    "function of a dot": (FormulaLazyTensor, lambda i, j: torch.tanh(torch.dot(x[i], y[j]))),
}

LOOKALIKES = {
    "dot of one index": lambda i, j: torch.dot(x[i], y[i]) + d[j],
    "factor with both indices": lambda i, j: (x[i] * (y[j] + x[i])).sum(),
    "maximum of a product": lambda i, j: (x[i] * y[j]).amax(),
    "value off the diagonal": lambda i, j: torch.where(i == j, d[i], 1),
    "swapped branches": lambda i, j: torch.where(i == j, 0, d[i]),
    "shifted diagonal": lambda i, j: torch.where(i == j + 1, d[i], 0),
    "inequality": lambda i, j: (i != j) * d[j],
    "equality of gathers": lambda i, j: (p[i] == p[j]) * d[j],
    "transposed gather": lambda i, j: A[p[j], q[i]],
    "gather by one index": lambda i, j: A[p[i], q[i]],
}


def test_dot_of_rows_is_a_product():
    left, right = torch.randn(5, 10), torch.randn(5, 10)
    lazy = le.ein(lambda i, j: torch.dot(left[i], right[j]))
    assert isinstance(lazy, MatmulLazyTensor)
    assert_matches(lazy, left @ right.T)


@cases("case", RECOGNISED)
def test_structure_is_recognised(case):
    node, f = case
    lazy = le.ein(f)
    assert isinstance(lazy, node)
    assert_matches(lazy, loop(f, (5, 5)))


def test_inner_sum_of_a_product_is_a_product():
    lazy = le.ein(lambda i, j: le.sum(lambda k: A[i, k] * B[k, j]))
    assert isinstance(lazy, MatmulLazyTensor)
    assert_matches(lazy, A @ B)


def test_gather_from_a_lazy_tensor_is_an_index_node():
    base = gaussian(x, y)
    lazy = le.ein(lambda i, j: base[p[i], q[j]])
    assert isinstance(lazy, IndexLazyTensor)
    assert_matches(lazy, dense_gaussian(x, y)[p][:, q])


def test_batch_of_dots_is_a_product():
    left, right = randn(2, 5, 3), randn(2, 7, 3)
    lazy = le.ein(lambda b, i, j: torch.dot(left[b, i], right[b, j]))
    assert isinstance(lazy, MatmulLazyTensor)
    assert_matches(lazy, left @ right.mT)


def test_batch_of_diagonals_is_a_diagonal():
    lazy = le.ein(lambda b, i, j: torch.where(i == j, A[b, i], 0))
    assert isinstance(lazy, DiagLazyTensor)
    assert_matches(lazy, torch.diag_embed(A))


def test_sum_of_scaled_structures_multiplies_in_linear_time():
    n = 100_000
    u, noise, v = randn(n, 3), randn(n), randn(n, 1)
    lazy = le.ein(lambda i, j: 2 * torch.dot(u[i], u[j]) + 0.5 * torch.where(i == j, noise[i], 0))
    plan = (lazy @ le.lazify(v)).explain()
    assert "structured" in strategies(plan)
    assert plan.flops < 1000 * n
    assert_matches(lazy @ v, 2 * u @ (u.T @ v) + 0.5 * noise[:, None] * v, 1e-8)


@cases("f", LOOKALIKES)
def test_lookalike_keeps_its_own_value(f):
    lazy, expected = le.ein(f, shape=(5, 5)), loop(f, (5, 5))
    assert_matches(lazy, expected)
    assert_matches(lazy @ A, expected @ A)


@pytest.mark.parametrize("shape", [(2, 5), (5, 3), (3, 3)])
@cases("case", RECOGNISED)
def test_smaller_shape_crops_a_structure(case, shape):
    _, f = case
    assert_matches(le.ein(f, shape), loop(f, shape))


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.int64])
def test_sum_of_a_product_keeps_the_dtype_rule_of_sum(dtype):
    u = torch.tensor([[100, 100, 1], [0, 100, 3]]).to(dtype)

    def f(i, j):
        return (u[i] * u[j]).sum()

    assert_matches(le.ein(f), loop(f, (2, 2)))


def test_sum_of_a_product_promotes_its_factors():
    single = x.float()
    assert_matches(le.ein(lambda i, j: (single[i] * y[j]).sum()), single.double() @ y.T)

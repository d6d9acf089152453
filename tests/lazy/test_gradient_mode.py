"""What is built while gradients are off is a constant, as in dense torch."""

import pickle

import pytest
import torch
from torch.autograd import forward_ad

import lazyein as le
from lazyein.dag.linking import link
from tests.support.checks import assert_matches, assert_matches_with_gradients, cases, randn
from tests.support.kernels import dense_gaussian, gaussian
from tests.support.nodes import NODES, OuterDifference, RunningSum, dense_toeplitz

MODES = {"no_grad": torch.no_grad, "inference_mode": torch.inference_mode}
OPERATIONS = [
    lambda a: a[:],
    lambda a: a.mT.mT,
    lambda a: a[1:4, 1:4],
    lambda a: a[[2, 0, 2]],
    lambda a: a.expand(2, -1, -1),
    lambda a: a.diagonal(),
    lambda a: a[:6, :6].tril(),
    lambda a: a.float(),
    lambda a: a.exp().sum(0),
    lambda a: 2 * a + a,
    lambda a: a * a,
    lambda a: a @ a.mT,
    lambda a: torch.cat([a]),
    lambda a: torch.kron(a, a[:2, :1]),
]


def outer(x):
    return le.ein(lambda i, j: x[i] * x[j])


@cases("mode", MODES)
def test_formula_built_without_gradients_is_a_constant_beside_its_twin(mode, backend):
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    with mode():
        target = outer(x)
    assert torch.autograd.grad((outer(x) * target).sum().evaluate(), x)[0].tolist() == [10, 20]


@cases("build", NODES)
def test_operation_without_gradients_gives_a_constant_and_leaves_its_operand_alone(build):
    lazy, dense, inputs = build()
    for operation in OPERATIONS:
        with torch.no_grad():
            result = operation(lazy)
        assert not result.requires_grad
        assert_matches(result, operation(dense).detach(), 1e-5)
        assert not (result @ torch.ones(result.shape[-1], dtype=result.dtype)).requires_grad
    assert_matches_with_gradients(lazy, dense, inputs)


@cases("mode", MODES)
@cases("build", NODES)
def test_constant_stays_one_when_a_rule_takes_it_apart(build, mode):
    lazy, dense, inputs = build()
    with mode():
        target = lazy[:]
    v = randn(6, requires_grad=True)
    found, expected = ((a + b).mT[1:] @ v for a, b in ((lazy, target), (dense, dense.detach())))
    assert_matches_with_gradients(found, expected, [*inputs, v])


CONSTRUCTORS = {
    "diag": le.diag,
    "toeplitz": le.toeplitz,
    "recognised": lambda c: le.ein(lambda i, j: c.exp()[(i - j).abs()], shape=(4, 4)),
    "operand of ein": lambda c: le.ein(lambda i, j: c.diag()[i, j]),
    "class": lambda c: le.lazy.KroneckerLazyTensor(le.diag(c[:2]), le.toeplitz(c[2:])),
    "user's entries": lambda c: OuterDifference(c, c.flip(0)),
    "user's product": RunningSum,
    "inverse": lambda c: le.linalg.inv(RunningSum(c)),
}


@cases("construct", CONSTRUCTORS)
def test_constructor_without_gradients_gives_a_constant(construct):
    c, v = randn(4, requires_grad=True), randn(4)
    with torch.no_grad():
        lazy = construct(c)
    for same in (lazy, pickle.loads(pickle.dumps(lazy)), lazy.cache()):
        assert not same.evaluate().requires_grad
        assert not (v @ same).requires_grad
    assert not le.linalg.solve(lazy + 9 * le.eye(4), v).requires_grad
    assert_matches(lazy, construct(c).evaluate())


def test_parameters_that_a_users_node_does_not_hold_are_constants_too():
    weights = randn(4, requires_grad=True)

    class Weighted(OuterDifference):
        def _get_indices(self, row, col):
            return self.a[row] * weights[col]

    node = Weighted(randn(4), randn(4))
    with torch.no_grad():
        built, derived = Weighted(randn(4), randn(4)), node.exp()
    assert [lazy.evaluate().requires_grad for lazy in (node, built, derived)] == [True, False, False]


def test_what_only_stands_for_its_input_keeps_the_gradient():
    c = randn(4, requires_grad=True)
    lazy = le.toeplitz(c)
    with torch.no_grad():
        same, stored = [lazy.double(), lazy.to("cpu"), lazy.conj(), lazy.cache()], le.lazify(c)
    for each in same:
        assert_matches_with_gradients(each, dense_toeplitz(c, c), [c])
    assert stored.requires_grad


def test_inverse_of_an_inverse_is_a_constant():
    inverse = le.linalg.inv(RunningSum(randn(4, requires_grad=True)))
    with torch.no_grad():
        assert not le.linalg.inv(inverse).requires_grad


def test_transforms_see_what_they_see_in_dense_torch():
    def total(K):
        def function(x):
            with torch.no_grad():
                target = K(x, x)
            return (K(x, x) * target) @ x[:, 0]

        return function

    x, t = randn(4, 2), randn(4, 2)

    def dual(f):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(f(forward_ad.make_dual(x.clone().requires_grad_(), t))).tangent

    for transform in (
        lambda f: torch.func.jacrev(f)(x),
        lambda f: torch.func.jvp(f, (x.clone().requires_grad_(),), (t,))[1],
        lambda f: torch.func.grad(lambda xs: torch.func.vmap(f)(xs).sum())(torch.stack([x, t])),
        dual,
    ):
        assert_matches(transform(total(gaussian)), transform(total(dense_gaussian)))


def test_jit_keeps_a_constant_constant():
    def function(K, x):
        with torch.no_grad():
            target = K(x, x)
        return (K(x, x) * target) @ x

    x, jitted = randn(5, 2, requires_grad=True), le.jit(lambda x: function(gaussian, x))
    for _ in range(2):
        assert_matches_with_gradients(jitted(x), function(dense_gaussian, x), [x])


def test_constants_of_one_tensor_still_read_one_tensor():
    x = randn(5, 2, requires_grad=True)
    lazy = gaussian(x, x)
    with torch.no_grad():
        assert len(link([lazy.sum(0), lazy.sum(1), gaussian(x, x)])[1]) == 1


def test_constant_turns_stale_with_its_input():
    for change in (lambda x: x.detach().add_(1), lambda x: setattr(x, "data", randn(3))):
        x = randn(4, requires_grad=True)
        with torch.no_grad():
            lazy = outer(x).exp()
        change(x)
        with pytest.raises(le.StaleTensorError):
            lazy.evaluate()


def test_input_of_a_constant_that_comes_to_require_a_gradient_is_refused():
    x = randn(4)
    with torch.no_grad():
        lazy = outer(x).exp()
    x.requires_grad_()
    with pytest.raises(le.StaleTensorError, match="came to require a gradient"):
        lazy.mT.sum().evaluate()
    with torch.no_grad():
        assert_matches(lazy, x.outer(x).exp())

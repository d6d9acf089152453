"""`le.options(solver=...)`"""

import pytest
import torch

import lazyein as le
from lazyein.linalg import dense as dense_module
from tests.linalg.catalogue import N, OnlyProducts, make, residual
from tests.support.checks import assert_matches_with_gradients, randn

CALLS = {
    "solve": lambda A, b: le.linalg.solve(A, b),
    "inv": lambda A, b: le.linalg.inv(A) @ b,
    "logdet": lambda A, b: le.linalg.logdet(A),
    "inv_quad_logdet": lambda A, b: le.linalg.inv_quad_logdet(A, b),
    "sqrt_matmul": lambda A, b: le.linalg.sqrt_matmul(A, b),
    "sample": lambda A, b: le.linalg.sample(A, 1),
    "eigsh": lambda A, b: le.linalg.eigsh(A, 1),
    "svds": lambda A, b: le.linalg.svds(A, 1),
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


class Watched(OnlyProducts):
    """Only a factorisation needs a product with all of the identity."""

    widths = []  # noqa: RUF012

    def _matmul(self, rhs):
        self.widths.append(rhs.shape[-1])
        return super()._matmul(rhs)

    _t_matmul = _matmul


@every_call
@pytest.mark.parametrize("solver", ["direct", "iterative"])
def test_the_named_kind_runs(call, solver):
    A = Watched(make("positive").dense)
    Watched.widths.clear()
    with le.options(solver=solver):
        call(A, randn(N))
    assert (N in Watched.widths) == (solver == "direct")


@every_call
def test_a_direct_solver_that_does_not_fit_raises(call):
    x = randn(400, 2)
    A = le.ein(lambda i, j: torch.exp(-((x[i] - x[j]) ** 2).sum())) + le.eye(400, dtype=x.dtype)
    with le.options(solver="direct", max_memory="1MB"), pytest.raises(le.MemoryBudgetError, match='solver="direct"'):
        call(A, randn(400))


@pytest.mark.parametrize("kind", ["kernel", "kronecker", "general"])
def test_an_iterative_solver_never_factorises_even_in_the_backward_pass(kind, monkeypatch):
    A, dense, leaves = make(kind, requires_grad=True)
    b = randn(N, 2)
    monkeypatch.delattr(dense_module.Factors, "solve")
    with le.options(solver="iterative"):
        x = le.linalg.solve(A, b)
    assert_matches_with_gradients(x, torch.linalg.solve(dense, b), leaves, 2e-6)


def test_an_iteration_that_fails_does_not_give_way():
    with le.options(solver="iterative"), pytest.raises(le.ConvergenceError):
        le.linalg.solve(make("positive").lazy, randn(N), max_iter=1)


def test_an_inverse_drops_factors_of_another_kind(monkeypatch):
    A, dense, _ = make("kernel")
    inverse, b = le.linalg.inv(A), randn(N)
    inverse @ b
    monkeypatch.delattr(dense_module.Factors, "solve")
    with le.options(solver="iterative"):
        assert residual(dense, inverse @ b, b) <= 1e-8


@pytest.mark.parametrize(("solver", "method"), [("direct", "estimate"), ("iterative", "exact")])
def test_a_method_that_contradicts_the_named_kind_raises(solver, method):
    with le.options(solver=solver), pytest.raises(ValueError, match="cannot run under"):
        le.linalg.logdet(make("kernel").lazy, method=method)


def test_an_unknown_solver_is_refused():
    with pytest.raises(ValueError, match="unknown solver 'cg'"), le.options(solver="cg"):
        pass

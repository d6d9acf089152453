"""How often the host would wait for a GPU."""

import pytest
import torch

import lazyein as le
from lazyein import linalg
from lazyein.linalg import cg, gmres, minres, progress
from lazyein.linalg.solver import Goal
from tests.devices.device import IS_STAND_IN, relative_error, there
from tests.support.checks import cases, randn
from tests.support.kernels import gaussian

if not IS_STAND_IN:
    pytest.skip("only the stand-in device counts its waits", allow_module_level=True)

from tests.support.stand_in import counting_waits

METHODS = {
    "CG": lambda multiply, b: cg.conjugate_gradients(multiply, lambda r: r, b, 1e-9, 500).solution,
    "MINRES": lambda multiply, b: minres.minres(multiply, Goal(1e-9), 500, 1e-16, b),
    "GMRES": lambda multiply, b: gmres.gmres(multiply, lambda r: r, Goal(1e-9), 500, 200, b),
}


def test_stand_in_notices_each_kind_of_wait():
    x, mask = there(torch.eye(3), torch.tensor([True, False, True]))
    for read in (
        *(lambda: x.sum().item(), lambda: bool(x.any()), x.tolist, x.cpu, x.nonzero, x.unique, lambda: x.equal(x)),
        *(lambda: x[mask], lambda: x.index_put((mask,), x[:2]), lambda: mask.long().repeat_interleave(mask.long())),
        *(lambda: torch.linalg.cholesky(x), lambda: torch.linalg.inv(x), lambda: torch.linalg.eigh(x)),
    ):
        with counting_waits() as waits:
            read()
        assert waits


@cases("method", METHODS)
def test_iteration_waits_at_most_once_and_seldom_where_products_are_cheap(method, monkeypatch):
    root, b = randn(150, 150), randn(150, 6)
    matrix = root @ root.mT / 150 + 0.1 * torch.eye(150)
    (A, rhs), products = there(matrix, b), []

    def run():
        products.clear()
        with counting_waits() as waits:
            x = method(lambda v: products.append(1) or A @ v, rhs)
        assert relative_error(A @ x, b) < 2e-9
        return len(waits), len(products)

    few_waits, more_products = run()
    monkeypatch.setattr(progress, "LONG_COLUMNS", 0)
    waits, least_products = run()
    assert waits <= least_products and least_products > 50
    assert few_waits <= 15 and more_products <= 1.1 * least_products


def test_lanczos_waits_twice_in_an_iteration():
    (A,), products = there(torch.diag(torch.linspace(0, 1, 100))), []

    class Counted(le.LazyTensor):
        def _size(self):
            return A.shape

        def _matmul(self, rhs):
            products.append(rhs.shape[1])
            return A @ rhs

    with le.options(solver="iterative"), counting_waits() as waits:
        linalg.eigsh(Counted(A), 3)
    assert len(waits) <= 2 * products.count(5) + 20


def causal(K):
    return K.masked_fill(le.ein(lambda i, j: i < j, shape=K.shape), -torch.inf)


SHORT_STEPS = {
    "product": lambda K, v: (K + 0.1 * le.eye(len(K))) @ v,
    "attention": lambda K, v: causal(K).softmax(1) @ v,
    "condition": lambda K, v: torch.where(K > 0.99, K, 0) @ v,
    "top": lambda K, v: K.topk(3).values,
    "approximate": lambda K, v: K.approximate(1e-3) @ v,
    "cached": lambda K, v: K.cache() @ v,
    "structure": lambda K, v: (le.toeplitz(v[:, 0]) + le.diag(v[:, 1]) + torch.kron(K[:20, :20], K[:15, :15])) @ v,
}


@cases("step", SHORT_STEPS)
def test_short_step_never_waits(step):
    x, v = there(torch.rand(300, 2, requires_grad=True), torch.randn(300, 2))
    with counting_waits() as waits, le.options(backend="tiled"):
        torch.autograd.grad(step(gaussian(x, x), v).sum(), x)
    assert not waits


def test_trees_are_planned_only_for_steps_of_over_10_ms():
    def plans(n):
        [x] = there(torch.rand(n, 2))
        K = gaussian(x, x)
        return K.sum(1).explain(), K.approximate(1e-3)._reason_by_shape()

    (short, _), (long, _) = plans(5000), plans(50_000)
    assert "may skip" not in str(short) and short.steps[-1]._executable.seconds < 0.01
    assert "may skip" in str(long) and long.steps[-1]._executable.seconds > 0.01
    assert "does not pay" in plans(50_000)[1] and not plans(200_000)[1]

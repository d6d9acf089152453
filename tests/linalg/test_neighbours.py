"""The sparse inverse Cholesky factor, as a preconditioner and as a control variate."""

import logging
import re

import pytest
import torch

import lazyein as le
from lazyein.linalg import iterative, logdet, solve, vecchia
from tests.linalg.catalogue import residual
from tests.support.checks import assert_matches

N = 400


@pytest.fixture(autouse=True)
def _at_small_sizes(monkeypatch):
    monkeypatch.setattr(vecchia, "MIN_ROWS", 0)
    monkeypatch.setattr(vecchia, "BLOCK_COST", 100)
    monkeypatch.setattr("lazyein.linalg.neighbours.BATCH_ENTRIES", 2**16)
    monkeypatch.setattr("lazyein.linalg.neighbours.FIRST_ROWS", 200)
    with le.options(solver="iterative"):
        yield


@pytest.fixture
def forced(monkeypatch):
    monkeypatch.setattr(vecchia, "_beats_low_rank", lambda *_: True)


def points(n=N, dtype=torch.float64):
    return torch.rand(n, 2, dtype=dtype, generator=torch.Generator().manual_seed(0))


def rough(x, length=0.3, noise=0.01):
    return le.ein(lambda i, j: torch.exp(-(x[i] - x[j]).norm() / length)) + noise * le.eye(len(x), dtype=x.dtype)


def two_metrics(x):
    """No one distance decides its neighbours, and its variances differ."""
    s, w = 1 + 9 * x[:, 0], x.new_tensor([1.0, 3.0])
    K = le.ein(lambda i, j: s[i] * s[j] * ((-(x[i] - x[j]).norm()).exp() + (-((x[i] - x[j]) * w).norm()).exp()))
    return K + 0.01 * le.eye(len(x), dtype=x.dtype)


def logged(caplog, call):
    caplog.clear()
    with caplog.at_level(logging.INFO, "lazyein"):
        return call(), caplog.text


def test_the_root_the_inverse_and_the_determinant_are_of_one_matrix(forced):
    P, identity = vecchia.neighbour_preconditioner(rough(points()), 10**8), torch.eye(N, dtype=torch.float64)
    root = P.root(identity)
    assert_matches(P.solve(root @ root.mT), identity, 1e-9)
    assert_matches(P.logdet(), torch.logdet(root @ root.mT), 1e-9)


@pytest.mark.parametrize("make", [rough, two_metrics, lambda x: le.lazify(rough(x).evaluate())])
def test_a_rough_kernel_takes_few_iterations(make, forced, caplog):
    A, b = make(points()), points()[:, 0]
    x, text = logged(caplog, lambda: solve(A, b))
    assert residual(A.evaluate(), x, b) < 1e-8
    assert int(re.search(r"neighbours, after (\d+) iterations", text)[1]) < 12
    assert "by the matrix's own product" in text


@pytest.mark.parametrize(("power", "length", "chosen"), [(1, 0.1, "neighbours"), (2, 0.5, "rank")])
def test_the_trial_chooses_by_the_kernel(power, length, chosen, caplog):
    x = points(2000)
    A = le.ein(lambda i, j: torch.exp(-(((x[i] - x[j]).norm() / length) ** power))) + 1e-3 * le.eye(2000, dtype=x.dtype)
    assert chosen in logged(caplog, lambda: solve(A, x[:, 0], tol=1e-3))[1]


def test_few_probes_are_unbiased_and_less_noisy_than_sixteen_were(forced, monkeypatch, caplog):
    x, scales = points().requires_grad_(), torch.tensor([0.3, 0.01], dtype=torch.float64, requires_grad=True)
    A = rough(x, *scales)
    exact = torch.logdet(A.evaluate())
    slopes = torch.autograd.grad(exact, [scales, x], retain_graph=True)

    def errors():
        generator, rows = torch.Generator().manual_seed(0), []
        for _ in range(6):
            value, error = logdet(A, generator=generator, return_error=True)
            assert abs(value - exact) < 4 * error
            found = torch.autograd.grad(value, [scales, x], retain_graph=True)
            rows.append(torch.cat([found[0] - slopes[0], (found[1] - slopes[1]).norm()[None]]))
        return torch.stack(rows).square().mean(0).sqrt()

    few, text = logged(caplog, errors)
    assert "from 4 probes" in text
    monkeypatch.setattr(iterative, "neighbour_preconditioner", lambda *_: None)
    assert (few < errors() / 2).all()


AWKWARD = {
    "repeated points": lambda x: rough(x[: N // 4].repeat(4, 1)),
    "one point": lambda x: rough(x[:1].repeat(N, 1)),
    "repeated points without noise": lambda x: rough(x[: N // 2].repeat(2, 1), noise=0),
    "tiny noise": lambda x: rough(x[: N // 2].repeat(2, 1), noise=1e-12),
    "short": lambda x: rough(x, length=1e-9),
    "long": lambda x: rough(x, length=1e9),
    "far from zero": lambda x: rough(x + 1e4),
    "indefinite": lambda x: rough(x, noise=-0.05),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", AWKWARD)
def test_bad_input_gives_a_checked_result_or_an_error(name, dtype, forced):
    A, b = AWKWARD[name](points(dtype=dtype)), points(dtype=dtype)[:, 1].cos()
    try:
        x = solve(A, b, tol=1e-3, max_iter=200)
    except le.ConvergenceError:
        assert "noise" in name or name in ("indefinite", "one point", "long")
    else:
        assert residual(A.evaluate().double(), x, b) < 1.5e-3

"""Solvers, preconditioners and GPs."""

import logging
import os
from itertools import product

import pytest
import torch

import lazyein as le
from lazyein import linalg
from lazyein.linalg import neighbours, vecchia
from tests.devices.device import DEVICE, assert_same, relative_error, relative_errors, there
from tests.linalg.catalogue import OTHERS, POSITIVE, make
from tests.support.checks import randn

IS_WIDE = "LAZYEIN_EXAMPLES" in os.environ


def moved(kind, batch=()):
    lazy, matrix, leaves = make(kind, batch, requires_grad=True)
    return lazy.to(DEVICE), matrix, leaves


ITERATED = POSITIVE + OTHERS if IS_WIDE else ("kernel", "toeplitz", "general", "indefinite")


@pytest.mark.parametrize(("kind", "solver"), [*product(POSITIVE + OTHERS, ["auto"]), *product(ITERATED, ["iterative"])])
def test_solves_and_determinants(kind, solver):
    A, matrix, leaves = moved(kind, (2,) * (kind != "sparse" if IS_WIDE else kind == "kernel"))
    b = randn(60, 5, requires_grad=True)
    with le.options(solver=solver):
        assert_same(linalg.solve(A, *there(b)), torch.linalg.solve(matrix, b), [b, *leaves], 1e-5)
        if solver == "auto":
            assert_same(linalg.logdet(A), matrix.logdet(), leaves, 1e-7)
        elif kind in POSITIVE:
            value, error = linalg.logdet(A, return_error=True)
            assert ((value.cpu() - matrix.logdet()).abs() <= 5 * error.cpu() + 1e-5).all()


def rough(x, rate=3.0, noise=0.1):
    """Lazy on the device, in the dtype of `x`, and dense in float64."""
    (y,), wide = there(x), x.double()
    K = le.ein(lambda i, j: torch.exp(-rate * (y[i] - y[j]).norm()))
    matrix = torch.exp(-rate * (wide[:, None] - wide).norm(dim=-1)) + noise * torch.eye(len(x)).double()
    return K + noise * le.eye(len(x), dtype=x.dtype), matrix


@pytest.mark.parametrize("solver", ["direct", "iterative"])
def test_spectra_and_roots(solver):
    x, b = torch.rand(60, 2, dtype=torch.float64, requires_grad=True), randn(60, 2)
    A, matrix = rough(x)
    values, vectors = torch.linalg.eigh(matrix)
    with le.options(solver=solver):
        found, basis = linalg.eigsh(A, 2)
        assert_same(basis * found @ basis.mT, vectors[:, -2:] * values[-2:] @ vectors[:, -2:].mT, [x], 1e-6)
        assert_same(linalg.svds(A[:40], 2)[1], torch.linalg.svdvals(matrix[:40])[:2], [x], 1e-6)
        assert_same(linalg.sqrt_matmul(A, *there(b)), vectors * values.sqrt() @ vectors.mT @ b, [x], 1e-6)
        draws = linalg.sample(A.detach(), 400, generator=torch.Generator().manual_seed(0))
        assert relative_error(draws.mT @ draws / 400, matrix) < 0.3


def test_factors_and_inverses():
    x = torch.rand(20, 2, dtype=torch.float64, requires_grad=True)
    A, matrix = rough(x)
    assert_same(linalg.cholesky(A), torch.linalg.cholesky(matrix), [x])
    assert_same(linalg.inv(A)[[0, 3]], matrix.inverse()[[0, 3]], [x], 1e-8)
    factor = linalg.pivoted_cholesky(A.expand(2, -1, -1), 20)
    assert_same(factor @ factor.mT, matrix.expand(2, -1, -1), [x], 1e-8)


@pytest.mark.parametrize("solver", ["auto", "iterative"])
def test_last_resorts_and_failures(solver):
    root, scales = randn(30, 20), torch.logspace(-9, 9, 30, dtype=torch.float64)[:, None]
    singular, b = root @ root.mT, root @ randn(20)
    scaled = scales * (singular + torch.eye(30)) * scales.mT
    with le.options(solver=solver):
        assert relative_error(there(singular)[0] @ linalg.solve(*there(singular, b)), b) < 1e-7
        assert relative_error(linalg.solve(*there(scaled, b)), torch.linalg.solve(scaled, b)) < 1e-6
        with pytest.raises(le.ConvergenceError, match="singular"):
            linalg.solve(*there(singular, randn(30)), max_iter=40)
        with pytest.raises(le.ConvergenceError, match="semidefinite"):
            linalg.sqrt_matmul(*there(singular - torch.eye(30), b))


def test_eigenvalue_that_a_late_look_finds_hidden():
    """The search for it breaks down between two looks, and its direction must survive until the next."""
    u = torch.nn.functional.normalize(randn(400, 1), dim=0)
    matrix = (torch.eye(400) + 1e-3 * u @ u.mT).float()
    with le.options(solver="iterative"):
        assert_same(linalg.eigsh(*there(matrix), 1)[0], torch.tensor([1.001]), tolerance=1e-4)


def choose_neighbours(monkeypatch):
    monkeypatch.setattr(vecchia, "MIN_ROWS", 0)
    monkeypatch.setattr(vecchia, "BLOCK_COST", 100)
    monkeypatch.setattr(vecchia, "RANK_MARGIN", -100)
    monkeypatch.setattr(vecchia, "TRIAL_ERROR", -100)
    monkeypatch.setattr(neighbours, "FIRST_ROWS", 200)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("preconditioner", ["a factor of rank", "a sparse inverse factor"])
def test_preconditioners(preconditioner, dtype, monkeypatch, caplog):
    if "sparse" in preconditioner:
        choose_neighbours(monkeypatch)
    x, b = torch.rand(350, 2, dtype=dtype).repeat(2, 1)[:400].requires_grad_(), randn(400)
    rate = torch.tensor(3.0, requires_grad=True)
    A, matrix = rough(x, rate)
    with le.options(solver="iterative"), caplog.at_level(logging.INFO, "lazyein"):
        quadratic, determinant, error = linalg.inv_quad_logdet(A, *there(b, dtype=dtype), return_error=True)
    assert preconditioner in caplog.text
    assert max(relative_errors(quadratic, b @ torch.linalg.solve(matrix, b), [x])) < 1e-3
    assert abs(determinant.item() - matrix.logdet().item()) < 5 * error.item() < 20
    assert relative_errors(determinant, matrix.logdet(), [rate])[1] < 0.05


def test_sparse_factor_has_its_root_however_few_sweeps_come_first(monkeypatch):
    choose_neighbours(monkeypatch)
    monkeypatch.setattr(vecchia, "BLIND_SWEEPS", 2)
    P, noise = vecchia.neighbour_preconditioner(rough(randn(300, 2))[0], 10**8), randn(300, 2)
    assert_same(P.whiten(P.root(*there(noise))), noise, tolerance=1e-8)


def test_low_rank_factor_of_a_matrix_of_lower_rank_is_exact(caplog):
    x, b = torch.rand(12, 2).repeat(40, 1), randn(480)
    A, matrix = rough(x)
    with le.options(solver="iterative"), caplog.at_level(logging.INFO, "lazyein"):
        assert relative_error(linalg.solve(A, *there(b.float())), torch.linalg.solve(matrix, b)) < 1e-4
        assert relative_error(linalg.logdet(A), matrix.logdet()) < 1e-4
    assert "a factor of rank" in caplog.text

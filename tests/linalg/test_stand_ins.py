"""Solves and determinants with approximate products: the solver's own, and the caller's."""

import logging

import pytest
import torch

import lazyein as le
from lazyein.linalg import inv_quad_logdet, logdet, solve, stand_ins
from lazyein.linalg.determinant import gaussian_terms
from tests.linalg.catalogue import forced, residual
from tests.support import far_field
from tests.support.checks import assert_matches

N = 1024
TIGHTER, OWN = "by a tighter approximation", "by the matrix's own product"


@pytest.fixture(autouse=True)
def _as_if_large(monkeypatch, caplog):
    monkeypatch.setattr(stand_ins, "EXACT_PAIR", 100)
    monkeypatch.setattr(stand_ins, "MAX_SHARE", 0.009)
    monkeypatch.setattr(stand_ins, "LARGE_GP", 0)
    with caplog.at_level(logging.INFO, "lazyein"), forced("iterative"), far_field.forced():
        yield


def problem(dtype=torch.float64, start=0.0, noise=0.01):
    """The kernel, the noise, the same matrix in float64, a right-hand side, and the parameters."""
    x = torch.rand(N, dtype=dtype, generator=torch.Generator().manual_seed(0)) + start
    scales = torch.tensor([3.0, noise], dtype=dtype, requires_grad=True)
    rate, noise = scales
    K = le.ein(lambda i, j: torch.exp(-(x[i] - x[j]).abs() * rate))
    dense = torch.exp(-(x[:, None] - x).double().abs() * rate) + noise * torch.eye(N, dtype=torch.float64)
    return K, noise * le.eye(N, dtype=dtype), dense, (9 * x).sin() + 0.1 * (1e4 * x).sin(), scales


@pytest.mark.parametrize(
    ("dtype", "start", "tol", "check"),
    [
        (torch.float64, 0, 1e-6, OWN),
        (torch.float64, 1e7, None, TIGHTER),
        (torch.float32, 0, None, TIGHTER),
    ],
)
def test_a_solve_keeps_its_tolerance_and_its_gradient(dtype, start, tol, check, caplog):
    K, noise, dense, b, scales = problem(dtype, start)
    x = solve(K + noise, b, tol=tol)
    assert "approximated to" in caplog.text and check in caplog.text
    assert residual(dense, x, b) <= (tol or (1e-8 if dtype == torch.float64 else 1e-4))
    (expected,) = torch.autograd.grad(torch.linalg.solve(dense, b.double()).square().sum(), scales, retain_graph=True)
    assert ((torch.autograd.grad(x.square().sum(), scales)[0] / expected - 1).abs() < 1e-3).all()


def test_the_matrix_checks_where_that_costs_less_than_the_iterations_did(monkeypatch, caplog):
    monkeypatch.setattr(stand_ins, "EXACT_PAIR", 0.01)
    monkeypatch.setattr(stand_ins, "MAX_SHARE", 90)
    K, noise, _, b, _ = problem()
    solve(K + noise, b)
    assert "approximated to" in caplog.text and TIGHTER not in caplog.text


@pytest.mark.parametrize("loose", ["both", "working"])
def test_a_bad_stand_in_costs_only_time(loose, monkeypatch):
    """Both approximations are wrong alike, or only the first is."""
    original = stand_ins._reassembled

    def spoiled(A, dtype, tol):
        is_wrong = tol is not None and (tol > 1e-8 or loose == "both")
        return original(A, dtype, tol) + 0.3 * is_wrong * le.eye(N, dtype=dtype)

    monkeypatch.setattr(stand_ins, "_reassembled", spoiled)
    monkeypatch.setattr(stand_ins, "TIGHTENING", 1e-6)
    K, noise, dense, b, _ = problem()
    assert residual(dense, solve(K + noise, b), b) <= 1e-8


@pytest.mark.parametrize(("solver", "is_loose"), [("auto", True), ("iterative", False)])
def test_a_large_gp_stops_early_unless_a_solver_is_named(solver, is_loose, caplog):
    K, noise, dense, b, scales = problem()
    with le.options(solver=solver):
        quadratic, determinant = gaussian_terms(K + noise, b[:, None])
    (reached,) = [float(line.split("residual of ")[1].split(",")[0]) for line in caplog.messages if "residual" in line]
    assert (1e-8 < reached <= 1e-4) if is_loose else reached <= 1e-8
    expected = b @ torch.linalg.solve(dense, b), dense.logdet()
    for found, wanted, tolerance in zip((quadratic.sum(), determinant), expected, (1e-3, 0.05), strict=True):
        slopes = [torch.autograd.grad(each, scales, retain_graph=True)[0] for each in (found, wanted)]
        assert (found / wanted - 1).abs() < tolerance / 20 and ((slopes[0] / slopes[1] - 1).abs() < tolerance).all()


def test_the_quadratic_form_keeps_its_second_derivative():
    K, noise, dense, b, scales = problem()
    forms = gaussian_terms(K + noise, b[:, None])[0].sum(), b @ torch.linalg.solve(dense, b)
    slopes = [torch.autograd.grad(form, scales, create_graph=True)[0][1] for form in forms]
    found, expected = (torch.autograd.grad(slope, scales, retain_graph=True)[0] for slope in slopes)
    assert ((found / expected - 1).abs() < 1e-2).all()


@torch.no_grad()
def test_the_callers_approximation_is_solved_with_and_has_the_exact_determinant():
    K, noise, dense, b, _ = problem(noise=1.0)
    A = K.approximate(1e-3) + noise
    x = solve(A, b)
    assert (A @ x - b).norm() <= 1e-8 * b.norm() < (dense @ x - b).norm()
    with forced("dense"):
        quadratic, value = inv_quad_logdet(A, b)
        assert_matches(logdet(A), dense.logdet(), 1e-10)
    assert_matches(torch.stack([quadratic, value]), torch.stack([b @ x, dense.logdet()]), 1e-8)


@torch.no_grad()
def test_a_failure_with_the_callers_approximation_says_to_lower_tol():
    K, noise, _, b, _ = problem(noise=1e-9)
    with pytest.raises(le.ConvergenceError, match="lower its tol"):
        solve(K.approximate(0.1) + noise, b, max_iter=5)

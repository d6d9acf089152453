"""Bad matrices get a right answer, or an error that names the cause."""

import math

import pytest
import torch

import lazyein as le
from lazyein.linalg import cholesky, eigsh, inv, logdet, pivoted_cholesky, sample, solve, sqrt_matmul, svds
from tests.linalg.catalogue import N, make, matern, residual
from tests.support.checks import assert_matches, cases, randn

SIZE = 200
budgets = pytest.mark.parametrize("max_memory", [None, 150_000], ids=["factorised", "matrix-free"])


def with_spectrum(values):
    Q = torch.linalg.qr(randn(len(values), len(values))).Q
    matrix = (Q * values.double()) @ Q.mT
    return ((matrix + matrix.mT) / 2).to(values.dtype)


@budgets
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("rank", [0, 5, SIZE - 1])
def test_a_singular_matrix_is_named(max_memory, dtype, rank):
    matrix = with_spectrum((torch.arange(SIZE) < rank).to(dtype))
    b = torch.randn(SIZE, dtype=dtype)
    with le.options(max_memory=max_memory), pytest.raises(le.ConvergenceError, match="singular") as caught:
        solve(matrix, b)
    assert caught.value.solution.shape == b.shape
    assert 1e-3 < caught.value.residual <= 1


def test_singular_structure_is_named():
    d = torch.tensor([1.0, 0, 2])
    for A in (le.diag(d), torch.kron(le.diag(d), le.eye(2)), 0 * le.eye(3), le.lazify(d.diag()).tril()):
        with pytest.raises(le.ConvergenceError, match="singular"):
            solve(A, torch.ones(len(A)))
        with pytest.raises(le.ConvergenceError, match="singular"):
            inv(A).evaluate()
        assert logdet(A) == -math.inf


@budgets
@pytest.mark.parametrize("assume", [None, "pos"])
@pytest.mark.parametrize("flaw", ["indefinite", "asymmetric"])
def test_a_solve_is_right_whatever_is_declared(max_memory, assume, flaw):
    values = torch.linspace(1, 3, SIZE, dtype=torch.float64)
    matrix = with_spectrum(values * (1 - 2 * (values < 1.5)) if flaw == "indefinite" else values)
    matrix = matrix + (flaw == "asymmetric") * randn(SIZE, SIZE) / 30
    b = randn(SIZE)
    with le.options(max_memory=max_memory):
        assert residual(matrix, solve(matrix, b, assume=assume), b) <= 1e-8


@pytest.mark.parametrize("negatives", [1, 2])
def test_a_false_declaration_does_not_reach_a_determinant(negatives):
    values = torch.linspace(1, 3, SIZE, dtype=torch.float64)
    values[:negatives] = -1e-3
    indefinite, asymmetric = with_spectrum(values), with_spectrum(values.abs() + 1) + randn(SIZE, SIZE) / 30
    for matrix, cause in ((indefinite, "not positive definite"), (asymmetric, "symmetric")):
        assert_matches(logdet(matrix, assume="pos"), torch.logdet(matrix), 1e-8)
        with pytest.raises(le.ConvergenceError, match=cause):
            logdet(matrix, assume="pos", method="estimate")


def test_a_singular_matrix_has_no_estimate():
    with pytest.raises(le.ConvergenceError, match=r"singular|not positive definite"):
        logdet(with_spectrum(torch.arange(SIZE, dtype=torch.float64)), method="estimate")


CALLS = {
    "solve": lambda A: solve(A, torch.ones(SIZE)),
    "estimate": lambda A: logdet(A, method="estimate"),
    "eigsh": lambda A: eigsh(A, 1),
    "svds": lambda A: svds(A, 1),
    "sqrt_matmul": lambda A: sqrt_matmul(A, torch.ones(SIZE)),
    "sample": lambda A: sample(A, 1),
    "pivoted_cholesky": lambda A: pivoted_cholesky(A, 3),
}


@budgets
@cases("call", CALLS)
def test_nan_is_named(max_memory, call):
    x = torch.randn(SIZE, 2)
    x[17, 1] = math.nan
    with le.options(max_memory=max_memory), pytest.raises(le.ConvergenceError, match="A holds NaN"):
        call(matern(x) + le.eye(SIZE))


def test_nan_in_b_is_named_and_an_exact_logdet_passes_nan_on():
    with pytest.raises(le.ConvergenceError, match="b holds NaN"):
        solve(le.eye(2), torch.tensor([1, math.nan]))
    assert logdet(torch.tensor([[1, math.nan], [math.nan, 1]])).isnan()


@budgets
@pytest.mark.parametrize("name", ["eigsh", "sqrt_matmul", "sample", "pivoted_cholesky"])
def test_asymmetry_is_named(max_memory, name):
    matrix = torch.eye(SIZE) + torch.randn(SIZE, SIZE) / 1000
    with le.options(max_memory=max_memory), pytest.raises(le.ConvergenceError, match="not symmetric"):
        CALLS[name](matrix)


@budgets
@pytest.mark.parametrize("name", ["sqrt_matmul", "sample", "pivoted_cholesky"])
def test_an_indefinite_matrix_has_no_root(max_memory, name):
    matrix = with_spectrum(torch.linspace(-1, 1, SIZE))
    with le.options(max_memory=max_memory), pytest.raises(le.ConvergenceError, match="not positive semidefinite"):
        CALLS[name](matrix)


def test_cholesky_adds_no_jitter():
    for A in (torch.ones(3, 3), le.diag(torch.tensor([1.0, 0])), make("indefinite").lazy):
        with pytest.raises(torch.linalg.LinAlgError, match="not positive definite"):
            cholesky(A)


def test_running_out_of_iterations_reports_the_best_solution():
    A, b = matern(randn(300, 2)) + 0.01 * le.eye(300, dtype=torch.float64), randn(300)
    with le.options(max_memory="300KB"), pytest.raises(le.ConvergenceError, match="max_iter") as caught:
        solve(A, b, max_iter=2)
    assert caught.value.residual == pytest.approx(residual(A.evaluate(), caught.value.solution, b))


@pytest.mark.parametrize("max_memory", [None, "1MB"])
def test_the_default_allows_what_a_dense_solve_leaves_and_an_explicit_tolerance_does_not(max_memory):
    A, b = matern(torch.randn(500, 1)) + 1e-3 * le.eye(500), torch.randn(500)
    dense = A.evaluate()
    left_by_torch = residual(dense, torch.linalg.solve(dense, b), b)
    assert left_by_torch > 1e-4
    with le.options(max_memory=max_memory):
        assert residual(dense, solve(A, b), b) <= 2 * left_by_torch
        with pytest.raises(le.ConvergenceError, match="rounding"):
            solve(A, b, tol=1e-5)


@cases("call", CALLS | {"exact": lambda A: logdet(A, method="exact"), "cholesky": cholesky})
def test_a_hopeless_budget_is_refused(call):
    A = matern(torch.randn(SIZE, 2)) + le.eye(SIZE)
    with le.options(max_memory=3000), pytest.raises(le.MemoryBudgetError):
        call(A)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda A: solve(A[:, 1:], randn(N)), le.ShapeError),
        (lambda A: solve(A, randn(N + 1)), le.ShapeError),
        (lambda A: solve(A, randn()), le.ShapeError),
        (lambda A: solve(A.expand(2, N, N), randn(3, N, 1)), le.ShapeError),
        (lambda A: solve(A, torch.randn(N)), RuntimeError),
        (lambda A: solve(A, [1.0] * N), TypeError),
        (lambda A: solve(A, randn(N), assume="sym"), ValueError),
        (lambda A: solve(A, randn(N), tol=0), ValueError),
        (lambda A: solve(A, randn(N), max_iter=0), ValueError),
        (lambda A: logdet(A[0]), le.ShapeError),
        (lambda A: logdet(A, method="fast"), ValueError),
        (lambda A: logdet(A.to(torch.int64)), TypeError),
        (lambda A: eigsh(A, N + 1), ValueError),
        (lambda A: svds(A, 0), ValueError),
        (lambda A: sample(A, -1), ValueError),
        (lambda A: pivoted_cholesky(A, 1.5), TypeError),
    ],
)
def test_bad_arguments_are_refused(call, error):
    with pytest.raises(error):
        call(make("positive").lazy)


def test_a_stale_matrix_is_refused():
    d = torch.ones(3)
    A = le.diag(d)
    d += 1
    with pytest.raises(le.StaleTensorError):
        solve(A, torch.ones(3))


@pytest.mark.parametrize("seed", range(10))
def test_a_residual_that_rounds_to_zero_does_not_meet_a_tolerance_below_eps(seed):
    a, b = torch.randn(2, 4, 4, generator=torch.Generator().manual_seed(seed))
    with pytest.raises(le.ConvergenceError):
        le.linalg.solve(a @ a.T + 4 * torch.eye(4), b[0], tol=1e-12)


@pytest.mark.parametrize("upper", [False, True])
def test_a_large_stored_triangle_is_solved_or_refused(upper):
    n = 4100
    entries, b, part = torch.randn(n, n), torch.randn(n, 2), torch.triu if upper else torch.tril
    regular = entries / n + torch.eye(n)
    x = le.linalg.solve(part(le.lazify(regular)), b)
    assert (part(regular) @ x - b).norm() < 1e-5 * b.norm()
    with pytest.raises(le.ConvergenceError):  # its solution grows to about 1e15
        le.linalg.solve(part(le.lazify(entries / n + 0.012 * torch.eye(n) - 1e-4)), b)

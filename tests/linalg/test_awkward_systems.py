"""Matrices that are badly scaled, or singular with a right-hand side in their range."""

import pytest
import torch

import lazyein as le
from lazyein.linalg import inv, inv_quad_logdet, solve
from tests.support.checks import cases

N = 400
budgets = pytest.mark.parametrize("max_memory", [None, "500KB"], ids=["factorised", "matrix-free"])


def well_conditioned(dtype=torch.float32):
    G = torch.randn(N, N, dtype=dtype)
    return G @ G.mT / N + torch.eye(N)


def assert_solves_like_torch(x, matrix, b, cols):
    """In the units of each unknown, so that the small ones count too."""
    expected = torch.linalg.solve(matrix.double(), b.double())
    assert ((x - expected) * cols).norm() <= 1e-3 * (expected * cols).norm()


def tridiagonal():
    return 3 * torch.eye(N) - torch.ones(N - 1).diag(1) - torch.ones(N - 1).diag(-1)


SCALED = {
    "both sides": lambda d: (d, well_conditioned(), d),
    "a little": lambda d: (d.sqrt(), well_conditioned(), d.sqrt()),
    "rows": lambda d: (d * d, well_conditioned(), torch.ones(N)),
    "each side its own": lambda d: (d, torch.randn(N, N) / 60 + torch.eye(N), d[torch.randperm(N)]),
    "banded": lambda d: (shuffled := d[torch.randperm(N)], tridiagonal(), shuffled),
    "zero diagonal": lambda d: (d, torch.block_diag(*[well_conditioned()[:200, :200]] * 2).roll(200, 0), d),
    "triangle": lambda d: (d, well_conditioned().tril(), d),
    "float64": lambda d: (d.double() ** 3, well_conditioned(torch.float64), d.double() ** 3),
}


@budgets
@cases("make", SCALED)
def test_a_badly_scaled_system_is_solved(make, max_memory):
    rows, C, cols = make(torch.logspace(-4, 4, N))
    matrix, b = rows[:, None] * C * cols, torch.randn(N, dtype=C.dtype)
    with le.options(max_memory=max_memory):
        assert_solves_like_torch(solve(matrix, b), matrix, b, cols)


def test_scales_may_be_lazy_and_reach_every_kind_of_solve():
    d, C, b = torch.logspace(-4, 4, N), well_conditioned(), torch.randn(N, requires_grad=True)
    matrix, g = d[:, None] * C * d, torch.randn(N)
    for A in (matrix, le.diag(d) @ le.lazify(C) @ le.diag(d), le.ein(lambda i, j: d[i] * C[i, j] * d[j])):
        x = solve(A, b, assume="pos")
        assert_solves_like_torch(x, matrix, b, d)
        assert_solves_like_torch(torch.autograd.grad(x, b, g)[0], matrix.mT, g, d)
        assert_solves_like_torch(inv(A) @ b, matrix, b, d)
        torch.testing.assert_close(inv_quad_logdet(A, b)[0], b @ x, rtol=1e-3, atol=0)
    assert_solves_like_torch(solve(torch.stack([C, matrix]), g)[1], matrix, g, d)


def test_scaling_does_not_hide_a_singular_matrix():
    matrix = torch.tensor([[1, 0, 0], [0, 1e12, 1e12], [0, 1e12, 1e12]])
    with pytest.raises(le.ConvergenceError, match="singular"):
        solve(matrix, torch.tensor([1.0, 1, -1]))


def test_a_given_tolerance_is_on_the_true_residual():
    d = torch.logspace(-4, 4, N)
    with pytest.raises(le.ConvergenceError, match="Leave tol out"):
        solve(d[:, None] * well_conditioned() * d, torch.randn(N), tol=1e-2)


FLAT = torch.tensor([[1.0, 1], [0, 0]])
SINGULAR = {
    "a zero row": lambda: le.lazify(FLAT),
    "nilpotent": lambda: le.lazify(torch.ones(N - 1).diag(1)),
    "ones": lambda: le.lazify(torch.ones(N, N)),
    "zero": lambda: le.lazify(torch.zeros(3, 3)),
    "low rank": lambda: le.lazify(torch.randn(N, 5)) @ le.lazify(torch.randn(5, N)),
    "diagonal": lambda: le.diag(torch.randn(N).relu()),
    "triangle": lambda: le.lazify(torch.ones(4, 4)).triu(1),
    "kronecker": lambda: torch.kron(le.lazify(FLAT), le.lazify(torch.randn(3, 3))),
    "batch": lambda: le.lazify(torch.stack([FLAT, FLAT.mT, torch.eye(2)])),
    "complex": lambda: le.lazify(torch.ones(N - 1).diag(1) * (1 + 2j)),
}


@budgets
@cases("make", SINGULAR)
def test_a_singular_system_with_a_solution_is_solved(make, max_memory):
    A = make()
    matrix = A.evaluate()
    b = matrix @ torch.randn(*A.shape[:-1], 2, dtype=A.dtype)
    with le.options(max_memory=max_memory):
        x = solve(A, b)
    assert ((matrix @ x - b).norm(dim=-2) <= 1e-4 * b.norm(dim=-2)).all()


def test_a_large_matrix_with_a_repeated_row_is_solved():
    matrix = torch.randn(600, 600)
    matrix[-1], matrix[:, 7] = matrix[0], 0
    b = matrix @ torch.randn(600)
    assert (matrix @ solve(matrix, b) - b).norm() <= 1e-4 * b.norm()


def test_a_system_without_one_is_not_blamed_on_memory():
    torch.testing.assert_close(FLAT @ solve(FLAT, torch.tensor([1.0, 0])), torch.tensor([1.0, 0]))
    for A in (FLAT, le.diag(FLAT[:, 0])):
        with pytest.raises(le.ConvergenceError, match="b is not in its range") as caught:
            solve(A, torch.ones(2))
        assert "max_memory" not in str(caught.value)

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
import torch

import lazyein as le
from lazyein.linalg import iterative
from lazyein.linalg.selection import Request, routes
from tests.linalg.catalogue import N, every_kind, every_positive_kind, forced, make, matern, residual
from tests.support.checks import assert_matches, assert_matches_with_gradients, randn

solve = le.linalg.solve


@every_kind
@pytest.mark.parametrize("route", ["best", "dense", "iterative"])
@pytest.mark.parametrize("batch", [(), (2,)], ids=["single", "batched"])
def test_solution_and_gradients_match_torch(kind, route, batch):
    A, dense, leaves = make(kind, batch, requires_grad=True)
    b = randn(N, 3, requires_grad=True)
    with forced(route):
        assert_matches_with_gradients(solve(A, b), torch.linalg.solve(dense, b), [*leaves, b], 2e-6)


@every_kind
@pytest.mark.parametrize("route", ["best", "iterative"])
def test_float32_meets_its_tolerance(kind, route):
    A, dense, _ = make(kind, dtype=torch.float32)
    b = torch.randn(2, 1, N, 2)
    with forced(route):
        assert residual(dense, solve(A, b), b) <= 1e-4


@pytest.mark.parametrize(
    ("kind", "solver"),
    [
        ("diagonal", "Diagonal"),
        ("scaled", "Scaled"),
        ("kronecker", "Kronecker"),
        ("shifted_kronecker", "ShiftedKronecker"),
        ("task_noise", "ShiftedKronecker"),
        ("correlated_noise", "Task"),
        ("blocks", "Block"),
        ("equal_blocks", "Stack"),
        ("woodbury", "Woodbury"),
        ("general_woodbury", "Woodbury"),
        ("kronecker_plus_low_rank", "Woodbury"),
        ("lower", "Triangular"),
        ("upper", "Triangular"),
        ("permutation", "Permutation"),
        ("product", "Product"),
        ("inverse", "Inverse"),
    ],
)
@pytest.mark.parametrize("batch", [(), (2,)], ids=["single", "batched"])
@pytest.mark.parametrize("transposed", [False, True])
def test_structure_is_right_without_refinement_or_fallback(kind, solver, batch, transposed):
    A, dense, _ = make(kind, batch)
    b, first = randn(*batch, N, 2), next(routes(A, Request(2**30)))
    assert type(first).__name__.lstrip("_") == f"{solver}Solver"
    expected = torch.linalg.solve(dense.mT if transposed else dense, b)
    assert_matches(first.solve(b, iterative.Goal(1e-12), transposed), expected, 1e-8)


@every_positive_kind
def test_declaring_positive_changes_nothing(kind):
    A, dense, _ = make(kind)
    b = randn(N)
    assert_matches(solve(A, b, assume="pos"), torch.linalg.solve(dense, b), 1e-7)


@pytest.mark.parametrize("shape", [(N,), (2, N), (N, 1), (3, 1, N, 2), (2, N, 0), (0, 1, N, 2)])
@pytest.mark.parametrize("route", ["best", "iterative"])
def test_right_hand_sides_broadcast_as_in_torch(shape, route):
    A, dense, _ = make("woodbury", (2,))
    b = randn(*shape)
    with forced(route):
        assert_matches(solve(A, b), torch.linalg.solve(dense, b), 1e-6)


@pytest.mark.parametrize("route", ["best", "iterative"])
@pytest.mark.parametrize("kind", ["positive", "general"])
def test_columns_of_any_scale_each_meet_the_tolerance(kind, route):
    A, dense, _ = make(kind, dtype=torch.float32)
    b = torch.randn(N, 4) * torch.tensor([1e-30, 1, 1e30, 0])
    with forced(route):
        x = solve(A, b)
    assert residual(dense, x[:, :3], b[:, :3]) <= 1e-4
    assert not x[:, 3].any()


@pytest.mark.parametrize("route", ["best", "iterative"])
def test_complex_matrices(route):
    matrix = (torch.randn(20, 20, dtype=torch.complex128) + 9 * torch.eye(20)).requires_grad_()
    b = torch.randn(20, 2, dtype=torch.complex128, requires_grad=True)
    with forced(route):
        assert_matches_with_gradients(solve(matrix, b), torch.linalg.solve(matrix, b), [matrix, b], 1e-6)


def test_symmetry_is_not_assumed():
    A = le.lazify(torch.tensor([[2.0, 1], [0, 2]]))
    for route in ("best", "iterative"):
        with forced(route):
            assert_matches(solve(A, torch.tensor([3.0, 2])), torch.ones(2))


@pytest.mark.parametrize("max_memory", [None, "2MB"])
def test_an_ill_conditioned_kernel_is_not_solved_loosely(max_memory):
    x = torch.linspace(0, 1, 801, dtype=torch.float64)
    A = le.ein(lambda i, j: torch.exp(-0.5 * ((x[i] - x[j]) / 0.02) ** 2)) + 0.01 * le.eye(801, dtype=x.dtype)
    dense, b = A.evaluate(), torch.sin(20 * x)
    with le.options(max_memory=max_memory):
        assert residual(dense, solve(A, b), b) <= 1e-8
        assert residual(dense, solve(A, b, tol=1e-11), b) <= 1e-11


def count_products(monkeypatch):
    calls, product_with = [], iterative.product_with

    def counted(A, room):
        multiply = product_with(A, room)
        return lambda b: calls.append(b.shape) or multiply(b)

    monkeypatch.setattr(iterative, "product_with", counted)
    return calls


def test_a_kernel_is_preconditioned(monkeypatch):
    A, b = matern(torch.randn(2000, 3)) + 0.1 * le.eye(2000), torch.randn(2000)
    calls = count_products(monkeypatch)
    with le.options(max_memory="20MB"):
        x = solve(A, b)
    assert residual(A.evaluate(), x, b) <= 1e-4
    assert 0 < len(calls) < 40  # plain CG takes over 150


@pytest.mark.parametrize("symmetric", [True, False])
def test_a_toeplitz_matrix_is_preconditioned(monkeypatch, symmetric):
    column = 1 / torch.arange(1.0, 3002, dtype=torch.float64).sqrt()
    row, b = column if symmetric else column**2, randn(3001)
    calls = count_products(monkeypatch)
    x = solve(le.toeplitz(column, None if symmetric else row), b)
    np.testing.assert_allclose(x, scipy.linalg.solve_toeplitz((column, row), b), atol=1e-6)
    assert 0 < len(calls) < 20


def test_a_kronecker_product_plus_a_diagonal_is_preconditioned(monkeypatch):
    factor = matern(randn(70, 1))
    A, b = torch.kron(factor, factor) + le.diag(0.01 * (1 + torch.rand(4900, dtype=torch.float64))), randn(4900)
    calls = count_products(monkeypatch)
    assert (A @ solve(A, b) - b).norm() <= 1e-8 * b.norm()
    assert 0 < len(calls) < 15


def test_structure_needs_no_matrix():
    n = 250_000
    a, u, b = make("positive").dense[:50, :50], randn(n, 2), randn(n)
    kronecker = torch.kron(torch.kron(le.lazify(a), le.lazify(a)), le.diag(randn(100).exp()))
    for A in (kronecker, kronecker + le.eye(n, dtype=b.dtype), le.diag(b.exp()) + le.lazify(u) @ le.lazify(u.mT)):
        assert (A @ solve(A, b, max_iter=1) - b).norm() <= 1e-8 * b.norm()


def test_a_triangle_too_large_to_store_is_solved_in_blocks():
    x, b = randn(400, 2), randn(400, 2)
    A = matern(x) + 20 * le.eye(400, dtype=x.dtype)
    for triangle in (A.tril(), A.triu()):
        with le.options(max_memory="400KB"):
            found = solve(triangle, b, max_iter=1)
        assert_matches(found, torch.linalg.solve(triangle.evaluate(), b), 1e-8)


def test_many_columns_are_solved_in_groups_that_fit():
    A, b = matern(randn(300, 2)) + le.eye(300, dtype=torch.float64), randn(300, 60)
    with le.options(max_memory="600KB"):
        x = solve(A, b)
    assert residual(A.evaluate(), x, b) <= 1e-8


def test_woodbury_with_a_singular_base_falls_back():
    d, u, b = torch.arange(20.0, dtype=torch.float64), randn(20, 2), randn(20)
    A = le.diag(d) + le.lazify(u) @ le.lazify(u.mT)
    assert_matches(solve(A, b), torch.linalg.solve(A.evaluate(), b), 1e-8)


def test_torch_dispatches_here():
    A, dense, _ = make("general", (2,))
    b = randn(2, N)
    assert_matches(torch.linalg.solve(A, b), torch.linalg.solve(dense, b))
    assert_matches(torch.linalg.solve(A, b, left=False), b @ torch.linalg.inv(dense))
    A, dense, _ = make("kernel")
    assert_matches(torch.logdet(A), torch.logdet(dense))
    assert_matches(torch.linalg.cholesky(A, upper=True), torch.linalg.cholesky(dense, upper=True))


def test_inputs_may_be_dense_or_numpy():
    _, dense, _ = make("general")
    b = randn(N)
    assert_matches(solve(dense.numpy(), b.numpy()), torch.linalg.solve(dense, b))
    assert_matches(solve(dense, le.lazify(b)), torch.linalg.solve(dense, b))


def test_an_indefinite_sparse_matrix_converges_without_room_for_a_basis():
    line = scipy.sparse.diags([-1, 1.75, -1], [-1, 0, 1], shape=(30, 30))
    helmholtz, b = scipy.sparse.kronsum(line, line).tocsr(), randn(900)
    with le.options(max_memory="300KB"):
        x = solve(helmholtz, b)
    assert residual(torch.from_numpy(helmholtz.toarray()), x, b) <= 1e-8


def test_a_long_chain_of_products():
    A = le.lazify(torch.eye(4))
    for _ in range(600):
        A = A @ le.lazify(torch.eye(4) * 1.001)
    assert_matches(solve(A, torch.ones(4)), torch.full((4,), 1.001**-600), 1e-3)


@pytest.mark.parametrize("shift", [50.0, 1e-4], ids=["well conditioned", "ill conditioned"])
def test_far_more_columns_than_rows(shift):
    root, b = torch.randn(12, 6, dtype=torch.float64), torch.randn(12, 40, dtype=torch.float64)
    matrix = root @ root.T + shift * torch.eye(12)
    torch.testing.assert_close(le.linalg.solve(le.lazify(matrix), b), torch.linalg.solve(matrix, b))


@pytest.mark.parametrize(
    ("n", "method", "requires_grad", "is_iterative"),
    [
        (1500, None, False, False),
        (6000, None, False, True),
        (5000, "auto", True, False),
        (11_000, "auto", True, True),
        (11_000, "auto", False, False),
    ],
)
def test_the_route_counts_the_backward_pass_and_favours_an_exact_determinant(n, method, requires_grad, is_iterative):
    A = matern(torch.randn(n, 26), torch.ones((), requires_grad=requires_grad)) + 0.1 * le.eye(n)
    assert isinstance(next(routes(A, Request(2**33, method=method))), iterative.IterativeSolver) == is_iterative

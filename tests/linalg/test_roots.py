import pytest
import scipy.linalg
import torch

import lazyein as le
from lazyein.linalg import costs, sample, sqrt_matmul
from lazyein.linalg.conditional_draws import ConditionalDraws
from lazyein.linalg.roots import _coloured, _ShiftedRoot
from lazyein.linalg.shifted_cg import inverse_root_rule
from tests.linalg.catalogue import N, every_positive_kind, make, matern
from tests.support.checks import assert_matches, assert_matches_with_gradients, randn


@pytest.fixture(params=["dense", "iterative"])
def route(request, monkeypatch):
    if request.param == "iterative":
        monkeypatch.setattr(costs, "bytes_to_diagonalise", lambda A: 2**62)
        monkeypatch.setattr(costs, "factorisation_cost", lambda A, columns=0: 1e30 * (columns > 1000))


def roots(matrix):
    """A^½ and A^−½ by the Denman–Beavers iteration, which autograd follows even at repeated eigenvalues."""
    root, inverse = matrix, torch.eye(matrix.shape[-1], dtype=matrix.dtype)
    for _ in range(9):
        root, inverse = (root + inverse.inverse()) / 2, (inverse + root.inverse()) / 2
    return root, inverse


@every_positive_kind
@pytest.mark.parametrize(("batch", "inverse"), [((), False), ((2,), True)])
def test_roots_and_gradients_match_torch(kind, batch, inverse, route):
    A, dense, leaves = make(kind, batch, requires_grad=True)
    b = randn(N, 2, requires_grad=True)
    assert_matches_with_gradients(sqrt_matmul(A, b, inverse=inverse), roots(dense)[inverse] @ b, [*leaves, b], 1e-5)


def test_a_float32_kernel_under_a_budget_matches_scipy():
    A, b = matern(torch.randn(500, 2)) + 0.05 * le.eye(500), torch.randn(500)
    root = torch.from_numpy(scipy.linalg.sqrtm(A.evaluate().double().numpy()))
    with le.options(max_memory="1MB"):
        found = sqrt_matmul(A, b), sqrt_matmul(A, b, inverse=True)
    for actual, expected in zip(found, (root @ b.double(), torch.linalg.solve(root, b.double())), strict=True):
        assert (actual - expected).norm() <= 2e-4 * expected.norm()


@pytest.mark.parametrize(("lowest", "tol"), [(1e-2, 1e-3), (2e-7, 5e-5), (4e-16, 5e-9)])
def test_the_rational_approximation_meets_its_tolerance(lowest, tol):
    shifts, weights = inverse_root_rule(lowest, tol)
    values = lowest ** torch.linspace(0, 1, 500, dtype=torch.float64)
    assert ((weights / (values[:, None] + shifts)).sum(-1) * values.sqrt() - 1).abs().max() <= tol


@pytest.mark.parametrize("kind", ["kernel", "scaled", "diagonal", "woodbury"])
def test_samples_have_the_covariance(kind, route):
    A, dense, _ = make(kind, (2,))
    draws = sample(A, 1500)
    assert draws.shape == (2, 1500, N)
    white = torch.linalg.solve_triangular(torch.linalg.cholesky(dense), draws.mT, upper=False)
    assert (white @ white.mT / 1500 - torch.eye(N)).abs().max() < 0.15
    assert abs(white.square().mean() - 1) < 0.015


def test_a_singular_covariance_is_sampled_without_jitter(route):
    u = randn(N, 2)
    draws = sample(le.lazify(u) @ le.lazify(u.mT), 1001).mT
    assert (draws - u @ torch.linalg.lstsq(u, draws).solution).norm() <= 1e-5 * draws.norm()


@pytest.mark.parametrize("max_memory", [None, "30MB"])
def test_prior_draws_have_variance_one(max_memory):
    A = matern(torch.linspace(0, 30, 3000)[:, None], 0.1)
    with le.options(max_memory=max_memory):
        assert abs(sample(A, 16).square().mean() - 1) < 0.1


def test_a_generator_makes_samples_repeat_and_samples_have_gradients():
    scale = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
    A = make("kernel").lazy * scale**2
    first, second = (sample(A, 3, generator=torch.Generator().manual_seed(1)) for _ in range(2))
    assert torch.equal(first, second)
    assert not torch.equal(sample(A, 3), sample(A, 3))
    assert_matches(torch.autograd.grad(first.sum(), scale)[0], first.sum() / scale)


def smooth(x, lengthscale):
    return le.ein(lambda i, j: torch.exp(-(((x[i] - x[j]) / lengthscale) ** 2).sum()))


@pytest.mark.parametrize(("dtype", "error"), [(torch.float64, 2e-5), (torch.float32, 1e-3)])
def test_draws_of_a_smooth_kernel_have_its_covariance_along_every_direction(dtype, error, monkeypatch):
    x = torch.rand(160, 3, dtype=dtype)
    x[::40] += 9 * torch.rand(4, 3)  # far from any pivot
    A, identity = smooth(x, 0.6), torch.eye(160, dtype=dtype)
    monkeypatch.delattr(_ShiftedRoot, "run")
    monkeypatch.setattr(ConditionalDraws, "_is_faster", lambda self: True)
    with le.options(solver="iterative"):
        root = _coloured(A, identity).double()
    assert torch.linalg.matrix_norm(root @ root.mT - A.evaluate(), 2) <= error


def test_draws_of_a_smooth_kernel_have_gradients(monkeypatch):
    x, lengthscale = torch.rand(200, 2, dtype=torch.float64), torch.tensor(0.5, dtype=torch.float64, requires_grad=True)
    A, weights = smooth(x, lengthscale), randn(200)
    monkeypatch.delattr(_ShiftedRoot, "run")
    with le.options(solver="iterative"):
        variance = (weights @ _coloured(A, torch.eye(200, dtype=torch.float64))).square().sum()
    assert_matches_with_gradients(variance, weights @ A.evaluate() @ weights, [lengthscale], 1e-4)


def test_a_negative_eigenvalue_that_the_pivots_miss_is_an_error():
    x, v = torch.rand(200, 2, dtype=torch.float64), torch.zeros(200, dtype=torch.float64)
    A = smooth(x, 0.5)
    pivots = ConditionalDraws(A, 1e-3, 16, 2**30).pivots
    v[next(row for row in range(200) if row not in pivots)] = 0.01
    with le.options(solver="iterative"), pytest.raises(le.ConvergenceError, match="not positive semidefinite"):
        sample(A - le.lazify(torch.diag(v)), 1)

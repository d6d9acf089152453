"""Variances under `fast_pred_var`, where exact ones would take long."""

import warnings

import gpytorch
import pytest
import torch
from gpytorch import kernels

import lazyein as le
from lazyein.gp import fuse, variance_bounds
from lazyein.linalg import local
from tests.support.checks import assert_matches


class Model(gpytorch.models.ExactGP):
    def __init__(self, x, kernel, noise):
        super().__init__(x, x.sum(1).sin(), gpytorch.likelihoods.GaussianLikelihood())
        self.kernel, self.likelihood.noise = kernel, noise
        self.to(x.dtype).eval()

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(x.new_zeros(len(x)), self.kernel(x))


@pytest.fixture(autouse=True)
def _as_if_large(monkeypatch):
    monkeypatch.setattr(variance_bounds, "MINUTE", 0)
    monkeypatch.setattr(local, "SHARING", ((32, 3), (4, 2), (1, 1)))
    variance_bounds._warn_once.cache_clear()


def problem(nu=0.5, length=0.3, noise=0.01, dtype=torch.float64, repeats=1):
    """A fused model, its test points, and the exact covariance there. Half of those lie in a gap of the data."""
    x = torch.rand(900, 2, generator=torch.Generator().manual_seed(0)).to(dtype)
    is_hidden = (x - 0.5).norm(dim=1) < 0.2
    x, test = x[~is_hidden][100:].repeat(repeats, 1), torch.cat([x[is_hidden], x[~is_hidden][:100]])
    kernel = kernels.MaternKernel(nu).initialize(lengthscale=length)
    wide = kernels.MaternKernel(nu).initialize(lengthscale=length).double()
    with gpytorch.settings.max_cholesky_size(10**6):
        exact = Model(x.double(), wide, noise)(test.double()).covariance_matrix
    return Model(x, fuse(kernel), noise), test, exact


@pytest.mark.parametrize(("dtype", "repeats"), [(torch.float64, 1), (torch.float32, 1), (torch.float64, 2)])
def test_variances_are_close_upper_bounds_and_covariances_stay_exact(dtype, repeats):
    model, test, exact = problem(dtype=dtype, repeats=repeats)
    with torch.no_grad(), gpytorch.settings.fast_pred_var():
        prediction = model(test)
    with pytest.warns(UserWarning, match="upper bounds"):
        excess = prediction.variance / exact.diagonal() - 1
    assert excess.min() > -1e-4 and 1e-6 < excess.max() < 0.05
    assert_matches(model.likelihood(prediction).variance, prediction.variance + 0.01, 1e-6)
    assert_matches(prediction.covariance_matrix.double(), exact, 1e-4)


def test_it_warns_once_and_has_a_gradient_by_the_kernel():
    model, test, _ = problem()
    with warnings.catch_warnings(record=True) as caught, gpytorch.settings.fast_pred_var():
        warnings.simplefilter("always")
        variances = [model(test).variance for _ in range(2)]
    assert sum("upper bounds" in str(each.message) for each in caught) == 1
    (slope,) = torch.autograd.grad(variances[0].sum(), model.kernel.raw_lengthscale)
    (expected,) = torch.autograd.grad(model(test).variance.sum(), model.kernel.raw_lengthscale)
    assert (slope / expected - 1).abs() < 0.05


@pytest.mark.parametrize("reason", ["setting", "direct", "gradient", "quick", "loose"])
def test_variances_are_otherwise_exact(reason, monkeypatch):
    model, test, exact = problem(*((2.5, 3.0, 1.0) if reason == "loose" else ()))
    monkeypatch.setattr(variance_bounds, "MINUTE", 6e12 if reason == "quick" else 0)
    monkeypatch.setattr(variance_bounds, "MAX_NEIGHBOURS", 300)
    solver = "direct" if reason == "direct" else "auto"
    with gpytorch.settings.fast_pred_var(reason != "setting"), le.options(solver=solver):
        assert_matches(model(test.requires_grad_(reason == "gradient")).variance, exact.diagonal(), 1e-7)


def test_bounds_that_the_sample_refutes_are_not_used(monkeypatch):
    model, test, exact = problem()
    monkeypatch.setattr(variance_bounds, "FIRST_NEIGHBOURS", 1)
    monkeypatch.setattr(variance_bounds, "LAST_GAIN", 100)
    with torch.no_grad(), gpytorch.settings.fast_pred_var():
        assert_matches(model(test).variance, exact.diagonal(), 1e-7)

"""Gaussian processes, against plain GPyTorch on the CPU in float64."""

import copy
import os

import pytest
import torch

import lazyein as le
from tests.devices.device import DEVICE, assert_same, on_stand_in, relative_error, there
from tests.devices.test_precision import tf32
from tests.devices.test_solvers import choose_neighbours

gpytorch = pytest.importorskip("gpytorch")

from lazyein.gp import fuse, variance_bounds  # noqa: E402
from tests.gp import models  # noqa: E402
from tests.gp.test_kernels import KERNELS, WITH_DERIVATIVES  # noqa: E402

FEW = ("rbf, ard", "periodic", "linear", "unknown", "multitask")


def twins(n, kernel, dtype=torch.float64, d=2):
    """A fused model on the device, and a plain one."""
    plain = models.shaken(models.Model(*models.data(n, d), kernel)).double()
    fused = copy.deepcopy(plain).to(DEVICE, dtype)
    fused.covar_module = fuse(fused.covar_module)
    return fused, plain


def errors_of_a_step_and_a_prediction(fused, plain):
    test = torch.rand(20, plain.train_inputs[0].shape[1]).double()
    with models.by_cholesky():
        expected = *models.likelihood_and_gradient(plain), *models.moments(plain, test)
    found = *models.likelihood_and_gradient(fused), *models.moments(fused, test.to(fused.train_targets))
    return list(map(relative_error, found, expected))


@pytest.mark.parametrize("name", [*KERNELS, *WITH_DERIVATIVES] if "LAZYEIN_EXAMPLES" in os.environ else FEW)
def test_kernel(name):
    plain, x = models.shaken((WITH_DERIVATIVES | KERNELS)[name]()).double(), torch.rand(7, 2).double().requires_grad_()
    fused = fuse(copy.deepcopy(plain).to(DEVICE))
    assert_same(fused(*there(x, x[:5] + 1)).to_dense(), plain(x, x[:5] + 1).to_dense(), [x], 1e-7)


@pytest.mark.parametrize(
    ("kernel", "solver"),
    [(models.matern, "auto"), (models.matern, "iterative"), (gpytorch.kernels.LinearKernel, "auto")],
)
def test_step_prediction_and_samples(kernel, solver):
    fused, plain = twins(400, kernel())
    with le.options(solver=solver):
        value, gradient, *moments = errors_of_a_step_and_a_prediction(fused, plain)
        assert max(value, gradient) < (1e-8 if solver == "auto" else 0.02) and max(moments) < 1e-6
        prediction = fused(*there(torch.rand(3, 2).double()))
        draws = prediction.sample(torch.Size([50]))
    assert ((draws.mean(0) - prediction.mean).abs() < prediction.stddev).all()


def test_bounds_on_variances(monkeypatch):
    monkeypatch.setattr(variance_bounds, "MINUTE", 0)
    monkeypatch.setattr("lazyein.gp.prediction.SLIGHT_ENTRIES", 0)
    variance_bounds._warn_once.cache_clear()
    kernel = gpytorch.kernels.MaternKernel(0.5).initialize(lengthscale=0.1)
    (fused, plain), test = twins(300, kernel), torch.rand(40, 2).double()
    with gpytorch.settings.fast_pred_var(), pytest.warns(UserWarning, match="upper bounds"):
        bounds = models.moments(fused, *there(test))[1]
    excess = bounds.cpu() / models.moments(plain, test)[1] - 1
    assert excess.min() > -1e-6 and excess.max() < 0.05


@pytest.mark.parametrize("kernel", [models.matern, gpytorch.kernels.LinearKernel])
def test_tf32_changes_nothing(kernel):
    fused, plain = twins(300, kernel(), torch.float32, d=4)
    with tf32():
        assert max(errors_of_a_step_and_a_prediction(fused, plain)) < 3e-5


@on_stand_in
@pytest.mark.parametrize("route", ["low rank", "neighbours", "direct"])
def test_step_waits_at_most_30_times(route, monkeypatch):
    from tests.support.stand_in import counting_waits

    if route == "neighbours":
        choose_neighbours(monkeypatch)
    fused, _ = twins(600, models.matern().initialize(**{"base_kernel.lengthscale": 0.3}), torch.float32, d=3)
    fused.likelihood.noise = 0.05
    with le.options(solver="direct" if route == "direct" else "iterative"), counting_waits() as waits:
        models.likelihood_and_gradient(fused)
    assert 0 < len(waits) <= 30, "\n".join(waits)

"""Inside GPyTorch's and BoTorch's wrappers a covariance keeps its solvers, or warns that it has lost them."""

import warnings

import pytest
import torch
from gpytorch import kernels as gk
from gpytorch import likelihoods, means, settings
from gpytorch.distributions import MultitaskMultivariateNormal
from linear_operator import operators as ops

import lazyein as le
from lazyein.gp import fuse
from tests.gp.models import Model, assert_agree, data, likelihood_and_gradient, matern, moments, twins
from tests.support.checks import cases

pytestmark = pytest.mark.filterwarnings("error::linear_operator.utils.warnings.NumericalWarning")


@pytest.fixture(autouse=True)
def every_size_is_large():
    with settings.max_cholesky_size(5), settings.max_eager_kernel_size(5):
        yield


class Independent(Model):
    def forward(self, x):
        return MultitaskMultivariateNormal.from_batch_mvn(super().forward(x))


@pytest.mark.parametrize("tasks", [None, 2])
def test_masked_targets_are_left_out_of_the_likelihood(tasks):
    x, y = data(40)
    y[::7] = torch.nan
    parts = (matern(),)
    if tasks:
        y, mean = torch.stack([y, y.roll(1)], -1), means.MultitaskMean(means.ConstantMean(), 2)
        parts = gk.MultitaskKernel(matern(), 2), likelihoods.MultitaskGaussianLikelihood(2), mean
    with settings.observation_nan_policy("mask"):
        assert_agree(likelihood_and_gradient, *twins(x, y, *parts))


def test_a_batch_of_masked_targets_shares_one_covariance():
    x, y = data(40)
    y[::7] = torch.nan
    with settings.observation_nan_policy("mask"):
        assert_agree(likelihood_and_gradient, *twins(x, torch.stack([y, y.cos()]), matern()))


def test_a_fused_kernel_inside_a_multitask_one_warns_of_fast_variances():
    (x, y), kernel = data(40), gk.MultitaskKernel(fuse(matern()), 2)
    parts = likelihoods.MultitaskGaussianLikelihood(2), means.MultitaskMean(means.ConstantMean(), 2)
    model = Model(x, torch.stack([y, -y], -1), kernel, *parts)
    likelihood_and_gradient(model)
    with settings.fast_pred_var(), pytest.warns(RuntimeWarning, match="outermost kernel"):
        model.eval()(x[:3])


@pytest.mark.parametrize("is_fast", [False, True])
@pytest.mark.parametrize("batch", [(), (3, 1)])
def test_independent_tasks(is_fast, batch):
    (x, y), test, two = data(40), torch.rand(*batch, 4, 2), torch.Size([2])
    parts = likelihoods.MultitaskGaussianLikelihood(2), means.ConstantMean(batch_shape=two)
    fused, plain = twins(x, torch.stack([y, y.cos()], -1), matern(batch_shape=two), *parts)
    fused.__class__ = plain.__class__ = Independent

    def measure(model):
        return likelihood_and_gradient(model), moments(model, test), model(test).covariance_matrix

    with settings.fast_pred_var(is_fast):
        assert_agree(measure, fused, plain)


def test_a_rescaled_posterior_is_sampled_without_its_covariance():
    model, x = Model(*data(30), fuse(matern())), 40 * torch.rand(600, 2)
    D = ops.DiagLinearOperator(torch.linspace(1, 5, 600))
    with torch.no_grad():
        covariance = model.eval()(x).lazy_covariance_matrix
        scaled, expected = D @ covariance @ D, D.to_dense() @ covariance.to_dense() @ D.to_dense()
        torch.testing.assert_close((scaled.diagonal(), scaled.to_dense()), (expected.diagonal(), expected))
        torch.testing.assert_close(scaled[3:9, :4].to_dense(), expected[3:9, :4])
        with le.options(max_memory="2MB"):
            scores = scaled.zero_mean_mvn_samples(8) / expected.diagonal().sqrt()
    assert scores.square().mean().item() == pytest.approx(1, abs=0.15)


def test_other_products_with_diagonals_are_left_alone():
    K, left, right = fuse(matern())(torch.rand(4, 2)), torch.rand(4), torch.rand(4)
    product = ops.DiagLinearOperator(left) @ K @ ops.DiagLinearOperator(right)
    torch.testing.assert_close(product.to_dense(), left[:, None] * K.to_dense() * right)
    assert type(ops.DiagLinearOperator(left) @ ops.ToeplitzLinearOperator(right)) is ops.MatmulLinearOperator


KEPT = {
    "scaled": lambda fuse: gk.ScaleKernel(fuse(gk.MaternKernel())),
    "sum": lambda fuse: gk.ScaleKernel(fuse(gk.MaternKernel()) + gk.RBFKernel()),
    "product": lambda fuse: fuse(gk.MaternKernel()) * fuse(gk.RBFKernel()),
}
LOST = {
    "sum of fused terms": lambda: gk.ScaleKernel(fuse(gk.MaternKernel())) + gk.ScaleKernel(fuse(gk.RBFKernel())),
    "sum": lambda: gk.RBFKernel() + fuse(gk.MaternKernel()),
    "product": lambda: gk.RBFKernel() * fuse(gk.MaternKernel()),
}


@cases("make", KEPT)
def test_an_inner_kernel_that_keeps_its_solvers(make):
    (x, y), test = data(40), torch.rand(4, 2)
    models = Model(x, y, make(fuse)), Model(x, y, make(lambda kernel: kernel))
    assert_agree(lambda model: (likelihood_and_gradient(model), moments(model, test)), *models)


@pytest.mark.parametrize("is_fast", [False, True])
@cases("make", LOST)
def test_an_inner_kernel_that_loses_them_says_once_where_to_put_fuse(make, is_fast):
    model = Model(*data(40), make())
    with warnings.catch_warnings(record=True) as caught, settings.fast_pred_var(is_fast):
        warnings.simplefilter("default")
        for _ in range(2):
            moments(model.train(), torch.rand(4, 2))
    assert sum("outermost kernel" in str(warning.message) for warning in caught) == 1
    with settings.max_cholesky_size(100):  # which is exact, and so is quiet
        moments(model.train(), torch.rand(4, 2))

"""Low-rank and multitask models keep their structure, and match plain GPyTorch with Cholesky."""

import copy

import pytest
import torch
from gpytorch import kernels as gk
from gpytorch import likelihoods, means, settings
from gpytorch.distributions import MultivariateNormal

import lazyein as le
from lazyein.gp import fuse
from lazyein.gp.prediction import PredictionStrategy
from lazyein.linalg.dense import DenseSolver
from lazyein.linalg.iterative import IterativeSolver
from tests.gp.models import Model, assert_agree, data, likelihood_and_gradient, matern, moments, shaken, twins
from tests.support.checks import cases

LOW_RANK = {
    "linear": gk.LinearKernel,
    "affine": lambda: gk.ScaleKernel(gk.LinearKernel()) + gk.ConstantKernel(),
    "random features": lambda: gk.ScaleKernel(gk.RFFKernel(20, 2)),
    "spectral delta": lambda: gk.SpectralDeltaKernel(2, 8) + gk.LinearKernel(),
}


@pytest.fixture
def sizes(monkeypatch):
    """Of the matrices that are factorised. Nothing may iterate."""
    found, original = [], DenseSolver._factorise

    def factorise(solver, matrix, is_symmetric):
        found.append(matrix.shape[-1])
        return original(solver, matrix, is_symmetric)

    monkeypatch.setattr(DenseSolver, "_factorise", factorise)
    monkeypatch.delattr(IterativeSolver, "_solve")
    monkeypatch.delattr(IterativeSolver, "slogdet")
    return found


def by_dense_algebra(model, x):
    """GPyTorch's own prediction for a scaled kernel of low rank leaves the scale out of the weights' precision."""
    (train,), n = model.train_inputs, model.train_targets.shape[-1]
    joint = model.forward(torch.cat([train.expand(*x.shape[:-2], -1, -1), x], -2))
    mean, K = joint.mean, joint.covariance_matrix
    gain = torch.linalg.solve(K[..., :n, :n] + model.likelihood.noise[..., None] * torch.eye(n), K[..., :n, n:]).mT
    shift = gain @ (model.train_targets - mean[..., :n]).unsqueeze(-1)
    return mean[..., n:] + shift.squeeze(-1), K[..., n:, n:] - gain @ K[..., :n, n:]


@cases("make", LOW_RANK)
def test_a_low_rank_kernel_is_never_solved_with_whole(make, sizes):
    (fused, plain), x = twins(*data(700), make()), torch.rand(60, 2)
    assert_agree(likelihood_and_gradient, fused, plain)
    prediction, (mean, covariance) = fused.eval()(x), by_dense_algebra(plain, x)
    torch.testing.assert_close((prediction.mean, prediction.covariance_matrix), (mean, covariance))
    torch.testing.assert_close(fused.likelihood(prediction).variance, covariance.diagonal() + plain.likelihood.noise)
    assert not sizes


@pytest.mark.parametrize("detach", [True, False])
@pytest.mark.parametrize(("own", "test"), [((), (1,)), ((), (3, 4)), ((2,), (2, 4))])
def test_gradients_of_a_low_rank_prediction(detach, own, test, sizes):
    (x, y), own = data(30), torch.Size(own)
    kernel = gk.ScaleKernel(gk.RFFKernel(3, 2, batch_shape=own), batch_shape=own)
    (fused, plain), test = twins(x, y.expand(*own, -1), kernel), torch.rand(*test, 2, requires_grad=True)
    with torch.inference_mode():
        fused.eval()(test.detach())

    def gradients(model, mean, covariance):
        return torch.autograd.grad(mean.sin().sum() + covariance.sum(), [test, *([] if detach else model.parameters())])

    with settings.detach_test_caches(detach):
        found = fused(test)
    expected = gradients(plain, *by_dense_algebra(plain, test))
    torch.testing.assert_close(gradients(fused, found.mean, found.covariance_matrix), expected)
    assert not sizes


def test_low_rank_variances_keep_their_digits_in_float32(float32):
    x, y = data(50_000)
    model, test = Model(x, y, fuse(gk.LinearKernel())), torch.rand(5, 2)
    model.likelihood.noise = 1e-3  # the variances are a hundred-millionth of the prior's
    precision = x.double().T @ x.double() / model.likelihood.noise + torch.eye(2) / model.covar_module.variance
    with torch.no_grad():
        found = model.eval()(test).lazy_covariance_matrix.diagonal()
        expected = (test.double() @ precision.inverse() * test).sum(1)
    torch.testing.assert_close(found.double(), expected, rtol=1e-4, atol=0)


def test_second_derivative_of_a_low_rank_likelihood_with_fixed_noise(sizes):
    def measure(model):
        value = model.likelihood(model(*model.train_inputs)).log_prob(model.train_targets)
        slopes = torch.autograd.grad(value, [*model.parameters()], create_graph=True)
        return slopes, torch.autograd.grad(sum(slope.square().sum() for slope in slopes), [*model.parameters()])

    likelihood = likelihoods.FixedNoiseGaussianLikelihood(0.1 + torch.rand(30), learn_additional_noise=True)
    assert_agree(measure, *twins(*data(30), gk.ScaleKernel(gk.RFFKernel(3, 2)), likelihood))
    assert not sizes


def test_many_random_features_and_little_noise_in_float32(float32):
    (fused, _), x = twins(*data(3000), gk.ScaleKernel(gk.RFFKernel(40, 2))), torch.rand(9, 2)
    fused.likelihood.noise = 2e-3
    wide = copy.deepcopy(fused).double()
    found, expected = ((*likelihood_and_gradient(m), *moments(m, x.to(m.train_targets))) for m in (fused, wide))
    for narrow, exact in zip(found, expected, strict=True):
        assert (narrow - exact).norm() <= 1e-3 * exact.norm()


def test_low_rank_samples_have_the_posteriors_covariance():
    (fused, plain), x = twins(*data(15), gk.LinearKernel()), torch.rand(4, 2)
    expected = by_dense_algebra(plain, x)[1]
    draws = fused.eval()(x).rsample(torch.Size([20_000]))
    torch.testing.assert_close(draws.T.cov(), expected, rtol=0, atol=0.04 * expected.max().item())


@pytest.mark.parametrize(("n", "tasks", "rank"), [(230, 3, 0), (230, 3, 2), (20, 40, 0)])
def test_a_kronecker_model_with_a_noise_for_each_task_is_never_solved_with_whole(n, tasks, rank, sizes):
    parts = likelihoods.MultitaskGaussianLikelihood(tasks, rank=rank), means.MultitaskMean(means.ZeroMean(), tasks)
    fused, plain = twins(data(n)[0], torch.randn(n, tasks), gk.MultitaskKernel(matern(), tasks), *parts)
    x = torch.rand(3, 2)
    assert_agree(lambda model: (likelihood_and_gradient(model), moments(model, x)), fused, plain)
    assert max(sizes, default=0) <= n


class Hadamard(Model):
    def forward(self, x):
        return MultivariateNormal(self.mean_module(x), self.covar_module(x[..., :1]).mul(self.tasks(x[..., 1:])))


def test_a_hadamard_model_is_one_formula_and_stores_no_block():
    (x, y), test = data(60), 2 * torch.rand(20_000, 2)
    fused = Hadamard(x, y, fuse(matern()))
    fused.tasks = shaken(gk.IndexKernel(2))
    plain = Model(x, y, matern(active_dims=[0]) * gk.IndexKernel(2, active_dims=[1]))
    plain.covar_module.kernels[1].load_state_dict(fused.tasks.state_dict(), strict=False)
    assert_agree(likelihood_and_gradient, fused, plain)
    with le.options(max_memory="4MB"):  # the test × train block takes 10 MB
        found = moments(fused, test)
    assert isinstance(fused.prediction_strategy, PredictionStrategy)
    torch.testing.assert_close([part[:9] for part in found], list(moments(plain, test[:9])))

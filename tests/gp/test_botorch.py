"""BoTorch's models and acquisition functions, with a fused kernel and with the plain one."""

from contextlib import ExitStack
from importlib import import_module

import gpytorch
import pytest
import torch
from gpytorch import settings

import lazyein as le
from lazyein.gp import fuse
from tests.gp.models import Model, assert_agree, data, likelihood_and_gradient, matern

BOUNDS = [[0.0, 0.0], [1.0, 1.0]]
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def botorch():
    """Importing it changes GPyTorch's settings for the whole process. Here they change only for one test."""
    fast = settings.fast_computations
    values = import_module("linear_operator").settings.cholesky_max_tries, settings.max_cholesky_size
    with ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        for flag in (fast.covar_root_decomposition, fast.log_prob, fast.solves):
            patch.setattr(flag, "_default", False)
        for value in (*values, settings.max_eager_kernel_size):
            patch.setattr(value, "_global_value", value.value())
        yield import_module("botorch")


def models(botorch, outputs=1):
    x, y = data(12)
    y, batch = torch.stack([y, y.cos()][:outputs], -1), torch.Size([outputs] if outputs > 1 else [])
    kernels = fuse(matern(ard_num_dims=2, batch_shape=batch)), matern(ard_num_dims=2, batch_shape=batch)
    return [botorch.models.SingleTaskGP(x / 2, y, covar_module=kernel) for kernel in kernels]


def test_fitting_and_optimising_find_the_same_candidate(botorch):
    def candidate(model):
        torch.manual_seed(0)
        botorch.fit_gpytorch_mll(gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model))
        improvement = botorch.acquisition.LogExpectedImprovement(model, best_f=1.0)
        return botorch.optim.optimize_acqf(improvement, torch.tensor(BOUNDS), q=1, num_restarts=2, raw_samples=16)

    assert_agree(candidate, *models(botorch), 1e-3)


@pytest.mark.parametrize("name", ["qLogNoisyExpectedImprovement", "qKnowledgeGradient"])
def test_monte_carlo_acquisition_and_its_gradient(botorch, name):
    x = torch.rand(3, 6, 2, requires_grad=True)

    def measure(model):
        torch.manual_seed(0)
        argument = 4 if name == "qKnowledgeGradient" else model.train_inputs[0]
        value = getattr(botorch.acquisition, name)(model, argument)(x)
        return value, torch.autograd.grad(value.sum(), x)

    assert_agree(measure, *models(botorch), 1e-5)


def test_two_outputs(botorch):
    x = torch.rand(3, 4, 2)

    def measure(model):
        posterior = model.posterior(x, observation_noise=True)
        draws = botorch.sampling.SobolQMCNormalSampler(torch.Size([2]), seed=0)(posterior)
        return posterior.mean, posterior.variance, draws

    assert_agree(measure, *models(botorch, outputs=2))


def test_draws_of_a_kronecker_model_have_its_variance(botorch):
    x, y = data(12)
    kernel = fuse(gpytorch.kernels.RBFKernel())
    model = botorch.models.KroneckerMultiTaskGP(x / 2, torch.stack([y, y.cos()], -1), data_covar_module=kernel)
    posterior = model.posterior(torch.rand(3, 2))
    torch.testing.assert_close(posterior.rsample(torch.Size([4000])).var(0), posterior.variance, rtol=0.1, atol=0)


def test_a_factor_is_refused_under_an_iterative_solver(botorch):
    with le.options(solver="iterative"), pytest.raises(ValueError, match="log_prob=True"):
        likelihood_and_gradient(Model(*data(10), fuse(matern())))


def test_thompson_sampling_stores_no_covariance(botorch):
    model, x = models(botorch)[0], 30 * torch.rand(500, 2)
    with le.options(max_memory="1.5MB"), torch.no_grad():  # the covariance takes 2 MB
        posterior = model.posterior(x)
        scores = (posterior.rsample(torch.Size([8])) - posterior.mean) / posterior.variance.sqrt()
    assert scores.square().mean().item() == pytest.approx(1, abs=0.15)


def test_a_factor_over_the_budget_says_how_to_do_without(botorch):
    model = Model(*data(400), fuse(matern()))
    with le.options(max_memory="1MB"):
        with pytest.raises(le.MemoryBudgetError, match="log_prob=True"):
            likelihood_and_gradient(model)
        with settings.fast_computations(log_prob=True):
            assert likelihood_and_gradient(model)[0].isfinite()

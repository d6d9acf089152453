"""Kernels and models, and plain GPyTorch with Cholesky as their oracle."""

import copy
from contextlib import contextmanager

import gpytorch
import torch
from gpytorch import kernels as gk
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal

from lazyein.gp import FormulaKernel, fuse


class Laplace(gk.Kernel):
    """Has no formula, and ignores `diag`."""

    has_lengthscale = True

    def forward(self, x1, x2, **params):
        a, b = x1 / self.lengthscale, x2 / self.lengthscale
        return torch.exp(-(a.unsqueeze(-2) - b.unsqueeze(-3)).abs().sum(-1))


class DoubledRBF(gk.RBFKernel):
    def forward(self, x1, x2, **params):
        return 2 * super().forward(x1, x2, **params)


class Cauchy(FormulaKernel):
    has_lengthscale = True

    def pair(self, a, b):
        return 1 / (1 + ((a - b) / self.lengthscale).square().sum())


def matern(**kwargs):
    return gk.ScaleKernel(gk.MaternKernel(1.5, **kwargs))


def shaken(module):
    """With every parameter different, so that none can stand in for another."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    return module


class Model(gpytorch.models.ExactGP):
    def __init__(self, x, y, kernel, likelihood=None, mean=None, network=None):
        super().__init__(x, y, likelihood or gpytorch.likelihoods.GaussianLikelihood())
        self.mean_module, self.covar_module = mean or gpytorch.means.ConstantMean(), kernel
        self.network = network or torch.nn.Identity()

    def forward(self, x):
        x = self.network(x)
        mean = self.mean_module(x)
        is_multitask = isinstance(self.mean_module, gpytorch.means.MultitaskMean)
        return (MultitaskMultivariateNormal if is_multitask else MultivariateNormal)(mean, self.covar_module(x))


def data(n, d=2, batch=()):
    x = 2 * torch.rand(*batch, n, d)
    return x, torch.sin(3 * x.sum(-1)) + 0.1 * torch.randn(*batch, n)


def twins(*args, **kwargs):
    """A fused model, and a plain one with equal parameters of its own."""
    plain = shaken(Model(*args, **kwargs))
    fused = copy.deepcopy(plain)
    fused.covar_module = fuse(fused.covar_module)
    return fused, plain


@contextmanager
def by_cholesky():
    with gpytorch.settings.max_cholesky_size(10**6), gpytorch.settings.max_eager_kernel_size(10**6):
        yield


def likelihood_and_gradient(model):
    model.train()
    mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    value = mll(model(*model.train_inputs), model.train_targets)
    gradients = torch.autograd.grad(value.sum(), list(model.parameters()), materialize_grads=True)
    return value.detach(), torch.cat([gradient.flatten() for gradient in gradients])


def moments(model, x):
    with torch.no_grad():
        prediction = (model.eval() if model.training else model)(x)
        return prediction.mean, prediction.variance


def assert_agree(measure, fused, plain, tolerance=1e-7):
    with by_cholesky():
        expected = measure(plain)
    torch.testing.assert_close(measure(fused), expected, rtol=tolerance, atol=tolerance)

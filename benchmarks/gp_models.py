"""GPyTorch models for the Gaussian-process suite, and a float64 oracle. Importing this imports GPyTorch."""

import math
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .model import LAZYEIN
from .peers import keops

with suppress(ModuleNotFoundError):
    keops()  # GPyTorch would import it, with messages that land inside the tables.

import gpytorch
from gpytorch import kernels

from lazyein.gp import fuse

exactly = partial(gpytorch.settings.max_cholesky_size, 10**6)


class Model(gpytorch.models.ExactGP):
    def __init__(self, x: Tensor, y: Tensor, kernel: kernels.Kernel, contender: str) -> None:
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.mean_module = gpytorch.means.ConstantMean()
        self.covar_module = fuse(kernel) if contender.startswith(LAZYEIN) else kernel
        self.to(x.dtype)

    def forward(self, x: Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))

    def step(self) -> tuple[Tensor, Tensor]:
        """The log-likelihood of a point, and the gradient of its negative, which is also left for an optimiser."""
        self.train().zero_grad()
        value = gpytorch.mlls.ExactMarginalLogLikelihood(self.likelihood, self)(
            self(*self.train_inputs), self.train_targets
        )
        (-value).backward()
        return value.detach(), torch.cat([parameter.grad.flatten() for parameter in self.parameters()])

    def fit(self, steps: int, rate: float) -> None:
        optimiser = torch.optim.Adam(self.parameters(), lr=rate)
        for _ in range(steps):
            self.step()
            optimiser.step()

    @torch.no_grad()
    def predict(self, x: Tensor) -> gpytorch.distributions.MultivariateNormal:
        return (self.eval() if self.training else self)(x)


def matern(x: Tensor, y: Tensor, contender: str, nu: float = 1.5) -> Model:
    """At GPyTorch's initial hyperparameters."""
    if "KeOps" in contender:
        keops()  # without it, GPyTorch would quietly use its dense kernel
    kernel = (kernels.keops if "KeOps" in contender else kernels).MaternKernel(nu)
    return Model(x, y, kernels.ScaleKernel(kernel), contender)


def fitted_to_protein(x: Tensor, y: Tensor, contender: str) -> Model:
    """Near the optimum. The initial noise is six times as large, which would make the solves much easier."""
    model = matern(x, y, contender)
    model.covar_module.base_kernel.lengthscale, model.covar_module.outputscale, model.likelihood.noise = 0.45, 0.7, 0.12
    return model


def mauna_loa(x: Tensor, y: Tensor, contender: str) -> Model:
    """Trend, season and irregularities, after section 5.4.3 of Rasmussen and Williams, in ppm and years."""

    def scaled(kernel: kernels.Kernel, deviation: float) -> kernels.Kernel:
        return kernels.ScaleKernel(kernel).initialize(outputscale=deviation**2)

    season = kernels.PeriodicKernel().initialize(period_length=1.0, lengthscale=1.3**2)
    kernel = (
        scaled(kernels.RBFKernel().initialize(lengthscale=67.0), 66.0)
        + scaled(kernels.RBFKernel().initialize(lengthscale=90.0) * season, 2.4)
        + scaled(kernels.RQKernel().initialize(lengthscale=1.2, alpha=0.78), 0.66)
    )
    model = Model(x, y, kernel, contender)
    model.mean_module.constant, model.likelihood.noise = 340.0, 0.12
    return model


class Results(NamedTuple):
    likelihood: Tensor
    gradient: Tensor
    means: Tensor
    variances: Tensor


def results(model: Model, test: Tensor) -> Results:
    likelihood, gradient = model.step()
    prediction = model.predict(test)
    return Results(likelihood, gradient, prediction.mean, prediction.variance)


def matern_by_cholesky(model: Model, test: Tensor) -> Results:
    """For a Matérn 3/2 model in float64. It takes a third of the time and memory of GPyTorch's own Cholesky route."""
    (x,), y = model.train_inputs, model.train_targets
    kernel, mean = model.covar_module, model.mean_module.constant
    length, scale, noise = kernel.base_kernel.lengthscale.squeeze(), kernel.outputscale, model.likelihood.noise[0]

    def entries(points: Tensor) -> Tensor:
        r = torch.cdist(points, x, compute_mode="donot_use_mm_for_euclid_dist") * (math.sqrt(3) / length)
        return scale * (1 + r) * torch.exp(-r)

    with torch.no_grad():
        matrix = torch.cat([entries(block) for block in x.split(256)])
        matrix.diagonal().add_(noise)
        factor = torch.linalg.cholesky(matrix)
        inverse = torch.cholesky_inverse(factor)
        weights, cross = inverse @ (y - mean), entries(test)
        value = -((y - mean) @ weights / 2 + factor.diagonal().log().sum()) / len(x) - math.log(2 * math.pi) / 2
        moments = mean + cross @ weights, scale - (cross @ inverse * cross).sum(1)
        slopes = inverse.addr_(weights, weights, alpha=-1).div_(2 * len(x))  # of the loss, by each entry
    model.zero_grad()
    (slopes.trace() * noise - mean * weights.sum() / len(x)).backward()
    for block, part in zip(x.split(256), slopes.split(256), strict=True):
        (entries(block) * part).sum().backward(retain_graph=True)
    return Results(value, torch.cat([parameter.grad.flatten() for parameter in model.parameters()]), *moments)

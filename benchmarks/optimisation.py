"""Bayesian optimisation in BoTorch. Importing this changes GPyTorch's settings for the rest of the process."""

import warnings
from typing import Any

import botorch
import torch
from botorch.generation import MaxPosteriorSampling
from botorch.models.utils.gpytorch_modules import get_covar_module_with_dim_scaled_prior
from torch import Tensor

from .gp_models import gpytorch
from .tutorials import Fuse

FEATURES = 6
objective = botorch.test_functions.Hartmann(FEATURES, negate=True)


def fitted(x: Tensor, fuse: Fuse) -> Any:
    """BoTorch's default model, which standardises its targets."""
    kernel = fuse(get_covar_module_with_dim_scaled_prior(FEATURES))
    model = botorch.models.SingleTaskGP(x, objective(x).unsqueeze(-1), covar_module=kernel)
    botorch.fit_gpytorch_mll(gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model))
    return model


def points(count: int, seed: int) -> Tensor:
    return torch.rand(count, FEATURES, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def loop(rows: int, rounds: int, fuse: Fuse) -> Tensor:
    """Fit, and add the two points of the greatest expected improvement. Returns the model's last means."""
    x, bounds = points(rows, 0), torch.tensor([[0.0], [1.0]], dtype=torch.float64).expand(2, FEATURES)
    with torch.random.fork_rng(), warnings.catch_warnings(action="ignore"):
        torch.manual_seed(0)
        for _ in range(rounds):
            model = fitted(x, fuse)
            improvement = botorch.acquisition.qLogExpectedImprovement(model, objective(x).max())
            found, _ = botorch.optim.optimize_acqf(improvement, bounds, 2, 4, 128, {"maxiter": 25})
            x = torch.cat([x, found])
    return model.posterior(x[:rows]).mean.detach()


@torch.no_grad()
def thompson(model: Any, candidates: Tensor) -> Tensor:
    """The candidate at which one joint draw from the posterior is greatest."""
    return MaxPosteriorSampling(model)(candidates)

"""The models of GPyTorch's exact and multitask tutorials, with and without `fuse`. Importing this imports GPyTorch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .gp_models import gpytorch, kernels

likelihoods, means, distributions = gpytorch.likelihoods, gpytorch.means, gpytorch.distributions

Fuse = Callable[[Any], Any]
TASKS = 2


class Regression(gpytorch.models.ExactGP):
    def __init__(self, x: Any, y: Tensor, kernel: Any, likelihood: Any = None, mean: Any = None) -> None:
        super().__init__(x, y, likelihood or likelihoods.GaussianLikelihood())
        self.mean_module, self.covar_module = mean or means.ConstantMean(), kernel

    def forward(self, x: Tensor) -> Any:
        return distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


class Kronecker(Regression):
    def forward(self, x: Tensor) -> Any:
        return distributions.MultitaskMultivariateNormal(self.mean_module(x), self.covar_module(x))


class Independent(Regression):
    def forward(self, x: Tensor) -> Any:
        return distributions.MultitaskMultivariateNormal.from_batch_mvn(super().forward(x))


class Hadamard(Regression):
    def __init__(self, x: Tensor, y: Tensor, kernel: Any) -> None:
        super().__init__((x, torch.arange(len(x))[:, None] % TASKS), y, kernel)
        self.task_covar_module = kernels.IndexKernel(TASKS, rank=1)

    def forward(self, x: Tensor, task: Tensor) -> Any:  # type: ignore[override]
        covariance = self.covar_module(x).mul(self.task_covar_module(task))
        return distributions.MultivariateNormal(self.mean_module(x), covariance)


def _data(rows: int, features: int = 1, tasks: int | None = None) -> tuple[Tensor, Tensor]:
    x = torch.rand(rows, features)
    phases = 6.28 * x.mean(1) if tasks is None else 6.28 * x.mean(1, keepdim=True) + torch.arange(tasks)
    return x, phases.sin() + 0.2 * torch.randn(phases.shape)


def _single(make: Callable[[], Any], features: int = 1) -> Callable[[int, Fuse], Regression]:
    return lambda rows, fuse: Regression(*_data(rows, features), fuse(make()))


def _classification(rows: int, fuse: Fuse) -> Regression:
    x, y = _data(rows, 2)
    likelihood = likelihoods.DirichletClassificationLikelihood(y.round().clamp(-1, 1).long() + 1, 0.01, True)
    batch = torch.Size([likelihood.num_classes])
    kernel = kernels.ScaleKernel(kernels.RBFKernel(batch_shape=batch), batch_shape=batch)
    mean = means.ConstantMean(batch_shape=batch)
    return Regression(x, likelihood.transformed_targets, fuse(kernel), likelihood, mean)


def _kronecker(tasks: int, noise_rank: int = 0) -> Callable[[int, Fuse], Regression]:
    def build(rows: int, fuse: Fuse) -> Regression:
        kernel = kernels.MultitaskKernel(kernels.RBFKernel(), tasks, rank=1)
        likelihood = likelihoods.MultitaskGaussianLikelihood(tasks, rank=noise_rank)
        if not noise_rank:
            likelihood.task_noises = torch.linspace(0.05, 0.5, tasks)
        mean = means.MultitaskMean(means.ConstantMean(), tasks)
        return Kronecker(*_data(rows, tasks=tasks), fuse(kernel), likelihood, mean)

    return build


def _independent(rows: int, fuse: Fuse) -> Regression:
    batch = torch.Size([TASKS])
    kernel = kernels.ScaleKernel(kernels.RBFKernel(batch_shape=batch), batch_shape=batch)
    parts = likelihoods.MultitaskGaussianLikelihood(TASKS), means.ConstantMean(batch_shape=batch)
    return Independent(*_data(rows, tasks=TASKS), fuse(kernel), *parts)


MODELS: dict[str, Callable[[int, Fuse], Regression]] = {
    "simple": _single(lambda: kernels.ScaleKernel(kernels.RBFKernel())),
    "spectral mixture": _single(lambda: kernels.SpectralMixtureKernel(4)),
    "spectral delta": _single(lambda: kernels.ScaleKernel(kernels.SpectralDeltaKernel(8, 128)), 8),
    "random features": _single(lambda: kernels.ScaleKernel(kernels.RFFKernel(128, 8)), 8),
    "linear": _single(kernels.LinearKernel, 8),
    "distributional": _single(lambda: kernels.ScaleKernel(kernels.GaussianSymmetrizedKLKernel()), 2),
    "classification": _classification,
    "Kronecker": _kronecker(TASKS),
    "Kronecker of 20 tasks": _kronecker(20),
    "Kronecker with correlated noise": _kronecker(4, noise_rank=1),
    "independent tasks": _independent,
    "Hadamard": lambda rows, fuse: Hadamard(*_data(rows), fuse(kernels.RBFKernel())),
}


def build(name: str, rows: int, fuse: Fuse) -> Regression:
    """The same data and parameters on every call."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return MODELS[name](rows, fuse)


def step(model: Regression) -> Tensor:
    """The log-likelihood of a point, after its backward pass."""
    model.train().zero_grad()
    mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    value = mll(model(*model.train_inputs), model.train_targets).sum()
    value.backward()
    return value.detach()


def _test_points(model: Regression, rows: int) -> list[Tensor]:
    return [x[:rows] * 0.99 if x.is_floating_point() else x[:rows] for x in model.train_inputs]


@torch.no_grad()
def predict(model: Regression, rows: int) -> Tensor:
    """Means and variances from a model that has just been trained, under `fast_pred_var()` as in the tutorials."""
    with gpytorch.settings.fast_pred_var():
        prediction = model.train().eval()(*_test_points(model, rows))
        return torch.stack([prediction.mean, prediction.variance])


@torch.no_grad()
def exactly(model: Regression, rows: int | None) -> Tensor:
    """What `predict` gives for so many rows, or else what `step` gives, by a Cholesky factor of the dense prior."""
    with gpytorch.settings.max_cholesky_size(10**6):
        train = model.likelihood(model.forward(*model.train_inputs))
        factor, n = torch.linalg.cholesky(train.covariance_matrix), train.loc.shape[-1]
        targets = model.train_targets.reshape(train.loc.shape)
        if rows is None:
            return torch.distributions.MultivariateNormal(train.loc, scale_tril=factor).log_prob(targets).sum() / n
        joint = model.forward(*map(torch.cat, zip(model.train_inputs, _test_points(model, rows), strict=True)))
        K = joint.covariance_matrix
    columns = torch.cat([(targets - train.loc).unsqueeze(-1), K[..., :n, n:]], -1)
    weights, cross = torch.linalg.solve_triangular(factor, columns, upper=False).tensor_split([1], -1)
    moments = joint.loc[..., n:] + (weights * cross).sum(-2), K.diagonal(0, -2, -1)[..., n:] - cross.square().sum(-2)
    return torch.stack(moments).view(2, *joint.batch_shape, rows, *joint.event_shape[1:])

"""Solvers, a GP step, trees and complex formulas. They have no targets: each is checked, and timed."""

import math
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

import lazyein as le

from .. import data
from ..accuracy import relative_error, row_error
from ..kernels import GAUSSIAN
from ..model import LAZYEIN, Case, InfeasibleError, Settings, Suite, Workload
from .timing import WARM_TIME

SOLVED, GP_POINTS, TREE_POINTS, WAVES = 20_000, 10_000, 1_000_000, 50_000
NOISE, EIGENVALUES, NEIGHBOURS, TOLERANCE = 0.1, 8, 10, 1e-4
# No size is scaled below this, which Lanczos needs.
MIN_POINTS = 64


def _size(settings: Settings, full: int) -> int:
    return max(settings.scaled(full), MIN_POINTS)


def _under(call: Callable[[], Any], **options: Any) -> Callable[[], Any]:
    def run() -> Any:
        with le.options(**options):
            return call()

    return run


def _system(
    device: torch.device, settings: Settings
) -> tuple[Callable[[], le.LazyTensor], Callable[[], Tensor], Tensor]:
    """A Gaussian kernel plus noise: lazy, and dense in float64. Also a right-hand side."""
    n = _size(settings, SOLVED)
    x, b = (tensor.to(device) for tensor in data.normal((n, 3), (n, 1)))

    def dense() -> Tensor:
        matrix = GAUSSIAN.profile_in_place(torch.cdist(x.double(), x.double()).square_())
        matrix.diagonal().add_(NOISE)
        return matrix

    return lambda: GAUSSIAN.lazy(x, x) + NOISE * le.eye(n), dense, b


def _solve(device: torch.device, settings: Settings) -> Workload:
    lazy, dense, b = _system(device, settings)

    def solve() -> Tensor:
        return le.linalg.solve(lazy(), b)

    contenders = {LAZYEIN: solve} | {
        f"{LAZYEIN}, {kind}": _under(solve, solver=kind) for kind in ("iterative", "direct")
    }
    # In float32, rounding leaves a residual of up to about 1e-3 here.
    return Workload(contenders, lambda x: relative_error(dense() @ x.double(), b.double()), 3e-3)


def _eigenvalues(device: torch.device, settings: Settings) -> Workload:
    lazy, dense, _ = _system(device, settings)

    def error(found: tuple[Tensor, Tensor]) -> float:
        values, vectors = found
        return relative_error(vectors * values, dense() @ vectors.double())

    return Workload({LAZYEIN: lambda: le.linalg.eigsh(lazy(), EIGENVALUES)}, error, 1e-4)


def _gp_step(device: torch.device, settings: Settings) -> Workload:
    n = _size(settings, GP_POINTS)
    x, noise = (tensor.to(device) for tensor in data.normal((n, 3), (n,)))
    y = x.sum(1).sin() + NOISE * noise

    @cache
    def modules(is_fused: bool) -> tuple[Any, Any]:
        if find_spec("gpytorch") is None:
            raise InfeasibleError("GPyTorch is not installed")
        gpytorch = import_module("gpytorch")
        kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel()).to(device)
        kernel = import_module("lazyein.gp").fuse(kernel) if is_fused else kernel
        return kernel, gpytorch.likelihoods.GaussianLikelihood(noise_constraint=gpytorch.constraints.Positive()).to(
            device
        )

    def with_gradient(value: Tensor, parameters: list[Tensor]) -> Tensor:
        return torch.stack([each.sum() for each in (value.detach(), *torch.autograd.grad(value, parameters))])

    def step(is_fused: bool) -> Tensor:
        kernel, likelihood = modules(is_fused)
        prior = import_module("gpytorch").distributions.MultivariateNormal(torch.zeros_like(y), kernel(x))
        parameters = [kernel.raw_outputscale, kernel.base_kernel.raw_lengthscale, likelihood.raw_noise]
        return with_gradient(likelihood(prior).log_prob(y), parameters)

    def error(found: Tensor) -> float:
        """Of the likelihood and its gradient together. Each raw parameter starts at 0."""
        raw = [x.new_zeros((), dtype=torch.float64).requires_grad_() for _ in range(3)]
        scale, length, variance = map(torch.nn.functional.softplus, raw)
        matrix = scale * GAUSSIAN.profile(torch.cdist(x.double(), x.double()).square() / length**2)
        lower = torch.linalg.cholesky(matrix + torch.diag(variance.expand(n)))
        whitened = torch.linalg.solve_triangular(lower, y.double()[:, None], upper=False)
        value = -(whitened.square().sum() + n * math.log(2 * math.pi)) / 2 - lower.diagonal().log().sum()
        return relative_error(found, with_gradient(value, raw))

    contenders = {
        LAZYEIN: partial(step, True),
        f"{LAZYEIN}, iterative": _under(partial(step, True), solver="iterative"),
        "GPyTorch": partial(step, False),
    }
    return Workload(contenders, error, 0.05)  # which allows for the probes of an estimate


def _cloud(
    device: torch.device, settings: Settings
) -> tuple[Callable[[], le.LazyTensor], Callable[[int], Tensor], Tensor]:
    """The distances in a cube: lazy, and one row in float64. Also a vector."""
    n = _size(settings, TREE_POINTS)
    x, v = (tensor.to(device) for tensor in (*data.uniform((n, 3)), *data.normal((n, 1))))
    return lambda: le.ein(lambda i, j: (x[i] - x[j]).norm()), lambda i: (x[i].double() - x).norm(dim=1), v


def _neighbours(device: torch.device, settings: Settings) -> Workload:
    lazy, row, v = _cloud(device, settings)

    def nearest(r: Any) -> Tensor:
        return r.topk(NEIGHBOURS, largest=False).values

    return Workload({LAZYEIN: lambda: nearest(lazy())}, partial(row_error, n=len(v), oracle=lambda i: nearest(row(i))))


def _decaying(device: torch.device, settings: Settings) -> Workload:
    lazy, row, v = _cloud(device, settings)

    def profile(r: Any) -> Any:
        return torch.exp(-((r / 0.01) ** 2))

    error = partial(row_error, n=len(v), oracle=lambda i: profile(row(i)) @ v.double())
    return Workload({LAZYEIN: lambda: profile(lazy()) @ v}, error, 1e-5)


def _far_field(device: torch.device, settings: Settings) -> Workload:
    lazy, row, v = _cloud(device, settings)

    def coulomb(r: Any) -> Any:
        return torch.where(r > 0, 1 / r, 0)

    approximation = coulomb(lazy()).approximate(TOLERANCE)  # which keeps its tree between products
    contenders = {LAZYEIN: lambda: approximation @ v, f"{LAZYEIN}, exact": lambda: coulomb(lazy()) @ v}
    return Workload(
        contenders, partial(row_error, n=len(v), oracle=lambda i: coulomb(row(i)) @ v.double()), 2 * TOLERANCE
    )


def _waves(device: torch.device, settings: Settings) -> Workload:
    n = _size(settings, WAVES)
    x, k, real, imaginary = (tensor.to(device) for tensor in data.normal((n, 3), (n, 3), (n, 1), (n, 1)))
    v = torch.complex(real, imaginary)

    def product() -> Tensor:
        return torch.view_as_real(le.ein(lambda i, j: torch.exp(1j * (x[i] * k[j]).sum())) @ v)

    def exact(i: int) -> Tensor:
        return torch.view_as_real(torch.exp(1j * (k.double() @ x[i].double())) @ v.cdouble())

    contenders = {LAZYEIN: product, f"{LAZYEIN}, tiled": _under(product, backend="tiled")}
    return Workload(contenders, partial(row_error, n=n, oracle=exact), 1e-5)


def _suite(title: str, description: str, device: torch.device, builders: dict[str, Callable[..., Workload]]) -> Suite:
    return Suite(title, description, tuple(Case(name, partial(f, device), WARM_TIME) for name, f in builders.items()))


def solvers(device: torch.device) -> Suite:
    builders = {
        f"solve, n = {SOLVED:,}": _solve,
        f"GP step, n = {GP_POINTS:,}": _gp_step,
        f"eigsh, k = {EIGENVALUES}": _eigenvalues,
    }
    return _suite(
        "Solvers", "Gaussian kernels in 3 dimensions. The error of a solve is its residual.", device, builders
    )


def trees(device: torch.device) -> Suite:
    builders = {
        f"{NEIGHBOURS} nearest neighbours": _neighbours,
        "Narrow Gaussian product": _decaying,
        f"1 / r, approximate({TOLERANCE:g})": _far_field,
    }
    return _suite("Skipping and the far field", f"{TREE_POINTS:,} points in a cube.", device, builders)


def complex_formulas(device: torch.device) -> Suite:
    description = f"A Fourier sum over {WAVES:,} points in 3 dimensions."
    return _suite("Complex formulas", description, device, {"Σ exp(i x·k) v": _waves})

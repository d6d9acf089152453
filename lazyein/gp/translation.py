"""From a GPyTorch kernel and two sets of points to a formula: one rule for each class of kernel."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from gpytorch import kernels
from gpytorch.kernels import Kernel, keops
from linear_operator import to_dense
from torch import Tensor

from lazyein.errors import ShapeError
from lazyein.frontend.grad import grad
from lazyein.gp import entries
from lazyein.gp.formulas import Formula, Read, as_function, formula, to_lazy
from lazyein.gp.tiles import own_entries
from lazyein.gp.views import plain_class
from lazyein.lazy import KroneckerLazyTensor, LazyTensor

Tree = Formula | Read


class Points(NamedTuple):
    """What a kernel is called on. If `x1 is x2`, so are any features of them, which makes the formula symmetric."""

    x1: Tensor
    x2: Tensor
    params: dict[str, Any]
    diag: bool = False

    def mapped(self, features: Callable[[Tensor], Tensor]) -> Points:
        first = features(self.x1)
        return self._replace(x1=first, x2=first if self.x2 is self.x1 else features(self.x2))

    def reads(self, rank: int = 1) -> tuple[Read, Read]:
        return Read(self.x1, "i", rank), Read(self.x2, "j", rank)

    def dtype_with(self, parameter: Tensor) -> torch.dtype:
        return torch.promote_types(torch.promote_types(self.x1.dtype, self.x2.dtype), parameter.dtype)

    def promoted(self, parameter: Tensor) -> Points:
        dtype = self.dtype_with(parameter)
        return self if self.x1.dtype == self.x2.dtype == dtype else self.mapped(lambda x: x.to(dtype))


Rule = Callable[[Any, Points], Tree]
RULES: dict[type, Rule] = {}


def rule(kind: type) -> Callable[[Rule], Rule]:
    return lambda function: RULES.setdefault(kind, function)


def entries_of(kernel: Kernel, points: Points, tree: Tree | None = None) -> LazyTensor:
    """What `kernel.forward` would give, or this tree for it."""
    x1, x2 = points.x1, points.x2
    if points.diag and x1.shape[-2] != x2.shape[-2]:
        raise ShapeError(f"diag=True needs as many points in x1 as in x2, not {x1.shape[-2]} and {x2.shape[-2]}.")
    tree = translate(kernel, points) if tree is None else tree
    outputs = kernel.num_outputs_per_input(x1, x2)
    rows, cols = outputs if isinstance(outputs, tuple) else (outputs, outputs)
    sizes = [x1.shape[-2] * rows] if points.diag else [x1.shape[-2] * rows, x2.shape[-2] * cols]
    return to_lazy(tree, sizes, torch.broadcast_shapes(x1.shape[:-2], x2.shape[:-2]) if x1.ndim + x2.ndim > 4 else ())


def translate(kernel: Kernel, points: Points) -> Tree:
    """`kernel.forward`, which leaves `active_dims` to its caller."""
    return _rule_for(plain_class(kernel))(kernel, points)


def _called(kernel: Kernel, points: Points) -> Tree:
    """`kernel(x1, x2)`"""
    if not plain_class(kernel).__call__.__module__.startswith(("gpytorch.kernels.kernel", keops.__name__, "lazyein.")):
        return _by_own_code(kernel, points, "__call__")
    if kernel.active_dims is not None:
        points = points.mapped(lambda x: x.index_select(-1, kernel.active_dims))
    if kernel.ard_num_dims not in (None, points.x1.shape[-1]):
        raise _wrong_width(kernel, points)
    return translate(kernel, points)


@lru_cache(maxsize=1024)
def _rule_for(kind: type) -> Rule:
    """A subclass has its parent's rule unless it redefines something that the parent's `forward` may use."""
    known = next((parent for parent in kind.__mro__ if parent in RULES), None)
    if known is None:
        return _by_own_code
    used = {"forward", "covar_dist", "_create_input_grid", "_eval_covar_matrix", "covar_matrix"}
    is_alike = all(getattr(kind, name, None) is getattr(known, name, None) for name in used)
    return RULES[known] if is_alike else _by_own_code


def _by_own_code(kernel: Kernel, points: Points, method: str = "forward") -> Tree:
    return Read(own_entries(kernel, method, *points), "i" if points.diag else "ij")


def _wrong_width(kernel: Kernel, points: Points) -> RuntimeError:
    name, width = type(kernel).__name__, points.x1.shape[-1]
    return RuntimeError(f"a {name} with ard_num_dims={kernel.ard_num_dims} got points with {width} features.")


def _metric(measure: Callable[..., Tensor], points: Points, scale: Tensor) -> Formula:
    """`scale` has a lengthscale's shape, (*batch, 1, 1 or features)."""
    weights = Read(scale.view(scale.shape[:-2])) if scale.shape[-1] == 1 else Read(scale.squeeze(-2), rank=1)
    return formula(measure, *points.promoted(scale).reads(), weights)


def _widened(tensor: Tensor) -> Tensor:
    return tensor if tensor.device.type == "mps" else tensor.double()


def _precisely(kernel: Kernel, name: str) -> Tensor:
    """A period or a frequency in float64, its constraint included: a phase multiplies its error by the turns made."""
    known = next(parent for parent in type(kernel).__mro__ if parent in RULES)
    if getattr(type(kernel), name) is not getattr(known, name):
        return _widened(getattr(kernel, name))
    return getattr(kernel, f"raw_{name}_constraint").transform(_widened(getattr(kernel, f"raw_{name}")))


def _phasors(points: Points, frequencies: Tensor, dtype: torch.dtype) -> Points:
    """(cos, sin) of 2π f x, of shape (*batch, points, k, features, 2) for frequencies of (*batch, k, features).

    Only differences matter. Measured from a point of the data, a frequency's gradient is no sum of huge terms.
    """
    origin = _widened(points.x2.detach().flatten(0, -2)[:1].sum(0))

    def features(x: Tensor) -> Tensor:
        angles = 2 * math.pi * (_widened(x) - origin).unsqueeze(-2) * frequencies.unsqueeze(-3)
        return torch.stack([angles.cos(), angles.sin()], -1).to(dtype)

    return points.mapped(features)


@rule(keops.RBFKernel)
@rule(kernels.RBFKernel)
def _rbf(kernel: Any, points: Points) -> Tree:
    return formula(entries.decay, _metric(entries.squared_distance, points, math.sqrt(0.5) / kernel.lengthscale))


@rule(keops.MaternKernel)
@rule(kernels.MaternKernel)
def _matern(kernel: Any, points: Points) -> Tree:
    profile = {0.5: entries.decay, 1.5: entries.matern32, 2.5: entries.matern52}[kernel.nu]
    return formula(profile, _metric(entries.distance, points, math.sqrt(2 * kernel.nu) / kernel.lengthscale))


@rule(kernels.RQKernel)
def _rational_quadratic(kernel: Any, points: Points) -> Tree:
    alpha = kernel.alpha
    squared = _metric(entries.squared_distance, points, (2 * alpha).rsqrt().unsqueeze(-1) / kernel.lengthscale)
    return formula(entries.rational_quadratic, squared, Read(alpha.squeeze(-1)))


@rule(kernels.PiecewisePolynomialKernel)
def _piecewise_polynomial(kernel: Any, points: Points) -> Tree:
    r = _metric(entries.distance, points, kernel.lengthscale.reciprocal())
    return formula(entries.piecewise_polynomial, r, points.x1.shape[-1] // 2 + kernel.q + 1, kernel.q)


@rule(keops.PeriodicKernel)
@rule(kernels.PeriodicKernel)
def _periodic(kernel: Any, points: Points) -> Tree:
    """2 sin²((α − β) / 2) is half the squared chord between two points of a circle, so no pair takes a sine."""
    scale = (2 * kernel.lengthscale).rsqrt()
    circles = _phasors(points, _precisely(kernel, "period_length").reciprocal(), points.dtype_with(scale))
    scale = scale if scale.shape[-1] == 1 else scale.repeat_interleave(2, -1)
    return formula(entries.decay, _metric(entries.squared_distance, circles.mapped(lambda x: x.flatten(-3)), scale))


@rule(kernels.CosineKernel)
def _cosine(kernel: Any, points: Points) -> Tree:
    frequency = Read(0.5 / _precisely(kernel, "period_length")[..., 0, 0])
    dtype = points.dtype_with(kernel.raw_period_length)
    return formula(entries.cosine, *points.mapped(_widened).reads(), frequency, dtype)


@rule(kernels.SpectralMixtureKernel)
def _spectral_mixture(kernel: Any, points: Points) -> Tree:
    if points.x1.shape[-1] != kernel.ard_num_dims:
        raise _wrong_width(kernel, points)
    scales = math.sqrt(2) * math.pi * kernel.mixture_scales.squeeze(-2)
    phasors = _phasors(points, _precisely(kernel, "mixture_means").squeeze(-2), points.dtype_with(scales))
    settings = Read(scales, rank=2), Read(kernel.mixture_weights, rank=1)
    return formula(entries.spectral_mixture, *points.promoted(scales).reads(), *phasors.reads(3), *settings)


@rule(kernels.LinearKernel)
def _linear(kernel: Any, points: Points) -> Tree:
    deviation = kernel.variance.sqrt()
    return formula(entries.dot, *points.mapped(lambda x: x * deviation).reads())


@rule(kernels.PolynomialKernel)
def _polynomial(kernel: Any, points: Points) -> Tree:
    offset = kernel.offset.squeeze(-1)
    return formula(entries.polynomial, *points.promoted(offset).reads(), Read(offset), kernel.power)


@rule(kernels.RBFKernelGrad)
@rule(kernels.Matern52KernelGrad)
@rule(kernels.PolynomialKernelGrad)
def _with_derivatives(kernel: Any, points: Points) -> Tree:
    """Each point has a row for the function's value and one for each partial derivative, in that order."""
    width = points.x1.shape[-1]
    _, base, *_ = (RULES[parent] for parent in type(kernel).__mro__ if parent in RULES)
    function, reads = as_function(base(kernel, points.mapped(lambda x: x.repeat_interleave(width + 1, -2))))
    unit = torch.eye(width + 1, dtype=reads[0].array.dtype, device=points.x1.device)
    selectors = points.mapped(lambda x: unit.repeat(x.shape[-2], 1))
    return formula(_observed, function, *selectors.reads(), *reads)


def _observed(function: Callable[..., Tensor], u: Tensor, v: Tensor, *operands: Tensor) -> Tensor:
    """The covariance of two combinations of a value and its gradient, with weights `u` and `v`."""

    def combined(f: Callable[..., Tensor], side: int, weights: Tensor) -> Callable[..., Tensor]:
        return lambda *args: weights[0] * f(*args) + (weights[1:] * grad(f, side)(*args)).sum()

    return combined(combined(function, 0, u), 1, v)(*operands)


@rule(kernels.ConstantKernel)
def _constant(kernel: Any, points: Points) -> Tree:
    constant = kernel.constant.to(torch.promote_types(points.x1.dtype, points.x2.dtype))
    return Read(constant.squeeze(-1))


@rule(kernels.IndexKernel)
def _index(kernel: Any, points: Points) -> Tree:
    if points.x1.shape[-1] != 1:
        return _by_own_code(kernel, points)
    tasks = points.mapped(lambda x: x[..., 0].long()).reads(0)
    return formula(entries.task_covariance, *tasks, Read(kernel.covar_factor, rank=2), Read(kernel.var.sqrt(), rank=1))


@rule(kernels.ScaleKernel)
def _scale(kernel: Any, points: Points) -> Tree:
    return formula(entries.product, translate(kernel.base_kernel, points), Read(kernel.outputscale))


@rule(kernels.AdditiveKernel)
def _sum(kernel: Any, points: Points) -> Tree:
    return formula(entries.total, *(_called(term, points) for term in kernel.kernels))


@rule(kernels.ProductKernel)
def _product(kernel: Any, points: Points) -> Tree:
    return formula(entries.product, *(_called(factor, points) for factor in kernel.kernels))


@rule(kernels.MultitaskKernel)
def _multitask(kernel: Any, points: Points) -> Tree:
    data, tasks = entries_of(kernel.data_covar_module, points), to_dense(kernel.task_covar_module.covar_matrix)
    if points.diag:
        return Read((data.evaluate().unsqueeze(-1) * tasks.diagonal(0, -2, -1).unsqueeze(-2)).flatten(-2), "i")
    return Read(KroneckerLazyTensor(data, tasks), "ij")


@rule(kernels.LCMKernel)
def _coregionalised(kernel: Any, points: Points) -> Tree:
    return formula(entries.total, *(translate(term, points) for term in kernel.covar_module_list))

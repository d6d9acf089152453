"""Rules for distances and spreads, which torch has in one piece."""

from __future__ import annotations

import math
from typing import Any

import torch

from lazyein.formula.composites import clamp
from lazyein.formula.expr import HALF_TYPES, Array, Const, apply, volume, working_type
from lazyein.formula.reductions import total
from lazyein.tracing.arrays import at, axes_of, broadcast_shapes, indices_of, over, stretched
from lazyein.tracing.rules.reductions import Dims, chosen_axes, norm_over, squared_magnitude, without_axes
from lazyein.tracing.rules.registry import Invocation, Unsupported, rule
from lazyein.tracing.rules.views import conj


def _aligned(call: Invocation, *arrays: Array) -> tuple[torch.dtype, list[Array]]:
    """The result's dtype, and the operands broadcast and cast for computing it."""
    dtype, shape = call.on_tiny().dtype, broadcast_shapes(*(array.shape for array in arrays))
    working = working_type(dtype)
    if any(array.dtype.is_complex for array in arrays):
        working = torch.promote_types(working, torch.complex64)
    return dtype, [stretched(Array(array.binds, array.body.to(working)), shape) for array in arrays]


@rule("linalg_vecdot")
def _vecdot(call: Invocation, x: Array, y: Array, *, dim: int = -1) -> Array:
    dtype, (x, y) = _aligned(call, x, y)
    axes = chosen_axes(x, dim)
    return without_axes(x, axes, False, total(axes, conj(call, x).body * y.body).to(dtype))


@rule("dist")
def _dist(call: Invocation, input: Array, other: Array, p: float = 2) -> Array:
    dtype, (a, b) = _aligned(call, input, other)
    return Array((), norm_over(a.binds, a.body - b.body, p).to(dtype))


@rule("pairwise_distance")
def _pairwise(call: Invocation, x1: Array, x2: Array, p: float = 2, eps: float = 1e-6, keepdim: bool = False) -> Array:
    dtype, (a, b) = _aligned(call, x1, x2)
    axes = chosen_axes(a, -1)
    return without_axes(a, axes, keepdim, norm_over(axes, a.body - b.body + eps, p).to(dtype))


@rule("cdist")
def _cdist(call: Invocation, x1: Array, x2: Array, p: float = 2, compute_mode: object = None) -> Array:
    if min(x1.ndim, x2.ndim) < 2 or x1.dtype in HALF_TYPES:
        raise Unsupported
    if x1.shape[-1] != x2.shape[-1]:
        raise RuntimeError(f"X1 and X2 must have the same number of columns. X1: {x1.shape[-1]} X2: {x2.shape[-1]}")
    if compute_mode == "use_mm_for_euclid_dist":  # which asks for another rounding
        raise Unsupported
    call.on_tiny()
    *axes, k = axes_of([*broadcast_shapes(x1.shape[:-2], x2.shape[:-2]), x1.shape[-2], *x2.shape[-2:]])
    *batch, i, j, feature = indices_of([*axes, k])
    return over(axes, norm_over([k], at(x1, [*batch, i, feature]) - at(x2, [*batch, j, feature]), p))


@rule("normalize")
def _normalize(call: Invocation, input: Array, p: float = 2, dim: Dims = 1, eps: float = 1e-12) -> Array:
    dtype, (x,) = _aligned(call, input)
    length = norm_over(chosen_axes(x, dim), x.body, p)
    return Array(x.binds, (x.body / clamp(length, Const(eps, length.dtype)).to(x.dtype)).to(dtype))


@rule("cosine_similarity")
def _cosine(call: Invocation, x1: Array, x2: Array, dim: int = 1, eps: float = 1e-8) -> Array:
    dtype, (a, b) = _aligned(call, x1, x2)
    if a.dtype.is_complex:
        raise Unsupported
    axes = chosen_axes(a, dim)
    first, second = (x.body / clamp(norm_over(axes, x.body, 2), Const(eps, x.dtype)) for x in (a, b))
    return without_axes(a, axes, False, total(axes, first * second).to(dtype))


@rule("isclose")
def _isclose(
    call: Invocation, input: Array, other: Array, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Array:
    call.on_tiny()
    if input.dtype not in (torch.float32, torch.float64):
        raise Unsupported
    shape = broadcast_shapes(input.shape, other.shape)
    a, b = stretched(input, shape).body, stretched(other, shape).body
    is_close = a.eq(b) | ((abs(a - b) < math.inf) & (abs(a - b) <= atol + abs(rtol * b)))
    return Array(axes_of(shape), is_close | (a.ne(a) & b.ne(b)) if equal_nan else is_close)


@rule("var", "std", "var_mean", "std_mean")
def _spread(
    call: Invocation,
    input: Array,
    dim: Any = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Array | tuple[Array, Array]:
    dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
    if unbiased is not None and correction is not None:
        raise Unsupported
    dtype = Invocation(torch.var, (input, dim), {"correction": 0, "keepdim": keepdim}).on_tiny().dtype
    axes = chosen_axes(input, dim)
    freedom = volume(axes) - (int(unbiased is not False) if correction is None else correction)
    if freedom <= 0:
        call.on_tiny()  # for torch's warning
    x = input.body.to(working_type(input.dtype))
    mean = total(axes, x) / volume(axes)
    variance = total(axes, squared_magnitude(x - mean)) / (freedom if freedom > 0 else 0)
    name = call.function.__name__
    body = variance if name.startswith("var") else apply("distance", variance)
    spread = without_axes(input, axes, keepdim, body.to(dtype))
    if not name.endswith("_mean"):
        return spread
    return spread, without_axes(input, axes, keepdim, mean.to(input.dtype))

"""Rules that reduce over axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from lazyein.formula.expr import ZERO, Array, Expr, Var, apply, volume, where, working_type
from lazyein.formula.reductions import PLAIN_REDUCTIONS, reduce_over, shifted_exponentials, total
from lazyein.formula.walk import substitute
from lazyein.shapes.sizes import least
from lazyein.tracing.arrays import at, build, indices_of, over, scalar
from lazyein.tracing.rules.registry import Invocation, Unsupported, rule

Dims = int | Sequence[int] | None


def chosen_axes(array: Array, dim: Dims) -> list[Var]:
    """The axes that `dim` names. As in torch, none at all means every one."""
    dims = [dim] if isinstance(dim, int) else dim
    return [array.binds[d] for d in sorted(d % array.ndim for d in dims)] if dims and array.ndim else list(array.binds)


def without_axes(array: Array, gone: Sequence[Var], keepdim: bool, body: Expr) -> Array:
    """The result of a reduction, over the axes that are left."""
    if keepdim:
        return Array([Var("axis", axis.number, 1) if axis in gone else axis for axis in array.binds], body)
    return over([axis for axis in array.binds if axis not in gone], body)


def _widened(array: Array, dtype: torch.dtype) -> Expr:
    return array.body.to(dtype).to(working_type(dtype))


@rule(*PLAIN_REDUCTIONS)
def _plain(call: Invocation, input: Array, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Array:
    kind, result, axes = call.function.__name__, call.on_tiny().dtype, chosen_axes(input, dim)
    return without_axes(input, axes, keepdim, reduce_over(kind, axes, _widened(input, result)).to(result))


@rule("mean")
def _mean(call: Invocation, input: Array, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Array:
    result, axes = call.on_tiny().dtype, chosen_axes(input, dim)
    return without_axes(input, axes, keepdim, (total(axes, _widened(input, result)) / volume(axes)).to(result))


@rule("any", "all")
def _logical(call: Invocation, input: Array, dim: Dims = None, keepdim: bool = False) -> Array:
    result, axes = call.on_tiny().dtype, [] if dim in ((), []) else chosen_axes(input, dim)
    kind = "amax" if call.function.__name__ == "any" else "amin"
    return without_axes(input, axes, keepdim, reduce_over(kind, axes, input.body.to(torch.bool)).to(result))


def _position(extreme: str, axes: Sequence[Var], body: Expr) -> Expr:
    """The first flat position of the "max" or "min", found one axis at a time."""
    flat: Expr = ZERO
    for place, axis in enumerate(axes):
        best = reduce_over(f"arg{extreme}", [axis], reduce_over(f"a{extreme}", axes[place + 1 :], body))
        flat, body = flat * axis.size + best, substitute(body, {axis: best})
    return flat


@rule("argmax", "argmin")
def _argument(call: Invocation, input: Array, dim: int | None = None, keepdim: bool = False) -> Array:
    call.on_tiny()
    extreme, axes = call.function.__name__.removeprefix("arg"), chosen_axes(input, dim)
    return without_axes(input, axes, keepdim, _position(extreme, axes, _widened(input, input.dtype)))


@rule("max", "min")
def _extreme(call: Invocation, input: Array, dim: int | None = None, keepdim: bool = False) -> Any:
    probed, extreme = call.on_tiny(), call.function.__name__
    axes, body = chosen_axes(input, dim), _widened(input, input.dtype)
    if dim is None:
        return scalar(reduce_over(f"a{extreme}", axes, body).to(input.dtype))
    # Reading the value at its position sends the whole gradient there, as torch does.
    position = _position(extreme, axes, body.to(torch.uint8) if body.dtype == torch.bool else body)
    value = substitute(input.body, dict.fromkeys(axes, position))
    return type(probed)([without_axes(input, axes, keepdim, part) for part in (value, position)])


@rule("logsumexp")
def _logsumexp(call: Invocation, input: Array, dim: Dims, keepdim: bool = False) -> Array:
    result, axes = _real_result(call), chosen_axes(input, dim)
    weights, shift = shifted_exponentials(axes, _widened(input, result))
    return without_axes(input, axes, keepdim, (apply("log", total(axes, weights)) + shift).to(result))


@rule("softmax", "log_softmax")
def _softmax(call: Invocation, input: Array, dim: int, dtype: Any = None) -> Array:
    if dim is None:
        raise Unsupported
    result, axes = _real_result(call), chosen_axes(input, dim)
    scores = _widened(input, result)
    weights, shift = shifted_exponentials(axes, scores)
    norm = total(axes, weights)
    norm = where(norm.eq(math.inf), math.nan, norm)  # in torch, a score of +inf makes its whole row NaN
    body = scores - shift - apply("log", norm) if "log" in call.function.__name__ else weights / norm
    return Array(input.binds, body.to(result))


def _real_result(call: Invocation) -> torch.dtype:
    dtype = call.on_tiny().dtype
    if dtype.is_complex:
        raise Unsupported
    return dtype


@rule("trace")
def _trace(call: Invocation, input: Array) -> Array:
    result, place = call.on_tiny().dtype, Var("diagonal", 0, least(*input.shape))
    diagonal = build([], lambda _: at(input, indices_of([place, place])))
    return scalar(total([place], _widened(diagonal, result)).to(result))


@rule("norm")
def _norm(
    call: Invocation, input: Array, p: Any = "fro", dim: Dims = None, keepdim: bool = False, **options: Any
) -> Any:
    return _vector_norm(call, input, 2 if p in ("fro", None) else p, dim, keepdim, **options)


@rule("linalg_norm")
def _linalg_norm(
    call: Invocation, input: Array, ord: Any = None, dim: Dims = None, keepdim: bool = False, **options: Any
) -> Any:
    if ord is not None and len(chosen_axes(input, dim)) != 1:
        raise Unsupported
    return _vector_norm(call, input, 2 if ord is None else ord, dim, keepdim, **options)


@rule("linalg_vector_norm")
def _vector_norm(
    call: Invocation, input: Array, ord: Any = 2, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Array:
    result, axes = call.on_tiny().dtype, chosen_axes(input, dim)
    if input.dtype.is_complex:
        raise Unsupported
    return without_axes(input, axes, keepdim, norm_over(axes, _widened(input, result), ord).to(result))


def norm_over(axes: Sequence[Var], x: Expr, order: Any) -> Expr:
    if not isinstance(order, int | float) or order < 1:
        raise Unsupported
    if order == 1 or volume(axes) == 1:  # as in torch, a lone entry is not squared, which could overflow
        return total(axes, abs(x))
    if order == 2:
        return apply("distance", total(axes, apply("square", x)))
    if order == math.inf:
        return reduce_over("amax", axes, abs(x))
    power = total(axes, apply("pow", abs(x), order))
    return where(power.eq(0), 0, apply("pow", where(power.eq(0), 1, power), 1 / order))

"""Rules that reduce over axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from lazyein.formula.expr import INDEX_TYPE, ZERO, Array, Expr, Var, apply, volume, where, working_type
from lazyein.formula.reductions import PLAIN_REDUCTIONS, REDUCTIONS, reduce_over, shifted_exponentials, total
from lazyein.formula.walk import substitute
from lazyein.shapes.sizes import least
from lazyein.tracing.arrays import at, build, indices_of, over, scalar
from lazyein.tracing.rules.registry import Invocation, Unsupported, require_pairs, rule

Dims = int | Sequence[int] | None

# A running sum is written as a masked sum for each entry. Its cost is quadratic, so longer ones stay torch's.
MAX_RUNNING = 16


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


@rule("cumsum", "cumprod")
def _running(call: Invocation, input: Array, dim: int, *, dtype: Any = None) -> Array:
    require_pairs(input)
    result, axes, kind = call.on_tiny().dtype, chosen_axes(input, dim), call.function.__name__.removeprefix("cum")
    if not axes or volume(axes) > MAX_RUNNING:
        raise Unsupported
    earlier = Var("earlier", 0, axes[0].size)
    term = substitute(_widened(input, result), {axes[0]: earlier})
    term = where(earlier <= indices_of(axes)[0], term, REDUCTIONS[kind].start(term.dtype))
    return Array(input.binds, reduce_over(kind, [earlier], term).to(result))


@rule("nansum", "nanmean")
def _without_nan(call: Invocation, input: Array, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    result, axes = _real_result(call), chosen_axes(input, dim)
    x, is_number = _widened(input, result), _is_number(input)
    summed = total(axes, where(is_number, x, 0))
    if call.function.__name__ == "nanmean":
        summed = summed / total(axes, is_number.to(INDEX_TYPE)).to(x.dtype)
    return without_axes(input, axes, keepdim, summed.to(result))


def _is_number(array: Array) -> Expr:
    x = _widened(array, array.dtype)
    return x.eq(x)


@rule("count_nonzero")
def _count_nonzero(call: Invocation, input: Array, dim: Dims = None) -> Array:
    result, axes = call.on_tiny().dtype, chosen_axes(input, dim)
    return without_axes(input, axes, False, total(axes, input.body.to(torch.bool).to(result)))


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


@rule("softmax", "log_softmax", "softmin")
def _softmax(call: Invocation, input: Array, dim: int | None, dtype: Any = None) -> Array:
    result, name = _real_result(call), call.function.__name__
    if dim is None:  # torch.nn.functional's deprecated default
        dim = 0 if input.ndim in (0, 1, 3) else 1
    axes, scores = chosen_axes(input, dim), _widened(input, result)
    body = log_softmax(axes, scores) if "log" in name else _shares(axes, -scores if name == "softmin" else scores)
    return Array(input.binds, body.to(result))


def _shares(axes: Sequence[Var], scores: Expr) -> Expr:
    weights, _ = shifted_exponentials(axes, scores)
    return weights / _partition(axes, weights)


def log_softmax(axes: Sequence[Var], scores: Expr) -> Expr:
    weights, shift = shifted_exponentials(axes, scores)
    return scores - shift - apply("log", _partition(axes, weights))


def _partition(axes: Sequence[Var], weights: Expr) -> Expr:
    norm = total(axes, weights)
    return where(norm.eq(math.inf), math.nan, norm)  # in torch, a score of +inf makes its whole row NaN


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


@rule("linalg_matrix_norm")
def _matrix_norm(
    call: Invocation, input: Array, ord: Any = "fro", dim: Dims = (-2, -1), keepdim: bool = False, **options: Any
) -> Any:
    if ord != "fro":
        raise Unsupported
    return _vector_norm(call, input, 2, dim, keepdim, **options)


@rule("linalg_vector_norm")
def _vector_norm(
    call: Invocation, input: Array, ord: Any = 2, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Array:
    result, axes = call.on_tiny().dtype, chosen_axes(input, dim)
    x = _widened(input, (dtype or input.dtype) if input.dtype.is_complex else result)
    return without_axes(input, axes, keepdim, norm_over(axes, x, ord).to(result))


def squared_magnitude(x: Expr) -> Expr:
    if x.dtype.is_complex:
        return apply("square", apply("real", x)) + apply("square", apply("imag", x))
    return apply("square", x)


def norm_over(axes: Sequence[Var], x: Expr, order: Any) -> Expr:
    if not isinstance(order, int | float):
        raise Unsupported
    if order == 0:
        return total(axes, x.ne(0).to(x.dtype.to_real()))
    is_lone = volume(axes) == 1  # as in torch, it is not squared, which could overflow
    if x.dtype.is_complex and (order != 2 or is_lone):
        x = apply("modulus", x)
    if order == 1 or is_lone:
        return total(axes, abs(x))
    if order == 2:
        return apply("distance", total(axes, squared_magnitude(x)))
    if abs(order) == math.inf:
        return reduce_over("amax" if order > 0 else "amin", axes, abs(x))
    powers = apply("pow", abs(x), order)
    power = total(axes, where(x.eq(0), 0, powers) if 0 < order < 1 else powers)  # whose slope at 0 is infinite
    is_zero = power.eq(0 if order > 0 else math.inf)
    return where(is_zero, 0, apply("pow", where(is_zero, 1, power), 1 / order))

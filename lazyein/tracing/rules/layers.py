"""Rules for the activations and norms of `torch.nn.functional` that are not pointwise."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F

from lazyein.formula.expr import Array, Expr, apply, volume, where, working_type
from lazyein.formula.reductions import total
from lazyein.shapes.sizes import example
from lazyein.tracing.arrays import at, build, indices_of
from lazyein.tracing.rules.registry import Invocation, Unsupported, require_pairs, rule

# In a network of two layers on a pair, fused norms of this width were level with torch's, backward pass included.
# At 128 their derivative formulas were over ten times slower than recomputing tiles.
MAX_NORMALISED = 32


def _entry(array: Array, indices: Sequence[Expr]) -> Expr:
    return at(array, indices).to(working_type(array.dtype))


@rule("glu")
def _glu(call: Invocation, input: Array, dim: int = -1) -> Array:
    call.on_tiny()
    half, odd = divmod(input.shape[dim], 2)
    if odd:
        raise Unsupported
    dim %= input.ndim

    def entry(indices: list[Expr]) -> Expr:
        gate = _entry(input, [*indices[:dim], indices[dim] + half, *indices[dim + 1 :]])
        return (_entry(input, indices) * apply("sigmoid", gate)).to(input.dtype)

    return build([*input.shape[:dim], half, *input.shape[dim + 1 :]], entry)


@rule("prelu")
def _prelu(call: Invocation, input: Array, weight: Array) -> Array:
    call.on_alike()
    indices = indices_of(input.binds)
    x, slope = _entry(input, indices), _entry(weight, indices[1:2] if input.ndim > 1 else indices_of(weight.binds))
    return Array(input.binds, where(x > 0, x, slope * x).to(input.dtype))


@rule("rrelu")
def _rrelu(call: Invocation, input: Array, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False) -> Array:
    if training or not input.dtype.is_floating_point:
        raise Unsupported
    call.on_tiny()
    x = input.body.to(working_type(input.dtype))
    return Array(input.binds, where(x > 0, x, x * ((lower + upper) / 2)).to(input.dtype))


@rule("batch_norm")
def _batch_norm(
    call: Invocation,
    input: Array,
    running_mean: Array | None,
    running_var: Array | None,
    weight: Array | None = None,
    bias: Array | None = None,
    training: bool = False,
    momentum: float | None = 0.1,
    eps: float = 1e-5,
) -> Array:
    if training or running_mean is None or running_var is None or call.function is not F.batch_norm:
        raise Unsupported
    require_pairs(input)
    if input.ndim < 2 or any(array.ndim != 1 or array.dtype != input.dtype for array in call.arrays()[1:]):
        raise Unsupported
    call.on_alike()
    indices = indices_of(input.binds)
    mean, variance = (_entry(array, indices[1:2]) for array in (running_mean, running_var))
    scale = apply("rsqrt", variance + eps)
    x = (_entry(input, indices) - mean) * (scale if weight is None else scale * _entry(weight, indices[1:2]))
    return Array(input.binds, (x if bias is None else x + _entry(bias, indices[1:2])).to(input.dtype))


@rule("layer_norm")
def _layer_norm(
    call: Invocation,
    input: Array,
    normalized_shape: Sequence[int],
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
) -> Array:
    return _normalised(input, normalized_shape, weight, bias, eps, is_centred=True)


@rule("rms_norm")
def _rms_norm(
    call: Invocation,
    input: Array,
    normalized_shape: Sequence[int],
    weight: Array | None = None,
    eps: float | None = None,
) -> Array:
    if eps is None and input.dtype.is_floating_point:
        eps = torch.finfo(working_type(input.dtype)).eps
    return _normalised(input, normalized_shape, weight, None, eps or 0, is_centred=False)


def _normalised(
    input: Array, shape: Sequence[int], weight: Array | None, bias: Array | None, eps: float, is_centred: bool
) -> Array:
    require_pairs(input)
    given = [array for array in (weight, bias) if array is not None]
    is_plain = input.dtype.is_floating_point and all(array.dtype == input.dtype for array in given)
    if not (is_plain and isinstance(shape, Sequence) and 1 < example(math.prod(shape)) <= MAX_NORMALISED):
        raise Unsupported
    if any(other != tuple(shape) for other in (input.shape[-len(shape) :], *(array.shape for array in given))):
        raise Unsupported
    axes, indices = input.binds[-len(shape) :], indices_of(input.binds)
    x = _entry(input, indices)
    x = x - total(axes, x) / volume(axes) if is_centred else x
    x = x * apply("rsqrt", total(axes, apply("square", x)) / volume(axes) + eps)
    x = x if weight is None else x * _entry(weight, indices)
    return Array(input.binds, (x if bias is None else x + _entry(bias, indices)).to(input.dtype))

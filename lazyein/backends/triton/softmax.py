"""The weights of half-precision attention, in two instructions each.

A weight is c·exp(a·t − m), where t is an inner product, a a positive constant and m the peak of a·t. The peak is a
times that of t, and the weight is 2^(t·A + B), where A and B are worked out once for each lane.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch

from lazyein.backends.template import Symbol
from lazyein.backends.triton.products import attention_type
from lazyein.formula.expr import Apply, Const, Expr, Reduce, apply, where

if TYPE_CHECKING:
    from lazyein.backends.triton.code import Value
    from lazyein.backends.triton.emitter import Emitter, Point

# At the peak, t·A + B is not 0 but the rounding error of B, which would overflow the weight from a peak of 2³¹ on. So
# above this peak both are scaled down. Scores that are one step of bfloat16 apart still get weights e²⁵⁶ apart, and
# float16 has no such scores.
MAX_PEAK = 2.0**16
_ONE = Const(1, torch.float32)


def with_signs_shown(node: Expr) -> Expr:
    """A positive scale of the scores or the weights as |a|, which stays visible once constants become arguments."""
    match node:
        case Apply("mul", [Apply("mul", [gradient, Const() as c]), weight]) if _is_weight(weight):
            return gradient * with_signs_shown(weight * c)  # which the gradient by the values has too
        case Apply("mul", [x, Const(a)] | [Const(a), x]) | Apply("div", [x, Const(a)]) if _takes_scale(x):
            if 2**-60 < a < 2**60:
                return x * abs(Const(a if node.op == "mul" else 1 / a, node.dtype))
    return node


def shortcut(emit: Emitter, node: Expr, point: Point) -> Value | None:
    """The node's value, if it is such a weight or peak."""
    match node:
        case Reduce("peak", scores) if (parts := _unscaled(scores))[1] is not _ONE:
            return emit.value(Reduce("peak", node.binds, parts[0]) * parts[1], point)
        case Apply("mul", [weight, Apply("abs", [Symbol() | Const()]) as c]) if _is_approximate_weight(emit, weight):
            return _weight(emit, weight, c, point)
        case Apply("exp") if _is_approximate_weight(emit, node):
            return _weight(emit, node, _ONE, point)
    return None


def _takes_scale(node: Expr) -> bool:
    return node.label == "half_product" or _is_weight(node)


def _is_weight(node: Expr) -> bool:
    match node:
        case Apply("exp", [Apply("sub", [scores, _])]):
            return attention_type([scores]) is not None
    return False


def _is_approximate_weight(emit: Emitter, node: Expr) -> bool:
    return node in emit.schedule.approximate and emit.schedule.has_half_sums and _is_weight(node)


def _unscaled(scores: Expr) -> tuple[Expr, Expr]:
    """t and a."""
    match scores:
        case Apply("mul", [Apply("half_product") as t, Apply("abs", [Symbol() | Const()]) as a]):
            return t, a
        case Apply("where", [condition, kept, Const(value) as masked]) if value == -math.inf:
            unscaled, scale = _unscaled(kept)
            return where(condition, unscaled, masked), scale
        case Apply("where", [condition, Const(value) as masked, kept]) if value == -math.inf:
            unscaled, scale = _unscaled(kept)
            return where(condition, masked, unscaled), scale
    return scores, _ONE


def _weight(emit: Emitter, weight: Expr, c: Expr, point: Point) -> Value:
    code, (scores, shift) = emit.code, weight.args[0].args
    t, a = _unscaled(scores)
    m, log2_e = emit.value(shift, point), math.log2(math.e)
    slope = code.map(f"intrinsics.reciprocal(tl.maximum(tl.abs({{}}) * {1 / (MAX_PEAK * log2_e)}, {1 / log2_e}))", m)
    offset = code.fma(emit.apply("neg", [m]), slope, emit.value(apply("log2", c), point))
    exponent = code.fma(emit.value(t, point), emit.apply("mul", [emit.value(a, point), slope]), offset)
    return emit.apply("exp2", [exponent], approximate=True)

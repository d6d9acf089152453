"""Dividing by a square root without the divider, for kernels whose last bit does not matter.

Potentials and their forces all divide by a distance, and otherwise spend most of their time waiting for that.
"""

from __future__ import annotations

from functools import reduce

import torch

from lazyein.backends.llvm.control import Variable
from lazyein.backends.llvm.math import floats
from lazyein.backends.llvm.target import Target
from lazyein.backends.llvm.vector import Vec, fma, joined
from lazyein.backends.nest import Nest
from lazyein.formula.expr import Apply, Const, Expr, apply, where

# The processor's estimate takes so many lanes, and has 12 bits.
LANES = 8
# The series of (1 − e)^−½ after its first term, as far as each dtype needs it for such an estimate.
SERIES = {torch.float32: (1 / 2,), torch.float64: (1 / 2, 3 / 8, 5 / 16, 35 / 128)}
# A larger e shows a number that is 0, infinite, negative or beyond float32.
MAX_RESIDUAL = 1e-2


def has_estimate(target: Target) -> bool:
    return target.has("avx2") and target.has("fma")


def with_inverse_roots(nest: Nest) -> Nest:
    """Each pair multiplies by `rsqrt` where it divided by a root, and tests the square where it tested the root."""

    def visit(node: Expr) -> Expr:
        match node:
            case _ if nest.lane not in node.free or nest.row not in node.free:
                pass
            case Apply("gt" | "eq" | "ne" as op, [Apply("distance", [s]), Const(0)]):
                return apply(op, s, 0)
            case Apply("reciprocal", [x]) | Apply("div", [Const(1), x]) if (inverse := _inverse(x)) is not None:
                return inverse
            case Apply("div", [a, x]) if (inverse := _inverse(x)) is not None:
                return a * inverse
        return node

    return nest.rewritten(visit)


def _inverse(node: Expr) -> Expr | None:
    """1 / node, if the node is a product of roots."""
    match node:
        case Apply("distance" | "sqrt", [s]):
            return apply("rsqrt", s)
        case Apply("add", [a, b]) if a is b and (inverse := _inverse(a)) is not None:
            return inverse * 0.5
        case Apply("where", [test, Const(1), a]) if (inverse := _inverse(a)) is not None:
            return where(test, 1, inverse)
        case Apply("mul", [s, Apply("distance", [t])] | [Apply("distance", [t]), s]) if s is t:
            return apply("square", apply("rsqrt", s)) * apply("rsqrt", s)
        case Apply("mul" | "square", args) if None not in (inverses := list(map(_inverse, args))):
            return node.with_args(inverses)  # type: ignore[arg-type]
    return None


def rsqrt(x: Vec) -> Vec:
    """1 / √x to within three roundings. Special values take the divider."""
    narrow, builder = x.cast(torch.float32), x.builder
    pieces = [narrow.take(range(k, k + LANES)) for k in range(0, x.lanes, LANES)]
    guesses = [builder.intrinsic("llvm.x86.avx.rsqrt.ps.256", piece.value.type, [piece]) for piece in pieces]
    guess = joined([Vec(builder, value, torch.float32) for value in guesses]).cast(x.dtype)
    residual = fma(-(x * guess), guess, 1)
    *lower, highest = SERIES[x.dtype]
    series = builder.const(highest, x.dtype)
    for coefficient in reversed(lower):
        series = fma(series, residual, coefficient)
    result = Variable(fma(guess * series, residual, guess))
    width = min(x.lanes, builder.target.vector_bytes // x.dtype.itemsize)
    first, *others = (residual.take(range(k, k + width)) for k in range(0, x.lanes, width))
    squares = reduce(lambda total, part: fma(part, part, total), others, first * first)
    with builder.if_then((~(squares < MAX_RESIDUAL**2)).any().value, likely=False):
        result.set(1 / floats.sqrt(x))
    return result.get()

"""Torch's pointwise functions of complex numbers, where the real one's spelling does not serve."""

from __future__ import annotations

from inspect import isfunction

from lazyein.formula import composites
from lazyein.formula.complex_parts import FUNCTIONS
from lazyein.formula.expr import Expr, apply, where

# The ops and composites whose values and derivatives hold for complex numbers as they are written.
LIKE_REAL = frozenset({
    *FUNCTIONS, "rsub", "positive", "float_power", "addcmul", "addcdiv", "sinc",
    "logical_not", "logical_and", "logical_or", "logical_xor",
})  # fmt: skip


def abs_(input: Expr) -> Expr:
    return apply("modulus", input)


def angle(input: Expr) -> Expr:
    return apply("angle", input)


def sgn(input: Expr) -> Expr:
    length = abs_(input)
    real, imag = (where(length.eq(0), 0, apply(part, input) / length) for part in ("real", "imag"))
    return apply("complex", real, imag)


def lerp(input: Expr, end: Expr, weight: Expr) -> Expr:
    gap = end - input
    return where(abs_(weight) < 0.5, input + weight * gap, end - gap * (1 - weight))


def isnan(input: Expr) -> Expr:
    return input.ne(input)


def isinf(input: Expr) -> Expr:
    return composites.isinf(apply("real", input)) | composites.isinf(apply("imag", input))


def isfinite(input: Expr) -> Expr:
    return composites.isfinite(apply("real", input)) & composites.isfinite(apply("imag", input))


COMPLEX_COMPOSITES = {n.rstrip("_"): f for n, f in globals().items() if isfunction(f) and f.__module__ == __name__}

"""Hyperbolic functions and their inverses, through expm1 and log1p so that nothing cancels near zero."""

import math

from lazyein.backends.llvm.math.exponential import expm1_reduced, reduce
from lazyein.backends.llvm.math.floats import LN2, at_most, by_width, copysign, fabs, sqrt
from lazyein.backends.llvm.math.logarithm import log1p
from lazyein.backends.llvm.vector import Vec, fma, where

# In both formats 1 is negligible beside the square of this, and that square beside the largest float.
_HUGE = 2.0**30


def sinh(x: Vec) -> Vec:
    eighth = _eighth_of_exp(x, minus=1)  # 2·sinh = E + E / (E + 1) for E = expm1 |x|.
    result = fma(eighth, 4, eighth / (eighth + 0.125) * 0.5)
    return where(fabs(x) < 1 / _HUGE, x, copysign(result, x))


def cosh(x: Vec) -> Vec:
    eighth = _eighth_of_exp(x, minus=0)
    return fma(eighth, 4, 0.0625 / eighth)


def tanh(x: Vec) -> Vec:
    n, r = reduce(2 * at_most(fabs(x), 20))
    power = n.power()
    grown = fma(power, expm1_reduced(r), power - 1)
    return copysign(grown / (grown + 2), x)


def asinh(x: Vec) -> Vec:
    size = fabs(x)
    return copysign(_log1p_or_doubled(size + size * size / (1 + sqrt(fma(size, size, 1))), size), x)


def acosh(x: Vec) -> Vec:
    excess = x - 1
    return where(x < 1, math.nan, _log1p_or_doubled(excess + sqrt(fma(excess, excess, 2 * excess)), x))


def atanh(x: Vec) -> Vec:
    size = fabs(x)
    return copysign(0.5 * log1p(2 * size / (1 - size)), x)


def _eighth_of_exp(x: Vec, minus: int) -> Vec:
    """(exp |x| − minus) / 8, which stays finite for a little longer than sinh and cosh do."""
    n, r = reduce(at_most(fabs(x), by_width(x, 90, 711)))
    power = n.power(-3)
    return fma(power, expm1_reduced(r), power - minus / 8)


def _log1p_or_doubled(argument: Vec, size: Vec) -> Vec:
    """log1p(argument), or its limit ln(2·size) where computing `argument` may have overflowed."""
    huge = size > _HUGE
    logarithm = log1p(where(huge, size - 1, argument))
    return where(huge, logarithm + float(LN2), logarithm)

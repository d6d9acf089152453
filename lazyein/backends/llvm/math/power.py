"""Powers."""

import math

from lazyein.backends.llvm.math.exponential import exp_extended
from lazyein.backends.llvm.math.floats import by_width, copysign, exact_product, fabs, sqrt, trunc
from lazyein.backends.llvm.math.logarithm import log_extended
from lazyein.backends.llvm.vector import Vec, fma, where


def pow(x: Vec, y: Vec) -> Vec:
    """exp(y·ln |x|), precise enough that a small integer power of an integer is exact."""
    head, tail = log_extended(fabs(x))
    product, error = exact_product(y, head)
    magnitude = exp_extended(product, fma(y, tail, error))

    whole = trunc(y).eq(y)
    odd = whole & trunc(y * 0.5).ne(y * 0.5)
    magnitude = where(y.eq(0) | x.eq(1) | (x.eq(-1) & whole), 1, magnitude)
    undefined = (x < 0) & (x > -math.inf) & ~whole
    return where(undefined, math.nan, where(odd, copysign(magnitude, x), magnitude))


def hypot(x: Vec, y: Vec) -> Vec:
    x, y = fabs(x), fabs(y)
    # Beyond these sizes the squares could overflow or vanish, so both sides are first scaled by a power of two.
    limit, factor = by_width(x, 2.0**50, 2.0**500), x.builder.const(by_width(x, 2.0**90, 2.0**600), x.dtype)
    huge, tiny = x + y > limit, x + y < 1 / limit
    scale = where(huge, 1 / factor, where(tiny, factor, 1))
    unscale = where(huge, factor, where(tiny, 1 / factor, 1))
    a, b = x * scale, y * scale
    return where(x.eq(math.inf) | y.eq(math.inf), math.inf, sqrt(fma(a, a, b * b)) * unscale)

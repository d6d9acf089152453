"""Arcsine, arccosine and arctangent."""

import math

from lazyein.backends.llvm.math import coefficients
from lazyein.backends.llvm.math.floats import bits, copysign, fabs, odd_polynomial, sqrt
from lazyein.backends.llvm.vector import Vec, fma, where


def asin(x: Vec) -> Vec:
    outer, angle = _asin_reduced(x)
    return copysign(where(outer, fma(angle, -2, math.pi / 2), angle), x)


def acos(x: Vec) -> Vec:
    outer, angle = _asin_reduced(x)
    return where(outer, where(x < 0, fma(angle, -2, math.pi), 2 * angle), math.pi / 2 - copysign(angle, x))


def atan(x: Vec) -> Vec:
    size = fabs(x)
    steep = size > 1
    return copysign(_first_quadrant(steep, where(steep, 1 / size, size)), x)


def atan2(y: Vec, x: Vec) -> Vec:
    height, width = fabs(y), fabs(x)
    steep = height > width
    slope = where(steep, width, height) / where(steep, height, width)
    slope = where(height.eq(width), where(height.eq(0), height, 1), slope)  # 0/0 counts as 0, and ∞/∞ as 1.
    angle = _first_quadrant(steep, slope)
    return copysign(where(bits(x) < 0, math.pi - angle, angle), y)


def _asin_reduced(x: Vec) -> tuple[Vec, Vec]:
    """Whether |x| > ½, and an angle: asin |x| if not, and otherwise ½·acos |x| = asin √((1 − |x|)/2)."""
    size = fabs(x)
    outer = size > 0.5
    square = where(outer, fma(size, -0.5, 0.5), size * size)
    return outer, odd_polynomial(where(outer, sqrt(square), size), square, coefficients.ASIN)


def _first_quadrant(steep: Vec, slope: Vec) -> Vec:
    """The angle of a slope up to 1, which is measured from the vertical where `steep`."""
    angle = odd_polynomial(slope, slope * slope, coefficients.ATAN)
    return where(steep, math.pi / 2 - angle, angle)

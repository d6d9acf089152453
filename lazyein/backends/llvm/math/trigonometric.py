"""Sine, cosine and tangent. All write |x| = n·π/2 + r with |r| ≤ π/4, and share that work when used together."""

import functools

from lazyein.backends.llvm.math import coefficients
from lazyein.backends.llvm.math.floats import (
    FORMATS,
    PI,
    bits,
    by_width,
    fabs,
    flip_sign,
    odd_polynomial,
    polynomial,
    split,
)
from lazyein.backends.llvm.rare_lanes import patch_rare_lanes
from lazyein.backends.llvm.vector import Vec, fma, lanewise, where


def sin(x: Vec) -> Vec:
    n, sine, cosine = _quadrant(x)
    result = flip_sign(where(_is_odd(n), cosine, sine), _bit_on_top(n, 1) ^ bits(x))
    return _patch_huge(result, "llvm.sin", x)


def cos(x: Vec) -> Vec:
    n, sine, cosine = _quadrant(x)
    result = flip_sign(where(_is_odd(n), sine, cosine), _bit_on_top(n + 1, 1))
    return _patch_huge(result, "llvm.cos", x)


def tan(x: Vec) -> Vec:
    n, sine, cosine = _quadrant(x)
    odd = _is_odd(n)
    result = flip_sign(where(odd, cosine, sine) / where(odd, sine, cosine), _bit_on_top(n, 0) ^ bits(x))
    return _patch_huge(result, "llvm.tan", x)


def _quadrant(x: Vec) -> tuple[Vec, Vec, Vec]:
    """An integer whose low bits are n, then sin r and cos r."""
    r, rounder = fabs(x), FORMATS[x.dtype].rounder
    shifted = fma(r, float(2 / PI), rounder)
    n = shifted - rounder
    for part in split(PI / 2, x.dtype, parts=3):
        r = fma(n, -part, r)
    square = r * r
    n_bits, sine = bits(shifted), odd_polynomial(r, square, coefficients.SIN)
    return n_bits, sine, fma(square, polynomial(square, coefficients.COS), 1)


def _patch_huge(result: Vec, libm_function: str, x: Vec) -> Vec:
    # Up to here the rounding of 2/π keeps |r| below 0.8, and three parts of π/2 leave r accurate even next to a zero.
    huge = fabs(x) > by_width(x, 2.0**18, 2.0**40)
    return patch_rare_lanes(result, huge, functools.partial(lanewise, libm_function), x)


def _bit_on_top(n: Vec, bit: int) -> Vec:
    return n << (8 * n.dtype.itemsize - 1 - bit)


def _is_odd(n: Vec) -> Vec:
    return _bit_on_top(n, 0) < 0

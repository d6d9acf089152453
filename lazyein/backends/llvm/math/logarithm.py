"""Logarithms. All write x = 2ᵏ·m with ¾ ≤ m < 1½, so that ln x = k·ln 2 + ln m."""

import math
from fractions import Fraction

import torch

from lazyein.backends.llvm.math import coefficients
from lazyein.backends.llvm.math.floats import (
    FORMATS,
    LN2,
    LN10,
    avx512,
    bits,
    copysign,
    exact_product,
    exact_sum,
    fabs,
    has_avx512,
    polynomial,
    split,
)
from lazyein.backends.llvm.vector import Vec, fma, where

# vgetmant's immediate: the interval [¾, 1½), a positive result, and NaN for a negative operand.
_CENTRED_MANTISSA = 0b1111


def log(x: Vec) -> Vec:
    k, m = _decompose(x)
    return fma(k, float(LN2), _log_mantissa(m))


def log2(x: Vec) -> Vec:
    k, m = _decompose(x)
    return fma(_log_mantissa(m), float(1 / LN2), k)


def log10(x: Vec) -> Vec:
    """In extended precision, so that powers of ten give integers."""
    head, tail = log_extended(x)
    high, low = split(1 / LN10, x.dtype)
    return where(fabs(head) < math.inf, fma(head, high, fma(head, low, tail * high)), head)


def log1p(x: Vec) -> Vec:
    total = 1 + x
    correction = (x - (total - 1)) / total  # ln(u + δ) ≈ ln u + δ/u for the sum's rounding error δ.
    return copysign(log(total) + where(correction.eq(correction), correction, 0), x)


def log_extended(x: Vec) -> tuple[Vec, Vec]:
    """ln x as a head and a tail, with the ten or so extra bits that pow needs. An infinite head has a NaN tail."""
    k, m = _decompose(x)

    # ½·ln m = atanh s = s + s³/3 + s⁵·P(s²), where s = (m − 1) / (m + 1).
    denominator, denominator_tail = exact_sum(1, m)
    inverse = 1 / denominator
    s = (m - 1) * inverse
    s_tail = fma(-s, denominator_tail, fma(-s, denominator, m - 1)) * inverse
    square, square_tail = exact_product(s, s)
    cube, cube_tail = exact_product(square, s)
    third, third_tail = split(Fraction(1, 3), x.dtype)
    cubic, tail = exact_product(cube, third)
    tail = fma(fma(square_tail, s, cube_tail), third, tail)
    tail = fma(s_tail, fma(square, square, square), tail + s_tail)  # The slope of atanh is 1 + s² + s⁴ + …
    tail = fma(cube, fma(square, polynomial(square, coefficients.ATANH_TAIL), third_tail), tail)

    high, low = split(LN2 / 2, x.dtype)
    head, product_error = exact_product(k, high)
    head, first_error = exact_sum(head, s)
    head, second_error = exact_sum(head, cubic)
    head, tail = exact_sum(head, fma(k, low, product_error) + first_error + second_error + tail)
    return where(fabs(k) < math.inf, 2 * head, k + m), 2 * tail


def _log_mantissa(m: Vec) -> Vec:
    f = m - 1
    if m.dtype == torch.float32:
        return fma(f * f, polynomial(f, coefficients.LOG1P), f)
    # One division replaces a dozen terms: ln m = 2·atanh s for s = f / (m + 1), and 2s = f − s·f.
    s = f / (m + 1)
    square = s * s
    return fma(s, fma(square + square, polynomial(square, coefficients.ATANH), -f), f)


def _decompose(x: Vec) -> tuple[Vec, Vec]:
    """k and m. Unless x is positive and finite, k + m is its logarithm: −∞, ∞ or NaN."""
    if has_avx512(x):
        m = avx512("getmant", x, immediate=_CENTRED_MANTISSA)
        return avx512("getexp", x) - avx512("getexp", m), m
    form = FORMATS[x.dtype]
    subnormal = x < 2.0 ** (1 - form.bias)
    normal = bits(where(subnormal, x * 2.0**form.mantissa_bits, x))
    # Adding half of the mantissa's range carries into the exponent just where the mantissa reaches 1½.
    biased = (normal + (1 << (form.mantissa_bits - 1))).logical_shift_right(form.mantissa_bits)
    m = (normal - ((biased - form.bias) << form.mantissa_bits)).bitcast(x.dtype)
    rounder = x.builder.const(form.rounder, x.dtype)  # AVX2 cannot convert 64-bit integers.
    offset = where(subnormal, rounder + (form.bias + form.mantissa_bits), rounder + form.bias)
    k = (biased | bits(rounder)).bitcast(x.dtype) - offset
    special = where(x.eq(0), -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), k, special), m

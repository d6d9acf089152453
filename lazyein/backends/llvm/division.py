"""Rounded quotients and remainders, as torch defines them.

An integer divided by zero gives an arbitrary value, never a trap: the padding lanes of a vector hold anything.
"""

import torch

from lazyein.backends.llvm.math.floats import FORMATS, bits, copysign, fabs, trunc
from lazyein.backends.llvm.rare_lanes import patch_rare_lanes
from lazyein.backends.llvm.vector import Vec, broadcast, fma, lanewise, where

# 64-bit integers below this convert to and from float64 by adding a constant, and divide exactly there.
_SMALL_INT64 = 1 << 50


def trunc_divide(a: Vec, b: Vec) -> Vec:
    if a.dtype.is_floating_point:
        return trunc(a / b)
    if a.lanes == b.lanes == 1 or _multiplies_instead(b):
        return _native_quotient(a, b)
    if a.dtype == torch.int64:
        return _int64_quotient(a, b)
    # A quotient that is not whole is at least 1/|a| of itself from an integer, so rounding cannot carry it across one.
    exact = torch.float64 if a.dtype == torch.int32 else torch.float32
    return (a.cast(exact) / b.cast(exact)).cast(a.dtype)


def fmod(a: Vec, b: Vec) -> Vec:
    """The remainder with the sign of `a`."""
    if not a.dtype.is_floating_point:
        return a - trunc_divide(a, b) * b
    size, step = fabs(a), fabs(b)
    quotient = trunc(size / step)
    rest = fma(-quotient, step, size)  # Exact, but negative if the division rounded up to a whole number.
    rest = where(size < step, size, where(rest < 0, rest + step, rest))
    inexact = quotient >= 2.0 ** FORMATS[a.dtype].mantissa_bits
    return patch_rare_lanes(copysign(rest, a), inexact, _libm_fmod, a, b)


def remainder(a: Vec, b: Vec) -> Vec:
    """The remainder with the sign of `b`."""
    if _is_power_of_two(b):
        return a & (b - 1)
    rest = fmod(a, b)
    return where(_signs_differ(rest, b), rest + b, rest)


def floor_divide(a: Vec, b: Vec) -> Vec:
    if _is_power_of_two(b):
        return a >> (int(b.literal or 0).bit_length() - 1)
    if not a.dtype.is_floating_point:
        quotient = trunc_divide(a, b)
        return where(_signs_differ(a - quotient * b, b), quotient - 1, quotient)
    # Python's rule, which keeps a = b·(a // b) + a % b where floor(a / b) would not.
    rest = fmod(a, b)
    quotient = (a - rest) / b
    quotient = where(_signs_differ(rest, b), quotient - 1, quotient)
    whole = lanewise("llvm.floor", quotient)
    whole = where(quotient - whole > 0.5, whole + 1, whole)
    return where(b.eq(0), a / b, where(quotient.eq(0), copysign(0, a / b), whole))


def _signs_differ(rest: Vec, divisor: Vec) -> Vec:
    return rest.ne(0) & ((rest < 0) ^ (divisor < 0))


def _is_power_of_two(x: Vec) -> bool:
    number = x.literal
    return isinstance(number, int) and number > 0 and number.bit_count() == 1


def _multiplies_instead(divisor: Vec) -> bool:
    """Whether LLVM avoids the division. Other 64-bit constants need a high product that no vector unit has."""
    return divisor.literal is not None and (divisor.dtype != torch.int64 or _is_power_of_two(divisor))


def _native_quotient(a: Vec, b: Vec) -> Vec:
    builder = a.builder
    if a.dtype == torch.uint8:
        a, divisor = broadcast(a, where(b.eq(0), 1, b))
        return Vec(builder, builder.udiv(a.value, divisor.value), a.dtype)
    a, divisor = broadcast(a, where(b.eq(0) | b.eq(-1), 1, b))
    return where(b.eq(-1), -a, Vec(builder, builder.sdiv(a.value, divisor.value), a.dtype))


def _int64_quotient(a: Vec, b: Vec) -> Vec:
    target = a.builder.target
    if target.has("avx512dq") or target.architecture == "aarch64":
        quotient = (a.cast(torch.float64) / b.cast(torch.float64)).cast(torch.int64)
    else:
        rounder = a.builder.const(FORMATS[torch.float64].rounder, torch.float64)
        numerator, denominator = ((x + bits(rounder)).bitcast(torch.float64) - rounder for x in (a, b))
        quotient = bits(trunc(numerator / denominator) + rounder) - bits(rounder)
    large = (((a + _SMALL_INT64) | (b + _SMALL_INT64)) & (-2 * _SMALL_INT64)).ne(0)
    return patch_rare_lanes(quotient, large, _native_quotient, a, b)


def _libm_fmod(a: Vec, b: Vec) -> Vec:
    return Vec(a.builder, a.builder.frem(a.value, b.value), a.dtype)

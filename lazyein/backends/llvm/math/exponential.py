"""Exponentials. All write x = n·ln 2 + r, so that eˣ = 2ⁿ·eʳ with r small."""

from decimal import Decimal
from functools import partial

import torch
from llvmlite import ir

from lazyein.backends.llvm.math import coefficients
from lazyein.backends.llvm.math.floats import (
    FORMATS,
    LN2,
    at_least,
    at_most,
    avx512,
    bits,
    by_width,
    exact_sum,
    fabs,
    has_avx512,
    polynomial,
    split,
)
from lazyein.backends.llvm.vector import REGISTER_TYPES, Operand, Vec, fma, per_register, where


class Exponent:
    """The integer n nearest to x·factor, for building 2ⁿ, or 2ⁿ times a `gain` that is a power of four."""

    def __init__(self, x: Vec, factor: float = float(1 / LN2), gain: Vec | None = None) -> None:
        self._format = FORMATS[x.dtype]
        rounder: Operand = self._format.rounder + 2 * self._format.bias
        if gain is not None:
            rounder = ((bits(gain) >> self._format.mantissa_bits) - self._format.bias).cast(x.dtype) + rounder
        shifted = fma(x, factor, rounder)
        self.value = shifted - rounder
        self._twice_biased = bits(shifted)  # In the low bits, which are all that survive the shift into place.

    def power(self, offset: int = 0) -> Vec:
        """2 to the power n + offset, which must be a normal number."""
        return self._from_biased(self._twice_biased + (offset - self._format.bias))

    def scale(self, y: Vec) -> Vec:
        """y·2ⁿ for y near 1, rounded once even where it is subnormal."""
        if has_avx512(y):
            return avx512("scalef", y, self.value)
        half = self._twice_biased.logical_shift_right(1)  # 2ⁿ itself may be out of range.
        return y * self._from_biased(half) * self._from_biased(self._twice_biased - half)

    def _from_biased(self, exponent: Vec) -> Vec:
        return (exponent << self._format.mantissa_bits).bitcast(self.value.dtype)


def exp(x: Vec, gain: Vec | None = None) -> Vec:
    """eˣ, or eˣ·gain. Where eˣ rounds to 0, the zero is selected, since arithmetic that underflows can be slow."""
    form = FORMATS[x.dtype]
    vanishes = x < -float((form.bias + form.mantissa_bits) * LN2)
    if has_avx512(x):
        return _exp_by_table(x, vanishes, gain)
    x = _clamp(x)
    n = Exponent(x, gain=gain)
    r = _remainder(x, n.value)
    return n.scale(where(vanishes, 0, fma(polynomial(r, coefficients.EXP), r, 1)))


def exp2(x: Vec) -> Vec:
    limit = by_width(x, 160, 1100)
    x = at_most(at_least(x, -limit), limit)
    n = Exponent(x, 1)
    return n.scale(1 + expm1_reduced((x - n.value) * float(LN2)))


def expm1(x: Vec) -> Vec:
    n, r = reduce(at_most(at_least(x, -40), by_width(x, 88.8, 709.9)))
    half = n.power(-1)  # 2ⁿ overflows slightly before the result does.
    return where(fabs(x) < 2.0**-60, x, 2 * fma(half, expm1_reduced(r), half - 0.5))


def sigmoid(x: Vec) -> Vec:
    # exp's own polynomial leaves too little room for the roundings that follow.
    n, r = reduce(at_least(-fabs(x), -_limit(x)))
    small = n.scale(1 + expm1_reduced(r))
    return where(x < 0, small, 1) / (1 + small)


def exp_extended(x: Vec, tail: Vec) -> Vec:
    """exp(x + tail) for a tail of the size of x's rounding error, to little more than half an ulp."""
    tail = where(fabs(x) < _limit(x), tail, 0)
    x = _clamp(x)
    n = Exponent(x)
    high, low = split(LN2, x.dtype)
    head, tail = fma(n.value, -high, x), fma(n.value, -low, tail)
    r = head + tail
    total, error = exact_sum(1, head)
    return n.scale(total + fma(r * r, polynomial(r, coefficients.EXPM1), error + tail))


def reduce(x: Vec) -> tuple[Exponent, Vec]:
    """The integer n and the r of least magnitude with x = n·ln 2 + r."""
    n = Exponent(x)
    return n, _remainder(x, n.value)


def expm1_reduced(r: Vec) -> Vec:
    """eʳ − 1 for |r| ≤ ½·ln 2."""
    return fma(r * r, polynomial(r, coefficients.EXPM1), r)


def _exp_by_table(x: Vec, vanishes: Vec, gain: Vec | None) -> Vec:
    """With two registers of 2^(j/steps), n is a multiple of 1/steps, and r so small that few terms suffice.

    No clamp is needed. A huge x leaves a meaningless r, but a polynomial of even degree stays positive, and vscalef
    takes a positive number to infinity for a huge n, and even NaN for an infinite one.
    """
    steps = 128 // x.dtype.itemsize
    rounder = FORMATS[x.dtype].rounder / steps
    shifted = fma(x, float(1 / LN2), rounder)
    n = shifted - rounder
    r = _remainder(x, n)
    power = per_register(partial(_look_up_power, gain=gain), shifted)
    series = polynomial(r, coefficients.EXP_FLOAT32_STEP | coefficients.EXP_FLOAT64_STEP)
    return avx512("scalef", fma(series * r, power, power), n, mask=~vanishes)  # vscalef rounds n down.


def _look_up_power(shifted: Vec, gain: Vec | None) -> Vec:
    """2^(j/steps) for the j in the low bits of one register, times the gain."""
    builder, dtype, lanes = shifted.builder, shifted.dtype, shifted.lanes
    powers = [builder.const(float(2 ** (Decimal(j) / (2 * lanes))), dtype).value for j in range(2 * lanes)]
    vector = ir.VectorType(REGISTER_TYPES[dtype], lanes)
    name = f"llvm.x86.avx512.vpermi2var.{'ps' if dtype == torch.float32 else 'pd'}.512"
    low, high = (Vec(builder, vector(half), dtype) for half in (powers[:lanes], powers[lanes:]))
    args = [low, bits(shifted), high] if gain is None else [low * gain, bits(shifted), high * gain]
    return Vec(builder, builder.intrinsic(name, vector, args), dtype)


def _limit(x: Vec) -> float:
    """Beyond ± this, eˣ is 0 or infinite."""
    return by_width(x, 105, 746)


def _clamp(x: Vec) -> Vec:
    return at_most(at_least(x, -_limit(x)), _limit(x))


def _remainder(x: Vec, n: Vec) -> Vec:
    high, low = split(LN2, x.dtype)
    return fma(n, -low, fma(n, -high, x))

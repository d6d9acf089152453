"""The binary formats, and the steps that the elementary functions share."""

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

import torch
from llvmlite import ir

from lazyein.backends.llvm.vector import Operand, Vec, fma, lanewise, per_register, where

# Exact to 60 digits, for constants that are split over several floats.
LN2 = Fraction("0.693147180559945309417232121458176568075500134360255254120680")
LN10 = Fraction("2.302585092994045684017991454684364207601101488628772976033328")
PI = Fraction("3.141592653589793238462643383279502884197169399375105820974945")


@dataclass(frozen=True)
class Format:
    integer: torch.dtype  # Of the same width.
    mantissa_bits: int
    bias: int

    @property
    def rounder(self) -> float:
        """Adding this to a small float rounds it to an integer, which then stands in the low bits of the sum."""
        return 1.5 * 2.0**self.mantissa_bits


FORMATS = {torch.float32: Format(torch.int32, 23, 127), torch.float64: Format(torch.int64, 52, 1023)}


def by_width(x: Vec, float32: float, float64: float) -> float:
    return float32 if x.dtype == torch.float32 else float64


def split(number: Fraction, dtype: torch.dtype, parts: int = 2) -> list[float]:
    """Ever smaller values of `dtype` that add up to `number`."""
    pieces = []
    for _ in range(parts):
        pieces.append(ctypes.c_float(float(number)).value if dtype == torch.float32 else float(number))
        number -= Fraction(pieces[-1])
    return pieces


def bits(x: Vec) -> Vec:
    return x.bitcast(FORMATS[x.dtype].integer)


def fabs(x: Vec) -> Vec:
    return lanewise("llvm.fabs", x)


def sqrt(x: Vec) -> Vec:
    return lanewise("llvm.sqrt", x)


def trunc(x: Vec) -> Vec:
    return lanewise("llvm.trunc", x)


def copysign(magnitude: Operand, sign: Vec) -> Vec:
    return lanewise("llvm.copysign", magnitude, sign)


def flip_sign(x: Vec, sign: Vec) -> Vec:
    """`x`, negated where the top bit of the integer `sign` is set."""
    return (bits(x) ^ (sign & (1 << (8 * x.dtype.itemsize - 1)))).bitcast(x.dtype)


def at_least(x: Vec, bound: float) -> Vec:
    """max(x, bound) in one instruction, keeping NaN."""
    if x.builder.target.architecture == "aarch64":
        return lanewise("llvm.maximum", x, bound)
    return where(x < bound, bound, x)


def at_most(x: Vec, bound: float) -> Vec:
    """min(x, bound) in one instruction, keeping NaN."""
    if x.builder.target.architecture == "aarch64":
        return lanewise("llvm.minimum", x, bound)
    return where(x > bound, bound, x)


def polynomial(x: Vec, coefficients: Mapping[torch.dtype, Sequence[float]]) -> Vec:
    """Horner's rule. It has the fewest instructions, and a vector of several registers hides its latency."""
    *lower, leading = coefficients[x.dtype]
    total = x.builder.const(leading, x.dtype)
    for coefficient in reversed(lower):
        total = fma(total, x, coefficient)
    return total


def odd_polynomial(x: Vec, square: Vec, coefficients: Mapping[torch.dtype, Sequence[float]]) -> Vec:
    """x + x³·P(x²)."""
    return fma(x * square, polynomial(square, coefficients), x)


def exact_sum(large: Operand, small: Vec) -> tuple[Vec, Vec]:
    """The rounded sum and its rounding error, provided that `large` is zero or at least as large as `small`."""
    total = large + small
    return total, (large - total) + small


def exact_product(a: Vec, b: Operand) -> tuple[Vec, Vec]:
    """The rounded product and its rounding error."""
    product = a * b
    return product, fma(a, b, -product)


def has_avx512(x: Vec) -> bool:
    return x.builder.target.has("avx512f")


def avx512(instruction: str, *operands: Vec, immediate: int | None = None, mask: Vec | None = None) -> Vec:
    """An AVX-512 instruction such as "scalef", on any number of lanes. Those outside the mask are 0, and idle."""
    current_rounding = ir.IntType(32)(4)
    immediates = [] if immediate is None else [ir.IntType(32)(immediate)]

    def emit(*pieces: Vec) -> Vec:
        *registers, active = pieces
        first = registers[0]
        name = f"llvm.x86.avx512.mask.{instruction}.{'ps' if first.dtype == torch.float32 else 'pd'}.512"
        active_bits = first.builder.bitcast(active.value, ir.IntType(first.lanes))
        args = [*registers, *immediates, first.value.type(None), active_bits, current_rounding]
        return Vec(first.builder, first.builder.intrinsic(name, first.value.type, args), first.dtype)

    return per_register(emit, *operands, operands[0].builder.const(True, torch.bool) if mask is None else mask)

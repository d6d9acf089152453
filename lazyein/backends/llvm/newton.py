"""float32 reciprocals and square roots by Newton's method, for processors whose divider cannot keep up.

They start from AVX-512's 14-bit estimates, and give the divider's result to the last bit. A vector's registers can
therefore be shared between the divider and the multipliers, which work at the same time.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from operator import and_

import torch
from llvmlite import ir

from lazyein.backends.llvm.control import Variable
from lazyein.backends.llvm.math import floats
from lazyein.backends.llvm.vector import Vec, fma, joined

REGISTER_LANES = 16
# The square of a smaller root has a rounding error that underflows.
LEAST_ROOT = 2.0**-48
# The residual of 1 / x for an x whose mantissa is all ones. The last step meets a tie there, and rounds the wrong way.
TIED_RESIDUAL = 2.0**-24
_SUBNORMAL_CLASS = 0x20


def reciprocal(x: Vec, registers: int) -> Vec:
    """1 / x, with that many of its registers kept off the divider."""
    return _shared(x, registers, _iterate_reciprocal, lambda piece: 1 / piece)


def sqrt(x: Vec, registers: int) -> Vec:
    """√x, with that many of its registers kept off the divider."""
    return _shared(x, registers, _iterate_sqrt, floats.sqrt)


def rsqrt(x: Vec, registers: int) -> Vec:
    """1 / √x, rounded twice as in torch."""
    return reciprocal(sqrt(x, registers), registers)


def _iterate_reciprocal(x: Vec) -> tuple[Vec, Vec]:
    """The result, and the lanes in which it holds."""
    first = _estimate("rcp14", x)
    second = fma(fma(-x, first, 1), first, first)
    residual = fma(-x, second, 1)  # NaN for 0 and infinity
    is_untied = (residual < TIED_RESIDUAL) | (residual > TIED_RESIDUAL)
    return fma(residual, second, second), is_untied & ~_is_subnormal(first)


def _iterate_sqrt(x: Vec) -> tuple[Vec, Vec]:
    """The result, and the lanes in which it holds."""
    inverse = _estimate("rsqrt14", x)
    first, half = x * inverse, inverse * 0.5  # NaN for 0 and infinity
    residual = fma(-first, half, 0.5)
    second = fma(first, residual, first)
    return fma(fma(-second, second, x), fma(half, residual, half), second), first > LEAST_ROOT


def _shared(x: Vec, registers: int, iterate: Callable[[Vec], tuple[Vec, Vec]], divide: Callable[[Vec], Vec]) -> Vec:
    pieces = [x.take(range(k, k + REGISTER_LANES)) for k in range(0, x.lanes, REGISTER_LANES)]
    divided = [divide(piece) for piece in pieces[registers:]]
    values, holds = zip(*map(iterate, pieces[:registers]), strict=True)
    results = [Variable(value) for value in values]
    with x.builder.if_then((~reduce(and_, holds)).any().value, likely=False):
        for result, piece in zip(results, pieces, strict=False):
            result.set(divide(piece))
    return joined([*(result.get() for result in results), *divided])


def _estimate(instruction: str, x: Vec) -> Vec:
    args = [x, x.value.type(None), ir.IntType(REGISTER_LANES)(-1)]
    return Vec(x.builder, x.builder.intrinsic(f"llvm.x86.avx512.{instruction}.ps.512", x.value.type, args), x.dtype)


def _is_subnormal(x: Vec) -> Vec:
    mask, args = ir.VectorType(ir.IntType(1), REGISTER_LANES), [x, ir.IntType(32)(_SUBNORMAL_CLASS)]
    return Vec(x.builder, x.builder.intrinsic("llvm.x86.avx512.fpclass.ps.512", mask, args), torch.bool)

"""Torch's elementwise operations on Vecs, with the semantics that torch has on the CPU.

Operands share one dtype, the one that torch would compute in, and may mix scalars with vectors. Some primitives add
basic blocks (the divisions, integer `pow`, `sin`, `cos` and `tan`), so read `builder.block` again after calling one.
"""

import operator
from collections.abc import Callable
from functools import partial

import torch

from lazyein.backends.llvm import division, math
from lazyein.backends.llvm.control import Variable, loop_while
from lazyein.backends.llvm.math.floats import bits, copysign, fabs, sqrt
from lazyein.backends.llvm.vector import Vec, broadcast, fma, lanewise, where


def _abs(x: Vec) -> Vec:
    return fabs(x) if x.dtype.is_floating_point else where(x < 0, -x, x) if x.dtype.is_signed else x


def _sign(x: Vec) -> Vec:
    """0 for NaN."""
    return where(x < 0, -1, where(x > 0, x.builder.const(1, x.dtype), 0))


def _rounding(intrinsic: str) -> Callable[[Vec], Vec]:
    return lambda x: lanewise(intrinsic, x) if x.dtype.is_floating_point else x


def _extremum(beats: Callable[[Vec, Vec], Vec], intrinsic: str, a: Vec, b: Vec) -> Vec:
    if not a.dtype.is_floating_point:
        return where(beats(a, b), a, b)
    if a.builder.target.architecture == "aarch64":
        return lanewise(intrinsic, a, b)
    # x86's instruction passes on a NaN in b alone. The test of a is free for a constant, and cheap for a scalar.
    if b.literal is not None or b.lanes < a.lanes:
        a, b = b, a
    best = bits(where(beats(a, b), a, b))
    return (best | -a.ne(a).cast(best.dtype)).bitcast(a.dtype)  # All ones is a NaN.


def _is_valid_shift(count: Vec) -> Vec:
    return (count & (-8 * count.dtype.itemsize)).eq(0)


def _left_shift(x: Vec, count: Vec) -> Vec:
    return where(_is_valid_shift(count), x << count, 0)


def _right_shift(x: Vec, count: Vec) -> Vec:
    return where(_is_valid_shift(count), x >> count, (x >> (8 * x.dtype.itemsize - 1)) >> 1)


def _pow(base: Vec, exponent: Vec) -> Vec:
    if base.dtype.is_floating_point:
        return math.pow(base, exponent)
    if base.dtype == torch.bool:
        return base | ~exponent
    # Under a negative exponent, only 1 and −1 escape truncation to 0, and only its parity matters.
    negative = exponent < 0
    power = _square_and_multiply(base, where(negative, exponent & 1, exponent))
    return where(negative & _abs(base).ne(1), 0, power)


def _square_and_multiply(base: Vec, exponent: Vec) -> Vec:
    product, square, remaining = map(Variable, (*broadcast(1, base, exponent)[:2], exponent))
    with loop_while(base.builder, lambda: remaining.get().any()):
        product.set(where((remaining.get() & 1).ne(0), product.get() * square.get(), product.get()))
        square.set(square.get() * square.get())
        remaining.set(remaining.get().logical_shift_right(1))
    return product.get()


PRIMITIVES: dict[str, Callable[..., Vec]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "times_sum": lambda x, high, low: fma(x, high, x * low),
    "neg": operator.neg,
    "abs": _abs,
    "sign": _sign,
    "copysign": copysign,
    "reciprocal": lambda x: 1 / x,
    "sqrt": sqrt,
    "rsqrt": lambda x: 1 / sqrt(x),
    "floor": _rounding("llvm.floor"),
    "ceil": _rounding("llvm.ceil"),
    "trunc": _rounding("llvm.trunc"),
    "round": _rounding("llvm.rint"),
    "maximum": partial(_extremum, operator.gt, "llvm.maximum"),
    "minimum": partial(_extremum, operator.lt, "llvm.minimum"),
    "eq": Vec.eq,
    "ne": Vec.ne,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "where": where,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_not": operator.invert,
    "bitwise_left_shift": _left_shift,
    "bitwise_right_shift": _right_shift,
    "floor_divide": division.floor_divide,
    "trunc_divide": division.trunc_divide,
    "remainder": division.remainder,
    "fmod": division.fmod,
    **{name: getattr(math, name) for name in math.__all__ if name != "pow"},
    "pow": _pow,
}

"""Complex arithmetic and functions, as real formulas for the two parts."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from lazyein.formula.composites import clamp, signbit
from lazyein.formula.expr import Const, Expr, apply, where

# None is a part that is known to be 0, and takes no part in arithmetic.
Part = Expr | None

# Repeated squaring is more accurate than exp(n log z), and up to this power it is no slower.
MAX_SQUARED_POWER = 1024


def plus(a: Part, b: Part) -> Part:
    return a if b is None else b if a is None else a + b


def minus(a: Part, b: Part) -> Part:
    return a if b is None else _negative(b) if a is None else a - b


def times(a: Part, b: Part) -> Part:
    if a is None or b is None:
        return None
    match a, b:
        case (Const(1), other) | (other, Const(1)):
            return other
        case Const(first), Const(second):
            return Const(first * second, a.dtype)
    return a * b


def _negative(a: Part) -> Part:
    return None if a is None else Const(-a.value, a.dtype) if isinstance(a, Const) else -a


@dataclass(frozen=True)
class Parts:
    """A complex number. At least one of its parts is a formula."""

    real: Part
    imag: Part

    @property
    def dtype(self) -> torch.dtype:
        return next(part.dtype for part in (self.real, self.imag) if part is not None)

    @property
    def filled(self) -> tuple[Expr, Expr]:
        zero = Const(0, self.dtype)
        return zero if self.real is None else self.real, zero if self.imag is None else self.imag

    def each(self, function: Callable[[Expr], Expr]) -> Parts:
        """A function of both parts, which leaves 0 as it is."""
        return Parts(*(None if part is None else function(part) for part in (self.real, self.imag)))

    def conj(self) -> Parts:
        return Parts(self.real, _negative(self.imag))

    def turned(self) -> Parts:
        """i z"""
        return Parts(_negative(self.imag), self.real)

    def number(self, value: float) -> Parts:
        return Parts(Const(value, self.dtype), None)

    def __neg__(self) -> Parts:
        return Parts(_negative(self.real), _negative(self.imag))

    def __add__(self, other: Parts) -> Parts:
        return Parts(plus(self.real, other.real), plus(self.imag, other.imag))

    def __sub__(self, other: Parts) -> Parts:
        return Parts(minus(self.real, other.real), minus(self.imag, other.imag))

    def __mul__(self, other: Parts) -> Parts:
        return self.product(other, times)

    def product(self, other: Parts, multiply: Callable[[Part, Part], Part]) -> Parts:
        a, b, c, d = self.real, self.imag, other.real, other.imag
        return Parts(minus(multiply(a, c), multiply(b, d)), plus(multiply(a, d), multiply(b, c)))

    def __truediv__(self, other: Parts) -> Parts:
        """Smith's method, as in torch: nothing is squared, so only a quotient that is out of range overflows."""
        c, d = other.filled
        if other.imag is None:
            return self.each(lambda part: part / c)
        if other.real is None:
            return (-self.turned()).each(lambda part: part / d)
        is_flat, large, small, slope = _ordered(c, d)
        scale = apply("reciprocal", large + small * slope)
        direction = Parts(where(is_flat, 1, slope), -where(is_flat, slope, 1))
        return (self * direction).each(lambda part: part * scale)


def _ordered(a: Expr, b: Expr) -> tuple[Expr, Expr, Expr, Expr]:
    """Whether a is the larger in magnitude; the larger; the smaller; and their ratio, which is 0 if both are."""
    is_flat = abs(a) >= abs(b)
    large, small = where(is_flat, a, b), where(is_flat, b, a)
    return is_flat, large, small, small / where(large.eq(0), 1, large)


def squared_modulus(z: Parts) -> Expr:
    return _known(plus(*(None if part is None else apply("square", part) for part in (z.real, z.imag))))


def modulus(z: Parts) -> Expr:
    """As in torch, it has the derivative 0 at 0."""
    if z.real is None or z.imag is None:
        return abs(_known(plus(z.real, z.imag)))
    value = apply("hypot", z.real, z.imag)
    return where(value.eq(0), 0, value)


def angle(z: Parts) -> Expr:
    return apply("atan2", *reversed(z.filled))


def _known(part: Part) -> Expr:
    assert part is not None
    return part


def square(z: Parts) -> Parts:
    if z.real is None or z.imag is None:
        return z * z
    product = z.real * z.imag
    return Parts(z.real * z.real - z.imag * z.imag, product + product)


def reciprocal(z: Parts) -> Parts:
    return z.number(1) / z


def sqrt(z: Parts) -> Parts:
    """The larger part comes from a sum, and the other from it, so neither cancels. No `abs` puts a kink in them."""
    a, b = z.filled
    is_left, sign = a < 0, apply("copysign", 1, b)
    large = apply("sqrt", 0.5 * where(is_left, -a, a) + 0.5 * apply("hypot", a, b))
    small = b / where(large.eq(0), 1, large + large)
    return Parts(where(is_left, small * sign, large), where(is_left, large * sign, small))


def rsqrt(z: Parts) -> Parts:
    return reciprocal(sqrt(z))


def exp(z: Parts) -> Parts:
    a, b = z.filled
    if z.imag is None:
        return Parts(apply("exp", a), None)
    if z.real is None:
        return Parts(apply("cos", b), apply("sin", b))
    length = apply("exp", a)
    b = where(a.eq(-math.inf), 0, b)  # which gives 0 in any direction
    return Parts(length * apply("cos", b), _times_unless_zero(length, apply("sin", b)))


def _times_unless_zero(growth: Expr, factor: Expr) -> Expr:
    """Their product, which is 0 for a factor of 0 even if the growth has overflowed."""
    return where(factor.eq(0) & abs(growth).eq(math.inf), 0, growth) * factor


def exp2(z: Parts) -> Parts:
    return exp(z * z.number(math.log(2)))


def expm1(z: Parts) -> Parts:
    a, b = z.filled
    real = apply("expm1", a) * apply("cos", b) - 2 * apply("square", apply("sin", b * 0.5))
    return Parts(real, exp(z).imag)


def sigmoid(z: Parts) -> Parts:
    return reciprocal(exp(-z) + z.number(1))


def log(z: Parts) -> Parts:
    """Both parts come from the ratio, so neither they nor their derivatives square anything large or small."""
    a, b = z.filled
    is_flat, large, _, slope = _ordered(a, b)
    quarter, turn = apply("copysign", math.pi / 2, b), apply("atan", slope)
    phase = where(is_flat, turn + where(signbit(a), quarter + quarter, 0), quarter - turn)
    return Parts(apply("log", where(large < 0, -large, large)) + 0.5 * apply("log1p", slope * slope), phase)


def log2(z: Parts) -> Parts:
    return log(z) * z.number(1 / math.log(2))


def log10(z: Parts) -> Parts:
    return log(z) * z.number(1 / math.log(10))


def log1p(z: Parts) -> Parts:
    a, b = z.filled
    real, imag = log(z + z.number(1)).filled
    return Parts(where(a * a + b * b < 0.25, 0.5 * apply("log1p", a * (a + 2) + b * b), real), imag)


def pow_(z: Parts, exponent: Parts) -> Parts:
    match exponent.filled:
        case Const(n), Const(0) if abs(n) <= MAX_SQUARED_POWER and n == int(n) != 0:
            return _by_squaring(z, int(n)) if n > 0 else reciprocal(_by_squaring(z, -int(n)))
    (a, b), (c, d) = z.filled, exponent.filled
    # At 0 the logarithm would spoil both z⁰ = 1 and the derivatives, of which only that of z¹ is not 0.
    is_zero, is_one = a.eq(0) & b.eq(0) & (c >= 0) & d.eq(0), c.eq(1)
    real, imag = exp(exponent * log(z)).filled
    at_zero = where(is_one, a, c.eq(0).to(a.dtype)), where(is_one, b, 0)
    return Parts(where(is_zero, at_zero[0], real), where(is_zero, at_zero[1], imag))


def _by_squaring(z: Parts, power: int) -> Parts:
    if power == 1:
        return z
    even = square(_by_squaring(z, power // 2))
    return even * z if power % 2 else even


def sinh(z: Parts) -> Parts:
    return _hyperbolic(z, "sinh", "cosh")


def cosh(z: Parts) -> Parts:
    return _hyperbolic(z, "cosh", "sinh")


def _hyperbolic(z: Parts, own: str, other: str) -> Parts:
    a, b = z.filled
    return Parts(apply(own, a) * apply("cos", b), _times_unless_zero(apply(other, a), apply("sin", b)))


def tanh(z: Parts) -> Parts:
    """(sinh a cosh a + i sin b cos b) / (sinh² a + cos² b), with both divided by cosh² a. Nothing cancels."""
    a, b = z.filled
    limit = Const(0.75 * math.log(torch.finfo(a.dtype).max), a.dtype)  # cosh is finite, and 1 / cosh² is 0
    b = where(abs(a).eq(math.inf), 0, b)
    slope, cos = apply("tanh", a), apply("cos", b)
    weight = apply("square", apply("reciprocal", apply("cosh", clamp(a, -limit, limit)))) * cos
    return Parts(slope, weight * apply("sin", b)) / Parts(slope * slope + weight * cos, None)


def sin(z: Parts) -> Parts:
    return -sinh(z.turned()).turned()


def cos(z: Parts) -> Parts:
    return cosh(z.turned())


def tan(z: Parts) -> Parts:
    return -tanh(z.turned()).turned()


def _differ(z: Parts, w: Parts) -> Expr:
    (a, b), (c, d) = z.filled, w.filled
    return a.ne(c) | b.ne(d)


# The ops of the table that take complex operands, and give a complex or a real result.
FUNCTIONS: dict[str, Callable[..., Parts | Expr]] = {
    "add": Parts.__add__,
    "sub": Parts.__sub__,
    "mul": Parts.__mul__,
    "div": Parts.__truediv__,
    "neg": Parts.__neg__,
    "conj": Parts.conj,
    "eq": lambda z, w: ~_differ(z, w),
    "ne": _differ,
    "pow": pow_,
    **{f.__name__: f for f in (modulus, angle, square, reciprocal, sqrt, rsqrt, exp, exp2, expm1, sigmoid)},
    **{f.__name__: f for f in (log, log2, log10, log1p, sinh, cosh, tanh, sin, cos, tan)},
}

"""Special functions in terms of simpler ops, for the backends that have no primitive of their name."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache, reduce
from operator import add, mul

import torch

from lazyein.formula.expr import Const, Expr, apply, where

EULER = 0.5772156649015329
# B₂, B₄, … B₁₆. From ASYMPTOTIC on, the series with these, and that of erfcx, are exact in float64.
BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
ASYMPTOTIC = 9
# The normal quantile to within 4.5e-4: Abramowitz and Stegun's 26.2.23.
QUANTILE_TOP, QUANTILE_BOTTOM = (2.515517, 0.802853, 0.010328), (1, 1.432788, 0.189269, 0.001308)


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The lowest power comes first."""
    return reduce(lambda value, c: value * x + c, reversed(coefficients[:-1]), Const(coefficients[-1], x.dtype))


def _series(x: Expr, coefficients: Sequence[float]) -> Expr:
    """A series that is exact in float64, of which float32 needs only half."""
    return polynomial(x, coefficients if x.dtype == torch.float64 else coefficients[: len(coefficients) // 2])


def _angle(x: Expr) -> Expr:
    """π x, without its whole turns."""
    return (x - apply("round", x)) * math.pi


@cache
def _about_two() -> list[float]:
    """log Γ(2 + z) / z, for |z| ≤ 1/2. The tails of ζ(k) − 1 are Euler and Maclaurin's."""

    def zeta(k: int, n: int = 200) -> float:
        tail = n / (k - 1) + 1 / 2 + k / (12 * n) - k * (k + 1) * (k + 2) / (720 * n**3)
        return math.fsum(m**-k for m in range(2, n)) + tail * n**-k

    return [1 - EULER, *(-((-1) ** (k - 1)) * zeta(k) / k for k in range(2, 27))]


def lgamma(x: Expr) -> Expr:
    """A small argument moves to within 1/2 of 2 by Γ(x + 1) = x Γ(x), which keeps the digits at both roots."""
    is_reflected = x < -0.5
    a = where(is_reflected, -x, x)
    n = apply("round", a)
    down = reduce(mul, (where(n > k + 1, a - k, 1) for k in range(1, ASYMPTOTIC - 1)))
    up = where(n.eq(0), abs(a * (a + 1)), a)
    log = apply("log", where(n < 2, up, where(a < ASYMPTOTIC, down, a)))
    small = (a - n) * _series(a - n, _about_two()) + where(n < 2, -log, log)
    stirling = _series(1 / (a * a), [b / (2 * k * (2 * k - 1)) for k, b in enumerate(BERNOULLI, 1)]) / a
    large = (a - 0.5) * (log - 1) + (stirling + (math.log(2 * math.pi) - 1) / 2)
    value = where(a < ASYMPTOTIC, small, large)
    reflected = -apply("log", abs(apply("sin", _angle(x))) * (a * (1 / math.pi))) - value
    return where(abs(x).eq(math.inf), math.inf, where(is_reflected, reflected, value))


def digamma(x: Expr) -> Expr:
    a = where(x < 0, 1 - x, x)
    inverse = 1 / (a + ASYMPTOTIC)
    tail = inverse * (0.5 + inverse * _series(inverse * inverse, [b / (2 * k) for k, b in enumerate(BERNOULLI, 1)]))
    steps = reduce(add, (1 / (a + k if k else a) for k in reversed(range(ASYMPTOTIC))), tail)
    value = apply("log", a + ASYMPTOTIC) - steps
    return where(x < 0, where(_angle(x).eq(0), math.nan, value - math.pi / apply("tan", _angle(x))), value)


def trigamma(x: Expr) -> Expr:
    a = where(x < 0, 1 - x, x)
    inverse = 1 / (a + ASYMPTOTIC)
    tail = inverse * (1 + inverse * (0.5 + inverse * _series(inverse * inverse, BERNOULLI)))
    value = reduce(add, (1 / apply("square", a + k) for k in reversed(range(ASYMPTOTIC))), tail)
    return where(x < 0, apply("square", math.pi / apply("sin", _angle(x))) - value, value)


def erfcx(x: Expr) -> Expr:
    """exp(x²) takes x in two parts, the first with an exact square, since it would multiply the rounding of x²."""
    a = apply("maximum", x, -30)  # where it has overflowed
    high = apply("round", a * 64) * (1 / 64)
    small = apply("exp", high * high) * (apply("exp", (a - high) * (a + high)) * apply("erfc", a))
    terms = [math.prod(range(1, 2 * k, 2)) * (-0.5) ** k / math.sqrt(math.pi) for k in range(18)]
    return where(x < ASYMPTOTIC, small, _series(1 / (x * x), terms) / x)


def log_ndtr(x: Expr) -> Expr:
    t = x * math.sqrt(0.5)
    return where(x < -1, apply("log", erfcx(abs(t)) * 0.5) - t * t, apply("log1p", apply("erfc", t) * -0.5))


def erfinv(x: Expr) -> Expr:
    return apply("copysign", _inverse_error(abs(x), 1 - abs(x)), x)


def ndtri(p: Expr) -> Expr:
    centred = 2 * p - 1
    return apply("copysign", _inverse_error(abs(centred), 2 * apply("minimum", p, 1 - p)), centred) * math.sqrt(2)


def _inverse_error(inside: Expr, outside: Expr) -> Expr:
    """The t with erf(t) = inside and erfc(t) = outside, by Halley's method on whichever is smaller."""
    w = apply("sqrt", -2 * (apply("log", outside) - math.log(2)))
    far = (w - polynomial(w, QUANTILE_TOP) / polynomial(w, QUANTILE_BOTTOM)) * math.sqrt(0.5)
    t = where(inside < 0.1, inside * (math.sqrt(math.pi) / 2), far)
    for _ in range(2 if t.dtype == torch.float64 else 1):
        # Both sides of the tail's equation are divided by exp(-t²), in two steps, since they may be subnormal.
        growth = apply("exp", t * t * 0.5)
        excess = where(inside < 0.5, (apply("erf", t) - inside) * growth * growth, outside * growth * growth - erfcx(t))
        step = excess * (math.sqrt(math.pi) / 2)
        t = t - step / (1 + t * step)
    return where(outside.eq(0), math.inf, t)

"""Bessel functions of order n = 0 or 1, in terms of simpler ops. Each has a form for small x, and one for large."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch

from lazyein.formula import bessel_coefficients as fits
from lazyein.formula.bessel_coefficients import EDGE, K_EDGE
from lazyein.formula.expr import Expr, apply, where
from lazyein.formula.special import polynomial


def _fitted(table: Mapping[tuple[int, torch.dtype], Sequence[float]], n: int, u: Expr) -> Expr:
    return polynomial(u + u - 1, table[n, u.dtype])


def _odd_if(n: int, x: Expr, value: Expr) -> Expr:
    return value * x if n else value


def _i_series(n: int, x: Expr, edge: float) -> Expr:
    """I(x) for |x| up to the edge. Its terms are positive, so nothing cancels."""
    terms = [(edge / 2) ** (2 * k) / 2**n / (math.factorial(k) * math.factorial(k + n)) for k in range(30)]
    needed = [term for term in terms if term > torch.finfo(x.dtype).eps / 8 * max(terms)]
    return _odd_if(n, x, polynomial(apply("square", x * (1 / edge)), needed))


def _large_i(n: int, x: Expr) -> Expr:
    value = _fitted(fits.LARGE_I, n, EDGE / abs(x)) * apply("rsqrt", abs(x))
    return apply("copysign", value, x) if n else value


def i(n: int, x: Expr) -> Expr:
    return where(abs(x) <= EDGE, _i_series(n, x, EDGE), _large_i(n, x) * apply("exp", abs(x)))


def scaled_i(n: int, x: Expr) -> Expr:
    return where(abs(x) <= EDGE, _i_series(n, x, EDGE) * apply("exp", -abs(x)), _large_i(n, x))


def _small_k(n: int, x: Expr) -> Expr:
    smooth = _odd_if(n, x, _fitted(fits.SMALL_K, n, apply("square", x * (1 / K_EDGE))))
    logarithmic = (apply("log", x) - math.log(2)) * _i_series(n, x, K_EDGE)
    return where(x.eq(0), math.inf, smooth + logarithmic + 1 / x if n else smooth - logarithmic)


def _large_k(n: int, x: Expr) -> Expr:
    return _fitted(fits.LARGE_K, n, K_EDGE / x) * apply("rsqrt", x)


def k(n: int, x: Expr) -> Expr:
    return where(x <= K_EDGE, _small_k(n, x), _large_k(n, x) * apply("exp", -x))


def scaled_k(n: int, x: Expr) -> Expr:
    return where(x <= K_EDGE, _small_k(n, x) * apply("exp", x), _large_k(n, x))


def _small_j(n: int, x: Expr) -> Expr:
    return _odd_if(n, x, _fitted(fits.SMALL_J, n, apply("square", x * (1 / EDGE))))


def _hankel(n: int, x: Expr) -> tuple[Expr, Expr]:
    """J(x) and Y(x) for a large x. Their phase is turned by sums of sin x and cos x, since x − π/4 would be rounded."""
    inverse, sin, cos = 1 / x, apply("sin", x), apply("cos", x)
    u, size = apply("square", inverse * EDGE), apply("sqrt", inverse) * math.pi**-0.5
    p, q = _fitted(fits.HANKEL_P, n, u) * size, _fitted(fits.HANKEL_Q, n, u) * inverse * size
    cos, sin = (sin - cos, -(sin + cos)) if n else (sin + cos, sin - cos)
    return p * cos - q * sin, p * sin + q * cos


def j(n: int, x: Expr) -> Expr:
    large = _hankel(n, abs(x))[0]
    return where(abs(x) <= EDGE, _small_j(n, x), where(x < 0, -large, large) if n else large)


def y(n: int, x: Expr) -> Expr:
    singular = apply("log", x) * _small_j(n, x) * (2 / math.pi)
    smooth = _odd_if(n, x, _fitted(fits.SMALL_Y, n, apply("square", x * (1 / EDGE))))
    small = smooth + (singular - (2 / math.pi) / x if n else singular)
    return where(x <= EDGE, where(x.eq(0), -math.inf, small), _hankel(n, x)[1])

"""The op table: for each elementwise op, its spelling in torch, its derivative and its cost.

Dtypes follow torch: tracing asks torch for each result's dtype and casts the operands to match. A compiled backend
runs an op through its primitive of the same name, or else through the op's `expand`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lazyein.formula import bessel, special
from lazyein.formula.expr import COMPARISONS, Const, Expr, apply, where

# From the incoming derivative g, the result y and the operands: g times the derivative by one operand.
Partial = Callable[..., Expr]


@dataclass(frozen=True)
class Op:
    spelling: Callable[..., Tensor]
    partials: tuple[Partial | None, ...]  # one for each operand; None where no derivative flows
    cost: int  # vector instructions, counted in float32 AVX-512 code, with a division as 6 and a square root as 9
    expand: Callable[..., Expr] | None
    public: bool  # whether torch's function of this name means this op


OPS: dict[str, Op] = {}
# The ops that give a distance: each has a kink at 0, which a function of it may smooth out.
RADII = ("distance", "abs")
_ROOT_TWO_PI = math.sqrt(2 * math.pi)


def _op(
    name: str,
    *partials: Partial | None,
    cost: int = 1,
    spelling: Callable[..., Tensor] | None = None,
    expand: Callable[..., Expr] | None = None,
) -> None:
    OPS[name] = Op(
        spelling or getattr(torch if hasattr(torch, name) else torch.special, name),
        partials,
        cost,
        expand,
        public=spelling is None,
    )


def _flat(g: Expr, *_: Expr) -> Expr:
    """The derivative of a step function."""
    return Const(0, g.dtype)


def _share(g: Expr, own: Expr, rival: Expr, loses: Expr) -> Expr:
    """The derivative of a maximum or minimum, which a tie splits evenly."""
    return where(loses, 0, where(own.eq(rival), g * 0.5, g))


def _by_base(g: Expr, y: Expr, base: Expr, power: Expr) -> Expr:
    lowered = Const(power.value - 1, power.dtype) if isinstance(power, Const) else power - 1
    return where(power.eq(0), 0, g * (power * apply("pow", base, lowered)))


def _by_exponent(g: Expr, y: Expr, base: Expr, power: Expr) -> Expr:
    is_natural = apply("imag", power).eq(0) & (apply("real", power) >= 0) if power.dtype.is_complex else power >= 0
    return g * where(base.eq(0) & is_natural, 0, y * apply("log", base))


def _imaginary_part(g: Expr) -> Expr:
    """−i g, for whoever takes the real part of it, or for a real g."""
    return apply("imag", g) if g.dtype.is_complex else apply("complex", 0, -g)


def _by_modulus(g: Expr, y: Expr, z: Expr) -> Expr:
    return g.to(z.dtype) * where(y.eq(0), 0, apply("conj", z) / where(y.eq(0), 1, y).to(z.dtype))


def _by_angle(g: Expr, y: Expr, z: Expr) -> Expr:
    return where(z.eq(0), 0, g.to(z.dtype) * -1j / where(z.eq(0), 1, z))


def _torch_distance(squared: Tensor) -> Tensor:
    zero = squared == 0
    return torch.where(zero, 0, torch.where(zero, 1, squared).sqrt())


def _by_squared_distance(g: Expr, y: Expr, squared: Expr) -> Expr:
    zero = squared.eq(0)
    return where(zero, 0, g / where(zero, 1, y + y))


def _torch_finite_or_zero(x: Tensor) -> Tensor:
    return torch.nan_to_num(x.detach(), nan=0.0, posinf=0.0, neginf=0.0)


def _over_radius(value: Expr, a: Expr, b: Expr) -> Expr:
    """value / (a² + b²), and as in torch 0 at the origin."""
    squared = a * a + b * b
    return where(squared.eq(0), 0, value / where(squared.eq(0), 1, squared))


def _times_sum(x: Any, high: Any, low: Any) -> Any:
    return x * high + x * low


def _drop_nan(x: Expr, test: Expr) -> Expr:
    return where(test & x.ne(x), 0, x)


def _torch_drop_nan(x: Tensor, test: Tensor) -> Tensor:
    return torch.where(test & x.isnan(), 0, x)


def _by_i1(g: Expr, i1: Expr, x: Expr, i0: Expr) -> Expr:
    """I₁′ = I₀ − I₁ / x, which tends to 1/2 at 0."""
    is_tiny = abs(x) <= torch.finfo(x.dtype).eps
    return g * where(is_tiny, 0.5, i0 - i1 / where(is_tiny, 1, x))


def _by_scaled_i1(g: Expr, y: Expr, x: Expr) -> Expr:
    return _by_i1(g, y, x, apply("i0e", x) - y * apply("sign", x))


def _bell(x: Expr) -> Expr:
    return apply("exp", -(x * x)) * (2 / math.sqrt(math.pi))


# Arithmetic
_op("add", lambda g, y, a, b: g, lambda g, y, a, b: g)
_op("sub", lambda g, y, a, b: g, lambda g, y, a, b: -g)
_op("mul", lambda g, y, a, b: g * b, lambda g, y, a, b: g * a)
_op("div", lambda g, y, a, b: g / b, lambda g, y, a, b: -g * (y / b), cost=6)
_op("neg", lambda g, y, x: -g)
_op("square", lambda g, y, x: (g + g) * x, expand=lambda x: x * x)
_op("reciprocal", lambda g, y, x: -g * (y * y), cost=6)
_op("sqrt", lambda g, y, x: g / (y + y), cost=9)
_op("rsqrt", lambda g, y, x: g * -0.5 * (y * y * y), cost=15)
_op("pow", _by_base, _by_exponent, cost=95)
_op("hypot", lambda g, y, a, b: g * (a / y), lambda g, y, a, b: g * (b / y), cost=25)

# Between complex and real numbers. Kernels never see these: complex_splitting.py has taken them apart.
_op("conj", lambda g, y, x: g, spelling=torch.conj_physical)
_op("real", lambda g, y, z: g, spelling=lambda z: z.real.clone())
_op("imag", lambda g, y, z: _imaginary_part(g), spelling=lambda z: z.imag.clone())
_op("complex", lambda g, y, a, b: g.to(y.dtype), lambda g, y, a, b: -_imaginary_part(g), spelling=torch.complex)
_op("modulus", _by_modulus, cost=25, spelling=torch.abs)
_op("angle", _by_angle, cost=29, spelling=torch.angle)

# Signs, steps and selection
_op("abs", lambda g, y, x: g * apply("sign", x))
_op("sign", _flat, cost=3)
_op("copysign", lambda g, y, a, b: g * where(a.eq(0), 0, y / a), _flat)
for _name in ("floor", "ceil", "trunc", "round"):
    _op(_name, _flat)
_op("floor_divide", _flat, _flat, cost=20, spelling=lambda a, b: torch.div(a, b, rounding_mode="floor"))
_op("trunc_divide", _flat, _flat, cost=25, spelling=lambda a, b: torch.div(a, b, rounding_mode="trunc"))
_op("remainder", lambda g, y, a, b: g, lambda g, y, a, b: -g * (a // b), cost=25)
_op("fmod", lambda g, y, a, b: g, lambda g, y, a, b: -g * apply("trunc_divide", a, b), cost=25)
_op("maximum", lambda g, y, a, b: _share(g, a, b, a < b), lambda g, y, a, b: _share(g, b, a, b < a), cost=3)
_op("minimum", lambda g, y, a, b: _share(g, a, b, a > b), lambda g, y, a, b: _share(g, b, a, b > a), cost=3)
_op("relu", lambda g, y, x: where(x <= 0, 0, g), expand=lambda x: where(x < 0, 0, x))
_op("where", None, lambda g, y, c, a, b: where(c, g, 0), lambda g, y, c, a, b: where(c, 0, g))

# Comparisons and bits
for _name in (*sorted(COMPARISONS), *(f"bitwise_{n}" for n in ("and", "or", "xor", "left_shift", "right_shift"))):
    _op(_name, None, None)
_op("bitwise_not", None)

# Exponentials and logarithms
_op("exp", lambda g, y, x: g * y, cost=10)
_op("exp2", lambda g, y, x: g * y * math.log(2), cost=14)
_op("expm1", lambda g, y, x: g * (y + 1), cost=20)
_op("log", lambda g, y, x: g / x, cost=15)
_op("log2", lambda g, y, x: g / (x * math.log(2)), cost=15)
_op("log10", lambda g, y, x: g / (x * math.log(10)), cost=55)
_op("log1p", lambda g, y, x: g / (x + 1), cost=28)
_op("sigmoid", lambda g, y, x: g * (1 - y) * y, cost=24)
_op("erf", lambda g, y, x: g * _bell(x), cost=28)
_op("erfc", lambda g, y, x: -g * _bell(x), cost=58)

# Special functions
_op("lgamma", lambda g, y, x: g * apply("digamma", x), cost=140, expand=special.lgamma)
_op("digamma", lambda g, y, x: g * special.trigamma(x), cost=140, expand=special.digamma)
_op("erfcx", lambda g, y, x: g * (2 * x * y - 2 / math.sqrt(math.pi)), cost=115, expand=special.erfcx)
_op("erfinv", lambda g, y, x: g * (math.sqrt(math.pi) / 2) * apply("exp", y * y), cost=220, expand=special.erfinv)
_op("ndtri", lambda g, y, x: g * _ROOT_TWO_PI * apply("exp", y * y * 0.5), cost=220, expand=special.ndtri)
_op("log_ndtr", lambda g, y, x: g / _ROOT_TWO_PI * apply("exp", x * x * -0.5 - y), cost=220, expand=special.log_ndtr)

# Bessel functions. Torch differentiates only the first four.
_op("i0", lambda g, y, x: g * apply("i1", x), cost=60, expand=partial(bessel.i, 0))
_op("i1", lambda g, y, x: _by_i1(g, y, x, apply("i0", x)), cost=60, expand=partial(bessel.i, 1))
_op("i0e", lambda g, y, x: g * (apply("i1e", x) - apply("sign", x) * y), cost=60, expand=partial(bessel.scaled_i, 0))
_op("i1e", _by_scaled_i1, cost=60, expand=partial(bessel.scaled_i, 1))
for _n in range(2):
    _op(f"modified_bessel_i{_n}", None, cost=60, expand=partial(bessel.i, _n))
    _op(f"modified_bessel_k{_n}", None, cost=95, expand=partial(bessel.k, _n))
    _op(f"scaled_modified_bessel_k{_n}", None, cost=95, expand=partial(bessel.scaled_k, _n))
    _op(f"bessel_j{_n}", None, cost=95, expand=partial(bessel.j, _n))
    _op(f"bessel_y{_n}", None, cost=130, expand=partial(bessel.y, _n))

# Circular and hyperbolic functions
_op("sin", lambda g, y, x: g * apply("cos", x), cost=22)
_op("cos", lambda g, y, x: -g * apply("sin", x), cost=22)
_op("tan", lambda g, y, x: g * (1 + y * y), cost=30)
_op("asin", lambda g, y, x: g * apply("rsqrt", 1 - x * x), cost=22)
_op("acos", lambda g, y, x: -g * apply("rsqrt", 1 - x * x), cost=25)
_op("atan", lambda g, y, x: g / (1 + x * x), cost=21)
_op("atan2", lambda g, y, a, b: _over_radius(g * b, a, b), lambda g, y, a, b: _over_radius(-g * a, a, b), cost=29)
_op("sinh", lambda g, y, x: g * apply("cosh", x), cost=28)
_op("cosh", lambda g, y, x: g * apply("sinh", x), cost=23)
_op("tanh", lambda g, y, x: g * (1 - y * y), cost=26)
_op("asinh", lambda g, y, x: g * apply("rsqrt", x * x + 1), cost=45)
_op("acosh", lambda g, y, x: g * apply("rsqrt", x * x - 1), cost=45)
_op("atanh", lambda g, y, x: g / (1 - x * x), cost=36)

# The node carries the dtype to cast to, so each backend spells this op itself.
_op("cast", lambda g, y, x: g, spelling=Tensor.to)
_op("detach", None, cost=0, spelling=torch.detach, expand=lambda x: x)
# x, with no derivative where it is at most the limit.
_op(
    "detach_up_to",
    lambda g, y, x, limit: where(x <= limit, 0, g),
    None,
    cost=0,
    spelling=lambda x, limit: torch.where(x <= limit, x.detach(), x),
    expand=lambda x, limit: x,
)
# A value that is compared with an extreme of itself. The planner has every step of a plan round it alike.
_op("contender", None, cost=0, spelling=torch.detach, expand=lambda x: x)
# An inner product that torch would round to a half type, and that attention keeps in float32. See attention.py.
_op("half_product", lambda g, y, x: g, spelling=torch.clone, expand=lambda x: x)
# x, with 0 for NaN where the test holds. See discarding.py.
_op("drop_nan", lambda g, y, x, test: _drop_nan(g, test), None, cost=2, spelling=_torch_drop_nan, expand=_drop_nan)
# A square root whose derivative at 0 is 0.
_op("distance", _by_squared_distance, cost=9, spelling=_torch_distance, expand=lambda x: apply("sqrt", x))
# The same, where radial.py has already seen to the derivatives near 0.
_op("root", _by_squared_distance, cost=9, spelling=_torch_distance, expand=lambda x: apply("sqrt", x))
# x · (high + low), without rounding the sum. CPU kernels divide with it, after all derivatives have been taken.
_op("times_sum", None, None, None, cost=2, spelling=_times_sum, expand=_times_sum)
# What a stable log-sum-exp subtracts, given the maximum.
_op("shift", None, cost=3, spelling=_torch_finite_or_zero, expand=lambda x: where(abs(x) < math.inf, x, 0))

# x, where torch raises unless it is in a domain. The pass in checks.py turns these into searches for a fault.
for _name in ("probability", "variance", "pivot", "minor"):
    _op(_name, lambda g, y, x: g, cost=0, spelling=torch.clone, expand=lambda x: x)

# Indices into an axis of size n. `checked` is a user's index, which the pass in checks.py turns into the other two.
_op("checked", None, None, spelling=torch.remainder)
_op("wrap", None, None, cost=3, spelling=lambda i, n: i + n * (i < 0), expand=lambda i, n: where(i < 0, i + n, i))
# Where i is out of range the read is discarded, so any valid index will do. Backends differ in which they pick.
_op("guard", None, None, cost=3, spelling=torch.remainder, expand=lambda i, n: where((i >= 0) & (i < n), i, 0))

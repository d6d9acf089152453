"""For each op, the interval of its result from those of its operands.

Rounding never reverses the order of two sums or two products, so their ends need no slack. Other functions get some.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce
from itertools import product
from operator import or_

import torch

from lazyein.formula.expr import FALSE, Const, Expr, apply, where, working_type
from lazyein.formula.intervals.interval import Interval, between, greatest, is_nan, least, point, widened

Rule = Callable[..., Interval]
RULES: dict[str, Rule] = {}


def rule(function: Rule) -> Rule:
    RULES[function.__name__.strip("_")] = function
    return function


# Arithmetic


def _unless_it_wraps(function: Rule) -> Rule:
    """An integer result is wild where it may leave its dtype's range, which the same rule in float64 shows."""

    def checked(*operands: Interval) -> Interval:
        result, dtype = function(*operands), operands[0].low.dtype
        if dtype.is_floating_point:
            return result
        shadow = function(*(between(x.low.to(torch.float64), x.high.to(torch.float64)) for x in operands))
        return between(result.low, result.high, result.wild | _leaves(shadow, dtype))

    checked.__name__ = function.__name__
    return checked


def _leaves(x: Interval, dtype: torch.dtype) -> Expr:
    """Whether an interval of float64 may leave an integer dtype's range. Those of int64 are rounded."""
    limits, margin = torch.iinfo(dtype), 1 - 1e-9 * (dtype == torch.int64)
    return ~((x.low >= limits.min * margin) & (x.high <= limits.max * margin))


@rule
@_unless_it_wraps
def _neg(x: Interval) -> Interval:
    return Interval(-x.high, -x.low, x.wild, x.near, x.far, False)


@rule
@_unless_it_wraps
def _add(a: Interval, b: Interval) -> Interval:
    is_positive = a.is_positive and b.is_positive
    cancels = (
        FALSE if is_positive or _is_finite(a) or _is_finite(b) else is_nan(a.low + b.high, a.high + b.low)
    )  # ∞ − ∞
    return between(a.low + b.low, a.high + b.high, a.wild | b.wild | cancels, is_positive)


@rule
@_unless_it_wraps
def _sub(a: Interval, b: Interval) -> Interval:
    cancels = FALSE if _is_finite(a) or _is_finite(b) else is_nan(a.low - b.low, a.high - b.high)
    # Those differences also show a NaN at the low end of either, which spares a test.
    wild = reduce(or_, (x.wild for x in (a, b) if cancels is FALSE or x.wild is not is_nan(x.low)), cancels)
    return between(a.low - b.high, a.high - b.low, wild)


def _is_finite(x: Interval) -> bool:
    return x.is_point and isinstance(x.low, Const) and math.isfinite(x.low.value)


def _corners(op: str, a: Interval, b: Interval) -> tuple[Expr, Expr]:
    """The ends of a function that is monotone in each operand."""
    values = [apply(op, x, y) for x, y in product((a.low, a.high), (b.low, b.high))]
    return least(*values), greatest(*values)


def _scaled(x: Interval, factor: Interval) -> Interval | None:
    """A product with a finite constant other than 0."""
    if not (_is_finite(factor) and factor.low.label.value):
        return None
    low, high = (end * factor.low for end in (x[:2] if factor.low.label.value > 0 else x[1::-1]))
    return Interval(low, high, x.wild, x.near * factor.far, x.far * factor.far, x.is_positive and factor.is_positive)


@rule
@_unless_it_wraps
def _mul(a: Interval, b: Interval) -> Interval:
    if (scaled := _scaled(a, b) or _scaled(b, a)) is not None:
        return scaled
    near, far, wild = a.near * b.near, a.far * b.far, a.wild | b.wild
    if far.dtype.is_floating_point:  # 0 · ∞. A score of −∞ times a plain number stays usable.
        finite = a.far if a.is_point else b.far if b.is_point else far
        wild = wild | is_nan(far) | finite.eq(math.inf)
    if a.is_positive and b.is_positive:
        return between(near, far, wild, True)
    return Interval(*_corners("mul", a, b), wild, near, far, False)


@rule
def _div(a: Interval, b: Interval) -> Interval:
    if _is_finite(b) and 1e-30 < (divisor := b.low.label.value) < 1e30:
        return widened(a, factor=1 / divisor)  # which spares the divider
    near, far = a.near / b.far, a.far / b.near
    wild = a.wild | b.wild | (a.near.eq(0) & b.near.eq(0)) | (a.far.eq(math.inf) & b.far.eq(math.inf))
    if a.is_positive and b.is_positive:
        return widened(between(near, far, wild, True))
    low, high = _corners("div", a, b)
    if not b.is_positive:
        low, high = where(b.near.eq(0), -math.inf, low), where(b.near.eq(0), math.inf, high)
    return widened(Interval(low, high, wild, near, far, False))


@rule
def _reciprocal(x: Interval) -> Interval:
    return _div(point(Const(1, x.low.dtype)), x)


@rule
def _rsqrt(x: Interval) -> Interval:
    return _reciprocal(RULES["sqrt"](x))


@rule
@_unless_it_wraps
def _abs(x: Interval) -> Interval:
    return between(x.near, x.far, x.wild, True)


@rule
@_unless_it_wraps
def _square(x: Interval) -> Interval:
    return between(apply("square", x.near), apply("square", x.far), x.wild, True)


@rule
def _hypot(a: Interval, b: Interval) -> Interval:
    return widened(between(apply("hypot", a.near, b.near), apply("hypot", a.far, b.far), a.wild | b.wild, True))


@rule
def _pow(base: Interval, power: Interval) -> Interval:
    wild = base.wild | power.wild
    if not base.low.dtype.is_floating_point:
        return base._replace(wild=~FALSE)
    if _is_finite(power) and power.low.label.value % 2 == 0:
        base = _abs(base)
    elif not (base.is_positive or (_is_finite(power) and power.is_positive and power.low.label.value % 2 == 1)):
        wild = wild | (base.low < 0) | (base.low.eq(0) & (power.low < 0))
    return widened(between(*_corners("pow", base, power), wild, base.is_positive))


# Monotone functions


def _monotone(op: str, x: Interval, rises: bool, is_total: bool, is_exact: bool) -> Interval:
    """If it is not `total`, its domain is one interval, so a NaN shows at an end."""
    low, high = (apply(op, end) for end in (x[:2] if rises else x[1::-1]))
    is_root = op in ("sqrt", "distance") and x.is_positive
    wild = x.wild if is_total or is_root else x.wild | is_nan(low, high)
    result = between(low, high, wild, is_root or op in ("exp", "exp2", "sigmoid", "erfc"))
    return result if is_exact else widened(result)


for _ops, _rises, _is_total, _is_exact in (
    ("floor ceil trunc round sign relu", True, True, True),
    ("exp exp2 expm1 sigmoid erf tanh sinh atan asinh", True, True, False),
    ("sqrt distance log log2 log10 log1p asin acosh atanh", True, False, False),
    ("erfc", False, True, False),
    ("acos", False, False, False),
):
    for _op in _ops.split():
        RULES[_op] = partial(_monotone, _op, rises=_rises, is_total=_is_total, is_exact=_is_exact)


@rule
def _cosh(x: Interval) -> Interval:
    return widened(between(apply("cosh", x.near), apply("cosh", x.far), x.wild, True))


def _wave(op: str, x: Interval) -> Interval:
    """With |f″| ≤ 1, a curve stays within width² / 8 of its chord."""
    ends, one = (apply(op, x.low), apply(op, x.high)), Const(1, x.low.dtype)
    chord, bulge = widened(between(least(*ends), greatest(*ends))), apply("square", x.high - x.low) / 7
    return between(greatest(chord.low - bulge, -one), least(chord.high + bulge, one), x.wild | x.far.eq(math.inf))


RULES.update(sin=partial(_wave, "sin"), cos=partial(_wave, "cos"))


@rule
def _atan2(a: Interval, b: Interval) -> Interval:
    return widened(between(Const(-math.pi, a.low.dtype), Const(math.pi, a.low.dtype), a.wild | b.wild))


# Rounded quotients, by a positive divisor


def _divisor(b: Interval) -> tuple[Expr, Expr]:
    """A number that is safe to divide by, and whether the interval is anything but that one number."""
    is_usable = (b.low > 0) & b.low.eq(b.high)
    if b.low.dtype.is_floating_point:
        is_usable = is_usable & (b.low < math.inf)
    return where(is_usable, b.low, 1), b.wild | ~is_usable


def _quotient(op: str, a: Interval, b: Interval) -> Interval:
    divisor, wild = _divisor(b)
    low, high = apply(op, a.low, divisor), apply(op, a.high, divisor)
    return widened(between(low, high, a.wild | wild | is_nan(low, high)))


RULES.update(floor_divide=partial(_quotient, "floor_divide"), trunc_divide=partial(_quotient, "trunc_divide"))


def remainder_pieces(a: Interval, b: Interval) -> list[Interval]:
    """Up to the end of a period, and on from its start. They are the same unless the dividend crosses over."""
    divisor, wild = _divisor(b)
    first, last = a.low % divisor, a.high % divisor
    wild = a.wild | wild | is_nan(first, last)
    is_short = (a.high.to(torch.float64) - a.low.to(torch.float64)) * 2 < divisor.to(torch.float64)
    if a.low.dtype == torch.int64:  # which float64 rounds
        is_short = is_short & (a.high - a.low < divisor)
    stays = is_short & (first <= last)
    return [
        between(where(is_short, first, 0), where(stays, last, divisor), wild),
        between(where(stays, first, 0), where(is_short, last, divisor), wild),
    ]


@rule
def _remainder(a: Interval, b: Interval) -> Interval:
    before, after = remainder_pieces(a, b)
    return between(after.low, before.high, before.wild)


@rule
def _fmod(a: Interval, b: Interval) -> Interval:
    rest = _remainder(a, b)
    return rest._replace(wild=rest.wild | (a.low < 0))


# Selection


@rule
def _maximum(a: Interval, b: Interval) -> Interval:
    return between(greatest(a.low, b.low), greatest(a.high, b.high), a.wild | b.wild, a.is_positive and b.is_positive)


@rule
def _minimum(a: Interval, b: Interval) -> Interval:
    return between(least(a.low, b.low), least(a.high, b.high), a.wild | b.wild, a.is_positive and b.is_positive)


@rule
def _where(condition: Interval, a: Interval, b: Interval) -> Interval:
    always, ever = condition[:2]

    def either(join: Callable[[Expr, Expr], Expr], first: Expr, second: Expr) -> Expr:
        return where(always, first, where(ever, join(first, second), second))

    if a.low.dtype == torch.bool:
        return between((~ever | a.low) & (always | b.low), (ever & a.high) | (~always & b.high))
    low, high = either(least, a.low, b.low), either(greatest, a.high, b.high)
    near, far = either(least, a.near, b.near), either(greatest, a.far, b.far)
    return Interval(low, high, (ever & a.wild) | (~always & b.wild), near, far, a.is_positive and b.is_positive)


def cast(x: Interval, dtype: torch.dtype) -> Interval:
    source = x.low.dtype
    if dtype == torch.bool:
        return RULES["ne"](x, point(Const(0, source)))
    if dtype.is_floating_point or source == torch.bool:
        low, high, near, far = (end.to(dtype).to(working_type(dtype)) for end in (x.low, x.high, x.near, x.far))
        is_exact = source.is_floating_point or x.is_positive  # the lowest integer has no magnitude
        return Interval(low, high, x.wild, near, far, x.is_positive) if is_exact else between(low, high, x.wild)
    wild = x.wild | _leaves(between(x.low.to(torch.float64), x.high.to(torch.float64)), dtype)
    return between(x.low.to(dtype), x.high.to(dtype), wild)


# Conditions


def _comparison(a: Interval, b: Interval, always: Expr, ever: Expr) -> Interval:
    wild = a.wild | b.wild
    return between(~wild & always, wild | ever)


@rule
def _lt(a: Interval, b: Interval) -> Interval:
    return _comparison(a, b, a.high < b.low, a.low < b.high)


@rule
def _le(a: Interval, b: Interval) -> Interval:
    return _comparison(a, b, a.high <= b.low, a.low <= b.high)


@rule
def _eq(a: Interval, b: Interval) -> Interval:
    return _comparison(a, b, (a.high <= b.low) & (b.high <= a.low), (a.low <= b.high) & (b.low <= a.high))


def negation(x: Interval) -> Interval:
    return between(~x.high, ~x.low)


def _both(a: Interval, b: Interval) -> Interval:
    return between(a.low & b.low, a.high & b.high)


def _either(a: Interval, b: Interval) -> Interval:
    return between(a.low | b.low, a.high | b.high)


RULES.update(gt=lambda a, b: _lt(b, a), ge=lambda a, b: _le(b, a), ne=lambda a, b: negation(_eq(a, b)))

# For boolean operands, these take the place of the rules above.
LOGIC: dict[str, Rule] = {
    "bitwise_not": negation,
    "bitwise_xor": RULES["ne"],
    **dict[str, Rule].fromkeys(("bitwise_and", "mul", "minimum"), _both),
    **dict[str, Rule].fromkeys(("bitwise_or", "add", "maximum"), _either),
    **{op: RULES[op] for op in ("where", "eq", "ne", "lt", "le", "gt", "ge")},
}

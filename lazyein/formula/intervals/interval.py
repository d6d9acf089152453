"""An interval whose ends are formulas."""

from __future__ import annotations

from functools import reduce
from typing import NamedTuple

import torch

from lazyein.formula.expr import FALSE, TRUE, Const, Expr, where, working_type

# Outward rounding, in units of the dtype's epsilon. Every backend's functions are accurate to a few of those.
SLACK = 32


class Interval(NamedTuple):
    """The values that a node may have as computed, in its working dtype.

    For a condition, `low` says that it holds throughout, and `high` that it may hold somewhere.

    Attributes:
        wild: Where this holds, the value may be anything, NaN included, and the other fields mean nothing.
        near, far: The least and the greatest magnitude. Asking for `far` alone often spares half of the work.
        is_positive: Whether it is known, without data, to be +0 or more.
    """

    low: Expr
    high: Expr
    wild: Expr
    near: Expr
    far: Expr
    is_positive: bool

    @property
    def is_point(self) -> bool:
        return self.low is self.high


def between(low: Expr, high: Expr, wild: Expr = FALSE, is_positive: bool = False) -> Interval:
    if is_positive or not low.dtype.is_signed:
        return Interval(low, high, wild, low, high, True)
    if low is high:
        return Interval(low, low, wild, abs(low), abs(low), False)
    return Interval(low, high, wild, greatest(greatest(low, -high), Const(0, low.dtype)), greatest(-low, high), False)


def point(value: Expr) -> Interval:
    value = value.to(working_type(value.dtype))
    if value.dtype.is_complex:
        return anything(value.dtype)
    if isinstance(value, Const):
        magnitude = Const(abs(value.value), value.dtype)
        return Interval(
            value, value, TRUE if value.value != value.value else FALSE, magnitude, magnitude, magnitude is value
        )
    return between(value, value, is_nan(value))


def anything(dtype: torch.dtype) -> Interval:
    if dtype == torch.bool:
        return between(FALSE, TRUE)
    zero = Const(0, working_type(dtype.to_real()))
    return Interval(zero, zero, TRUE, zero, zero, False)


def widened(interval: Interval, slack: float = SLACK, factor: float = 1) -> Interval:
    """Scaled and rounded outwards, for a result that backends may round differently. Zeros and infinities stay."""
    low, high, wild, near, far, is_positive = interval
    if not low.dtype.is_floating_point:
        return interval
    error = slack * torch.finfo(low.dtype).eps
    less, more = max(1 - error, 0) * factor, (1 + error) * factor
    if is_positive:
        return between(low * less, high * more, wild, True)
    low, high = least(low * more, low * less), greatest(high * more, high * less)
    return Interval(low, high, wild, near * less, far * more, False)


def least(*values: Expr) -> Expr:
    """Unlike `minimum` it need not pass on a NaN, and so takes one instruction."""
    return reduce(lambda a, b: where(a < b, a, b), dict.fromkeys(values))


def greatest(*values: Expr) -> Expr:
    return reduce(lambda a, b: where(a > b, a, b), dict.fromkeys(values))


def is_nan(*values: Expr) -> Expr:
    """Whether any of them is."""
    return reduce(Expr.__or__, (x.ne(x) for x in dict.fromkeys(values) if x.dtype.is_floating_point), FALSE)

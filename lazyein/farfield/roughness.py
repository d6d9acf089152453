"""A bound on the part of a formula that no polynomial can follow over a block.

Samples can miss a kink, a pole or a thin ridge. Intervals cannot: they show where an op's operand may reach such a
place, or ranges so widely that the op has features which fall between the samples. There the op may be off by all that
it varies, and the chain rule carries that to the result.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from operator import add, or_

import torch

from lazyein.formula.expr import FALSE, TRUE, Apply, Const, Expr, where
from lazyein.formula.intervals import Bounds, Interval
from lazyein.formula.intervals.interval import least
from lazyein.formula.ops import OPS
from lazyein.formula.walk import postorder, rewrite

# An operand may come this many times closer to a pole than it is far from it. For a squared distance, the peak is then
# 3% of the block wide, and its algebraic tails reach every sample.
POLE_RATIO = 1000
# Over these ranges, a peak of exp(-u) is a tenth of the block wide, and a wave has ten periods.
EXPONENT_RANGE, ANGLE_RANGE = 48, 64
# Beyond this range of u, samples that pass beside such a peak may see nothing of it.
STEEP_RANGE = 8
MAX_POWER = 16


def _span(x: Interval) -> Expr:
    return x.high - x.low


def _avoids(x: Interval, *poles: float) -> Expr:
    test: Expr = TRUE
    for pole in poles:
        above, below = x.low - pole, pole - x.high
        test = test & (where(above > below, above, below) * POLE_RATIO > _span(x))
    return test


def _is_within(limit: float) -> Callable[..., Expr]:
    return lambda x: _span(x) <= limit


def _avoids_imaginary_unit(x: Interval) -> Expr:
    return _span(x) <= (1 + x.near) * math.sqrt(POLE_RATIO)


def _keeps_its_sign(x: Interval) -> Expr:
    return (x.low >= 0) | (x.high <= 0)


def _keep_their_order(a: Interval, b: Interval) -> Expr:
    return (a.low >= b.high) | (b.low >= a.high)


def _avoid_the_origin(a: Interval, b: Interval) -> Expr:
    return (a.near + b.near) * math.sqrt(POLE_RATIO) > _span(a) + _span(b)


def _is_tame_power(base: Interval, power: Interval) -> Expr:
    if isinstance(power.low, Const) and power.low.value in range(MAX_POWER):
        return TRUE
    return _avoids(base, 0) & (_span(power) <= 1) & (power.far * _span(base) <= base.far * MAX_POWER)


def _has_one_quotient(a: Interval, b: Interval) -> Expr:
    ends = [a.low // b.low, a.low // b.high, a.high // b.low, a.high // b.high]
    return reduce(Expr.__and__, (end.eq(ends[0]) for end in ends[1:])) & _avoids(b, 0)


_EXPONENTIALS = ("exp", "exp2", "expm1", "sinh", "cosh")
# Where each op is smooth, from the intervals of its operands. Any other op is taken to be smooth nowhere.
SMOOTH: dict[str, Callable[..., Expr]] = {
    **dict.fromkeys(("add", "sub", "mul", "neg", "square", "cast"), lambda *_: TRUE),
    **dict.fromkeys(("reciprocal", "sqrt", "rsqrt", "log", "log2", "log10"), lambda x: _avoids(x, 0)),
    **dict.fromkeys(("asin", "acos", "atanh", "acosh"), lambda x: _avoids(x, -1, 1)),
    **dict.fromkeys(_EXPONENTIALS, _is_within(EXPONENT_RANGE)),
    **dict.fromkeys(("sigmoid", "tanh", "erf", "erfc"), _is_within(STEEP_RANGE)),
    **dict.fromkeys(("sin", "cos"), _is_within(ANGLE_RANGE)),
    **dict.fromkeys(("atan", "asinh"), _avoids_imaginary_unit),
    **dict.fromkeys(("maximum", "minimum"), _keep_their_order),
    **dict.fromkeys(("remainder", "fmod"), _has_one_quotient),
    "div": lambda a, b: _avoids(b, 0),
    "log1p": lambda x: _avoids(x, -1),
    "abs": _keeps_its_sign,
    "pow": _is_tame_power,
    "hypot": _avoid_the_origin,
    "atan2": lambda y, x: _avoid_the_origin(y, x) & ((x.low > 0) | (y.near > 0)),
}


def expanded(formulas: Sequence[Expr]) -> tuple[Expr, ...]:
    """The formulas in ops that `Roughness` knows. A NaN that would be dropped makes its interval wild."""

    def visit(node: Expr) -> Expr:
        if not isinstance(node, Apply) or node.op in SMOOTH or (expand := OPS[node.op].expand) is None:
            return node
        return node.args[0] if node.op == "drop_nan" else expand(*node.args)

    return rewrite(formulas, visit)


class Roughness:
    """Gives that bound for any formula over which `bounds` ranges. It is infinite where there may be a NaN."""

    def __init__(self, bounds: Bounds) -> None:
        self._bounds = bounds
        self._known: dict[Expr, Expr] = {}

    def __getitem__(self, root: Expr) -> Expr:
        for node in postorder([root], lambda node: node not in self._known):
            if node not in self._known and node.dtype.is_floating_point:
                self._known[node] = self._of(node)
        return where(self._bounds[root].wild, math.inf, self._known[root])

    def magnitude(self, node: Expr) -> Expr:
        interval = self._bounds[node]
        return where(interval.wild, math.inf, interval.far)

    def if_steep(self, root: Expr) -> Expr:
        """All that the formula varies, if it has a steep exponential. Otherwise 0."""
        exponents = (self._bounds[node.args[0]] for node in postorder([root]) if node.label in _EXPONENTIALS)
        return where(reduce(or_, (_span(u) > STEEP_RANGE for u in exponents), FALSE), _span(self._bounds[root]), 0)

    def _of(self, node: Expr) -> Expr:
        zero, bounds = Const(0, node.dtype), self._bounds
        if not isinstance(node, Apply) or bounds[node].is_point:
            return zero
        variation = where(bounds[node].wild, math.inf, _span(bounds[node]))
        if node.op == "where":
            always, ever, wild, *_ = bounds[node.args[0]]
            chosen, other = (self._known[arg] for arg in node.args[1:])
            return where(wild, variation, where(always, chosen, where(ever, variation, other)))
        is_known = node.op in SMOOTH and all(arg.dtype != torch.bool for arg in node.args)
        is_smooth = SMOOTH[node.op](*(bounds[arg] for arg in node.args)) if is_known else FALSE
        rough = [place for place, arg in enumerate(node.args) if self._known.get(arg, zero) is not zero]
        if is_smooth is FALSE or not rough:
            return where(is_smooth, zero, variation)
        return where(is_smooth, least(reduce(add, (self._passed_on(node, n) for n in rough)), variation), variation)

    def _passed_on(self, node: Apply, place: int) -> Expr:
        own, rule = self._known[node.args[place]], OPS[node.op].partials[place]
        if node.op in ("add", "sub", "neg", "abs", "maximum", "minimum") or rule is None:
            return own
        slope = self.magnitude(rule(Const(1, node.dtype), node, *node.args))
        return where(own > 0, own * slope, 0)

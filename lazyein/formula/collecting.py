"""Collecting the signs, doublings and halvings that the chain rule scatters over each entry of a derivative.

Powers of two round nothing, so the bits stay. Other factors keep their order: the coefficient of d dᵀ in a Hessian
holds a lengthscale to the fourth power, and would leave the range of float32 where the Hessian does not.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import NamedTuple

from lazyein.formula.expr import Apply, Const, Expr, Var
from lazyein.formula.radial import as_slope
from lazyein.formula.walk import postorder

# What is carried along stays within this factor of 1, so that no value moves far towards an end of the range.
MAX_SCALE = 16


class _Scaled(NamedTuple):
    scale: float
    rest: Expr

    @property
    def formula(self) -> Expr:
        return self.rest if self.scale == 1 else -self.rest if self.scale == -1 else self.rest * self.scale


def collected(body: Expr, axes: Collection[Var]) -> Expr:
    """The same value, with fewer operations on what varies along the axes."""
    found: dict[Expr, _Scaled] = {}

    def is_open(node: Expr) -> bool:
        """`radial.py` must find its slopes as they were written."""
        return isinstance(node, Apply) and any(axis in node.free for axis in axes) and not as_slope(node)

    for node in postorder([body], is_open):
        if is_open(node):
            args = [found[arg] for arg in node.args]
            scaled = _combined(node, args) if node.dtype.is_floating_point else None
            is_tame = scaled is not None and 1 / MAX_SCALE <= abs(scaled.scale) <= MAX_SCALE
            found[node] = scaled if scaled and is_tame else _Scaled(1, node.with_args([arg.formula for arg in args]))
        else:
            found[node] = _Scaled(1, node)
    return found[body].formula


def _combined(node: Expr, args: list[_Scaled]) -> _Scaled | None:
    match node.label, args:
        case "neg", [a]:
            return _Scaled(-a.scale, a.rest)
        case "mul", [a, _Scaled(_, Const(c))] | [_Scaled(_, Const(c)), a] if _is_power_of_two(c):
            return _Scaled(a.scale * c, a.rest)
        case "div", [a, _Scaled(_, Const(c))] if _is_power_of_two(c):
            return _Scaled(a.scale / c, a.rest)
        case "mul", [a, b]:
            return _Scaled(a.scale * b.scale, a.rest * b.rest)
        case "add", [a, b] if a.rest is b.rest and a.scale == b.scale:
            return _Scaled(2 * a.scale, a.rest)
    return None


def _is_power_of_two(value: object) -> bool:
    return isinstance(value, float) and abs(math.frexp(value)[0]) == 0.5

"""A formula as a function of one distance r within it: its value at another r, its slope and its rounding error."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Collection, Iterator
from functools import reduce

import torch

from lazyein.formula.derivatives import slope, varying
from lazyein.formula.discarding import is_zero
from lazyein.formula.expr import TRUE, Apply, Call, Const, Expr, Read, Reduce, Source, apply
from lazyein.formula.reductions import reduce_over
from lazyein.formula.simplify import is_sum_of_squares
from lazyein.formula.symmetry import Forms
from lazyein.formula.walk import postorder, rewrite

# Lobatto's rule on [0, 1], as (point, weight). It is exact up to degree 5.
LOBATTO = ((0.0, 1 / 12), (0.5 - math.sqrt(0.05), 5 / 12), (0.5 + math.sqrt(0.05), 5 / 12), (1.0, 1 / 12))
# It is used while no function's argument has moved by more than eps to this power. There the errors of the rule, about
# x⁶ / 300, and of the plain quotient, eps / x, are both below 20 eps in float32 and 200 eps in float64.
REACH = 1 / 8
# A sum counts as 0 within this many eps of its terms' magnitudes, which allows for constants that were rounded apart.
ROUNDINGS = 8

_PIECEWISE_LINEAR = frozenset(
    {"add", "sub", "where", "drop_nan", "relu", "maximum", "minimum", "abs", "mul", "neg", "cast"}
)
# These vary on the scale of their argument, and all other functions on the scale of 1.
_POWERS = frozenset({"square", "reciprocal", "sqrt", "rsqrt", "pow", "hypot", "atan2", "log", "log2", "log10"})
_ZERO_AT_ZERO = frozenset(
    {"neg", "square", "abs", "sqrt", "relu", "expm1", "log1p", "erf", "sum"}
    | {prefix + name + suffix for prefix in ("", "a") for name in ("sin", "tan") for suffix in ("", "h")}
)
_ARITHMETIC: dict[str, Callable[..., float]] = {op: getattr(operator, op) for op in ("add", "sub", "mul", "neg", "abs")}
_ONE_AT_ZERO = frozenset({"exp", "exp2", "cos", "cosh", "erfc"})


class Profile:
    """A formula as a function of one distance. Its conditions, and other distances, keep the values that they have."""

    def __init__(self, formula: Expr, radius: Expr) -> None:
        self.radius = radius
        self.variable = Read(Source(-1, tuple(var.size for var in radius.free), radius.dtype), radius.free)
        forms = Forms()
        known = {forms[node].exact: value for node, value in _in_terms_of(radius, self.variable)}

        def visit(node: Expr) -> Expr | None:
            is_held = node.dtype in (torch.bool, torch.int64) or node.label in ("distance", "root", "detach")
            return known.get(forms[node].exact, node if is_held or set(node.binds) & set(radius.free) else None)

        (self.function,) = rewrite([formula], before=visit)
        self.moving = varying([self.function], {self.variable.source.slot})
        self.varies = self.function in self.moving
        self.eps = max(torch.finfo(node.dtype).eps for node in (radius, *self.moving) if node.dtype.itemsize > 2)

    def at(self, value: Expr, part: Expr | None = None) -> Expr:
        """The function, or a part of it, at that distance."""
        return rewrite([self.function if part is None else part], folded, {self.variable: value}.get)[0]

    def at_zero(self, part: Expr | None = None) -> Expr:
        return self.at(Const(0, self.radius.dtype), part)

    def slope(self) -> Expr:
        return slope(self.function, self.variable.source)

    def mean_slope(self, end: Expr) -> Expr:
        derivative = self.slope()
        values = [self.at(folded(end * point), derivative) for point, _ in LOBATTO]
        if len(set(values)) == 1:
            return values[0]
        return reduce(operator.add, (value * weight for value, (_, weight) in zip(values, LOBATTO, strict=True)))

    def is_near(self, end: Expr) -> Expr:
        """Whether every function within it is nearly a polynomial up to `end`, however slight its weight."""
        tests = []
        for argument, is_power in dict.fromkeys(self._arguments()):
            start = self.at_zero(argument)
            if not (is_power and is_zero(start)):
                limit = folded((abs(start) if is_power else Const(1, start.dtype)) * self.eps**REACH)
                test = abs(folded(self.at(end, argument) - start)) <= limit
                tests.append(reduce_over("amin", [var for var in test.free if var not in self.function.free], test))
        return reduce(operator.and_, tests, TRUE)

    def _arguments(self) -> Iterator[tuple[Expr, bool]]:
        """The moving argument of each function that is not linear in it, and whether the function is a power."""
        for node in self.moving:
            if isinstance(node, Call):
                arguments = [array.args[0] for array in node.args]
            elif isinstance(node, Apply) and (node.op == "div" or node.op not in _PIECEWISE_LINEAR):
                arguments = list(node.args[1:] if node.op == "div" else node.args)
            else:
                continue
            is_power = node.label == "div" or node.label in _POWERS
            yield from ((arg, is_power) for arg in arguments if arg in self.moving and arg.dtype.is_floating_point)

    def rounding(self, value: Expr) -> Expr:
        """A bound on the function's rounding error at that distance."""
        return self.at(value, magnitude(self.function, self.moving, least=False)) * (ROUNDINGS * self.eps)


def _in_terms_of(radius: Expr, r: Expr) -> Iterator[tuple[Expr, Expr]]:
    """The distance, and the sums of squares that it was made from, as formulas of r."""
    yield radius, r
    node, value = radius.args[0], apply("square", r)
    while radius.label == "distance":
        yield node, value
        match node:
            case Apply("mul", args):
                inner, other = sorted(args, key=lambda arg: (not is_sum_of_squares(arg), -len(arg.free)))
                node, value = inner, value / other
            case Apply("div", [inner, other]):
                node, value = inner, value * other
            case Apply("add", [inner, Const() as other] | [Const() as other, inner]):
                node, value = inner, value - other
            case Apply("where", [_, Const(), inner] | [_, inner, Const()]):
                node = inner
            case _:
                return


def folded(node: Expr) -> Expr:
    """What putting 0 for a distance leaves of the node, if all else is finite."""
    match node:
        case Apply("mul", [Const(0), _] | [_, Const(0)]):
            return Const(0, node.dtype)
        case Apply("div" | "drop_nan", [Const(0), other]) if not is_zero(other):
            return Const(0, node.dtype)
        case Apply("mul" | "div", [a, Const(1)]) | Apply("mul", [Const(1), a]):
            return a
        case Apply("add" | "sub", [a, Const(0)]) | Apply("add", [Const(0), a]):
            return a
        case Apply(op, args) if op in _ARITHMETIC and all(isinstance(arg, Const) for arg in args):
            return Const(_ARITHMETIC[op](*(arg.label.value for arg in args)), node.dtype)
        case Apply(op, [Const(0)]) | Reduce(op, Const(0)) if op in _ZERO_AT_ZERO or op in _ONE_AT_ZERO:
            return Const(op in _ONE_AT_ZERO, node.dtype)
    return node


def magnitude(formula: Expr, parts: Collection[Expr], least: bool) -> Expr:
    """With these parts of the formula multiplied out, the sum of its terms' magnitudes, or the least of them."""
    found: dict[Expr, Expr] = {}
    for node in postorder([formula], parts.__contains__):
        if not node.dtype.is_floating_point:
            continue
        match node if node in parts else None:
            case Apply("add" | "sub", [a, b]):
                found[node] = apply("minimum" if least else "add", found[a], found[b])
            case Apply("neg" | "drop_nan", [a, *_]):
                found[node] = found[a]
            case Apply("mul" | "square" | "cast" | "where", args) if args[-1] in found:
                found[node] = node.with_args([found.get(arg, arg) for arg in args])
            case Apply("div", [a, b]):
                found[node] = found[a] / abs(b)
            case Apply("log", [a]) if not least:  # log(1 + r) is small, but its error is not
                found[node] = abs(node) + found[a] / abs(a)
            case Reduce("sum", body):
                found[node] = Reduce("amin" if least and node.binds[0].size else "sum", node.binds, found[body])
            case _:
                found[node] = Const(abs(node.value), node.dtype) if isinstance(node, Const) else abs(node)
    return found[formula]

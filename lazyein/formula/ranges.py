"""What is known about integer and boolean formulas: linear forms, intervals, and conditions that cannot hold."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache, reduce
from itertools import product
from typing import Any, NamedTuple

import torch

from lazyein.formula.expr import INDEX_TYPE, Apply, Const, Expr, Reduce, TopK, Var, apply
from lazyein.formula.walk import postorder
from lazyein.shapes.sizes import example, greatest, is_known, least

Interval = tuple[Any, Any]  # both ends included: numbers, or formulas that give them

# Conditions that split into more cases than this are left undecided.
MAX_CASES = 64


class Linear(NamedTuple):
    """offset + Σ coefficient × term"""

    terms: dict[Expr, int]
    offset: int

    def formula(self) -> Expr:
        result: Expr = Const(0)
        for term, coefficient in self.terms.items():
            result = result + term * coefficient if example(coefficient) > 0 else result - term * -coefficient
        return result + self.offset


@lru_cache(maxsize=4096)
def linear(expr: Expr) -> Linear:
    """An int64 formula as a linear combination of terms that are not themselves linear."""
    match expr:
        case Const(value):
            return Linear({}, value)
        case Apply("add" | "sub" as op, [a, b]):
            return _combine((a, 1), (b, 1 if op == "add" else -1))
        case Apply("neg", [a]):
            return _combine((a, -1))
        case Apply("mul", [a, Const(scale)] | [Const(scale), a]):
            return _combine((a, scale))
    return Linear({expr: 1}, 0)


def _combine(*parts: tuple[Expr, int]) -> Linear:
    terms: dict[Expr, int] = {}
    offset = 0
    for part, scale in parts:
        form = linear(part)
        offset += scale * form.offset
        for term, coefficient in form.terms.items():
            terms[term] = terms.get(term, 0) + scale * coefficient
    return Linear({term: scale for term, scale in terms.items() if not is_known(scale == 0)}, offset)


@lru_cache(maxsize=4096)
def bounds(expr: Expr) -> Interval | None:
    """Numbers between which an int64 or boolean formula stays, or None if nothing is known."""
    return _intervals(expr, {})[expr]


def bounds_given(expr: Expr, ranges: Mapping[Any, Interval]) -> Interval | None:
    """The same, with these variables kept to these ranges."""
    return _intervals(expr, ranges)[expr]


def within(expr: Expr, low: int, high: int) -> bool:
    """Whether low ≤ expr < high for certain."""
    known = bounds(expr)
    return known is not None and is_known(low <= known[0]) and is_known(known[1] < high)


def may_hold(condition: Expr, ranges: Mapping[Var, Interval]) -> Expr:
    """A formula of the ranges' ends that is false only if the condition is false throughout them."""
    everywhere = _intervals(condition, {})
    known: dict[Expr, Interval | None] = {}
    for node in postorder([condition], _is_arithmetic):
        # Without finite bounds over all values, arithmetic on the ends could overflow.
        if everywhere[node] is None:
            known[node] = None
        elif isinstance(node, Var):
            known[node] = ranges.get(node, (node, node))
        else:
            known[node] = _interval(node, known) or everywhere[node]
    possible = (known[condition] or (False, True))[1]
    return possible if isinstance(possible, Expr) else Const(possible, torch.bool)


def _is_arithmetic(node: Expr) -> bool:
    return isinstance(node, Apply) and node.dtype in (INDEX_TYPE, torch.bool)


def _intervals(expr: Expr, given: Mapping[Expr, Interval]) -> dict[Expr, Interval | None]:
    known: dict[Expr, Interval | None] = {}
    for node in postorder([expr], _is_arithmetic):
        found = given.get(node) or _interval(node, known)
        if node.dtype == torch.bool:
            found = found or (False, True)
        known[node] = found if found and example(found[0]) >= -(2**63) and example(found[1]) < 2**63 else None
    return known


def _least(*values: Any) -> Any:
    return reduce(lambda a, b: apply("minimum", a, b) if _has_formula(a, b) else least(a, b), values)


def _most(*values: Any) -> Any:
    return reduce(lambda a, b: apply("maximum", a, b) if _has_formula(a, b) else greatest(a, b), values)


def _has_formula(*values: Any) -> bool:
    return any(isinstance(value, Expr) for value in values)


def _may_be(comparison: Any) -> Any:
    """A comparison of symbolic sizes is possible unless it fails for all of them."""
    return not is_known(torch.sym_not(comparison)) if isinstance(comparison, torch.SymBool) else comparison


def _negated(interval: Interval) -> Interval:
    low, high = (~end if _has_formula(end) else not end for end in interval)
    return high, low


def _interval(node: Expr, known: Mapping[Expr, Interval | None]) -> Interval | None:
    """A node's interval from its children's. For a condition, that is (always holds, may hold)."""
    if node.dtype not in (INDEX_TYPE, torch.bool):
        return None
    match node:
        case Const(value):
            return value, value
        case Var() if node.size > 0:
            return 0, node.size - 1
        case Reduce("argmax" | "argmin") | TopK():
            return 0, node.var.size - 1
        case Apply("checked" | "guard" | "remainder", [index, Const(size)]) if size > 0:
            inner = known[index]
            inside = inner and not _has_formula(*inner) and is_known(inner[0] >= 0) and is_known(inner[1] < size)
            return inner if inside else (0, size - 1)
        case Apply("wrap", [index, Const(size)]):
            inner = known[index]
            return inner and (_least(0, inner[0] + size), _most(inner[1], size - 1))
        case Apply("where", [Apply("lt" | "gt" as op, [a, b]), c, d]) if b is c and a is d and known[a] and known[b]:
            return _arithmetic("maximum" if op == "lt" else "minimum", [known[a], known[b]])  # a clamp
        case Apply("floor_divide", [a, Const(divisor)]) if divisor > 0 and (inner := known[a]):
            return inner[0] // divisor, inner[1] // divisor
        case Apply("cast", [a]) if a.dtype == torch.bool:
            return 0, 1
        case Apply(op, args) if all(known[arg] for arg in args):
            rule = _logic if args[-1].dtype == torch.bool else _arithmetic
            return rule(op, [known[arg] for arg in args])
    return None


def _logic(op: str, intervals: list[Any]) -> Interval | None:
    match op, intervals:
        case "bitwise_not", [interval]:
            return _negated(interval)
        case "bitwise_and" | "mul", [(a, b), (c, d)]:
            return _least(a, c), _least(b, d)
        case "bitwise_or" | "add", [(a, b), (c, d)]:
            return _most(a, c), _most(b, d)
    return None


def _arithmetic(op: str, intervals: list[Any]) -> Interval | None:
    match op, intervals:
        case "neg", [(a, b)]:
            return -b, -a
        case "abs", [(a, b)]:
            return _most(a, -b, 0), _most(b, -a)
        case "square", [(a, b)]:
            near, far = _most(a, -b, 0), _most(b, -a)
            return near * near, far * far
        case "add", [(a, b), (c, d)]:
            return a + c, b + d
        case "sub", [(a, b), (c, d)]:
            return a - d, b - c
        case "mul", [first, second]:
            corners = [a * b for a, b in product(first, second)]
            return _least(*corners), _most(*corners)
        case "maximum", [(a, b), (c, d)]:
            return _most(a, c), _most(b, d)
        case "minimum", [(a, b), (c, d)]:
            return _least(a, c), _least(b, d)
        case "where", [_, (a, b), (c, d)]:
            return _least(a, c), _most(b, d)
        case ("lt", [(a, b), (c, d)]) | ("gt", [(c, d), (a, b)]):
            return is_known(b < c), _may_be(a < d)
        case ("le", [(a, b), (c, d)]) | ("ge", [(c, d), (a, b)]):
            return is_known(b <= c), _may_be(a <= d)
        case "eq" | "ne", [(a, b), (c, d)]:
            equal = _least(is_known(b <= c), is_known(d <= a)), _least(_may_be(a <= d), _may_be(c <= b))
            return equal if op == "eq" else _negated(equal)
    return None


def is_impossible(condition: Expr) -> bool:
    """Whether the condition is false for certain.

    It is split into cases, each a set of linear inequalities. A case falls if one inequality, or two on the same
    linear form, contradict each other or the form's bounds. That decides guards such as `i >= j` for `b[i - j]`.
    """
    return bounds(condition) == (False, False) or all(_contradictory(case) for case in _cases(condition, True))


@lru_cache(maxsize=1024)
def _cases(condition: Expr, holds: bool) -> list[list[Expr]]:
    """Alternatives that `condition == holds` implies, each a list of formulas that are at least 0."""
    cases: list[list[Expr]] = [[]]
    match condition:
        case Const(value):
            cases = [[]] if value == holds else []
        case Apply("bitwise_not", [a]):
            cases = _cases(a, not holds)
        case Apply("bitwise_and" | "bitwise_or" as op, [a, b]):
            first, second = _cases(a, holds), _cases(b, holds)
            cases = [x + y for x, y in product(first, second)] if (op == "bitwise_and") == holds else first + second
        case Apply("eq" | "ne" as op, [a, b]) if a.dtype == INDEX_TYPE:
            cases = _cases((a >= b) & (a <= b), holds == (op == "eq"))
        case Apply("lt" | "le" as op, [Apply("abs", [a]), b]) if a.dtype == INDEX_TYPE:
            cases = _cases(apply(op, a, b) & apply(op, -a, b), holds)
        case Apply("gt" | "ge" as op, [Apply("abs", [a]), b]) if a.dtype == INDEX_TYPE:
            cases = _cases(apply(op, a, b) | apply(op, -a, b), holds)
        case Apply("lt" | "le" | "gt" | "ge" as op, [a, b]) if a.dtype == INDEX_TYPE:
            margin = (a - b if op[0] == "g" else b - a) - int(op[1] == "t")
            cases = [[margin if holds else -1 - margin]]
    return cases if len(cases) <= MAX_CASES else [[]]


def _contradictory(margins: list[Expr]) -> bool:
    floors: dict[frozenset[tuple[Expr, int]], int] = {}
    for margin in margins:
        form = linear(margin)
        known = bounds(form.formula())
        if known is not None and is_known(known[1] < 0):
            return True
        key = frozenset(form.terms.items())
        floors[key] = greatest(floors.get(key, -form.offset), -form.offset)
    opposites = {key: frozenset((term, -scale) for term, scale in key) for key in floors if key}
    return any(other in floors and is_known(floors[key] + floors[other] > 0) for key, other in opposites.items())

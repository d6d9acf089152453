"""Finding the sums of a nest that a matrix product can do: over features, or over rows for many columns."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any, NamedTuple, cast

import torch

from lazyein.backends.nest import Nest
from lazyein.formula.expr import COMPARISONS, Apply, Const, Expr, Reduce, Var, is_inexact, volume, where
from lazyein.formula.reductions import is_float_sum
from lazyein.formula.walk import postorder, substitute

DTYPES = (torch.float32, torch.float64)
# Narrower sums stay in a kernel. Its loop over them takes no longer than a trip through a stored tile.
MIN_WIDTH = 32
# Each term takes a product and a tile of weights. The gradient of attention by shared keys and values has two.
MAX_TERMS = 4

_ONE = Const(1, torch.float64)
_STEPS = frozenset({"floor", "ceil", "trunc", "round", "sign", "floor_divide", "trunc_divide", "remainder", "fmod"})


class Difference(NamedTuple):
    """A feature of the lane, less one of the row."""

    of_lane: Expr
    of_row: Expr


class Term(NamedTuple):
    """weight(i, j) · scale(k) · of_lane(i, k) · of_row(j, k) · difference(i, j, k) ** power. None stands for 1.

    The scale is in float64, where a product such as 1 / l² stays in range.
    """

    weight: Expr | None = None
    scale: Expr = _ONE
    of_lane: Expr | None = None
    of_row: Expr | None = None
    difference: Difference | None = None
    power: int = 0


_MINUS = Term(scale=Const(-1, torch.float64))


class PairSum(NamedTuple):
    """A sum over features, for each pair: an inner product, or a squared distance if its term has a difference."""

    features: tuple[Var, ...]
    term: Term

    def standard(self) -> PairSum:
        """The same with its features named by place, so that equal sums are equal objects."""
        names = {var: Var("feature", place, var.size) for place, var in enumerate(self.features)}

        def named(part: Any) -> Any:
            if isinstance(part, Difference):
                return Difference(*map(named, part))
            return substitute(part, names) if isinstance(part, Expr) else part

        return PairSum(tuple(names.values()), Term(*map(named, self.term)))


def pair_sums(nest: Nest, min_width: int = MIN_WIDTH) -> dict[Expr, PairSum]:
    """The wide inner products and squared distances in the nest."""
    found: dict[Expr, PairSum] = {}
    for node in postorder(nest.outputs, lambda node: _as_pair_sum(node, nest, min_width) is None):
        if (each := _as_pair_sum(node, nest, min_width)) is not None:
            found[node] = each
    return found


def _as_pair_sum(node: Expr, nest: Nest, min_width: int) -> PairSum | None:
    if node.label != "sum" or node.dtype not in DTYPES or {*node.free} - {*nest.outer} != {nest.lane, nest.row}:
        return None
    features: list[Var] = []
    while isinstance(node, Reduce) and node.kind == "sum":
        features.append(node.var)
        node = node.body
    terms = as_terms(node, features, nest) if volume(features) >= min_width else []
    if len(terms) != 1 or (term := terms[0]).weight is not None:
        return None
    sides = (term.of_lane is not None) + (term.of_row is not None)
    return PairSum(tuple(features), term) if (sides, term.power) in ((2, 0), (0, 2)) else None


def columns_of(output: Expr, nest: Nest) -> tuple[Var, ...]:
    return tuple(var for var in output.binds if var not in (nest.lane, nest.row, *nest.outer))


def as_weighted_sums(output: Expr, nest: Nest) -> list[Term]:
    """The terms of an output that sums, over one loop, a weight for each pair times many columns or differences."""
    total, columns = output.args[0], columns_of(output, nest)
    if not is_float_sum(total) or total.dtype not in DTYPES or volume(columns) < MIN_WIDTH:
        return []

    def is_weighted(term: Term) -> bool:
        summed = term.of_row if nest.row in total.binds else term.of_lane
        sides = (part for part in (term.of_lane, term.of_row, *(term.difference or ())) if part is not None)
        has_inner_loop = any(node.binds for node in postorder([*sides, term.scale]))
        return term.weight is not None and (summed is None) == (term.power > 0) and not has_inner_loop

    terms = as_terms(total.args[0], columns, nest)
    return terms if all(map(is_weighted, terms)) else []


def as_terms(node: Expr, features: Sequence[Var], nest: Nest) -> list[Term]:
    """The node as a sum of a few terms, or nothing if it has no such form."""

    def has_features(part: Expr) -> bool:
        return any(var in part.free for var in features)

    def sides_of(part: Expr) -> tuple[bool, bool]:
        return nest.lane in part.free, nest.row in part.free

    def is_mixed(part: Expr) -> bool:
        return has_features(part) and all(sides_of(part))

    def factor(part: Expr) -> Term:
        if not any(sides_of(part)):
            return Term(scale=part.to(torch.float64))
        if not has_features(part):
            return Term(weight=part)
        return Term(of_lane=part) if nest.lane in part.free else Term(of_row=part)

    found: dict[Expr, list[Term]] = {}
    for part in postorder([node], is_mixed):
        terms: Sequence[Term | None] = []
        match part:
            case _ if not is_mixed(part):
                terms = [factor(part)] if part.dtype == node.dtype else []
            # A product of two sums is not multiplied out, since its terms might cancel.
            case Apply("mul" | "square", args) if 1 in (len(found[args[0]]), len(found[args[-1]])):
                terms = [_times(a, b) for a in found[args[0]] for b in found[args[-1]]]
            case Apply("neg", [a]):
                terms = [_times(term, _MINUS) for term in found[a]]
            case Apply("div", [a, b]) if not is_mixed(b):
                terms = [
                    _times(term, factor(1 / (b if any(sides_of(b)) else b.to(torch.float64)))) for term in found[a]
                ]
            case Apply("sub", [a, b]) if {sides_of(a), sides_of(b)} == {(True, False), (False, True)}:
                is_in_order = nest.lane in a.free
                ordered = Difference(a, b) if is_in_order else Difference(b, a)
                terms = [(Term() if is_in_order else _MINUS)._replace(difference=ordered, power=1)]
            case Apply("add" | "sub" as op, [a, b]) if all(found[x] and is_mixed(x) for x in (a, b)):
                others = [term if op == "add" else _times(term, _MINUS) for term in found[b]]
                terms = reduce(partial(_plus, dtype=node.dtype), cast(list[Term], others), found[a])
            case Apply("where", [test, a, Const(0)]) if not has_features(test):
                terms = [term._replace(weight=where(test, _weight_of(term, node.dtype), 0)) for term in found[a]]
            case Apply("drop_nan", [a, test]) if not has_features(test):
                terms = [t._replace(weight=part.with_args([_weight_of(t, node.dtype), test])) for t in found[a]]
        found[part] = [] if None in terms or len(terms) > MAX_TERMS else cast(list[Term], terms)
    return found[node]


def _weight_of(term: Term, dtype: torch.dtype) -> Expr:
    return Const(1, dtype) if term.weight is None else term.weight


def _product(a: Expr | None, b: Expr | None) -> Expr | None:
    return b if a is None else a if b is None else a * b


def _times(a: Term, b: Term) -> Term | None:
    if a.power + b.power > 2 or (a.power and b.power and a.difference != b.difference):
        return None
    if isinstance(a.scale, Const) and isinstance(b.scale, Const):
        scale: Expr = Const(a.scale.value * b.scale.value, torch.float64)
    else:
        scale = b.scale if a.scale is _ONE else a.scale if b.scale is _ONE else a.scale * b.scale
    sides = _product(a.of_lane, b.of_lane), _product(a.of_row, b.of_row)
    return Term(_product(a.weight, b.weight), scale, *sides, a.difference or b.difference, a.power + b.power)


def _plus(terms: list[Term], new: Term, dtype: torch.dtype) -> list[Term]:
    """The terms and one more, which joins any that differs from it only in its weight and by a constant factor."""
    for place, old in enumerate(terms):
        are_numbers = isinstance(old.scale, Const) and isinstance(new.scale, Const) and old.scale.value
        if old[2:] == new[2:] and (are_numbers or old.scale is new.scale):
            ratio = new.scale.label.value / old.scale.label.value if are_numbers else 1
            joined = old._replace(weight=_weight_of(old, dtype) + _weight_of(new, dtype) * ratio)
            return [*terms[:place], joined, *terms[place + 1 :]]
    return [*terms, new]


def decisive_values(roots: Sequence[Expr]) -> set[Expr]:
    """The values that are ranked, rounded or compared, and all that they are made of."""
    nodes = list(postorder(roots))
    clamps = {node.args[0] for node in nodes if node.label == "where" and {*node.args[1:]} == {*node.args[0].args}}

    def decides(node: Expr) -> bool:
        if node.label in COMPARISONS:
            return node not in clamps and not _is_blind_to_rounding(node)
        is_extreme = isinstance(node, Reduce) and node.kind in ("amax", "amin")
        is_discrete = not is_inexact(node.dtype) and node.dtype != torch.bool
        return is_extreme or is_discrete or node.label in _STEPS or (node.label == "cast" and node.dtype == torch.bool)

    operands = [arg for node in nodes if decides(node) for arg in node.args if is_inexact(arg.dtype)]
    return set(postorder(operands))


def _is_blind_to_rounding(test: Expr) -> bool:
    """Whether it looks for NaN or an infinity, or tells a sum of squares from what is at most 0."""
    value, limit = test.args
    limits = limit.args[1:] if limit.label == "where" else (limit,)
    if value is limit or not all(isinstance(each, Const) for each in limits):
        return value is limit
    ends = [each.label.value for each in limits]
    while value.label in ("distance", "root", "detach_up_to"):
        value = value.args[0]
    return all(map(math.isinf, ends)) or (value.label == "sum" and max(ends) <= 0)

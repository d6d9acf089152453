"""Which pairs of a nest have to be visited, as a formula, and which features of the points decide that."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce
from operator import or_
from typing import NamedTuple

import torch

from lazyein.backends.nest import Nest, Refusal
from lazyein.backends.template import Symbol
from lazyein.formula.expr import COMPARISONS, TRUE, Apply, Expr, Read, Reduce, Var, volume
from lazyein.formula.intervals import Bounds, between
from lazyein.formula.masks import support
from lazyein.formula.printing import describe
from lazyein.formula.walk import postorder

# In more dimensions than this, every box of a tree overlaps nearly every other.
MAX_DIMENSIONS = 32

# A term that is made of these alone is a polynomial, and does not decay.
_POLYNOMIAL = frozenset({"add", "sub", "mul", "neg", "square", "sum", "cast", "drop_nan", "abs"})
_EQUALITIES = ("eq", "ne")


class Key(NamedTuple):
    """A feature that a side's points are ordered by. A `label` is only ever compared for equality."""

    formula: Expr
    is_label: bool


class Criterion(NamedTuple):
    """One way to tell the pairs that need no visit.

    Attributes:
        by_size: Whether it weighs each value against the lane's standings. Otherwise it goes by conditions alone.
        keys: For the lane and for the row, the features that decide it.
    """

    by_size: bool
    keys: dict[Var, list[Key]]

    def needs(self, nest: Nest, standings: Sequence[Expr], position: Expr) -> Expr:
        """Whether a pair is needed."""
        condition = condition_of(nest)
        return condition & nest.kind.matters(standings, position) if self.by_size else condition

    @property
    def dimensions(self) -> int:
        return max(sum(_columns(key.formula) for key in keys) for keys in self.keys.values())


def condition_of(nest: Nest) -> Expr:
    """A condition on data and indices, outside which the nest has nothing to do."""
    if not (terms := nest.kind.terms):
        return TRUE
    shared = support([term for term, _ in terms], [blank for _, blank in terms], nest.row, True)
    if not shared.index_only:
        return shared
    own = dict.fromkeys(support([term], [blank], nest.row, True) for term, blank in terms)
    return shared if any(each.index_only for each in own) else reduce(or_, own)


def standings_of(nest: Nest) -> list[Expr]:
    """Leaves that stand for the kind's standings."""
    return [Symbol("standing", n, array.dtype, array.binds) for n, array in enumerate(nest.kind.standings)]


def one_sided(roots: Sequence[Expr], side: Var, other: Var) -> list[Expr]:
    """The leaves that vary with one side alone: reads, standings and the index itself."""

    def is_leaf(node: Expr) -> bool:
        return isinstance(node, Read | Symbol | Var) and side in node.free and other not in node.free

    return [node for node in postorder(roots, lambda node: not is_leaf(node)) if is_leaf(node)]


def criteria_of(nest: Nest) -> tuple[list[Criterion], list[str]]:
    """Those that intervals can decide, the cheaper first, and why they cannot decide the others."""
    found, reasons, condition = [], [], condition_of(nest)
    sizes = [] if nest.kind.matters(standings_of(nest), nest.row) is TRUE else list(_deciding_size(nest))
    for by_size, deciding in ((False, [] if condition.index_only else [condition]), (True, sizes)):
        try:
            if deciding:
                criterion = Criterion(by_size, _keys([*deciding, condition], nest))
                _require_bounds(criterion.needs(nest, standings_of(nest), nest.row), nest)
                found.append(criterion)
        except Refusal as refusal:
            reasons.append(str(refusal))
    return found, reasons if found or reasons else ["it has no condition on data, and its terms do not decay"]


def _require_bounds(needed: Expr, nest: Nest) -> None:
    leaves = one_sided([needed], nest.row, nest.lane)
    boxes = {
        leaf: between(Symbol("low", n, leaf.dtype, leaf.free), Symbol("high", n, leaf.dtype, leaf.free))
        for n, leaf in enumerate(leaves)
        if not leaf.dtype.is_complex
    }
    bounds = Bounds(boxes, (nest.row,))
    if bounds[needed].high is TRUE:
        raise Refusal(f"no interval bounds {describe((*bounds.unbounded, needed)[0], lambda _: 'an input')}")


def _deciding_size(nest: Nest) -> Iterator[Expr]:
    """The parts of the terms that can make them small: all of an extreme's, and of a sum's what is no polynomial."""

    def is_polynomial(node: Expr) -> bool:
        return node.label in _POLYNOMIAL or node.label in ("where", "div")

    for array in nest.kind.standings or nest.outputs:
        term = array.body.args[0] if nest.kind.standings else array.body
        if nest.kind.standings and array.body.label != "sum":
            yield term
            continue
        for node in postorder([term], is_polynomial):
            parts = {"where": node.args[:1], "div": node.args[1:]}.get(
                node.label, () if is_polynomial(node) else [node]
            )
            yield from (part for part in parts if nest.row in part.free and not (part.index_only or _is_data(part)))


def _is_data(node: Expr) -> bool:
    return isinstance(node, Read) and node.dtype != torch.bool


def _keys(roots: Sequence[Expr], nest: Nest) -> dict[Var, list[Key]]:
    """The features of the two sides that meet in one operation. Differences and labels are preferred to the rest."""
    lane, row = nest.lane, nest.row
    nodes = list(postorder(roots))
    scales = {
        arg: (node.op, other)
        for node in nodes
        if isinstance(node, Apply) and node.op in ("mul", "div")
        for arg, other in (node.args, node.args[::-1])[: 2 if node.op == "mul" else 1]
        if lane not in other.free and row not in other.free
    }
    tiers: list[list[tuple[Expr, Expr, Apply]]] = [[], [], []]
    for node in nodes:
        if isinstance(node, Apply) and len(node.args) == 2:
            for a, b in (node.args, node.args[::-1]):
                is_pair = lane in a.free and row not in a.free and row in b.free and lane not in b.free
                if is_pair and not (node.op in _EQUALITIES and (a is lane or b is row)):
                    is_near = node.op in _EQUALITIES or (node.op == "sub" and not node.index_only)
                    tiers[0 if is_near else 1 if node.op in (*COMPARISONS, "sub") else 2].append((a, b, node))
    meetings = next((narrow for tier in tiers if (narrow := [m for m in tier if _is_narrow(m[2])])), [])
    if any(tiers) and not meetings:
        raise Refusal(f"its points have more than {MAX_DIMENSIONS} dimensions")
    keys: dict[Var, list[Key]] = {lane: [], row: []}
    for a, b, node in meetings:
        for side, feature in ((lane, a), (row, b)):
            if node in scales and node.op == "sub" and node.dtype.is_floating_point:  # as in (x[i] - y[j]) / scale
                feature = Apply.make(scales[node][0], (feature, scales[node][1]), (), node.dtype)
            keys[side].append(Key(feature, node.op in _EQUALITIES))
    if not meetings:  # such as a flag or a weight for each row
        keys[row] = [Key(leaf, False) for leaf in one_sided(roots, row, lane) if _columns(leaf) == 1][:1]
    return keys


def _is_narrow(node: Expr) -> bool:
    return _columns(node) <= MAX_DIMENSIONS and not any(arg.dtype.is_complex for arg in node.args)


def _columns(node: Expr) -> int:
    return volume(var for var in node.free if var.role not in ("lane", "row", "outer"))


def over_channels(node: Expr, nest: Nest) -> Expr:
    """The greatest value, or for a condition any, over the channels."""
    for var in node.free:
        if var.role in ("channel", "output") and var not in nest.outer:
            node = Reduce("amax", [var], node)
    return node

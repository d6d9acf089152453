"""The intervals of all the nodes of a formula, from those of its leaves."""

from __future__ import annotations

import math
from collections.abc import Mapping
from itertools import product

import torch

from lazyein.formula.expr import FALSE, Apply, Const, Expr, Read, Reduce, Var, volume, where, working_type
from lazyein.formula.intervals import rules
from lazyein.formula.intervals.interval import Interval, anything, between, is_nan, least, point, widened
from lazyein.formula.intervals.rules import LOGIC, RULES
from lazyein.formula.ops import OPS
from lazyein.formula.reductions import reduce_over
from lazyein.formula.walk import postorder

# A value that jumps is followed as separate pieces: at most this many, through this many operations.
MAX_PIECES, MAX_PIECE_DEPTH = 4, 6
# Each test of a box reads all of a table, so a larger one has no bound.
MAX_TABLE = 256


class Bounds:
    """Gives the interval of any formula.

    Args:
        leaves: The interval of each leaf that has one.
        ranging: The variables that range over a box. A node without any of them is its own exact value.

    Attributes:
        unbounded: The nodes met so far for which no rule says anything.
    """

    def __init__(self, leaves: Mapping[Expr, Interval], ranging: tuple[Var, ...]) -> None:
        self._known, self._ranging = dict(leaves), ranging
        self.unbounded: list[Expr] = []

    def __getitem__(self, root: Expr) -> Interval:
        def is_open(node: Expr) -> bool:
            return isinstance(node, Apply | Reduce) and node not in self._known and self._ranges(node)

        for node in postorder([root], is_open):
            if node not in self._known:
                found = self._of(node) if self._ranges(node) else point(node)
                if found is None:
                    self.unbounded.append(node)
                self._known[node] = found or anything(node.dtype)
        return self._known[root]

    def _ranges(self, node: Expr) -> bool:
        return any(var in node.free for var in self._ranging)

    def _of(self, node: Expr) -> Interval | None:
        if any(part.dtype.is_complex for part in (node, *node.args)):
            return None
        match node:
            case Reduce():
                return _reduction(node, self[node.body])
            case Read():
                return _entries(node)
            case Apply("cast", [a]):
                return rules.cast(self[a], node.dtype)
            case Apply("eq" | "ne" as op, [a, b]) if a is b:
                may_be_nan = between(FALSE, self[a].wild)
                return may_be_nan if op == "ne" else rules.negation(may_be_nan)
            case Apply("where", [Apply("lt" | "gt" as op, [a, b]), c, d]) if b is c and a is d:  # a clamp
                return RULES["maximum" if op == "lt" else "minimum"](self[a], self[b])
            case Apply("square" | "abs" as op, [a]) if a.dtype.is_floating_point:
                near = least(*(piece.near for piece in self._pieces(a, MAX_PIECE_DEPTH)))
                return RULES[op](self[a]._replace(near=near))
            case Apply(op, args) if op in (table := LOGIC if args[-1].dtype == torch.bool else RULES):
                return table[op](*(self[arg] for arg in args))
            case Apply("drop_nan", [a, _]):
                return self[a]
            case Apply(op, args) if (expand := OPS[op].expand) is not None:
                return self[expand(*args)]
        return None

    def _pieces(self, node: Expr, depth: int) -> list[Interval]:
        """Intervals that cover the node's together. A periodic difference jumps over 0, and these show the gap."""
        whole = self[node]
        found: list[Interval] = []
        match node:
            case _ if not (depth and self._ranges(node)):
                pass
            case Apply("floor" | "ceil" | "trunc" | "round"):
                found = [between(whole.low, whole.low), between(least(whole.low + 1, whole.high), whole.high)]
            case Apply("remainder", [a, b]):
                found = rules.remainder_pieces(self[a], self[b])
            case Apply("where", [condition, a, b]):
                (always, ever, *_), first, second = self[condition], *(self._pieces(x, depth - 1) for x in (a, b))
                found = [_choice(ever, piece, second[0]) for piece in first]
                found += [_choice(always, first[0], piece) for piece in second]
            case Apply("add" | "sub" | "mul" | "div" | "neg" as op, args):
                choices = list(product(*(self._pieces(arg, depth - 1) for arg in args)))
                found = [RULES[op](*operands) for operands in choices] if 1 < len(choices) <= MAX_PIECES else []
        return found if 1 < len(found) <= MAX_PIECES else [whole]


def _entries(read: Read) -> Interval | None:
    """Whatever a small table holds, such as a cutoff for each pair of types."""
    axes = [Var("table", axis, size) for axis, size in enumerate(read.source.shape)]
    if not 0 < volume(axes) <= MAX_TABLE:
        return None
    low = high = Read(read.source, axes).to(working_type(read.dtype))
    for axis in reversed(axes):
        low, high = reduce_over("amin", [axis], low), reduce_over("amax", [axis], high)
    return between(low, high, is_nan(low))


def _choice(condition: Expr, a: Interval, b: Interval) -> Interval:
    return between(where(condition, a.low, b.low), where(condition, a.high, b.high))


def _reduction(node: Reduce, term: Interval) -> Interval | None:
    def over(kind: str, body: Expr) -> Expr:
        return Reduce(kind, node.binds, body)

    size, dtype = node.var.size, node.dtype
    wild = term.wild if node.var not in term.wild.free else over("amax", term.wild)
    if node.kind in ("amax", "amin", "peak"):
        kind = "amin" if node.kind == "amin" else "amax"
        return between(over(kind, term.low), over(kind, term.high), wild, term.is_positive)
    if node.kind in ("argmax", "argmin"):
        return between(Const(0), Const(size - 1))
    if node.kind == "sum" and dtype == torch.int64:
        limit = 2**62 // max(size, 1)
        wraps = over("amax", (term.low < -limit) | (term.high > limit))
        return between(over("sum", term.low), over("sum", term.high), wild | wraps)
    if node.kind == "prod" and dtype.is_floating_point:
        # With no factor above 1 or none below, the order of the factors cannot overflow or underflow differently.
        far, wild = over("prod", term.far), wild | (over("amax", term.far > 1) & over("amax", term.near < 1))
        ends = (over("prod", term.near), far) if term.is_positive else (-far, far)
        return widened(between(*ends, wild, term.is_positive), size + 2)
    if node.kind != "sum" or not dtype.is_floating_point:
        return None
    # A wild term is passed on as a NaN, which spares a loop. Backends may add in any order, with or without fusing.
    low, high = over("sum", where(term.wild, math.nan, term.low)), over("sum", term.high)
    is_wild = term.wild if isinstance(term.wild, Const) and term.wild.value else is_nan(low)
    if term.is_positive:
        return widened(between(low, high, is_wild, True), size + 2)
    error = over("sum", term.far) * ((size + 2) * torch.finfo(dtype).eps)
    return between(low - error, high + error, is_wild | ~(error < math.inf))

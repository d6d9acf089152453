"""A nest that sums along both of its loops, as a contrastive loss does, and as the gradients by both sides do.

Its halves share a wide inner product or distance, which `Panels` then computes once. Any other executable takes one
half after the other.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from torch import Tensor

from lazyein._progress import tracked
from lazyein.backends.kinds import Kind
from lazyein.backends.nest import Executable, Nest
from lazyein.backends.wide.terms import pair_sums
from lazyein.formula.expr import Array, Call, Expr, Var, volume
from lazyein.formula.masks import support
from lazyein.formula.reductions import finds_ties, is_float_sum
from lazyein.formula.symmetry import reusing
from lazyein.formula.walk import operands_of, postorder, rewrite

# With fewer features, a kernel computes them again as soon as it could read them from a tile. Found on Zen 3.
MIN_SHARED_WIDTH = 96
# With fewer pairs, tiles cost more than they save.
MIN_PAIRS = 2**16


class Crossed(Nest):
    """Its first outputs reduce the rows, and the others reduce the lanes."""

    @cached_property
    def kind(self) -> Kind:
        return Kind(self.outputs, self.row)

    @cached_property
    def mask(self) -> Expr:
        first, second = self.halves
        return first.mask | renamed([second.mask], {second.lane: self.row, second.row: self.lane})[0]

    @cached_property
    def halves(self) -> tuple[Nest, Nest]:
        """Two ordinary nests, with the same outputs in the same order."""
        count = sum(self.lane in output.binds for output in self.outputs)
        loops = self.lane, self.row, self.outer
        return Nest(self.outputs[:count], *loops), turned(Nest(self.outputs[count:], *loops))


def renamed(roots: Sequence[Expr], names: Mapping[Var, Var]) -> tuple[Any, ...]:
    """The formulas with these variables renamed, where they are bound too."""

    def visit(node: Expr) -> Expr:
        if isinstance(node, Var):
            return names.get(node, node)
        return node.make(node.label, node.args, tuple(names.get(var, var) for var in node.binds), node.dtype)

    return rewrite(roots, visit)


def turned(nest: Nest) -> Nest:
    """The same outputs, with the lane called the row and the row called the lane."""
    lane, row = Var("lane", 0, nest.row.size), Var("row", 0, nest.lane.size)
    return Nest(renamed(nest.outputs, {nest.lane: row, nest.row: lane}), lane, row, nest.outer)


def only_sums(nest: Nest) -> bool:
    """Whether its outputs are floating-point sums and their peaks, which may be rounded in any way."""
    bodies = [output.body for output in nest.outputs]
    are_sums = all(isinstance(output, Array) for output in nest.outputs) and all(
        is_float_sum(body) or body.label == "peak" for body in bodies
    )
    return are_sums and all(body.binds[0] in (nest.lane, nest.row) for body in bodies) and not finds_ties(nest.outputs)


def shared_sums(nest: Nest) -> list[Expr]:
    """What the nest could share with one along its other loop. Nothing, if it may skip pairs by itself."""
    if nest.lane.size * nest.row.size < MIN_PAIRS or not only_sums(nest):
        return []
    wide = [node for node, each in pair_sums(nest).items() if volume(each.features) >= MIN_SHARED_WIDTH]
    if not wide or any(isinstance(node, Call) for node in postorder(nest.outputs)):
        return []
    terms, blanks = zip(*(nest.halves[0] if isinstance(nest, Crossed) else nest).kind.terms, strict=True)
    tests = operands_of(support(terms, blanks, nest.row, True), "bitwise_and")
    narrow = (test for test in tests if not test.index_only and set(wide).isdisjoint(postorder([test])))
    return [] if any(nest.lane in test.free and nest.row in test.free for test in narrow) else wide


def in_terms_of(nest: Nest, shared: Sequence[Expr]) -> Nest | None:
    """The nest turned round, and written with the given sums, if it computes one of them."""
    nest = turned(nest)
    own = pair_sums(nest)
    same = reusing(list(own), shared, lambda node: node in own or node in shared)
    found = {old: new for old, new in zip(own, same, strict=True) if new in shared}
    return replace(nest, outputs=rewrite(nest.outputs, before=found.get)) if found else None


class Apart:
    """Runs the halves of a crossed nest in turn."""

    def __init__(self, nest: Crossed, offer: Callable[[Nest], Executable]) -> None:
        self._parts = parts = [offer(half) for half in nest.halves]
        self.strategy, self.summary = parts[0].strategy, f"{parts[0].summary}, along each loop in turn"
        self.seconds, self.flops = sum(part.seconds for part in parts), sum(part.flops for part in parts)
        self.compile_seconds = sum(part.compile_seconds for part in parts)
        self.workspace = max(part.workspace for part in parts)

    def run(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return [result for part in tracked(self._parts) for result in part.run(tensors)]

    def code(self) -> str:
        return "\n".join(part.code() for part in self._parts)

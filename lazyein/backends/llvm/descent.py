"""A CPU kernel that walks down a tree over its rows, and enters only the boxes that some lane needs.

Each vector of lanes keeps a stack. It bounds both children of a box from its lanes' own values and standings, and takes
the more promising first, so that the standings rise early.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import ClassVar

import torch
from llvmlite import ir
from torch import Tensor

from lazyein._progress import converging
from lazyein.backends.kinds import Selection
from lazyein.backends.llvm.control import Variable, index, loop_range, loop_while, smaller
from lazyein.backends.llvm.emitter import Emitter, Point
from lazyein.backends.llvm.fused import Fused, in_pieces
from lazyein.backends.llvm.kernel import Kernel
from lazyein.backends.llvm.ordering import split
from lazyein.backends.llvm.selecting import select_for_few_rows
from lazyein.backends.llvm.vector import Vec, where
from lazyein.backends.nest import Nest, Pairs, Refusal
from lazyein.backends.skipping.boxes import BOX, LEAF
from lazyein.backends.skipping.criteria import Criterion, condition_of, over_channels, standings_of
from lazyein.backends.skipping.order import CELL
from lazyein.backends.skipping.points import SortedNest
from lazyein.backends.skipping.search import Outcome, Tests
from lazyein.backends.template import Template
from lazyein.backends.tiled.grid import CPU
from lazyein.formula.expr import TRUE, Array, Expr, Reduce, Var
from lazyein.formula.walk import operations, postorder
from lazyein.formula.walk import replace as replace_nodes

# A stack holds at most one box for each level of the tree.
MAX_DEPTH = 64
# Inner loops this long need several registers of lanes to run at speed. Otherwise few lanes share more of their boxes.
WIDE = 16
# The trial takes one vector of lanes in this many, within these limits.
TRIAL_SHARE, MIN_TRIALS, MAX_TRIALS = 256, 4, 24
# A launch takes more items as the trial finds them shorter, but it may have missed some that visit every row.
MAX_LAUNCH_GROWTH = 16
# Neighbouring vectors of lanes visit the same rows, so one thread takes so many together.
TASK_ITEMS = 16
# Rows are sieved if a pair takes this many times the operations of its condition, which is then computed twice.
SIEVE_RATIO = 2


class Branches(Pairs):
    """The boxes that some lane needs. The formulas are a row's position, the nest's condition, and the `Tests`."""

    def position(self, row: Var) -> Expr:
        return self.formulas[0]


class DescentKernel(Kernel):
    """An item is one vector of lanes, over all the rows."""

    sinks: ClassVar = {**Kernel.sinks, Selection: select_for_few_rows}

    def __init__(self, template: Template, lanes: int) -> None:
        super().__init__(template, lanes)
        self._stack = self.schedule.reserve(8 * MAX_DEPTH)

    @contextmanager
    def _blocks(self, emit: Emitter, point: Point, start: Vec, stop: Vec) -> Iterator[tuple[Vec, Vec]]:
        builder, rows = emit.builder, self.schedule.rows
        with (
            self._leaves(emit, point, stop) as (first, end, _),
            builder.if_then((first < end).value),
            loop_range(builder, first, end, rows) as row,
            emit.scope(),
        ):
            yield row, smaller(row + rows, end)

    @contextmanager
    def _leaves(self, emit: Emitter, point: Point, stop: Vec) -> Iterator[tuple[Vec, Vec, Vec]]:
        """A loop over the needed boxes. It gives the rows to visit, if any, and whether this turn is the last."""
        builder, stack = emit.builder, emit.scratch(self._stack, torch.int64)
        one = index(builder, 1)
        leaves = one << (64 - _leading_zeros((stop - 1) >> (LEAF.bit_length() - 1)))
        depth, visited = Variable(one), Variable(index(builder, 0))
        stack.store(index(builder, 0), one)

        def first_row(box: Vec) -> Vec:
            return ((box << (_leading_zeros(box) - _leading_zeros(leaves))) - leaves) * LEAF

        def push(box: Vec, is_needed: Vec) -> None:
            stack.store(depth.get(), box)
            depth.set(depth.get() + is_needed.cast(torch.int64))

        with loop_while(builder, lambda: depth.get() > 0):
            depth.set(depth.get() - 1)
            box = stack.load(depth.get())
            first, length = Variable(first_row(box)), Variable(index(builder, LEAF))
            with builder.if_then((box < leaves).value):
                left, right = box * 2, box * 2 + 1
                needs_left, needs_right, right_first = self._children(emit, point, left)
                needs_right = needs_right & (first_row(right) < stop)
                # Two leaves make one longer block, unless their order matters.
                both = (left >= leaves) & needs_left & needs_right & (not self.template.nest.kind.whole)
                length.set(where(both, index(builder, 2 * LEAF), 0))
                push(where(right_first, left, right), where(right_first, needs_left, needs_right) & ~both)
                push(where(right_first, right, left), where(right_first, needs_right, needs_left) & ~both)
            end = smaller(first.get() + length.get(), stop)
            visited.set(visited.get() + end - first.get())
            yield first.get(), end, depth.get().eq(0)
        emit.visited.fetch_add(index(builder, 0), visited.get())

    def _children(self, emit: Emitter, point: Point, left: Vec) -> tuple[Vec, Vec, Vec]:
        """Whether a box is needed, whether its sibling is, and whether more lanes would have the sibling first."""
        builder, nest, lanes = emit.builder, self.template.nest, self.schedule.lanes
        with emit.scope():
            standings = dict(zip(standings_of(nest), self.sink.standings(emit, point), strict=True))
            tests = replace_nodes(nest.pairs.formulas[2:], standings)
            # One loop serves both boxes, which halves the code. Each turn hands its values on to the next.
            earlier, latest = ([Variable(builder.const(0, t.dtype).splat(lanes)) for t in tests] for _ in range(2))
            with loop_range(builder, left, left + 2) as box, emit.scope():
                for test, before, now in zip(tests, earlier, latest, strict=True):
                    before.set(now.get())
                    now.set(_value(emit, test, {**point, BOX: box}))
        is_hungry = self.sink.is_hungry(emit)
        needs = [values[0].get().any() | is_hungry for values in (earlier, latest)]
        if len(tests) == 1:
            return needs[0], needs[1], builder.const(False, torch.bool)
        first, second = earlier[1].get(), latest[1].get()
        return needs[0], needs[1], _count(second > first) > _count(first > second)


class SievingKernel(DescentKernel):
    """It tests each row of a leaf by the condition alone, and gathers those that some lane needs into full blocks."""

    def __init__(self, template: Template, lanes: int) -> None:
        super().__init__(template, lanes)
        self._list = self.schedule.reserve(8 * (self.schedule.rows + 2 * LEAF))

    @contextmanager
    def _blocks(self, emit: Emitter, point: Point, start: Vec, stop: Vec) -> Iterator[tuple[Vec, Vec]]:
        builder, nest, rows = emit.builder, self.template.nest, self.schedule.rows
        listed, count = emit.scratch(self._list, torch.int64), Variable(index(builder, 0))
        with self._leaves(emit, point, stop) as (first, end, is_last):
            with builder.if_then((first < end).value), loop_range(builder, first, end) as row, emit.outside_a_block():
                listed.store(count.get(), row)
                is_needed = _value(emit, nest.pairs.formulas[1], {**point, nest.row: row}).any()
                count.set(count.get() + is_needed.cast(torch.int64))
            with loop_while(builder, lambda: (count.get() >= rows) | (is_last & (count.get() > 0))), emit.scope():
                top = count.get()
                count.set(top - smaller(top, rows))
                emit.listed_rows = listed
                yield count.get(), top
                emit.listed_rows = None


def _value(emit: Emitter, formula: Expr, point: Point) -> Vec:
    """What no inner loop changes is emitted before it."""
    for node in postorder([formula]):
        if isinstance(node, Reduce) and all(var in point for var in node.free):
            _emit_invariants(emit, node, point)
    return emit.value(formula, point)


def _emit_invariants(emit: Emitter, loop: Expr, point: Point) -> None:
    for node in postorder(loop.args, lambda node: any(var not in point for var in node.free)):
        if all(var in point for var in node.free):
            emit.value(node, point)


def _leading_zeros(x: Vec) -> Vec:
    return Vec(x.builder, x.builder.ctlz(x.value, ir.IntType(1)(False)), x.dtype)


def _count(mask: Vec) -> Vec:
    return Vec(mask.builder, mask.builder.ctpop(mask.bits().value), torch.int64)


class Descent(Fused):
    """The CPU's search."""

    def __init__(self, points: SortedNest, criterion: Criterion, budget: int, threads: int) -> None:
        tests, nest = Tests.of(points, criterion, CPU), points.nest
        if nest.row.size >= 2**31:
            raise Refusal("it has too many rows")
        self._by_size = criterion.by_size
        self._boxes = tests.boxes
        condition = over_channels(condition_of(nest), nest)
        testing = operations([Array((*nest.outer, nest.lane, nest.row), condition)])
        sieves = not criterion.by_size and nest.operations >= SIEVE_RATIO * testing
        self._kernel_type = SievingKernel if sieves else DescentKernel
        pairs = Branches((points.position, condition if sieves else TRUE, *tests.bounds))
        super().__init__(replace(nest, pairs=pairs), CPU, budget - self._boxes.workspace, threads)
        if self.workspace + self._boxes.workspace > budget:
            raise Refusal("a tree does not fit the budget")

    def _lanes_for(self, nest: Nest) -> int:
        inner = (var for node in postorder(nest.outputs) for var in node.binds if var.role in ("bound", "channel"))
        widest = super()._lanes_for(nest)
        if any(var.size >= WIDE and var not in nest.kind.whole for var in inner):
            return widest
        is_sum = any(array.body.label == "sum" for array in nest.kind.standings)
        return min(widest, 2 * CELL if self._by_size and is_sum else CELL)

    def _rows_in_a_chunk(self, vectors: int, affordable: int) -> int:
        return self._nest.row.size

    def _divide_work(self, budget: int) -> None:
        super()._divide_work(budget)
        if not self._nest.kind.adds_anywhere:  # an item is far shorter than was estimated for all its rows
            self._task_items = max(self._task_items, min(TASK_ITEMS, self._items // (8 * self._threads)))

    def split(self, points: Tensor) -> Tensor:
        return split(points, self._threads)

    def visit(self, tensors: Sequence[Tensor], max_share: float) -> Outcome:
        tensors, items, rows = [*tensors, *self._boxes.tensors(tensors)], range(self._items), self._nest.row.size
        count = min(max(len(items) // TRIAL_SHARE, MIN_TRIALS), MAX_TRIALS, len(items))
        trials = [items[(2 * n + 1) * len(items) // (2 * count) :][:1] for n in range(count)]
        with converging("", False):  # which leaves the bar alone
            share = self._launch(tensors, trials)[1] / (count * rows)
        if share > max_share:
            return Outcome(None, share)
        longer = 1 if self._nest.kind.adds_anywhere else int(1 / max(share, 1 / MAX_LAUNCH_GROWTH))
        parts, visited = self._launch(tensors, in_pieces(items, self._launch_items * longer))
        return Outcome(self._join(parts), visited / (len(items) * rows))

"""A CPU kernel in which each run of lanes sums over its own list of runs of rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from typing import ClassVar

from torch import Tensor

from lazyein.backends.kinds import Reduction
from lazyein.backends.llvm.control import loop_range, smaller
from lazyein.backends.llvm.emitter import Emitter, Point
from lazyein.backends.llvm.fused import Fused
from lazyein.backends.llvm.kernel import ArgumentReader, Kernel
from lazyein.backends.llvm.schedule import lanes_for
from lazyein.backends.llvm.sinks import Accumulate
from lazyein.backends.llvm.target import host
from lazyein.backends.llvm.vector import Vec
from lazyein.backends.nest import Nest, Pairs
from lazyein.backends.runs import Runs
from lazyein.backends.tiled.grid import CPU
from lazyein.formula.expr import INDEX_TYPE, Read, Source, Var

# Picks an item or a run of rows from its table.
_ENTRY = Var("entry", 0)
# Runs are tens of lanes long, so a wider vector would often be half empty.
MAX_LANES = 16
# A launch has about this many operations, or 0.2 s, so that Python notices Ctrl-C.
OPERATIONS_PER_LAUNCH = 10**10


class Listed(Pairs):
    """The formulas give an item's lanes and its part of the list, and then an entry's rows, each as start and stop."""


class _Adding(Accumulate):
    adds = True  # lanes outside every run stay zero


class RangedKernel(Kernel):
    """An item is one vector of the lanes of a run."""

    sinks: ClassVar = {Reduction: _Adding}

    def _visit(self, emit: Emitter, reader: ArgumentReader, number: Vec, copy: Vec) -> None:
        nest = self.template.nest
        first, end, start, stop = (emit.value(formula, {_ENTRY: number}) for formula in nest.pairs.formulas[:4])
        emit.extents = {**emit.extents, nest.lane: end}
        self._sweep(emit, {}, first, start, stop, self._outputs(reader, copy))

    @contextmanager
    def _blocks(self, emit: Emitter, point: Point, start: Vec, stop: Vec) -> Iterator[tuple[Vec, Vec]]:
        builder, rows = emit.builder, self.schedule.rows
        with loop_range(builder, start, stop) as entry, emit.scope():
            first, end = (emit.value(formula, {_ENTRY: entry}) for formula in self.template.nest.pairs.formulas[4:])
            with loop_range(builder, first, end, rows) as row, emit.scope():
                yield row, smaller(row + rows, end)


class Ranged(Fused):
    """The nest's sums over the listed pairs alone. It reads the tensors before `slot`."""

    _kernel_type = RangedKernel

    def __init__(self, nest: Nest, runs: Runs, slot: int, budget: int, threads: int) -> None:
        items, self._pairs = runs.in_vectors(self._lanes_for(nest))
        self._tables = [*items, *runs.rows]
        reads = (Read(Source(slot + n, (len(x),), INDEX_TYPE), [_ENTRY]) for n, x in enumerate(self._tables))
        super().__init__(replace(nest, pairs=Listed(tuple(reads))), CPU, max(budget, 2**24), threads)

    def _lanes_for(self, nest: Nest) -> int:
        return min(lanes_for(nest, host()), MAX_LANES)

    def _divide_work(self, budget: int) -> None:
        self._chunk_rows = self._chunks = self._parts = self._task_items = 1

    def _launches(self) -> Sequence[range]:
        nest = self._nest
        each = nest.operations / (nest.lane.size * nest.row.size) / OPERATIONS_PER_LAUNCH
        counts = (self._pairs.cumsum(0) * each).floor().unique_consecutive(return_counts=True)[1]
        return [range(*ends) for ends in pairwise([0, *counts.cumsum(0).tolist()])]

    def run(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return super().run([*tensors, *self._tables])

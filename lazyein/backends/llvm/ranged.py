"""CPU kernels in which each run of lanes sums over its own list of runs of rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import pairwise
from typing import ClassVar

import torch
from torch import Tensor

from lazyein.backends.kinds import Reduction
from lazyein.backends.llvm import inverse_roots
from lazyein.backends.llvm.both_ways import AccumulateBothWays
from lazyein.backends.llvm.control import Variable, loop_range, loop_while, smaller
from lazyein.backends.llvm.emitter import Emitter, Point
from lazyein.backends.llvm.fused import Fused
from lazyein.backends.llvm.kernel import ArgumentReader, Header, Kernel
from lazyein.backends.llvm.mirrored import MIN_GAIN, with_mirrors
from lazyein.backends.llvm.sinks import Accumulate
from lazyein.backends.llvm.target import host
from lazyein.backends.llvm.vector import Vec, where
from lazyein.backends.nest import Nest, Pairs, Refusal
from lazyein.backends.runs import Runs
from lazyein.backends.tiled.grid import CPU
from lazyein.formula.expr import INDEX_TYPE, Expr, Read, Source, Var, apply
from lazyein.formula.walk import postorder, size_in_bytes

# Picks an entry of a table.
_ENTRY = Var("entry", 0)
# Runs are tens of lanes long, so a wider vector would often be half empty. A narrower one is 12% slower in float64.
LANES = 16
# A launch takes about this long on each thread, so that Python notices Ctrl-C. Estimates are up to 3 times too low.
SECONDS_PER_LAUNCH = 0.1
# Clearing and adding up one byte of a thread's copy of the results, as measured with fresh pages on Zen 3.
SECONDS_PER_COPIED_BYTE = 2e-10


class Listed(Pairs):
    """The formulas read eight tables, and any more are mirrored terms.

    The tables are starts and stops: of a vector's lanes, of its part of the list, of an entry's rows, and of an item's
    vectors.
    """

    @property
    def mirrors(self) -> tuple[Expr, ...]:
        return self.formulas[8:]

    def ends(self, emit: Emitter, table: int, entry: Vec) -> list[Vec]:
        return [emit.value(formula, {_ENTRY: entry}) for formula in self.formulas[2 * table : 2 * table + 2]]


class _Adding(Accumulate):
    adds = True  # lanes outside every run stay zero


class RangedKernel(Kernel):
    """An item is every so many of the vectors in a range: as many as there are copies of the results."""

    sinks: ClassVar = {Reduction: _Adding}

    def _visit(self, emit: Emitter, reader: ArgumentReader, number: Vec, copy: Vec) -> None:
        nest, outputs = self.template.nest, self._outputs(reader, copy)
        emit.fuses_squares = emit.builder.target.has("fma")
        if inverse_roots.has_estimate(emit.builder.target):
            roots = (node for node in postorder(nest.formulas) if node.label == "rsqrt" and nest.lane in node.free)
            emit.faster_forms |= dict.fromkeys(roots, inverse_roots.rsqrt)
        first, last = self._listed.ends(emit, 3, number)
        vector = Variable(first)
        with loop_while(emit.builder, lambda: vector.get() < last), emit.scope():
            (lane, end), (start, stop) = (self._listed.ends(emit, table, vector.get()) for table in range(2))
            emit.extents = {**emit.extents, nest.lane: end}
            self._sweep(emit, {}, lane, start, stop, outputs)
            vector.set(vector.get() + reader.header(Header.COPIES))

    @property
    def _listed(self) -> Listed:
        return Listed(self.template.nest.pairs.formulas)

    @contextmanager
    def _blocks(self, emit: Emitter, point: Point, start: Vec, stop: Vec) -> Iterator[tuple[Vec, Vec]]:
        builder, rows = emit.builder, self.schedule.rows
        with loop_range(builder, start, stop) as entry, emit.scope():
            first, end = self._listed.ends(emit, 2, entry)
            if self._listed.mirrors:
                first = where(first < emit.first_lane, emit.first_lane, first)
            with loop_range(builder, first, end, rows) as row, emit.scope():
                yield row, smaller(row + rows, end)


class MirroredRangedKernel(RangedKernel):
    sinks: ClassVar = {Reduction: AccumulateBothWays}


class Ranged(Fused):
    """The nest's sums over the listed pairs alone. It reads the slots before `slot`. Its outputs end in the lane."""

    _kernel_type = RangedKernel

    def __init__(self, nest: Nest, runs: Runs, slot: int, threads: int, copies: int = 1) -> None:
        vectors, self._pairs = runs.in_vectors(self._lanes_for(nest))
        self._tables, self._parts = [*vectors, *runs.rows], copies
        lengths = [*map(len, self._tables), *[copies * len(self._pairs)] * 2]
        reads = [Read(Source(slot + n, (length,), INDEX_TYPE), [_ENTRY]) for n, length in enumerate(lengths)]
        super().__init__(replace(nest, pairs=Listed((*reads, *nest.pairs.mirrors))), CPU, 2**30, threads)

    def _lanes_for(self, nest: Nest) -> int:
        return LANES

    def _divide_work(self, budget: int) -> None:
        """With one copy, an item is one vector. With more, it is one thread's share of a launch."""
        self._chunk_rows = self._chunks = self._task_items = 1
        copies, count = self._parts, len(self._pairs)
        seconds = self._pairs.cumsum(0) * (self._work / (self._nest.lane.size * self._nest.row.size) / self._threads)
        counts = (seconds / SECONDS_PER_LAUNCH).floor().unique_consecutive(return_counts=True)[1]
        stops = counts.cumsum(0)
        if copies == 1:
            items = torch.arange(count, device=CPU) + torch.arange(2, device=CPU)[:, None]
        else:
            items = torch.zeros(2, copies * count, dtype=INDEX_TYPE, device=CPU)
            own = items[:, : copies * len(stops)].view(2, -1, copies)
            own[0], own[1] = (stops - counts)[:, None] + torch.arange(copies, device=CPU), stops[:, None]
            stops = copies * torch.arange(1, len(stops) + 1, device=CPU)
        self._tables += items
        self._ranges = [range(*ends) for ends in pairwise([0, *stops.tolist()])]
        self.workspace = (self._parts * 2 + 1) * size_in_bytes(*self._nest.outputs) * (copies > 1)
        self.seconds = float(seconds[-1]) + self.workspace * SECONDS_PER_COPIED_BYTE / self._threads

    def _launches(self) -> Sequence[range]:
        return self._ranges

    def run(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return super().run([*tensors, *self._tables])


class MirroredRanged(Ranged):
    """For blocks that come in mirror images, of which it is given those on and above the diagonal.

    Each thread adds to a copy of its own. The weights, in the last slot, are zero in the lanes beyond a run. Those
    lanes repeat the other features of the run's last one, where zeros might meet a pole.
    """

    _kernel_type = MirroredRangedKernel

    def __init__(self, nest: Nest, runs: Runs, slot: int, threads: int) -> None:
        def repeating(node: Expr) -> Expr:
            is_feature = isinstance(node, Read) and node.args == (nest.lane,) and node.source.slot != slot - 1
            return node.with_args([apply("maximum", nest.lane, 0)]) if is_feature else node

        super().__init__(with_mirrors(nest).rewritten(repeating), runs, slot, threads, copies=threads)

    def _join(self, parts: Sequence[Tensor]) -> Sequence[Tensor]:
        totals = (sum(part[1:], part[0]) if self._parts > 1 else part for part in parts)
        return [total.to(output.dtype) for total, output in zip(totals, self._nest.outputs, strict=True)]


def fastest_ranged(nest: Nest, runs: Runs, slot: int, budget: int, is_symmetric: bool) -> Ranged:
    threads = torch.get_num_threads()
    nest = inverse_roots.with_inverse_roots(nest) if inverse_roots.has_estimate(host()) else nest
    plain = Ranged(nest, runs, slot, threads)
    with suppress(Refusal):
        if is_symmetric:
            mirrored = MirroredRanged(nest, runs.above_the_diagonal(), slot, threads)
            if mirrored.workspace <= budget and mirrored.seconds * MIN_GAIN <= plain.seconds:
                return mirrored
    return plain

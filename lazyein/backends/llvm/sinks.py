"""What a kernel does with each block of rows: store it, reduce it, or add it into scattered places."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import torch
from llvmlite import ir

from lazyein.backends.kinds.reduction import Reduction
from lazyein.backends.llvm.control import Variable, index, loop_range, loop_while, smaller
from lazyein.backends.llvm.emitter import FIRST_ROW, Emitter, Point, flip
from lazyein.backends.llvm.math.floats import fabs
from lazyein.backends.llvm.memory import Strided, spill
from lazyein.backends.llvm.schedule import MAX_ROWS, Schedule
from lazyein.backends.llvm.underflow import amplified, gain
from lazyein.backends.llvm.vector import Vec
from lazyein.backends.nest import Nest, Pairs
from lazyein.backends.template import Symbol
from lazyein.backends.tiled.grid import CPU
from lazyein.formula.expr import INDEX_TYPE, Apply, Expr, Reduce, Var, where
from lazyein.formula.reductions import by_values, is_float_sum, start_of
from lazyein.formula.walk import rewrite


class Sink:
    """The last stage of a kernel.

    Attributes:
        roots: The formulas that it evaluates for each block.
        grouped: More of them, which it evaluates for a group of rows at a time.
        results: The axes and dtype of each tensor that it writes.
        adds: Whether it adds to them, so that they must start as zeros.
    """

    adds = False
    roots: Sequence[Expr]
    grouped: Sequence[Expr] = ()
    results: Sequence[tuple[Sequence[Any], torch.dtype]]

    def __init__(self, nest: Nest) -> None:
        self.nest = nest

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """One of its results, ready for a launch."""
        return (torch.zeros if self.adds else torch.empty)(shape, dtype=dtype, device=CPU)

    def reserve(self, schedule: Schedule) -> None:
        """Claim scratch memory of its own."""

    def begin(self, emit: Emitter, point: Point) -> None:
        """Before the first block."""

    def block(self, emit: Emitter, point: Point, outputs: Sequence[Strided]) -> None:
        raise NotImplementedError

    def end(self, emit: Emitter, point: Point, outputs: Sequence[Strided]) -> None:
        """After the last block."""

    def standings(self, emit: Emitter, point: Point) -> Sequence[Expr]:
        """Formulas for the kind's standings, over the blocks so far."""
        return ()

    def is_hungry(self, emit: Emitter) -> Vec:
        """Whether it needs more rows before its standings mean anything."""
        return emit.builder.const(False, torch.bool)

    def channels(self, axes: Sequence[Var]) -> list[Var]:
        return [var for var in axes if var not in (self.nest.lane, self.nest.row, *self.nest.outer)]


def for_each_lane(emit: Emitter) -> Any:
    """A loop over the lanes that exist."""
    count = emit.range_of(emit.nest.lane)[1] - emit.first_lane
    return loop_range(emit.builder, 0, smaller(count, emit.schedule.lanes))


@contextmanager
def for_each_lane_in(mask: Vec) -> Iterator[Vec]:
    """A loop over the lanes at which a condition holds."""
    builder = mask.builder
    pending = Variable(mask.bits())
    with loop_while(builder, lambda: pending.get().ne(0)):
        left = pending.get()
        pending.set(left & (left - 1))
        yield Vec(builder, builder.cttz(left.value, ir.IntType(1)(True)), torch.int64)


def store(emit: Emitter, tensor: Strided, axes: Sequence[Expr], point: Point, value: Vec, add: bool = False) -> None:
    """Write or add a vector of lanes. Lanes that meet in one place are added in order."""
    memory = tensor.memory
    if (run := emit.run_of_lanes(tensor, axes, point)) is not None:
        offset, mask, descends = run
        mask, value = flip(mask, descends), flip(value, descends)
        # Only some processors store under a mask quickly, so a whole vector takes a path without one.
        with emit.builder.if_else((~mask).any().value, likely=False) as branches:
            for branch, own in zip(branches, (mask, None), strict=True):
                with branch:
                    whole = value.splat(mask.lanes)
                    memory.store(offset, whole + memory.load(offset, mask.lanes, own) if add else whole, own)
        return
    offsets = tensor.offset([emit.value(axis, point) for axis in axes])
    offset_of, value_of = spill(offsets), spill(value)
    with for_each_lane(emit) as lane:
        offset, one = offset_of(lane), value_of(lane)
        memory.store(offset, one + memory.load(offset) if add else one)


class Store(Sink):
    """Each entry goes to its own place."""

    def __init__(self, nest: Nest) -> None:
        super().__init__(nest)
        self.roots = by_values([output.body for output in nest.outputs])
        self.results = [(output.binds, output.dtype) for output in nest.outputs]

    def block(self, emit: Emitter, point: Point, outputs: Sequence[Strided]) -> None:
        with emit.loops([self.nest.row], point) as in_row:
            for root, (axes, _), tensor in zip(self.roots, self.results, outputs, strict=True):
                with emit.loops(self.channels(axes), in_row) as entry:
                    store(emit, tensor, axes, entry, emit.value(root, entry))


class Add(Sink):
    """Each entry is added to a float64 array that no other thread is using."""

    adds = True

    def __init__(self, nest: Nest) -> None:
        super().__init__(nest)
        body, *targets = nest.outputs[0].args
        self.roots = by_values([body.to(torch.float64), *targets])
        self.results = [(targets, torch.float64)]

    def block(self, emit: Emitter, point: Point, outputs: Sequence[Strided]) -> None:
        with emit.loops([self.nest.row], point) as entry:
            store(emit, outputs[0], self.roots[1:], entry, emit.value(self.roots[0], entry), add=True)


class Accumulate(Sink):
    """Each block is reduced in registers, then merged into a running state, whose sums are float64.

    Sums of exponentials carry a gain until they are stored: see `underflow`.
    """

    def __init__(self, nest: Nest, more_terms: Sequence[Expr] = ()) -> None:
        super().__init__(nest)
        self._accumulator = accumulator = cast(Reduction, nest.kind).accumulator
        self.results = [(field.binds, field.dtype) for field in accumulator.fields]
        self._state = [
            Symbol("state", place, torch.float64 if is_float_sum(field.body) else field.dtype, field.binds)
            for place, field in enumerate(accumulator.fields)
        ]
        parts = by_values([field.body for field in accumulator.fields], {nest.row: nest.pairs.position(nest.row)})
        if type(nest.pairs) is Pairs:
            parts = rewrite(parts, lambda node: _counted_from_first_row(node, nest.row))
        self._amplified = amplified([*parts, *more_terms], nest.row)
        self._has_gain = [part in self._amplified for part in parts]
        self.roots = accumulator.merge(self._state, [self._amplified.get(part, part) for part in parts])

    def begin(self, emit: Emitter, point: Point) -> None:
        for state, start in zip(self._state, self._accumulator.starts, strict=True):
            with emit.loops(self.channels(state.free), point) as entry:
                emit.put(state, entry, emit.value(start.to(state.dtype), entry))

    def block(self, emit: Emitter, point: Point, outputs: Sequence[Strided]) -> None:
        for state, merged in zip(self._state, self.roots, strict=True):
            with emit.loops(self.channels(state.free), point) as entry:
                emit.put(state, entry, emit.value(merged, entry))

    def standings(self, emit: Emitter, point: Point) -> Sequence[Expr]:
        return [
            (state * (1 / gain(field.dtype).to(state.dtype)) if has_gain else state).to(field.dtype)
            for state, field, has_gain in zip(self._state, self._accumulator.fields, self._has_gain, strict=True)
        ]

    def end(self, emit: Emitter, point: Point, outputs: Sequence[Strided]) -> None:
        for place, (field, (axes, dtype)) in enumerate(zip(self._accumulator.fields, self.results, strict=True)):
            with emit.loops(self.channels(axes), point) as entry:
                value = emit.value(self._state[place], entry)
                value = without_gain(emit, value, field.dtype) if self._has_gain[place] else value
                store(emit, outputs[place], axes, entry, value.cast(dtype), add=self.adds)


def _counted_from_first_row(node: Expr, row: Var) -> Expr:
    """The first row of a block at which a condition holds. In 32 bits, finding it takes a quarter of the time."""
    match node:
        case Reduce("amin", Apply("where", [found, at, never])) if at is row is node.var and never is start_of(node):
            near = where(found, (row - FIRST_ROW).to(torch.int32), MAX_ROWS)
            first = Reduce("amin", [row], near).to(INDEX_TYPE)
            return where(first < MAX_ROWS, first + FIRST_ROW, never)
    return node


def without_gain(emit: Emitter, sums: Vec, dtype: torch.dtype) -> Vec:
    """Sums that were computed in `dtype` with its gain, as float64. One that is not finite may have overflowed."""
    builder = emit.builder
    with builder.if_then((~(fabs(sums) < math.inf)).any().value, likely=False):
        emit.overflowed.store(index(builder, 0), index(builder, 1))
    return sums.cast(torch.float64) * (1 / emit.value(gain(dtype), {}).cast(torch.float64))

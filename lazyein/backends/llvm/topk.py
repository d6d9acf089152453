"""Keeping the k best rows of each lane.

A whole vector of scores is compared with each lane's k-th best so far. Only a lane that improves on it, which soon
becomes rare, goes through the scalar code that keeps its list sorted. A search meets few rows that are of no use, so
there short lists are updated for all lanes at once.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import torch

from lazyein.backends.kinds.selection import Selection
from lazyein.backends.llvm.control import Variable, index, loop_range, loop_while, smaller
from lazyein.backends.llvm.emitter import Emitter, Point
from lazyein.backends.llvm.memory import Strided, spill
from lazyein.backends.llvm.schedule import Schedule
from lazyein.backends.llvm.sinks import Sink, for_each_lane, for_each_lane_in
from lazyein.backends.llvm.vector import Vec, where
from lazyein.backends.nest import Nest
from lazyein.backends.template import Symbol
from lazyein.formula.expr import Expr
from lazyein.formula.reductions import by_values


class Select(Sink):
    """Writes the best keys, which are integers with the best lowest, and their rows."""

    def __init__(self, nest: Nest) -> None:
        super().__init__(nest)
        kind = cast(Selection, nest.kind)
        self._rank, self._largest, self.roots = kind.rank, kind.largest, by_values([kind.score])
        self._position = nest.pairs.position(nest.row)
        self._key_type = torch.int32 if self.roots[0].dtype == torch.float32 else torch.int64
        self.results = [(nest.outputs[0].binds, dtype) for dtype in (self._key_type, torch.int64)]

    def reserve(self, schedule: Schedule) -> None:
        self._offsets = [
            schedule.reserve(8 * schedule.lanes * count) for count in (self._rank.size, self._rank.size, 1)
        ]

    def begin(self, emit: Emitter, point: Point) -> None:
        dtypes = self._key_type, torch.int64, self._key_type
        self._keys, self._rows, self._worst = map(emit.scratch, self._offsets, dtypes)
        self._seen = Variable(index(emit.builder, 0))
        last = emit.builder.const(torch.iinfo(self._key_type).max, self._key_type).splat(emit.schedule.lanes)
        self._worst.store(index(emit.builder, 0), last)
        with loop_range(emit.builder, 0, self._rank.size) as place:
            self._keys.store(place * last.lanes, last)

    def block(self, emit: Emitter, point: Point, outputs: Sequence[Strided]) -> None:
        builder, lanes, k = emit.builder, emit.schedule.lanes, self._rank.size
        with emit.loops([self.nest.row], point) as entry:
            key, seen = self._key(emit.value(self.roots[0], entry)).splat(lanes), self._seen.get()
            self._seen.set(seen + 1)
            improves = (key < self._worst.load(index(builder, 0), lanes)) | (seen < k)
            with builder.if_then(improves.any().value, likely=False):
                key_of = spill(key)
                with for_each_lane_in(improves) as lane:
                    self._insert(lane, key_of(lane), emit.value(self._position, entry), smaller(seen, k - 1))

    def standings(self, emit: Emitter, point: Point) -> Sequence[Expr]:
        key, dtype = self._worst.load(index(emit.builder, 0), emit.schedule.lanes), self.roots[0].dtype
        key, worst = ~key if self._largest else key, Symbol("worst", 0, dtype, [self.nest.lane])
        emit.define(worst, point, self._in_order(key).bitcast(dtype) if dtype.is_floating_point else key.cast(dtype))
        return [worst]

    def is_hungry(self, emit: Emitter) -> Vec:
        return self._seen.get() < self._rank.size

    def _in_order(self, bits: Vec) -> Vec:
        """A float's bits, made to rise with its value. It is its own inverse."""
        return bits ^ ((bits >> (8 * self._key_type.itemsize - 1)) & torch.iinfo(self._key_type).max)

    def _key(self, score: Vec) -> Vec:
        """Integers in the order that torch sorts the scores in, which has NaN highest."""
        if score.dtype.is_floating_point:
            nan = torch.iinfo(self._key_type).max - 1  # so that it beats an empty place
            score = where(score.ne(score), nan, self._in_order(score.bitcast(self._key_type)))
        return ~score.cast(self._key_type) if self._largest else score.cast(self._key_type)

    def _insert(self, lane: Vec, key: Vec, row: Vec, free: Vec) -> None:
        """Put a row into a lane's list, moving worse ones down towards the place `free`."""
        first = lane * self._rank.size
        place = Variable(first + free)

        def beats_previous() -> Vec:
            inside = place.get() > first
            return inside & (key < self._keys.load(where(inside, place.get() - 1, first)))

        with loop_while(lane.builder, beats_previous):
            here = place.get()
            for memory in (self._keys, self._rows):
                memory.store(here, memory.load(here - 1))
            place.set(here - 1)
        self._keys.store(place.get(), key)
        self._rows.store(place.get(), row)
        self._worst.store(lane, self._keys.load(first + (self._rank.size - 1)))

    def end(self, emit: Emitter, point: Point, outputs: Sequence[Strided]) -> None:
        axes = self.nest.outputs[0].binds
        with for_each_lane(emit) as lane, emit.loops(self.channels(axes), point) as inner:
            entry = {**inner, self.nest.lane: emit.first_lane + lane}
            for memory, tensor in zip((self._keys, self._rows), outputs, strict=True):
                value = memory.load(self._slot(emit, lane, entry[self._rank])).cast(tensor.memory.dtype)
                tensor.memory.store(tensor.offset([entry[axis] for axis in axes]), value)

    def _slot(self, emit: Emitter, lane: Vec, rank: Vec) -> Vec:
        return lane * self._rank.size + rank


class SelectTogether(Select):
    """Each rank is a vector over the lanes, and a row goes into all the lists by one pass without a branch."""

    def begin(self, emit: Emitter, point: Point) -> None:
        super().begin(emit, point)
        self._rows = self._rows._replace(dtype=self._key_type)  # so that one mask serves both
        self._worst = self._keys._replace(
            base=self._keys.at(self._slot(emit, index(emit.builder, 0), self._rank.size - 1))
        )

    def block(self, emit: Emitter, point: Point, outputs: Sequence[Strided]) -> None:
        builder, lanes = emit.builder, emit.schedule.lanes
        self._seen.set(self._seen.get() + emit.rows[1] - emit.rows[0])
        with emit.loops([self.nest.row], point) as entry:
            key = self._key(emit.value(self.roots[0], entry)).splat(lanes)
            with builder.if_then((key < self._worst.load(index(builder, 0), lanes)).any().value), emit.scope():
                new = [key, emit.value(self._position, entry).cast(self._key_type)]
                pushed = new  # what takes a place, if the row has beaten it: itself, or what stood above
                for rank in range(self._rank.size):
                    slot = self._slot(emit, index(builder, 0), rank)
                    old = [memory.load(slot, lanes) for memory in (self._keys, self._rows)]
                    beats = key < old[0]
                    for memory, stays, moves in zip((self._keys, self._rows), old, pushed, strict=True):
                        # Frozen, or LLVM makes it a masked store, which is very slow on AMD's cores.
                        memory.store(slot, where(beats, moves, Vec(builder, builder.freeze(stays.value), stays.dtype)))
                    pushed = [where(beats, stays, fresh) for stays, fresh in zip(old, new, strict=True)]

    def _slot(self, emit: Emitter, lane: Vec, rank: Vec | int) -> Vec:
        return lane + rank * emit.schedule.lanes

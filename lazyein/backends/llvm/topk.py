"""Keeping the k best rows of each lane.

A whole vector of scores is compared with each lane's k-th best so far. Only a lane that improves on it, which soon
becomes rare, goes through the scalar code that keeps its list sorted.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import torch
from llvmlite import ir

from lazyein.backends.kinds.selection import Selection
from lazyein.backends.llvm.control import Variable, index, loop_range, loop_while, smaller
from lazyein.backends.llvm.emitter import Emitter, Point
from lazyein.backends.llvm.memory import Strided, spill
from lazyein.backends.llvm.schedule import Schedule
from lazyein.backends.llvm.sinks import Sink, for_each_lane
from lazyein.backends.llvm.vector import Vec, where
from lazyein.backends.nest import Nest
from lazyein.formula.reductions import by_values


class Select(Sink):
    """Writes the best keys, which are integers with the best lowest, and their rows."""

    def __init__(self, nest: Nest) -> None:
        super().__init__(nest)
        kind = cast(Selection, nest.kind)
        self._rank, self._largest, self.roots = kind.rank, kind.largest, by_values([kind.score])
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
            bits = builder.zext(builder.bitcast(improves.value, ir.IntType(lanes)), ir.IntType(64))
            pending = Variable(Vec(builder, bits, torch.int64))
            with builder.if_then(pending.get().ne(0).value, likely=False):
                key_of = spill(key)
                with loop_while(builder, lambda: pending.get().ne(0)):
                    left = pending.get()
                    lane = Vec(builder, builder.cttz(left.value, ir.IntType(1)(True)), torch.int64)
                    pending.set(left & (left - 1))
                    self._insert(lane, key_of(lane), entry[self.nest.row], smaller(seen, k - 1))

    def _key(self, score: Vec) -> Vec:
        """Integers in the order that torch sorts the scores in, which has NaN highest."""
        if score.dtype.is_floating_point:
            highest, bits = torch.iinfo(self._key_type).max, score.bitcast(self._key_type)
            score = where(score.ne(score), highest, bits ^ ((bits >> (8 * self._key_type.itemsize - 1)) & highest))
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
                value = memory.load(lane * self._rank.size + entry[self._rank])
                tensor.memory.store(tensor.offset([entry[axis] for axis in axes]), value)

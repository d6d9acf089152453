"""Keeping the k best rows of each lane, for a large k.

A lane appends each row that beats its threshold to an unsorted list. When that holds 2k, the threshold is lowered by
bisection until little more than k are left. A radix sort orders them at the end. Every step keeps the order of equal
keys, and none takes longer for any order of the rows.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from lazyein.backends.llvm.control import Variable, index, loop_range, loop_while
from lazyein.backends.llvm.emitter import Emitter, Point
from lazyein.backends.llvm.memory import Memory, Strided, spill
from lazyein.backends.llvm.schedule import Schedule
from lazyein.backends.llvm.sinks import for_each_lane, for_each_lane_in
from lazyein.backends.llvm.topk import Select
from lazyein.backends.llvm.vector import Vec, where

# A list is cut to at most k + k / this. Bisecting down to k itself took longer than the spare entries do.
SPARE = 8
# Keys are counted this many at a time.
STEP = 32
DIGIT_BITS = 8


class SelectMany(Select):
    """Its lists have room for 2k entries, a block of rows and some padding. One more list serves the sort."""

    def reserve(self, schedule: Schedule) -> None:
        self._room = 2 * self._rank.size + schedule.rows + STEP
        lists, width = self._room * (schedule.lanes + 1), self._key_type.itemsize
        sizes = lists * width, lists * 8, schedule.lanes * width, schedule.lanes * 8, 8 << DIGIT_BITS
        self._offsets = [schedule.reserve(size) for size in sizes]

    def begin(self, emit: Emitter, point: Point) -> None:
        builder, lanes = emit.builder, emit.schedule.lanes
        dtypes = self._key_type, torch.int64, self._key_type, torch.int64, torch.int64
        self._keys, self._rows, self._worst, self._counts, self._digits = map(emit.scratch, self._offsets, dtypes)
        self._seen, self._last = (
            Variable(index(builder, 0)),
            builder.const(torch.iinfo(self._key_type).max, self._key_type),
        )
        self._worst.store(index(builder, 0), self._last.splat(lanes))
        self._counts.store(index(builder, 0), index(builder, 0).splat(lanes))

    def block(self, emit: Emitter, point: Point, outputs: Sequence[Strided]) -> None:
        builder, lanes, k = emit.builder, emit.schedule.lanes, self._rank.size
        worst = self._worst.load(index(builder, 0), lanes)
        with emit.loops([self.nest.row], point) as entry:
            key, seen = self._key(emit.value(self.roots[0], entry)).splat(lanes), self._seen.get()
            self._seen.set(seen + 1)
            key_of, position = spill(key), emit.value(self._position, entry)
            with for_each_lane_in(((key < worst) | (seen < k)) & emit.live_lanes) as lane:
                count = self._counts.load(lane)
                self._keys.store(lane * self._room + count, key_of(lane))
                self._rows.store(lane * self._room + count, position)
                self._counts.store(lane, count + 1)
        with for_each_lane_in(self._counts.load(index(builder, 0), lanes) >= 2 * k) as lane:
            self._cut(lane)
        # A lane that does not exist repeats the last, and must ask a search for no more rows than that does.
        last = self._worst.load(emit.live_lanes.cast(torch.int64).sum() - 1)
        self._worst.store(index(builder, 0), where(emit.live_lanes, self._worst.load(index(builder, 0), lanes), last))

    def _list(self, lane: Vec) -> tuple[Memory, Memory]:
        keys, rows = (memory._replace(base=memory.at(lane * self._room)) for memory in (self._keys, self._rows))
        return keys, rows

    def _cut(self, lane: Vec) -> None:
        """Lower a lane's threshold, and drop the entries above it. Of those on it, the first stay."""
        builder, k, (keys, rows), count = lane.builder, self._rank.size, self._list(lane), self._counts.load(lane)
        limit = k + k // SPARE
        keys.store(count, self._last.splat(STEP))
        low, high = Variable(~self._last), Variable(self._worst.load(lane))
        below, within = Variable(index(builder, 0)), Variable(count)  # how many keys are under `low`, and up to `high`
        with loop_while(builder, lambda: (within.get() > limit) & (low.get() < high.get())):
            middle = (low.get() & high.get()) + ((low.get() ^ high.get()) >> 1)
            tally = Variable(builder.const(0, self._key_type).splat(STEP))
            with loop_range(builder, 0, count, STEP) as first:
                tally.set(tally.get() + (keys.load(first, STEP) <= middle).cast(self._key_type))
            found = tally.get().sum().cast(torch.int64)
            for enough, too_few, values in ((high, low, (middle, middle + 1)), (within, below, (found, found))):
                enough.set(where(found >= k, values[0], enough.get()))
                too_few.set(where(found >= k, too_few.get(), values[1]))
        kept, ties = Variable(index(builder, 0)), Variable(limit - below.get())
        with loop_range(builder, 0, count) as place:
            key, row = keys.load(place), rows.load(place)
            keys.store(kept.get(), key)
            rows.store(kept.get(), row)
            is_tied = key.eq(high.get())
            kept.set(kept.get() + ((key < high.get()) | (is_tied & (ties.get() > 0))).cast(torch.int64))
            ties.set(ties.get() - is_tied.cast(torch.int64))
        self._counts.store(lane, kept.get())
        self._worst.store(lane, high.get())

    def _sort(self, lane: Vec, spare: Vec) -> None:
        """By one digit after another, from the lowest, back and forth between a lane's list and the spare one."""
        builder, count, digits = lane.builder, self._counts.load(lane), self._digits
        with loop_range(builder, 0, 8 * self._key_type.itemsize, DIGIT_BITS) as shift:
            is_back = (shift & DIGIT_BITS).ne(0)
            source, target = self._list(where(is_back, spare, lane)), self._list(where(is_back, lane, spare))

            def digit_of(key: Vec) -> Vec:
                return ((key ^ ~self._last) >> shift.cast(key.dtype)).cast(torch.int64) & (1 << DIGIT_BITS) - 1

            with loop_range(builder, 0, 1 << DIGIT_BITS, STEP) as digit:
                digits.store(digit, index(builder, 0).splat(STEP))
            with loop_range(builder, 0, count) as place:
                digit = digit_of(source[0].load(place))
                digits.store(digit, digits.load(digit) + 1)
            start = Variable(index(builder, 0))
            with loop_range(builder, 0, 1 << DIGIT_BITS) as digit:
                size = digits.load(digit)
                digits.store(digit, start.get())
                start.set(start.get() + size)
            with loop_range(builder, 0, count) as place:
                key = source[0].load(place)
                new = digits.load(digit := digit_of(key))
                digits.store(digit, new + 1)
                target[0].store(new, key)
                target[1].store(new, source[1].load(place))

    def end(self, emit: Emitter, point: Point, outputs: Sequence[Strided]) -> None:
        builder = emit.builder
        with for_each_lane(emit) as lane:
            keys, count = self._list(lane)[0], self._counts.load(lane)
            with builder.if_then((count < self._rank.size).value):  # as in a short last chunk
                with loop_range(builder, count, self._rank.size) as place:
                    keys.store(place, self._last)
                self._counts.store(lane, index(builder, self._rank.size))
            self._cut(lane)
            self._sort(lane, index(builder, emit.schedule.lanes))
        super().end(emit, point, outputs)

    def _slot(self, emit: Emitter, lane: Vec, rank: Vec) -> Vec:
        return lane * self._room + rank

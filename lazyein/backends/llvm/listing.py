"""Appending the keys of the pairs at which a condition holds to a list that all threads share."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from lazyein.backends.llvm.control import Variable, index, loop_range, smaller
from lazyein.backends.llvm.emitter import Emitter, Point
from lazyein.backends.llvm.memory import Strided, spill
from lazyein.backends.llvm.schedule import Schedule
from lazyein.backends.llvm.sinks import Sink, for_each_lane_in
from lazyein.backends.nest import Nest
from lazyein.formula.reductions import by_values

# Keys are gathered until there are so many, which makes the trips to the shared count negligible.
BATCH = 1024


class Append(Sink):
    def __init__(self, nest: Nest) -> None:
        super().__init__(nest)
        self.roots, self._room = by_values(nest.outputs[0].args[:2]), nest.outputs[0].args[2]
        self.results = [([self._room], torch.int64)]

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        listing = super().allocate(shape, dtype)
        listing[0] = 0
        return listing

    def reserve(self, schedule: Schedule) -> None:
        self._offset = schedule.reserve(8 * (BATCH + schedule.lanes))

    def begin(self, emit: Emitter, point: Point) -> None:
        self._keys, self._count = emit.scratch(self._offset, torch.int64), Variable(index(emit.builder, 0))

    def block(self, emit: Emitter, point: Point, outputs: Sequence[Strided]) -> None:
        builder = emit.builder
        with emit.loops([self.nest.row], point) as entry:
            holds = emit.live_lanes & emit.value(self.roots[0], entry)
            with builder.if_then(holds.any().value), emit.scope():
                key_of = spill(emit.value(self.roots[1], entry))
                with for_each_lane_in(holds) as lane:
                    self._keys.store(self._count.get(), key_of(lane))
                    self._count.set(self._count.get() + 1)
                with builder.if_then((self._count.get() >= BATCH).value, likely=False):
                    self.end(emit, point, outputs)

    def end(self, emit: Emitter, point: Point, outputs: Sequence[Strided]) -> None:
        builder, shared, count = emit.builder, outputs[0].memory, self._count.get()
        with builder.if_then((count > 0).value), emit.scope():
            earlier = shared.fetch_add(index(builder, 0), count)
            fitting = smaller(count, emit.value(self._room, point) - earlier)
            with builder.if_then((fitting > 0).value), loop_range(builder, 0, fitting) as place:
                shared.store(earlier + place + 1, self._keys.load(place))
        self._count.set(index(builder, 0))

"""Keeping the k best rows of each lane.

Each lane has an unsorted list. While any lane of a block has a row that beats its worst, which soon becomes rare,
every such lane exchanges one. Torch sorts the lists afterwards.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import cast

import torch

from lazyein.backends.kinds import Selection
from lazyein.backends.nest import Nest
from lazyein.backends.triton.code import TYPE_NAMES, Value, Variable, axes_of
from lazyein.backends.triton.emitter import Emitter, Point
from lazyein.backends.triton.memory import Strided
from lazyein.backends.triton.schedule import power_of_two
from lazyein.backends.triton.sinks import Buffer, Sink, entries
from lazyein.formula.expr import working_type
from lazyein.formula.reductions import by_values


class Select(Sink):
    """Writes the best keys, which are integers with the best lowest, and their rows. A chunk has at least k rows."""

    temporaries = 3

    def __init__(self, nest: Nest) -> None:
        super().__init__(nest)
        kind = cast(Selection, nest.kind)
        self._rank, self._largest = kind.rank, kind.largest
        self.roots = by_values([kind.score.to(working_type(kind.score.dtype))])
        self._key_type = torch.int64 if self.roots[0].dtype.itemsize == 8 else torch.int32
        self._limits = torch.iinfo(self._key_type)
        self.buffers = [Buffer(nest.outputs[0].shape, dtype) for dtype in (self._key_type, torch.int64)]

    @contextmanager
    def program(self, emit: Emitter, point: Point, outputs: Sequence[Strided], chunk: Value) -> Iterator[None]:
        self._emit, code, lanes = emit, emit.code, point[self.nest.lane]
        self._slots = emit.tile(self._rank, emit.index(0), max(2, power_of_two(self._rank.size)))
        axes, last = axes_of([lanes, self._slots]), code.constant(self._limits.max, self._key_type)
        self._keys, self._rows = Variable(code, last, axes), Variable(code, emit.index(0), axes)
        self._worst, self._filled = Variable(code, last, lanes.axes), Variable(code, emit.index(0))
        yield
        binds = self.nest.outputs[0].binds
        (entry,) = entries(emit, binds, {**point, self._rank: self._slots})  # any channel has size 1
        for tensor, variable in zip(outputs, (self._keys, self._rows), strict=True):
            tensor.write([chunk, *(entry[var] for var in binds)], variable.get())

    def block(self, point: Point) -> None:
        code, rows = self._emit.code, point[self.nest.row]
        axes = axes_of([point[self.nest.lane], rows])
        keys = code.broadcast(self._key(self._emit.value(self.roots[0], point)), axes)
        pending = Variable(code, code.validity(axes) or code.constant(True, torch.bool), axes)
        again = Variable(code, self._keep_improvements(pending, keys))
        with code.block(f"while {again}"):
            waiting = pending.get()
            best, row = self._first_least(keys, rows, waiting)
            self._exchange(best, row, code.reduce("amax", waiting, rows.axes[0]))
            pending.set(code.map("{} & ({} != {})", waiting, rows, row, dtype=torch.bool))
            again.set(self._keep_improvements(pending, keys))

    def _key(self, score: Value) -> Value:
        """Integers in the order that torch sorts the scores in, which has NaN highest."""
        code, highest = self._emit.code, self._limits.max
        if score.dtype.is_floating_point:
            bits = code.map(f"{{}}.to({TYPE_NAMES[self._key_type]}, bitcast=True)", score, dtype=self._key_type)
            ordered = code.map(f"{{0}} ^ (({{0}} >> {self._limits.bits - 1}) & {highest})", bits)
            score = code.map(f"tl.where({{0}} != {{0}}, {highest}, {{1}})", score, ordered)
        key = code.cast(score, self._key_type)
        return self._emit.apply("bitwise_not", [key]) if self._largest else key

    def _keep_improvements(self, pending: Variable, keys: Value) -> Value:
        """Drop the rows that cannot enter their lane's list, and say whether any is left."""
        code = self._emit.code
        pattern = f"{{}} & (({{}} < {{}}) | ({{}} < {self._rank.size}))"
        left = code.map(pattern, pending.get(), keys, self._worst.get(), self._filled.get(), dtype=torch.bool)
        pending.set(left)
        for axis in left.axes:
            left = code.reduce("amax", left, axis)
        return left

    def _first_least(self, keys: Value, places: Value, among: Value) -> tuple[Value, Value]:
        """Each lane's least key among those marked, and its first place."""
        code, (axis,) = self._emit.code, places.axes
        least = code.reduce("amin", code.map(f"tl.where({{}}, {{}}, {self._limits.max})", among, keys), axis)
        pattern = f"tl.where({{}} & ({{}} == {{}}), {{}}, {torch.iinfo(places.dtype).max})"
        return least, code.reduce("amin", code.map(pattern, among, keys, least, places), axis)

    def _exchange(self, key: Value, row: Value, is_active: Value) -> None:
        """Put a row into each active lane's list: in the next free slot, or else over its worst."""
        code, slots, (axis,) = self._emit.code, self._slots, self._slots.axes
        keys, filled = self._keys.get(), self._filled.get()
        of_worst = code.map(f"tl.where({{}} == {{}}, {{}}, {axis.width})", keys, self._worst.get(), slots)
        slot = code.map(
            f"tl.where({{0}} < {self._rank.size}, {{0}}, {{1}})", filled, code.reduce("amin", of_worst, axis)
        )
        here = code.map("({} == {}) & {}", slots, slot, is_active)
        keys = code.map("tl.where({}, {}, {})", here, key, keys)
        self._keys.set(keys)
        self._rows.set(code.map("tl.where({}, {}, {})", here, row, self._rows.get()))
        self._worst.set(code.reduce("amax", code.padded(keys, axis, self._limits.min), axis))
        self._filled.set(code.map("{} + 1", filled))

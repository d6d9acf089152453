"""What a kernel does with each block of rows: here, store it or reduce it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from typing import NamedTuple, cast

import torch
from torch import Tensor

from lazyein.backends.kinds import Reduction
from lazyein.backends.nest import Nest
from lazyein.backends.template import Symbol
from lazyein.backends.triton.code import Value, Variable, axes_of
from lazyein.backends.triton.emitter import Emitter, Point
from lazyein.backends.triton.memory import Strided
from lazyein.formula.accumulator import Accumulator
from lazyein.formula.expr import Expr, Var, apply
from lazyein.formula.ops import OPS
from lazyein.formula.reductions import REDUCTIONS, by_values, is_float_sum
from lazyein.formula.walk import replace


class Buffer(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


class Sink:
    """The last stage of a kernel. One that is made for a template writes source; one for a nest finishes its results.

    Attributes:
        roots: The formulas that it evaluates for each block.
        buffers: The tensors that it writes. If the rows are folded, they get a first axis: the chunk of rows.
        temporaries: How many times their size `finish` may allocate.
    """

    roots: Sequence[Expr]
    buffers: Sequence[Buffer]
    temporaries = 0

    def __init__(self, nest: Nest) -> None:
        self.nest = nest

    @contextmanager
    def program(self, emit: Emitter, point: Point, outputs: Sequence[Strided], chunk: Value) -> Iterator[None]:
        """Around all the blocks of one program."""
        self._emit, self._outputs = emit, outputs
        yield

    @contextmanager
    def run(self) -> Iterator[None]:
        """Around a limited number of consecutive blocks."""
        yield

    def block(self, point: Point) -> None:
        raise NotImplementedError

    def finish(self, buffers: Sequence[Tensor]) -> Sequence[Tensor]:
        """The nest's outputs."""
        return self.nest.kind.finish(self.nest.kind.merged(buffers))


def entries(emit: Emitter, axes: Sequence[Var], point: Point) -> Iterator[Point]:
    """The point, at each value of those of the axes that are written out."""
    unrolled = [var for var in axes if var in emit.schedule.unrolled]
    for numbers in product(*(range(var.size) for var in unrolled)):
        yield {**point, **dict(zip(unrolled, map(emit.index, numbers), strict=True))}


class Store(Sink):
    """Each entry goes to its own place."""

    def __init__(self, nest: Nest) -> None:
        super().__init__(nest)
        self.roots = by_values([output.body for output in nest.outputs])
        self.buffers = [Buffer(output.shape, output.dtype) for output in nest.outputs]

    def block(self, point: Point) -> None:
        for root, output, tensor in zip(self.roots, self.nest.outputs, self._outputs, strict=True):
            for entry in entries(self._emit, output.binds, point):
                tensor.write([entry[var] for var in output.binds], self._emit.value(root, entry))


# A variable for each field, at each value of the channels that are written out.
State = dict[tuple[int, tuple[Value, ...]], Variable]


class Accumulate(Sink):
    """Blocks merge into the state of a run, and runs into that of the program, which keeps long sums accurate."""

    temporaries = 2

    def __init__(self, nest: Nest) -> None:
        super().__init__(nest)
        self._accumulator = cast(Reduction, nest.kind).accumulator
        self._fields = fields = self._accumulator.fields
        self._guides = [[fields.index(guide) for guide in Accumulator([field]).fields[1:]] for field in fields]
        self.buffers = [Buffer(field.shape, field.dtype) for field in fields]
        self._old = [Symbol("state", place, field.dtype, field.binds) for place, field in enumerate(fields)]
        merged = self._accumulator.merge(self._old, [field.body for field in fields])
        for place, field in enumerate(fields):
            for guide in self._guides[place] if field.body.label == "sum" else ():
                # Exponentials that are taken from the peak so far need no rescaling of their own.
                (block,) = replace([field.body], {fields[guide].body: merged[guide]})
                scale = apply("exp", self._old[guide] - apply("shift", merged[guide]))
                merged[place] = self._old[place] * scale + block
        self.roots = by_values(merged)

    @contextmanager
    def program(self, emit: Emitter, point: Point, outputs: Sequence[Strided], chunk: Value) -> Iterator[None]:
        self._emit, self._point = emit, point
        # Many columns of float64 would not fit the registers.
        self._total = self._state = self._start(wide=not (emit.schedule.widths or emit.schedule.columns))
        yield
        for place, entry in self._entries(point):
            indices = [chunk, *(entry[var] for var in self._fields[place].binds)]
            outputs[place].write(indices, self._total[self._key(place, entry)].get())

    @contextmanager
    def run(self) -> Iterator[None]:
        if self._emit.schedule.has_half_sums:  # whose rounding dwarfs that of one float32 running sum
            yield
            return
        self._state = self._start(wide=False)
        yield
        total, run = self._read(self._total), self._read(self._state)
        for place, entry in self._entries(self._point):
            old, new = (self._operands(values, place, entry) for values in (total, run))
            self._total[self._key(place, entry)].set(self._emit.formula(self._merge_of(place), [*old, *new]))
        self._state = self._total

    def block(self, point: Point) -> None:
        values = self._read(self._state)
        for place, entry in self._entries(point):
            places = (place, *self._guides[place])
            old = dict(zip((self._old[p] for p in places), self._operands(values, place, entry), strict=True))
            self._state[self._key(place, entry)].set(self._emit.value(self.roots[place], {**entry, **old}))

    def has_nan(self, emit: Emitter, point: Point, outputs: Sequence[Strided], chunk: Value) -> Value:
        """Whether an earlier kernel has left a NaN among this program's results."""
        self._emit, code = emit, emit.code
        found = code.constant(False, torch.bool)
        for place, entry in self._entries(point):
            value = outputs[place].load([chunk, *(entry[var] for var in self._fields[place].binds)])
            is_nan = emit.apply("ne", [value, value])
            for axis in is_nan.axes:
                is_nan = code.reduce("amax", is_nan, axis)
            found = code.map("{} | {}", found, is_nan)
        return found

    def _entries(self, point: Point) -> Iterator[tuple[int, Point]]:
        for place, field in enumerate(self._fields):
            for entry in entries(self._emit, field.binds, point):
                yield place, entry

    def _key(self, place: int, entry: Point) -> tuple[int, tuple[Value, ...]]:
        return place, tuple(entry[var] for var in self._fields[place].binds)

    def _start(self, wide: bool) -> State:
        code, state = self._emit.code, {}
        for place, entry in self._entries(self._point):
            key, field = self._key(place, entry), self._fields[place]
            dtype = torch.float64 if wide and is_float_sum(field.body) else field.dtype
            start = code.constant(REDUCTIONS[field.body.label].start(field.dtype), dtype)
            state[key] = Variable(code, start, axes_of(key[1]))
        return state

    def _read(self, state: State) -> dict[object, Value]:
        return {key: variable.get() for key, variable in state.items()}

    def _operands(self, values: dict[object, Value], place: int, entry: Point) -> list[Value]:
        """A field's value, then its guide's."""
        return [values[self._key(each, entry)] for each in (place, *self._guides[place])]

    def _merge_of(self, place: int) -> Callable[..., Expr]:
        accumulator = Accumulator([self._fields[place]])
        return lambda *both: accumulator.merge(both[: len(both) // 2], both[len(both) // 2 :])[0]

    def finish(self, buffers: Sequence[Tensor]) -> Sequence[Tensor]:
        if len(buffers[0]) == 1:
            return [buffers[place].squeeze_(0) for place in self._accumulator.results]
        return [self._join(place, buffers) for place in self._accumulator.results]

    def _join(self, place: int, buffers: Sequence[Tensor]) -> Tensor:
        """A field's chunks, merged all at once: a merge for each pair of them would cost too many launches."""
        field, chunks = self._fields[place], buffers[place]
        reduction = REDUCTIONS[field.body.label]
        for guide in self._guides[place]:
            shape = [var.size if var in self._fields[guide].binds else 1 for var in field.binds]
            guides = buffers[guide].view(-1, *shape)
            if reduction.value is not None:
                best = reduction.spelling(guides.byte() if guides.dtype == torch.bool else guides, 0)
                return chunks.gather(0, best.expand(1, *field.shape)).squeeze_(0)
            chunks = chunks * (guides - OPS["shift"].spelling(guides.amax(0))).exp_()
        return reduction.spelling(chunks, 0)

"""A whole kernel as an LLVM module.

Its work is a list of items, each one vector of lanes over one chunk of rows at one place in the batch. Every thread
runs `worker`, which claims items from a shared counter. All arguments are 64-bit words in one array: the `Header`,
the template's parameters, then each tensor's address and strides. An output has one more stride, which comes first:
from one chunk's part, or one task's, to the next.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import IntEnum
from itertools import count
from typing import ClassVar

import torch
from llvmlite import ir

from lazyein.backends.kinds import Collection, Kind, Reduction, Scattering, Selection
from lazyein.backends.llvm.control import (
    Variable,
    counting_from,
    divide,
    index,
    loop_range,
    loop_while,
    smaller,
    started,
)
from lazyein.backends.llvm.emitter import Emitter, Point
from lazyein.backends.llvm.listing import Append
from lazyein.backends.llvm.memory import POINTER, Memory, Strided
from lazyein.backends.llvm.schedule import TILE, Schedule
from lazyein.backends.llvm.selecting import select
from lazyein.backends.llvm.sinks import Accumulate, Add, Sink, Store
from lazyein.backends.llvm.target import Target
from lazyein.backends.llvm.underflow import GAINS, gain
from lazyein.backends.llvm.vector import Builder, Vec, where
from lazyein.backends.nest import Nest
from lazyein.backends.template import BLOCK_ENDS, Template
from lazyein.formula.expr import TRUE, Expr

# A mask's edge is found to within this many rows.
MASK_STEP = 2 * TILE

_WORD = ir.IntType(64)


class Header(IntEnum):
    NEXT_ITEM = 0
    END_ITEM = 1
    TASK_ITEMS = 2  # how many items a thread claims at once
    NEXT_SCRATCH = 3  # the address of scratch memory that no thread has claimed
    CHUNK_ROWS = 4
    CHUNKS = 5
    COPIES = 6  # of a scatter's result. Tasks that run at the same time use different ones.
    AMPLIFIES = 7  # whether the gains of `underflow` apply
    OVERFLOWED = 8  # set by the kernel, if a sum that may carry a gain is not finite
    VISITED = 9  # the rows that all items have visited, counted by a kernel that skips by its data


class Kernel:
    """The plan of a kernel, from which modules are built. This one visits all the pairs that the mask leaves."""

    sinks: ClassVar[Mapping[type[Kind], Callable[[Nest], Sink]]] = {
        Kind: Store,
        Reduction: Accumulate,
        Selection: select,
        Scattering: Add,
        Collection: Append,
    }

    def __init__(self, template: Template, lanes: int) -> None:
        self.template, nest = template, template.nest
        self.sink = self.sinks[type(nest.kind)](nest)
        self.schedule = Schedule(nest, self.sink.roots, lanes, self.sink.grouped)
        self.sink.reserve(self.schedule)

    def module(self, target: Target, dense_axes: Sequence[int | None]) -> ir.Module:
        """The kernel for inputs whose stride is 1 along these axes. Outputs are contiguous."""
        module = ir.Module()
        item = ir.Function(module, ir.FunctionType(ir.VoidType(), [POINTER, POINTER, _WORD, _WORD]), "item")
        item.args[1].add_attribute("noalias")
        self._build_item(started(item, target), dense_axes)
        self._build_worker(
            started(ir.Function(module, ir.FunctionType(ir.VoidType(), [POINTER]), "worker"), target), item
        )
        return module

    def _build_worker(self, builder: Builder, item: ir.Function) -> None:
        words = Memory(builder, builder.function.args[0], torch.int64)

        def claim(counter: Header, amount: Vec) -> Vec:
            return words.fetch_add(index(builder, counter), amount)

        end, size, copies = (words.load(index(builder, w)) for w in (Header.END_ITEM, Header.TASK_ITEMS, Header.COPIES))
        scratch = builder.inttoptr(
            claim(Header.NEXT_SCRATCH, index(builder, self.schedule.scratch_bytes)).value, POINTER
        )
        first = Variable(claim(Header.NEXT_ITEM, size))
        with loop_while(builder, lambda: first.get() < end):
            copy = divide(divide(first.get(), size)[0], copies)[1]
            with loop_range(builder, first.get(), smaller(first.get() + size, end)) as number:
                builder.call(item, [words.base, scratch, number.value, copy.value])
            first.set(claim(Header.NEXT_ITEM, size))
        builder.ret_void()

    def _build_item(self, builder: Builder, dense_axes: Sequence[int | None]) -> None:
        template = self.template
        words, scratch = builder.function.args[:2]
        number, copy = (Vec(builder, value, torch.int64) for value in builder.function.args[2:])
        reader = ArgumentReader(header := Memory(builder, words, torch.int64))
        symbols = {parameter: reader.number(parameter.dtype) for parameter in template.parameters}
        amplifies = reader.header(Header.AMPLIFIES).ne(0)
        symbols |= {gain(dtype): where(amplifies, builder.const(size, dtype), 1) for dtype, size in GAINS.items()}
        extents = {var: symbols[size] for var, size in template.extents}
        inputs = [
            reader.tensor(s.dtype, len(s.shape), axis) for s, axis in zip(template.inputs, dense_axes, strict=True)
        ]
        emit = Emitter(builder, self.schedule, scratch, inputs, symbols, extents)
        emit.overflowed, emit.visited = (
            header._replace(base=header.at(index(builder, word))) for word in (Header.OVERFLOWED, Header.VISITED)
        )

        self._visit(emit, reader, number, copy)
        builder.ret_void()

    def _visit(self, emit: Emitter, reader: ArgumentReader, number: Vec, copy: Vec) -> None:
        """The pairs of one item."""
        nest, lanes = self.template.nest, index(emit.builder, self.schedule.lanes)
        number, vector = divide(number, divide(emit.range_of(nest.lane)[1] + lanes - 1, lanes)[0])
        number, chunk = divide(number, reader.header(Header.CHUNKS))
        outputs = self._outputs(reader, copy if nest.kind.adds_anywhere else chunk)
        self._sweep(emit, self._batch(emit, number)[1], vector * lanes, *self._rows_of(emit, reader, chunk), outputs)

    def _batch(self, emit: Emitter, number: Vec) -> tuple[Vec, Point]:
        """What is left of an item's number, and the place in the batch that its lowest digits give."""
        point = {}
        for var in reversed(self.template.nest.outer):
            number, point[var] = divide(number, emit.range_of(var)[1])
        return number, point

    def _outputs(self, reader: ArgumentReader, part: Vec) -> list[Strided]:
        return [reader.output(dtype, len(axes), part) for axes, dtype in self.sink.results]

    def _rows_of(self, emit: Emitter, reader: ArgumentReader, chunk: Vec) -> tuple[Vec, Vec]:
        length = reader.header(Header.CHUNK_ROWS)
        return chunk * length, smaller((chunk + 1) * length, emit.extents[self.template.nest.row])

    def _sweep(
        self, emit: Emitter, batch: Point, first_lane: Vec, start: Vec, stop: Vec, outputs: Sequence[Strided]
    ) -> None:
        """One vector of lanes, over a range of rows."""
        lane, lanes = self.template.nest.lane, self.schedule.lanes
        every_lane = counting_from(first_lane, lanes)
        end = emit.range_of(lane)[1]
        emit.first_lane, emit.live_lanes = first_lane, every_lane < end
        point = {**batch, lane: smaller(every_lane, end - 1)}
        for node in self.schedule.prologue:
            emit.stage(node, point)
        self.sink.begin(emit, point)
        with self._blocks(emit, point, start, stop) as emit.rows:
            for node in self.schedule.block:
                self._stage(emit, node, point)
            self.sink.block(emit, point, outputs)
        self.sink.end(emit, point, outputs)

    def _stage(self, emit: Emitter, node: Expr, point: Point) -> None:
        emit.stage(node, point)

    @contextmanager
    def _blocks(self, emit: Emitter, point: Point, start: Vec, stop: Vec) -> Iterator[tuple[Vec, Vec]]:
        """A loop over the blocks of rows that the mask leaves."""
        builder, rows = emit.builder, self.schedule.rows
        if self.template.is_live is TRUE:
            with loop_range(builder, start, stop, rows) as first:
                yield first, smaller(first + rows, stop)
            return
        lane_ends = emit.first_lane, point[self.template.nest.lane].take([self.schedule.lanes - 1])

        def is_live(first: Vec, end: Vec) -> Vec:
            with emit.scope():
                ends = dict(zip(BLOCK_ENDS, (*lane_ends, first, end - 1), strict=True))
                return emit.value(self.template.is_live, {**point, **ends})

        # Dead rows are crossed in doubling steps, so that a narrow band costs the logarithm of what it skips.
        place, step = Variable(start), Variable(index(builder, MASK_STEP))
        with loop_while(builder, lambda: place.get() < stop):
            first, length = place.get(), step.get()
            live = is_live(first, smaller(first + length, stop))
            place.set(where(live, first, first + length))
            step.set(where(live, where(length > MASK_STEP, length >> 1, length), length << 1))
            with builder.if_then((live & length.eq(MASK_STEP)).value):
                end = Variable(smaller(first + rows, stop))
                with loop_while(
                    builder, lambda: (end.get() - MASK_STEP > first) & ~is_live(end.get() - MASK_STEP, end.get())
                ):
                    end.set(end.get() - MASK_STEP)
                place.set(end.get())
                yield first, end.get()


class ArgumentReader:
    """Loads the words after the header, in order."""

    def __init__(self, words: Memory) -> None:
        self._words, self._builder, self._places = words, words.builder, count(len(Header))

    def header(self, place: int) -> Vec:
        return self._words.load(index(self._builder, int(place)))

    def number(self, dtype: torch.dtype = torch.int64) -> Vec:
        word = self.header(next(self._places))
        return (word.bitcast(torch.float64) if dtype.is_floating_point else word).cast(dtype)

    def tensor(self, dtype: torch.dtype, rank: int, dense_axis: int | None) -> Strided:
        memory = Memory.from_address(self.number(), dtype)
        strides = [self.number() for _ in range(rank)]
        return Strided(memory, [index(self._builder, 1) if a == dense_axis else s for a, s in enumerate(strides)])

    def output(self, dtype: torch.dtype, rank: int, part: Vec) -> Strided:
        memory, (between_parts, *strides) = self.tensor(dtype, rank + 1, rank or None)
        return Strided(memory._replace(base=memory.at(part * between_parts)), strides)

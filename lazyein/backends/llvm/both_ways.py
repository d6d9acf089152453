"""A kernel that visits each pair once, and adds it to the sums of both its lane and its row."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

import torch

from lazyein.backends.kinds import Reduction
from lazyein.backends.llvm.control import counting_from, divide, loop_range, smaller
from lazyein.backends.llvm.emitter import Emitter, Point
from lazyein.backends.llvm.kernel import ArgumentReader, Header, Kernel
from lazyein.backends.llvm.memory import Strided
from lazyein.backends.llvm.sinks import Accumulate, without_gain
from lazyein.backends.llvm.vector import Vec, fma, where
from lazyein.backends.nest import Nest, Pairs
from lazyein.formula.expr import Expr, Var

# Shuffles within pieces of this many bytes are the cheap ones on x86.
PIECE_BYTES = 16


class Triangle(Pairs):
    """The pairs on and above the diagonal."""

    @property
    def mirrors(self) -> tuple[Expr, ...]:
        return self.formulas


class AccumulateBothWays(Accumulate):
    """Its results are float64 arrays with the lane's axis last, to which it adds.

    Rows start at the first lane, so the lanes' own square is computed whole, and only later rows take mirrored terms.
    """

    adds = True

    def __init__(self, nest: Nest) -> None:
        super().__init__(nest, nest.pairs.mirrors)
        self.grouped = [self._amplified.get(term, term) for term in nest.pairs.mirrors]
        self.results = [(lane_last(output.binds, nest.lane), torch.float64) for output in nest.outputs]

    def block(self, emit: Emitter, point: Point, outputs: Sequence[Strided]) -> None:
        super().block(emit, point, outputs)
        builder, row, lanes = emit.builder, self.nest.row, emit.schedule.lanes
        mirrors = self.nest.pairs.mirrors
        for term, plain, (axes, _), tensor in zip(self.grouped, mirrors, self.results, outputs, strict=True):
            width = min(lanes, builder.target.vector_bytes // term.dtype.itemsize)
            with emit.loops(self.channels(axes), point) as entry, loop_range(builder, *emit.rows, width) as first:
                rows = [_in_one_register(emit, term, {**entry, row: first + step}, width) for step in range(width)]
                offset = tensor.offset([*(entry[axis] for axis in axes[:-1]), first])
                _add_to_rows(emit, tensor, offset, first, _lane_sums(rows), has_gain=term is not plain)


class TriangleKernel(Kernel):
    """An item is one square tile on or above the diagonal, of which the sides are chunks."""

    sinks: ClassVar = {Reduction: AccumulateBothWays}

    def _visit(self, emit: Emitter, reader: ArgumentReader, number: Vec, copy: Vec) -> None:
        number, point = self._batch(emit, number)
        lane_chunk, chunk = _tile_of(number, reader.header(Header.CHUNKS))
        outputs, (start, stop) = self._outputs(reader, chunk), self._rows_of(emit, reader, chunk)
        lanes = self._rows_of(emit, reader, lane_chunk)
        with loop_range(emit.builder, *lanes, self.schedule.lanes) as first, emit.scope():
            self._sweep(emit, point, first, where(start < first, first, start), stop, outputs)


def _tile_of(number: Vec, count: Vec) -> tuple[Vec, Vec]:
    """The chunks (a, b) of a tile, with a ≤ b, out of `count`.

    Tiles come in rounds of `count // 2 + 1` numbers. Round r has those with a + b = r modulo `count`, so no two of
    them share a chunk, and they can add to the result at the same time.
    """
    turn, step = divide(number, (count >> 1) + 1)
    a, b = divide((turn >> 1) + count - step, count)[1], divide(((turn + 1) >> 1) + step, count)[1]
    return smaller(a, b), where(a < b, b, a)


def lane_last(axes: Sequence[Var], lane: Var) -> list[Var]:
    return sorted(axes, key=lambda axis: axis is lane)


def _in_one_register(emit: Emitter, term: Expr, point: Point, width: int) -> Vec:
    """The term's registers, added together."""
    lanes = emit.schedule.lanes
    factors = [factor.splat(lanes) for factor in emit.factors(term, point)]
    first, *rest = ([factor.take(range(k, k + width)) for factor in factors] for k in range(0, lanes, width))
    total = first[0] * first[1] if len(factors) == 2 else first[0]
    for parts in rest:
        total = fma(parts[0], parts[1], total) if len(factors) == 2 else total + parts[0]
    return total


def _lane_sums(vectors: list[Vec]) -> Vec:
    """The sum of each vector's lanes, as one vector. Each step halves both the vectors and the terms of each sum."""
    width = len(vectors)
    piece = min(width, PIECE_BYTES // vectors[0].dtype.itemsize)
    while len(vectors) > 1:
        # Neighbouring units are added: lanes within a piece at first, and then pieces within the register.
        unit, span = (1, piece) if len(vectors) > width // piece else (piece, width)
        lows = [k for k in range(span) if not k & unit]
        low = [side + start + k for start in range(0, width, span) for side in (0, width) for k in lows]
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [a.take_with(b, low) + a.take_with(b, [k + unit for k in low]) for a, b in pairs]
    return vectors[0]


def _add_to_rows(emit: Emitter, tensor: Strided, offset: Vec, first: Vec, sums: Vec, has_gain: bool) -> None:
    """Only some processors store under a mask quickly, so a whole group takes a path without one."""
    memory, width = tensor.memory, sums.lanes

    def add(values: Vec, mask: Vec | None) -> None:
        values = without_gain(emit, values, values.dtype) if has_gain else values.cast(torch.float64)
        memory.store(offset, values + memory.load(offset, width, mask), mask)

    start, stop = smaller(emit.first_lane + emit.schedule.lanes, emit.extents[emit.nest.lane]), emit.rows[1]
    with emit.builder.if_else(((first >= start) & (first + width <= stop)).value, likely=True) as (whole, ragged):
        with whole:
            add(sums, None)
        with ragged:
            rows = counting_from(first, width)
            mask = (rows >= start) & (rows < stop)
            add(where(mask, sums, 0), mask)

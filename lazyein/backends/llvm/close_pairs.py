"""Kernels for the pairs of a tile that are too close for a matrix product to give their distance.

‖a‖² + ‖b‖² − 2 a·b loses digits as the sum of the norms outgrows the result. A pair where it does so by more than
`MAX_CANCELLATION` is *close*, and is computed from the differences of its original points. A tile marks such a pair by
the sign bit of its distance.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lazyein.backends.llvm.control import Variable, counting_from, index, loop_range, loop_while, smaller
from lazyein.backends.llvm.jit import Compiled
from lazyein.backends.llvm.memory import Memory
from lazyein.backends.llvm.sinks import for_each_lane_in
from lazyein.backends.llvm.target import host
from lazyein.backends.llvm.threads import run_on_threads
from lazyein.backends.llvm.vector import Builder, Vec, fma, where
from lazyein.backends.llvm.workers import compile_worker

# Two bits may be lost. Independent points have a ratio near 1, so nearly all of their pairs pass.
MAX_CANCELLATION = 4
# A tile is walked in squares of this side, whose points stay in the L2 cache. Its lines are padded to a multiple of it.
SQUARE = 64
# The registers of features that one turn of a close pair's loop takes, so that no sum waits for itself.
REGISTERS = 4


class _Word(IntEnum):
    """The arguments. Each tensor then has an address, and the stride of its first axis."""

    NEXT_TASK = 0
    CLOSE_PAIRS = 1
    ROWS = 2
    LANES = 3
    WIDTH = 4
    BY_LANES = 5  # whether a task is a range of lanes, and not of rows
    TENSORS = 6


def finish_distances(tile: Tensor, points: list[Tensor], norms: list[Tensor], scale: Tensor, threads: int) -> int:
    """Turn −2 a·b into squared distances, and count the close pairs.

    The tile has a line for each row. `points` and `norms` are those of the lanes and of the rows, and the lanes' norms
    are padded as the lines are. Differences are multiplied by `scale`.
    """
    return _launch(_compiled(_finish, tile.dtype), [tile, *points, *norms, scale], False, threads)


def add_differences(
    tile: Tensor, points: list[Tensor], weights: Tensor, sums: Tensor, power: int, by_lanes: bool, threads: int
) -> None:
    """Add weight · (lane's point − row's point) ** power of each close pair to the sums of its lane, or of its row."""
    _launch(_compiled(_add, tile.dtype, power), [tile, *points, weights, sums], by_lanes, threads)


def clear_weights(tile: Tensor, points: list[Tensor], weights: Tensor, threads: int) -> None:
    """Give each close pair a weight of 0."""
    _launch(_compiled(_clear, tile.dtype), [tile, *points, weights], False, threads)


def _launch(compiled: tuple[Any, Compiled], tensors: list[Tensor], by_lanes: bool, threads: int) -> int:
    rows, lanes = tensors[0].shape
    words = array("q", [0, 0, rows, lanes, tensors[1].shape[1], by_lanes])
    for tensor in tensors:
        words.extend((tensor.data_ptr(), tensor.stride(0)))
    run_on_threads(compiled[0], words.buffer_info()[0], min(threads, -(-(lanes if by_lanes else rows) // SQUARE)))
    return words[_Word.CLOSE_PAIRS]


class _Tile:
    """A kernel's view of its arguments, and its loops."""

    def __init__(self, builder: Builder, dtype: torch.dtype) -> None:
        self.builder, self.dtype = builder, dtype
        self.words = Memory(builder, builder.function.args[0], torch.int64)
        self.rows, self.lanes, self.width, by_lanes = map(self._word, range(_Word.ROWS, _Word.TENSORS))
        self.by_lanes = by_lanes.ne(0)

    def _word(self, place: int) -> Vec:
        return self.words.load(index(self.builder, place))

    def line(self, tensor: int, number: Vec | int = 0) -> Memory:
        """One line of a tensor."""
        address, stride = (self._word(_Word.TENSORS + 2 * tensor + part) for part in range(2))
        return Memory.from_address(address + stride * number * self.dtype.itemsize, self.dtype)

    @contextmanager
    def runs(self) -> Iterator[tuple[Vec, Vec]]:
        """A loop over this thread's runs of SQUARE lanes. It gives the row, and the first lane."""
        builder = self.builder

        def claim() -> Vec:
            return self.words.fetch_add(index(builder, int(_Word.NEXT_TASK)), index(builder, SQUARE))

        task = Variable(claim())
        with loop_while(builder, lambda: task.get() < where(self.by_lanes, self.lanes, self.rows)):
            with loop_range(builder, 0, where(self.by_lanes, self.rows, self.lanes), SQUARE) as other:
                first_row, lane = where(self.by_lanes, other, task.get()), where(self.by_lanes, task.get(), other)
                with loop_range(builder, first_row, smaller(first_row + SQUARE, self.rows)) as row:
                    yield row, lane
            task.set(claim())

    @contextmanager
    def lanes_in(self, mask: Vec, first: Vec) -> Iterator[Vec]:
        """A loop over the lanes of a run at which the mask holds, but for the padding."""
        with for_each_lane_in(mask) as place, self.builder.if_then((first + place < self.lanes).value):
            yield first + place

    @contextmanager
    def close_pairs(self) -> Iterator[tuple[Vec, Vec]]:
        """A loop over the row and the lane of each pair that is marked."""
        with self.runs() as (row, first):
            bits = (
                self.line(0, row).load(first, SQUARE).bitcast(torch.int32 if self.dtype.itemsize == 4 else torch.int64)
            )
            with self.lanes_in(bits < 0, first) as lane:
                yield row, lane


def is_far(squares: Vec, norms: Vec) -> Vec:
    """Whether an expanded distance stands. The least term keeps out one whose products may have been subnormal."""
    limits = torch.finfo(squares.dtype)
    return fma(norms, 1 / MAX_CANCELLATION, limits.tiny / limits.eps**2) <= squares


def squared_distance(a: Memory, b: Memory, scale: Memory, width: Vec) -> Vec:
    """That of one pair, from the features of its points and the factor of each."""
    total = Variable(a.builder.const(0, a.dtype).splat(_step(a)))

    def add(differences: Vec, feature: Vec, mask: Vec | None) -> None:
        scaled = differences * scale.load(feature, differences.lanes, mask)
        total.set(fma(scaled, scaled, total.get()))

    _for_each_difference(a, b, width, add)
    return total.get().sum()


def _step(points: Memory) -> int:
    return REGISTERS * points.builder.target.vector_bytes // points.dtype.itemsize


def _for_each_difference(a: Memory, b: Memory, width: Vec, visit: Callable[[Vec, Vec, Vec | None], None]) -> None:
    """`visit` gets a vector of a − b, its first feature, and for the last vector a mask."""
    builder, step = a.builder, _step(a)

    def piece(first: Vec, mask: Vec | None) -> None:
        visit(a.load(first, step, mask) - b.load(first, step, mask), first, mask)

    whole = width & -step
    with builder.if_then((whole > 0).value), loop_range(builder, 0, whole, step) as first:
        piece(first, None)
    with builder.if_then((whole < width).value):
        piece(whole, counting_from(builder.const(0, torch.int32), step) < (width - whole).cast(torch.int32))


def _finish(tile: _Tile) -> None:
    lane_norms, row_norms, scale = map(tile.line, (3, 4, 5))
    count = Variable(index(tile.builder, 0))
    with tile.runs() as (row, first):
        line, norms = tile.line(0, row), lane_norms.load(first, SQUARE) + row_norms.load(row)
        squares = norms + line.load(first, SQUARE)
        line.store(first, squares)
        with tile.lanes_in(~is_far(squares, norms), first) as lane:
            line.store(lane, -squared_distance(tile.line(1, lane), tile.line(2, row), scale, tile.width))
            count.set(count.get() + 1)
    tile.words.fetch_add(index(tile.builder, int(_Word.CLOSE_PAIRS)), count.get())


def _add(tile: _Tile, power: int) -> None:
    with tile.close_pairs() as (row, lane):
        weight, sums = tile.line(3, row).load(lane), tile.line(4, where(tile.by_lanes, lane, row))

        def add(differences: Vec, feature: Vec, mask: Vec | None) -> None:
            factor = weight if power == 1 else differences * weight
            sums.store(feature, fma(factor, differences, sums.load(feature, differences.lanes, mask)), mask)

        _for_each_difference(tile.line(1, lane), tile.line(2, row), tile.width, add)


def _clear(tile: _Tile) -> None:
    with tile.close_pairs() as (row, lane):
        tile.line(3, row).store(lane, tile.builder.const(0, tile.dtype))


@cache
def _compiled(body: Callable[..., None], dtype: torch.dtype, *arguments: int) -> tuple[Any, Compiled]:
    return compile_worker(lambda builder: body(_Tile(builder, dtype), *arguments), host())

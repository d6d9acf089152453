"""The order of a k-d tree, found by a CPU kernel. A thread finishes a small cell while its points are in the cache."""

from __future__ import annotations

from array import array
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lazyein._progress import tracked
from lazyein.backends.llvm.control import Variable, divide, index, loop_range, loop_while, smaller
from lazyein.backends.llvm.jit import Compiled
from lazyein.backends.llvm.memory import Memory
from lazyein.backends.llvm.target import host
from lazyein.backends.llvm.threads import run_on_threads
from lazyein.backends.llvm.vector import Builder, Vec, where
from lazyein.backends.llvm.workers import compile_worker
from lazyein.backends.skipping.order import CELL, SAMPLED_POINTS

# Cells of up to this many points are split all the way by one thread. Larger ones take a launch for each level.
CACHED_LEVEL = 12
# A thread takes so many points down by one level in about 0.2 s. Python then gets to notice Ctrl-C.
MOVES_PER_LAUNCH = 2**23


def split(points: Tensor, threads: int, cell: int = CELL) -> Tensor:
    """As `skipping.order.split`."""
    batch, axes, count = points.shape
    points, top = points.mT.contiguous(), (count - 1).bit_length()
    order, mask = torch.arange(count, device="cpu").repeat(batch, 1), (1 << top) - 1
    worker, _ = _compiled(points.dtype)
    for level in tracked(range(top, min(top, CACHED_LEVEL) - 1, -1)):
        cells, last = -(-count >> level), 1 << level - 1 if level > CACHED_LEVEL else cell
        levels = max(level + 1 - last.bit_length(), 1)
        step = threads * max(MOVES_PER_LAUNCH // (levels << level), 1)
        for start in tracked(range(0, batch * cells, step)):
            stop = min(start + step, batch * cells)
            words = array("q", [start, stop, cells, 1 << level, last, count, axes, mask])
            words.extend((points.data_ptr(), order.data_ptr()))
            run_on_threads(worker, words.buffer_info()[0], min(threads, stop - start))
    return order.bitwise_and_(mask)


class _Cloud(NamedTuple):
    """Points, and their order so far. An entry of that is a point's number under the `mask`, and above it a key."""

    points: Memory
    order: Memory
    axes: Vec
    mask: Vec

    def coordinate(self, place: Vec, axis: Vec) -> Vec:
        return self.points.load((self.order.load(place) & self.mask) * self.axes + axis)

    def halve(self, start: Vec, stop: Vec, middle: Vec) -> None:
        axis = self._widest_axis(start, stop)
        with loop_range(start.builder, start, stop) as place:
            bits = self.coordinate(place, axis).cast(torch.float64).bitcast(torch.int64)
            rising = bits ^ ((bits >> 63) & torch.iinfo(torch.int64).max)
            self.order.store(place, (rising & ~self.mask) | (self.order.load(place) & self.mask))
        self._select(start, stop, middle)

    def _widest_axis(self, start: Vec, stop: Vec) -> Vec:
        builder, step = start.builder, divide(stop - start, index(start.builder, SAMPLED_POINTS))[0]
        best, widest = Variable(index(builder, 0)), Variable(builder.const(0, self.points.dtype))
        with loop_range(builder, 0, self.axes) as axis:
            values = [self.coordinate(start + step * n, axis) for n in range(SAMPLED_POINTS)]
            low = high = values[0]
            for value in values[1:]:
                low, high = smaller(value, low), where(value > high, value, high)
            best.set(where(high - low > widest.get(), axis, best.get()))
            widest.set(where(high - low > widest.get(), high - low, widest.get()))
        return best.get()

    def _select(self, start: Vec, stop: Vec, middle: Vec) -> None:
        """Quickselect, with no branch on a key. No two entries are equal, and pivots come from scrambled places."""
        builder, order, low, high, state = start.builder, self.order, Variable(start), Variable(stop), Variable(stop)
        with loop_while(builder, lambda: (low.get() < middle) & (middle < high.get())):
            first, end, drawn = low.get(), high.get(), []
            for _ in range(3):
                state.set(state.get() * 6364136223846793005 + 1442695040888963407)
                drawn.append(order.load(first + (state.get().logical_shift_right(33) * (end - first) >> 31)))
            a, b, c = drawn
            pivot = where((a < b) ^ (a < c), a, where((b < a) ^ (b < c), b, c))
            pivot, below = pivot + (state.get() >> 40 & 1), Variable(first)  # which side the pivot itself joins
            with loop_range(builder, first, end) as place:
                entry = order.load(place)
                order.store(place, order.load(below.get()))
                order.store(below.get(), entry)
                below.set(below.get() + (entry < pivot).cast(torch.int64))
            low.set(where(below.get() <= middle, below.get(), first))
            high.set(where(below.get() >= middle, below.get(), end))


@cache
def _compiled(dtype: torch.dtype) -> tuple[Any, Compiled]:
    return compile_worker(lambda builder: _write(builder, dtype), host())


def _write(builder: Builder, dtype: torch.dtype) -> None:
    words = Memory(builder, builder.function.args[0], torch.int64)
    tasks, cells, largest, last, count, axes, mask, *addresses = (words.load(index(builder, n)) for n in range(1, 10))

    def claim() -> Vec:
        return words.fetch_add(index(builder, 0), index(builder, 1))

    def memory(address: Vec, offset: Vec, dtype: torch.dtype) -> Memory:
        return Memory.from_address(address + offset * dtype.itemsize, dtype)

    task = Variable(claim())
    with loop_while(builder, lambda: task.get() < tasks):
        number, cell = divide(task.get(), cells)
        points = memory(addresses[0], number * count * axes, dtype)
        cloud = _Cloud(points, memory(addresses[1], number * count, torch.int64), axes, mask)
        size, end = Variable(largest), smaller((cell + 1) * largest, count)
        with loop_while(builder, lambda: size.get() > last):
            start, half = Variable(cell * largest), size.get() >> 1
            with loop_while(builder, lambda: start.get() + half < end):
                cloud.halve(start.get(), smaller(start.get() + size.get(), end), start.get() + half)
                start.set(start.get() + size.get())
            size.set(half)
        task.set(claim())

"""A matrix product, for processors on which torch's BLAS leaves half of each register unused.

A task copies a panel of the right factor, one vector of columns wide, into cache. Tiles of the left factor's rows then
pass over it, with their sums in registers.
"""

from __future__ import annotations

from array import array
from functools import cache
from itertools import count
from typing import Any

import torch
from torch import Tensor

from lazyein.backends.llvm.control import Variable, counting_from, divide, index, loop_range, loop_while, smaller
from lazyein.backends.llvm.jit import Compiled
from lazyein.backends.llvm.memory import Memory, Strided
from lazyein.backends.llvm.schedule import TILE
from lazyein.backends.llvm.target import Target, host
from lazyein.backends.llvm.threads import run_on_threads
from lazyein.backends.llvm.vector import Builder, Vec, fma
from lazyein.backends.llvm.workers import compile_worker

# The lines of a panel, and the rows of a task. Zen 5 ran within a tenth at half and at twice as many.
DEPTH, TASK_ROWS = 256, 80 * TILE
# A smaller product would leave too much of a vector empty, or spend its time on copying panels.
MIN_SIDE = 48
# Entries of the left factor are fetched this many rows early.
ROWS_AHEAD = 2 * TILE


def beats_blas() -> bool:
    """MKL, which torch's x86 builds use, takes AVX-512 only on Intel's processors."""
    return host().has("avx512f") and host().cpu.startswith("znver") and torch.backends.mkl.is_available()


def workspace(threads: int) -> int:
    return threads * DEPTH * _line_bytes(host())


def as_right_factor(matrix: Tensor) -> Tensor:
    """The matrix, laid out so that `matmul` need not copy it."""
    return matrix.contiguous() if beats_blas() and matrix.stride(1) != 1 else matrix


def matmul(a: Tensor, b: Tensor, threads: int, out: Tensor | None = None) -> Tensor:
    """a @ b. The entries in a line of `out` are adjacent."""
    (rows, depth), columns = a.shape, b.shape[1]
    if not beats_blas() or min(rows, depth, columns) < MIN_SIDE or a.dtype != b.dtype:
        return torch.mm(a, b, out=out)
    b, out = as_right_factor(b), a.new_empty(rows, columns) if out is None else out
    scratch = a.new_empty(workspace(threads), dtype=torch.uint8)
    words = array("q", [0, scratch.data_ptr(), rows, depth, columns])
    for tensor in (a, b, out):
        words.extend((tensor.data_ptr(), *tensor.stride()))
    run_on_threads(_compiled(host(), a.dtype)[0], words.buffer_info()[0], threads)
    return out


def _line_bytes(target: Target) -> int:
    return target.vector_bytes * target.registers // 8


class _Product:
    """The kernel. Its arguments are the next task, the next free scratch memory, the sizes and the three matrices."""

    def __init__(self, builder: Builder, dtype: torch.dtype) -> None:
        self._builder, self._lanes = builder, _line_bytes(builder.target) // dtype.itemsize
        self._words = Memory(builder, builder.function.args[0], torch.int64)
        arguments = (self._words.load(index(builder, place)) for place in count(2))
        self._panel = Memory.from_address(self._claim(1, DEPTH * _line_bytes(builder.target)), dtype)
        self._rows, self._depth, self._columns = (next(arguments) for _ in range(3))
        self._a, self._b, self._out = (
            Strided(Memory.from_address(next(arguments), dtype), [next(arguments), next(arguments)]) for _ in range(3)
        )

    def _claim(self, word: int, amount: int) -> Vec:
        return self._words.fetch_add(index(self._builder, word), index(self._builder, amount))

    def build(self) -> None:
        builder, lanes = self._builder, index(self._builder, self._lanes)
        panels, task = divide(self._columns + lanes - 1, lanes)[0], Variable(self._claim(0, 1))
        with loop_while(builder, lambda: divide(task.get(), panels)[0] * TASK_ROWS < self._rows):
            chunk, panel = divide(task.get(), panels)
            self._task(chunk * TASK_ROWS, smaller((chunk + 1) * TASK_ROWS, self._rows), panel * lanes)
            task.set(self._claim(0, 1))

    def _task(self, first_row: Vec, end_row: Vec, column: Vec) -> None:
        builder, lanes, b, out = self._builder, self._lanes, self._b, self._out
        is_live = counting_from(column.cast(torch.int32), lanes) < self._columns.cast(torch.int32)
        with loop_range(builder, 0, self._depth, DEPTH) as start:
            stop = smaller(start + DEPTH, self._depth)
            with loop_range(builder, start, stop) as k:
                self._panel.store((k - start) * lanes, b.memory.load(k * b.strides[0] + column, lanes, is_live))
            with loop_range(builder, first_row, end_row, TILE) as row:
                places = [(row + step) * out.strides[0] + column for step in range(TILE)]
                for place in places:
                    out.memory.prefetch(place, lanes)
                for step, (place, total) in enumerate(zip(places, self._sums(row, start, stop), strict=True)):
                    with builder.if_then((row + step < end_row).value):
                        out.memory.store(place, total + out.memory.load(place, lanes, is_live & (start > 0)), is_live)

    def _sums(self, row: Vec, start: Vec, stop: Vec) -> list[Vec]:
        """A tile's products with the panel. Rows past the end repeat the last."""
        a, rows = self._a, [smaller(row + step, self._rows - 1) for step in range(TILE)]
        totals = [Variable(self._builder.const(0, a.memory.dtype).splat(self._lanes)) for _ in rows]
        with loop_range(self._builder, start, stop) as k:
            a.memory.prefetch(a.offset([row + ROWS_AHEAD + (k & 7), k]), 1)  # whichever axis is adjacent
            line = self._panel.load((k - start) * self._lanes, self._lanes)
            for total, each in zip(totals, rows, strict=True):
                total.set(fma(a.memory.load(a.offset([each, k])), line, total.get()))
        return [total.get() for total in totals]


@cache
def _compiled(target: Target, dtype: torch.dtype) -> tuple[Any, Compiled]:
    return compile_worker(lambda builder: _Product(builder, dtype).build(), target)

"""A result that is too large to hold, computed block by block."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import product

import torch
from torch import Tensor

from lazyein._options import Options
from lazyein._options import options as set_options
from lazyein.formula.expr import Array
from lazyein.formula.walk import size_in_bytes
from lazyein.runtime.execution import plan_for, run, run_steps
from lazyein.runtime.memory import budget_for
from lazyein.runtime.slicing import restrict

# The allocator reuses blocks of this size. Above 32 MiB it maps fresh pages for each, which costs more than a kernel.
BLOCK_BYTES = 16 * 2**20

Slices = tuple[slice, ...]


class Stream:
    """An array's blocks, in row-major order. What they all need, such as a softmax's normalisers, is computed once.

    Of the budget, a quarter is for those shared values, half for computing a block, and a quarter for two blocks that
    are still in use. A block is a whole number of `chunks`.
    """

    def __init__(
        self,
        array: Array,
        tensors: Sequence[Tensor],
        device: torch.device,
        options: Options,
        chunks: Sequence[int] | None = None,
    ) -> None:
        budget = budget_for(options, device)
        self.shape, self._device = array.shape, device
        self.options = options._replace(max_memory=max(budget // 2, 1))
        self._sides = _block_shape(array.shape, chunks, min(BLOCK_BYTES, budget // 8) // array.dtype.itemsize)
        backend = "auto" if options.backend == "dense" else options.backend
        whole = options._replace(max_memory=size_in_bytes(array) + budget // 2, backend=backend)
        plan = plan_for((array,), tensors, device, whole)
        *shared, last = plan.steps
        values = run_steps(plan, shared, tensors, device, options._replace(max_memory=whole.max_memory))
        self._last, self._inputs = last._program[last._targets[0][1]], [values[slot] for slot in last._inputs]

    def __len__(self) -> int:
        return math.prod(-(-size // side) for size, side in zip(self.shape, self._sides, strict=True))

    def __iter__(self) -> Iterator[Slices]:
        axes = zip(self.shape, self._sides, strict=True)
        return product(
            *([slice(start, min(start + side, size)) for start in range(0, size, side)] for size, side in axes)
        )

    def block(self, slices: Slices) -> Tensor:
        parts = {axis: range(part.start, part.stop) for axis, part in zip(self._last.binds, slices, strict=False)}
        with set_options(**self.options._asdict()):  # for the evaluations that a node's own route starts
            (block,) = run(*restrict((self._last,), parts, self._inputs), self._device, self.options)
        return block if block.ndim == len(slices) else torch.view_as_complex(block)  # the plan was split into parts


def _block_shape(shape: Sequence[int], chunks: Sequence[int] | None, entries: int) -> list[int]:
    """One chunk, grown along the last axis and then the earlier ones, to at most that many entries."""
    sides = [max(min(size, chunk), 1) for size, chunk in zip(shape, chunks or [1] * len(shape), strict=True)]
    for axis in reversed(range(len(shape))):
        sides[axis] = max(min(sides[axis] * max(entries // math.prod(sides), 1), shape[axis]), 1)
        if sides[axis] < shape[axis]:
            break
    return sides

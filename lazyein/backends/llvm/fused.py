"""A nest as one compiled CPU kernel: whether it can be, what it costs, and its launch."""

from __future__ import annotations

import math
import struct
from array import array
from collections.abc import Container, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from lazyein._progress import tracked
from lazyein.backends.inputs import in_memory
from lazyein.backends.llvm.divider import with_reciprocals
from lazyein.backends.llvm.jit import Compiled, compile_module
from lazyein.backends.llvm.kernel import Header, Kernel
from lazyein.backends.llvm.primitives import PRIMITIVES
from lazyein.backends.llvm.schedule import ALIGNMENT, MAX_ROWS, lanes_for
from lazyein.backends.llvm.selecting import selection_seconds
from lazyein.backends.llvm.target import Target, host
from lazyein.backends.llvm.threads import Worker, run_on_threads
from lazyein.backends.llvm.timing import LAUNCH_SECONDS, compile_seconds, kernel_seconds
from lazyein.backends.llvm.vector import DTYPES
from lazyein.backends.nest import Nest, Refusal, require_fused_form
from lazyein.backends.template import Arguments, Template, generalise
from lazyein.backends.tiled.grid import CPU, live_fraction
from lazyein.backends.wide.widths import wide_loops, without_wide_channels
from lazyein.formula.expr import Number, Read, Source, Var, volume
from lazyein.formula.ops import OPS
from lazyein.formula.walk import postorder, size_in_bytes

# Compile time grows faster than a formula's size. At this many nodes it is some seconds.
MAX_NODES = 2000
# A reduction with fewer items than this cuts its rows into chunks, so that every thread has work. It is a constant,
# not the thread count, so that results do not depend on that.
MIN_ITEMS = 32
MIN_CHUNK_ROWS = 16 * MAX_ROWS
# Merging one place of two lists of the best takes as long as about this many rows do.
ROWS_PER_PLACE = 64
MAX_COPIES = 16
# All the lanes finish with this much of a stored matrix before any moves on, so that a mapped file is read once.
SWEEP_BYTES = 256 * 2**20
# A tight budget gets narrower vectors, which need smaller buffers.
MIN_LANES = 8
# Python regains control, and so notices Ctrl-C, after about this long.
SECONDS_PER_LAUNCH = 0.2
# A read at stored indices may wait this long if its table is larger than this. Estimates of time leave that out.
SECONDS_PER_MISS, CACHED_BYTES = 40e-9, 16 * 2**20
# Less work than this is not worth waking a thread for, or a trip to the shared counter.
SECONDS_PER_THREAD = 10e-6


@lru_cache(maxsize=512)
def _kernel(kernel_type: type[Kernel], template: Template, lanes: int) -> Kernel:
    return kernel_type(template, lanes)


@lru_cache(maxsize=512)
def _compiled(kernel: Kernel, target: Target, dense_axes: tuple[int | None, ...]) -> tuple[Any, Compiled]:
    # Building a module keeps state in the kernel's sink, so each build has a kernel of its own.
    module = type(kernel)(kernel.template, kernel.schedule.lanes).module(target, dense_axes)
    code = compile_module(module, target)
    return Worker(code.address("worker")), code


def _has_spelling(op: str) -> bool:
    return op in PRIMITIVES or op == "cast" or OPS[op].expand is not None


class Fused:
    """Runs a nest in a kernel that is compiled on first use."""

    strategy = "fused"
    _kernel_type = Kernel
    _ready: tuple[Any, Any] = (None, None)  # the strides of the last inputs, and the code for them

    def __init__(self, nest: Nest, device: torch.device, budget: int, threads: int) -> None:
        if device.type != "cpu":
            raise Refusal(f"the inputs are on {device}")
        require_fused_form(nest, MAX_NODES, DTYPES, _has_spelling, Kernel.sinks)
        self._target, self._threads = host(), threads
        self._kernel, arguments = self._kernel_for(nest, wide_loops(nest), budget)
        if self._kernel.schedule.scratch_bytes > budget // 2:
            nest = without_wide_channels(nest)
            self._kernel, arguments = self._kernel_for(nest, (), budget)
        self._nest, self._sources, lanes = nest, arguments.sources, self._kernel.schedule.lanes
        self._parameters = [_as_word(value) for value in arguments.parameters]
        fraction = live_fraction(nest, {nest.lane: lanes, nest.row: MAX_ROWS // 4})
        self._work = kernel_seconds(nest, self._kernel.schedule, self._target) * fraction + selection_seconds(nest)
        self._shapes = nest.kind.shapes
        self._dtypes = [dtype for _, dtype in self._kernel.sink.results]
        self.compile_seconds = compile_seconds(nest)
        self.flops = round(nest.operations * fraction)
        self._divide_work(budget)
        self.summary = f"an LLVM kernel of {lanes} lanes, on {self._threads} thread{'s' * (self._threads > 1)}"
        if fraction < 1:
            self.summary += f"; the mask skips {1 - fraction:.0%}"

    def _kernel_for(self, nest: Nest, sized: Container[Var], budget: int) -> tuple[Kernel, Arguments]:
        template, arguments = generalise(nest, sized)
        template = with_reciprocals(template, self._target)
        lanes = self._lanes_for(nest)
        while lanes > MIN_LANES and _kernel(self._kernel_type, template, lanes).schedule.scratch_bytes > budget // 2:
            lanes //= 2
        return _kernel(self._kernel_type, template, lanes), arguments

    def _lanes_for(self, nest: Nest) -> int:
        return lanes_for(nest, self._target)

    def _rows_in_a_chunk(self, vectors: int, affordable: int) -> int:
        nest = self._nest
        if not nest.kind.folds_rows:
            return MIN_CHUNK_ROWS if nest.kind.adds_anywhere else MAX_ROWS
        swept = _bytes_swept(nest) // SWEEP_BYTES
        wanted = max(MIN_ITEMS // vectors, int(self._work / vectors / SECONDS_PER_LAUNCH), swept, 1)
        return max(
            -(-nest.row.size // min(wanted, affordable)), MIN_CHUNK_ROWS, ROWS_PER_PLACE * volume(nest.kind.whole)
        )

    def _divide_work(self, budget: int) -> None:
        nest, kind, schedule = self._nest, self._nest.kind, self._kernel.schedule
        vectors = volume(nest.outer) * -(-nest.lane.size // schedule.lanes)
        part_bytes = sum(
            math.prod(shape) * dtype.itemsize for shape, dtype in zip(self._shapes, self._dtypes, strict=True)
        )
        affordable = max(1, budget // 2 // max(4 * part_bytes, 1))
        self._chunk_rows = self._rows_in_a_chunk(vectors, affordable)
        self._chunks = -(-nest.row.size // self._chunk_rows)
        self._items = vectors * self._chunks
        self._parts = self._chunks if kind.folds_rows else 1
        per_item = max(self._work / self._items, 1e-9)
        self._task_items = math.ceil(SECONDS_PER_THREAD / per_item)
        self._threads = max(1, min(self._threads, -(-self._items // self._task_items)))
        self._threads = max(1, min(self._threads, budget // 2 // max(schedule.scratch_bytes, 1)))
        at_worst = per_item + SECONDS_PER_MISS * _scattered_reads(nest) / self._items
        self._launch_items = max(int(SECONDS_PER_LAUNCH / at_worst), self._task_items) * self._threads
        if kind.adds_anywhere:
            # No two tasks of a launch share a copy, and which items go to which copy does not depend on timing.
            self._parts = max(1, min(MAX_COPIES, affordable, self._items, nest.operations // (8 * part_bytes)))
            self._task_items = max(1, min(-(-self._items // self._parts), int(SECONDS_PER_LAUNCH / 4 / at_worst)))
            self._launch_items = self._task_items * self._parts
        results = 0 if kind.adds_anywhere else size_in_bytes(*nest.outputs)
        copies = self._parts * (kind.merge_copies if self._parts > 1 or kind.adds_anywhere else 1)
        self.workspace = self._threads * schedule.scratch_bytes + ALIGNMENT + copies * part_bytes - results
        self.seconds = LAUNCH_SECONDS * (1 + self._parts // 2) + self._work / self._threads

    def _launches(self) -> Sequence[range]:
        """The items of each launch."""
        return in_pieces(range(self._items), self._launch_items)

    def run(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return self._join(self._launch(tensors, self._launches())[0])

    def _launch(
        self, tensors: Sequence[Tensor], launches: Sequence[range], amplifies: bool = True
    ) -> tuple[Sequence[Tensor], int]:
        """What the kernel writes, and its count of rows. If its gains may have made a sum overflow, it starts again."""
        inputs = [in_memory(tensors[source.slot], source) for source in self._sources]
        strides = tuple([tensor.stride() for tensor in inputs])
        if strides != (ready := self._ready)[0]:
            ready = self._ready = strides, _compiled(self._kernel, self._target, _dense_axes(strides, self._sources))
        worker, _ = ready[1]  # whose code stays alive in `ready`
        leading = (self._parts,) if self._parts > 1 else ()
        parts = [self._kernel.sink.allocate((*leading, *s), t) for s, t in zip(self._shapes, self._dtypes, strict=True)]
        scratch = torch.empty(self._threads * self._kernel.schedule.scratch_bytes, dtype=torch.uint8, device=CPU)
        words = array("q", [0, 0, self._task_items, 0, self._chunk_rows, self._chunks, self._parts, amplifies, 0, 0])
        words.extend(self._parameters)
        for tensor, steps in zip(inputs, strides, strict=True):
            words.extend((tensor.data_ptr(), *steps))
        for part in parts:
            words.extend((part.data_ptr(), *(() if leading else (0,)), *part.stride()))
        for items in tracked(launches):
            words[Header.NEXT_ITEM], words[Header.END_ITEM] = items.start, items.stop
            words[Header.NEXT_SCRATCH] = scratch.data_ptr()
            run_on_threads(worker, words.buffer_info()[0], self._threads)
            if amplifies and words[Header.OVERFLOWED]:
                parts.clear()
                return self._launch(tensors, launches, amplifies=False)
        return parts, words[Header.VISITED]

    def _join(self, parts: Sequence[Tensor]) -> Sequence[Tensor]:
        kind = self._nest.kind
        return kind.finish(kind.merged(parts) if self._parts > 1 else parts)

    def code(self) -> str:
        ranks = [len(source.shape) for source in self._kernel.template.inputs]
        kernel = self._kernel_type(self._kernel.template, self._kernel.schedule.lanes)
        return str(kernel.module(self._target, [rank - 1 if rank else None for rank in ranks]))


def in_pieces(items: range, size: int) -> list[range]:
    return [items[first : first + size] for first in range(0, len(items), size)]


def _bytes_swept(nest: Nest) -> int:
    """The size of the matrices of which each vector of lanes reads a little from every row."""
    reads = (node for node in postorder(nest.outputs) if isinstance(node, Read) and nest.row in node.free)
    return size_in_bytes(*{read.source for read in reads if nest.lane in read.args[-1].free})


def _scattered_reads(nest: Nest) -> int:
    """How often a table that outgrows the cache is read at a stored index."""
    reads = (x for x in postorder(nest.outputs) if isinstance(x, Read) and size_in_bytes(x.source) > CACHED_BYTES)
    places = {(read.source, index) for read in reads for index in read.args}
    return sum(volume(index.free) for _, index in places if any(isinstance(x, Read) for x in postorder([index])))


def _as_word(value: Number) -> int:
    return struct.unpack("q", struct.pack("d", value))[0] if isinstance(value, float) else int(value.real)


def _dense_axes(strides: Sequence[Sequence[int]], sources: Sequence[Source]) -> tuple[int | None, ...]:
    """For each input, the longest axis whose stride is 1."""
    dense = ([axis for axis, stride in enumerate(each) if stride == 1] for each in strides)
    return tuple(max(axes, key=x.shape.__getitem__, default=None) for axes, x in zip(dense, sources, strict=True))

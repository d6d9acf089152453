"""A nest as GPU kernels: whether it can be, what it costs, and its launch."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lazyein.backends.inputs import in_memory
from lazyein.backends.kinds import Reduction
from lazyein.backends.nest import Nest, Refusal, require_fused_form
from lazyein.backends.template import Template, generalise
from lazyein.backends.tiled.grid import live_fraction
from lazyein.backends.triton import autotune, compilation, timing
from lazyein.backends.triton.code import TYPE_NAMES
from lazyein.backends.triton.interior import with_interior
from lazyein.backends.triton.kernel import SINKS, Stage, Variant, make_sink, needs_repair, schedule_of, source
from lazyein.backends.triton.memory import PACK
from lazyein.backends.triton.primitives import has_spelling
from lazyein.backends.triton.scatter import limb_bits
from lazyein.backends.triton.softmax import with_signs_shown
from lazyein.backends.triton.tiling import (
    Tiles,
    alternatives,
    choose_tiles,
    interpreted_tiles,
    is_large,
    suits_row_by_row,
)
from lazyein.formula.expr import INDEX_TYPE, Reduce, volume
from lazyein.formula.ranges import within
from lazyein.formula.reductions import REDUCTIONS
from lazyein.formula.walk import postorder, size_in_bytes

# A kernel holds two copies of its block, and Triton takes some seconds to compile this many nodes.
MAX_NODES = 1000
# Each lane's best rows stay in registers. Longer lists are left to torch.
MAX_TOP_K = 128
# Rows are cut into chunks until there are this many programs: several for each multiprocessor of a large GPU. It is
# a constant so that results do not depend on the card. The interpreter runs programs one after another.
MIN_PROGRAMS, INTERPRETED_PROGRAMS = 1024, 2
# With many channels, a program fills much of a multiprocessor, and its chunk is costly to merge.
MIN_WIDE_PROGRAMS = 256
# A chunk of a reduction has at least this many rows, so that merging chunks is slight beside computing them.
MIN_CHUNK_ROWS = 128
# Indices and offsets are 32-bit if they all stay below this, which leaves room for a padded tile or chunk.
NARROW_LIMIT = 2**30
MAX_PROGRAMS = 2**31 - 1

# Why each template's kernel failed, for as long as the process lives.
_failures: dict[Template, str] = {}
# What intrinsics.py reduces along an axis of a tile. That module imports Triton, which planning does without.
TILE_REDUCTIONS = ("sum", "prod", "amax", "amin", "peak")


def _check_fusable(nest: Nest) -> None:
    require_fused_form(nest, MAX_NODES, TYPE_NAMES, has_spelling, SINKS)
    for node in postorder(nest.outputs):
        if isinstance(node, Reduce) and (REDUCTIONS[node.kind].value or node.kind) not in TILE_REDUCTIONS:
            raise Refusal(f"{node.kind} has no fused form")
    if volume(nest.kind.whole) > MAX_TOP_K:
        raise Refusal(f"kernels find at most the top {MAX_TOP_K}")
    if nest.kind.adds_anywhere and not (nest.outputs[0].dtype.is_floating_point and limb_bits(nest)):
        raise Refusal("kernels scatter only floating-point values, and at most 2⁴⁶ of them")


def _has_narrow_indices(nest: Nest) -> bool:
    nodes = list(postorder(nest.outputs))
    indices = [node for node in nodes if node.index_only and node.dtype == INDEX_TYPE]
    indices += [var for node in nodes for var in node.binds]
    return all(within(node, -NARROW_LIMIT, NARROW_LIMIT) for node in indices)


class Fused:
    """Runs a nest in kernels that are compiled on first use. `run` raises a KernelError if that fails."""

    strategy = "fused"

    def __init__(self, nest: Nest, device: torch.device, budget: int) -> None:
        compilation.check_device(device)
        _check_fusable(nest)
        # The faster forms of a kernel take longer to compile, so only large reductions get them.
        is_tuned = isinstance(nest.kind, Reduction) and is_large(nest)
        self._template, self._arguments = generalise(
            (with_interior(nest) if is_tuned else nest).rewritten(with_signs_shown)
        )
        if self.failure is not None:
            raise Refusal(self.failure)
        self._nest, self._device, self._is_narrow = nest, device, _has_narrow_indices(nest)
        self._parameters = [int(value) if isinstance(value, bool) else value for value in self._arguments.parameters]
        # Strides that follow from the sizes which the kernel is specialised on anyway.
        sizes = (var.size for node in postorder(self._template.nest.outputs) for var in node.binds)
        self._known_strides = {0, 1, *sizes}
        bits = limb_bits(nest) if nest.kind.adds_anywhere else 0
        self._sink = make_sink(nest, limb_bits=bits)
        self._stages = _choose_stages(nest, Stage(self._template, "main", bits), is_tuned)
        stages = self._stages["ieee"]
        self._main = _main_of(stages)
        if schedule_of(self._main).widens_for_float32_products:
            compilation.check_widened_products(device)
        self._divide_work(budget)
        self._choose_copies(budget)

        tiles = stages[self._main]
        fraction = live_fraction(nest, {nest.lane: tiles.lanes, nest.row: tiles.rows})
        finishing = self._sink.temporaries * len(self._sink.buffers) if self._is_finished_by_torch else 0
        self.seconds = timing.kernel_seconds(nest) * fraction
        self.seconds += timing.LAUNCH_SECONDS * len(stages) + timing.FINISH_SECONDS * finishing
        self.compile_seconds = timing.COMPILE_SECONDS * len(stages)
        self.flops = round(nest.operations * fraction)
        self.summary = f"a Triton kernel in tiles of {tiles.lanes} × {tiles.rows}"
        if schedule_of(self._main).products:
            self.summary += ", with matrix products"
        if self._main.is_row_by_row:
            self.summary += ", row by row"
        if nest.kind.folds_rows and self._chunks > 1:
            self.summary += f", split into {self._chunks} chunks of rows"
        if fraction < 1:
            self.summary += f"; the mask skips {1 - fraction:.0%}"

    @property
    def failure(self) -> str | None:
        """Why a kernel of this form could not be compiled, if one could not."""
        return _failures.get(self._template) if _failures else None

    def _divide_work(self, budget: int) -> None:
        nest, sink = self._nest, self._sink
        every = [each for stages in self._stages.values() for each in stages.items()]
        size = size_in_bytes(*sink.buffers)
        programs = INTERPRETED_PROGRAMS if compilation.is_interpreted() else MIN_PROGRAMS
        if schedule_of(self._main).widths:
            programs = min(programs, MIN_WIDE_PROGRAMS)
        chunks = max(1, programs // self._programs_per_chunk(self._main, self._stages["ieee"][self._main]))
        if nest.kind.folds_rows:
            affordable = budget // ((2 + sink.temporaries) * size)
            chunks = max(1, min(chunks, affordable, nest.row.size // MIN_CHUNK_ROWS))
        step = max(tiles.rows for _, tiles in every)
        self._chunk_rows = -(-nest.row.size // (chunks * step)) * step
        while 0 < nest.row.size % self._chunk_rows < volume(nest.kind.whole):
            self._chunk_rows += step  # every chunk must fill a list
        self._chunks = -(-nest.row.size // self._chunk_rows)
        if any(self._programs_per_chunk(*each) * self._chunks > MAX_PROGRAMS for each in every):
            raise Refusal("the batch is too large for one launch")
        self._leading = (self._chunks,) if nest.kind.folds_rows else ()
        self._is_finished_by_torch = nest.kind.adds_anywhere or bool(nest.kind.whole) or self._leading > (1,)
        self.workspace = size * math.prod(self._leading)
        if self._is_finished_by_torch:
            self.workspace *= 1 + sink.temporaries
        else:
            self.workspace -= size_in_bytes(*nest.outputs)

    def _choose_copies(self, budget: int) -> None:
        """The inputs that are worth a transposed copy, and have room for one."""
        self._transposed = set()
        for place in sorted(schedule_of(self._main).transposed_slots):
            array = self._arguments.sources[place]
            size = size_in_bytes(array)
            if array.shape[-2] <= self._nest.lane.size and self.workspace + size <= budget:
                self._transposed.add(place)
                self.workspace += size

    def _programs_per_chunk(self, stage: Stage, tiles: Tiles) -> int:
        widths = {self._nest.lane: tiles.lanes, **schedule_of(stage).widths}
        return volume(self._nest.outer) * math.prod(-(-var.size // width) for var, width in widths.items())

    def run(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        inputs = [in_memory(tensors[source.slot], source) for source in self._arguments.sources]
        for place in self._transposed:
            inputs[place] = inputs[place].mT.contiguous().mT
        try:
            return self._sink.finish(self._fill(inputs, self._main_tiles(inputs)))
        except compilation.KernelError as error:
            _failures[self._template] = str(error)
            raise

    def _main_tiles(self, inputs: Sequence[Tensor]) -> Tiles:
        stages = self._stages[_precision()]
        tiles = stages[main := _main_of(stages)]
        if not autotune.is_enabled():
            return tiles
        magnitudes = tuple(var.size.bit_length() for var in (self._nest.lane, self._nest.row, *self._nest.outer))
        key = main, tiles, magnitudes, self._device, _precision()
        candidates = alternatives(tiles, schedule_of(main))
        return autotune.best_tiles(key, candidates, partial(self._fill, inputs), self._device)

    def _fill(self, inputs: Sequence[Tensor], main_tiles: Tiles) -> list[Tensor]:
        """The sink's buffers, as the kernels leave them."""
        allocate = torch.zeros if self._nest.kind.adds_anywhere else torch.empty
        buffers = [allocate((*self._leading, *b.shape), dtype=b.dtype, device=self._device) for b in self._sink.buffers]
        operands = [*inputs, *buffers]
        strides = tuple(tuple(s if s in self._known_strides else None for s in x.stride()) for x in operands)
        arguments: list[Any] = [self._chunk_rows, *self._parameters]
        for tensor in operands:
            arguments += [tensor, *(stride for stride in tensor.stride() if stride not in self._known_strides)]
        is_narrow = self._is_narrow and all(map(_has_narrow_offsets, operands))
        stages = self._stages[_precision()]
        for stage, tiles in (stages | {_main_of(stages): main_tiles}).items():
            variant = Variant(tiles, strides, torch.int32 if is_narrow else INDEX_TYPE, _precision())
            if stage.is_row_by_row:
                variant = variant._replace(packed=frozenset(n for n, x in enumerate(inputs) if self._is_packed(x)))
            programs = self._programs_per_chunk(stage, tiles) * self._chunks
            compilation.launch(stage, variant, programs, arguments, self._device)
        return buffers

    def _is_packed(self, tensor: Tensor) -> bool:
        strides = (stride for stride in tensor.stride() if stride not in self._known_strides)
        is_aligned = tensor.data_ptr() % (PACK * tensor.itemsize) == 0 and all(s % PACK == 0 for s in strides)
        return is_aligned and tensor.dtype == torch.float32 and tensor.is_contiguous()

    def code(self) -> str:
        """The source of each kernel, for inputs of any strides."""
        ranks = [len(source.shape) for source in self._template.inputs]
        ranks += [len(self._leading) + len(buffer.shape) for buffer in self._sink.buffers]
        settings = tuple((None,) * rank for rank in ranks), torch.int32 if self._is_narrow else INDEX_TYPE, _precision()
        stages = self._stages[_precision()]
        return "\n\n".join(source(stage, Variant(tiles, *settings)) for stage, tiles in stages.items())


def _choose_stages(nest: Nest, main: Stage, is_tuned: bool) -> dict[str, dict[Stage, Tiles]]:
    """For each precision of float32 products, which may change between runs: the kernels in order, with their tiles."""
    choose = interpreted_tiles if compilation.is_interpreted() else choose_tiles

    def around(stage: Stage) -> dict[Stage, Tiles]:
        stages = [main._replace(role="measure"), stage] if main.limb_bits else [stage]
        stages += [main._replace(role="repair")] * needs_repair(stage)
        return {each: choose(nest, schedule_of(each)) for each in stages}

    by_row, products = main._replace(is_row_by_row=True), schedule_of(main).products.values()
    has_tensor_cores = any(product.dtype != torch.float32 for product in products)
    is_by_row = is_tuned and not has_tensor_cores and suits_row_by_row(nest, schedule_of(by_row))
    exact = around(by_row if is_by_row else main)
    return {"ieee": exact, "tf32": around(main) if is_by_row and products else exact}


def _main_of(stages: Iterable[Stage]) -> Stage:
    return next(stage for stage in stages if stage.role == "main")


def _precision() -> str:
    """What torch's own float32 matrix products may use on CUDA."""
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"


def _has_narrow_offsets(tensor: Tensor) -> bool:
    if tensor.is_contiguous():
        return tensor.numel() < NARROW_LIMIT
    return sum(size * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)) < NARROW_LIMIT

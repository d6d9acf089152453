"""A whole kernel as Triton source.

Each program takes one tile of lanes over one chunk of rows, at one place in the batch. It works through the chunk in
runs of blocks that the mask leaves, without padding, and then through a last, ragged block if there is one. Runs that
lie wholly inside the mask may have a loop of their own, which does not evaluate it.

The arguments are the rows in a chunk, the template's parameters, and then each tensor and its unknown strides.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import torch

from lazyein.backends.kinds import Kind, Reduction, Scattering, Selection
from lazyein.backends.nest import Nest
from lazyein.backends.template import BLOCK_ENDS, Template
from lazyein.backends.triton.code import TYPE_NAMES, Axis, Code, Value, Variable
from lazyein.backends.triton.emitter import Emitter, Point
from lazyein.backends.triton.interior import Interior
from lazyein.backends.triton.memory import PACK, Strided
from lazyein.backends.triton.repair import without_drops
from lazyein.backends.triton.scatter import Add, Measure
from lazyein.backends.triton.schedule import Schedule
from lazyein.backends.triton.sinks import Accumulate, Sink, Store
from lazyein.backends.triton.tiling import Tiles
from lazyein.backends.triton.topk import Select
from lazyein.formula.expr import INDEX_TYPE, TRUE, Expr, Var

# The most blocks in a run. A run is summed in float32, and one warp tests the mask on all its blocks at once.
RUN_BLOCKS = 32

HEADER = """\
import triton
import triton.language as tl
from triton.language.extra import libdevice

from lazyein.backends.triton import intrinsics

"""

# For each axis of a tensor: its stride if the kernel is specialised on that, or else None.
Strides = tuple[int | None, ...]


class Stage(NamedTuple):
    """One of the kernels that a template takes."""

    template: Template
    # "main"; "measure", which precedes it in a scatter; or "repair", which redoes the tiles that came out as NaN from
    # an optimistic product, or for want of a `drop_nan`.
    role: str = "main"
    limb_bits: int = 0
    is_row_by_row: bool = False


class Variant(NamedTuple):
    """All else that a kernel's source depends on."""

    tiles: Tiles
    strides: tuple[Strides, ...]  # of the inputs, then of the sink's buffers
    index_type: torch.dtype
    precision: str
    packed: frozenset[int] = frozenset()  # the inputs, by place, whose memory comes in whole packs


SINKS: dict[type[Kind], type[Sink]] = {Kind: Store, Reduction: Accumulate, Selection: Select, Scattering: Add}


def make_sink(nest: Nest, role: str = "main", limb_bits: int = 0) -> Sink:
    if limb_bits:
        return (Measure if role == "measure" else Add)(nest, limb_bits)
    return SINKS[type(nest.kind)](nest)


def _nest_of(stage: Stage) -> Nest:
    return without_drops(stage.template.nest) if stage.role == "main" else stage.template.nest


@lru_cache(maxsize=512)
def schedule_of(stage: Stage) -> Schedule:
    nest = _nest_of(stage)
    roots = make_sink(nest, stage.role, stage.limb_bits).roots
    return Schedule(nest, roots, careful=stage.role == "repair", is_row_by_row=stage.is_row_by_row)


def needs_repair(main: Stage) -> bool:
    return schedule_of(main).is_optimistic or _nest_of(main).outputs != main.template.nest.outputs


def source(stage: Stage, variant: Variant) -> str:
    """A module that defines `kernel`."""
    return _Kernel(stage, variant).text()


class _Kernel:
    def __init__(self, stage: Stage, variant: Variant) -> None:
        template = stage.template
        self._stage, self._nest, self._tiles = stage, _nest_of(stage), variant.tiles
        self._code, self._index_type = Code(), variant.index_type
        self._sink = make_sink(self._nest, stage.role, stage.limb_bits)
        pairs = self._nest.pairs
        self._interior = pairs if isinstance(pairs, Interior) and stage.role == "main" else None
        self._arguments: list[str] = []
        self._unspecialised: list[str] = []

        self._chunk_rows = self._scalar("chunk_rows", INDEX_TYPE, specialise=False)
        sizes = dict(template.extents).values()
        symbols = {
            parameter: self._scalar(f"p{place}", parameter.dtype, specialise=parameter in sizes)
            for place, parameter in enumerate(template.parameters)
        }
        tensors = [(f"in{place}", source.dtype) for place, source in enumerate(template.inputs)]
        tensors += [(f"out{place}", buffer.dtype) for place, buffer in enumerate(self._sink.buffers)]
        strided = [self._tensor(*tensor, strides) for tensor, strides in zip(tensors, variant.strides, strict=True)]
        inputs, self._outputs = strided[: len(template.inputs)], strided[len(template.inputs) :]
        if stage.is_row_by_row and variant.tiles.rows % PACK == 0:
            inputs = [replace(each, is_packed=place in variant.packed) for place, each in enumerate(inputs)]
        extents = {var: symbols[size] for var, size in template.extents}
        schedule = schedule_of(stage)
        self._emit = Emitter(self._code, schedule, inputs, symbols, extents, self._index_type, variant.precision)

    def _scalar(self, name: str, dtype: torch.dtype, specialise: bool) -> Value:
        """Triton specialises on whether an integer is 1 or a multiple of 16, which lets it vectorise ragged loads."""
        dtype = self._index_type if dtype == INDEX_TYPE else dtype
        passed = dtype if dtype.itemsize >= 4 else torch.int32
        self._arguments.append(name if specialise else f"{name}: {TYPE_NAMES[passed]}")
        if not specialise:
            self._unspecialised.append(name)
        return self._code.cast(self._code.let(f"tl.full((), {name}, {TYPE_NAMES[passed]})", passed), dtype)

    def _tensor(self, name: str, dtype: torch.dtype, known: Strides) -> Strided:
        strides = [f"{name}_stride{axis}" if stride is None else stride for axis, stride in enumerate(known)]
        self._arguments += [name, *(stride for stride in strides if isinstance(stride, str))]
        return Strided(self._code, name, dtype, strides, self._index_type)

    def text(self) -> str:
        point, chunk = self._locate()
        if self._stage.role == "repair":
            assert isinstance(self._sink, Accumulate)
            with self._code.block(f"if ~{self._sink.has_nan(self._emit, point, self._outputs, chunk)}"):
                self._code.statement("return")
        with self._sink.program(self._emit, point, self._outputs, chunk):
            self._rows(point, chunk)
        decorator = f"@triton.jit(do_not_specialize={self._unspecialised})"
        body = (f"    {line}" for line in self._code.lines)
        return "\n".join([HEADER, decorator, f"def kernel({', '.join(self._arguments)}):", *body, ""])

    def _locate(self) -> tuple[Point, Value]:
        """This program's lanes, channels and place in the batch, and its chunk."""
        code, emit, nest = self._code, self._emit, self._nest
        rest = code.let(f"tl.program_id(0).to({TYPE_NAMES[self._index_type]})", self._index_type)

        def take(var: Var, width: int) -> Value:
            nonlocal rest
            if 0 < var.size <= width:  # A tile is then loaded once for a channel and a sum over features.
                return emit.index(0)
            count = code.map("({0} + {1} - 1) // {1}", emit.extent(var), emit.index(width))
            number, rest = code.map("{} % {}", rest, count), code.map("{} // {}", rest, count)
            return number

        widths = {nest.lane: self._tiles.lanes, **emit.schedule.widths, **dict.fromkeys(reversed(nest.outer), 1)}
        numbers = {var: take(var, width) for var, width in widths.items()}
        self._first_lane = code.map(f"{{}} * {self._tiles.lanes}", numbers[nest.lane])
        return {var: emit.tile(var, numbers[var], width) for var, width in widths.items()}, rest

    def _rows(self, point: Point, chunk: Value) -> None:
        code, emit, row, width = self._code, self._emit, self._nest.row, self._tiles.rows
        start = code.map("{} * {}", chunk, self._chunk_rows)
        stop = code.map("tl.minimum({} + {}, {})", start, self._chunk_rows, emit.extent(row))
        first, end = (code.map(f"{{}} // {width}", place) for place in (start, stop))

        def block(number: Value, is_whole: bool, facts: Mapping[Expr, bool]) -> None:
            self._sink.block({**point, row: emit.begin_block(number, width, is_whole, facts)})

        def walk(start: Value, stop: Value, facts: Mapping[Expr, bool]) -> None:
            with code.loop(start, stop, self._index_type) as number:
                block(number, True, facts)

        with self._runs(point, first, end) as ((low, high), is_inside), self._sink.run():
            if self._interior is not None and is_inside is not None:
                middle = code.map("tl.where({}, {}, {})", is_inside, high, low)
                walk(low, middle, self._interior.facts(row))
                low = middle
            walk(low, high, {})
        if width > 1:
            with code.block(f"if {stop} % {width} != 0"), self._sink.run():
                block(code.pin(end.text, end.dtype), False, {})

    @contextmanager
    def _runs(self, point: Point, first: Value, end: Value) -> Iterator[tuple[tuple[Value, Value], Value | None]]:
        """A loop over ranges of live blocks, and whether each lies in the mask's interior."""
        code, is_inside = self._code, None
        place = Variable(code, first)
        with code.block(f"while {place} < {end}"):
            start = place.get()
            stop = code.map(f"tl.minimum({{}} + {RUN_BLOCKS}, {{}})", start, end)
            if self._stage.template.is_live is not TRUE or self._interior is not None:
                axis = Axis(0, RUN_BLOCKS)
                blocks = code.map("{} + {}", code.let(f"tl.arange(0, {RUN_BLOCKS})", torch.int32, [axis]), start)

                def first_that(holds: Value, limit: Value = stop) -> Value:
                    return code.reduce(
                        "amin", code.map("tl.where({0} & ({1} < {2}), {1}, {2})", holds, blocks, limit), axis
                    )

                alike = self._of_blocks(self._stage.template.is_live, point, blocks)
                start = first_that(alike)
                if self._interior is not None:
                    inside = self._of_blocks(self._interior.is_inside, point, blocks)
                    is_inside = code.map(
                        "{} == {}", first_that(code.map("{} & {}", alike, inside)), start, dtype=torch.bool
                    )
                    alike = code.map("{} & ~({} ^ {})", alike, inside, is_inside)
                stop = first_that(code.map("~{} & ({} > {})", alike, blocks, start, dtype=torch.bool))
            yield (start, stop), is_inside
            place.set(stop)

    def _of_blocks(self, condition: Expr, point: Point, blocks: Value) -> Value:
        """A formula of a block's first and last lane and row, for each of the blocks."""
        code, (lanes, rows) = self._code, self._tiles[:2]
        last_lane = code.map(
            f"tl.minimum({{}} + {lanes}, {{}}) - 1", self._first_lane, self._emit.extent(self._nest.lane)
        )
        first_rows = code.map(f"{{}} * {rows}", code.cast(blocks, INDEX_TYPE))
        ends = self._first_lane, last_lane, first_rows, code.map(f"{{}} + {rows - 1}", first_rows)
        return self._emit.value(condition, {**point, **dict(zip(BLOCK_ENDS, ends, strict=True))})

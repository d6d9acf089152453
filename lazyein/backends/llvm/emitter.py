"""Formulas as vector instructions."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from llvmlite import ir

from lazyein.backends.llvm.control import Variable, index, loop_range, smaller
from lazyein.backends.llvm.divider import newton_forms
from lazyein.backends.llvm.memory import Memory, Strided
from lazyein.backends.llvm.primitives import PRIMITIVES
from lazyein.backends.llvm.schedule import ROWS_AHEAD, Schedule, is_unrolled
from lazyein.backends.llvm.transposing import SIDE, copy_transposed, reads_across
from lazyein.backends.llvm.vector import Builder, Vec, fma
from lazyein.backends.template import Symbol
from lazyein.formula.checks import in_range
from lazyein.formula.expr import INDEX_TYPE, Apply, Const, Expr, Read, Reduce, Var
from lazyein.formula.ops import OPS
from lazyein.formula.ranges import linear
from lazyein.formula.reductions import REDUCTIONS, is_float_sum, start_of
from lazyein.formula.rounding import INNER_BLOCK, factors_of, is_distance, sum_blocks
from lazyein.formula.walk import postorder

# Rows are fetched this many tiles early. With 128 features that were in no cache, it doubled the speed on Zen 3.
TILES_AHEAD = 2
# A processor follows no stride beyond a page. This halves the time of a stored matrix's column sums, as 24 rows do.
ROWS_FETCHED_AHEAD = 64

# The value of each variable. The lane's is a vector; all others are scalars.
Point = Mapping[Var, Vec]
# Where the current block of rows starts.
FIRST_ROW = Symbol("first row", 0, INDEX_TYPE)


class Emitter:
    """Emits each value once for each point, and reads it from its buffer if a stage has computed it.

    Attributes:
        first_lane, live_lanes: Where this vector of lanes starts, and which of them exist. The rest repeat the last.
        rows: The start and stop of the current block.
        listed_rows: If a block's rows are scattered, their numbers. The row of a point is then a place in this list.
        faster_forms: For some roots and reciprocals, a function of the last operand that takes the primitive's place.
        fuses_squares: Whether a + x² may be rounded once, as in no other kernel.
        overflowed: A word to set if the launch has to be repeated without gains.
        visited: A word that counts rows.
    """

    first_lane: Vec
    live_lanes: Vec
    rows: tuple[Vec, Vec]
    listed_rows: Memory | None = None
    fuses_squares = False
    overflowed: Memory
    visited: Memory

    def __init__(
        self,
        builder: Builder,
        schedule: Schedule,
        scratch: ir.Value,
        inputs: Sequence[Strided],
        symbols: Mapping[Expr, Vec],
        extents: Mapping[Var, Vec],
    ) -> None:
        self.builder, self.schedule, self.nest = builder, schedule, schedule.nest
        self._scratch, self._inputs, self._symbols, self.extents = scratch, inputs, symbols, extents
        self._known: ChainMap[Any, Vec] = ChainMap()
        self._filling: Expr | None = None
        self._is_in_block = True
        self.faster_forms = newton_forms(self.nest, schedule.lanes, builder.target)

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Values emitted inside are forgotten afterwards, as they must be after a loop or a branch."""
        self._known = self._known.new_child()
        yield
        self._known = self._known.parents

    @contextmanager
    def outside_a_block(self) -> Iterator[None]:
        """A scope in which no buffer holds what depends on the row."""
        self._is_in_block = False
        with self.scope():
            yield
        self._is_in_block = True

    def range_of(self, var: Var) -> tuple[Vec, Vec]:
        if var is self.nest.row:
            return self.rows
        return index(self.builder, 0), self.extents[var] if var in self.extents else index(self.builder, var.size)

    @contextmanager
    def loops(self, variables: Sequence[Var], point: Point, steps: Mapping[Any, int] | None = None) -> Iterator[Point]:
        """Nested loops over the variables."""
        inner = dict(point)
        with ExitStack() as stack:
            for var in variables:
                step = (steps or {}).get(var, 1)
                if 0 < var.size <= step:
                    inner[var] = index(self.builder, 0)
                else:
                    inner[var] = stack.enter_context(loop_range(self.builder, *self.range_of(var), step))
            with self.scope():
                yield inner

    # Values

    def value(self, root: Expr, point: Point) -> Vec:
        def key(node: Expr) -> Any:
            return node, *(point[var] for var in node.free)

        def is_new(node: Expr) -> bool:
            return isinstance(node, Apply) and not self._is_stored(node) and key(node) not in self._known

        for node in postorder([root], is_new):
            if key(node) not in self._known:
                operands = [self._known[key(arg)] for arg in node.args] if is_new(node) else []
                self._known[key(node)] = self._emit(node, operands, point)
        return self._known[key(root)]

    def define(self, symbol: Expr, point: Point, value: Vec) -> None:
        """Give a symbol its value, for the rest of this scope."""
        self._known[symbol, *(point[var] for var in symbol.free)] = value

    def _is_stored(self, node: Expr) -> bool:
        is_filled = self._is_in_block or self.nest.row not in node.free
        return node in self.schedule.buffers and node is not self._filling and is_filled

    def _emit(self, node: Expr, operands: list[Vec], point: Point) -> Vec:
        if self._is_stored(node):
            memory, offset = self.place(node, point)
            return memory.load(offset, self.schedule.buffers[node].lanes)
        match node:
            case Const(value):
                return self.builder.const(value, node.dtype)
            case Var() if node is self.nest.row and self.listed_rows is not None:
                return self.listed_rows.load(point[node])
            case Var():
                return point[node]
            case Symbol() if node is FIRST_ROW:
                return self.rows[0]
            case Read(source, indices):
                return self._read(self._inputs[source.slot], indices, point)
            case Reduce():
                return self._reduce(node, [point])[0]
            case Apply("cast"):
                return operands[0].cast(node.dtype)
            case Apply("add", [_, Apply("square", [x]) as square]) if self.fuses_squares and not self._is_stored(
                square
            ):
                return fma(self.value(x, point), self.value(x, point), operands[0])
            case Apply() if node in self.faster_forms:
                return self.faster_forms[node](operands[-1].splat(self.schedule.lanes))
            case Apply(op) if op in PRIMITIVES:
                return PRIMITIVES[op](*operands)
            case Apply(op):
                expand = OPS[op].expand
                assert expand is not None
                return self._formula_of(expand, operands)
        return self._symbols[node]

    def _formula_of(self, function: Any, operands: Sequence[Vec]) -> Vec:
        """A function that is written on formulas, applied to values."""
        symbols: list[Expr] = [Symbol("operand", place, vec.dtype) for place, vec in enumerate(operands)]
        values = dict(zip(symbols, operands, strict=True))
        result = function(*symbols)
        for node in postorder([result]):
            if node not in values:
                values[node] = self._emit(node, [values[arg] for arg in node.args], {})
        return values[result]

    # Tensors

    def run_of_lanes(self, tensor: Strided, indices: Sequence[Expr], point: Point) -> tuple[Vec, Vec, bool] | None:
        """If the lanes are adjacent in the tensor: their lowest offset, which to touch, and whether they descend."""
        lane = self.nest.lane
        axes = [axis for axis, position in enumerate(indices) if lane in position.free]
        if len(axes) != 1 or tensor.strides[axes[0]].literal != 1:
            return None
        guarded = indices[axes[0]]
        raw = guarded.args[0] if isinstance(guarded, Apply) and guarded.op == "guard" else guarded
        terms = linear(raw).terms
        if terms.get(lane) not in (1, -1) or any(lane in term.free for term in terms if term is not lane):
            return None
        descends = terms[lane] < 0
        start = {**point, lane: self.first_lane + (self.schedule.lanes - 1 if descends else 0)}
        offset = tensor.offset([self.value(raw if position is guarded else position, start) for position in indices])
        return offset, self.live_lanes & self.value(in_range([guarded]), point), descends

    def _read(self, tensor: Strided, indices: Sequence[Expr], point: Point) -> Vec:
        if (run := self.run_of_lanes(tensor, indices, point)) is not None:
            offset, mask, descends = run
            if self.nest.row in indices:
                ahead = tensor.strides[indices.index(self.nest.row)] * ROWS_FETCHED_AHEAD
                tensor.memory.prefetch(offset + ahead, mask.lanes)
            return flip(tensor.memory.load(offset, mask.lanes, flip(mask, descends)), descends)
        offset = tensor.offset([self.value(position, point) for position in indices])
        return tensor.memory.load(offset) if offset.lanes == 1 else tensor.memory.gather(offset)

    def address(self, read: Read, point: Point) -> tuple[Memory, Vec]:
        """The memory of a read, and its offset there."""
        tensor = self._inputs[read.source.slot]
        return tensor.memory, tensor.offset([self.value(position, point) for position in read.args])

    def _prefetch(self, node: Reduce, points: Sequence[Point], start: Vec) -> None:
        """Ask for a block of the features that later tiles of rows will sum. A processor is slow to see them coming."""
        row = self.nest.row
        for read in postorder([node.body], lambda part: not self._is_stored(part)):
            if isinstance(read, Read) and {row, node.var} <= {*read.args} and self.nest.lane not in read.free:
                ahead = self._inputs[read.source.slot].strides[read.args.index(row)] * (TILES_AHEAD * len(points))
                for point in points:
                    memory, offset = self.address(read, {**point, node.var: start})
                    memory.prefetch(offset + ahead, INNER_BLOCK)

    # Buffers

    def scratch(self, offset: int, dtype: torch.dtype) -> Memory:
        start = Memory(self.builder, self._scratch, torch.uint8).at(index(self.builder, offset))
        return Memory(self.builder, start, dtype, region=f"scratch {offset}")

    def place(self, node: Expr, point: Point) -> tuple[Memory, Vec]:
        buffer = self.schedule.buffers[node]
        place = index(self.builder, 0)
        for var in buffer.loops:
            place = point[var] - self.rows[0] if var is self.nest.row else place * var.size + point[var]
        return self.scratch(buffer.offset, node.dtype), place * buffer.lanes

    def put(self, node: Expr, point: Point, value: Vec) -> None:
        memory, offset = self.place(node, point)
        memory.store(offset, value.splat(self.schedule.buffers[node].lanes))

    def stage(self, node: Expr, point: Point) -> None:
        """Fill the node's buffer."""
        if not (isinstance(node, Read) and self._can_transpose(node)):
            self._fill(node, point)
            return
        tensor, lane, (start, stop) = self._inputs[node.source.slot], self.nest.lane, self.rows

        def start_of(member: Vec) -> Vec:
            own_lane = smaller(self.first_lane + member, self.extents[lane] - 1)
            own: dict[Expr, Vec] = {lane: own_lane, self.nest.row: start}
            return tensor.offset([own[arg] if arg in own else self.value(arg, point) for arg in node.args])

        with self.builder.if_else((stop - start >= SIDE).value, likely=True) as (enough, too_few):
            with enough, self.scope():
                buffer, _ = self.place(node, {self.nest.row: start})
                copy_transposed(tensor.memory, start_of, buffer, self.schedule.lanes, stop - start)
            with too_few:
                self._fill(node, point)

    def _can_transpose(self, node: Read) -> bool:
        is_dense = reads_across(node, self.nest) and self._inputs[node.source.slot].strides[-1].literal == 1
        return is_dense and self.schedule.lanes % SIDE == 0 and self.listed_rows is None

    def _fill(self, node: Expr, point: Point) -> None:
        var, count = self.schedule.tiling(node) if isinstance(node, Reduce) and not is_unrolled(node) else (None, 1)
        if node in self.schedule.ahead:
            with loop_range(self.builder, 0, ROWS_AHEAD) as lead, self.scope():
                self._run_ahead(node, point, self.rows[0] + lead)
        self._filling = node
        with self.loops(self.schedule.loops_of(node), point, {var: count}) as first:
            if var is None:
                if self.nest.row in node.free:
                    self._run_ahead(node, point, first[self.nest.row] + ROWS_AHEAD)
                self.put(node, first, self.value(node, first))
                if (other := self.schedule.beside.get(node)) is not None:
                    self._filling = other
                    self.put(other, first, self.value(other, first))
            else:
                assert isinstance(node, Reduce)
                points = self._tile(var, count, first)
                for each, value in zip(points, self._reduce(node, points), strict=True):
                    self.put(node, each, value)
        self._filling = None

    def _run_ahead(self, stage: Expr, point: Point, row: Vec) -> None:
        """One row of whatever shares this stage's loop. Past the block's end, the last is done again."""
        if (node := self.schedule.ahead.get(stage)) is not None:
            place, self._filling = {**point, self.nest.row: smaller(row, self.rows[1] - 1)}, node
            with self.scope():
                self.put(node, place, self.value(node, place))
            self._filling = stage

    def _tile(self, var: Var, count: int, first: Point) -> list[Point]:
        """Consecutive values of a variable. At a ragged end, some are done twice."""
        start = first[var]
        if var is self.nest.row:
            return [{**first, var: smaller(start + step, self.rows[1] - 1)} for step in range(count)]
        start = smaller(start, var.size - count)
        return [{**first, var: start + step} for step in range(count)]

    # Reductions

    def _reduce(self, node: Reduce, points: Sequence[Point]) -> list[Vec]:
        """The reduction at several points, in one loop."""
        var = node.var
        if is_unrolled(node):
            (point,), total = points, None
            for place in range(var.size):
                total = self._step(node, total, {**point, var: self._small_index(place)})
            assert total is not None
            return [total]
        length = self.schedule.rows if var is self.nest.row else var.size
        blocks = sum_blocks(length) if is_float_sum(node) else ()
        return self._fold_in_blocks(node, points, *self.range_of(var), blocks)

    def _fold_in_blocks(
        self, node: Reduce, points: Sequence[Point], start: Vec, stop: Vec, blocks: Sequence[int]
    ) -> list[Vec]:
        if not blocks:
            return self._fold(node, points, start, stop)
        dtype = torch.float64 if len(blocks) > 1 else node.dtype
        totals = [Variable(self._start(node).cast(dtype)) for _ in points]
        with loop_range(self.builder, start, stop, blocks[0]) as first, self.scope():
            parts = self._fold_in_blocks(node, points, first, smaller(first + blocks[0], stop), blocks[1:])
            for total, part in zip(totals, parts, strict=True):
                total.set(total.get() + part.cast(dtype))
        return [total.get().cast(node.dtype) for total in totals]

    def _small_index(self, number: int) -> Vec:
        """Always the same Vec for a number, so that unrolled reductions share what they have in common."""
        return self.value(Const(number), {})

    def _start(self, node: Reduce) -> Vec:
        return self.value(start_of(node), {}).splat(self.schedule.lanes_of(node))

    def _fold(self, node: Reduce, points: Sequence[Point], start: Vec, stop: Vec) -> list[Vec]:
        totals = [Variable(self._start(node)) for _ in points]
        if len(points) > 1 and self.nest.row in node.free and sum_blocks(node.var.size) and self.listed_rows is None:
            self._prefetch(node, points, start)
        with loop_range(self.builder, start, stop) as place, self.scope():
            self._run_ahead(node, points[0], place + ROWS_AHEAD)
            for total, point in zip(totals, points, strict=True):
                total.set(self._step(node, total.get(), {**point, node.var: place}))
        return [total.get() for total in totals]

    def factors(self, term: Expr, point: Point) -> list[Vec]:
        """The two factors of a term of a sum, if it is a product still to be computed. Otherwise its value alone."""
        return [self.value(part, point) for part in ((term,) if self._is_stored(term) else factors_of(term))]

    def _step(self, node: Reduce, total: Vec | None, point: Point) -> Vec:
        """One more term. A product is fused with a sum only in a reduction, so results repeat exactly."""
        body = node.body
        if total is None:
            return self.value(body, point)
        # Whether a term has a buffer depends on the rest of the kernel, and a distance's bits must not.
        factors = factors_of(body) if not self._is_stored(body) or is_distance(node) else ()
        if node.kind == "sum" and len(factors) == 2:
            return fma(self.value(factors[0], point), self.value(factors[1], point), total)
        return self._formula_of(REDUCTIONS[node.kind].merge, [total, self.value(body, point)])


def flip(vector: Vec, descends: bool) -> Vec:
    return vector.take(range(vector.lanes)[::-1]) if descends else vector

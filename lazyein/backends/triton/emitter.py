"""Formulas as operations on tiles."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import torch

from lazyein.backends.template import Symbol
from lazyein.backends.triton import dots, softmax
from lazyein.backends.triton.code import TYPE_NAMES, Axis, Code, Value, Variable, axes_of
from lazyein.backends.triton.memory import Strided
from lazyein.backends.triton.primitives import spelling
from lazyein.backends.triton.schedule import Schedule
from lazyein.formula.attention import widened_from
from lazyein.formula.expr import (
    COMPARISONS,
    HALF_TYPES,
    INDEX_TYPE,
    Apply,
    Const,
    Expr,
    Read,
    Reduce,
    Var,
    apply,
    where,
    working_type,
)
from lazyein.formula.reductions import REDUCTIONS, is_float_sum, start_of
from lazyein.formula.rounding import factors_of, sum_blocks
from lazyein.formula.walk import postorder

# The value of each variable, and of each symbol that changes as the kernel runs.
Point = Mapping[Any, Value]


class Emitter:
    """Emits each node once for each point.

    Args:
        symbols: The values of the template's parameters.
        extents: The size of each long variable.
        index_type: The dtype of whatever follows from the indices alone. int32 only if all of that fits it.
        precision: `tl.dot`'s, for float32 operands.
    """

    def __init__(
        self,
        code: Code,
        schedule: Schedule,
        inputs: Sequence[Strided],
        symbols: Mapping[Expr, Value],
        extents: Mapping[Var, Value],
        index_type: torch.dtype,
        precision: str,
    ) -> None:
        self.code, self.schedule, self.extents, self.index_type = code, schedule, extents, index_type
        self._inputs, self._symbols, self.precision = inputs, symbols, precision
        # The rows that are written out in this block, each with the condition that it exists, or None if it must.
        self._rows: Sequence[tuple[Value, Value | None]] = ()
        self._facts: Mapping[Expr, bool] = {}  # the conditions that are the same throughout this block
        self._orders = count(2)
        self._indices: set[Expr] = set()  # the nodes so far that follow from the indices alone

    # Variables

    def index(self, number: int) -> Value:
        return replace(self.code.constant(number, self.index_type), parts=(None, number))

    def extent(self, var: Var) -> Value:
        return self.extents.get(var) or self.index(var.size)

    def tile(self, var: Var, number: Value, width: int, is_whole: bool = False) -> Value:
        """The variable's values in its tile of this number. One that `is_whole` needs no padding."""
        code, nest = self.code, self.schedule.nest
        if width == 1:
            return number
        order = 0 if var is nest.lane else 1 if var is nest.row else next(self._orders)
        # Triton spreads a tile's last axis over threads. If that is the lanes, a thread reduces its own rows.
        axis = Axis(order if self.schedule.products else -order, width)
        steps = code.let(f"tl.arange(0, {width}).to({TYPE_NAMES[self.index_type]})", self.index_type, [axis])
        values = code.map(f"{{}} * {width} + {{}}", number, steps)
        if not (is_whole or (var.size > 0 and var.size % width == 0)):
            axis.valid = code.map("{} < {}", values, self.extent(var), dtype=torch.bool)
        return values

    def begin_block(self, number: Value, width: int, is_whole: bool, facts: Mapping[Expr, bool]) -> Value:
        """The rows of the block that is emitted next. If they are written out, the first stands for them all."""
        code, row, self._facts = self.code, self.schedule.nest.row, facts
        if not self.schedule.is_row_by_row:
            return self.tile(row, number, width, is_whole)
        first, last = code.map(f"{{}} * {width}", number), code.map("{} - 1", self.extent(row))
        rows = [code.map(f"{{}} + {step}", first) for step in range(width)]
        if is_whole:
            self._rows = [(replace(value, parts=(first, step)), None) for step, value in enumerate(rows)]
        else:
            exist = [code.map("{} <= {}", value, last, dtype=torch.bool) for value in rows]
            self._rows = list(zip((code.map("tl.minimum({}, {})", value, last) for value in rows), exist, strict=True))
        return first

    # Values

    def value(self, root: Expr, point: Point) -> Value:
        def key(node: Expr) -> Any:
            return node, *(point[var] for var in node.free)

        def is_new(node: Expr) -> bool:
            return isinstance(node, Apply) and not self._adds_onto(node) and self.code.recall(key(node)) is None

        values: dict[Expr, Value] = {}
        for node in postorder([root], is_new):
            known = self.code.recall(key(node))
            values[node] = known or self.code.remember(key(node), self._emit(node, values, point))
        return values[root]

    def _emit(self, node: Expr, values: Mapping[Expr, Value], point: Point) -> Value:
        if self._is_index(node):
            self._indices.add(node)
        dtype = self.index_type if node in self._indices and node.dtype == INDEX_TYPE else node.dtype
        if (shortcut := softmax.shortcut(self, node, point)) is not None:
            return shortcut
        match node:
            case Const(value):
                return self.code.constant(value, dtype)
            case Apply("where", [condition, _, _]) if condition in self._facts:
                self._indices.discard(node)
                return self.code.cast(values[self._decided(node)], node.dtype)
            case Apply("add", [total, Reduce() as block]) if self._adds_onto(node):
                return self._reduce(block, point, self.value(total, point))
            case Read(source, indices):
                return self._inputs[source.slot].load([self.value(index, point) for index in indices])
            case Reduce():
                return self._reduce(node, point)
            case Apply("cast", [Apply("cast", [exact])]) if (
                exact.dtype == dtype and widened_from(node) == torch.bfloat16
            ):
                return self.code.map("intrinsics.round_to_bfloat16({})", self.value(exact, point))
            case Apply("cast", [Apply("where", [condition, a, b])]) if widened_from(node):
                return self.value(where(condition, a.to(dtype), b.to(dtype)), point)
            case Apply("cast", [operand]):
                return self.code.cast(values[operand], dtype)
            case Apply("exp", [Apply("mul", [a, b])]) if self._is_approximate(node) and not (a.free and b.free):
                scale, x = (b, a) if a.free else (a, b)
                return self.formula(_scaled_exp, [self.value(scale, point), self.value(x, point)], approximate=True)
            case Apply(op, args):
                # Indices are widened where they meet other integers.
                integers = self.index_type if node in self._indices else INDEX_TYPE
                operands = [self.code.cast(values[a], integers if a.dtype == INDEX_TYPE else a.dtype) for a in args]
                return self.apply(op, operands, self._is_approximate(node))
        return point.get(node) or self._symbols[node]

    def _decided(self, node: Expr) -> Expr:
        """The branch that the whole block takes, or else the node."""
        match node:
            case Apply("where", [condition, chosen, other]) if condition in self._facts:
                return chosen if self._facts[condition] else other
        return node

    def _adds_onto(self, node: Expr) -> bool:
        """Whether it adds a block's sum for many columns, whose terms go straight into the running total."""
        return node.label == "add" and node.args[1] in self.schedule.columns

    def _is_index(self, node: Expr) -> bool:
        match node:
            case Const(value):
                return node.dtype != INDEX_TYPE or abs(value) < 2**31
            case Apply(_, args):
                return all(arg in self._indices for arg in args)
        return (isinstance(node, Var) and node.role != "end") or node in self._symbols

    def _is_approximate(self, node: Expr) -> bool:
        return node.dtype == torch.float32 and node in self.schedule.approximate

    def apply(self, op: str, operands: Sequence[Value], approximate: bool = False) -> Value:
        dtype = operands[0 if op == "drop_nan" else -1].dtype
        result = torch.bool if op in COMPARISONS else dtype
        spelled = spelling(op, dtype, approximate)
        if (spelled is None and dtype == torch.bool) or (dtype in HALF_TYPES and op != "where"):
            wide = torch.int32 if dtype == torch.bool else torch.float32
            return self.code.cast(self.apply(op, [self.code.cast(x, wide) for x in operands]), result)
        if spelled is None:
            raise NotImplementedError(f"{op} has no spelling in {dtype}")
        if isinstance(spelled, str):
            if op in COMPARISONS and dtype.is_floating_point and not axes_of(operands):
                spelled = f"tl.where({spelled}, True, False)"  # the interpreter would broadcast it as a float
            return self.code.map(spelled, *operands, dtype=result)
        return self.formula(spelled, operands, approximate)

    def formula(self, function: Callable[..., Expr], operands: Sequence[Value], approximate: bool = False) -> Value:
        """A function that is written on formulas, applied to values."""
        symbols: list[Expr] = [Symbol("operand", place, value.dtype) for place, value in enumerate(operands)]
        values = dict(zip(symbols, operands, strict=True))
        result = function(*symbols)
        for node in postorder([result]):
            match node:
                case Const(value):
                    values[node] = self.code.constant(value, node.dtype)
                case Apply("cast", [operand]):
                    values[node] = self.code.cast(values[operand], node.dtype)
                case Apply(op, args):
                    values[node] = self.apply(op, [values[arg] for arg in args], approximate)
        return values[result]

    # Reductions

    def _reduce(self, node: Reduce, point: Point, onto: Value | None = None) -> Value:
        """Its value, added `onto` another if that is given for a sum along the rows."""
        product = self.schedule.products.get(node)
        axes = axes_of(point[var] for var in node.free)
        if product is not None and axes != axes_of(point[var] for var in product.variables):
            product = None
        if node.var is self.schedule.nest.row:
            if self.schedule.is_row_by_row:
                return self._row_by_row(node, point, onto)
            if product is not None and (onto is None or onto.axes == axes):
                return dots.dot(self, node.var, product, point, onto)
            value = self._across_rows(node, point) if product is None else dots.dot(self, node.var, product, point)
            return value if onto is None else self.apply("add", [onto, value])
        if product is not None:
            return dots.sliced_dot(self, node, product, point)
        if self.schedule.is_unrolled(node):
            total = self._term(node, {**point, node.var: self.index(0)})
            for place in range(1, node.var.size):
                total = self._step(node, total, {**point, node.var: self.index(place)})
            return self.code.cast(total, node.dtype)
        return self.code.cast(self._looped(node, point, axes), node.dtype)

    def _term(self, node: Reduce, point: Point) -> Value:
        return self.code.cast(self.value(node.body, point), working_type(node.dtype))

    def _step(self, node: Reduce, total: Value, point: Point) -> Value:
        """One more term. No value that another kernel must repeat exactly has a product and a sum fused elsewhere."""
        if is_float_sum(node) and len(parts := factors_of(node.body)) == 2:
            first, second = (self.value(part, point) for part in parts)
            return self.code.fma(first, second, total)
        if node.kind == "peak":
            return self.code.map("tl.maximum({}, {})", total, self._term(node, point))
        merge = REDUCTIONS[node.kind].merge
        assert merge is not None
        return self.formula(merge, [total, self._term(node, point)])

    def _row_by_row(self, node: Reduce, point: Point, total: Value | None) -> Value:
        for row, exists in self._rows:
            at = {**point, node.var: row}
            after = self._term(node, at) if total is None else self._row_step(node, total, at)
            total = after if total is None or exists is None else self.apply("where", [exists, after, total])
        assert total is not None
        return self._in_block(node, total, point)

    def _row_step(self, node: Reduce, total: Value, point: Point) -> Value:
        """A condition or a sign around a product does not keep it from being fused."""

        def adding(term: Expr) -> Value:
            return self._row_step(Reduce("sum", node.binds, term), total, point)

        match self._decided(node.body) if is_float_sum(node) and node.dtype not in HALF_TYPES else None:
            case Expr() as term if term is not node.body:
                return adding(term)
            case Apply("where", [condition, term, Const(0)]):
                return self.apply("where", [self.value(condition, point), adding(term), total])
            case Apply("neg", [Apply("mul", [a, b])]):
                return adding(-a * b)
        return self._step(node, total, point)

    def _across_rows(self, node: Reduce, point: Point) -> Value:
        value = self._term(node, point)
        for axis in point[node.var].axes:  # none, if a block is one row
            value = self.code.reduce(node.kind, self.code.padded(value, axis, start_of(node).value), axis)
        return self._in_block(node, value, point)

    def _in_block(self, node: Reduce, value: Value, point: Point) -> Value:
        if value.depth < point[node.var].depth:  # a constant body, whose sum still depends on the block's length
            value = self.code.pin(value.text, value.dtype, value.axes)
        return self.code.cast(value, node.dtype)

    def _looped(self, node: Reduce, point: Point, axes: Sequence[Axis]) -> Value:
        code, var = self.code, node.var
        start = code.constant(start_of(node).value, working_type(node.dtype))

        def fold(first: Value, stop: Value, blocks: Sequence[int]) -> Value:
            if not blocks:
                total = Variable(code, start, axes)
                with code.loop(first, stop, self.index_type) as place:
                    total.set(self._step(node, total.get(), {**point, var: place}))
                return total.get()
            size, dtype = blocks[0], torch.float64 if len(blocks) > 1 else start.dtype
            total = Variable(code, code.constant(0.0, dtype), axes)
            count = code.map(f"({{}} - {{}} + {size - 1}) // {size}", stop, first)
            with code.loop(self.index(0), count, self.index_type) as number:
                low = code.map(f"{{}} + {{}} * {size}", first, number)
                part = fold(low, code.map(f"tl.minimum({{}} + {size}, {{}})", low, stop), blocks[1:])
                total.set(code.map("{} + {}", total.get(), code.cast(part, dtype)))
            return code.cast(total.get(), start.dtype)

        return fold(self.index(0), self.extent(var), sum_blocks(var.size) if is_float_sum(node) else ())


def _scaled_exp(scale: Expr, x: Expr) -> Expr:
    """exp(c x) = 2^((c log₂e) x), which takes one product for each x."""
    return apply("exp2", scale * math.log2(math.e) * x)

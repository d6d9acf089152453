"""Emitting the sums that are matrix products."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch

from lazyein.backends.triton.code import Axis, Code, Value, Variable, axes_of
from lazyein.backends.triton.products import Product
from lazyein.backends.triton.schedule import MAX_DOT_WIDTH, MIN_DOT_WIDTH, power_of_two
from lazyein.formula.attention import widened_from
from lazyein.formula.expr import Expr, Read, Reduce, Var, working_type

if TYPE_CHECKING:
    from lazyein.backends.triton.emitter import Emitter, Point

# Products without tensor cores hold their operands in registers. Wider slices than this spilled.
MAX_FLOAT32_DOT_WIDTH = 16


def sliced_dot(emit: Emitter, node: Reduce, product: Product, point: Point) -> Value:
    """A sum over features, in as many slices as it takes."""
    code, var = emit.code, node.var
    on_tensor_cores = product.dtype != torch.float32 or emit.precision == "tf32"
    most = MAX_DOT_WIDTH if on_tensor_cores else MAX_FLOAT32_DOT_WIDTH
    width = max(MIN_DOT_WIDTH, min(power_of_two(var.size), most)) if var.size > 0 else most

    def part(number: Value) -> Value:
        # The same tile for every block of rows, so that what only the lanes read along it is loaded once.
        key = var, number, width
        features = code.recall(key) or code.remember(key, emit.tile(var, number, width))
        return dot(emit, var, product, {**point, var: features})

    if 0 < var.size <= width:
        return part(emit.index(0))
    dtype = torch.float64 if var.size == Var.UNSIZED else working_type(node.dtype)
    total = Variable(code, code.constant(0.0, dtype), axes_of(point[each] for each in product.variables))
    slices = code.map(f"({{}} + {width - 1}) // {width}", emit.extent(var))
    with code.loop(emit.index(0), slices, emit.index_type) as number:
        total.set(code.map("{} + {}", total.get(), code.cast(part(number), dtype)))
    return code.cast(total.get(), node.dtype)


def dot(emit: Emitter, var: Var, product: Product, point: Point, onto: Value | None = None) -> Value:
    """The sum over one tile of the variable, added `onto` a tile like its own."""
    code = emit.code
    (inner,), (first,), (second,) = (point[each].axes for each in (var, *product.variables))
    left, right = (_tile(emit, node, point, inner, product.dtype) for node in (product.left, product.right))
    (left_high, left_low), (right_high, right_low) = (
        _split(code, tile) if is_split else (code.cast(tile, product.dtype), None)
        for tile, is_split in zip((left, right), product.is_split, strict=True)
    )
    # An infinite gradient must reach the values as such, and not as its product with a weight's low part of 0.
    is_guarded = left_low and right_low and var is emit.schedule.nest.row
    right_finite = _to_bfloat16(code, _if_finite(code, right)) if is_guarded else right_high
    total = onto or code.broadcast(code.constant(0.0, torch.float32), (first, second))
    for a, b in ((left_low, right_finite), (left_high, right_low), (left_high, right_high)):
        if a is not None and b is not None:
            a, b = _oriented(code, a, (first, inner)), _oriented(code, b, (inner, second))
            text = f'intrinsics.dot({a}, {b}, {total}, "{emit.precision}")'
            total = code.let(text, torch.float32, (first, second), [a, b, total])
    return total


def _tile(emit: Emitter, node: Expr, point: Point, inner: Axis, dtype: torch.dtype) -> Value:
    if widened_from(node) == dtype:
        node = node.args[0]
    value = emit.value(node, point)
    is_padded = isinstance(node.args[0] if widened_from(node) else node, Read)
    return value if is_padded else emit.code.padded(value, inner, 0.0)


def _oriented(code: Code, tile: Value, axes: tuple[Axis, Axis]) -> Value:
    return tile if tile.axes == axes else code.let(f"tl.trans({tile})", tile.dtype, axes, [tile])


def _split(code: Code, tile: Value) -> tuple[Value, Value]:
    """The tile in bfloat16, and what that leaves out."""
    rest = code.map("{0} - intrinsics.round_to_bfloat16({0})", tile)
    return _to_bfloat16(code, tile), _to_bfloat16(code, _if_finite(code, rest))


def _if_finite(code: Code, tile: Value) -> Value:
    return code.map("tl.where(tl.abs({0}) < {1}, {0}, 0.0)", tile, code.constant(math.inf, tile.dtype))


def _to_bfloat16(code: Code, tile: Value) -> Value:
    return code.map("intrinsics.to_bfloat16_here({})", tile, dtype=torch.bfloat16)

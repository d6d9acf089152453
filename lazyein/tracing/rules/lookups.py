"""Rules for functions of ids. Under vmap, torch would skip their range checks, or change a shape."""

from __future__ import annotations

import math
from typing import Any

import torch

from lazyein.errors import TraceError
from lazyein.formula.checks import checked, checked_id
from lazyein.formula.expr import (
    INDEX_TYPE,
    ZERO,
    Array,
    Const,
    Expr,
    Var,
    apply,
    is_inexact,
    volume,
    where,
    working_type,
)
from lazyein.formula.reductions import reduce_over, total
from lazyein.shapes.sizes import is_symbolic
from lazyein.tracing.arrays import at, broadcast_shapes, build, indices_of, stretched
from lazyein.tracing.rules.indexing import checked_entry
from lazyein.tracing.rules.registry import Invocation, Unsupported, require_pairs, rule
from lazyein.tracing.rules.views import reshape


@rule("embedding")
def _embedding(
    call: Invocation,
    input: Array,
    weight: Array,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Array:
    if max_norm is not None:
        raise TraceError(
            "an embedding with max_norm changes its weight in place. Call it outside, and index the result."
        )
    Invocation(torch.embedding, (weight, input), {}).on_tiny(torch.zeros)  # 0 is the only valid id there
    count, width = weight.shape
    if padding_idx and not -count <= padding_idx < count:
        raise IndexError(f"padding_idx {padding_idx} is out of range for {count} embeddings.")

    def entry(indices: list[Expr]) -> Expr:
        *place, column = indices
        row = checked_id(at(input, place).to(INDEX_TYPE), count)
        value = checked_entry(weight, [row, column])
        if scale_grad_by_freq and input.ndim and is_inexact(value.dtype):
            others = [Var("other", axis, size) for axis, size in enumerate(input.shape)]
            is_same = at(input, indices_of(others)).eq(at(input, place))
            value = _with_gradient_over(value, total(others, is_same.to(INDEX_TYPE)))
        return value if padding_idx is None else where(row.eq(padding_idx % count), apply("detach", value), value)

    return build([*input.shape, width], entry)


def _with_gradient_over(value: Expr, divisor: Expr) -> Expr:
    """The same value, with its gradient divided."""
    x = value.to(working_type(value.dtype))
    fixed = apply("detach", x)
    return where(abs(x) < math.inf, fixed + (x - fixed) / divisor.to(x.dtype), x).to(value.dtype)


@rule("bucketize")
def _bucketize(
    call: Invocation, input: Any, boundaries: Array, *, out_int32: bool = False, right: bool = False
) -> Array:
    """A binary search, written out. NaN goes last, as in torch."""
    if not isinstance(input, Array) or boundaries.ndim != 1 or is_symbolic(count := boundaries.shape[0]):
        raise Unsupported
    require_pairs(input, boundaries)
    result, common = call.on_tiny().dtype, torch.promote_types(input.dtype, boundaries.dtype)
    if not input.ndim and input.dtype.is_floating_point == boundaries.dtype.is_floating_point:
        common = boundaries.dtype  # a tensor without axes gives way
    x, passed = input.body.to(common).to(working_type(common)), ZERO
    for bit in reversed(range(count.bit_length())):
        further = passed + 2**bit
        edge = at(boundaries, [apply("minimum", further, count) - 1]).to(common).to(x.dtype)
        passed = where((further > count) | (edge > x if right else edge >= x), passed, further)
    return Array(input.binds, passed.to(result))


@rule("searchsorted")
def _searchsorted(
    call: Invocation, sorted_sequence: Array, input: Any, *, side: str | None = None, right: bool = False
) -> Array:
    return _bucketize(call, input, sorted_sequence, right=right or side == "right")


@rule("one_hot")
def _one_hot(call: Invocation, input: Array, num_classes: int = -1) -> Array:
    if num_classes < 1:
        raise Unsupported
    call.on_tiny(torch.zeros)
    return build(
        [*input.shape, num_classes],
        lambda indices: checked_id(at(input, indices[:-1]), num_classes).eq(indices[-1]).to(INDEX_TYPE),
    )


@rule("index_select")
def _index_select(call: Invocation, input: Array, dim: int, index: Array) -> Array:
    call.on_tiny(torch.zeros)
    if not input.ndim:
        raise Unsupported
    dim %= input.ndim

    def entry(indices: list[Expr]) -> Expr:
        chosen = checked_id(at(index, [indices[dim]]).to(INDEX_TYPE), input.shape[dim])
        return checked_entry(input, [*indices[:dim], chosen, *indices[dim + 1 :]])

    return build([*input.shape[:dim], *(index.shape or [1]), *input.shape[dim + 1 :]], entry)


@rule("gather")
def _gather(call: Invocation, input: Array, dim: int, index: Array, *, sparse_grad: bool = False) -> Array:
    call.on_tiny(torch.zeros)
    if 0 in index.shape:
        return build(index.shape, lambda _: Const(0, input.dtype))
    source, ids = (array if array.ndim else reshape(array, [1]) for array in (input, index))
    dim %= source.ndim
    if any(ids.shape[axis] > source.shape[axis] for axis in range(source.ndim) if axis != dim):
        raise RuntimeError(f"gather's index of shape {index.shape} exceeds {input.shape}, apart from axis {dim}.")

    def entry(indices: list[Expr]) -> Expr:
        chosen = checked_id(at(ids, indices).to(INDEX_TYPE), source.shape[dim])
        return checked_entry(source, [*indices[:dim], chosen, *indices[dim + 1 :]])

    return reshape(build(ids.shape, entry), index.shape)


@rule("take_along_dim")
def _take_along_dim(call: Invocation, input: Array, indices: Array, dim: int | None = None) -> Array:
    """Along an axis, torch takes any index modulo its size."""
    call.on_alike(torch.zeros)
    if dim is None:
        input, indices, dim = *(reshape(array, [volume(array.binds)]) for array in (input, indices)), 0
    elif input.ndim and input.shape[dim]:
        indices = Array(indices.binds, indices.body % input.shape[dim])
    if input.ndim:
        dim %= input.ndim
        others = broadcast_shapes(*((*x.shape[:dim], *x.shape[dim + 1 :]) for x in (input, indices)))
        input, indices = (stretched(x, (*others[:dim], x.shape[dim], *others[dim:])) for x in (input, indices))
    return _gather(Invocation(torch.gather, (input, dim, indices), {}), input, dim, indices)


@rule("index_fill")
def _index_fill(call: Invocation, input: Array, dim: int, index: Array, value: Any) -> Array:
    call.on_tiny(torch.zeros)
    filler = value.body.to(input.dtype) if isinstance(value, Array) else Const(value, input.dtype)
    listed = [Var("listed", 0, size) for size in index.shape]
    target = checked(at(index, indices_of(listed)), input.shape[dim] if input.ndim else 1)

    def entry(indices: list[Expr]) -> Expr:
        is_listed = reduce_over("amax", listed, target.eq(indices[dim] if indices else 0))
        return where(is_listed, filler, at(input, indices))

    return build(input.shape, entry)

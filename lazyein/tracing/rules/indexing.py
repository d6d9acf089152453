"""Rules that choose entries: indexing, joining and masking."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch

from lazyein.errors import ShapeError
from lazyein.formula.checks import body_with_checks, checked
from lazyein.formula.expr import INDEX_TYPE, Array, Const, Expr, Read, apply, volume, where
from lazyein.shapes.sizes import all_equal
from lazyein.tracing.arrays import at, broadcast_shapes, build, read_all
from lazyein.tracing.keys import is_integer, length_of, plain_key
from lazyein.tracing.rules.registry import Invocation, rule
from lazyein.tracing.rules.views import reshape


def items_by_axis(items: Sequence[Any]) -> Iterator[tuple[int, Any]]:
    """The items of a plain key that use up an axis, each with that axis."""
    return enumerate(item for item in items if item is not None and not isinstance(item, bool))


def checked_entry(array: Array, indices: Sequence[Expr]) -> Expr:
    """An entry. A read of a whole tensor keeps its indices, even on axes of size 1, since they limit sizes."""
    if isinstance(array.body, Read) and array is read_all(array.body.source):
        return Read(array.body.source, indices)
    return body_with_checks(array, indices)


def index(array: Array, key: Any) -> Array:
    """`array[key]`. As in torch, single indices apply first, and index arrays then broadcast together."""
    items = plain_key(array.shape, key)
    spread = [item for item in items if not (is_integer(item) or (isinstance(item, Array) and item.ndim == 0))]
    advanced = [place for place, item in enumerate(spread) if isinstance(item, Array | bool)]
    try:
        joint = broadcast_shapes(*(getattr(spread[p], "shape", None) or (int(spread[p]),) for p in advanced))
    except ShapeError as error:
        raise IndexError(f"index tensors of {error}") from None
    # The joint axes stand where the index arrays did if those are adjacent, and otherwise first.
    start = advanced[0] if advanced and advanced[-1] - advanced[0] < len(advanced) else 0
    basic = [item for item in spread if item is None or isinstance(item, slice)]
    sizes = [1 if item is None else length_of(item) for item in basic]

    def entry(indices: list[Expr]) -> Expr:
        shared = indices[start : start + len(joint)]
        own = (i for i, item in zip(indices[:start] + indices[start + len(joint) :], basic, strict=True) if item)
        chosen: list[Expr] = []
        for axis, item in items_by_axis(items):
            if isinstance(item, slice):
                chosen.append(next(own) * item.step + item.start)
            elif isinstance(item, Array):
                chosen.append(checked(at(item, shared).to(INDEX_TYPE), array.shape[axis]))
            else:
                chosen.append(Const(item))
        return checked_entry(array, chosen)

    return build([*sizes[:start], *joint, *sizes[start:]], entry)


def along(array: Array, dim: int, item: Any) -> Array:
    return index(array, (*[slice(None)] * (dim % array.ndim), item))


@rule("getitem", is_view=True)
def _getitem(call: Invocation, input: Array, key: Any) -> Array:
    return index(input, key)


@rule("select", is_view=True)
def _select(call: Invocation, input: Array, dim: int, index: int | Array) -> Array:
    call._replace(args=(input, dim, 0), kwargs={}).on_views()
    return along(input, dim, index)


@rule("select_scatter")  # whose rule for vmap gives `src` a wrong gradient
def _select_scatter(call: Invocation, input: Array, src: Array, dim: int, index: int) -> Array:
    part = Invocation(torch.select, (input, dim, index), {}).on_views()
    if src.shape != tuple(part.shape):
        raise ShapeError(f"select_scatter cannot put shape {src.shape} in place of {tuple(part.shape)}.")
    dim %= input.ndim

    def entry(indices: list[Expr]) -> Expr:
        value = at(src, indices[:dim] + indices[dim + 1 :]).to(input.dtype)
        return where(indices[dim].eq(index % input.shape[dim]), value, at(input, indices))

    return build(input.shape, entry)


@rule("unbind", is_view=True)
def _unbind(call: Invocation, input: Array, dim: int = 0) -> tuple[Array, ...]:
    return tuple(along(input, dim, place) for place in range(len(call.on_views())))


@rule("chunk", "split", is_view=True)
def _split(call: Invocation, input: Array, sections: Any, dim: int = 0) -> tuple[Array, ...]:
    ends = list(accumulate(part.shape[dim] for part in call.on_views()))
    return tuple(along(input, dim, slice(start, end)) for start, end in zip([0, *ends], ends, strict=False))


@rule("flip")
def _flip(call: Invocation, input: Array, *axes: Any, dims: Any = None) -> Array:
    call.on_tiny()
    given = (dims,) if dims is not None else axes
    flipped = {dim % max(input.ndim, 1) for dim in (given if isinstance(given[0], int) else given[0])}

    def entry(indices: list[Expr]) -> Expr:
        return at(input, [input.shape[a] - 1 - i if a in flipped else i for a, i in enumerate(indices)])

    return build(input.shape, entry)


@rule("roll")
def _roll(call: Invocation, input: Array, shifts: Any, dims: Any = None) -> Array:
    call.on_tiny()
    shifts, dims = (x if isinstance(x, tuple | list) else () if x is None else (x,) for x in (shifts, dims))
    if 0 in input.shape:
        return input
    rolled = input if dims else reshape(input, [volume(input.binds)])

    def entry(indices: list[Expr]) -> Expr:
        for shift, dim in zip(shifts, dims or (0,), strict=True):
            size = rolled.shape[dim]
            indices[dim] = (indices[dim] + -shift % size) % size
        return at(rolled, indices)

    return reshape(build(rolled.shape, entry), input.shape)


@rule("cat", "concat", "concatenate")
def _cat(call: Invocation, tensors: Sequence[Array], dim: int = 0) -> Array:
    return join(tensors, dim, call.on_tiny().dtype)


@rule("stack")
def _stack(call: Invocation, tensors: Sequence[Array], dim: int = 0) -> Array:
    result = call.on_tiny()
    dim %= result.ndim
    return join([reshape(part, (*part.shape[:dim], 1, *part.shape[dim:])) for part in tensors], dim, result.dtype)


def join(parts: Sequence[Array], dim: int, dtype: torch.dtype) -> Array:
    parts = [part for part in parts if part.shape != (0,)] or parts[:1]
    dim %= parts[0].ndim
    if not all_equal(part.shape[:dim] + part.shape[dim + 1 :] for part in parts):
        raise ShapeError(f"cannot join shapes {[part.shape for part in parts]} along axis {dim}.")
    parts = [part for part in parts if part.shape[dim]] or parts[:1]
    ends = list(accumulate(part.shape[dim] for part in parts))

    def entry(indices: list[Expr]) -> Expr:
        place, result = indices[dim], None
        for part, end in reversed(list(zip(parts, ends, strict=True))):
            size = part.shape[dim]
            local = apply("guard", place - (end - size), size) if len(parts) > 1 else place
            value = at(part, [*indices[:dim], local, *indices[dim + 1 :]]).to(dtype)
            result = value if result is None else where(place < end, value, result)
        assert result is not None
        return result

    return build([*parts[0].shape[:dim], ends[-1], *parts[0].shape[dim + 1 :]], entry)


@rule("tril", "triu")
def _triangle(call: Invocation, input: Array, diagonal: int = 0) -> Array:
    call.on_tiny()
    keeps = operator.le if call.function.__name__ == "tril" else operator.ge
    return build(input.shape, lambda indices: where(keeps(indices[-1] - indices[-2], diagonal), at(input, indices), 0))

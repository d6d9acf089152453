"""A kernel between two sets of points as a tree of plain torch functions, and the lazy tensor of such a tree."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lazyein._torch import is_autocast_on
from lazyein.dag.blueprint import Blueprint, take_apart
from lazyein.dag.keys import own_batch
from lazyein.errors import ShapeError
from lazyein.frontend.ein import ein
from lazyein.lazy import LazyTensor
from lazyein.tracing.arrays import broadcast_shapes


class Read(NamedTuple):
    """What one entry reads of an array whose axes are the batch, then `axes`, then `rank` more that are read whole."""

    array: Any
    axes: str = ""  # "i" for the entry's row, and "j" for its column
    rank: int = 0

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape[: self.array.ndim - len(self.axes) - self.rank])


class Formula(NamedTuple):
    """`function` of reads, other formulas and numbers. If `is_pure`, it depends on nothing else."""

    function: Callable[..., Any]
    operands: tuple[Any, ...]
    is_pure: bool = True


def formula(function: Callable[..., Any], *operands: Any) -> Formula:
    return Formula(function, operands)


@dataclass(frozen=True)
class _Function:
    """A tree as a function of what it read. Each of its reads holds the position of an argument."""

    tree: Formula | Read

    def __call__(self, *values: Any) -> Any:
        return _value(self.tree, lambda read: values[read.array])


def as_function(tree: Formula | Read) -> tuple[Callable[..., Any], list[Read]]:
    """The tree as a function, and its reads: that of the row, that of the column, and then the others."""
    reads: list[Read] = []
    _with_reads(tree, reads.append)
    reads.sort(key=lambda read: read.axes or "others")
    places = {id(read): place for place, read in enumerate(reads)}
    return _Function(_with_reads(tree, lambda read: Read(places[id(read)]))), reads


def _with_reads(part: Any, change: Callable[[Read], Any]) -> Any:
    if isinstance(part, Formula):
        return part._replace(operands=tuple(_with_reads(operand, change) for operand in part.operands))
    return change(part) if isinstance(part, Read) else part


def _value(part: Any, value_of: Callable[[Read], Any]) -> Any:
    if isinstance(part, Formula):
        return part.function(*(_value(operand, value_of) for operand in part.operands))
    return value_of(part) if isinstance(part, Read) else part


def to_lazy(tree: Formula | Read, sizes: Sequence[int], batch: Sequence[int] = ()) -> LazyTensor:
    """The entries, for `sizes` of (rows, columns), or (points,) for the diagonal. It has at least these batch axes."""
    arrays: dict[int, Any] = {}
    batches = [tuple(batch)]
    is_repeatable = True

    def outline(part: Any) -> Any:
        """The tree with a number in place of each array."""
        nonlocal is_repeatable
        if isinstance(part, Formula):
            is_repeatable &= part.is_pure
            return Formula(part.function, tuple(map(outline, part.operands)))
        if isinstance(part, Read):
            _check_sizes(part, sizes)
            is_repeatable &= isinstance(part.array, Tensor)
            arrays.setdefault(id(part.array), part.array)
            batches.append(part.batch_shape)
            return part._replace(array=list(arrays).index(id(part.array)))
        return part

    key, tensors = outline(tree), list(arrays.values())
    shape = (*(broadcast_shapes(*batches) if any(batches) else ()), *sizes)
    if isinstance(tree, Read) and isinstance(tree.array, LazyTensor) and tree.array.shape == shape:
        return tree.array
    if is_repeatable:
        facts = tuple((tensor.shape, tensor.dtype, tensor.device) for tensor in tensors)
        traces = _traces_of(key, shape, facts, torch.get_default_dtype(), is_autocast_on())
        if traces:
            blueprint, places = traces[0]
            return blueprint.build([tensors[place] for place in places])
    lazy = ein(lambda *at: _value(tree, partial(_entry, at[: -len(sizes)], at[-len(sizes)], at[-1])), shape)
    if is_repeatable:
        blueprint, held = take_apart(lazy)
        if all(id(tensor) in arrays for tensor in held):  # otherwise the trace computed a tensor of its own
            traces.append((blueprint, [list(arrays).index(id(tensor)) for tensor in held]))
    return lazy


def _check_sizes(read: Read, sizes: Sequence[int]) -> None:
    for axis, size in zip(read.axes, read.array.shape[len(read.batch_shape) :], strict=False):
        if size != (wanted := sizes[0 if axis == "i" else -1]):
            raise ShapeError(
                f"a part of the kernel gives {size} rows or columns where the whole has {wanted}. "
                "All parts must have the same number of outputs for each point."
            )


def _entry(batch: Sequence[Any], i: Any, j: Any, part: Read) -> Any:
    keys = (*own_batch(part.batch_shape, batch), *(i if axis == "i" else j for axis in part.axes))
    return part.array[keys] if keys else part.array


@lru_cache(maxsize=256)
def _traces_of(*key: Any) -> list[tuple[Blueprint, list[int]]]:
    """A trace and the places of its tensors, once made. On a few hundred points, it costs as much as the kernel."""
    return []

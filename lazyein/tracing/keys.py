"""Torch's indexing keys, checked and put in a plain form. Lazy tensors and traced values both index through here."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lazyein.errors import TraceError
from lazyein.formula.expr import Array, is_inexact
from lazyein.shapes.sizes import hashable, shape_of
from lazyein.tracing.operands import from_numpy

MASK_TYPES = (torch.bool, torch.uint8)


def plain_key(shape: Sequence[int], key: Any) -> list[Any]:
    """One item for each axis, with None and booleans between them.

    An item is a non-negative int, a slice with its ends clipped, or an array of integers. Masks become indices.
    """
    shape = shape_of(shape)
    items = [_item(item) for item in (key if isinstance(key, tuple) else (key,))]
    used = sum(map(_axes_used, items))
    if used > len(shape):
        raise IndexError(f"too many indices: {used} for shape {tuple(shape)}.")
    ellipses = [place for place, item in enumerate(items) if item is ...]
    first = ellipses[0] if ellipses else len(items)
    items[first : first + 1] = [slice(None)] * (len(shape) - used)
    plain: list[Any] = []
    axis = 0
    for item in (item for item in items if item is not ...):
        if _is_mask(item):
            if tuple(item.shape) != tuple(shape[axis : axis + item.ndim]):
                raise IndexError(f"a mask of shape {tuple(item.shape)} does not fit axis {axis} of {tuple(shape)}.")
            plain.extend(item.nonzero(as_tuple=True))
        elif isinstance(item, slice):
            plain.append(_clipped(item, shape[axis]))
        elif is_integer(item):
            check_range(item, item, axis, shape[axis])
            plain.append(item + shape[axis] if item < 0 else item)
        else:
            plain.append(item)
        axis += _axes_used(item)
    return plain


def is_integer(item: Any) -> bool:
    return type(item) is int or isinstance(item, torch.SymInt)


def check_range(low: int, high: int, axis: int, size: int) -> None:
    if low < -size or high >= size:
        raise IndexError(f"index {low if low < -size else high} is out of range for axis {axis} of size {size}.")


def length_of(item: slice) -> int:
    """Of a slice whose ends are clipped."""
    return (item.stop - item.start + (step := item.step or 1) - 1) // step if item.stop >= item.start else 0


def _item(item: Any) -> Any:
    if item is None or item is ... or isinstance(item, bool | slice):
        return item
    if isinstance(item, list | tuple | range | np.ndarray):
        item = _as_tensor(item)
    if isinstance(item, np.bool_):
        return bool(item)
    if isinstance(getattr(item, "dtype", None), torch.dtype):
        return _index_array(item)
    try:
        return as_integer(item)
    except TypeError:
        raise IndexError(f"cannot index with a {type(item).__name__}. Use integers, slices or tensors.") from None


def _as_tensor(items: Any) -> Tensor:
    if isinstance(items, np.ndarray):
        return from_numpy(items.astype(np.int64 if items.dtype.kind in "iu" else items.dtype))
    if any(isinstance(item, Tensor) and type(item) is not Tensor for item in items):
        return torch.stack([item if isinstance(item, Tensor) else torch.tensor(item) for item in items])
    tensor = torch.tensor(items)
    return tensor if tensor.numel() else tensor.long()


def _index_array(item: Any) -> Any:
    if is_inexact(item.dtype):
        raise IndexError(f"cannot index with {item.dtype} values. Convert them with .long().")
    if not _is_mask(item):
        return item
    if isinstance(item, Array) or not hasattr(item, "nonzero") or hasattr(item, "array"):
        raise TraceError("a mask that is not yet computed gives no shape. Use torch.where, or .evaluate() the mask.")
    return item if item.ndim else bool(item)


def _is_mask(item: Any) -> bool:
    return getattr(item, "dtype", None) in MASK_TYPES


def _axes_used(item: Any) -> int:
    if item is None or item is ... or isinstance(item, bool):
        return 0
    return item.ndim if _is_mask(item) else 1


def _clipped(item: slice, size: int) -> slice:
    if any(isinstance(end, Array) for end in (item.start, item.stop, item.step)):
        raise TraceError(
            "a slice cannot depend on an index. For x[i : i + 3], nest an index: le.ein(lambda k: x[i + k], shape=3)."
        )
    if item.step is not None and item.step <= 0:
        raise ValueError("a slice's step must be greater than zero. To reverse an axis, index it with a tensor.")

    def place(end: Any, default: int) -> int:
        if end is None:
            return default
        if (end := as_integer(end)) < 0:
            return end + size if end + size >= 0 else 0
        return end if end <= size else size  # min() would ask for end < size, a stricter guard

    start, stop = place(item.start, 0), place(item.stop, size)
    return slice(start, stop if stop >= start else start, 1 if item.step is None else as_integer(item.step))


def as_integer(value: Any) -> int:
    return hashable(value) if isinstance(value, torch.SymInt) else operator.index(value)

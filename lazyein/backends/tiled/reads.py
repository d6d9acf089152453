"""Reading a tensor at formulas of the indices, by views where possible."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lazyein.formula.expr import Const, Expr, Var, free_in, working_type
from lazyein.formula.ranges import linear
from lazyein.shapes.sizes import is_known

# The part of each variable's range that is being computed. Other variables run in full.
Window = Mapping[Var, range]
Dims = tuple[Var, ...]


def span(var: Var, window: Window) -> range | slice:
    return window.get(var) or slice(0, var.size)  # a range would need the size as a plain number


def extent(var: Var, window: Window) -> int:
    return len(window[var]) if window.get(var) else var.size


def aligner(dims: Dims, target: Dims) -> Callable[[Tensor], Tensor] | None:
    """What makes a tensor over `dims` broadcast against one over `target`, if anything is needed."""
    if dims == target[len(target) - len(dims) :]:
        return None
    key = tuple(slice(None) if var in dims else None for var in target[target.index(dims[0]) :])
    return lambda tensor: tensor[key]


def spread(tensor: Tensor, dims: Dims, target: Dims, window: Window) -> Tensor:
    """A tensor over `dims`, as a view with exactly the axes `target`, in that order."""
    if dims == target:
        return tensor
    ordered = tensor.permute([dims.index(var) for var in target if var in dims])
    if len(dims) == len(target):
        return ordered
    key = tuple(slice(None) if var in dims else None for var in target)
    return ordered[key].expand([extent(var, window) for var in target])


def as_stride(index: Expr) -> tuple[Var, int, int] | None:
    """An index of the form start + step × variable, as (variable, start, step)."""
    terms, start = linear(index)
    match list(terms.items()):
        case [(Var() as var, step)] if step > 0:
            return var, start, step
    return None


class Reader:
    """Reads a tensor at `indices`. Its first axes may already be over the variables `leading`, cut to the window.

    Attributes:
        gathered: The indices whose values the caller must supply. The rest are slices.
    """

    def __init__(
        self, indices: Sequence[Expr], shape: Sequence[int], leading: Dims, order: Callable[[Sequence[Var]], Dims]
    ) -> None:
        self._indices = (*leading, *indices)
        self._leading = len(leading)
        strides = [as_stride(index) for index in self._indices]
        # A slice serves an axis only if no other axis involves its variable.
        self._slices = {
            axis: stride
            for axis, stride in enumerate(strides)
            if stride and sum(stride[0] in index.free for index in self._indices) == 1
        }
        remaining = [axis for axis, index in enumerate(self._indices) if not isinstance(index, Const)]
        self._gathers = [axis for axis in remaining if axis not in self._slices]
        self._front = [remaining.index(axis) for axis in (*self._gathers, *self._slices)]
        self.gathered = [self._indices[axis] for axis in self._gathers]
        self.joint = order(free_in(self.gathered))
        self._own = [order(index.free) for index in self.gathered]
        self._dims = (*self.joint, *(var for var, _, _ in self._slices.values()))
        self._sorted = order(self._dims)
        sizes = zip((var.size for var in self._dims[len(leading) :]), shape, strict=False)
        self._is_whole = self._dims == self._indices and all(is_known(own == stored) for own, stored in sizes)

    def __call__(self, tensor: Tensor, window: Window, indices: Sequence[Tensor], valid: Tensor | None) -> Tensor:
        """`valid`, over the same variables as the gathered indices, marks the reads that get a gradient."""
        if not window and self._is_whole:
            return spread(tensor, self._dims, self._sorted, window)
        key = tuple(self._key(axis, tensor.shape[axis], window) for axis in range(len(self._indices)))
        if any(item is not _EVERYTHING for item in key):
            tensor = tensor[key]
        if self._gathers:
            places = [
                spread(index - span(dims[0], window).start if axis < self._leading else index, dims, self.joint, window)
                for axis, index, dims in zip(self._gathers, indices, self._own, strict=True)
            ]
            tensor = _gather(tensor.permute(self._front), places)
            if valid is not None and tensor.requires_grad:
                tensor = torch.where(valid[(..., *[None] * len(self._slices))], tensor, tensor.detach())
        return spread(tensor, self._dims, self._sorted, window)

    def _key(self, axis: int, size: int, window: Window) -> Any:
        index = self._indices[axis]
        if isinstance(index, Const):
            return index.value
        if axis < self._leading or axis not in self._slices:
            return _EVERYTHING
        var, start, step = self._slices[axis]
        part = span(var, window)
        if is_known(extent(var, window) == size):
            return _EVERYTHING
        return slice(start + step * part.start, start + step * (part.stop - 1) + 1 if part.stop else start, step)


_EVERYTHING = slice(None)


def row_major(indices: Sequence[Any], shape: Sequence[int]) -> Any:
    """The position in a flattened array, from indices along its leading axes."""
    flat = indices[0]
    for index, size in zip(indices[1:], shape[1:], strict=False):
        flat = flat * size + index
    return flat


def _gather(tensor: Tensor, places: Sequence[Tensor]) -> Tensor:
    count = len(places)
    if count > 1 and not tensor.requires_grad:
        return tensor[tuple(places)]
    # On a CPU, the gradient of index_select adds up in a fixed order, and that of plain indexing does not.
    rows = tensor.flatten(0, count - 1).to(working_type(tensor.dtype) if tensor.requires_grad else tensor.dtype)
    rows = rows.index_select(0, row_major(places, tensor.shape).reshape(-1)).to(tensor.dtype)
    return rows.view((*places[0].shape, *tensor.shape[count:]))

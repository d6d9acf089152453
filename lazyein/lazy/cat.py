"""Lazy tensors joined along an axis."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from lazyein.dag.dispatch import operation
from lazyein.dag.keys import count_of
from lazyein.dag.products import Route, ThroughParts, route_of
from lazyein.errors import ShapeError
from lazyein.formula.expr import HALF_TYPES, Array
from lazyein.lazy.base import Key, LazyTensor
from lazyein.lazy.composite import promoted
from lazyein.lazy.formula import lower_call
from lazyein.lazy.non_lazy import lazify, value_of
from lazyein.shapes.sizes import all_equal, greatest, least

# Joins along one axis merge up to this many parts, so that appending in a loop builds a shallow tree.
MAX_MERGED = 256


class CatLazyTensor(ThroughParts, LazyTensor):
    """`torch.cat(parts, dim)`, for parts of one dtype. `dim` counts from the end."""

    _fields = ("parts", "dim_from_end")
    _assembles = True

    def __init__(self, parts: Sequence[LazyTensor], dim: int) -> None:
        self.parts, self.dim_from_end = tuple(parts), dim
        super().__init__(*self.parts)
        self._route = None
        if self.ndim > 1:
            routes = [route_of(part) for part in self.parts]
            counts = [route.operations for route in routes]
            operations = sum(counts) if dim >= -2 else greatest(*counts)
            workspace = greatest(*(route.workspace for route in routes)) + 2 * greatest(*self.matrix_shape)
            self._route = Route(operations, workspace, is_hidden=True)

    def _size(self) -> Sequence[int]:
        shape = list(self.parts[0].shape)
        shape[self.dim_from_end] = sum(self._lengths())
        return shape

    def _lengths(self) -> list[int]:
        return [part.shape[self.dim_from_end] for part in self.parts]

    def _dtype(self) -> torch.dtype:
        return self.parts[0].dtype

    def _formula(self) -> tuple[Array, Sequence[Any]]:
        return lower_call(torch.cat, self.parts, self.dim_from_end)

    def _assembled(self) -> Tensor:
        return torch.cat([value_of(part) for part in self.parts], self.dim_from_end)

    def _route_for(self, transposed: bool = False) -> Route | None:
        # Side by side, the parts' products are added up, and each would be rounded to a half type first.
        is_rounded = self.dtype in HALF_TYPES and self.dim_from_end == (-2 if transposed else -1)
        return None if is_rounded else super()._route_for(transposed)

    def _product(self, rhs: Tensor) -> Tensor:
        dim = self.dim_from_end
        if dim == -1:  # [A B] [u; v] = A u + B v
            first, *others = zip(self.parts, rhs.split(self._lengths(), -2), strict=True)
            return sum((part._matmul(piece) for part, piece in others), first[0]._matmul(first[1]))
        is_shared = dim == -2 or rhs.ndim < -dim or rhs.shape[dim] == 1
        pieces = [rhs] * len(self.parts) if is_shared else rhs.split(self._lengths(), dim)
        return torch.cat([part._matmul(piece) for part, piece in zip(self.parts, pieces, strict=True)], dim)

    def _transpose_nonbatch(self) -> LazyTensor:
        if self._is_tangled:
            return super()._transpose_nonbatch()
        dim = {-1: -2, -2: -1}.get(self.dim_from_end, self.dim_from_end)
        return CatLazyTensor([part._transpose_nonbatch() for part in self.parts], dim)

    def _getitem(self, *keys: Key) -> LazyTensor:
        axis = self.ndim + self.dim_from_end
        key = keys[axis]
        if self._is_tangled or not isinstance(key, slice) or not count_of(key):
            return super()._getitem(*keys)
        lengths = self._lengths()
        shares = [share_of(key, *place) for place in zip(accumulate(lengths, initial=0), lengths, strict=False)]
        parts = [
            part._getitem(*keys[:axis], share, *keys[axis + 1 :])
            for part, share in zip(self.parts, shares, strict=True)
            if count_of(share)
        ]
        return concatenate(parts, self.dim_from_end)

    def _diagonal(self) -> LazyTensor:
        """Each part has a stretch of it, so that no entry is computed for more than one."""
        dim = self.dim_from_end
        if self._is_tangled or not self.numel():
            return super()._diagonal()
        if dim < -2:
            return concatenate([part._diagonal() for part in self.parts], dim + 1)
        starts = accumulate(self._lengths(), initial=0)
        places = [
            (part, start) for part, start in zip(self.parts, starts, strict=False) if start < least(*self.matrix_shape)
        ]
        return concatenate([part.diagonal(start if dim == -2 else -start, -2, -1) for part, start in places], -1)

    def _cast(self, dtype: torch.dtype) -> LazyTensor | None:
        return None if self._is_tangled else CatLazyTensor([part.to(dtype) for part in self.parts], self.dim_from_end)


def share_of(key: slice, start: int, size: int) -> slice:
    """What a slice selects of the `size` places from `start` on, counted from there."""
    first = key.start - start if key.start >= start else (key.start - start) % key.step
    stop = min(key.stop - start, size)
    return slice(first, stop, key.step) if first < stop else slice(0, 0, 1)


@operation("cat", "concat", "concatenate")
def concatenate(tensors: Sequence[Any], dim: int = 0, *, axis: int | None = None) -> LazyTensor:
    """`torch.cat`"""
    parts = promoted([lazify(tensor) for tensor in tensors])
    parts = tuple(part for part in parts if part.shape != (0,)) or parts[:1]  # torch lets these join any shape
    dim, rank = dim if axis is None else axis, parts[0].ndim
    if not all(part.ndim for part in parts):
        raise RuntimeError("a 0-d tensor cannot be concatenated. Give it an axis with [None].")
    if not -rank <= dim < rank:
        raise IndexError(f"dim {dim} is out of range for shape {tuple(parts[0].shape)}.")
    dim %= rank
    if not all_equal((part.ndim, part.shape[:dim], part.shape[dim + 1 :]) for part in parts):
        raise ShapeError(f"cannot join shapes {[tuple(part.shape) for part in parts]} along axis {dim}.")
    parts = tuple(part for part in parts if part.shape[dim]) or parts[:1]
    merged = [piece for part in parts for piece in _pieces(part, dim - rank)]
    return parts[0] if len(parts) == 1 else CatLazyTensor(merged if len(merged) <= MAX_MERGED else parts, dim - rank)


def _pieces(part: LazyTensor, dim: int) -> Sequence[LazyTensor]:
    if isinstance(part, CatLazyTensor) and part.dim_from_end == dim and part._origin is None:
        return part.parts
    return [part]

"""Sparse tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lazyein.dag.keys import count_of, is_whole
from lazyein.dag.products import Route, carries_derivatives
from lazyein.formula.expr import Array, working_type
from lazyein.lazy.base import Key, LazyTensor
from lazyein.tracing.arrays import broadcast_shapes

# What torch's sparse products take on every device.
_NATIVE_TYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)
_NATIVE_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)


class SparseLazyTensor(LazyTensor):
    """A sparse tensor of any layout, not copied. Its gradient is sparse too, with the entries that it has."""

    _assembles = True

    def __init__(self, tensor: Tensor) -> None:
        if not isinstance(tensor, Tensor) or tensor.layout == torch.strided:
            raise TypeError("expected a sparse tensor. For anything else, use le.lazify.")
        super().__init__(tensor)
        self.tensor = tensor
        stored = (tensor._values() if tensor.is_sparse else tensor.detach().values()).numel()
        self._route = _route_for(stored, tensor.shape)

    def _size(self) -> Sequence[int]:
        return self.tensor.shape

    def _dtype(self) -> torch.dtype:
        return self.tensor.dtype

    def _over_dense_tensors(self) -> CoordinateLazyTensor:
        """Made anew for each use, since it may hold copies of the values."""
        with torch.enable_grad():
            return CoordinateLazyTensor(*_coordinates(self.tensor), self.shape)

    def _formula(self) -> tuple[Array, Sequence[Any]]:
        return self._over_dense_tensors()._formula()

    def _get_indices(self, *indices: Any) -> Any:
        return self[indices]

    @property
    def requires_grad(self) -> bool:
        return self.tensor.requires_grad

    def _multiplies_natively(self, rhs: Tensor) -> bool:
        """Torch's own gradient for the matrix would be dense."""
        tensor = self.tensor
        is_plain = tensor.ndim == tensor.sparse_dim() == 2 and tensor.layout in _NATIVE_LAYOUTS
        return is_plain and self.dtype in _NATIVE_TYPES and not carries_derivatives(tensor) and rhs.numel() > 0

    def _matmul(self, rhs: Tensor) -> Tensor:
        if self._multiplies_natively(rhs):
            return _native_product(self.tensor, rhs)
        return self._over_dense_tensors()._matmul(rhs)

    def _t_matmul(self, rhs: Tensor) -> Tensor:
        if self._multiplies_natively(rhs):
            return _native_product(self.tensor.t(), rhs)
        return self._over_dense_tensors()._t_matmul(rhs)

    def _assembled(self) -> Tensor:
        return self._over_dense_tensors()._assembled()

    def _getitem(self, *keys: Key) -> LazyTensor:
        return self if all(map(is_whole, keys, self.shape)) else self._over_dense_tensors()._getitem(*keys)

    def _diagonal(self) -> LazyTensor:
        return self._over_dense_tensors()._diagonal()

    def _cast(self, dtype: torch.dtype) -> LazyTensor:
        return self._over_dense_tensors()._cast(dtype)


class CoordinateLazyTensor(LazyTensor):
    """`values[k]` at `places[:, k]`, and zero elsewhere. The places are distinct, and in row-major order."""

    _assembles = True

    def __init__(self, places: Tensor, values: Tensor, shape: Sequence[int]) -> None:
        super().__init__(places, values)
        self.places, self.values, self._shape = places, values, tuple(shape)
        self._route = _route_for(len(values), shape)

    def _size(self) -> Sequence[int]:
        return self._shape

    def _dtype(self) -> torch.dtype:
        return self.values.dtype

    def _get_indices(self, *indices: Any) -> Tensor:
        if not len(self.values):
            return self.values.sum(dtype=self.dtype)
        if not indices:
            return self.values[0]
        known, wanted = _flat(self.places, self.shape), _flat(indices, self.shape)
        place = torch.searchsorted(known, wanted).clamp(0, len(known) - 1)
        value = self.values[place]
        return torch.where(known[place] == wanted, value, torch.zeros_like(value))

    def _matmul(self, rhs: Tensor) -> Tensor:
        return self._scattered(self.places[-2], self.places[-1], self.shape[-2], rhs)

    def _t_matmul(self, rhs: Tensor) -> Tensor:
        return self._scattered(self.places[-1], self.places[-2], self.shape[-1], rhs)

    def _scattered(self, rows: Tensor, cols: Tensor, height: int, rhs: Tensor) -> Tensor:
        """Each entry adds its multiple of a row of `rhs` to a row of the result."""
        batch, wide = broadcast_shapes(self.batch_shape, rhs.shape[:-2]), working_type(self.dtype)
        rank = len(batch)
        # The batch axes that the entries have go with the rows, and those that only `rhs` has with the columns.
        own = {rank - len(self.batch_shape) + axis: axis for axis, size in enumerate(self.batch_shape) if size != 1}
        order = [*own, rank, *(axis for axis in range(rank) if axis not in own), rank + 1]
        source = rhs.to(wide).expand(*batch, -1, -1).permute(order)
        matrices = [self.places[axis] for axis in own.values()]
        terms = source[*matrices, cols]
        terms = terms * self.values.to(wide).reshape(-1, *[1] * (terms.ndim - 1))
        leading = (*source.shape[: len(own)], height)
        result = terms.new_zeros(math.prod(leading), *terms.shape[1:])
        result.index_add_(0, _flat([*matrices, rows], leading), terms)
        return result.unflatten(0, leading).movedim(list(range(rank + 2)), order).to(self.dtype)

    def _assembled(self) -> Tensor:
        if not self.shape:
            return self.values.sum(dtype=self.dtype)
        return self.values.new_zeros(self.shape).index_put_(tuple(self.places), self.values)

    def _kept(self, kept: Tensor, places: Sequence[Tensor], shape: Sequence[int]) -> LazyTensor:
        with torch.enable_grad():
            return CoordinateLazyTensor(torch.stack(list(places)), self.values[kept], shape)

    def _getitem(self, *keys: Key) -> LazyTensor:
        slices = [key for key in keys if isinstance(key, slice)]
        if not slices or len(slices) < len(keys) or self.places.is_meta:
            return super()._getitem(*keys)
        # The first axis is sorted, so only its own run of entries is searched.
        start, stop = torch.searchsorted(self.places[0], self.places.new_tensor([slices[0].start, slices[0].stop]))
        run = self.places[:, start:stop]
        tests = [
            (p >= k.start) & (p < k.stop) & ((p - k.start) % k.step == 0) for p, k in zip(run, slices, strict=True)
        ]
        kept = torch.stack(tests).all(0).nonzero()[:, 0]
        places = [(p[kept] - key.start) // key.step for p, key in zip(run, slices, strict=True)]
        return self._kept(kept + start, places, [count_of(key) for key in keys])

    def _diagonal(self) -> LazyTensor:
        kept = (self.places[-2] == self.places[-1]).nonzero()[:, 0]
        return self._kept(kept, list(self.places[:-1, kept]), (*self.batch_shape, min(self.matrix_shape)))

    def _cast(self, dtype: torch.dtype) -> LazyTensor:
        with torch.enable_grad():
            return CoordinateLazyTensor(self.places, self.values.to(dtype), self.shape)


def _route_for(stored: int, shape: Sequence[int]) -> Route | None:
    each = stored // max(math.prod(shape[:-2]), 1) + 1
    return Route(each, 2 * each, is_hidden=True) if len(shape) > 1 else None


def _flat(indices: Any, shape: Sequence[int]) -> Any:
    """The row-major position."""
    flat = None
    for index, size in zip(indices, shape, strict=True):
        flat = index if flat is None else flat * size + index
    return flat


def _native_product(matrix: Tensor, rhs: Tensor) -> Tensor:
    if rhs.ndim == 2:
        is_vector = rhs.shape[1] == 1 and matrix.layout == torch.sparse_csr
        return torch.mv(matrix, rhs[:, 0])[:, None] if is_vector else matrix @ rhs
    columns = rhs.movedim(-2, 0)
    return (matrix @ columns.flatten(1)).unflatten(1, columns.shape[1:]).movedim(0, -2)


def _coordinates(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The places and values of any layout, one number at each place."""
    coo = (tensor if tensor.is_sparse else _uncompressed(tensor)).coalesce()
    places, values = coo.indices(), coo.values()
    if values.ndim == 1:
        return places, values
    inner = torch.ones(values.shape[1:], dtype=torch.bool, device=values.device).nonzero().T
    return torch.cat([places.repeat_interleave(inner.shape[1], 1), inner.repeat(1, len(values))]), values.flatten()


def _uncompressed(tensor: Tensor) -> Tensor:
    """A compressed tensor in COO layout. Torch's own conversion takes no batch, and has no gradient for blocks."""
    by_rows = tensor.layout in (torch.sparse_csr, torch.sparse_bsr)
    starts = (tensor.crow_indices() if by_rows else tensor.ccol_indices()).long()
    minor = (tensor.col_indices() if by_rows else tensor.row_indices()).long()
    values, rank = tensor.values(), minor.ndim - 1
    lines = torch.arange(starts.shape[-1] - 1, device=starts.device).expand(*starts.shape[:-1], -1)
    major = lines.flatten().repeat_interleave(starts.diff().flatten(), output_size=minor.numel()).view(minor.shape)
    rows, cols = (major, minor) if by_rows else (minor, major)
    is_blocked = tensor.layout in (torch.sparse_bsr, torch.sparse_bsc)
    grid = torch.meshgrid(
        *(torch.arange(n, device=starts.device) for n in values.shape[: rank + 1 + 2 * is_blocked]), indexing="ij"
    )
    if is_blocked:
        height, width = values.shape[rank + 1 : rank + 3]
        rows, cols = rows[..., None, None] * height + grid[-2], cols[..., None, None] * width + grid[-1]
    places = torch.stack([*grid[:rank], rows, cols]).flatten(1)
    is_sorted = tensor.layout == torch.sparse_csr
    return torch.sparse_coo_tensor(
        places, values.flatten(0, rows.ndim - 1), tensor.shape, is_coalesced=is_sorted, check_invariants=False
    )

"""Sparse tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lazyein._torch import coo_indices, coo_values
from lazyein.backends.tiled.reads import row_major
from lazyein.dag.keys import count_of, is_whole
from lazyein.dag.products import Route, carries_derivatives
from lazyein.dag.sparse_product import Layout, room_on, sparse_product, uncompressed
from lazyein.formula.expr import Array, working_type
from lazyein.lazy.base import Key, LazyTensor, Wrapper
from lazyein.shapes.sizes import greatest
from lazyein.tracing.arrays import broadcast_shapes

# What is allocated for each entry to list its place, sort the list, and then search it or filter it.
LISTING_BYTES = 96


class SparseLazyTensor(Wrapper, LazyTensor):
    """A sparse tensor of any layout, not copied. Its gradient is sparse too, with the entries that it has."""

    _fields = ("tensor",)
    _assembles = _is_alias = True

    def __init__(self, tensor: Tensor) -> None:
        if not isinstance(tensor, Tensor) or tensor.layout == torch.strided:
            raise TypeError("expected a sparse tensor. For anything else, use le.lazify.")
        super().__init__(tensor)
        self.tensor = tensor
        stored = (coo_values(tensor) if tensor.is_sparse else tensor.detach().values()).numel()
        self._route = _sparse_route(stored, tensor.shape)

    def _over_dense_tensors(self) -> CoordinateLazyTensor:
        """Made anew for each use, since it may hold copies of the values."""
        with torch.enable_grad():
            return _as_coordinates(self.tensor)

    def _formula(self) -> tuple[Array, Sequence[Any]]:
        return self._over_dense_tensors()._formula()

    @property
    def requires_grad(self) -> bool:
        return self.tensor.requires_grad

    def _matmul(self, rhs: Tensor) -> Tensor:
        return self._over_dense_tensors()._matmul(rhs)

    def _t_matmul(self, rhs: Tensor) -> Tensor:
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
    """`values[k]` at the index `places[axis][k]` along each axis, and zero elsewhere. Nothing is copied.

    Args:
        compressed: The axis of a matrix, if any, for which `places` says where each line's entries start, as in CSR
            and CSC. A line's entries are then distinct and in order.
        is_sorted: Whether the places are distinct and in row-major order. Values at the same place add up.
    """

    _fields = ("places", "values", "_shape", "compressed", "is_sorted")
    _assembles = True
    compressed: int | None = None
    is_sorted = True

    def __init__(
        self,
        places: Sequence[Tensor],
        values: Tensor,
        shape: Sequence[int],
        compressed: int | None = None,
        is_sorted: bool = True,
    ) -> None:
        super().__init__(places, values)
        self.places, self.values, self._shape = tuple(places), values, tuple(shape)
        self.compressed, self.is_sorted = compressed, is_sorted
        self._route = _sparse_route(len(values), shape)

    def _size(self) -> Sequence[int]:
        return self._shape

    def _dtype(self) -> torch.dtype:
        return self.values.dtype

    def _listed(self) -> tuple[Sequence[Tensor], Tensor]:
        """The distinct places in row-major order, as 64-bit indices, and their values."""
        places = [place.long() for place in uncompressed(self.places, self.compressed)]
        if self.is_sorted:
            return places, self.values
        known, owners = row_major(places, self.shape).unique(return_inverse=True)
        values = self.values.new_zeros(len(known)).index_add(0, owners, self.values)
        return torch.unravel_index(known, self._shape), values

    def _may_list(self) -> bool:
        return LISTING_BYTES * len(self.values) <= room_on(self.values.device)

    def _get_indices(self, *indices: Any) -> Tensor:
        if not len(self.values) or not indices:
            return self.values.sum(dtype=self.dtype)
        if self.compressed is not None and not self._may_list():
            values, (place, is_found) = self.values, self._search_line(self.compressed, indices)
        else:
            places, values = self._listed()
            known, wanted = row_major(places, self.shape), row_major(indices, self.shape)
            place = torch.searchsorted(known, wanted).clamp(0, len(known) - 1)
            is_found = known[place] == wanted
        value = values[place]
        return torch.where(is_found, value, torch.zeros_like(value))

    def _search_line(self, axis: int, indices: Sequence[Any]) -> tuple[Tensor, Tensor]:
        """Where an entry is stored, and whether it is. This binary search is slow to plan, but copies nothing."""
        starts, known, wanted, last = self.places[axis], self.places[1 - axis], indices[1 - axis], len(self.values) - 1
        place, stop = starts[indices[axis]].long(), starts[indices[axis] + 1].long()
        for bit in reversed(range(min(last, self.shape[1 - axis] - 1).bit_length())):
            further = place + 2**bit
            place = place + 2**bit * ((further < stop) & (known[further.clamp(0, last)] <= wanted))
        return place.clamp(0, last), (place < stop) & (known[place.clamp(0, last)] == wanted)

    def _t_matmul(self, rhs: Tensor) -> Tensor:
        return self._matmul(rhs, transposed=True)

    def _layout(self, shape: Sequence[int]) -> Layout:
        return Layout(tuple(shape), self.compressed, self.is_sorted, room_on(self.values.device))

    def _matmul(self, rhs: Tensor, transposed: bool = False) -> Tensor:
        wide = rhs.to(working_type(self.dtype))
        if self.ndim == rhs.ndim == 2:
            return sparse_product(self._layout(self._shape), self.places, self.values, wide, transposed).to(self.dtype)
        batch = broadcast_shapes(self.batch_shape, rhs.shape[:-2])
        rank = len(batch)
        # The batch axes that the entries have make one block-diagonal matrix, and the others are further columns.
        own = {rank - len(self.batch_shape) + axis: axis for axis, size in enumerate(self.batch_shape) if size != 1}
        order = [*own, rank, *(axis for axis in range(rank) if axis not in own), rank + 1]
        source = wide.expand(*batch, -1, -1).permute(order)
        blocks, columns = source.shape[: len(own)], source.shape[len(own) + 1 :]
        matrices = [self.places[axis].long() for axis in own.values()]
        places = [row_major([*matrices, self.places[axis]], (*blocks, self.shape[axis])) for axis in (-2, -1)]
        layout = self._layout([math.prod(blocks) * size for size in self.matrix_shape])
        result = sparse_product(layout, places, self.values, source.flatten(0, len(own)).flatten(1), transposed)
        result = result.reshape(*blocks, self.shape[-1 if transposed else -2], *columns)
        return result.movedim(list(range(rank + 2)), order).to(self.dtype)

    def _assembled(self) -> Tensor:
        if not self.shape:
            return self.values.sum(dtype=self.dtype)
        result = self.values.new_zeros(self.shape)
        for part, places in self._layout(self._shape).pieces(self.places, 8 * self.ndim):
            result.index_put_(tuple(places), self.values[part], accumulate=True)
        return result

    def _getitem(self, *keys: Key) -> LazyTensor:
        slices = [key for key in keys if isinstance(key, slice)]
        if not slices or len(slices) < len(keys) or self.values.is_meta or not self._may_list():
            return super()._getitem(*keys)
        listed, values = self._listed()
        # The first axis is sorted, so only its own run of entries is searched.
        start, stop = torch.searchsorted(
            listed[0].contiguous(), listed[0].new_tensor([slices[0].start, slices[0].stop])
        )
        run = [place[start:stop] for place in listed]
        tests = [
            (p >= k.start) & (p < k.stop) & ((p - k.start) % k.step == 0) for p, k in zip(run, slices, strict=True)
        ]
        kept = torch.stack(tests).all(0).nonzero()[:, 0]
        places = [(p[kept] - key.start) // key.step for p, key in zip(run, slices, strict=True)]
        return CoordinateLazyTensor(places, values[kept + start], [count_of(key) for key in keys])

    def _diagonal(self) -> LazyTensor:
        found = []
        for part, (*batch, rows, cols) in self._layout(self._shape).pieces(self.places, 0):
            kept = (rows == cols).nonzero()[:, 0]
            found.append([kept + (part.start or 0), *(place[kept].long() for place in (*batch, rows))])
        kept, *places = map(torch.cat, zip(*found, strict=True))
        shape, is_sorted = (*self.batch_shape, min(self.matrix_shape)), self.is_sorted or self.compressed is not None
        return CoordinateLazyTensor(places, self.values[kept], shape, is_sorted=is_sorted)

    def _cast(self, dtype: torch.dtype) -> LazyTensor:
        # Values at the same place add up before they are converted.
        is_distinct = self.is_sorted or self.compressed is not None
        places, values = (self.places, self.values) if is_distinct else self._listed()
        return CoordinateLazyTensor(places, values.to(dtype), self.shape, self.compressed, self.compressed != 1)


def _sparse_route(stored: int, shape: Sequence[int]) -> Route | None:
    """A product may copy its operand and its result, and for a batch it makes two 64-bit indices for each entry."""
    if len(shape) < 2:
        return None
    matrices = math.prod(shape[:-2])
    each = stored // max(matrices, 1) + 1
    return Route(each, greatest(*shape[-2:]) + 6 * each * (matrices > 1), is_hidden=True)


def _as_coordinates(tensor: Tensor) -> CoordinateLazyTensor:
    """On the tensor's own memory, unless it has blocks, dense axes or a compressed batch."""
    shape, is_plain = tensor.shape, tensor.dense_dim() == 0
    if is_plain and tensor.ndim == 2 and tensor.layout == torch.sparse_csr:
        return CoordinateLazyTensor((tensor.crow_indices(), tensor.col_indices()), tensor.values(), shape, 0)
    if is_plain and tensor.ndim == 2 and tensor.layout == torch.sparse_csc:
        return CoordinateLazyTensor((tensor.row_indices(), tensor.ccol_indices()), tensor.values(), shape, 1, False)
    if is_plain and tensor.is_sparse and tensor.ndim and not carries_derivatives(tensor):
        places, values = coo_indices(tensor), coo_values(tensor)
        return CoordinateLazyTensor(places.unbind(), values, shape, None, tensor.is_coalesced())
    places, values = _coordinates(tensor)
    return CoordinateLazyTensor(places.unbind(), values, shape)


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

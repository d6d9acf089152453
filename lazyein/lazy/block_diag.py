"""Block-diagonal matrices."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from lazyein._torch import base_of, is_transformed
from lazyein.dag.keys import count_of, own_batch
from lazyein.dag.products import Route, route_of
from lazyein.lazy.base import Key, LazyTensor
from lazyein.lazy.cat import concatenate, share_of
from lazyein.lazy.composite import Change, Composite, as_matrices, submatrix
from lazyein.lazy.non_lazy import NonLazyTensor, value_of
from lazyein.shapes.sizes import greatest
from lazyein.tracing.arrays import broadcast_shapes


class BlockDiagLazyTensor(Composite):
    """Matrices of any shapes, corner to corner, with zeros elsewhere. Their batch axes broadcast."""

    _fields = ("*parts",)
    _copies_entries = _assembles = True

    def __init__(self, *blocks: LazyTensor | Tensor) -> None:
        self.parts = as_matrices(blocks, "the blocks")
        super().__init__(*self.parts)
        routes = [route_of(block) for block in self.parts]
        workspace = greatest(*(route.workspace for route in routes)) + greatest(*self.matrix_shape)
        self._route = Route(sum(route.operations for route in routes), workspace, is_hidden=True)

    def _size(self) -> Sequence[int]:
        batch = broadcast_shapes(*{block.batch_shape for block in self.parts})
        return (*batch, *(sum(block.shape[axis] for block in self.parts) for axis in (-2, -1)))

    def _placed(self) -> list[tuple[LazyTensor, int, int]]:
        """Each block, with its first row and first column."""
        tops, lefts = (accumulate([block.shape[axis] for block in self.parts], initial=0) for axis in (-2, -1))
        return list(zip(self.parts, tops, lefts, strict=False))

    def _stacked(self) -> Tensor | None:
        """The blocks as one tensor, without a copy, if they are evenly spaced constants in one, as from `unbind`."""
        tensors = [block.tensor for block in self.parts if isinstance(block, NonLazyTensor)]
        if len(tensors) < max(len(self.parts), 2) or is_transformed() or self.batch_shape or not self.numel():
            return None
        first, step = tensors[0], tensors[1].storage_offset() - tensors[0].storage_offset()
        if step < 0 or type(first) is not Tensor or base_of(first) is None:
            return None

        def layout(tensor: Tensor, place: int) -> tuple[Any, ...]:
            start = tensor.storage_offset() - place * step
            return id(base_of(tensor)), tensor.shape, tensor.stride(), start, tensor.is_conj(), tensor.is_neg()

        expected = layout(first, 0)
        if any(tensor.requires_grad or layout(tensor, place) != expected for place, tensor in enumerate(tensors)):
            return None
        return first.as_strided((len(tensors), *first.shape), (step, *first.stride()))

    def _get_indices(self, *indices: Any) -> Tensor:
        *batch, row, col = indices
        if (stack := self._stacked()) is not None:
            _, height, width = stack.shape
            entry = stack[row // height, row % height, col % width]
            return torch.where(row // height == col // width, entry, torch.zeros_like(entry))
        entry = torch.zeros_like(row, dtype=self.dtype)
        for block, top, left in self._placed():
            height, width = block.matrix_shape
            if height and width:
                is_inside = (row >= top) & (row < top + height) & (col >= left) & (col < left + width)
                place = (row - top).clamp(0, height - 1), (col - left).clamp(0, width - 1)
                entry = torch.where(is_inside, block[*own_batch(block.batch_shape, batch), *place], entry)
        return entry

    def _product(self, rhs: Tensor) -> Tensor:
        if (stack := self._stacked()) is not None:
            return (stack @ rhs.unflatten(-2, (len(stack), stack.shape[-1]))).flatten(-3, -2)
        batch = broadcast_shapes(self.batch_shape, rhs.shape[:-2])
        pieces = rhs.expand(*batch, -1, -1).split([block.shape[-1] for block in self.parts], -2)
        return torch.cat([block._matmul(piece) for block, piece in zip(self.parts, pieces, strict=True)], -2)

    def _assembled(self) -> Tensor:
        values = [value_of(block) for block in self.parts]
        # Under vmap the result must be batched if any block is, and a sum of no entries of each is that.
        result = torch.stack([value[..., :0].sum(dtype=self.dtype) for value in values]).new_zeros(self.shape)
        for value, (_, top, left) in zip(values, self._placed(), strict=True):
            result[..., top : top + value.shape[-2], left : left + value.shape[-1]] = value
        return result

    def _rebuilt(self, change: Change) -> LazyTensor:
        return BlockDiagLazyTensor(*(change(block, 2) for block in self.parts))

    def _submatrix(self, rows: Key, cols: Key) -> LazyTensor | None:
        if not (isinstance(rows, slice) and isinstance(cols, slice)):
            return None
        blocks = []
        for block, top, left in self._placed():
            own = share_of(rows, top, block.shape[-2]), share_of(cols, left, block.shape[-1])
            if count_of(own[0]) or count_of(own[1]):
                blocks.append(submatrix(block, *own))
        result = blocks[0] if len(blocks) == 1 else BlockDiagLazyTensor(*blocks)
        return result.expand(*self.batch_shape, *result.matrix_shape)

    def _main_diagonal(self) -> LazyTensor | None:
        if any(block.shape[-2] != block.shape[-1] for block in self.parts):
            return None
        if (stack := self._stacked()) is not None:
            return NonLazyTensor(stack.diagonal(0, -2, -1)).flatten()
        diagonals = [block._diagonal() for block in self.parts]
        if self.batch_shape:
            diagonals = [diagonal.expand(*self.batch_shape, -1) for diagonal in diagonals]
        return concatenate(diagonals, -1)

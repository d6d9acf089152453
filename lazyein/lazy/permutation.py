"""Permutation matrices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lazyein.dag.products import Route
from lazyein.errors import ShapeError
from lazyein.lazy.base import LazyTensor
from lazyein.tracing.arrays import broadcast_shapes


class PermutationLazyTensor(LazyTensor):
    """Row i has its 1 in column `order[i]`. The last axis of `order` holds 0 to n - 1; the others are a batch."""

    _fields = ("order", "_type")

    def __init__(self, order: Tensor, dtype: torch.dtype | None = None) -> None:
        if not order.ndim or order.dtype != torch.int64:
            raise ShapeError(f"an order is an int64 tensor with an axis, not {order.dtype} of shape {order.shape}.")
        super().__init__(order)
        self.order, self._type = order, dtype or torch.get_default_dtype()
        self._route = Route(order.shape[-1], 0, is_hidden=True)

    def _size(self) -> Sequence[int]:
        return (*self.order.shape, self.order.shape[-1])

    def _dtype(self) -> torch.dtype:
        return self._type

    def _get_indices(self, *indices: Any) -> Tensor:
        *batch, row, col = indices
        is_one = self.order[*batch, row] == col
        return is_one.to(self._type)

    def _matmul(self, rhs: Tensor) -> Tensor:
        if self.order.ndim == 1:
            return rhs.index_select(-2, self.order)
        shape = (*broadcast_shapes(self.batch_shape, rhs.shape[:-2]), *rhs.shape[-2:])
        return rhs.expand(shape).gather(-2, self.order.unsqueeze(-1).expand(shape))

    def _t_matmul(self, rhs: Tensor) -> Tensor:
        shape = (*broadcast_shapes(self.batch_shape, rhs.shape[:-2]), *rhs.shape[-2:])
        return rhs.new_empty(shape).scatter_(-2, self.order.unsqueeze(-1).expand(shape), rhs.expand(shape))

    def _transpose_nonbatch(self) -> LazyTensor:
        places = torch.arange(self.shape[-1], device=self.device).expand_as(self.order)
        return PermutationLazyTensor(torch.empty_like(self.order).scatter(-1, self.order, places), self._type)

    def _cast(self, dtype: torch.dtype) -> LazyTensor:
        return PermutationLazyTensor(self.order, dtype)


def is_permutation(order: Tensor, size: int) -> bool:
    """Whether indices that are in range name each of `size` places once."""
    return len(order) == size and bool(order.new_zeros(size, dtype=torch.bool).index_fill_(0, order, True).all())

"""The product of two lazy matrices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lazyein.errors import ShapeError
from lazyein.lazy.base import Key, LazyTensor
from lazyein.lazy.non_lazy import lazify
from lazyein.tracing.keys import length_of
from lazyein.tracing.rules.products import product_shape


class MatmulLazyTensor(LazyTensor):
    """`left @ right`. Their batch axes broadcast."""

    def __init__(self, left: LazyTensor | Tensor, right: LazyTensor | Tensor) -> None:
        self.left, self.right = lazify(left), lazify(right)
        if min(self.left.ndim, self.right.ndim) < 2:
            raise ShapeError(f"both factors must be matrices, not of shapes {self.left.shape} and {self.right.shape}.")
        check_product(self.left, self.right)
        super().__init__(self.left, self.right)

    def _size(self) -> Sequence[int]:
        return product_shape(self.left.shape, self.right.shape)

    def _dtype(self) -> torch.dtype:
        return self.left.dtype

    def _get_indices(self, *indices: Any) -> Tensor:
        *batch, row, col = indices
        left = self.left[*_own_batch(self.left, batch, 0), row, :]
        right = self.right[*_own_batch(self.right, batch, 0), :, col]
        return torch.dot(left, right)

    def _getitem(self, *keys: Key) -> LazyTensor:
        *batch, rows, cols = keys
        shape = [length_of(key) if isinstance(key, slice) else len(key) for key in keys]
        if torch.Size(shape).numel() > self.numel():  # the whole product is less work than its repeated parts
            return super()._getitem(*keys)
        inner, first = slice(0, self.left.shape[-1], 1), slice(0, 1, 1)
        left = self.left._getitem(*_own_batch(self.left, batch, first), rows, inner)
        right = self.right._getitem(*_own_batch(self.right, batch, first), inner, cols)
        return MatmulLazyTensor(left, right).expand(shape)

    def _matmul(self, rhs: Tensor) -> Tensor:
        if self._is_wider_inside():
            return super()._matmul(rhs)
        return self.left._matmul(self.right._matmul(rhs))

    def _t_matmul(self, rhs: Tensor) -> Tensor:
        return self._transpose_nonbatch()._matmul(rhs)

    def _is_wider_inside(self) -> bool:
        """If so, applying one factor after the other may not be the cheapest order, and the planner picks."""
        return self.left.shape[-1] > max(self.matrix_shape)

    def _transpose_nonbatch(self) -> LazyTensor:
        return MatmulLazyTensor(self.right.mT, self.left.mT)

    def _squeeze_batch(self, dim: int) -> LazyTensor:
        place = dim - self.ndim
        return MatmulLazyTensor(*(f.squeeze(place) if f.ndim >= -place else f for f in (self.left, self.right)))


def _own_batch(factor: LazyTensor, batch: Sequence[Any], broadcast: Any) -> list[Any]:
    """The factor's share of the batch keys, with `broadcast` on its axes of size 1."""
    keys = batch[len(batch) - len(factor.batch_shape) :]
    return [broadcast if size == 1 else key for key, size in zip(keys, factor.batch_shape, strict=True)]


def check_product(left: Any, right: Any) -> tuple[int, ...]:
    """The shape of `left @ right`, if torch would allow that product."""
    shape = product_shape(left.shape, right.shape)
    if left.dtype != right.dtype or left.dtype == torch.bool:
        raise RuntimeError(f"cannot multiply {left.dtype} by {right.dtype}. Give both one numeric dtype with .to().")
    return shape

"""Diagonal matrices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lazyein.errors import ShapeError
from lazyein.lazy.base import Key, LazyTensor
from lazyein.lazy.non_lazy import lazify


class DiagLazyTensor(LazyTensor):
    """A matrix that is zero off its diagonal. The last axis of `entries` is the diagonal; the others are a batch."""

    def __init__(self, entries: LazyTensor | Tensor) -> None:
        self.entries = lazify(entries)
        if not self.entries.ndim:
            raise ShapeError("a diagonal needs at least one axis. For a multiple of the identity, use s * le.eye(n).")
        super().__init__(self.entries)

    def _size(self) -> Sequence[int]:
        return (*self.entries.shape, self.entries.shape[-1])

    def _dtype(self) -> torch.dtype:
        return self.entries.dtype

    def _get_indices(self, *indices: Any) -> Tensor:
        *batch, row, col = indices
        entry = self.entries[*batch, row]
        return torch.where(row == col, entry, torch.zeros_like(entry))

    def _getitem(self, *keys: Key) -> LazyTensor:
        *batch, rows, cols = keys
        if isinstance(rows, slice) and isinstance(cols, slice) and rows == cols:
            return DiagLazyTensor(self.entries._getitem(*batch, rows))
        return super()._getitem(*keys)

    def _matmul(self, rhs: Tensor) -> Tensor:
        return self.entries.evaluate().unsqueeze(-1) * rhs

    _t_matmul = _matmul

    def _transpose_nonbatch(self) -> LazyTensor:
        return self

    def _squeeze_batch(self, dim: int) -> LazyTensor:
        return DiagLazyTensor(self.entries.squeeze(dim))


def diag(d: Any) -> DiagLazyTensor:
    """The matrix with `d` on its diagonal, or a batch of them if `d` has several axes."""
    return DiagLazyTensor(d)


def eye(n: int, *, dtype: torch.dtype | None = None, device: Any = None) -> DiagLazyTensor:
    """The n × n identity, in constant memory."""
    if n < 0:
        raise ShapeError(f"the size of an identity cannot be negative, but is {n}.")
    return DiagLazyTensor(torch.ones((), dtype=dtype, device=device).expand(n))

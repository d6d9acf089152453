"""Diagonal matrices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from lazyein.dag.keys import whole
from lazyein.dag.products import Route
from lazyein.errors import ShapeError
from lazyein.lazy.base import Key, LazyTensor
from lazyein.lazy.composite import Change, Composite
from lazyein.lazy.non_lazy import lazify, value_of
from lazyein.runtime.eager import entry_point


class DiagLazyTensor(Composite):
    """A matrix that is zero off its diagonal. The last axis of `entries` is the diagonal; the others are a batch."""

    _fields: ClassVar[tuple[str, ...]] = ("entries",)
    _copies_entries = True

    def __init__(self, entries: LazyTensor | Tensor) -> None:
        self.entries = lazify(entries)
        if not self.entries.ndim:
            raise ShapeError("a diagonal needs at least one axis. For a multiple of the identity, use s * le.eye(n).")
        super().__init__(self.entries)
        size = self.entries.shape[-1]
        self._route = Route(size, 0 if self.entries._is_stored else size, is_hidden=False)

    def _size(self) -> Sequence[int]:
        return (*self.entries.shape, self.entries.shape[-1])

    def _get_indices(self, *indices: Any) -> Tensor:
        *batch, row, col = indices
        entry = self.entries[*batch, row]
        return torch.where(row == col, entry, False)  # the one zero that promotes no dtype

    def _rebuilt(self, change: Change) -> LazyTensor:
        return DiagLazyTensor(change(self.entries, 1))

    def _product(self, rhs: Tensor) -> Tensor:
        return value_of(self.entries).unsqueeze(-1) * rhs

    def _transposed(self) -> LazyTensor:
        return self

    def _submatrix(self, rows: Key, cols: Key) -> LazyTensor | None:
        if isinstance(rows, slice) and isinstance(cols, slice) and rows == cols:
            return DiagLazyTensor(self.entries._getitem(*map(whole, self.batch_shape), rows))
        return None

    def _main_diagonal(self) -> LazyTensor:
        return self.entries


@entry_point
def diag(d: Any) -> DiagLazyTensor:
    """The matrix with `d` on its diagonal, or a batch of them if `d` has several axes."""
    return DiagLazyTensor(d)

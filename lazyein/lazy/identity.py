"""The identity matrix."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from lazyein.dag.keys import count_of, is_whole
from lazyein.errors import ShapeError
from lazyein.lazy.base import Key, LazyTensor
from lazyein.lazy.composite import Change
from lazyein.lazy.diag import DiagLazyTensor
from lazyein.lazy.permutation import PermutationLazyTensor, is_permutation
from lazyein.lazy.zero import ZeroLazyTensor
from lazyein.runtime.eager import entry_point
from lazyein.tracing.keys import as_integer


class IdentityLazyTensor(DiagLazyTensor):
    """The n × n identity, in constant memory."""

    _fields = ("entries",)

    def __init__(self, n: int, dtype: torch.dtype | None = None, device: Any = None) -> None:
        try:
            n = as_integer(n)
        except TypeError:
            raise TypeError(f"the size of an identity must be an int, not {n!r}. Convert it with int().") from None
        if n < 0:
            raise ShapeError(f"the size of an identity cannot be negative, but is {n}.")
        super().__init__(torch.ones((), dtype=dtype, device=device).expand(n))

    @classmethod
    def _from_fields(cls, ones: LazyTensor) -> LazyTensor:
        return DiagLazyTensor(ones) if ones.ndim > 1 else cls(ones.shape[0], ones.dtype, ones.device)

    def _rebuilt(self, change: Change) -> LazyTensor:
        return self._from_fields(change(self.entries, 1))

    def _product(self, rhs: Tensor) -> Tensor:
        return rhs.clone()

    def _submatrix(self, rows: Key, cols: Key) -> LazyTensor | None:
        size = self.shape[0]
        if isinstance(rows, slice) and isinstance(cols, slice):
            if rows.stop <= cols.start or cols.stop <= rows.start:
                return ZeroLazyTensor((count_of(rows), count_of(cols)), self.dtype, self.device)
            return IdentityLazyTensor(count_of(rows), self.dtype, self.device) if rows == cols else None
        if isinstance(rows, Tensor) and is_whole(cols, size) and is_permutation(rows, size):
            return PermutationLazyTensor(rows, self.dtype)
        if isinstance(cols, Tensor) and is_whole(rows, size) and is_permutation(cols, size):
            return PermutationLazyTensor(cols, self.dtype).mT
        return None


@entry_point
def eye(n: int, *, dtype: torch.dtype | None = None, device: Any = None) -> DiagLazyTensor:
    """The n × n identity, in constant memory."""
    return IdentityLazyTensor(n, dtype, device)

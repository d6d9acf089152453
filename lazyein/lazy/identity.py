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
from lazyein.lazy.non_lazy import NonLazyTensor
from lazyein.lazy.permutation import PermutationLazyTensor, is_permutation
from lazyein.lazy.zero import ZeroLazyTensor
from lazyein.runtime.eager import entry_point
from lazyein.tracing.keys import as_integer


class IdentityLazyTensor(DiagLazyTensor):
    """The n × n identity, in constant memory. Without a device, it is portable."""

    _fields = ("entries", "_is_portable")

    def __init__(self, n: int, dtype: torch.dtype | None = None, device: Any = None) -> None:
        try:
            n = as_integer(n)
        except TypeError:
            raise TypeError(f"the size of an identity must be an int, not {n!r}. Convert it with int().") from None
        if n < 0:
            raise ShapeError(f"the size of an identity cannot be negative, but is {n}.")
        ones = NonLazyTensor(torch.ones((), dtype=dtype, device=device).expand(n))
        ones._is_portable = device is None
        super().__init__(ones)

    @classmethod
    def _from_fields(cls, ones: LazyTensor, is_portable: bool = False) -> LazyTensor:
        if ones.ndim > 1:
            return DiagLazyTensor(ones)
        identity = cls(ones.shape[0], ones.dtype, ones.device)
        identity._is_portable = identity.entries._is_portable = is_portable
        return identity

    def _rebuilt(self, change: Change) -> LazyTensor:
        return self._from_fields(change(self.entries, 1), self._is_portable)

    def _get_indices(self, *indices: Any) -> Tensor:
        """It reads no tensor, so that a mask made of it depends on the indices alone."""
        row, col = indices
        return torch.where(row == col, torch.ones_like(self.entries[row]), False)

    def _product(self, rhs: Tensor) -> Tensor:
        return rhs.clone()

    def _submatrix(self, rows: Key, cols: Key) -> LazyTensor | None:
        size = self.shape[0]
        if isinstance(rows, slice) and isinstance(cols, slice):
            if rows.stop <= cols.start or cols.stop <= rows.start:
                return ZeroLazyTensor((count_of(rows), count_of(cols)), self.dtype, self.device)
            return self._rebuilt(lambda ones, _: ones._getitem(rows)) if rows == cols else None
        if isinstance(rows, Tensor) and is_whole(cols, size) and is_permutation(rows, size):
            return PermutationLazyTensor(rows, self.dtype)
        if isinstance(cols, Tensor) and is_whole(rows, size) and is_permutation(cols, size):
            return PermutationLazyTensor(cols, self.dtype).mT
        return None


@entry_point
def eye(n: int, *, dtype: torch.dtype | None = None, device: Any = None) -> DiagLazyTensor:
    """The n × n identity, in constant memory. Without `device`, it takes that of what it is combined with."""
    return IdentityLazyTensor(n, dtype, device)

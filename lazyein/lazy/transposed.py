"""The transpose of a node that has no rule of its own for it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from lazyein.dag.dispatch import operation
from lazyein.lazy.base import LazyTensor, Wrapper


@operation("_transpose_nonbatch")
class TransposedLazyTensor(Wrapper, LazyTensor):
    _fields = ("base",)

    def __init__(self, base: LazyTensor) -> None:
        super().__init__(base)
        self.base = base
        self._route = base._route if base._route_for(transposed=True) else None

    def _size(self) -> Sequence[int]:
        return (*self.base.batch_shape, *reversed(self.base.matrix_shape))

    def _get_indices(self, *indices: Any) -> Tensor:
        *batch, row, col = indices
        return self.base[*batch, col, row]

    def _matmul(self, rhs: Tensor) -> Tensor:
        return self.base._t_matmul(rhs)

    def _t_matmul(self, rhs: Tensor) -> Tensor:
        return self.base._matmul(rhs)

    def _transpose_nonbatch(self) -> LazyTensor:
        return self.base

    def _diagonal(self) -> LazyTensor:
        return self.base._diagonal()

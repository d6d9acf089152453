"""A matrix of zeros."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lazyein.dag.keys import count_of
from lazyein.dag.products import Route
from lazyein.formula.expr import Array, Const
from lazyein.lazy.base import Key, LazyTensor
from lazyein.lazy.formula import ExpressionLazyTensor
from lazyein.tracing.arrays import axes_of
from lazyein.tracing.rules.products import product_shape


class ZeroLazyTensor(ExpressionLazyTensor):
    """Zeros, in constant memory."""

    _fields = ("shape", "dtype", "device")

    def __init__(self, shape: Sequence[int], dtype: torch.dtype | None = None, device: Any = None) -> None:
        zero = Const(0, dtype or torch.get_default_dtype())
        super().__init__(Array(axes_of(shape), zero), [], torch.empty(0, device=device).device)
        self._route = Route(0, 0, is_hidden=False)

    def _of_shape(self, *shape: int) -> LazyTensor:
        return ZeroLazyTensor(shape, self.dtype, self.device)

    def _matmul(self, rhs: Tensor) -> Tensor:
        # A sum of no rows is zero, and keeps the result connected to `rhs` for autograd.
        zeros = rhs[..., :0, :].sum(-2, keepdim=True, dtype=rhs.dtype)
        return zeros.expand(product_shape(self.shape, rhs.shape)).clone()

    def _t_matmul(self, rhs: Tensor) -> Tensor:
        return self._transpose_nonbatch()._matmul(rhs)

    def _getitem(self, *keys: Key) -> LazyTensor:
        return self._of_shape(*map(count_of, keys))

    def _transpose_nonbatch(self) -> LazyTensor:
        return self._of_shape(*self.batch_shape, *reversed(self.matrix_shape))

    def _expand_batch(self, batch_shape: Sequence[int]) -> LazyTensor:
        return self._of_shape(*batch_shape, *self.matrix_shape)

    def _cast(self, dtype: torch.dtype) -> LazyTensor:
        return ZeroLazyTensor(self.shape, dtype, self.device)

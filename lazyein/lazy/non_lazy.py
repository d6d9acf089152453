"""A stored tensor as a lazy one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lazyein.lazy.base import Key, LazyTensor
from lazyein.tracing.operands import from_numpy

# How to lazify other libraries' objects. Each returns a lazy tensor, or None for an object that is not its kind.
CONVERTERS: list[Callable[[Any], LazyTensor | None]] = []


class NonLazyTensor(LazyTensor):
    """A dense tensor, not copied."""

    def __init__(self, tensor: Tensor) -> None:
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
            kind = tensor.layout if isinstance(tensor, Tensor) else type(tensor).__name__
            raise TypeError(f"expected a dense tensor, a NumPy array or a lazy tensor, not {kind}.")
        super().__init__(tensor)
        self.tensor = tensor

    def _size(self) -> Sequence[int]:
        return self.tensor.shape

    def _dtype(self) -> torch.dtype:
        return self.tensor.dtype

    def _get_indices(self, *indices: Any) -> Tensor:
        return self.tensor[indices]

    def _getitem(self, *keys: Key) -> LazyTensor:
        if all(isinstance(key, slice) for key in keys):
            return NonLazyTensor(self.tensor[keys])
        return super()._getitem(*keys)

    def _matmul(self, rhs: Tensor) -> Tensor:
        return self.tensor @ rhs

    def _t_matmul(self, rhs: Tensor) -> Tensor:
        return self.tensor.mT @ rhs

    def _transpose_nonbatch(self) -> LazyTensor:
        return NonLazyTensor(self.tensor.mT)


def lazify(a: Any) -> LazyTensor:
    """A tensor or NumPy array as a lazy tensor that shares its memory. A lazy tensor is returned as it is."""
    if isinstance(a, LazyTensor):
        return a
    if not isinstance(a, Tensor | np.ndarray):
        for convert in CONVERTERS:
            if (converted := convert(a)) is not None:
                return converted
    return NonLazyTensor(from_numpy(a) if isinstance(a, np.ndarray) else a)

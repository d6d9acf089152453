"""Memory-mapped NumPy arrays in layouts that torch cannot describe. They may be far too large to copy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lazyein.lazy import LazyTensor, NonLazyTensor
from lazyein.lazy.formula import derive
from lazyein.tracing.operands import from_numpy
from lazyein.tracing.value import trace_call


def from_mapped_file(array: Any) -> LazyTensor | None:
    if not isinstance(array, np.memmap):
        return None
    reversed_axes = tuple(axis for axis, stride in enumerate(array.strides) if stride < 0)
    forwards = np.flip(array, reversed_axes) if reversed_axes else array
    lazy = NonLazyTensor(from_numpy(forwards)) if array.dtype.isnative else ByteSwappedLazyTensor(forwards)
    return derive(torch.flip, lazy, reversed_axes) if reversed_axes else lazy


class ByteSwappedLazyTensor(LazyTensor):
    """An array in the other byte order."""

    def __init__(self, array: np.ndarray) -> None:
        self.bytes = from_numpy(array[..., None].view(np.uint8))
        self.meaning = from_numpy(np.empty(0, array.dtype)).dtype
        super().__init__(self.bytes)

    def _size(self) -> Sequence[int]:
        return self.bytes.shape[:-1]

    def _get_indices(self, *indices: Any) -> Tensor:
        numbers = self.bytes[indices].view(2 if self.meaning.is_complex else 1, -1)
        return trace_call(_from_bytes, (numbers.flip(-1).flatten(), self.meaning), {})


def _from_bytes(raw: Tensor, dtype: torch.dtype) -> Tensor:
    return _Reinterpret.apply(raw, dtype)


class _Reinterpret(torch.autograd.Function):
    """The last axis as one number. Torch 2.11 has no rule for a view as another dtype under vmap."""

    @staticmethod
    def forward(raw: Tensor, dtype: torch.dtype) -> Tensor:
        return raw.clone(memory_format=torch.contiguous_format).view(dtype).squeeze(-1)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        pass

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[Any], raw: Tensor, dtype: torch.dtype) -> tuple[Tensor, int]:
        return _from_bytes(raw.movedim(in_dims[0], 0), dtype), 0

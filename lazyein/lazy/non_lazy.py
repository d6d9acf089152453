"""A stored tensor as a lazy one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lazyein.backends.tiled.blas import copies_too_much
from lazyein.backends.tiled.program import LONGEST_DOT, SKINNY_ENTRIES
from lazyein.dag.dispatch import operation
from lazyein.dag.products import Route
from lazyein.dag.transposes import transposed
from lazyein.formula.expr import Array
from lazyein.lazy.base import Key, LazyTensor, Wrapper
from lazyein.lazy.sparse import SparseLazyTensor
from lazyein.runtime.eager import entry_point
from lazyein.shapes.sizes import example, shape_of
from lazyein.tracing.operands import Operands, from_numpy

# How to lazify other libraries' objects. Each returns a lazy tensor, or None for an object that is not its kind.
CONVERTERS: list[Callable[[Any], LazyTensor | None]] = []


class NonLazyTensor(Wrapper, LazyTensor):
    """A dense tensor, not copied."""

    _fields = ("tensor",)
    _is_stored = _is_alias = True

    def __init__(self, tensor: Tensor) -> None:
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
            kind = tensor.layout if isinstance(tensor, Tensor) else type(tensor).__name__
            raise TypeError(
                f"expected a dense tensor, a NumPy array or a lazy tensor, not {kind}. Convert it to a tensor first."
            )
        super().__init__(tensor)
        self.tensor, self.dtype, self.device = tensor, tensor.dtype, tensor.device
        self.shape = shape = torch.Size(shape_of(tensor.shape))
        self._route = Route(shape[-2] * shape[-1], 0, is_hidden=False) if len(shape) > 1 else None

    def _get_indices(self, *indices: Any) -> Tensor:
        return self.tensor[indices]

    def _formula(self) -> tuple[Array, Sequence[Any]]:
        return Operands().read(self.tensor), [self.tensor]

    def _getitem(self, *keys: Key) -> LazyTensor:
        if all(isinstance(key, slice) for key in keys):
            return NonLazyTensor(self.tensor[keys])
        return super()._getitem(*keys)

    def _matmul(self, rhs: Tensor) -> Tensor:
        return super()._matmul(rhs) if _needs_a_plan(self.tensor, rhs) else self.tensor @ rhs

    def _t_matmul(self, rhs: Tensor) -> Tensor:
        return super()._t_matmul(rhs) if _needs_a_plan(self.tensor.mT, rhs) else self.tensor.mT @ rhs

    def _transpose_nonbatch(self) -> LazyTensor:
        return NonLazyTensor(transposed(self.tensor))

    def _squeeze_batch(self, dim: int) -> LazyTensor:
        return NonLazyTensor(self.tensor.squeeze(dim))

    def _permute_batch(self, *dims: int) -> LazyTensor:
        return NonLazyTensor(self.tensor.permute(*dims, -2, -1))

    def _diagonal(self) -> LazyTensor:
        return NonLazyTensor(self.tensor.diagonal(0, -2, -1))


def _needs_a_plan(left: Tensor, right: Tensor) -> bool:
    """Whether this is a few very long sums, where the planner may know better than BLAS, or torch would copy much."""
    if example(left.shape[-1]) > LONGEST_DOT and example(left.shape[-2] * right.shape[-1]) <= SKINNY_ENTRIES:
        return True
    return copies_too_much(left, right)


def value_of(node: LazyTensor) -> Tensor:
    """The dense value, for reading only: a stored tensor is not copied."""
    return node.tensor if isinstance(node, NonLazyTensor) else node.evaluate()


@operation("lazify")
@entry_point
def lazify(a: Any) -> LazyTensor:
    """A dense or sparse tensor or a NumPy array as a lazy tensor on the same memory. A lazy one is returned as is."""
    if isinstance(a, LazyTensor):
        return a
    if not isinstance(a, Tensor):
        converted = next((lazy for convert in CONVERTERS if (lazy := convert(a)) is not None), None)
        return NonLazyTensor(from_numpy(a) if isinstance(a, np.ndarray) else a) if converted is None else converted
    if a.is_nested or a.is_quantized or a.is_mkldnn:
        raise TypeError(
            "a nested, quantized or MKL-DNN tensor cannot be made lazy. "
            "Convert it with to_padded_tensor(), dequantize() or to_dense()."
        )
    return NonLazyTensor(a) if a.layout == torch.strided else SparseLazyTensor(a)

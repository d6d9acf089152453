"""SciPy's sparse matrices and linear operators."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.linalg import LinearOperator
from torch import Tensor

from lazyein.errors import ShapeError
from lazyein.lazy import LazyTensor
from lazyein.lazy.sparse import CoordinateLazyTensor
from lazyein.tracing.operands import from_numpy


def to_lazy(value: Any) -> LazyTensor | None:
    if isinstance(value, LinearOperator):
        return ScipyLazyTensor(value)
    if not sparse.issparse(value):
        return None
    if value.format == "coo" or value.ndim != 2:
        entries = value.tocoo()
        places = [from_numpy(place) for place in entries.coords]
        return CoordinateLazyTensor(places, from_numpy(entries.data), entries.shape, is_sorted=False)
    matrix = value if value.format == "csc" else value.tocsr()
    matrix.check_format(full_check=True)
    if not matrix.has_canonical_format:  # SciPy would sort it in place at some later time
        matrix = matrix.copy()
        matrix.sum_duplicates()
    starts, indices, values = map(from_numpy, (matrix.indptr, matrix.indices, matrix.data))
    if matrix.format == "csr":
        return CoordinateLazyTensor((starts, indices), values, matrix.shape, compressed=0)
    return CoordinateLazyTensor((indices, starts), values, matrix.shape, compressed=1, is_sorted=False)


class ScipyLazyTensor(LazyTensor):
    """A SciPy linear operator. Its transpose, and a gradient through it, need its `rmatvec`."""

    _fields = ("operator",)

    def __init__(self, operator: LinearOperator) -> None:
        super().__init__()
        self.operator = operator

    def _size(self) -> Sequence[int]:
        return self.operator.shape

    def _dtype(self) -> torch.dtype:
        return torch.from_numpy(np.empty(0, self.operator.dtype)).dtype

    def _matmul(self, rhs: Tensor) -> Tensor:
        return _Product.apply(self.operator, rhs)

    def _t_matmul(self, rhs: Tensor) -> Tensor:
        return _Product.apply(self.operator.T, rhs)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(operator: LinearOperator, rhs: Tensor) -> Tensor:
        columns = rhs.movedim(-2, 0)
        flat = columns.flatten(1).numpy(force=True)
        product = np.array(operator.matmat(flat)) if flat.size else np.zeros((operator.shape[0], flat.shape[1]))
        return from_numpy(product).to(rhs).view(len(product), *columns.shape[1:]).movedim(0, -2)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.operator = inputs[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, _Product.apply(ctx.operator.H, gradient)

    @staticmethod
    def jvp(ctx: Any, _: None, tangent: Tensor) -> Tensor:
        return _Product.apply(ctx.operator, tangent)

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[int], operator: LinearOperator, rhs: Tensor) -> tuple[Tensor, int]:
        return _Product.apply(operator, rhs.movedim(in_dims[1], 0)), 0


def from_lazy(lazy: LazyTensor) -> LinearOperator:
    if lazy.ndim != 2:
        raise ShapeError(f"SciPy's operators are matrices, and this has shape {tuple(lazy.shape)}. Index its batch.")
    dtype = torch.empty(0, dtype=lazy.dtype).numpy().dtype

    def times(matrix: LazyTensor, rhs: np.ndarray) -> np.ndarray:
        if rhs.dtype.kind == "c" and dtype.kind != "c":
            return times(matrix, rhs.real) + 1j * times(matrix, rhs.imag)
        result = np.result_type(dtype, rhs.dtype)
        # A floating-point operator keeps its own precision, and so its structure. An integer one must not round rhs.
        vectors = from_numpy(np.asarray(rhs, dtype if dtype.kind in "fc" else result)).to(lazy.device)
        with torch.no_grad():
            return (matrix.to(vectors.dtype) @ vectors).numpy(force=True).astype(result, copy=False)

    def adjoint(rhs: np.ndarray) -> np.ndarray:
        return times(lazy.mT, rhs.conj()).conj()

    forward = partial(times, lazy)
    return LinearOperator(tuple(lazy.shape), forward, adjoint, matmat=forward, rmatmat=adjoint, dtype=dtype)

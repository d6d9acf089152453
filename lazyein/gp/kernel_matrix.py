"""What calling a fused kernel returns."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import torch
from gpytorch.kernels import GridKernel, InducingPointKernel, Kernel
from gpytorch.lazy import LazyEvaluatedKernelTensor
from linear_operator.operators import DiagLinearOperator, LinearOperator
from torch import Tensor

from lazyein.errors import ShapeError
from lazyein.gp.covariance import Covariance
from lazyein.gp.errors import advising_on_points, require_finite
from lazyein.gp.translation import Points, entries_of
from lazyein.lazy import LazyTensor
from lazyein.runtime.precision import in_full_precision
from lazyein.shapes.fakes import refuse_jit_trace

_ALL = slice(None)


class Prior(Covariance, LazyEvaluatedKernelTensor):
    """A fused kernel's matrix, or a sum or a product that begins with one, as in a Hadamard multitask model.

    Only of a `LazyEvaluatedKernelTensor` does an `ExactGP` ask which prediction strategy to use, and it asks `kernel`.
    """

    last_dim_is_batch = False
    _bilinear_derivative = LinearOperator._bilinear_derivative
    representation, representation_tree = LinearOperator.representation, LinearOperator.representation_tree

    def __init__(self, kernel: Kernel, matrix: LazyTensor, noise: Tensor | None = None) -> None:
        self.kernel, self.matrix, self.noise = kernel, matrix, noise
        self._is_grad_enabled = torch.is_grad_enabled()

    def _as_prior(self, result: Any) -> LinearOperator:
        return result if result is self else Prior(self.kernel, result.matrix, result.noise)

    def __add__(self, other: Any) -> LinearOperator:
        if isinstance(other, DiagLinearOperator):  # the likelihood's noise
            return super().__add__(other)
        return self._as_prior(super().__add__(_as_formula(other)))

    def _mul_constant(self, other: Tensor) -> LinearOperator:
        return self._as_prior(super()._mul_constant(other))

    def _mul_matrix(self, other: Any) -> LinearOperator:
        return self._as_prior(super()._mul_matrix(_as_formula(other)))


class KernelMatrix(Prior):
    """A kernel and its points, which become a formula on first use. Slices are taken from the points."""

    def __init__(self, kernel: Kernel, x1: Tensor, x2: Tensor, params: dict[str, Any]) -> None:
        refuse_jit_trace()
        self.kernel, self.x1, self.x2, self.params = kernel, x1, x2, params
        self._is_grad_enabled = torch.is_grad_enabled()

    @advising_on_points
    @in_full_precision
    def _entries(self, diag: bool) -> LazyTensor:
        with torch.set_grad_enabled(self._is_grad_enabled):
            lazy = entries_of(self.kernel, checked(Points(self.x1, self.x2, self.params, diag)))
        return lazy if self._is_grad_enabled else lazy._map_tensors(lambda t: t.detach() if t.requires_grad else t)

    @cached_property
    def matrix(self) -> LazyTensor:  # type: ignore[override]
        return self._entries(diag=False)

    @cached_property
    def _shape(self) -> torch.Size:
        return self.matrix.shape if "matrix" in vars(self) else LazyEvaluatedKernelTensor._size(self)

    def _size(self) -> torch.Size:
        return self._shape

    def evaluate_kernel(self) -> Covariance:
        _ = self.matrix  # from here on, changes to the kernel do not show
        return super().evaluate_kernel()

    @advising_on_points
    @in_full_precision
    def _diagonal(self) -> Tensor:
        return self._entries(diag=True).evaluate()

    def _getitem(self, row_index: Any, col_index: Any, *batch_indices: Any) -> LinearOperator:
        keys = (*batch_indices, row_index, col_index)
        if "matrix" not in vars(self) and all(isinstance(key, slice) for key in keys):
            rows, cols = self._points(row_index, self.x1, -2), self._points(col_index, self.x2, -1)
            if rows is not None and cols is not None and all(key == _ALL for key in batch_indices):
                with torch.set_grad_enabled(self._is_grad_enabled):
                    x1 = self.x1[..., rows, :]
                    x2 = x1 if self.x1 is self.x2 and rows == cols else self.x2[..., cols, :]
                    return KernelMatrix(self.kernel, x1, x2, self.params)
        return super()._getitem(row_index, col_index, *batch_indices)

    def _points(self, key: slice, x: Tensor, axis: int) -> slice | None:
        """The points whose outputs a key selects, if it selects all the outputs of each."""
        size = self.shape[axis]
        (start, stop, step), outputs = key.indices(size), size // max(x.shape[-2], 1)
        if not size or step != 1 or start % outputs or stop % outputs:
            return None
        return slice(start // outputs, stop // outputs)


def approximation_in(kernel: Kernel) -> Kernel | None:
    """A part whose entries depend on all the points of a call, not on two, and which brings solvers of its own."""
    return next((part for part in kernel.modules() if isinstance(part, GridKernel | InducingPointKernel)), None)


def _as_formula(other: Any) -> Any:
    """A plain kernel's matrix that meets a fused one is fused too."""
    if type(other) is not LazyEvaluatedKernelTensor or other.last_dim_is_batch or approximation_in(other.kernel):
        return other
    with torch.set_grad_enabled(other._is_grad_enabled):
        return KernelMatrix(other.kernel, other.x1, other.x2, other.params)


def checked(points: Points) -> Points:
    x1, x2 = points.x1, points.x2
    if min(x1.ndim, x2.ndim) < 2 or x1.shape[-1] != x2.shape[-1]:
        raise ShapeError(f"a kernel takes points of one width as rows, not {tuple(x1.shape)} and {tuple(x2.shape)}.")
    for x in [x1] if x1 is x2 else [x1, x2]:
        require_finite(x, "the kernel's inputs")
    return points

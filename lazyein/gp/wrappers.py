"""What happens when GPyTorch or BoTorch puts a covariance into one of linear_operator's wrappers.

A wrapper brings that package's solvers, which stop at a residual of 1 or of 0.01, and its constructor gives the operand
no say. But it soon asks the operand for its size. The covariance then finds the wrapper on the call stack, and gives
that one object a subclass which hands the work back. No class is changed, so other operators run as they always do.
Where this does not reach, the covariance notices the solver that multiplies by it, and warns.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from gpytorch.kernels import MultitaskKernel
from gpytorch.settings import fast_pred_var
from linear_operator import operators, settings, utils
from linear_operator.operators import DiagLinearOperator, LinearOperator
from linear_operator.utils.warnings import NumericalWarning
from torch import Tensor

from lazyein.interop.linear_operator import LazyLinearOperator

LOOSE = (
    "linear_operator's approximate solvers have taken over from a fused kernel, so likelihoods and variances may be "
    "far off. Put fuse around the outermost kernel: fuse(a + b), not a + fuse(b). Where forward combines kernel "
    "matrices, put the fused one first. Failing that, raise gpytorch.settings.max_cholesky_size to the number of rows."
)


class Wrappable(LazyLinearOperator):
    """An operator that keeps its solvers inside the wrappers below."""

    _has_warned = False

    def size(self, dim: int | None = None) -> Any:
        _adopt_caller()
        return super().size(dim)

    def dim(self) -> int:
        _adopt_caller()
        return super().dim()

    @property
    def batch_shape(self) -> torch.Size:
        _adopt_caller()
        return self.shape[:-2]

    def _rescaled(self, scales: Tensor) -> LinearOperator:
        """D A D, for the diagonal D with these entries."""
        raise NotImplementedError

    def _principal(self, rows: Tensor) -> LinearOperator:
        """The block at these rows and the same columns."""
        raise NotImplementedError

    def _warn_of_loose_solver(self) -> None:
        if not self._has_warned and any(frame.f_code in _LOOSE_SOLVERS for frame in _callers()):
            self._has_warned = True
            _warn()

    def evaluate_kernel(self) -> Any:
        """A foreign product leaves nothing of this operator for a solver to multiply by, so it is noticed here."""
        rows = self.shape[-1] * _rows_per_row_in_product() if settings.fast_computations.solves.on() else 0
        if rows > settings.max_cholesky_size.value() and self.is_square:
            _warn()
        return self


class _ScaledRows(operators.MatmulLinearOperator):
    """The first half of `D @ covariance @ D`, with which BoTorch's `Standardize` restores the scale of a posterior."""

    _plain_class = operators.MatmulLinearOperator

    def matmul(self, other: Any) -> Any:
        left, covariance = self.left_linear_op, self.right_linear_op
        is_scaling = isinstance(left, DiagLinearOperator) and isinstance(other, DiagLinearOperator)
        if is_scaling and isinstance(covariance, Wrappable) and left.diagonal() is other.diagonal():
            return covariance._rescaled(other.diagonal())
        return super().matmul(other)


class _Masked(operators.MaskedLinearOperator):
    """The rows that have a target, under `observation_nan_policy("mask")`."""

    def _is_principal(self) -> bool:
        return isinstance(self.base, Wrappable) and self.row_eq_col_mask

    def evaluate_kernel(self) -> LinearOperator:
        if self._is_principal():
            return self.base._principal(self.row_mask.nonzero().squeeze(-1))
        return super().evaluate_kernel()

    def repeat(self, *sizes: Any) -> LinearOperator:
        return self.evaluate_kernel().repeat(*sizes) if self._is_principal() else super().repeat(*sizes)


class _Interleaved(operators.BlockInterleavedLinearOperator):
    """Independent tasks, from `from_batch_mvn`. With the noise inside the blocks, it leaves solving to them."""

    def __add__(self, other: Any) -> LinearOperator:
        if isinstance(other, DiagLinearOperator) and other.matrix_shape == self.matrix_shape:
            noise = other.diagonal().unflatten(-1, (-1, self.num_blocks)).mT
            return _Interleaved(self.base_linear_op + DiagLinearOperator(noise))
        return super().__add__(other)

    def evaluate_kernel(self) -> LinearOperator:
        return _Interleaved(self.base_linear_op.evaluate_kernel())

    def solve(self, right_tensor: Tensor, left_tensor: Tensor | None = None) -> Tensor:
        columns = right_tensor.reshape(-1, 1) if right_tensor.ndim == 1 else right_tensor.contiguous()
        solution = self._remove_batch_dim(self.base_linear_op.solve(self._add_batch_dim(columns)))
        solution = solution.squeeze(-1) if right_tensor.ndim == 1 else solution
        return solution if left_tensor is None else left_tensor @ solution

    def root_inv_decomposition(self, *args: Any, **kwargs: Any) -> LinearOperator:
        root = self.base_linear_op.root_inv_decomposition(*args, **kwargs).root
        return operators.RootLinearOperator(_Interleaved(root))

    def to_dense(self) -> Tensor:
        blocks = torch.diag_embed(self.base_linear_op.to_dense().movedim(-3, -1), dim1=-3, dim2=-1)
        return blocks.flatten(-2).flatten(-3, -2)


_SUBCLASSES = {kind.__base__: kind for kind in (_ScaledRows, _Masked, _Interleaved)}
# The first code of each wrapper that asks its operand for a size.
_ASKERS = {
    operators.MatmulLinearOperator.__init__.__code__,
    operators.MaskedLinearOperator._size.__code__,
    operators.BlockLinearOperator.__init__.__code__,
}
_LOOSE_SOLVERS = {solver.__code__ for solver in (utils.linear_cg, utils.lanczos.lanczos_tridiag, utils.minres)}


def _adopt_caller() -> None:
    if (frame := sys._getframe(2)).f_code in _ASKERS:
        wrapper = frame.f_locals["self"]
        wrapper.__class__ = _SUBCLASSES.get(type(wrapper), type(wrapper))


def _rows_per_row_in_product() -> int:
    """Of the product that the operator is going into, if approximate solvers will have that, and otherwise 0."""
    for frame in _callers():
        if frame.f_code is LinearOperator._mul_matrix.__code__:
            return 1
        if frame.f_code is MultitaskKernel.forward.__code__ and fast_pred_var.on():  # its other solves are exact
            return frame.f_locals["self"].num_tasks
    return 0


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _warn() -> None:
    warnings.warn(LOOSE, NumericalWarning, stacklevel=1)  # from one line, so that Python shows it once

"""Cholesky or LU factorisation of the evaluated matrix."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from lazyein._options import options
from lazyein._torch import is_transformed
from lazyein.lazy import LazyTensor, NonLazyTensor
from lazyein.lazy.non_lazy import value_of
from lazyein.linalg.costs import bytes_of
from lazyein.linalg.derivatives import undifferentiated
from lazyein.linalg.solver import Goal, LogDet, Solver, Unsuitable
from lazyein.linalg.symmetry import is_symmetric_to_rounding
from lazyein.linalg.vectors import with_batch_as_columns
from lazyein.runtime.eager import entry_point
from lazyein.runtime.precision import in_full_precision

# With this many columns for each row, as a Kronecker factor has, inverting and multiplying took about half as long as
# two substitutions. It leaves a larger residual, so it is used only where each Aᵢᵢ (A⁻¹)ᵢᵢ shows good conditioning.
INVERSE_COLUMNS, MAX_INVERSE_SPREAD = 2, 10

ZERO_PIVOT = "A is singular"


def bytes_to_factorise(A: LazyTensor, with_inverse: bool) -> int:
    """The factor, the matrix unless it is stored, and for a determinant's gradient the inverse and its multiple."""
    return bytes_of(A) * (1 + (not isinstance(A, NonLazyTensor)) + 2 * with_inverse)


class Factors:
    """Cholesky's if the matrix is symmetric and that succeeds, and otherwise LU's."""

    def __init__(self, matrix: Tensor, is_symmetric: bool) -> None:
        self.pivots: Tensor | None = None
        if is_symmetric:
            # LAPACK reads by columns, so the transpose is copied in without being rearranged.
            self.factor, failed = torch.linalg.cholesky_ex(matrix.mT if matrix.is_contiguous() else matrix)
            if not failed.any():
                return
            del self.factor
        self.factor, self.pivots, _ = torch.linalg.lu_factor_ex(matrix)

    def solve(self, b: Tensor, transposed: bool) -> Tensor:
        if self.pivots is None and b.shape[-1] > INVERSE_COLUMNS * b.shape[-2] > 0:
            inverse = torch.cholesky_inverse(self.factor)
            spread = inverse.diagonal(0, -2, -1) * self.factor.square().sum(-1)
            if (spread <= MAX_INVERSE_SPREAD).all():
                return (b.mT @ inverse).mT  # by columns, as from LAPACK, so the next factor needs no copy
        if self.pivots is None:
            halfway = torch.linalg.solve_triangular(self.factor, b, upper=False)
            return torch.linalg.solve_triangular(self.factor.mT, halfway, upper=True)
        if (self.factor.diagonal(0, -2, -1) == 0).any():
            raise Unsuitable(ZERO_PIVOT)
        if transposed:
            return torch.linalg.lu_solve(self.factor, self.pivots, b.conj(), adjoint=True).conj_physical()
        return torch.linalg.lu_solve(self.factor, self.pivots, b)

    def slogdet(self) -> LogDet:
        if self.pivots is None:
            magnitude = 2 * self.factor.diagonal(0, -2, -1).log().sum(-1)
            return LogDet(torch.ones_like(magnitude), magnitude)
        diagonal = LogDet.of_diagonal(self.factor.diagonal(0, -2, -1))
        swaps = (self.pivots != torch.arange(1, self.factor.shape[-1] + 1, device=self.pivots.device)).sum(-1)
        return diagonal._replace(sign=diagonal.sign * (1 - 2 * (swaps % 2)))

    def inverse_transpose(self) -> Tensor:
        if self.pivots is None:
            return torch.cholesky_inverse(self.factor).mT  # it is symmetric, and this is stored by rows, as A is
        identity = torch.eye(self.factor.shape[-1], dtype=self.factor.dtype, device=self.factor.device)
        return torch.linalg.lu_solve(self.factor, self.pivots, identity.expand_as(self.factor), adjoint=True)


class DenseSolver(Solver):
    """After `slogdet`, `matrix` is the value whose Cholesky factor it has, if it has one, with its history."""

    matrix: Tensor | None = None

    def __init__(self, A: LazyTensor, room: int, is_declared_symmetric: bool) -> None:
        self.A, self.room = A, room
        self.is_declared_symmetric = is_declared_symmetric and not A.dtype.is_complex
        self.factors: Factors | None = None

    def _matrix(self) -> Tensor:
        # Intermediate values are gone before the factor is made, unless autograd keeps them.
        with options(max_memory=max(self.room - torch.is_grad_enabled() * bytes_of(self.A), bytes_of(self.A), 1)):
            return value_of(self.A)

    def _factorise(self, matrix: Tensor, is_symmetric: bool) -> Factors:
        self.factors = Factors(matrix.detach(), is_symmetric)
        self.is_indefinite = self.factors.pivots is not None
        return self.factors

    def factorised(self) -> Factors:
        if self.factors is not None:
            return self.factors
        matrix = self._matrix()
        return self._factorise(matrix, self.is_declared_symmetric or is_symmetric_to_rounding(matrix))

    def solve(self, b: Tensor, goal: Goal, transposed: bool) -> Tensor:
        factors = self.factorised()
        return with_batch_as_columns(lambda columns: factors.solve(columns, transposed), b, self.A.ndim - 2)

    def whiten(self, b: Tensor) -> Tensor:
        """R⁻¹ b for some R with R Rᵀ = A, differentiable by `b` alone. Only a positive definite matrix has one."""
        with undifferentiated():
            factors = self.factorised()
        if self.is_indefinite:
            raise Unsuitable
        return torch.linalg.solve_triangular(factors.factor, b, upper=False)

    def slogdet(self, generator: torch.Generator | None) -> LogDet:
        matrix = self._matrix()
        if is_transformed() or matrix.is_complex():
            return LogDet(*torch.linalg.slogdet(matrix))
        # No residual would expose a false declaration here, so symmetry is always checked.
        factors = self._factorise(matrix, is_symmetric_to_rounding(matrix))
        self.matrix, found = None if self.is_indefinite else matrix, factors.slogdet()
        return found._replace(magnitude=_LogMagnitude.apply(matrix, found.magnitude, factors))


class _LogMagnitude(torch.autograd.Function):
    """d log |det A| = tr(A⁻¹ dA), which takes a third of the work of differentiating the factorisation."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, magnitude: Tensor, factors: Factors) -> Tensor:
        ctx.save_for_backward(matrix)
        ctx.factors = factors
        return magnitude.clone()

    @staticmethod
    @entry_point
    @in_full_precision
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        (matrix,) = ctx.saved_tensors
        inverse = torch.linalg.inv(matrix).mT if torch.is_grad_enabled() else ctx.factors.inverse_transpose()
        return gradients[0][..., None, None] * inverse, None, None


class Quadratics(torch.autograd.Function):
    """bᵀ x for each column, where x = A⁻¹ b is known and A is symmetric:  d(bᵀ x) = 2 xᵀ db − xᵀ dA x."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, b: Tensor, x: Tensor) -> Tensor:
        ctx.save_for_backward(matrix, b, x)
        return torch.linalg.vecdot(b, x, dim=-2)

    @staticmethod
    @entry_point
    @in_full_precision
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, Tensor, None]:
        (matrix, b, x), weights = ctx.saved_tensors, gradients[0].unsqueeze(-2)
        y = x
        if torch.is_grad_enabled():  # A higher derivative may look in a direction that is not symmetric.
            x, y = (torch.linalg.solve(each, b) for each in (matrix, matrix.mT))
        return (-weights * y) @ x.mT if ctx.needs_input_grad[0] else None, weights * (x + y), None

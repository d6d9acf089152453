"""Substitution by blocks of rows, which stores one diagonal block at a time."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from lazyein.lazy import LazyTensor, NonLazyTensor
from lazyein.lazy.non_lazy import value_of
from lazyein.linalg.solver import Goal, LogDet, Solver
from lazyein.linalg.vectors import norm, with_batch_as_columns

# Off the diagonal, fused products are faster than storing entries. Blocks of this side keep slicing overhead small.
MAX_BLOCK = 2048
# One row in this many is checked, and must be within the tolerance divided by it, where its root would be typical.
ROW_SPACING = 64


class TriangularSolver(Solver):
    """The upper or lower triangle of `base`."""

    def __init__(self, base: LazyTensor, upper: bool, room: int) -> None:
        self.base, self.upper = base, upper
        fitting = math.isqrt(room // (4 * base.dtype.itemsize * base.batch_shape.numel()))
        self.block = base.shape[-1] if isinstance(base, NonLazyTensor) else max(1, min(fitting, MAX_BLOCK))

    def solve(self, b: Tensor, goal: Goal, transposed: bool) -> Tensor:
        base = self.base.mT if transposed else self.base
        return with_batch_as_columns(lambda b: self._substitute(base, self.upper != transposed, b), b, base.ndim - 2)

    def _substitute(self, base: LazyTensor, upper: bool, b: Tensor) -> Tensor:
        n = base.shape[-1]
        if self.block >= n:
            return torch.linalg.solve_triangular(value_of(base), b, upper=upper)
        x, starts = torch.empty_like(b), range(0, n, self.block)
        for start in reversed(starts) if upper else starts:
            rows = slice(start, min(start + self.block, n))
            known = slice(rows.stop, n) if upper else slice(0, start)
            rest = b[..., rows, :]
            if known.start < known.stop:
                rest = rest - base[..., rows, known] @ x[..., known, :]
            x[..., rows, :] = torch.linalg.solve_triangular(value_of(base[..., rows, rows]), rest, upper=upper)
        return x

    def vouches_for(self, x: Tensor, b: Tensor, tol: float, transposed: bool) -> bool:
        """LAPACK's substitution is the dense solve, so its residual is allowed. Only a singular matrix is refused.

        A whole product would cost more than the substitution. A sample of rows shows growth of the solution as well.
        """
        n = self.base.shape[-1]
        if not isinstance(self.base, NonLazyTensor) or n < ROW_SPACING**2:
            return False
        matrix, upper = self.base.tensor.mT if transposed else self.base.tensor, self.upper != transposed
        rows = slice(0 if upper else (n - 1) % ROW_SPACING, n, ROW_SPACING)  # with the last row that is solved
        places = torch.arange(n, device=x.device)
        is_kept = places >= places[rows, None] if upper else places <= places[rows, None]
        residual = b[..., rows, :] - torch.where(is_kept, matrix[..., rows, :], 0) @ x
        return bool((norm(residual) * ROW_SPACING <= tol * norm(b)).all())

    def slogdet(self, generator: torch.Generator | None) -> LogDet:
        return LogDet.of_diagonal(self.base.diag())

"""A solution for a singular matrix, where the right-hand side is in its range."""

from __future__ import annotations

from functools import cached_property

import torch
from torch import Tensor

from lazyein._options import current_options, options
from lazyein.lazy import LazyTensor, MatmulLazyTensor
from lazyein.lazy.non_lazy import value_of
from lazyein.linalg import costs
from lazyein.linalg.dense import ZERO_PIVOT
from lazyein.linalg.iterative import IterativeSolver
from lazyein.linalg.solver import Goal, Solver, Unsuitable
from lazyein.linalg.structure import diagonal_entries, has_cheap_transpose
from lazyein.linalg.symmetry import is_symmetric
from lazyein.linalg.vectors import eps_of, estimate_norm, nonzero, with_batch_as_columns

# Singular values below this many roundings of ‖A‖ are damped. Those that rounding made of zeros are below 2.
DAMPING_ROUNDINGS = 32
# Enough for nonzero singular values within a factor of 100. With no solution to find, more only delay the error.
NORMAL_ITERATIONS = 500


class LeastSquaresSolver(Solver):
    """Nearly the shortest x that minimises ‖b − A x‖."""

    is_indefinite = True

    def __init__(self, A: LazyTensor, room: int) -> None:
        self.A, self.room = A, room
        # Where a pivot is tiny and not zero, LU has found a solution if there is one, except by bad luck.
        self.is_worth_factorising = costs.is_quick(costs.diagonalisation_cost(A))

    def solve(self, b: Tensor, goal: Goal, transposed: bool) -> Tensor:
        kind = current_options().solver
        if (entries := diagonal_entries(self.A)) is not None:
            return torch.where(entries.unsqueeze(-1) == 0, 0, b / entries.unsqueeze(-1))
        if kind != "iterative" and costs.bytes_to_diagonalise(self.A) <= self.room:
            self.is_worth_factorising |= ZERO_PIVOT in goal.findings
            if not self.is_worth_factorising:
                raise Unsuitable
            inverse = self._pseudoinverse.mT if transposed else self._pseudoinverse
            return with_batch_as_columns(inverse.matmul, b, self.A.ndim - 2)
        if kind == "direct":
            raise Unsuitable
        with options(max_memory=max(self.room // 2, 1)):
            return self._by_normal_equations(self.A.mT if transposed else self.A, b, goal)

    @cached_property
    def _pseudoinverse(self) -> Tensor:
        """If [A; λ I] = [Q₁; Q₂] R, then (Aᴴ A + λ² I)⁻¹ Aᴴ = Q₂ Q₁ᴴ / λ, at a fraction of the cost of an SVD."""
        matrix, n = value_of(self.A), self.A.shape[-1]
        damping = DAMPING_ROUNDINGS * eps_of(matrix.dtype) * nonzero(estimate_norm(matrix.matmul, matrix))
        matrix = torch.cat([matrix / damping, torch.eye(n, device=matrix.device).expand_as(matrix)], -2)
        upper, lower = torch.linalg.qr(matrix).Q.split(n, -2)
        return (lower @ upper.mH).div_(damping)

    def _by_normal_equations(self, A: LazyTensor, b: Tensor, goal: Goal) -> Tensor:
        """x = Aᴴ y, where A Aᴴ y = b. Unlike GMRES, this does not stall where the range meets the null space."""
        if not has_cheap_transpose(A) or is_symmetric(A):  # CG and MINRES have had their turn
            raise Unsuitable
        adjoint, own = A.mT.conj() if A.dtype.is_complex else A.mT, Goal(goal.tol, goal.max_iter)
        y = IterativeSolver(MatmulLazyTensor(A, adjoint), self.room, True, NORMAL_ITERATIONS).solve(b, own, False)
        goal.is_cut_short |= own.is_cut_short
        return adjoint @ y

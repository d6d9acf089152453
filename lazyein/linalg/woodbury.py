"""A matrix that is easy to invert, plus one of low rank.

With the capacitance C = I + V B⁻¹ U:  (B + U V)⁻¹ = B⁻¹ − B⁻¹ U C⁻¹ V B⁻¹  and  det(B + U V) = det B det C.
"""

from __future__ import annotations

import torch
from torch import Tensor

from lazyein._torch import is_transformed
from lazyein.lazy.non_lazy import NonLazyTensor, value_of
from lazyein.linalg.dense import Factors
from lazyein.linalg.derivatives import first_order, may_vary, undifferentiated
from lazyein.linalg.elementary import DiagonalSolver
from lazyein.linalg.solver import Goal, LogDet, Solver, Unsuitable
from lazyein.linalg.structure import Term, diagonal_column, sum_of
from lazyein.linalg.vectors import default_tolerance, eps_of, holds, is_finite, joined, with_batch_as_columns

# A determinant has no residual to check, so the formula is refused if rounding could change it by more than this share.
MAX_DETERMINANT_ERROR = 1e-3
# Rows are scaled this many entries at a time, so that the scaled copy stays in the cache.
CHUNK_ENTRIES = 2**18


class WoodburySolver(Solver):
    def __init__(self, base: Solver, base_terms: list[Term], updates: list[Term], batch: torch.Size) -> None:
        self.base, self.base_terms, self.updates, self.batch = base, base_terms, updates, batch
        self.prepared: tuple[Tensor, Tensor, Factors] | None = None

    def _thin_factors(self) -> tuple[Tensor, Tensor]:
        lefts = [term.scale(value_of(term.matrix.left)) for term in self.updates]
        rights = [value_of(term.matrix.right) for term in self.updates]
        U, V = ([each.expand(*self.batch, -1, -1) for each in side] for side in (lefts, rights))
        return joined(U), joined(V, -2)

    def _capacitance(self, U: Tensor, V: Tensor, goal: Goal, dtype: torch.dtype) -> Tensor:
        identity = torch.eye(U.shape[-1], dtype=dtype, device=U.device)
        if not isinstance(self.base, DiagonalSolver):
            with undifferentiated():
                solved = self.base.solve(U, goal, False)
            return identity + V.to(dtype) @ solved.to(dtype)
        diagonal = diagonal_column(self.base_terms).to(dtype)
        if diagonal.shape[-2] == 1 and dtype == U.dtype:
            return identity + (V @ U) / diagonal
        rows = max(CHUNK_ENTRIES // max(U.shape[-1], 1), U.shape[-1])
        diagonal = diagonal.expand(*diagonal.shape[:-2], U.shape[-2], 1)
        chunks = zip(V.split(rows, -1), U.split(rows, -2), diagonal.split(rows, -2), strict=True)
        return sum((v.to(dtype) @ (u / d) for v, u, d in chunks), identity)

    def solve(self, b: Tensor, goal: Goal, transposed: bool) -> Tensor:
        if self.prepared is None:
            U, V = self._thin_factors()
            self.prepared = U, V, Factors(self._capacitance(U, V, goal, U.dtype), is_symmetric=False)
        U, V, capacitance = self.prepared
        left, right = (V.mT, U.mT) if transposed else (U, V)

        def solve(b: Tensor) -> Tensor:
            weights = capacitance.solve(NonLazyTensor(right) @ self.base.solve(b, goal, transposed), transposed)
            return self.base.solve(b - left @ weights, goal, transposed)

        return with_batch_as_columns(solve, b, len(self.batch))

    def slogdet(self, generator: torch.Generator | None) -> LogDet:
        if is_transformed() and not isinstance(self.base, DiagonalSolver):  # the base's solves are outside autograd
            raise Unsuitable
        base = self.base.slogdet(generator)
        if not is_finite(base.magnitude):
            raise Unsuitable
        U, V = self._thin_factors()
        is_diagonal = isinstance(self.base, DiagonalSolver)
        goal, wide = Goal(default_tolerance(U.dtype)), torch.promote_types(U.dtype, torch.float64)
        capacitance = self._capacitance(U, V, goal, wide)
        if not is_finite(capacitance):
            raise Unsuitable
        spectrum = torch.linalg.svdvals(capacitance.detach())
        rounding = eps_of(wide if is_diagonal else U.dtype) * spectrum[..., :1].clamp(min=1)
        if not holds(rounding <= MAX_DETERMINANT_ERROR * spectrum):
            raise Unsuitable
        if not is_diagonal:
            capacitance = self._with_derivative(capacitance, U, V, goal)
        sign, magnitude = torch.linalg.slogdet(capacitance)
        return base.times(LogDet(sign.to(U.dtype), magnitude.to(U.dtype.to_real())))

    def _with_derivative(self, capacitance: Tensor, U: Tensor, V: Tensor, goal: Goal) -> Tensor:
        """d(V B⁻¹ U) = dV X + Yᵀ (dU − dB X), with X = B⁻¹ U and Y = B⁻ᵀ Vᵀ. The first term is there already."""
        B = sum_of(self.base_terms)
        if not (may_vary(B) or U.requires_grad or V.requires_grad):
            return capacitance
        with undifferentiated():
            X, Y = self.base.solve(U, goal, False), self.base.solve(V.mT, goal, True)
        change = Y.mT @ (U - B @ X)
        return first_order(capacitance + (change - change.detach()), "the logdet of a low-rank update")

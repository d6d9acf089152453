"""Kronecker products, alone or with a multiple of the identity added."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial, reduce

import torch
from torch import Tensor

from lazyein.linalg.derivatives import first_order
from lazyein.linalg.solver import Goal, LogDet, Solver, Unsuitable
from lazyein.linalg.structure import Term, diagonal_column, value_of
from lazyein.linalg.symmetry import is_symmetric_to_rounding
from lazyein.linalg.vectors import Operator, is_finite


def apply_factors(operators: Sequence[Operator], sizes: Sequence[int], b: Tensor) -> Tensor:
    """(F₁ ⊗ … ⊗ Fₖ) b. Each factor acts on the leading axis of the reshaped columns, which then goes to the back."""
    *batch, n, columns = b.shape
    for operator, size in zip(operators, sizes, strict=True):
        b = operator(b.reshape(*batch, size, -1)).mT
    return b.reshape(*batch, columns, n).mT


class KroneckerSolver(Solver):
    """(A ⊗ B)⁻¹ = A⁻¹ ⊗ B⁻¹"""

    def __init__(self, factors: Sequence[Solver], sizes: Sequence[int]) -> None:
        self.factors, self.sizes = factors, sizes

    def solve(self, b: Tensor, goal: Goal, transposed: bool) -> Tensor:
        return apply_factors([partial(f.solve, goal=goal, transposed=transposed) for f in self.factors], self.sizes, b)

    def slogdet(self, generator: torch.Generator | None) -> LogDet:
        n = math.prod(self.sizes)
        pairs = zip(self.factors, self.sizes, strict=True)
        return reduce(LogDet.times, (factor.slogdet(generator).power(n // size) for factor, size in pairs))


class ShiftedKroneckerSolver(Solver):
    """A ⊗ B + σ I = (U ⊗ V)(Λ ⊗ M + σ I)(U ⊗ V)ᵀ, for symmetric factors."""

    def __init__(self, product: Term, diagonal: list[Term]) -> None:
        self.product, self.diagonal = product, diagonal
        self.sizes = [factor.shape[-1] for factor in product.matrix.factors]
        self.bases: list[Tensor] = []

    def _decompose(self) -> tuple[Tensor, Tensor]:
        """The eigenvalues as a column, differentiable by all but the diagonal, and that diagonal."""
        shift = diagonal_column(self.diagonal)
        if not (shift == shift[..., :1, :]).all():
            raise Unsuitable("")
        matrices = [value_of(factor) for factor in self.product.matrix.factors]
        if not all(is_finite(matrix) and is_symmetric_to_rounding(matrix) for matrix in matrices):
            raise Unsuitable("")
        # In float32 the small eigenvalues would be lost in the rounding of the large ones.
        pairs = [torch.linalg.eigh(matrix.double()) for matrix in matrices]
        products = reduce(lambda a, b: (a[..., :, None] * b[..., None, :]).flatten(-2), (pair[0] for pair in pairs))
        values = self.product.scale(products.to(shift.dtype).unsqueeze(-1)) + shift.detach()
        self.bases, self.values = [pair[1].detach().to(shift.dtype) for pair in pairs], values.detach()
        return values, shift

    def _times(self, matrices: Sequence[Tensor], b: Tensor) -> Tensor:
        return apply_factors([matrix.matmul for matrix in matrices], self.sizes, b)

    def solve(self, b: Tensor, goal: Goal, transposed: bool) -> Tensor:
        if not self.bases:
            self._decompose()
        return self._times(self.bases, self._times([basis.mT for basis in self.bases], b) / self.values)

    def slogdet(self, generator: torch.Generator | None) -> LogDet:
        values, shift = self._decompose()
        sign, magnitude, _ = LogDet.of_diagonal(values.squeeze(-1))
        if shift.requires_grad:  # Its entries are equal, but each has its own derivative: the inverse's diagonal.
            slopes = self._times([basis.square() for basis in self.bases], self.values.reciprocal())
            magnitude = magnitude + ((shift - shift.detach()) * slopes.nan_to_num(0, 0, 0)).sum((-2, -1))
        return LogDet(sign, first_order(magnitude, "the logdet of a Kronecker product plus a multiple of I"))

"""Kronecker products, alone or with a diagonal added that is a Kronecker product too."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial, reduce

import torch
from torch import Tensor

from lazyein._torch import is_transformed
from lazyein.dag.products import carries_derivatives
from lazyein.lazy import KroneckerLazyTensor, LazyTensor
from lazyein.lazy.non_lazy import value_of
from lazyein.linalg.derivatives import first_order, undifferentiated
from lazyein.linalg.solver import Goal, LogDet, Solver, Unsuitable
from lazyein.linalg.structure import Term, diagonal_column, is_square
from lazyein.linalg.symmetry import is_symmetric_to_rounding
from lazyein.linalg.vectors import Operator, eps_of, holds, is_finite

# A symmetric eigendecomposition in float64 holds its input, its vectors and LAPACK's workspace of two more.
EIGH_BYTES_PER_ENTRY = 40
# Noise that was computed as a product of a few factors is that product to within this many roundings.
NOISE_ROUNDINGS = 8


def apply_factors(operators: Sequence[Operator], sizes: Sequence[int], b: Tensor) -> Tensor:
    """(F₁ ⊗ … ⊗ Fₖ) b. Each factor acts on the leading axis of the reshaped columns, which then goes to the back."""
    *batch, n, columns = b.shape
    for operator, size in zip(operators, sizes, strict=True):
        b = operator(b.reshape(*batch, size, -1)).mT
    return b.reshape(*batch, columns, n).mT


def kronecker_times(matrices: Sequence[Tensor], b: Tensor) -> Tensor:
    return apply_factors([matrix.matmul for matrix in matrices], [matrix.shape[-1] for matrix in matrices], b)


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


def can_diagonalise(A: LazyTensor, room: int) -> bool:
    """Whether `A` is a Kronecker product of square factors whose eigendecompositions fit."""
    if not (isinstance(A, KroneckerLazyTensor) and is_square(*A.factors)):
        return False
    return sum(factor.numel() for factor in A.factors) * EIGH_BYTES_PER_ENTRY <= room


def diagonalise(product: Term, weights: Sequence[Tensor] = ()) -> tuple[list[Tensor], Tensor]:
    """The eigenvectors of each factor, and the product's eigenvalues as a differentiable column.

    With a column of `weights` w for each factor F, those of diag(w) F diag(w).
    """
    dtype, matrices = product.matrix.dtype, [value_of(factor) for factor in product.matrix.factors]
    if not all(is_finite(matrix) and is_symmetric_to_rounding(matrix) for matrix in matrices):
        raise Unsuitable
    if weights:
        matrices = [matrix * (w * w.mT) for matrix, w in zip(matrices, weights, strict=True)]
    # In float32 the small eigenvalues would be lost in the rounding of the large ones.
    spectra, bases = zip(*(torch.linalg.eigh(matrix.double()) for matrix in matrices), strict=True)
    values = reduce(lambda a, b: (a[..., :, None] * b[..., None, :]).flatten(-2), spectra)
    return [basis.detach().to(dtype) for basis in bases], product.scale(values.to(dtype).unsqueeze(-1))


def is_same_to_rounding(a: Tensor, b: Tensor, scale: Tensor) -> bool:
    return holds((a - b).abs() <= NOISE_ROUNDINGS * eps_of(a.dtype) * scale)


def _whitening_weights(shift: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    """A column w for each factor, with (w₁ ⊗ … ⊗ wₖ)² shift the same in every row, as for a noise for each task."""
    ratios = (shift / shift[..., :1, :]).double()
    strides = [math.prod(sizes[place + 1 :]) for place in range(len(sizes))]
    parts = [ratios[..., : size * stride : stride, :] for size, stride in zip(sizes, strides, strict=True)]
    whole = reduce(lambda a, b: (a * b.mT).flatten(-2).unsqueeze(-1), parts) * shift[..., :1, :]
    if not (holds(ratios > 0) and is_same_to_rounding(shift, whole, shift.abs())):
        raise Unsuitable
    return [part.rsqrt() for part in parts]


class ShiftedKroneckerSolver(Solver):
    """A ⊗ B + σ I = (U ⊗ V)(Λ ⊗ M + σ I)(U ⊗ V)ᵀ, for symmetric factors. Another diagonal is first scaled to σ I."""

    def __init__(self, product: Term, diagonal: list[Term]) -> None:
        self.product, self.diagonal = product, diagonal
        self.bases: list[Tensor] = []

    def _decompose(self) -> tuple[Tensor, Tensor]:
        """A column whose product is the determinant, differentiable by all but the diagonal, and that diagonal."""
        shift = diagonal_column(self.diagonal)
        fixed, first = shift.detach(), shift.detach()[..., :1, :]
        is_even = holds(fixed == first)
        if not is_even and (is_transformed() or fixed.is_complex()):
            raise Unsuitable
        weights = [] if is_even else _whitening_weights(fixed, [f.shape[-1] for f in self.product.matrix.factors])
        self.bases, values = diagonalise(self.product, weights)
        values = values + first
        self.values, self.is_indefinite = values.detach(), not holds(values.detach() > 0)
        if is_even:
            return values, shift
        self.bases = [basis * w.to(basis.dtype) for basis, w in zip(self.bases, weights, strict=True)]
        return values * (fixed / first), shift

    def solve(self, b: Tensor, goal: Goal, transposed: bool) -> Tensor:
        if not self.bases:
            self._decompose()
        return kronecker_times(self.bases, kronecker_times([basis.mT for basis in self.bases], b) / self.values)

    def whiten(self, b: Tensor) -> Tensor:
        """As `DenseSolver.whiten`."""
        if not self.bases:
            with undifferentiated():
                self._decompose()
        if self.is_indefinite:
            raise Unsuitable
        return kronecker_times([basis.mT for basis in self.bases], b) * self.values.rsqrt()

    def slogdet(self, generator: torch.Generator | None) -> LogDet:
        values, shift = self._decompose()
        sign, magnitude, _ = LogDet.of_diagonal(values.squeeze(-1))
        if carries_derivatives(shift):  # Whatever ties its entries, each has its own slope: the inverse's diagonal.
            slopes = kronecker_times([basis.square() for basis in self.bases], self.values.reciprocal())
            magnitude = magnitude + ((shift - shift.detach()) * slopes.nan_to_num(0, 0, 0)).sum((-2, -1))
        return LogDet(sign, first_order(magnitude, "the logdet of a Kronecker product plus noise"))

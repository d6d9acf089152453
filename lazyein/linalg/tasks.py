"""K ⊗ B plus noise, for many points and a few tasks.

A basis W of the tasks that makes both B and the noise diagonal splits the matrix into one block μ K + noise for each
task. Factorising those takes a fraction of the time of K's eigendecomposition.
"""

from __future__ import annotations

import torch
from torch import Tensor

from lazyein._options import options
from lazyein.lazy import DiagLazyTensor, KroneckerLazyTensor, NonLazyTensor
from lazyein.lazy.non_lazy import value_of
from lazyein.linalg.dense import DenseSolver
from lazyein.linalg.derivatives import first_order, undifferentiated
from lazyein.linalg.kronecker import is_same_to_rounding
from lazyein.linalg.solver import Goal, LogDet, Solver, Unsuitable
from lazyein.linalg.structure import Term, diagonal_column, is_square
from lazyein.linalg.symmetry import is_symmetric_to_rounding
from lazyein.linalg.vectors import holds, is_finite


def split_tasks(terms: list[Term]) -> tuple[Term, list[Term]] | None:
    """The term K ⊗ B, and the terms diagonal ⊗ Σ of noise that is correlated between tasks, if there are no others."""
    factors = [term.matrix.factors if isinstance(term.matrix, KroneckerLazyTensor) else () for term in terms]
    if not all(len(pair) == 2 and is_square(*pair) for pair in factors) or len({f[1].shape[-1] for f in factors}) > 1:
        return None
    is_noise = [isinstance(pair[0], DiagLazyTensor) for pair in factors]
    if is_noise.count(False) != 1 or terms[0].matrix.dtype.is_complex:
        return None
    place = is_noise.index(False)
    return terms[place], terms[:place] + terms[place + 1 :]


class TaskSolver(Solver):
    """(I ⊗ W)ᵀ A (I ⊗ W) is block diagonal, if each point's noise is a multiple of one positive definite matrix."""

    def __init__(
        self, product: Term, correlated: list[Term], diagonal: list[Term], batch: torch.Size, room: int
    ) -> None:
        self.product, self.correlated, self.diagonal, self.batch, self.room = product, correlated, diagonal, batch, room
        self.blocks: DenseSolver | None = None

    def _noise(self) -> Tensor:
        """Of shape (*batch, points, tasks, tasks)."""
        parts = []
        for term in self.correlated:
            points, tasks = term.matrix.factors
            parts.append(value_of(points.entries)[..., None, None] * term.scale(value_of(tasks)).unsqueeze(-3))
        if self.diagonal:
            sizes, column = [factor.shape[-1] for factor in self.product.matrix.factors], diagonal_column(self.diagonal)
            parts.append(torch.diag_embed(column[..., 0].expand(*self.batch, sizes[0] * sizes[1]).unflatten(-1, sizes)))
        return sum(parts[1:], parts[0])

    def _split(self) -> DenseSolver:
        """W is held fixed. What that drops lies outside the blocks, and adds nothing to a first derivative."""
        points, tasks = self.product.matrix.factors
        B, noise = self.product.scale(value_of(tasks)), self._noise()
        W = _common_basis(B.detach(), noise.detach())
        self.basis, self.log_volume = W.to(B.dtype), torch.linalg.slogdet(W).logabsdet
        scales, shifts = _rotated_diagonal(B, W), _rotated_diagonal(noise, W.unsqueeze(-3)).mT
        with options(max_memory=max(self.room // 2, 1)):
            blocks = scales.expand(*self.batch, -1)[..., None, None] * value_of(points).unsqueeze(-3)
        blocks.diagonal(0, -2, -1).add_(shifts)
        self.blocks = DenseSolver(NonLazyTensor(blocks), self.room, False)
        return self.blocks

    def _rotated(self, b: Tensor) -> Tensor:
        """(I ⊗ W)ᵀ b, of shape (*batch, tasks, points, columns)."""
        return _mixed(self.basis.mT, b.unflatten(-2, (-1, self.basis.shape[-1])).transpose(-3, -2))

    def solve(self, b: Tensor, goal: Goal, transposed: bool) -> Tensor:
        blocks = self.blocks or self._split()
        solved = blocks.solve(self._rotated(b), goal, transposed)
        self.is_indefinite = blocks.is_indefinite
        return _mixed(self.basis, solved).transpose(-3, -2).flatten(-3, -2)

    def whiten(self, b: Tensor) -> Tensor:
        """As `DenseSolver.whiten`."""
        with undifferentiated():
            blocks = self.blocks or self._split()
        return blocks.whiten(self._rotated(b)).flatten(-3, -2)

    def slogdet(self, generator: torch.Generator | None) -> LogDet:
        blocks = self._split()
        sign, magnitude, _ = blocks.slogdet(generator)
        self.is_indefinite = blocks.is_indefinite
        total = magnitude.sum(-1) - (2 * blocks.A.shape[-1] * self.log_volume).to(magnitude.dtype)
        return LogDet(sign.prod(-1), first_order(total, "the logdet of a Kronecker product plus noise"))


def _common_basis(B: Tensor, noise: Tensor) -> Tensor:
    """W in float64, with Wᵀ B W diagonal, and Wᵀ N W = I for the first point's noise N."""
    first, variances = noise[..., :1, :, :], noise.diagonal(0, -2, -1).unsqueeze(-1)
    multiples = first * (noise[..., :1, :1] / first[..., :1, :1])
    is_alike = is_same_to_rounding(noise, multiples, (variances * variances.mT).sqrt())
    if not (is_alike and is_finite(B) and is_symmetric_to_rounding(B) and is_symmetric_to_rounding(first)):
        raise Unsuitable
    lower, failures = torch.linalg.cholesky_ex(first.squeeze(-3).double())
    if not holds(failures == 0):
        raise Unsuitable
    whitening = torch.linalg.inv(lower)
    return whitening.mT @ torch.linalg.eigh(whitening @ B.double() @ whitening.mT).eigenvectors


def _mixed(matrix: Tensor, by_task: Tensor) -> Tensor:
    return (matrix @ by_task.flatten(-2)).unflatten(-1, by_task.shape[-2:])


def _rotated_diagonal(matrix: Tensor, W: Tensor) -> Tensor:
    return ((matrix.double() @ W) * W).sum(-2).to(matrix.dtype)

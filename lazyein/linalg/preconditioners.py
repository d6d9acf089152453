"""Cheap approximations P of a matrix. They change how fast an iteration converges, never what it converges to."""

from __future__ import annotations

import math
from functools import reduce
from operator import add

import torch
from torch import Tensor

from lazyein.lazy import LazyTensor, ToeplitzLazyTensor
from lazyein.lazy.non_lazy import value_of
from lazyein.linalg.costs import READ_COST, TYPICAL_ITERATIONS, diagonalisation_cost, iteration_cost, product_cost
from lazyein.linalg.kronecker import can_diagonalise, diagonalise, kronecker_times
from lazyein.linalg.pivoting import in_range, randomly_pivoted_cholesky, shuffled
from lazyein.linalg.solver import Unsuitable
from lazyein.linalg.structure import Term, diagonal_column, has_cheap_entries, split_diagonal, sum_of
from lazyein.linalg.vectors import eps_of, is_positive

# Rank k takes 3 n k² operations to build. This many products' worth gives rank 800 on 10,000 points in 9 dimensions,
# which halves the iterations of rank 200.
BUILD_PRODUCTS = 6
# A lower rank is not worth the two passes over its factor in each iteration.
MIN_RANK = 16
# Once the trace that a factor leaves is this share of the noise, each iteration gains three digits.
NEGLIGIBLE = 0.01


class Preconditioner:
    """The identity. A positive definite one also has a root R, with R Rᵀ = P, and a log-determinant."""

    def __str__(self) -> str:
        return "nothing"

    @property
    def nbytes(self) -> int:
        held = [item for value in vars(self).values() for item in (value if isinstance(value, list) else [value])]
        return sum(item.nbytes for item in held if isinstance(item, Tensor))

    def solve(self, r: Tensor) -> Tensor:
        return r

    def root(self, noise: Tensor) -> Tensor:
        return noise

    def logdet(self) -> Tensor | float:
        return 0.0


class Jacobi(Preconditioner):
    def __init__(self, diagonal: Tensor) -> None:
        self.diagonal = diagonal

    def __str__(self) -> str:
        return "the diagonal"

    def solve(self, r: Tensor) -> Tensor:
        return r / self.diagonal

    def root(self, noise: Tensor) -> Tensor:
        return noise * self.diagonal.sqrt()

    def logdet(self) -> Tensor:
        return self.diagonal.double().log().sum((-2, -1))


class Circulant(Preconditioner):
    """Holds the eigenvalues, as the real FFT of its first column."""

    def __init__(self, spectrum: Tensor, n: int) -> None:
        self.spectrum, self.inverse, self.n = spectrum.unsqueeze(-2), spectrum.reciprocal().unsqueeze(-2), n

    def __str__(self) -> str:
        return "a circulant"

    def _filter(self, b: Tensor, gains: Tensor) -> Tensor:
        return torch.fft.irfft(torch.fft.rfft(b.mT).mul_(gains), self.n).mT

    def solve(self, r: Tensor) -> Tensor:
        return self._filter(r, self.inverse)

    def root(self, noise: Tensor) -> Tensor:
        return self._filter(noise, self.spectrum.sqrt())

    def logdet(self) -> Tensor:
        logs = self.spectrum.double().log()
        return logs.sum((-2, -1)) + logs[..., 1 : (self.n + 1) // 2].sum((-2, -1))


class Eigenbasis(Jacobi):
    """Diagonal in a Kronecker product of bases, as a Kronecker product plus a multiple of the identity is."""

    def __init__(self, bases: list[Tensor], values: Tensor) -> None:
        self.bases, self.diagonal = bases, values

    def __str__(self) -> str:
        return "a Kronecker product"

    def solve(self, r: Tensor) -> Tensor:
        rotated = kronecker_times([basis.mT for basis in self.bases], r.to(self.diagonal.dtype))
        return kronecker_times(self.bases, super().solve(rotated)).to(r.dtype)

    def root(self, noise: Tensor) -> Tensor:
        return kronecker_times(self.bases, super().root(noise))


class LowRankPlusDiagonal(Preconditioner):
    """P = S (I + Wᵀ W) S for a diagonal S and a wide W, with G Gᵀ = I + W Wᵀ. It overwrites `rows` with W."""

    def __init__(self, rows: Tensor, diagonal: Tensor) -> None:
        self.scale = diagonal.sqrt()
        self.W = rows.div_(self.scale.mT)
        gram = torch.zeros(*rows.shape[:-1], rows.shape[-2], dtype=torch.float64, device=rows.device)
        for chunk in self.W.split(max(rows.shape[-2], 1024), -1):  # long sums are finished in float64
            gram += chunk @ chunk.mT
        gram.diagonal(0, -2, -1).add_(1)
        self.G, self.failures = torch.linalg.cholesky_ex(gram)

    def __str__(self) -> str:
        return f"a factor of rank {self.W.shape[-2]}"

    def solve(self, r: Tensor) -> Tensor:
        r = r / self.scale
        halfway = torch.linalg.solve_triangular(self.G, self._project(r), upper=False)
        return (r - self._extend(torch.linalg.solve_triangular(self.G.mT, halfway, upper=True))) / self.scale

    def root(self, noise: Tensor) -> Tensor:
        """I + Wᵀ (I + G)⁻¹ W is a square root of I + Wᵀ W."""
        shifted = self.G.clone()
        shifted.diagonal(0, -2, -1).add_(1)
        weights = torch.linalg.solve_triangular(shifted, self._project(noise), upper=False)
        return (noise + self._extend(weights)) * self.scale

    def logdet(self) -> Tensor:
        return 2 * (self.G.diagonal(0, -2, -1).log().sum(-1) + self.scale.double().log().sum((-2, -1)))

    def _project(self, b: Tensor) -> Tensor:
        return (self.W @ b.to(self.W.dtype)).double()

    def _extend(self, weights: Tensor) -> Tensor:
        return (weights.to(self.W.dtype).mT @ self.W).mT


def positive_preconditioner(A: LazyTensor, room: int) -> Preconditioner:
    """A positive definite one, for a symmetric matrix, that fits in `room` bytes."""
    n = A.shape[-1]
    if (spectrum := _circulant_spectrum(A)) is not None and (spectrum.real > 0).all():
        return Circulant(spectrum.real, n)
    if (eigenbasis := _kronecker_eigenbasis(A, room)) is not None:
        return eigenbasis
    if not has_cheap_entries(A):
        return Preconditioner()
    diagonal = A.diag().unsqueeze(-1)
    if not is_positive(diagonal):
        return Preconditioner()
    rank = affordable_rank(A, room)
    if rank >= MIN_RANK and not (low_rank := _nystrom(A, diagonal, rank)).failures.any():
        return low_rank
    return Preconditioner() if (diagonal == diagonal[..., :1, :]).all() else Jacobi(diagonal)


def general_preconditioner(A: LazyTensor) -> Preconditioner:
    """One for any matrix, which is the identity unless there is reason to think that another helps."""
    if A.dtype.is_complex:
        return Preconditioner()
    if (spectrum := _circulant_spectrum(A)) is not None:
        sizes = spectrum.abs()
        is_invertible = (sizes > eps_of(A.dtype) * sizes.amax(-1, keepdim=True)).all()
        return Circulant(spectrum, A.shape[-1]) if is_invertible else Preconditioner()
    if has_cheap_entries(A) and ((diagonal := A.diag().unsqueeze(-1)) * diagonal[..., :1, :] > 0).all():
        return Jacobi(diagonal)
    return Preconditioner()


def affordable_rank(A: LazyTensor, room: int) -> int:
    n = A.shape[-1]
    # Per matrix, rank k takes 1.5 n k entries with the block being added, and three k × k matrices in float64.
    each, linear = room / A.batch_shape.numel(), 1.5 * n * A.dtype.itemsize
    fitting = (math.sqrt(linear**2 + 96 * each) - linear) / 48
    cost = product_cost(A) / n  # Applying the factor reads it twice, and should cost no more than the product.
    return int(min(math.sqrt(BUILD_PRODUCTS * cost / 3), cost / (2 * READ_COST), fitting, n / 2))


def low_rank_logdet(A: LazyTensor, diagonal: Tensor, rank: int, rows: Tensor) -> Tensor:
    """About log det P / n for a low-rank preconditioner of one matrix, from random pivots and a sample of rows."""
    (kernel, noise), n = _kernel_and_noise(A, diagonal[:, None]), len(diagonal)
    order, is_row = (
        shuffled(n, A.device, stream=1),
        torch.zeros_like(diagonal, dtype=torch.bool).index_fill_(0, rows, True),
    )
    pivots = order[is_row[order].byte().argsort(stable=True)[: min(max(rank, 1), n - len(rows))]]
    kernel = kernel[in_range(pivots, n)]
    share, block = len(pivots) / n, kernel[:, in_range(pivots, n)].evaluate().double()
    block.diagonal().add_(noise.expand(n, 1)[pivots, 0], alpha=share)  # each pivot stands for many rows
    lower, failure = torch.linalg.cholesky_ex(block)
    explained = torch.linalg.solve_triangular(lower, kernel[:, in_range(rows, n)].evaluate().double(), upper=False)
    left = (diagonal[rows] - explained.square().sum(0)).clamp(min=0).log().mean()
    estimate = left + (2 * lower.diagonal().log() - math.log(share) - left).clamp(min=0).sum() / n
    return estimate.masked_fill(failure > 0, -math.inf)  # a lower rank is then exact to rounding


def _kernel_and_noise(A: LazyTensor, diagonal: Tensor) -> tuple[LazyTensor, Tensor]:
    """A without its diagonal terms, and those as a column, if they are positive."""
    noise_terms, others = split_diagonal(A)
    if noise_terms and others and ((column := diagonal_column(noise_terms)) > 0).all():
        return sum_of(others), column
    return A, torch.zeros_like(diagonal)


def _nystrom(A: LazyTensor, diagonal: Tensor, rank: int) -> LowRankPlusDiagonal:
    """A low-rank factor of A without its diagonal terms, and the diagonal that makes P's equal A's."""
    kernel, noise = _kernel_and_noise(A, diagonal)
    rows, left = randomly_pivoted_cholesky(kernel, (diagonal - noise).squeeze(-1), rank, NEGLIGIBLE * noise.amin(-2))
    share = (left.unsqueeze(-1) + noise) / diagonal
    if kernel is A:  # Nothing is left at the pivots, so they get what is typical of the rest.
        share = torch.maximum(share, share.median(-2, keepdim=True).values)
    # With less on the diagonal, Woodbury's formula would cancel to rounding noise, and P⁻¹ could turn indefinite.
    least = 2 * eps_of(A.dtype) * (1 - share).clamp(min=0).sum(-2, keepdim=True).clamp(min=1)
    return LowRankPlusDiagonal(rows, torch.maximum(share, least) * diagonal)


def _kronecker_eigenbasis(A: LazyTensor, room: int) -> Eigenbasis | None:
    """For a Kronecker product plus a diagonal, which is replaced by its geometric mean. Only its spread is left."""
    diagonal, others = split_diagonal(A)
    if not diagonal or len(others) != 1 or not can_diagonalise(others[0].matrix, room):
        return None
    if sum(map(diagonalisation_cost, others[0].matrix.factors)) > TYPICAL_ITERATIONS * iteration_cost(A, 1):
        return None
    try:
        bases, values = diagonalise(others[0])
    except Unsuitable:
        return None
    values = values + diagonal_column(diagonal).log().mean(-2, keepdim=True).exp()
    return Eigenbasis(bases, values) if (values > 0).all() else None


def _circulant_spectrum(A: LazyTensor) -> Tensor | None:
    """Of the circulant nearest to the Toeplitz and diagonal terms (T. Chan's), which is definite if they are."""
    diagonal, others = split_diagonal(A)
    if not others or not all(isinstance(term.matrix, ToeplitzLazyTensor) for term in others):
        return None
    spectrum = torch.fft.rfft(reduce(add, map(_wrapped_column, others)))
    return spectrum + diagonal_column(diagonal).mean(-2) if diagonal else spectrum


def _wrapped_column(term: Term) -> Tensor:
    """cₖ = ((n − k) tₖ + k tₖ₋ₙ) / n"""
    column = value_of(term.matrix.column)
    row = column if term.matrix.row is None else value_of(term.matrix.row)
    n = column.shape[-1]
    weights = torch.arange(n, dtype=column.dtype, device=column.device) / n
    return term.scale(torch.lerp(column, row.flip(-1).roll(1, -1), weights).unsqueeze(-1)).squeeze(-1)

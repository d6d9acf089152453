"""Partial Cholesky factorisations, which compute only the rows that they pivot on."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from lazyein._options import current_options
from lazyein._progress import converging
from lazyein.errors import ConvergenceError
from lazyein.lazy.base import LazyTensor
from lazyein.lazy.non_lazy import lazify
from lazyein.linalg.vectors import eps_of, fixed_generator, nonzero

# Random pivots are drawn in this many rounds. With fewer, pivots of one round repeat each other's information.
ROUNDS = 10
# What is left of a diagonal entry after hundreds of updates is rounding noise below this many roundings of it.
NOISE_ROUNDINGS = 32
# A first round that removes less than this many times its own share of the trace shows a flat spectrum, which no low
# rank would help with. The ratio is 1 for the identity, 2 for a square Wishart matrix, and tens for kernel matrices.
FLAT = 3


def shuffled(n: int, device: torch.device, stream: int) -> Tensor:
    """A random order that is the same on every call and device."""
    return torch.randperm(n, generator=fixed_generator(stream), device="cpu").to(device)


def in_range(indices: Tensor, size: int) -> Tensor | LazyTensor:
    """A key for indices that are known to be valid. As a formula shows that, no check of them waits for a GPU."""
    return indices if indices.is_cpu else lazify(indices) % size


def randomly_pivoted_cholesky(A: LazyTensor, diagonal: Tensor, rank: int, enough: Tensor) -> tuple[Tensor, Tensor]:
    """At most `rank` rows F with Fᵀ F ≈ A, and the diagonal of A − Fᵀ F. It stops once that sums to `enough`.

    Pivots are drawn in blocks, in proportion to that diagonal. The matrices of a batch share them. A GPU is waited for
    only after the first block, and later ones may be zero.
    """
    *batch, n = diagonal.shape
    rows, left, count = diagonal.new_empty(*batch, rank, n), diagonal.clamp(min=0), 0
    noise = NOISE_ROUNDINGS * eps_of(A.dtype) * left
    generator = fixed_generator(stream=1)  # an estimate is unbiased only if its probes are independent of the pivots
    with converging("preconditioning", current_options().progress) as reach:
        while count < rank:
            weights = torch.where(left > noise, left / nonzero(left.sum(-1, keepdim=True)), 0).reshape(-1, n).sum(0)
            size = min(-(-rank // ROUNDS), rank - count)
            if weights.is_cpu and not (size := min(size, int(weights.count_nonzero()))):
                break
            waits = torch.empty(n, dtype=A.dtype, device="cpu").exponential_(generator=generator).to(A.device)
            pivots = (weights / waits).topk(size).indices  # a draw without replacement
            block = rows[..., :count, pivots].mT @ rows[..., :count, :]
            block = block.neg_().add_(A[..., in_range(pivots, n), :].evaluate()).nan_to_num_(0, 0, 0)
            block = _whitening(block[..., pivots].double(), noise[..., pivots], weights[pivots] > 0).to(A.dtype) @ block
            rows[..., count : count + size, :] = block
            left = (left - block.square_().sum(-2)).clamp_(min=0)
            is_done = (left.sum(-1, keepdim=True) <= enough).all()
            if not count and FLAT * size / n < 1 / ROUNDS:
                is_done |= (diagonal - left).sum() < FLAT * size / n * diagonal.sum()
            if not count and is_done:
                return rows[..., :size, :].clone(), left
            count += size
            reach(count / rank)
            if left.is_cpu and is_done:
                break
    return rows[..., :count, :], left


def _whitening(corner: Tensor, noise: Tensor, is_drawn: Tensor) -> Tensor:
    """W with Wᵀ W = corner⁻¹, but only where that is clear of rounding, since pivots may nearly coincide.

    On a GPU `eigh` waits, so a shift hides the rounding instead. A pivot that is not drawn only fills the block.
    """
    level, size = noise.amax(-1, keepdim=True), corner.shape[-1]
    if corner.is_cpu:
        values, vectors = torch.linalg.eigh(corner)
        return (vectors * torch.where(values > level, values.rsqrt(), 0).unsqueeze(-2)).mT
    shifts = torch.where(is_drawn, level * math.sqrt(size) / 2, 1)
    lower, failures = torch.linalg.cholesky_ex(corner * (is_drawn & is_drawn[:, None]) + torch.diag_embed(shifts))
    inverse = torch.linalg.solve_triangular(lower, torch.diag(is_drawn.double()), upper=False)
    return torch.where(failures[..., None, None] == 0, inverse, 0)


def greedy_pivots(A: LazyTensor, rank: int) -> tuple[Tensor, Tensor, Tensor]:
    """Rows F with Fᵀ F ≈ A, their pivots, each the largest diagonal entry left, and which rows are not zero."""
    left = A.diag()
    noise = NOISE_ROUNDINGS * eps_of(A.dtype) * left.abs()
    # Entries may go below zero by more than their own rounding, since small pivots magnify that of the others.
    least = -(eps_of(A.dtype) ** 0.5) * 10 * left.abs().amax(-1, keepdim=True)
    rows = left.new_zeros(*A.batch_shape, rank, A.shape[-1])
    pivots = torch.zeros(*A.batch_shape, rank, dtype=torch.int64, device=A.device)
    used = torch.zeros_like(pivots, dtype=torch.bool)
    for step in range(rank):
        value, pivot = torch.where(left > noise, left, 0).max(-1, keepdim=True)
        if not value.any():
            break
        known = rows[..., :step, :]
        row = rows_at(A, pivot) - known.take_along_dim(pivot.unsqueeze(-1), -1).mT @ known
        rows[..., step, :] = torch.where(value > 0, row.squeeze(-2) * value.rsqrt(), 0)
        left = (left - rows[..., step, :].square()).scatter(-1, pivot, 0)
        pivots[..., step], used[..., step] = pivot.squeeze(-1), value.squeeze(-1) > 0
    if not (left >= least).all():
        raise ConvergenceError("pivoted_cholesky failed: A is not positive semidefinite, as a pivot is negative.")
    return rows, pivots, used


def rows_at(A: LazyTensor, pivots: Tensor) -> Tensor:
    """The rows of each matrix of the batch at its own pivots."""
    ranges = [torch.arange(size, device=A.device) for size in A.batch_shape]
    batch = [in_range(axis.view(-1, *[1] * (len(ranges) - place)), len(axis)) for place, axis in enumerate(ranges)]
    return A[*batch, in_range(pivots, A.shape[-2])].evaluate()

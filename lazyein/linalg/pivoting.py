"""Partial Cholesky factorisations, which compute only the rows that they pivot on."""

from __future__ import annotations

import torch
from torch import Tensor

from lazyein.errors import ConvergenceError
from lazyein.lazy.base import LazyTensor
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


def randomly_pivoted_cholesky(A: LazyTensor, diagonal: Tensor, rank: int, enough: Tensor) -> tuple[Tensor, Tensor]:
    """At most `rank` rows F with Fᵀ F ≈ A, and the diagonal of A − Fᵀ F. It stops once that sums to `enough`.

    Pivots are drawn in blocks, in proportion to that diagonal. The matrices of a batch share them.
    """
    *batch, n = diagonal.shape
    rows, left, count = diagonal.new_empty(*batch, rank, n), diagonal.clamp(min=0), 0
    noise = NOISE_ROUNDINGS * eps_of(A.dtype) * left
    generator = fixed_generator(stream=1)  # an estimate is unbiased only if its probes are independent of the pivots
    while count < rank:
        weights = torch.where(left > noise, left / nonzero(left.sum(-1, keepdim=True)), 0).reshape(-1, n).sum(0)
        size = min(-(-rank // ROUNDS), rank - count, int(weights.count_nonzero()))
        if not size:
            break
        waits = torch.empty(n, dtype=A.dtype, device="cpu").exponential_(generator=generator).to(A.device)
        pivots = (weights / waits).topk(size).indices  # a draw without replacement
        block = rows[..., :count, pivots].mT @ rows[..., :count, :]
        block = block.neg_().add_(A[..., pivots, :].evaluate()).nan_to_num_(0, 0, 0)
        # Pivots may nearly coincide, so their block is inverted only where it is clear of rounding.
        values, vectors = torch.linalg.eigh(block[..., pivots].double())
        is_clear = values > noise[..., pivots].amax(-1, keepdim=True)
        block = (vectors * torch.where(is_clear, values.rsqrt(), 0).unsqueeze(-2)).mT.to(A.dtype) @ block
        rows[..., count : count + size, :] = block
        left = (left - block.square_().sum(-2)).clamp_(min=0)
        if not count and (diagonal - left).sum() < FLAT * size / n * diagonal.sum() < diagonal.sum() / ROUNDS:
            return rows[..., :size, :].clone(), left
        count += size
        if (left.sum(-1, keepdim=True) <= enough).all():
            break
    return rows[..., :count, :], left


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
    batch = [axis.view(-1, *[1] * (len(ranges) - place)) for place, axis in enumerate(ranges)]
    return A[*batch, pivots].evaluate()

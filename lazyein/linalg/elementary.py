"""Matrices whose inverse and determinant follow at once from those of their parts."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from lazyein.linalg.solver import Goal, LogDet, Solver
from lazyein.linalg.structure import Term, diagonal_column


class _Entrywise(Solver):
    def vouches_for(self, x: Tensor, b: Tensor, tol: float, transposed: bool) -> bool:
        return True  # each entry is correctly rounded


class DiagonalSolver(_Entrywise):
    def __init__(self, terms: list[Term], n: int) -> None:
        self.terms, self.n = terms, n

    def solve(self, b: Tensor, goal: Goal, transposed: bool) -> Tensor:
        return b / diagonal_column(self.terms)

    def slogdet(self, generator: torch.Generator | None) -> LogDet:
        entries = diagonal_column(self.terms).squeeze(-1)
        return LogDet.of_diagonal(entries).power(self.n // entries.shape[-1])


class PermutationSolver(_Entrywise):
    """Row i has its 1 in column `order[i]`."""

    def __init__(self, order: Tensor, dtype: torch.dtype) -> None:
        self.order, self.dtype = order, dtype

    def solve(self, b: Tensor, goal: Goal, transposed: bool) -> Tensor:
        rows = self.order.unsqueeze(-1).expand_as(b)
        return b.gather(-2, rows) if transposed else torch.empty_like(b).scatter_(-2, rows, b)

    def slogdet(self, generator: torch.Generator | None) -> LogDet:
        """The sign is that of n minus the number of cycles. Doubling the stride finds each cycle's least member."""
        n = self.order.shape[-1]
        places = torch.arange(n, device=self.order.device).expand_as(self.order)
        least, jump = places, self.order
        for _ in range(n.bit_length()):
            least, jump = torch.minimum(least, least.gather(-1, jump)), jump.gather(-1, jump)
        sign = (1 - 2 * ((least != places).sum(-1) % 2)).to(self.dtype)
        return LogDet(sign, torch.zeros_like(sign.real))


class ScaledSolver(Solver):
    def __init__(self, term: Term, base: Solver) -> None:
        self.term, self.base = term, base

    def _scale(self) -> Tensor:
        return self.term.scale(torch.ones(1, 1, dtype=self.term.matrix.dtype, device=self.term.matrix.device))

    def solve(self, b: Tensor, goal: Goal, transposed: bool) -> Tensor:
        return self.base.solve(b, goal, transposed) / self._scale()

    def slogdet(self, generator: torch.Generator | None) -> LogDet:
        scale = LogDet.of_diagonal(self._scale().squeeze(-1))
        return scale.power(self.term.matrix.shape[-1]).times(self.base.slogdet(generator))


class TransposedSolver(Solver):
    def __init__(self, base: Solver) -> None:
        self.base = base

    def solve(self, b: Tensor, goal: Goal, transposed: bool) -> Tensor:
        return self.base.solve(b, goal, not transposed)

    def slogdet(self, generator: torch.Generator | None) -> LogDet:
        return self.base.slogdet(generator)


class ProductSolver(Solver):
    """(L R)⁻¹ = R⁻¹ L⁻¹, for square factors."""

    def __init__(self, left: Solver, right: Solver) -> None:
        self.left, self.right = left, right

    def solve(self, b: Tensor, goal: Goal, transposed: bool) -> Tensor:
        first, second = (self.right, self.left) if transposed else (self.left, self.right)
        return second.solve(first.solve(b, goal, transposed), goal, transposed)

    def slogdet(self, generator: torch.Generator | None) -> LogDet:
        return self.left.slogdet(generator).times(self.right.slogdet(generator))


class BlockSolver(Solver):
    def __init__(self, blocks: Sequence[Solver], sizes: Sequence[int]) -> None:
        self.parts, self.sizes = blocks, list(sizes)

    def solve(self, b: Tensor, goal: Goal, transposed: bool) -> Tensor:
        parts = zip(self.parts, b.split(self.sizes, -2), strict=True)
        return torch.cat([block.solve(part, goal, transposed) for block, part in parts], -2)

    def slogdet(self, generator: torch.Generator | None) -> LogDet:
        return reduce(LogDet.times, (block.slogdet(generator) for block in self.parts))


class StackSolver(Solver):
    """Blocks of one size, as the last batch axis of one matrix."""

    def __init__(self, stack: Solver, count: int) -> None:
        self.stack, self.count = stack, count

    def solve(self, b: Tensor, goal: Goal, transposed: bool) -> Tensor:
        return self.stack.solve(b.unflatten(-2, (self.count, -1)), goal, transposed).flatten(-3, -2)

    def slogdet(self, generator: torch.Generator | None) -> LogDet:
        sign, magnitude, _ = self.stack.slogdet(generator)
        return LogDet(sign.prod(-1), magnitude.sum(-1))

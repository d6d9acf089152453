"""Substitution by blocks of rows, which stores one diagonal block at a time."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from lazyein.lazy.base import LazyTensor
from lazyein.lazy.non_lazy import NonLazyTensor
from lazyein.linalg.solver import Goal, LogDet, Solver
from lazyein.linalg.structure import value_of
from lazyein.linalg.vectors import with_batch_as_columns

# Off the diagonal, fused products are faster than storing entries. Blocks of this side keep slicing overhead small.
MAX_BLOCK = 2048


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

    def slogdet(self, generator: torch.Generator | None) -> LogDet:
        return LogDet.of_diagonal(self.base.diag())

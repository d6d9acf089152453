"""The lazy inverse."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lazyein.lazy.base import LazyTensor
from lazyein.lazy.block_diag import BlockDiagLazyTensor
from lazyein.lazy.diag import DiagLazyTensor
from lazyein.lazy.kronecker import KroneckerLazyTensor
from lazyein.lazy.permutation import PermutationLazyTensor
from lazyein.linalg.arguments import as_matrix
from lazyein.linalg.iterative import IterativeSolver
from lazyein.linalg.solving import request_for, solve_system
from lazyein.linalg.structure import Inverse, is_square, is_too_deep, value_of
from lazyein.linalg.system import System
from lazyein.linalg.vectors import is_finite
from lazyein.runtime.autograd import is_transformed
from lazyein.tracing.arrays import broadcast_shapes


class InverseLazyTensor(Inverse):
    """Each product is a checked solve, and reuses the factors or the preconditioner of the one before."""

    _system: System | None = None

    def __init__(self, base: LazyTensor) -> None:
        super().__init__(base)
        self.base = base

    def _size(self) -> Sequence[int]:
        return self.base.shape

    def _dtype(self) -> torch.dtype:
        return self.base.dtype

    def _matmul(self, rhs: Tensor) -> Tensor:
        return self._solve(rhs, transposed=False)

    def _t_matmul(self, rhs: Tensor) -> Tensor:
        return self._solve(rhs, transposed=True)

    def _solve(self, rhs: Tensor, transposed: bool) -> Tensor:
        """Kept factors may predate a change that no version counter shows. The residual then sends it to new ones."""
        rhs = rhs.expand(*broadcast_shapes(self.batch_shape, rhs.shape[:-2]), -1, -1)
        request, kept = request_for(self.base, rhs, False), self._system
        if is_transformed():
            return solve_system(System(self.base, request), rhs, transposed=transposed)
        # Whether to iterate, and in how much memory, depends on the request. Finished factors suit any.
        is_suited = kept and (kept.request == request or not isinstance(kept.solver, IterativeSolver))
        self._system = system = System(self.base, request, kept.solver if kept and is_suited else None)
        del kept
        return solve_system(system, rhs, transposed=transposed)

    def _transpose_nonbatch(self) -> LazyTensor:
        return InverseLazyTensor(self.base.mT)

    def _own_state(self) -> dict[str, Any]:
        return {name: value for name, value in super()._own_state().items() if name != "_system"}


def inv(A: Any) -> LazyTensor:
    """The inverse, as a lazy tensor. Its products and entries come from solves, which raise if `A` is singular."""
    return _inverse(as_matrix(A, "inv"))


def _inverse(A: LazyTensor) -> LazyTensor:
    match None if is_too_deep(A) else A:
        case InverseLazyTensor():
            return A.base
        case PermutationLazyTensor():
            return A.mT
        case DiagLazyTensor() if not is_transformed() and is_finite(value_of(A.entries).reciprocal()):
            return DiagLazyTensor(A.entries.reciprocal())
        case KroneckerLazyTensor(factors=parts) if is_square(*parts):
            return KroneckerLazyTensor(*map(_inverse, parts))
        case BlockDiagLazyTensor(parts=parts) if is_square(*parts):
            return BlockDiagLazyTensor(*map(_inverse, parts))
    return InverseLazyTensor(A)

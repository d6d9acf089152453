"""The lazy inverse."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from torch import Tensor

from lazyein._options import current_options
from lazyein._torch import is_transformed
from lazyein.backends.skipping.order import keeping_orders
from lazyein.dag.constants import as_built_now
from lazyein.lazy import DiagLazyTensor, KroneckerLazyTensor, LazyTensor
from lazyein.lazy.block_diag import BlockDiagLazyTensor
from lazyein.lazy.non_lazy import value_of
from lazyein.lazy.permutation import PermutationLazyTensor
from lazyein.linalg.arguments import as_matrix
from lazyein.linalg.dense import DenseSolver
from lazyein.linalg.derivatives import may_vary
from lazyein.linalg.iterative import IterativeSolver
from lazyein.linalg.kronecker import ShiftedKroneckerSolver
from lazyein.linalg.selection import Request
from lazyein.linalg.solver import Unsuitable
from lazyein.linalg.solving import FEWER_COLUMNS, request_for, solve_system
from lazyein.linalg.structure import Inverse, is_square, is_too_deep
from lazyein.linalg.system import System
from lazyein.linalg.tasks import TaskSolver
from lazyein.linalg.vectors import is_finite, with_batch_as_columns
from lazyein.runtime.eager import entry_point
from lazyein.runtime.memory import advising
from lazyein.runtime.precision import in_full_precision
from lazyein.tracing.arrays import broadcast_shapes

_WITH_ROOTS = (DenseSolver, ShiftedKroneckerSolver, TaskSolver)


class InverseLazyTensor(Inverse):
    """Each product is a checked solve, and reuses the factors or the preconditioner of the one before."""

    _fields = ("base",)
    _system: System | None = None
    _kind = "auto"  # of solver, as the options named it when that system's route was chosen
    _transient = Inverse._transient | {"_system", "_kind"}

    def __init__(self, base: LazyTensor) -> None:
        super().__init__(base)
        self.base = base

    @advising(FEWER_COLUMNS)
    @keeping_orders()
    @in_full_precision
    def _matmul(self, rhs: Tensor, transposed: bool = False) -> Tensor:
        """Kept factors may predate a change that no version counter shows. The residual then sends it to new ones."""
        rhs = self._broadcast(rhs)
        return solve_system(self._system_for(request_for(self.base, rhs, False)), rhs, transposed=transposed)

    def _t_matmul(self, rhs: Tensor) -> Tensor:
        return self._matmul(rhs, transposed=True)

    @in_full_precision
    def _halves(self, b: Tensor, columns: int) -> tuple[Tensor, Tensor]:
        """L and R with Lᵀ R = bᵀ A⁻¹ b, where `b` is a part of so many columns. A's tensors must not have changed.

        From a Cholesky factor or an eigenbasis, L = R takes one pass. That is stable, and needs no product to check it.
        """
        b = self._broadcast(b)
        request = request_for(self.base, b, False)._replace(columns=columns // max(self.batch_shape.numel(), 1))
        system = self._system_for(request)
        if b.numel() and not may_vary(self.base) and isinstance(solver := system.route(), _WITH_ROOTS):
            with suppress(Unsuitable):
                half = with_batch_as_columns(solver.whiten, b, self.ndim - 2)
                return half, half
        return b, solve_system(system, b)

    def _is_known_indefinite(self) -> bool:
        return bool(self._system and self._system.solver and self._system.solver.is_indefinite)

    def _broadcast(self, rhs: Tensor) -> Tensor:
        return rhs.expand(*broadcast_shapes(self.batch_shape, rhs.shape[:-2]), -1, -1)

    def _system_for(self, request: Request) -> System:
        if is_transformed():
            return System(self.base, request)
        kept, kind = None if self._system is None else self._system.solver, current_options().solver
        system = self._system = System(self.base, request)
        # Finished factors suit any request. A preconditioner does if iterating is still best, in about as much memory.
        if not isinstance(kept, IterativeSolver):
            system.solver = kept if kind in ("auto", self._kind) else None
        elif isinstance(route := system.route(), IterativeSolver):
            route.inherit(kept)
        if system.solver is not kept:
            self._kind = kind
        return system

    def _transpose_nonbatch(self) -> LazyTensor:
        return InverseLazyTensor(self.base.mT)


@entry_point
def inv(A: Any) -> LazyTensor:
    """The inverse, as a lazy tensor. Its products and entries come from solves, which raise if `A` is singular."""
    return as_built_now(_inverse(as_matrix(A, "inv")))


def _inverse(A: LazyTensor) -> LazyTensor:
    match None if is_too_deep(A) else A:
        case InverseLazyTensor(base=base):
            return base
        case PermutationLazyTensor():
            return A.mT
        case DiagLazyTensor(entries=entries) if not is_transformed() and is_finite(value_of(entries).reciprocal()):
            return DiagLazyTensor(entries.reciprocal())
        case KroneckerLazyTensor(factors=parts) if is_square(*parts):
            return KroneckerLazyTensor(*map(_inverse, parts))
        case BlockDiagLazyTensor(parts=parts) if is_square(*parts):
            return BlockDiagLazyTensor(*map(_inverse, parts))
    return InverseLazyTensor(A)

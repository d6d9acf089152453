"""Solves whose true residual is checked, whatever route found them."""

from __future__ import annotations

import logging
import math
import threading
from collections.abc import Callable, Iterator
from functools import cached_property

import torch
from torch import Tensor

from lazyein._options import options
from lazyein.dag.devices import read_back
from lazyein.errors import ConvergenceError, MemoryBudgetError
from lazyein.lazy.approximate import is_approximate
from lazyein.lazy.base import LazyTensor
from lazyein.linalg.dense import DenseSolver
from lazyein.linalg.derivatives import undifferentiated
from lazyein.linalg.elementary import DiagonalSolver
from lazyein.linalg.equilibration import equilibrating_scales
from lazyein.linalg.iterative import product_with
from lazyein.linalg.least_squares import LeastSquaresSolver
from lazyein.linalg.selection import Request, routes
from lazyein.linalg.solver import Goal, Solver, Unsuitable
from lazyein.linalg.stand_ins import StandIns
from lazyein.linalg.structure import has_cheap_entries, has_cheap_transpose
from lazyein.linalg.symmetry import is_symmetric
from lazyein.linalg.vectors import (
    default_tolerance,
    eps_of,
    estimate_norm,
    fixed_generator,
    gaussian,
    is_finite,
    nonzero,
    norm,
)

logger = logging.getLogger("lazyein")

# Refinement goes on while it halves a residual, and each round usually gains several digits.
MAX_ROUNDS = 10
# A dense solve leaves ‖r‖ ≈ c eps ‖A‖ ‖x‖. Refined, c is below 2; this allows for an underestimated ‖A‖.
DENSE_ROUNDINGS = 8
# A singular matrix also leaves a residual of that form, of about 1 / √n. From here on a second solve rules it out.
SUSPICIOUS_RESIDUAL = 1e-3
# A matrix that solves for this many random columns is regular. One column is too often nearly in the range.
REGULARITY_PROBES = 4

BADLY_SCALED = "the scales of A's rows differ so much that rounding allows no less"


def _routes_and_last_resorts(A: LazyTensor, request: Request) -> Iterator[Solver]:
    yield from routes(A, request)
    if request.method is None:
        yield _EquilibratedSolver(A, request)
        yield LeastSquaresSolver(A, request.room)


class System:
    """A matrix, and the route that has worked for it so far. It keeps that route's factors for later solves."""

    def __init__(
        self,
        A: LazyTensor,
        request: Request,
        solver: Solver | None = None,
        routes: Callable[[LazyTensor, Request], Iterator[Solver]] = _routes_and_last_resorts,
    ) -> None:
        """`solver` has factors from earlier work, and is tried first."""
        self.A, self.request, self.solver = A, request, solver
        self._routes, self._remaining = routes, routes(A, request)
        self._lock = threading.Lock()

    def route(self) -> Solver:
        """The one that the next solve tries first."""
        return next(self.solvers())

    def solvers(self) -> Iterator[Solver]:
        """The current route, and each later one once it is asked for. After the last, the next call starts afresh."""
        if self.solver is None:
            self._remaining = self._routes(self.A, self.request)
            self.solver = next(self._remaining)
        while self.solver is not None:
            yield self.solver
            self.solver = None
            self.solver = next(self._remaining, None)

    @undifferentiated()
    def solve(
        self, b: Tensor, tol: float | None, max_iter: int | None, transposed: bool = False, guess: Tensor | None = None
    ) -> Tensor:
        """A⁻¹ b or A⁻ᵀ b with every column's relative residual within the tolerance, or a `ConvergenceError`."""
        if not b.numel():
            return torch.zeros_like(b)
        if transposed and not has_cheap_entries(self.A) and is_symmetric(self.A):
            transposed = False  # a node that can only multiply would need n products for one with its transpose
        attempt = _Attempt(self.A.mT if transposed else self.A, b, tol, max_iter, transposed, self.request.room)
        if guess is not None:
            attempt.stand_ins = None if self.solver is None else self.solver.stand_ins
            attempt.offer(guess)
        with self._lock:
            for solver in self.solvers():
                try:
                    if attempt.succeeds_by(solver):
                        attempt.report(solver)
                        return attempt.solution()
                except Unsuitable as reason:
                    attempt.findings.append(str(reason))
                except MemoryBudgetError:
                    if attempt.x is None and not attempt.findings:
                        raise
                del solver  # its factors make room for the next route's
                attempt.check_finite()
        raise attempt.failure(self.request.is_declared_positive)


class _EquilibratedSolver(Solver):
    """For a matrix whose rows or columns differ widely in scale:  A⁻¹ = C (R A C)⁻¹ R, with diagonal R and C.

    Rounding in the largest rows can exceed all of b, so only the scaled system's residual says anything about x.
    """

    def __init__(self, A: LazyTensor, request: Request) -> None:
        self.A, self.request = A, request

    def __str__(self) -> str:
        return "the system with evened-out scales"

    @cached_property
    def _scaled(self) -> tuple[System, Tensor, Tensor]:
        A, room = self.A, self.request.room // 2
        with options(max_memory=max(room, 1)):
            is_same = is_symmetric(A)
            if not (is_same or has_cheap_transpose(A)) or (scales := equilibrating_scales(A, room, is_same)) is None:
                raise Unsuitable
        return System(A * scales[0] * scales[1].mT, self.request, routes=routes), *scales

    def solve(self, b: Tensor, goal: Goal, transposed: bool) -> Tensor:
        system, rows, cols = self._scaled
        first, last = (cols, rows) if transposed else (rows, cols)
        try:
            if system.solver is None:  # Scaling could shrink the part of b that a singular matrix cannot reach.
                probes = gaussian((b.shape[-2], REGULARITY_PROBES), b.dtype, b.device, fixed_generator(stream=1))
                system.solve(probes.expand(*self.A.batch_shape, -1, -1), None, goal.max_iter)
            x = last * system.solve(first * b, None, goal.max_iter, transposed)
        except ConvergenceError:
            raise Unsuitable from None
        self.is_indefinite = system.route().is_indefinite
        goal.findings.append(BADLY_SCALED)
        return x

    def vouches_for(self, x: Tensor, b: Tensor, tol: float, transposed: bool) -> bool:
        return True  # the scaled system has checked it


class _Attempt:
    """One solve: the best solution so far for each column, and its true residual."""

    def __init__(
        self, A: LazyTensor, b: Tensor, tol: float | None, max_iter: int | None, transposed: bool, room: int
    ) -> None:
        self.A, self.b, self.max_iter, self.transposed = A, b, max_iter, transposed
        self.is_strict, self._tol, self.room = tol is not None, tol or default_tolerance(b.dtype), room
        # A residual near eps is lost in the rounding of its own product, and may come out as 0.
        is_fine = self._tol < DENSE_ROUNDINGS * eps_of(b.dtype)
        self._wide = torch.promote_types(b.dtype, torch.float64) if is_fine else b.dtype
        self._exact_product = product_with(A if self._wide == b.dtype else A.to(self._wide), room // 2)
        self.x: Tensor | None = None
        self.worst = math.inf  # of its columns' relative residuals
        self.stand_ins: StandIns | None = None  # the current route's, for a symmetric matrix
        self.findings: list[str] = []
        self.is_cut_short = self.is_factorised = self.is_vouched = self.is_checked_by_stand_in = False

    @property
    def tol(self) -> float:
        return self._tol if self.is_strict or not self.stand_ins else max(self._tol, self.stand_ins.tolerance)

    def multiply(self, x: Tensor) -> Tensor:
        """For estimates, which a stand-in serves as well."""
        working = self.stand_ins and self.stand_ins.working
        return product_with(working.matrix if working else self.A, self.room // 2)(x)

    def _residual_of(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """b − A x on every row, and the length of each column, which allows for the error of a stand-in."""
        if self.is_strict or self.stand_ins is None or self.stand_ins.working is None:
            product, error = self._exact_product(x.to(self._wide)), None
        else:
            product, error = self.stand_ins.checked_product(x, self.b, self.tol)
        self.is_checked_by_stand_in = error is not None
        r = (self.b - product).to(self.b.dtype)
        return r, norm(r) if error is None else norm(r) + error

    def solution(self) -> Tensor:
        return torch.zeros_like(self.b) if self.x is None else self.x

    def offer(self, x: Tensor) -> bool:
        """Keep the columns of `x` that are better. Returns whether one that needed it is much better."""
        if self.x is None:
            self.length = nonzero(norm(self.b))
        r, length = self._residual_of(x)
        residual = (length / self.length).nan_to_num(math.inf, math.inf)
        if self.x is None:
            self.x, self.r, self.residual, self.worst = x, r, residual, float(residual.max())
            return True
        has_gained = ((residual < self.residual / 2) & (self.residual > self.tol)).any()
        is_better = residual < self.residual
        self.x, self.r = torch.where(is_better, x, self.x), torch.where(is_better, r, self.r)
        self.residual = torch.minimum(residual, self.residual)
        self.worst, is_much_better = read_back(torch.stack([self.residual.max(), has_gained.to(residual.dtype)]))
        return bool(is_much_better)

    def succeeds_by(self, solver: Solver) -> bool:
        if self.worst <= self.tol:
            return True
        self.stand_ins = solver.stand_ins
        # An iteration aims at half the tolerance, which leaves the other half for its drift from the true residual.
        goal = Goal(max(self.tol / 2, eps_of(self.b.dtype) / 4), self.max_iter, findings=self.findings)
        self.is_factorised |= isinstance(solver, DenseSolver | DiagonalSolver)
        if self.worst >= SUSPICIOUS_RESIDUAL or isinstance(solver, _EquilibratedSolver):
            x = solver.solve(self.b, goal, self.transposed)
            if not self.is_strict and solver.vouches_for(x, self.b, self.tol, self.transposed) and is_finite(x):
                self.x, self.is_vouched = x, True
                return True
            self.offer(x)
        for _ in range(MAX_ROUNDS):
            if not self.tol < self.worst < math.inf or goal.is_cut_short:
                break
            goal.tol = max(min(self.tol / self.worst / 2, 0.1), default_tolerance(self.b.dtype))
            if not self.offer(self.solution() + solver.solve(self.r, goal, self.transposed)) and not self._tightens():
                break
        self.is_cut_short = goal.is_cut_short
        if self.worst <= self.tol:
            return True
        return not (self.is_strict or goal.is_cut_short) and self._is_as_good_as_dense(solver)

    def _tightens(self) -> bool:
        """After a stall, whether there was a stand-in to blame."""
        if self.stand_ins is None or self.stand_ins.working is None or self.worst <= self.tol:
            return False
        return not self._is_left_by_rounding() and self.stand_ins.tighten()

    @cached_property
    def _noise(self) -> Tensor:
        """eps ‖A‖"""
        return eps_of(self.b.dtype) * estimate_norm(self.multiply, self.b)

    def _is_left_by_rounding(self) -> bool:
        """Whether rounding alone could leave the residual of each column that misses the tolerance."""
        if not self.worst < 1:
            return False
        level = DENSE_ROUNDINGS * self._noise * norm(self.solution()) / self.length
        return bool((self.residual <= level.clamp(min=self.tol)).all())

    def _is_as_good_as_dense(self, solver: Solver) -> bool:
        # Least squares would pass the test below on a singular matrix.
        if isinstance(solver, LeastSquaresSolver) or not self._is_left_by_rounding():
            return False
        if self.worst < SUSPICIOUS_RESIDUAL:
            return True
        # x points along the smallest singular vectors. Only if A is regular can that direction be solved for too.
        direction = self.solution() / nonzero(norm(self.solution()))
        y = solver.solve(direction, Goal(0.1, self.max_iter), self.transposed)
        if ((self._noise * norm(y) < 1) & (norm(direction - self.multiply(y)) < 0.5)).all():
            return True
        self.findings.append("A is singular to working precision")
        return False

    def report(self, solver: Solver) -> None:
        if logger.isEnabledFor(logging.INFO):
            check = "which needs no product to check it"
            if not self.is_vouched:
                product = "a tighter approximation" if self.is_checked_by_stand_in else "the matrix's own product"
                check = f"to a residual of {self.worst:.2g}, checked on every row by {product}"
            logger.info("solved %d rows for %d columns by %s, %s", *self.b.shape[-2:], str(solver), check)

    def check_finite(self) -> None:
        """No other route is worth trying on NaN."""
        if not is_finite(self.b):
            cause = "b holds NaN or infinite entries"
        elif not is_finite(self.multiply(torch.full_like(self.b[..., :1], 1 / self.b.shape[-2]))):
            cause = "A holds NaN or infinite entries"
        else:
            return
        message = f"solve failed: {cause}. Check the tensors that it is computed from."
        raise ConvergenceError(message, torch.full_like(self.b, math.nan), math.nan)

    def failure(self, is_declared_positive: bool) -> ConvergenceError:
        self.offer(torch.zeros_like(self.b))
        causes = [finding for finding in dict.fromkeys(self.findings) if finding]
        if is_declared_positive and not self.A.dtype.is_complex and not is_symmetric(self.A):
            causes.insert(0, 'A is not symmetric, though assume="pos" says so')
        if BADLY_SCALED in causes:
            causes, advice = [BADLY_SCALED], "Leave tol out, so that the residual is measured on an even scale."
        elif self.is_cut_short and not self.is_factorised:
            causes.append("the iterations ran out, as they do if A is singular or ill-conditioned")
            advice = "Raise max_iter, or max_memory for a better preconditioner or a factorisation."
        elif self.is_strict and self._is_left_by_rounding():
            causes.append(f"rounding in {self.b.dtype} allows no less, or A is singular to that precision")
            advice = "Loosen tol or leave it out, or work in a wider dtype."
        elif self.is_factorised:
            causes = [cause for cause in causes if "singular" not in cause]
            causes.append("A is singular to working precision, and b is not in its range")
            advice = "Add a multiple of le.eye(n) to A, or work in float64."
        else:
            if not any("singular" in cause for cause in causes):
                causes.append("A is singular, or too ill-conditioned for the routes that fit in max_memory")
            advice = "Add a multiple of le.eye(n) to A, work in float64, or raise max_memory."
        if is_approximate(self.A):
            advice = f"A has an approximate part, which may be the cause: lower its tol. {advice}"
        message = f"solve left a relative residual of {self.worst:.3g}, above {self.tol:.3g}: {'; '.join(causes)}."
        return ConvergenceError(f"{message} {advice}", self.solution(), self.worst)

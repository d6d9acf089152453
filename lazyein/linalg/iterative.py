"""The matrix-free route: CG, MINRES or GMRES, and stochastic Lanczos quadrature, all within a memory budget."""

from __future__ import annotations

import logging
import math
from contextlib import suppress
from functools import cached_property, partial

import torch
from torch import Tensor

from lazyein._options import options
from lazyein._torch import unwrapped
from lazyein.errors import MemoryBudgetError
from lazyein.lazy.approximate import exact
from lazyein.lazy.base import LazyTensor
from lazyein.linalg import cg, gmres, minres
from lazyein.linalg.costs import product_cost
from lazyein.linalg.derivatives import first_order, may_vary, reads_other_parameters, undifferentiated
from lazyein.linalg.preconditioners import Preconditioner, general_preconditioner, positive_preconditioner
from lazyein.linalg.quadrature import log_quadrature
from lazyein.linalg.solver import Goal, LogDet, Solver, Unsuitable
from lazyein.linalg.stand_ins import RUN_TOLERANCE, StandIns
from lazyein.linalg.symmetry import is_symmetric
from lazyein.linalg.vecchia import SparseInverse, neighbour_preconditioner
from lazyein.linalg.vectors import (
    Operator,
    default_tolerance,
    eps_of,
    fixed_generator,
    gaussian,
    is_finite,
    joined,
    with_batch_as_columns,
)
from lazyein.runtime.memory import current_budget, over_budget

logger = logging.getLogger("lazyein")

# As many as a fused product takes at little more than the cost of one. The standard error is then about 0.001 a row.
PROBES = 16
# The defect of a sparse inverse factor G is ‖G A Gᵀ − I‖² / n. On eight problems, G's own derivative halved the
# noise of the gradient up to the first defect, so that a quarter of the probes do as well, and helped up to the second.
FEW_PROBES, MAX_DEFECT, MAX_CONTROLLED_DEFECT = 4, 0.02, 1
# The quadrature's error is about the square of the residual, and the gradient's is far below that of sampling.
PROBE_TOLERANCE = 1e-3
# Beyond this, orthogonalising against the basis costs more than the product with all but the dearest matrices.
MAX_RESTART = 200
# SciPy allows 10 n iterations. The cap ends a hopeless solve, yet covers a 2-D Laplacian with ten million unknowns.
MAX_ITERATIONS = 20_000
# Recurrences run in float64 if a product costs this many operations a row, which makes their own cost negligible.
WIDE_COST = 5000

NOT_DEFINITE = "A is not positive definite to working precision"


def iteration_limit(n: int) -> int:
    return min(10 * n + 100, MAX_ITERATIONS)


def product_with(A: LazyTensor, room: int) -> Operator:
    """A product that allocates at most `room` bytes, for columns in any precision."""

    def multiply(b: Tensor) -> Tensor:
        with options(max_memory=max(room, 1)):
            return (A @ b.to(A.dtype)).to(b.dtype)

    return multiply


def columns_that_fit(b: Tensor, bytes_per_entry: int, room: int, what: str) -> int:
    """How many columns of `b` can be worked on at once."""
    needed = max(b.shape[:-1].numel() * bytes_per_entry, 1)
    if needed > room:
        budget = current_budget(b.device)
        raise over_budget(what, needed + max(budget - room, 0), budget)
    return room // needed


class IterativeSolver(Solver):
    """Of its room, two fifths are for CG's preconditioner, up to two for its vectors, and the rest for products.

    Attributes:
        worth: After this many iterations, another route would have been cheaper.
        passenger: Columns to solve for along with the probes of a determinant.
        carried: Their solution.
        image: If a stand-in multiplies, its product with that solution, through which a gradient is cheap.
    """

    stand_ins: StandIns

    def __init__(self, A: LazyTensor, room: int, is_declared_symmetric: bool, worth: int | None = None) -> None:
        self.A, self.room, self.is_declared_symmetric = A, room, is_declared_symmetric and not A.dtype.is_complex
        self.worth = min(worth or MAX_ITERATIONS, iteration_limit(A.shape[-1]))
        self.passenger: Tensor | None = None
        self.carried: Tensor | None = None
        self.image: Tensor | None = None
        self.stand_ins, self._method, self._iterations = StandIns(A, room), "iteration", 0

    def __str__(self) -> str:
        products = f" with products approximated to {self.stand_ins.working.tol:.1g}" if self.stand_ins.working else ""
        return f"{self._method}, after {self._iterations} iterations{products}"

    @property
    def _working(self) -> LazyTensor:
        return self.stand_ins.working.matrix if self.stand_ins.working else self.A

    def _product(self, A: LazyTensor, room: int) -> Operator:
        multiply = product_with(A, room)

        def counted(b: Tensor) -> Tensor:
            self._iterations += 1
            self.stand_ins.visited += self.stand_ins.working.pairs if self.stand_ins.working else 0
            return multiply(b)

        return counted

    def inherit(self, earlier: IterativeSolver) -> None:
        """Take over what a solver for the same matrix found out, and its preconditioner if that suits this room."""
        known = vars(earlier)
        self.is_indefinite = earlier.is_indefinite
        if "is_symmetric" in known:
            self.is_symmetric = earlier.is_symmetric
        kept = known.get("preconditioner")
        if kept is not None and self.room <= 2 * earlier.room and kept.nbytes <= 2 * self.room // 5:
            self.preconditioner = kept
            self.stand_ins.inherit(earlier.stand_ins)

    @cached_property
    def is_symmetric(self) -> bool:
        return is_symmetric(self.A)

    @cached_property
    def preconditioner(self) -> Preconditioner:
        with undifferentiated(), options(max_memory=max(self.room // 2, 1)), suppress(MemoryBudgetError):
            A, room = exact(self.A), 2 * self.room // 5
            return neighbour_preconditioner(A, room) or positive_preconditioner(A, room)
        return Preconditioner()

    @cached_property
    def working_dtype(self) -> torch.dtype:
        is_dear = product_cost(self.A) >= WIDE_COST * self.A.shape[-1]
        return torch.float64 if is_dear and self.A.device.type != "mps" else self.A.dtype

    def solve(self, b: Tensor, goal: Goal, transposed: bool) -> Tensor:
        return with_batch_as_columns(lambda b: self._solve(b, goal, transposed), b, self.A.ndim - 2)

    def _solve(self, b: Tensor, goal: Goal, transposed: bool) -> Tensor:
        limit = goal.max_iter or self.worth
        if not self.is_indefinite and (self.is_declared_symmetric or self.is_symmetric):
            runs = self._conjugate_gradients(b, goal.tol, limit)
            if runs[-1].is_definite:
                goal.is_cut_short |= not all(run.is_converged for run in runs)
                return joined([run.solution for run in runs])
            self.is_indefinite = True
            del runs, self.preconditioner
        if self.is_indefinite:
            goal.findings.append(NOT_DEFINITE)
            if self.is_symmetric:
                return self._minres(b, goal, limit)
        return self._gmres(self.A.mT if transposed else self.A, b, goal, limit)

    def _conjugate_gradients(self, b: Tensor, tol: float | Tensor, limit: int) -> list[cg.Iterate]:
        """With a stand-in where one is faster. The matrix is indefinite only if its own products show that."""
        self._choose_stand_in(b, is_for_logdet=False)
        while self.stand_ins.working:
            runs = self._runs(
                b, torch.as_tensor(tol, device=b.device).clamp(min=RUN_TOLERANCE).expand(b.shape[-1]), limit
            )
            if runs[-1].is_definite:
                return runs
            self.stand_ins.tighten()
        return self._runs(b, tol, limit)

    def _choose_stand_in(self, b: Tensor | None, is_for_logdet: bool) -> None:
        with options(max_memory=max(self.room // 2, 1)):
            self.stand_ins.choose(self.preconditioner.solve, b, is_for_logdet)

    def _runs(self, b: Tensor, tol: float | Tensor, limit: int) -> list[cg.Iterate]:
        """One run for each group of columns that fits, up to the first that finds the matrix indefinite."""
        self._method = f"conjugate gradients, preconditioned by {self.preconditioner}"
        entry = cg.VECTORS * self.working_dtype.itemsize
        width = columns_that_fit(b, entry * 5 // 2, self.room, "conjugate gradients on one column")
        vectors = b[..., :width].numel() * entry
        multiply, runs = self._product(self._working, 3 * self.room // 5 - vectors), []
        for start in range(0, b.shape[-1], width):
            part = b[..., start : start + width].to(self.working_dtype)
            aim = tol[start : start + width] if isinstance(tol, Tensor) else tol
            run = cg.conjugate_gradients(multiply, self.preconditioner.solve, part, aim, limit)
            runs.append(run._replace(solution=run.solution.to(b.dtype)))
            if not run.is_definite:
                break
        return runs

    def _minres(self, b: Tensor, goal: Goal, limit: int) -> Tensor:
        self._method = "MINRES"
        entry = minres.VECTORS * self.working_dtype.itemsize
        width = columns_that_fit(b, 2 * entry, self.room, "MINRES on one column")
        run = partial(minres.minres, self._product(self.A, self.room // 2), goal, limit, eps_of(b.dtype))
        return joined([run(part.to(self.working_dtype)).to(b.dtype) for part in b.split(width, -1)])

    def _gmres(self, A: LazyTensor, b: Tensor, goal: Goal, limit: int) -> Tensor:
        n, room = A.shape[-1], 4 * self.room // 5
        columns_that_fit(b, (gmres.VECTORS + 4) * b.itemsize * 5 // 4, self.room, "GMRES on one column")
        # A long basis matters more than many columns at once. Each column also has two square matrices of its length.
        entries = room // (b.itemsize * b.shape[:-2].numel())
        fitting = int((math.sqrt(n * n + 8 * (entries - gmres.VECTORS * n)) - n) / 4)
        restart = max(1, min(fitting, MAX_RESTART, n))
        width = max(1, entries // ((restart + gmres.VECTORS) * n + 2 * restart**2))
        multiply, preconditioner = self._product(A, self.room // 5), Preconditioner()
        with suppress(MemoryBudgetError):
            preconditioner = general_preconditioner(A)
        self._method = f"GMRES, preconditioned by {preconditioner}"
        run = partial(gmres.gmres, multiply, preconditioner.solve, goal, limit, restart)
        return joined([run(part) for part in b.split(width, -1)])

    def slogdet(self, generator: torch.Generator | None) -> LogDet:
        """log det A = log det P + E[zᵀ log(R⁻¹ A R⁻ᵀ) z] for random signs z, where R Rᵀ = P.

        CG that converges with positive curvature throughout also shows A to be positive definite: its residual
        polynomial has positive roots, so it cannot shrink a probe's component along an eigenvalue that is not positive.
        """
        A, n = self.A, self.A.shape[-1]
        with undifferentiated():
            if not self.is_symmetric:
                raise Unsuitable("A is not real and symmetric, which an estimate needs")
            self._choose_stand_in(self.passenger, is_for_logdet=True)
            P = self.preconditioner
            defect = self._defect(P) if isinstance(P, SparseInverse) else math.inf
            count = FEW_PROBES if defect <= MAX_DEFECT else PROBES
            bits = gaussian((n, count), A.dtype, A.device, generator or fixed_generator()).signbit().to(A.dtype)
            probes = P.root(bits.mul_(2).sub_(1).expand(*A.batch_shape, -1, -1))
            solved, samples = self._solve_probes(probes)
            # A few samples may agree by chance, but their variance is known to be about twice ‖G A Gᵀ − I‖².
            variance = samples.var(-1).clamp(min=2 * n * defect if count < PROBES else 0)
            magnitude, error = (P.logdet() + samples.mean(-1)).to(A.dtype), (variance / count).sqrt().to(A.dtype)
            report = "estimated a logdet of %d rows from %d probes, with a standard error of %.2g, by %s"
            logger.info(report, n, count, unwrapped(error).max(), str(self))  # which reads the error only to print it
        if may_vary(A):
            form = self._trace_form(probes, solved)
            if isinstance(P, SparseInverse) and defect <= MAX_CONTROLLED_DEFECT and not reads_other_parameters(A):
                form = form + P.control_variate(A, probes)
            magnitude = first_order(magnitude + (form - form.detach()).to(A.dtype), "an estimated logdet")
        return LogDet(torch.ones_like(error), magnitude, error)

    def _trace_form(self, probes: Tensor, solved: Tensor) -> Tensor:
        """Its gradient is an estimate of  d log det A = tr(A⁻¹ dA) = E[(A⁻¹ R z)ᵀ dA (P⁻¹ R z)]."""
        columns, count = self.preconditioner.solve(probes), probes.shape[-1]
        if self.stand_ins.working and self.carried is not None:
            columns = torch.cat([columns, self.carried.to(columns.dtype)], -1)
        images = product_with(self._working, self.room // 2)(columns)
        self.image = images[..., count:] if images.shape[-1] > count else None
        return (solved * images[..., :count]).sum((-2, -1)) / count

    def _defect(self, P: SparseInverse) -> float:
        """‖G A Gᵀ − I‖² / n, from a probe of its own, so that the estimate stays unbiased."""
        noise = gaussian((self.A.shape[-1], 1), torch.float64, self.A.device, fixed_generator(stream=3))
        image = P.whiten(product_with(self._working, self.room // 2)(P.whiten_transposed(noise)))
        return float((image - noise).square().mean())

    def _solve_probes(self, probes: Tensor) -> tuple[Tensor, Tensor]:
        """A⁻¹ times the probes, and each one's estimate of log det A − log det P."""
        n, count, extra = self.A.shape[-1], probes.shape[-1], self.passenger
        columns = probes if extra is None else torch.cat([probes, extra], -1)
        tol = torch.full(columns.shape[-1:], default_tolerance(self.A.dtype) / 2, device=probes.device)
        tol[:count] = min(PROBE_TOLERANCE, 0.1 / math.sqrt(n))  # a tenth of a probe's share along one eigenvector
        if not is_finite(columns):
            raise Unsuitable("A or b holds NaN or infinite entries")
        runs = self._conjugate_gradients(columns, tol, self.worth)
        if not runs[-1].is_definite:
            raise Unsuitable(f"{NOT_DEFINITE}, which an estimate needs")
        if not all(run.is_converged for run in runs):
            raise Unsuitable(f"A is singular or too ill-conditioned for {self.worth} Lanczos iterations")
        solved = joined([run.solution for run in runs])
        self.carried = None if extra is None else solved[..., count:].to(extra.dtype)
        logs = joined([log_quadrature(run.steps, run.turns) for run in runs])
        return solved[..., :count], n * logs[..., :count]

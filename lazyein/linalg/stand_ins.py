"""Approximate products that a solver chooses for itself: one matrix to iterate with, and a tighter one to check."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple, cast

import torch
from torch import Tensor

from lazyein._options import current_options, options
from lazyein._torch import is_transformed
from lazyein.dag.linking import link
from lazyein.formula.expr import Array
from lazyein.lazy import DiagLazyTensor, LazyTensor, NonLazyTensor
from lazyein.lazy import approximate as approximation
from lazyein.lazy.formula import FormulaLazyTensor
from lazyein.linalg.derivatives import undifferentiated
from lazyein.linalg.pivoting import shuffled
from lazyein.linalg.structure import Term, has_cheap_entries, sum_of, terms_of
from lazyein.linalg.vectors import Operator, default_tolerance, fixed_generator, gaussian, nonzero, norm

# A GP with more points solves to this residual, if it uses approximate products.
LARGE_GP, GP_TOLERANCE = 50_000, 1e-4
# One run of CG aims no lower than this. Refinement gains the other digits at less cost than a tighter stand-in would.
RUN_TOLERANCE = GP_TOLERANCE / 2
# The root mean square of A⁻¹ (Ã − A), at worst. Its square bounds the bias of a logdet a row, far below the noise.
LOGDET_DISTORTION = 5e-4
# A solve has its residual checked, so it only needs each round of refinement to gain digits. With this it gained 2.5.
SOLVE_DISTORTION = 0.03
# No stand-in is looser than this, since it would be little faster.
LOOSEST = 5e-4
# Down to this tolerance, float32 serves. Its products took a third of the time.
NARROW_TOLERANCE = 4e-6
# The check's own error is aimed at this share of the tolerance, and is accepted up to the second.
CHECK_AIM, CHECK_SHARE = 0.1, 0.25
# The exact rows that give the matrix's norm, and those that check the check.
NORM_ROWS, CHECK_ROWS = 64, 256
# A pair of an exact product took this share of the time of a stand-in's: 0.7 in 2-D, and 1 in 3-D.
EXACT_PAIR = 0.8
# A stand-in takes a few of its products to build, so each must take at most this share of the time of an exact one.
MAX_SHARE = 0.4
# One that fails is replaced by one that is this much tighter.
TIGHTENING = 0.01

_TINY = torch.finfo(torch.float32).tiny


class _State(threading.local):
    is_for_gp = False


_state = _State()


@contextmanager
def solving_for_gp() -> Iterator[None]:
    """The solvers that are made within may stop at `GP_TOLERANCE`."""
    previous, _state.is_for_gp = _state.is_for_gp, True
    try:
        yield
    finally:
        _state.is_for_gp = previous


class StandIn(NamedTuple):
    matrix: LazyTensor
    tol: float
    pairs: int  # weighted by the width of its dtype


class StandIns:
    """For one matrix. Each is made when it is first needed, and only if it is faster than the matrix.

    Attributes:
        working: What the iterations multiply by.
        visited: The pairs that they have visited so far.
    """

    def __init__(self, A: LazyTensor, room: int) -> None:
        self.A, self.room, self.visited = A, room, 0
        self.working: StandIn | None = None
        self._checking: StandIn | None = None
        self._is_chosen = False
        self._is_loose = _state.is_for_gp and A.shape[-1] > LARGE_GP and current_options().solver == "auto"

    def inherit(self, earlier: StandIns) -> None:
        """Take over those of the same matrix."""
        self.working, self._checking, self._is_chosen = earlier.working, earlier._checking, earlier._is_chosen

    @property
    def tolerance(self) -> float:
        """The residual that suffices where the caller names none, if that is above the default."""
        return GP_TOLERANCE if self._is_loose and self.working else 0.0

    def choose(self, precondition: Operator, b: Tensor | None, is_for_logdet: bool) -> None:
        """By the first right-hand sides. An error E in A leaves the residual E x, and P⁻¹ b shows how large x is."""
        if self._is_chosen or not _may_pay(self.A):
            return
        self._is_chosen = True
        noise = gaussian((self.A.shape[-1], 1), self.A.dtype, self.A.device, fixed_generator(stream=3))
        distortion = LOGDET_DISTORTION if is_for_logdet else SOLVE_DISTORTION
        most = distortion / (_growth(precondition(noise.expand(*self.A.batch_shape, -1, -1)), noise) * self._norm)
        tol = most if b is None else min(most, RUN_TOLERANCE / (_growth(precondition(b), b) * self._norm))
        narrow = max(tol, NARROW_TOLERANCE)
        may_narrow = narrow <= most and (self.A.dtype == torch.float32 or not is_for_logdet)
        if may_narrow and self._survives_float32(narrow):
            self.working = self._within(narrow, MAX_SHARE, torch.float32)
        else:
            self.working = self._within(tol, MAX_SHARE)

    def for_gradients(self, A: LazyTensor) -> LazyTensor:
        """The same matrix over other tensors, approximated as finely as a solution is, if the iterations used one."""
        if self.working is None:
            return A
        tol = self.working.tol if self._is_loose else min(self.working.tol, default_tolerance(A.dtype))
        return _reassembled(A, A.dtype if tol >= NARROW_TOLERANCE else torch.float64, tol)

    def tighten(self) -> bool:
        """After a failure that the working one may have caused. Returns whether there was one."""
        if self.working is None:
            return False
        tol, self.working = self.working.tol * TIGHTENING, None
        self.working = self._within(tol, MAX_SHARE)
        return True

    def checked_product(self, x: Tensor, b: Tensor, tol: float) -> tuple[Tensor, Tensor | None]:
        """A x in float64, whose rounding cannot hide a residual. If it is approximate, also each column's error."""
        with options(max_memory=max(self.room // 2, 1)):
            is_cheap = EXACT_PAIR * self.A.numel() * 8 / self.A.dtype.itemsize <= self.visited
            found = None if is_cheap else self._tighter_product(x.double(), b, tol)
            return found or (_reassembled(self.A, torch.float64, None) @ x.double(), None)

    def _tighter_product(self, x: Tensor, b: Tensor, tol: float) -> tuple[Tensor, Tensor] | None:
        assert self.working is not None
        needed = min(CHECK_AIM * tol / (_growth(x, b) * self._norm), self.working.tol / 4)
        if self._checking is None or self._checking.tol > 2 * needed:
            self._checking = None
            self._checking = self._within(needed, 1)
        if self._checking is None:
            return None
        rows, product = self._rows[:CHECK_ROWS], self._checking.matrix @ x
        exact = _reassembled(self.A, torch.float64, None)[..., rows, :] @ x
        error = norm(product[..., rows, :] - exact) * math.sqrt(self.A.shape[-1] / len(rows))
        return (product, error) if (error <= CHECK_SHARE * tol * norm(b)).all() else None

    @cached_property
    def _rows(self) -> Tensor:
        return shuffled(self.A.shape[-1], self.A.device, stream=3)[: max(NORM_ROWS, CHECK_ROWS)].clone()

    @cached_property
    def _norm(self) -> float:
        """The root mean square of ‖K v‖ / ‖v‖ for the formulas K, to which a tolerance is relative."""
        rows = sum_of(_split(self.A)[0])[..., self._rows[:NORM_ROWS], :]
        return max(float(rows.to(torch.float64).square().sum(-1).evaluate().mean(-1).max().sqrt()), _TINY)

    def _survives_float32(self, tol: float) -> bool:
        """Points far from zero lose their differences."""
        if self.A.dtype == torch.float32:
            return True
        kernel, rows = sum_of(_split(self.A)[0]), self._rows[:NORM_ROWS]
        change = (_computed_in(kernel, torch.float32).to(torch.float64) - kernel)[..., rows, :]
        return float(change.square().sum(-1).evaluate().mean(-1).max().sqrt()) <= tol * self._norm / 2

    def _within(self, tol: float, share: float, dtype: torch.dtype = torch.float64) -> StandIn | None:
        if not tol > 0:  # A holds NaN
            return None
        with torch.enable_grad():
            matrix = _reassembled(self.A, dtype, tol := min(tol, LOOSEST))
        with undifferentiated(), options(max_memory=max(self.room // 4, 1)):
            pairs = sum(node._pairs() for node in approximation.approximations_in(matrix))
        pairs = pairs * dtype.itemsize // self.A.dtype.itemsize
        return StandIn(matrix, tol, pairs) if pairs <= share * EXACT_PAIR * self.A.numel() else None


def _reassembled(A: LazyTensor, dtype: torch.dtype, tol: float | None) -> LazyTensor:
    """In that dtype, with its formulas approximated if there is a tolerance."""
    formulas, others = _split(A)
    kernel = _computed_in(sum_of(formulas), dtype)
    parts = [kernel if tol is None else kernel.approximate(tol), *(term.whole().to(dtype) for term in others)]
    return sum_of([Term(part) for part in parts])


def _computed_in(kernel: LazyTensor, dtype: torch.dtype) -> LazyTensor:
    """Unlike `to`, which converts only the result."""
    if kernel.dtype == dtype:
        return kernel
    from lazyein.farfield.functions import retyped

    arrays, tensors = link([kernel])
    converted = [tensor.to(dtype) if tensor.dtype == kernel.dtype else tensor for tensor in tensors]
    return FormulaLazyTensor(cast(Array, retyped(arrays, kernel.dtype, dtype)[0]), converted, kernel.device)


def _split(A: LazyTensor) -> tuple[list[Term], list[Term]]:
    """The terms whose products visit every pair of a formula, and the others."""
    formulas, others = list[Term](), list[Term]()
    for term in terms_of(A):
        is_formula = term.matrix._route is None and not isinstance(term.matrix, NonLazyTensor | DiagLazyTensor)
        (formulas if is_formula else others).append(term)
    return formulas, others


def _may_pay(A: LazyTensor) -> bool:
    """A matrix that the caller has approximated is solved with as it is."""
    is_small = A.shape[-1] ** 2 < approximation.least_pairs(A.device)
    if is_small or A.dtype.is_complex or A.device.type == "mps" or is_transformed():
        return False
    return has_cheap_entries(A) and not approximation.approximations_in(A) and bool(_split(A)[0])


def _growth(x: Tensor, b: Tensor) -> float:
    return max(float((norm(x) / nonzero(norm(b))).max()), _TINY)

"""Log-determinants."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from lazyein._options import current_options
from lazyein._torch import is_transformed, no_autocast, vmaps
from lazyein.backends.skipping.order import keeping_orders
from lazyein.dag.deferral import deferrable
from lazyein.errors import ConvergenceError
from lazyein.lazy import LazyTensor, NonLazyTensor
from lazyein.lazy.approximate import exact, is_approximate
from lazyein.linalg import results
from lazyein.linalg.arguments import as_columns, as_matrix, check_limits, is_declared_positive
from lazyein.linalg.dense import DenseSolver, Quadratics, bytes_to_factorise
from lazyein.linalg.derivatives import (
    first_order,
    reads_other_parameters,
    rebuilt,
    with_higher_orders,
)
from lazyein.linalg.iterative import NOT_DEFINITE, PROBES, IterativeSolver
from lazyein.linalg.kronecker import ShiftedKroneckerSolver
from lazyein.linalg.selection import Request
from lazyein.linalg.solver import LogDet, Unsuitable
from lazyein.linalg.solving import request_for, solve_system
from lazyein.linalg.stand_ins import solving_for_gp
from lazyein.linalg.symmetry import require_finite
from lazyein.linalg.system import System
from lazyein.linalg.tasks import TaskSolver
from lazyein.linalg.vectors import is_finite
from lazyein.runtime.memory import advising, current_budget
from lazyein.runtime.precision import in_full_precision

# The routes whose determinants have only a first derivative.
_FIRST_ORDER = (IterativeSolver, ShiftedKroneckerSolver, TaskSolver)
METHODS = ("auto", "exact", "estimate")
_REMEDY = 'Take fewer columns or matrices at a time, use method="estimate" if A is positive definite'


@deferrable(results.determinant)
@advising(_REMEDY)
@keeping_orders()
@in_full_precision
def logdet(
    A: Any,
    *,
    assume: str | None = None,
    method: str = "auto",
    generator: torch.Generator | None = None,
    return_error: bool = False,
) -> Any:
    """log det A. As with `torch.logdet`, it is NaN for a negative determinant and −inf for a zero one.

    Args:
        A: A square matrix or a batch of them, lazy or not.
        assume: "pos" declares `A` positive definite. A false declaration never changes the result.
        method: "exact", "estimate", or "auto", which is exact where structure allows, or where a factorisation fits
            in `max_memory` and costs little more. Only a positive definite matrix has an estimate.
        generator: The source of an estimate's probes. Without one, every call uses the same probes.
        return_error: Whether to return the standard error too, which is 0 for an exact result.
    """
    A = as_matrix(A, "logdet")
    request = Request(current_budget(A.device), 0, is_declared_positive(assume), _checked(method))
    value, error = _logdet(System(exact(A), request), generator)
    return (value, error) if return_error else value


@deferrable(results.quadratic_and_determinant)
@advising(_REMEDY)
@keeping_orders()
@in_full_precision
def inv_quad_logdet(
    A: Any,
    b: Any,
    *,
    assume: str | None = None,
    tol: float | None = None,
    max_iter: int | None = None,
    method: str = "auto",
    generator: torch.Generator | None = None,
    return_error: bool = False,
) -> tuple[Tensor, ...]:
    """bᵀ A⁻¹ b, summed over the columns of `b`, and log det A, from one factorisation or one run of CG.

    The options are those of `solve` and `logdet`. `return_error` adds the standard error as a third result.
    """
    A = as_matrix(A, "inv_quad_logdet", b)
    b, _ = as_columns(A, b, "inv_quad_logdet")
    check_limits(tol, max_iter)
    system = System(A, request_for(A, b, is_declared_positive(assume), _checked(method)))
    quadratics, value, error = _quadratics_and_logdet(system, b, tol, max_iter, generator)
    return (quadratics.sum(-1), value, error) if return_error else (quadratics.sum(-1), value)


def gaussian_terms(A: LazyTensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """bᵀ A⁻¹ b for each column, and log det A, for a covariance matrix. It is an error if that turns out indefinite."""
    A = as_matrix(A, "a Gaussian likelihood", real=True)
    b, _ = as_columns(A, b[(None,) * (A.ndim - b.ndim)], "a Gaussian likelihood")
    system = System(A, request_for(A, b, True, "auto"))
    with solving_for_gp():
        quadratics, value, _ = _quadratics_and_logdet(system, b, None, None, None)
    if (system.solver is not None and system.solver.is_indefinite) or not is_finite(value):
        raise ConvergenceError(f"a Gaussian likelihood failed: {NOT_DEFINITE}.")
    return quadratics, value


def _quadratics_and_logdet(
    system: System, b: Tensor, tol: float | None, max_iter: int | None, generator: torch.Generator | None
) -> tuple[Tensor, Tensor, Tensor]:
    A, is_shared = system.A, not is_transformed()
    if is_approximate(A):  # The solve is with the approximation, and the determinant is that of what it stands for.
        value, error = _logdet(System(exact(A), system.request), generator)
        return _quadratics(System(A, system.request._replace(method=None)), b, tol, max_iter), value, error
    is_aligned = is_shared and b.shape[:-2] == A.batch_shape
    value, error = _logdet(system, generator, b.detach() if is_aligned and b.shape[-1] <= PROBES else None)
    solver, request = system.solver if is_shared else None, system.request._replace(method=None)
    if is_aligned and isinstance(solver, DenseSolver) and (matrix := solver.matrix) is not None:
        # The check and the gradient go through the entries at hand, so the formula runs once in each direction.
        x = solve_system(System(NonLazyTensor(matrix.detach()), request, solver), b.detach(), tol, max_iter)
        return Quadratics.apply(matrix, b, x), value, error
    system = System(A, request, solver)
    if not isinstance(solver, IterativeSolver):
        return _quadratics(system, b, tol, max_iter), value, error
    image, solver.image = solver.image, None
    if image is not None and not reads_other_parameters(A):
        return _quadratics_by_image(system, b, tol, max_iter, solver.carried, image), value, error
    return _quadratics(system, b, tol, max_iter, solver.carried), value, error


def _quadratics(
    system: System, b: Tensor, tol: float | None, max_iter: int | None, guess: Tensor | None = None
) -> Tensor:
    return (b.conj() * solve_system(system, b, tol, max_iter, guess)).sum(-2)


def _quadratics_by_image(
    system: System, b: Tensor, tol: float | None, max_iter: int | None, guess: Tensor | None, image: Tensor
) -> Tensor:
    """d(bᵀ x) = 2 xᵀ db − xᵀ dA x, through the product A x that the determinant's gradient takes anyway."""
    x = solve_system(system, b, tol, max_iter, guess)
    if guess is None or not torch.equal(x, guess):  # it has been refined
        return (b * x).sum(-2)
    x = x.detach()

    def by_solve(b: Tensor, *tensors: Tensor) -> Tensor:
        return _quadratics(System(rebuilt(system.A, tensors), system.request, system.solver), b, tol, max_iter, x)

    form = (x * (2 * b - image.to(x.dtype))).sum(-2)
    value = first_order((x * b.detach()).sum(-2) + (form - form.detach()), "a quadratic form")
    return with_higher_orders(value, by_solve, [b, *system.A._tensors()])


def _checked(method: str) -> str:
    if method not in METHODS:
        raise ValueError(f"unknown method {method!r}. Choose one of {', '.join(METHODS)}.")
    return method


def _logdet(
    system: System, generator: torch.Generator | None, passenger: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    A, causes = system.A, []
    if not A.numel():
        zeros = torch.zeros(A.batch_shape, dtype=A.dtype, device=A.device)
        return zeros, torch.zeros_like(zeros.real)
    for solver in system.solvers():
        if isinstance(solver, IterativeSolver):
            solver.passenger = passenger
        try:
            with no_autocast():
                value, error = _as_torch_gives_it(solver.slogdet(generator), A.batch_shape)
                return _differentiable_twice(system, value) if isinstance(solver, _FIRST_ORDER) else value, error
        except Unsuitable as reason:
            causes.append(str(reason))
        del solver  # its factors make room for the next route's
    require_finite(A, "logdet")
    cause = "; ".join(filter(None, dict.fromkeys(causes)))
    raise ConvergenceError(f'logdet failed: {cause}. Use method="exact", with a max_memory that fits a factorisation.')


def _differentiable_twice(system: System, value: Tensor) -> Tensor:
    """A route that nobody asked for leaves a second derivative to the factorisation, if that fits."""
    A, request = system.A, system.request
    is_chosen = request.method == current_options().solver == "auto"
    if not is_chosen or bytes_to_factorise(A, True) > request.room or reads_other_parameters(A):
        return value

    def by_factorising(*tensors: Tensor) -> Tensor:
        return _as_torch_gives_it(DenseSolver(rebuilt(A, tensors), request.room, False).slogdet(None), A.batch_shape)[0]

    if not is_transformed():
        return with_higher_orders(value, by_factorising, A._tensors())
    return by_factorising(*A._tensors()) if sum(level is None for level in vmaps()) > 1 else value


def _as_torch_gives_it(found: LogDet, batch: torch.Size) -> tuple[Tensor, Tensor]:
    sign, magnitude, error = found
    value = magnitude + (sign.log() if sign.is_complex() else torch.zeros_like(sign).masked_fill(sign < 0, math.nan))
    return value.expand(batch).clone(), magnitude.new_zeros(batch) + error

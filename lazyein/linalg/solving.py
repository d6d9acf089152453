"""`solve`, and its derivatives, which are solves too."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lazyein._options import Options, current_options, use_options
from lazyein._torch import base_of, is_transformed, is_wrapped, no_autocast
from lazyein.backends.skipping.order import keeping_orders
from lazyein.dag.deferral import deferrable
from lazyein.errors import ConvergenceError
from lazyein.lazy.base import LazyTensor
from lazyein.linalg import results
from lazyein.linalg.arguments import as_columns, as_matrix, check_limits, is_declared_positive
from lazyein.linalg.derivatives import (
    first_order,
    may_vary,
    pullback,
    reads_other_parameters,
    rebuilt,
    undifferentiated,
)
from lazyein.linalg.iterative import IterativeSolver
from lazyein.linalg.selection import Request
from lazyein.linalg.system import System
from lazyein.linalg.vectors import default_tolerance, dot, nonzero, norm
from lazyein.runtime.eager import entry_point
from lazyein.runtime.memory import advising, budget_for, current_budget, over_budget
from lazyein.runtime.precision import in_full_precision

# Arrays of b's size that checking a solve holds: the best solution, its residual, a rival and its residual.
COPIES_OF_B = 4

FEWER_COLUMNS = "Solve for fewer columns or matrices at a time"


@deferrable(results.solution)
@advising(FEWER_COLUMNS)
@keeping_orders()
@in_full_precision
def solve(
    A: Any, b: Any, *, assume: str | None = None, tol: float | None = None, max_iter: int | None = None
) -> Tensor:
    """The `x` with `A @ x = b`, whose true residual has been checked.

    Args:
        A: A square matrix or a batch of them, lazy or not.
        b: A vector or a matrix, with the shapes that `torch.linalg.solve` takes.
        assume: "pos" declares `A` symmetric and positive definite, which saves finding that out.
        tol: A strict bound on ‖b − A x‖ / ‖b‖ for each column. The default is 1e-4 in float32 and 1e-8 in float64,
            or what rounding would leave of a dense solve, if that is more.
        max_iter: The most iterations of one run of an iterative method.

    Raises:
        ConvergenceError: No route met the tolerance. It names the cause, and has `.solution` and `.residual`.
    """
    A = as_matrix(A, "solve", b)
    columns, is_vector = as_columns(A, b, "solve")
    check_limits(tol, max_iter)
    system = System(A, request_for(A, columns, is_declared_positive(assume)))
    try:
        x = solve_system(system, columns, tol, max_iter)
    except ConvergenceError as error:
        if is_vector and error.solution is not None:
            error.solution = error.solution.squeeze(-1)
        raise
    return x.squeeze(-1) if is_vector else x


def request_for(A: LazyTensor, b: Tensor, is_positive: bool, method: str | None = None) -> Request:
    """The solver's room is the budget less the result and its checks, which take at most a fifth of the rest."""
    budget, result = current_budget(A.device), b.numel() * b.itemsize
    least = min(COPIES_OF_B * result, result + COPIES_OF_B * b[..., :1].numel() * b.itemsize)
    if least >= budget:
        raise over_budget(f"a solve for shape {tuple(b.shape)}", least, budget)
    room = budget - min(COPIES_OF_B * result, max(least, result + (budget - result) // 5))
    return Request(room, b.numel() // max(A.shape[:-1].numel(), 1), is_positive, method)


def solve_system(
    system: System,
    b: Tensor,
    tol: float | None = None,
    max_iter: int | None = None,
    guess: Tensor | None = None,
    transposed: bool = False,
) -> Tensor:
    """A differentiable solve that reuses the system's factors."""
    A, task = system.A, _Task(system, tol, max_iter, current_options(), transposed, guess)
    if not b.numel() or not (may_vary(A) or (torch.is_grad_enabled() and b.requires_grad)):
        return task.run(b)
    if not reads_other_parameters(A):
        return _Solve.apply(task, b, *A._tensors())
    # Such parameters are reached only through a product with the tree itself: dx = A⁻¹ (db − dA x).
    x = task.run(b)
    residual = b - (A.mT if transposed else A) @ x
    constants = [tensor.detach() for tensor in A._tensors()]
    change = _Solve.apply(replace(task, guess=None), residual - residual.detach(), *constants)
    return first_order(x + change, "a solve with a node that reads parameters which it does not hold")


@dataclass(frozen=True)
class _Task:
    system: System
    tol: float | None
    max_iter: int | None
    options: Options
    transposed: bool = False
    guess: Tensor | None = None

    def run(self, b: Tensor) -> Tensor:
        with use_options(self.options), no_autocast():
            spare = budget_for(self.options, b.device) - self.system.request.room
            if COPIES_OF_B * b.numel() * b.itemsize > max(spare, self.system.request.room // 16):
                return self._in_groups(b, spare - b.numel() * b.itemsize)
            return self.system.solve(b, self.tol, self.max_iter, self.transposed, self.guess)

    @undifferentiated()
    def _in_groups(self, b: Tensor, spare: int) -> Tensor:
        x, width = torch.zeros_like(b), max(1, spare // (COPIES_OF_B * b[..., :1].numel() * b.itemsize))
        for part, target in zip(b.split(width, -1), x.split(width, -1), strict=True):
            try:
                target.copy_(self.system.solve(part, self.tol, self.max_iter, self.transposed))
            except ConvergenceError as error:
                target.copy_(error.solution)
                error.solution = x
                raise
        return x

    def product(self, tensors: Sequence[Tensor], places: Sequence[int], x: Tensor) -> Any:
        """The matrix times `x`, as a function of the tensors at `places`."""

        def multiply(*moving: Tensor) -> Tensor:
            given = dict(zip(places, moving, strict=True))
            A = rebuilt(self.system.A, [given.get(place, tensor) for place, tensor in enumerate(tensors)])
            if (solver := self.system.solver) and solver.stand_ins:
                A = solver.stand_ins.for_gradients(A)
            return ((A.mT if self.transposed else A) @ x.to(A.dtype)).to(x.dtype)

        return multiply


class _Solve(torch.autograd.Function):
    """dx = A⁻¹ (db − dA x). Derivatives are built from this function and from products, so every order is right."""

    @staticmethod
    def forward(task: _Task, b: Tensor, *tensors: Tensor) -> Tensor:
        A = task.system.A
        if any(map(is_wrapped, A._tensors())):  # `tensors` are the plain ones
            task = replace(task, system=System(rebuilt(A, tensors), task.system.request))
        x = task.run(b)
        return x.clone() if base_of(x) is not None or x is task.guess else x  # a view could not be changed in place

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        task, b, *tensors = inputs
        ctx.task = replace(task, guess=None)
        ctx.b = b.detach() if isinstance(task.system.solver, IterativeSolver) and not is_transformed() else None
        ctx.save_for_backward(output, *tensors)
        ctx.save_for_forward(output, *tensors)

    @staticmethod
    @entry_point
    @advising(FEWER_COLUMNS)
    @keeping_orders()
    @in_full_precision
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        task, (x, *tensors), g = ctx.task, ctx.saved_tensors, gradients[0].conj()
        guess = None if ctx.b is None or is_transformed() else _rescaled(ctx.b, x.detach(), g.detach())
        adjoint = _Solve.apply(replace(task, transposed=not task.transposed, guess=guess), g, *tensors).conj()
        places = [place for place, is_wanted in enumerate(ctx.needs_input_grad[2:]) if is_wanted]
        with use_options(task.options):
            found = pullback(task.product(tensors, places, x), [tensors[p] for p in places], -adjoint) if places else ()
        return None, adjoint, *map(dict(zip(places, found, strict=True)).get, range(len(tensors)))

    @staticmethod
    def jvp(ctx: Any, *directions: Any) -> Tensor:
        task, (x, *tensors), (_, change, *tangents) = ctx.task, ctx.saved_tensors, directions
        places = [place for place, t in enumerate(tangents) if t is not None and tensors[place].is_floating_point()]
        change = torch.zeros_like(x) if change is None else change

        def pairing(cotangent: Tensor) -> Tensor:  # linear in the cotangent, so its gradient is dA x
            with torch.enable_grad():
                found = pullback(task.product(tensors, places, x), [tensors[p] for p in places], cotangent)
            return torch.stack([(g * tangents[p]).sum().to(x.dtype) for g, p in zip(found, places, strict=True)]).sum()

        if places:
            change = change - pullback(pairing, [torch.zeros_like(x)], x.new_ones(()))[0]
        return _Solve.apply(task, change, *tensors)

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[int | None], task: _Task, b: Tensor, *tensors: Tensor) -> tuple[Tensor, int]:
        b = b.expand(info.batch_size, *b.shape) if in_dims[1] is None else b.movedim(in_dims[1], 0)
        if all(dim is None for dim in in_dims[2:]):
            return _Solve.apply(task, b, *tensors), 0
        solutions = []
        for place, part in enumerate(b):
            own = [t if dim is None else t.select(dim, place) for t, dim in zip(tensors, in_dims[2:], strict=True)]
            system = System(rebuilt(task.system.A, own), task.system.request)
            solutions.append(_Solve.apply(replace(task, system=system), part, *own))
        return torch.stack(solutions), 0


def _rescaled(b: Tensor, x: Tensor, g: Tensor) -> Tensor | None:
    """If g = c b, as for the gradient of bᵀ A⁻¹ b, then c x is the adjoint solution whenever A is symmetric."""
    scale = dot(b, g) / nonzero(dot(b, b))
    return scale * x if (norm(g - scale * b) <= default_tolerance(b.dtype) * norm(g)).all() else None

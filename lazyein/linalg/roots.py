"""Products with the square root of a matrix, and Gaussian samples."""

from __future__ import annotations

import math
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lazyein._options import current_options, options, use_options
from lazyein._torch import is_transformed
from lazyein.backends.skipping.order import keeping_orders
from lazyein.dag.deferral import deferrable
from lazyein.errors import ConvergenceError, MemoryBudgetError
from lazyein.lazy import DiagLazyTensor, LazyTensor
from lazyein.lazy.approximate import exact
from lazyein.lazy.non_lazy import lazify, value_of
from lazyein.linalg import costs, results
from lazyein.linalg.arguments import as_columns, as_count, as_matrix
from lazyein.linalg.conditional_draws import ConditionalDraws
from lazyein.linalg.derivatives import first_order, may_vary, undifferentiated
from lazyein.linalg.factors import cholesky, root_by_parts
from lazyein.linalg.iterative import columns_that_fit, iteration_limit, product_with
from lazyein.linalg.shifted_cg import inverse_root_rule, shifted_solves
from lazyein.linalg.solver import Unsuitable
from lazyein.linalg.solving import solve
from lazyein.linalg.structure import diagonal_entries, has_cheap_entries
from lazyein.linalg.symmetry import require_symmetric
from lazyein.linalg.vectors import (
    default_tolerance,
    eps_of,
    estimate_norm,
    holds,
    joined,
    nonzero,
    with_batch_as_columns,
)
from lazyein.runtime.eager import entry_point
from lazyein.runtime.memory import advising, current_budget, require_room
from lazyein.runtime.precision import in_full_precision
from lazyein.shapes.sizes import example

# Rounding moves the zero eigenvalues of a kernel matrix by up to about 2 eps ‖A‖. Anything lower is truly negative.
EIGENVALUE_ROUNDINGS = 16
# Without a preconditioner, the shifted solves take some hundreds of iterations on kernel matrices.
ROOT_ITERATIONS = 200
# It would take about a million draws to see an error of this size in their covariance.
SAMPLE_TOLERANCE = 1e-3
# A column has about 1 / √n of its length along each eigenvector. The iteration's error stays below this share of that,
# or it could stop before it has seen an eigenvalue that stands apart, and a draw would have the wrong variance there.
COMPONENT_SHARE = 5e-3
# Ten power iterations come within 2 of ‖A‖ unless the start is all but orthogonal to the top; 8 leaves a margin.
POWER_STEPS, NORM_MARGIN = 10, 8


@deferrable(results.solution)
@advising("Pass fewer columns or matrices at a time")
@keeping_orders()
@in_full_precision
def sqrt_matmul(A: Any, b: Any, *, inverse: bool = False) -> Tensor:
    """A^½ b for a positive semidefinite `A`, or with `inverse` A^−½ b for a definite one. The root is symmetric.

    Raises:
        ConvergenceError: `A` is not such a matrix, or the iteration did not converge.
    """
    A = exact(as_matrix(A, "sqrt_matmul", b, real=True))
    b, is_vector = as_columns(A, b, "sqrt_matmul")
    result = _root_times(A, b, inverse, default_tolerance(A.dtype)) if b.numel() else b.clone()
    return result.squeeze(-1) if is_vector else result


@entry_point
@advising("Draw fewer samples at a time")
@keeping_orders()
@in_full_precision
def sample(A: Any, n: int, *, generator: torch.Generator | None = None) -> Tensor:
    """`n` Gaussian draws with mean 0 and covariance `A`, of shape (*batch, n, size). `A` may be singular."""
    A = exact(as_matrix(A, "sample", real=True))
    shape = (*A.batch_shape, as_count(n, "n", 0), A.shape[-1])
    require_room(f"a sample of shape {shape}", 2 * example(math.prod(shape)) * A.dtype.itemsize, A.device)
    device = A.device if generator is None else generator.device
    noise = torch.empty(shape, dtype=A.dtype, device=device).normal_(generator=generator).to(A.device).mT
    return _coloured(A, noise).mT


@deferrable(lambda A, noise: noise.new_empty(noise.shape))
@in_full_precision
def _coloured(A: LazyTensor, noise: Tensor) -> Tensor:
    """Some root of A times the noise. It draws nothing, so a compiled backward pass can repeat it."""
    if not noise.numel():
        return noise.clone()
    count, budget = noise.shape[-1], current_budget(A.device)
    with options(max_memory=max(budget - noise.numel() * noise.itemsize, 1)):
        if _is_cheaper_to_factorise(A, costs.factorisation_cost(A, count), count):
            with suppress(ConvergenceError, MemoryBudgetError):
                return cholesky(A) @ noise
        return _root_times(A, noise, False, SAMPLE_TOLERANCE, is_any_root=True)


def _is_cheaper_to_factorise(A: LazyTensor, cost: float, columns: int) -> bool:
    if (kind := current_options().solver) != "auto":
        return kind == "direct"
    return costs.is_quick(cost) or cost <= ROOT_ITERATIONS * costs.iteration_cost(A, columns)


def _root_times(A: LazyTensor, b: Tensor, inverse: bool, tol: float, is_any_root: bool = False) -> Tensor:
    budget, kind = current_budget(A.device), current_options().solver
    if kind == "iterative":
        return _iterated_root_times(A, b, inverse, tol, budget, is_any_root)
    with suppress(ConvergenceError, MemoryBudgetError):  # the parts may fail where the whole does not
        if (root := _structured_root(A, inverse)) is not None:
            return root @ b
    if kind == "direct":
        require_room('a square root by solver="direct"', costs.bytes_to_diagonalise(A), A.device)
    fits = costs.bytes_to_diagonalise(A) <= budget
    if not (fits and _is_cheaper_to_factorise(A, costs.diagonalisation_cost(A), b.shape[-1])):
        try:
            return _iterated_root_times(A, b, inverse, tol, budget, is_any_root)
        except ConvergenceError:
            if not fits:
                raise
    return with_batch_as_columns(_dense_root(A, inverse).matmul, b, A.ndim - 2)


def _structured_root(A: LazyTensor, inverse: bool) -> LazyTensor | None:
    power = -0.5 if inverse else 0.5
    if (entries := diagonal_entries(A)) is not None:
        if not holds(((entries > 0) if inverse else (entries >= 0)) & entries.isfinite()):
            raise ConvergenceError("A has no square root: its diagonal has NaN or a negative entry.")
        return DiagLazyTensor(entries**power)
    return root_by_parts(A, partial(_part_root, inverse=inverse), power)


def _part_root(A: LazyTensor, inverse: bool) -> LazyTensor:
    if (root := _structured_root(A, inverse)) is not None:
        return root
    require_room("a square root", costs.bytes_to_diagonalise(A), A.device)
    return lazify(_dense_root(A, inverse))


def _dense_root(A: LazyTensor, inverse: bool) -> Tensor:
    matrix = value_of(A)
    require_symmetric(matrix, "the square root")
    values, Q = torch.linalg.eigh(matrix.detach())
    rounding = eps_of(A.dtype) * values.abs().amax(-1, keepdim=True)
    if not holds(values >= -EIGENVALUE_ROUNDINGS * rounding):
        raise ConvergenceError(f"A is not positive semidefinite: it has the eigenvalue {float(values.min()):.3g}.")
    if inverse and not holds(values > rounding):
        raise ConvergenceError("A has no inverse root: it is singular to working precision.")
    roots = values.clamp(min=0).sqrt()
    root = (Q * (roots.reciprocal() if inverse else roots).unsqueeze(-2)) @ Q.mT
    if not may_vary(A):
        return root
    # Divided differences of the root. Unlike the derivative of eigh, they stay finite at repeated eigenvalues.
    roots = torch.maximum(roots, nonzero(rounding).sqrt())
    rows, cols = roots.unsqueeze(-1), roots.unsqueeze(-2)
    slopes = -1 / (rows * cols * (rows + cols)) if inverse else 1 / (rows + cols)
    return first_order(root + Q @ (slopes * (Q.mT @ (matrix - matrix.detach()) @ Q)) @ Q.mT, "a square root")


def _iterated_root_times(A: LazyTensor, b: Tensor, inverse: bool, tol: float, room: int, is_any_root: bool) -> Tensor:
    with options(max_memory=max(room // 2, 1)):
        require_symmetric(A, "the square root")
    if is_any_root and has_cheap_entries(A) and A.device.type != "mps" and not is_transformed():
        with suppress(Unsuitable, MemoryBudgetError):
            return ConditionalDraws(A, tol, EIGENVALUE_ROUNDINGS, room).coloured(b)
    if inverse:  # A^−½ = A^½ A⁻¹
        b = solve(A, b, assume="pos")
    return with_batch_as_columns(_ShiftedRoot(A, b, tol, room), b, A.ndim - 2)


class _ShiftedRoot:
    """With xₜ = (A + t)⁻¹ b:  A^½ b = Σ w A xₜ  and  d(A^½) b = Σ w t (A + t)⁻¹ dA xₜ."""

    def __init__(self, A: LazyTensor, like: Tensor, tol: float, room: int) -> None:
        self.A, self.tol, self.room, self.options = A, tol, room, current_options()
        self.multiply = product_with(A, room // 4)
        with undifferentiated():
            size = nonzero(estimate_norm(self.multiply, like, POWER_STEPS)).double()
        # The least shift must outweigh the negative eigenvalues that rounding gives a singular matrix.
        shifts, weights = inverse_root_rule(eps_of(A.dtype) * EIGENVALUE_ROUNDINGS / NORM_MARGIN, tol / 2)
        shape, highest = (-1, *[1] * A.ndim), NORM_MARGIN * size
        self.shifts = shifts.to(A.device).view(shape) * highest
        self.weights = weights.to(A.device).view(shape) * highest.sqrt()

    def run(self, b: Tensor, keep: bool) -> tuple[Tensor, Tensor | None]:
        """A^½ b and, if they are to be kept, the shifted solutions side by side as columns."""
        count, kept = len(self.shifts), keep * 3 * len(self.shifts) * b.numel() * b.itemsize
        width = columns_that_fit(b, (3 * count + 5) * 8, max(3 * self.room // 4 - kept, 0), "a square root's vectors")
        tol, limit = min(self.tol / 2, COMPONENT_SHARE / math.sqrt(b.shape[-2])), iteration_limit(b.shape[-2])
        results, solutions = [], []
        with undifferentiated(), use_options(self.options):
            for part in b.split(width, -1):
                y, x = shifted_solves(self.multiply, part.double(), self.shifts, self.weights, tol, limit)
                results.append(y.to(b.dtype))
                solutions += [x.to(b.dtype)] if keep else []
        return joined(results), joined(solutions) if keep else None

    def __call__(self, b: Tensor) -> Tensor:
        y, x = self.run(b, may_vary(self.A))
        if x is None and not (torch.is_grad_enabled() and b.requires_grad):
            return y
        image = None if x is None else with_batch_as_columns(product_with(self.A, self.room // 2), x, self.A.ndim - 2)
        return first_order(_RootDerivative.apply(self, y, b, image), "a square root")


class _RootDerivative(torch.autograd.Function):
    """Gives `y` its derivative by `b`, and by A through the product `image` of A with the shifted solutions."""

    @staticmethod
    def forward(root: _ShiftedRoot, y: Tensor, b: Tensor, image: Tensor | None) -> Tensor:
        return y.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.root = inputs[0]

    @staticmethod
    @entry_point
    @advising("Pass fewer columns or matrices at a time")
    @keeping_orders()
    @in_full_precision
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        root, g = ctx.root, gradients[0]
        by_b, solved = root.run(g.detach(), ctx.needs_input_grad[3])
        link = 0 * g.sum()  # Through this a second derivative reaches the guard, which raises.
        by_image = None if solved is None else solved * (root.weights * root.shifts).to(g.dtype) + link
        return None, None, by_b + link, by_image

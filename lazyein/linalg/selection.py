"""The routes to a solution or a determinant, best first: structure, then the cheaper of factorising and iterating."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lazyein._options import current_options
from lazyein._torch import is_transformed
from lazyein.errors import MemoryBudgetError
from lazyein.lazy import KroneckerLazyTensor, LazyTensor, MatmulLazyTensor, NonLazyTensor
from lazyein.lazy.block_diag import BlockDiagLazyTensor
from lazyein.lazy.non_lazy import value_of
from lazyein.lazy.permutation import PermutationLazyTensor
from lazyein.lazy.transposed import TransposedLazyTensor
from lazyein.lazy.triangular import TriangularLazyTensor
from lazyein.linalg import costs, elementary
from lazyein.linalg.dense import DenseSolver, bytes_to_factorise
from lazyein.linalg.derivatives import may_vary
from lazyein.linalg.iterative import PROBES, IterativeSolver
from lazyein.linalg.kronecker import KroneckerSolver, ShiftedKroneckerSolver, can_diagonalise
from lazyein.linalg.solver import Goal, LogDet, Solver, Unsuitable
from lazyein.linalg.structure import (
    Inverse,
    Term,
    diagonal_column,
    is_low_rank,
    is_square,
    is_too_deep,
    split_diagonal,
    sum_of,
    with_constants_as_products,
)
from lazyein.linalg.tasks import TaskSolver, split_tasks
from lazyein.linalg.triangular import TriangularSolver
from lazyein.linalg.vectors import holds
from lazyein.linalg.woodbury import WoodburySolver
from lazyein.runtime.memory import over_budget

# An exact determinant is preferred while it costs at most twice an estimate, plus about a second of two cores in
# float32. Each operation takes twice as long in float64.
EXACT_FACTOR, EXACT_ALLOWANCE = 2, 1e11
# An eigendecomposition with its gradient takes as long as about this many factorisations, in the same precision.
MAX_TASKS = 5


class Request(NamedTuple):
    """What the routes are wanted for."""

    room: int  # bytes
    columns: int = 1
    is_declared_positive: bool = False
    method: str | None = None  # for a determinant


def routes(A: LazyTensor, request: Request) -> Iterator[Solver]:
    """Each is made only when the one before has failed."""
    kind = _kind_for(request.method)
    if kind != "iterative":
        try:
            structured = _structured(A, request)
        except MemoryBudgetError:  # a part does not fit its share of the room
            structured = None
        if structured is not None:
            yield structured
            if isinstance(structured, elementary.DiagonalSolver):  # which no other route can improve on
                return
            del structured
    yield from _general(A, request)


def _kind_for(method: str | None) -> str:
    """The kind of solver that the options name, or that a determinant's method implies."""
    named = current_options().solver
    implied = {"exact": "direct", "estimate": "iterative"}.get(method or "auto", named)
    if named not in ("auto", implied):
        raise ValueError(f'method="{method}" cannot run under le.options(solver="{named}"). Leave one of them out.')
    return implied


def _general(A: LazyTensor, request: Request) -> Iterator[Solver]:
    room, _, is_positive, method = request
    may_be_false = is_positive and method is None  # a determinant never relies on the declaration
    with_inverse = method is not None and may_vary(A)
    needed = bytes_to_factorise(A, with_inverse)
    kind = _kind_for(method)
    if kind == "direct" and needed > room:
        raise over_budget("an exact logdet" if method == "exact" else 'solver="direct"', needed, room)
    if kind == "iterative" or needed > room:
        yield IterativeSolver(A, room, is_positive)
        if may_be_false and not (undeclared := IterativeSolver(A, room, False)).is_symmetric:
            yield undeclared
        return
    if kind == "auto" and (worth := _iterations_worth_trying(A, request, with_inverse)):
        yield IterativeSolver(A, room, is_positive, worth)
    yield DenseSolver(A, room, is_positive)
    if may_be_false:
        yield DenseSolver(A, room, False)


def _iterations_worth_trying(A: LazyTensor, request: Request, with_inverse: bool) -> int:
    """As many as cost what factorising does, or none if that is expected to be the better route."""
    is_solve = request.method is None
    if costs.is_quick(costs.factorisation_cost(A, request.columns) * (3 if with_inverse else 1)):
        return 0
    cost = costs.direct_cost(A, request.columns, with_inverse)
    step = costs.iteration_cost(A, request.columns + (0 if is_solve else PROBES))
    expected = costs.typical_products(A) * step
    limit = expected if is_solve else EXACT_FACTOR * expected + EXACT_ALLOWANCE * 4 / A.dtype.itemsize
    return int(cost / step) if cost > limit else 0


def _structured(A: LazyTensor, request: Request) -> Solver | None:
    diagonal, others = split_diagonal(A)
    if not others:
        return elementary.DiagonalSolver(diagonal, A.shape[-1]) if diagonal else None
    if not diagonal and len(others) == 1:
        solver = _by_node(others[0].matrix, request)
        return elementary.ScaledSolver(others[0], solver) if solver is not None and others[0].scales else solver
    is_shifted = len(others) == 1 and can_diagonalise(others[0].matrix, request.room)
    if (tasks := _by_tasks(A, diagonal, others, request, is_shifted)) is not None:
        return tasks
    if is_shifted:
        return ShiftedKroneckerSolver(others[0], diagonal)
    return _woodbury(A, diagonal, with_constants_as_products(others), request)


def _by_tasks(
    A: LazyTensor, diagonal: list[Term], others: list[Term], request: Request, can_shift: bool
) -> Solver | None:
    """A factorisation for each task, if those fit, and cost less than an eigendecomposition in float64."""
    if is_transformed() or (split := split_tasks(others)) is None:
        return None
    points, tasks = split[0].matrix.factors
    with_inverse, count = request.method is not None and may_vary(A), tasks.shape[-1]
    blocks = points.expand(count, *A.batch_shape, -1, -1)
    if count > points.shape[-1] or bytes_to_factorise(blocks, with_inverse) + costs.bytes_of(points) > request.room:
        return None
    if can_shift and (count > MAX_TASKS * 8 / A.dtype.itemsize or not holds(diagonal_column(diagonal) > 0)):
        return None
    return TaskSolver(*split, diagonal, A.batch_shape, request.room)


def _by_node(A: LazyTensor, request: Request) -> Solver | None:
    match None if is_too_deep(A) else A:
        case TriangularLazyTensor(base=base, upper=upper):
            return TriangularSolver(base, upper, request.room)
        case PermutationLazyTensor(order=order):
            return elementary.PermutationSolver(order, A.dtype)
        case TransposedLazyTensor(base=base) if (solver := _structured(base, request)) is not None:
            return elementary.TransposedSolver(solver)
        case KroneckerLazyTensor(factors=factors) if _are_parts_of(A, factors):
            sizes = [factor.shape[-1] for factor in factors]
            return KroneckerSolver(_for_parts(factors, request, [A.shape[-1] // size for size in sizes]), sizes)
        case BlockDiagLazyTensor(parts=blocks) if _are_parts_of(A, blocks) and _are_stackable(blocks, request):
            stack = NonLazyTensor(torch.stack([value_of(block) for block in blocks], -3))
            return elementary.StackSolver(DenseSolver(stack, request.room, False), len(blocks))
        case BlockDiagLazyTensor(parts=blocks) if _are_parts_of(A, blocks):
            return elementary.BlockSolver(_for_parts(blocks, request), [block.shape[-1] for block in blocks])
        case MatmulLazyTensor(left=left, right=right) if _are_parts_of(A, [left, right]):
            return elementary.ProductSolver(*_for_parts([left, right], request))
        case Inverse(base=base):
            return _InverseSolver(base, request)
    return None


def _are_parts_of(A: LazyTensor, parts: Sequence[LazyTensor]) -> bool:
    return all(part.ndim > 1 and is_square(part) and part.numel() and part.dtype == A.dtype for part in parts)


def _are_stackable(blocks: Sequence[LazyTensor], request: Request) -> bool:
    """Small stored blocks of one shape are factorised in one call, since a call for each would cost more than it."""
    first = blocks[0]
    needed = len(blocks) * (costs.bytes_of(first) + bytes_to_factorise(first, request.method is not None))
    is_alike = all(isinstance(block, NonLazyTensor) and block.shape == first.shape for block in blocks)
    return is_alike and needed <= request.room and costs.factorisation_cost(first) < costs.ITERATION_OVERHEAD


def _for_parts(parts: Sequence[LazyTensor], request: Request, repeats: Sequence[int] = ()) -> list[Solver]:
    """The best route for each part. Half the room is shared evenly, and half by the number of entries."""
    total = sum(part.numel() for part in parts)
    solvers: list[Solver] = []
    for part, count in zip(parts, repeats or [1] * len(parts), strict=True):
        room = int(request.room * (1 / len(parts) + part.numel() / total) / 2)
        solvers.append(_PartSolver(part, Request(room, request.columns * count, False, request.method)))
    return solvers


def _woodbury(A: LazyTensor, diagonal: list[Term], others: list[Term], request: Request) -> Solver | None:
    updates = [term for term in others if is_low_rank(term)]
    rest = diagonal + [term for term in others if not is_low_rank(term)]
    n, rank = A.shape[-1], sum(term.matrix.left.shape[-1] for term in updates)
    # Both thin factors, the solved one and a copy. From rank n / 2 the capacitance costs as much as factorising A.
    needed = 4 * A.batch_shape.numel() * rank * (n + rank) * A.dtype.itemsize
    if not rest or not 0 < rank <= n / 2 or needed > request.room:
        return None
    if len(rest) == len(diagonal):
        return WoodburySolver(elementary.DiagonalSolver(diagonal, n), rest, updates, A.batch_shape)
    method = request.method and "exact"  # a determinant has no residual to expose an inexact base
    base = _structured(sum_of(rest), Request(request.room - needed, request.columns + rank, False, method))
    return None if base is None else WoodburySolver(base, rest, updates, A.batch_shape)


class _PartSolver(Solver):
    """A factor or a block, which goes on to its next route when one turns out unsuitable or too slow."""

    def __init__(self, A: LazyTensor, request: Request) -> None:
        self.routes = routes(A, request)
        self.solver = next(self.routes)

    def _advance(self) -> bool:
        following = next(self.routes, None)
        self.solver = following or self.solver
        return following is not None

    def solve(self, b: Tensor, goal: Goal, transposed: bool) -> Tensor:
        while True:
            own = Goal(goal.tol, goal.max_iter, findings=goal.findings)
            try:
                x = self.solver.solve(b, own, transposed)
                if not own.is_cut_short or not self._advance():
                    goal.is_cut_short |= own.is_cut_short
                    return x
            except Unsuitable:
                if not self._advance():
                    raise

    def slogdet(self, generator: torch.Generator | None) -> LogDet:
        while True:
            try:
                return self.solver.slogdet(generator)
            except Unsuitable:
                if not self._advance():
                    raise


class _InverseSolver(Solver):
    def __init__(self, base: LazyTensor, request: Request) -> None:
        self.base, self.request = base, request

    def solve(self, b: Tensor, goal: Goal, transposed: bool) -> Tensor:
        return (self.base.mT if transposed else self.base) @ b

    def slogdet(self, generator: torch.Generator | None) -> LogDet:
        return _PartSolver(self.base, self.request).slogdet(generator).power(-1)

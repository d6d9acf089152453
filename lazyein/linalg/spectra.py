"""Extreme eigenpairs and singular triples."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lazyein._options import Options, current_options, use_options
from lazyein.backends.skipping.order import keeping_orders
from lazyein.dag.deferral import deferrable
from lazyein.errors import ConvergenceError
from lazyein.lazy.approximate import is_approximate
from lazyein.lazy.base import LazyTensor
from lazyein.lazy.non_lazy import value_of
from lazyein.linalg import costs, lanczos, results
from lazyein.linalg.arguments import as_count, as_matrix
from lazyein.linalg.cg import conjugate_gradients
from lazyein.linalg.derivatives import first_order, may_vary, undifferentiated
from lazyein.linalg.iterative import iteration_limit, product_with
from lazyein.linalg.structure import diagonal_entries
from lazyein.linalg.symmetry import is_provably_symmetric, require_finite, require_symmetric
from lazyein.linalg.vectors import Operator, default_tolerance, dot, nonzero
from lazyein.runtime.eager import entry_point
from lazyein.runtime.memory import advising, current_budget, over_budget, require_room
from lazyein.runtime.precision import in_full_precision

# Two more vectors than are wanted keep the next eigenvalue from slowing the last one down.
SPARE_VECTORS = 2
# A longer basis saves few iterations, and its small eigenproblem begins to cost more than a cheap product.
BASIS_BLOCKS, MIN_BASIS = 8, 64

_REMEDY = "Lower k, take fewer matrices at a time"

Pairs = tuple[Tensor, Tensor]


@deferrable(results.eigenpairs)
@advising(_REMEDY)
@keeping_orders()
@in_full_precision
def eigsh(A: Any, k: int, *, largest: bool = True) -> Pairs:
    """The `k` algebraically largest or smallest eigenvalues of a symmetric matrix, and their eigenvectors.

    Returns:
        Values of shape (*batch, k), the most extreme first as in `topk`, and vectors of shape (*batch, n, k).
    """
    A = as_matrix(A, "eigsh", real=True)
    k, room = as_count(k, "k", 1, A.shape[-1]), current_budget(A.device)
    product = product_with(A, room // 4)
    if not A.numel():
        return _empty(A, k), _empty(A, A.shape[-1], k)
    if (entries := diagonal_entries(A)) is not None and not may_vary(A):
        require_finite(entries, "eigsh")
        values, places = entries.topk(k, largest=largest)
        return values, _empty(A, A.shape[-1], k).scatter_(-2, places.unsqueeze(-2), 1)

    def multiply(v: Tensor) -> Tensor:
        return product(v) if largest else -product(v)

    def dense() -> Pairs:
        matrix = value_of(A).detach()
        require_symmetric(matrix, "eigsh")
        values, vectors = torch.linalg.eigh(matrix if largest else -matrix)
        return values[..., -k:].flip(-1), vectors[..., -k:].flip(-1)

    with undifferentiated():
        values, vectors = _largest(A, A.shape[-1], k, multiply, dense, partial(require_symmetric, A, "eigsh"))
    if may_vary(A):
        image = multiply(vectors)
        if not is_provably_symmetric(A):  # as in torch, the gradient is symmetric
            image = (image + (1 if largest else -1) * product_with(A.mT, room // 4)(vectors)) / 2
        values, vectors = _with_derivatives(multiply, values, vectors, image, "eigsh")
    return values if largest else -values, vectors


@deferrable(results.singular_triples)
@advising(_REMEDY)
@keeping_orders()
@in_full_precision
def svds(A: Any, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """The `k` largest singular triples, as `torch.linalg.svd` gives them: `U`, descending `S`, and `Vh`."""
    A = as_matrix(A, "svds", square=False, real=True)
    rows, cols = A.matrix_shape
    k, room = as_count(k, "k", 1, min(rows, cols)), current_budget(A.device)
    forward, backward = product_with(A, room // 4), product_with(A.mT, room // 4)
    if not A.numel():
        return _empty(A, rows, k), _empty(A, k), _empty(A, k, cols)

    def multiply(v: Tensor) -> Tensor:
        """[[0, A], [Aᵀ, 0]] has the eigenpairs (σ, [u; v] / √2). Unlike Aᵀ A, it keeps small σ accurate."""
        return torch.cat([forward(v[..., rows:, :]), backward(v[..., :rows, :])], -2)

    def stacked(U: Tensor, S: Tensor, V: Tensor) -> Pairs:
        return S[..., :k].clone(), torch.cat([U[..., :k], V[..., :k]], -2) / math.sqrt(2)

    def dense() -> Pairs:
        matrix = value_of(A).detach()
        require_finite(matrix, "svds")
        U, S, Vh = torch.linalg.svd(matrix, full_matrices=False)
        return stacked(U, S, Vh.mT)

    def separate(values: Tensor, vectors: Tensor) -> Pairs:
        """Where σ = 0 the halves of the eigenvectors are not orthonormal, and this makes them so."""
        V = torch.linalg.qr(vectors[..., rows:, :]).Q
        U, S, Wh = torch.linalg.svd(forward(V), full_matrices=False)
        return stacked(U, S, V @ Wh.mT)

    with undifferentiated():
        values, vectors = _largest(A, rows + cols, k, multiply, dense, partial(require_finite, A, "svds"), separate)
    if may_vary(A):
        values, vectors = _with_derivatives(multiply, values, vectors, multiply(vectors), "svds")
    U, V = (math.sqrt(2) * vectors).split([rows, cols], -2)
    return U, values, V.mT


def _empty(A: LazyTensor, *shape: int) -> Tensor:
    return torch.zeros(*A.batch_shape, *shape, dtype=A.dtype, device=A.device)


def _largest(
    A: LazyTensor,
    n: int,
    k: int,
    multiply: Operator,
    dense: Callable[[], Pairs],
    check: Callable[[], None],
    finish: Callable[[Tensor, Tensor], Pairs] = lambda values, vectors: (values, vectors),
) -> Pairs:
    """By Lanczos, unless a dense decomposition fits and is cheaper, or Lanczos has already cost as much."""
    room, block = current_budget(A.device), k + SPARE_VECTORS
    needed, cost, kind = costs.bytes_to_diagonalise(A), costs.diagonalisation_cost(A), current_options().solver
    if is_approximate(A):  # its entries are not those of the map that its products apply
        if kind == "direct":
            raise ValueError('solver="direct" would decompose the entries of an approximate matrix. Leave one out.')
        kind = "iterative"
    if kind == "direct":
        require_room('a decomposition by solver="direct"', needed, A.device)
        return dense()
    may_decompose = kind == "auto" and needed <= room
    vector = A.batch_shape.numel() * n * A.dtype.itemsize
    # Besides the basis, an iteration holds about six blocks.
    size = min((3 * room // 4 // vector - 6 * block) // lanczos.COPIES, max(BASIS_BLOCKS * block, MIN_BASIS), n // 2)
    if size < 3 * block:
        if kind == "iterative" and n < 6 * block:
            raise ValueError(f'Lanczos needs {6 * block} rows for k={k}, not {n}. Lower k, or use solver="auto".')
        if not may_decompose:
            least = needed if n < 6 * block else (3 * lanczos.COPIES + 6) * block * vector * 4 // 3
            raise over_budget(f"finding {k} eigenvectors", min(needed, least) if kind == "auto" else least, room)
        return dense()
    worth = iteration_limit(n)
    if may_decompose:
        worth = 0 if costs.is_quick(cost) else int(cost / costs.iteration_cost(A, block))
        if worth < costs.TYPICAL_ITERATIONS:
            return dense()
    check()
    try:
        return finish(*lanczos.block_lanczos(multiply, _empty(A, n, 0), k, block, size, worth))
    except ConvergenceError as error:
        if is_approximate(A):
            raise ConvergenceError(f"{error} If approximate(tol) is the cause, lower tol.") from None
        if not may_decompose:
            raise
    return dense()


def _with_derivatives(multiply: Operator, values: Tensor, vectors: Tensor, image: Tensor, caller: str) -> Pairs:
    """`image` is the differentiable product of the matrix with the vectors, so its change is dA v."""
    change = image - image.detach()
    values = values + dot(vectors, change).squeeze(-2)
    moved = _Eigenvectors.apply(multiply, current_options(), values.detach(), vectors, image)
    return first_order(values, caller), first_order(moved, caller)


class _Eigenvectors(torch.autograd.Function):
    """dvᵢ = (λᵢ − A)⁺ dA vᵢ. Outside the vectors found, λᵢ − A is positive definite, and CG inverts it."""

    generate_vmap_rule = True

    @staticmethod
    def forward(multiply: Operator, settings: Options, values: Tensor, vectors: Tensor, image: Tensor) -> Tensor:
        return vectors.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.multiply, ctx.options, values, vectors, _ = inputs
        ctx.save_for_backward(values, vectors)
        ctx.save_for_forward(values, vectors)

    @staticmethod
    @entry_point
    @advising(_REMEDY)
    @keeping_orders()
    @in_full_precision
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, None, _Eigenvectors.jvp(ctx, *gradients)  # the map is symmetric

    @staticmethod
    def jvp(ctx: Any, *directions: Tensor) -> Tensor:
        (values, V), g = ctx.saved_tensors, directions[-1]
        values, overlap = values.unsqueeze(-2), V.mT @ g
        gaps = values - values.mT
        inside = V @ torch.where(gaps == 0, 0, overlap / gaps)
        scale = nonzero(values.abs().amax(-1, keepdim=True))
        multiply = lanczos.deflated(ctx.multiply, values, V, scale)
        with undifferentiated(), use_options(ctx.options):
            tol, limit = default_tolerance(g.dtype) / 10, iteration_limit(g.shape[-2])
            run = conjugate_gradients(multiply, lambda r: r, lanczos.outside(V, g), tol, limit)
        if not run.is_converged:
            raise ConvergenceError("the vectors have no derivative: value k is repeated in the next. Change k.")
        return inside + lanczos.outside(V, run.solution) / scale

"""Cholesky factors, whole and partial."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from lazyein.errors import ConvergenceError
from lazyein.lazy import DiagLazyTensor, KroneckerLazyTensor, LazyTensor
from lazyein.lazy.approximate import exact
from lazyein.lazy.block_diag import BlockDiagLazyTensor
from lazyein.lazy.non_lazy import lazify, value_of
from lazyein.lazy.triangular import TriangularLazyTensor
from lazyein.linalg.arguments import as_count, as_matrix
from lazyein.linalg.dense import bytes_to_factorise
from lazyein.linalg.derivatives import may_vary, undifferentiated
from lazyein.linalg.pivoting import greedy_pivots, rows_at
from lazyein.linalg.structure import diagonal_entries, is_square, is_too_deep, terms_of
from lazyein.linalg.symmetry import require_symmetric
from lazyein.linalg.vectors import holds
from lazyein.runtime.eager import entry_point
from lazyein.runtime.memory import advising, require_room
from lazyein.runtime.precision import in_full_precision


@entry_point
@advising("Use solve, logdet or sample, which need no factor, or pivoted_cholesky")
@in_full_precision
def cholesky(A: Any) -> LazyTensor:
    """The lower triangular `L` with `L @ L.mT = A`. Diagonal, block and Kronecker structure is kept.

    Raises:
        ConvergenceError: `A` is not symmetric and positive definite. No jitter is added.
    """
    return _cholesky(exact(as_matrix(A, "cholesky", real=True)))


def _cholesky(A: LazyTensor) -> LazyTensor:
    if (entries := diagonal_entries(A)) is not None:
        if not holds((entries > 0) & entries.isfinite()):
            raise ConvergenceError("cholesky failed: A is not positive definite: its diagonal has NaN or an entry ≤ 0.")
        return DiagLazyTensor(entries.sqrt())
    with suppress(ConvergenceError):  # (−A) ⊗ (−B) is positive definite, though its factors are not
        if (factor := root_by_parts(A, _cholesky, 0.5)) is not None:
            return factor
    require_room("a Cholesky factorisation", bytes_to_factorise(A, may_vary(A)), A.device)
    matrix = value_of(A)
    require_symmetric(matrix, "cholesky")
    lower, failures = torch.linalg.cholesky_ex(matrix)
    if not holds(failures == 0):
        raise ConvergenceError(
            "cholesky failed: A is not positive definite to working precision. "
            "Add a multiple of le.eye(n), work in float64, or use pivoted_cholesky."
        )
    return TriangularLazyTensor(lower, upper=False)


def root_by_parts(A: LazyTensor, root: Callable[[LazyTensor], LazyTensor], power: float) -> LazyTensor | None:
    """A root of a Kronecker product, of a block diagonal matrix or of a positive multiple of one, from its parts'."""
    terms = terms_of(A)
    if len(terms) != 1 or is_too_deep(A):
        return None
    scale = terms[0].scale(torch.ones(1, 1, dtype=A.dtype, device=A.device))
    found: LazyTensor
    match terms[0].matrix:
        case KroneckerLazyTensor(factors=parts) if is_square(*parts) and holds(scale > 0):
            found = KroneckerLazyTensor(*map(root, parts))
        case BlockDiagLazyTensor(parts=parts) if is_square(*parts) and holds(scale > 0):
            found = BlockDiagLazyTensor(*map(root, parts))
        case _:
            return None
    return found * scale**power if terms[0].scales else found


@entry_point
@advising("Lower the rank")
@in_full_precision
def pivoted_cholesky(A: Any, rank: int) -> LazyTensor:
    """`L` of shape (n, rank) with `L @ L.mT ≈ A`, from the diagonal and `rank` rows of a positive semidefinite `A`.

    Each step pivots on the largest diagonal entry left. Columns past the numerical rank of `A` are zero. The
    derivative holds the pivots fixed.
    """
    A = exact(as_matrix(A, "pivoted_cholesky", real=True))
    rank = as_count(rank, "rank", 0, A.shape[-1])
    factor_bytes = A.shape[:-1].numel() * rank * A.dtype.itemsize
    require_room(f"a pivoted Cholesky factor of rank {rank}", 4 * factor_bytes, A.device)
    if not rank or not A.numel():
        return lazify(torch.zeros(*A.shape[:-1], rank, dtype=A.dtype, device=A.device))
    require_symmetric(A, "pivoted_cholesky")
    with undifferentiated():
        rows, pivots, used = greedy_pivots(A, rank)
    if may_vary(A):
        smooth = _factor_at(A, pivots, used)
        rows = rows + (smooth - smooth.detach())
    return lazify(rows.mT)


def _factor_at(A: LazyTensor, pivots: Tensor, used: Tensor) -> Tensor:
    """The same rows in closed form, chol(A[p, p])⁻¹ A[p, :], which autograd follows in a few steps."""
    rows = rows_at(A, pivots).double() * used.unsqueeze(-1)
    corner = rows.take_along_dim(pivots.unsqueeze(-2), -1) * used.unsqueeze(-2) + torch.diag_embed(~used)
    return torch.linalg.solve_triangular(torch.linalg.cholesky(corner), rows, upper=False).to(A.dtype)

"""Rules for solves in which many right-hand sides share a matrix.

Its triangular factors are inverted once, by torch, and a pair only multiplies. One inverse of the whole would be
faster, and would leave a residual that grows with the condition number.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lazyein.formula.expr import Array
from lazyein.tracing.arrays import build
from lazyein.tracing.fallback import call_whole
from lazyein.tracing.rules.elimination import solve_by_elimination, solve_by_substitution
from lazyein.tracing.rules.products import matmul
from lazyein.tracing.rules.registry import Invocation, Unsupported, rule
from lazyein.tracing.rules.views import permute, reshape


def _identities(shape: Sequence[int], **options: Any) -> Tensor:
    return torch.ones(shape, **options) if len(shape) < 2 else torch.eye(*shape[-2:], **options).expand(shape)


def _is_shared(matrix: Array, rhs: Array) -> bool:
    return not set(rhs.free) <= set(matrix.free)


def _require_plain(call: Invocation, matrix: Array, rhs: Array) -> None:
    is_plain = matrix.dtype == rhs.dtype and matrix.dtype in (torch.float32, torch.float64)
    if not is_plain or 0 in (*matrix.shape, *rhs.shape):
        raise Unsupported
    call.on_alike(_identities)


def _require_shared(call: Invocation, matrix: Array, rhs: Array) -> None:
    if not _is_shared(matrix, rhs):
        raise Unsupported
    _require_plain(call, matrix, rhs)


def _whole(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return call_whole(function.__name__, Invocation(function, args, kwargs))


def _transposed(matrix: Array) -> Array:
    return permute(matrix, [*range(matrix.ndim - 2), matrix.ndim - 1, matrix.ndim - 2])


def _inverse(triangle: Array, upper: bool, unitriangular: bool = False) -> Array:
    identity = build(triangle.shape, lambda indices: indices[-2].eq(indices[-1]).to(triangle.dtype))
    return _whole(torch.linalg.solve_triangular, triangle, identity, upper=upper, unitriangular=unitriangular)


@rule("linalg_solve_triangular")
def _solve_triangular(
    call: Invocation, input: Array, B: Array, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Array:
    _require_plain(call, input, B)
    if not _is_shared(input, B):
        if left:
            return solve_by_substitution(input, B, upper, unitriangular)
        return _transposed(solve_by_substitution(_transposed(input), _transposed(B), not upper, unitriangular))
    inverse = _inverse(input, upper, unitriangular)
    return matmul(inverse, B, B.dtype) if left else matmul(B, inverse, B.dtype)


@rule("cholesky_solve")
def _cholesky_solve(call: Invocation, input: Array, input2: Array, upper: bool = False) -> Array:
    _require_shared(call, input2, input)
    inverse = _inverse(input2, upper)
    first, second = (_transposed(inverse), inverse) if upper else (inverse, _transposed(inverse))
    return matmul(second, matmul(first, input, input.dtype), input.dtype)


def _eliminated(packed: Array, pivots: Array) -> tuple[Array, Array]:
    """L⁻¹ Pᵀ and U, from the packed factors of P L U."""
    order, lower, upper = _whole(torch.lu_unpack, packed, pivots)
    return _whole(torch.linalg.solve_triangular, lower, _transposed(order), upper=False, unitriangular=True), upper


@rule("linalg_lu_solve")
def _lu_solve(call: Invocation, LU: Array, pivots: Array, B: Array) -> Array:
    _require_shared(Invocation(torch.cholesky_solve, (B, LU), {}), LU, B)  # the same shapes, with no pivots to make up
    if pivots.shape != LU.shape[:-1] or pivots.dtype != torch.int32 or not set(pivots.free) <= set(LU.free):
        raise Unsupported
    first, upper = _eliminated(LU, pivots)
    return matmul(_inverse(upper, upper=True), matmul(first, B, B.dtype), B.dtype)


@rule("linalg_solve")
def _solve(call: Invocation, A: Array, B: Array, *, left: bool = True) -> Array:
    _require_plain(call, A, B)
    solve = _solve_shared if _is_shared(A, B) else solve_by_elimination
    if not left:
        return _transposed(solve(_transposed(A), _transposed(B)))
    if B.ndim > 1 and B.shape != A.shape[:-1]:
        return solve(A, B)
    x = solve(A, reshape(B, (*B.shape, 1)))
    return reshape(x, x.shape[:-1])


def _solve_shared(A: Array, B: Array) -> Array:
    packed, pivots, _ = _whole(torch.linalg.lu_factor_ex, A)  # vmap would loop over `linalg.lu`
    first, upper = _eliminated(packed, pivots)
    second = _whole(torch.linalg.inv, upper)  # which raises for a singular matrix, as `solve` does
    return matmul(second, matmul(first, B, B.dtype), B.dtype)

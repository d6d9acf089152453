"""Rules for a small matrix that belongs to a pair: LU with partial pivoting, and Cholesky's method, written out."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import combinations_with_replacement
from operator import add, mul, sub

import torch

from lazyein.formula.expr import Array, Const, Expr, apply, where
from lazyein.tracing.arrays import at, broadcast_shapes, build
from lazyein.tracing.rules.registry import Invocation, Unsupported, require_pairs, rule

# The formula grows with the cube of the size, and so does the time to compile its gradient.
MAX_SIZE = 3

Row = list[Expr]


def _require_small(A: Array) -> None:
    require_pairs(A)
    if A.shape[-2:] not in [(n, n) for n in range(1, MAX_SIZE + 1)] or A.dtype not in (torch.float32, torch.float64):
        raise Unsupported


def _rows(A: Array, batch: Sequence[Expr]) -> list[Row]:
    places = [Const(place) for place in range(A.shape[-1])]
    return [[at(A, [*batch, row, column]) for column in places] for row in places]


def _pick(values: Row, place: Expr) -> Expr:
    return reduce(lambda later, n: where(place.eq(n), values[n], later), reversed(range(len(values) - 1)), values[-1])


def _triangle(rows: list[Row]) -> tuple[list[Row], Expr]:
    """The rows of U, each from its pivot on and with any further columns, and the sign of the permutation."""
    done: list[Row] = []
    sign: Expr = Const(1, rows[0][0].dtype)
    while rows:
        top, *rest = rows
        for place, row in enumerate(rest):
            swaps = abs(row[0]) > abs(top[0])
            top, rest[place] = (
                [where(swaps, a, b) for a, b in zip(*pair, strict=True)] for pair in ((row, top), (top, row))
            )
            sign = where(swaps, -sign, sign)
        done.append(top)
        pivot = where(top[0].eq(0), 1, top[0])  # its column is then 0 already
        rows = [[x - row[0] / pivot * y for x, y in zip(row[1:], top[1:], strict=True)] for row in rest]
    return done, sign


def _solution(rows: list[Row], rhs: Row, place: Expr) -> Expr:
    """One entry of x. A singular matrix is a fault, whichever entry is asked for."""
    triangle, _ = _triangle([[*row, b] for row, b in zip(rows, rhs, strict=True)])
    x: Row = []
    for pivot, *others, b in reversed(triangle):
        x.insert(0, reduce(sub, map(mul, others, x), b) / pivot)
    least = reduce(partial(apply, "minimum"), [abs(row[0]) for row in triangle])
    return where(apply("pivot", least).eq(0), math.nan, _pick(x, place))


def _solve(A: Array, B: Array, solution: Callable[[list[Row], Row, Expr], Expr]) -> Array:
    _require_small(A)

    def entry(indices: list[Expr]) -> Expr:
        *batch, row, column = indices
        return solution(_rows(A, batch), [at(B, [*batch, Const(n), column]) for n in range(A.shape[-1])], row)

    return build([*broadcast_shapes(A.shape[:-2], B.shape[:-2]), *B.shape[-2:]], entry)


def solve_by_elimination(A: Array, B: Array) -> Array:
    """A⁻¹ B, for a matrix B."""
    return _solve(A, B, _solution)


def solve_by_substitution(A: Array, B: Array, upper: bool, unitriangular: bool) -> Array:
    """The same for one triangle of A."""

    def solution(rows: list[Row], rhs: Row, place: Expr) -> Expr:
        x: dict[int, Expr] = {}
        for n in sorted(range(len(rows)), reverse=upper):
            rest = reduce(sub, [rows[n][k] * known for k, known in x.items()], rhs[n])
            x[n] = rest if unitriangular else rest / rows[n][n]
        return _pick([x[n] for n in sorted(x)], place)

    return _solve(A, B, solution)


@rule("linalg_cholesky")
def _cholesky(call: Invocation, A: Array, *, upper: bool = False) -> Array:
    _require_small(A)
    size, zero = A.shape[-1], Const(0, A.dtype)

    def entry(indices: list[Expr]) -> Expr:
        rows, L = _rows(A, indices[:-2]), [[zero] * size for _ in range(size)]
        for c, r in combinations_with_replacement(range(size), 2):
            read, mirrored = (rows[c][r], rows[r][c]) if upper else (rows[r][c], rows[c][r])
            given = read if r == c else _symmetric(read, mirrored)
            rest = reduce(sub, [L[r][k] * L[c][k] for k in range(c)], given)
            L[r][c] = apply("sqrt", rest) if r == c else rest / L[c][c]
        row, column = indices[:-3:-1] if upper else indices[-2:]
        value = _pick([_pick(line, column) for line in L], row)
        return where(apply("minor", L[-1][-1]) > 0, value, math.nan)  # an earlier failure reaches the last entry too

    return build(A.shape, entry)


def _symmetric(read: Expr, mirrored: Expr) -> Expr:
    """The first value. As in torch, both get half of its gradient."""
    gap = (mirrored - read) * 0.5
    return read + where(abs(gap) < math.inf, gap - apply("detach", gap), 0)


@rule("linalg_inv", "inverse")
def _inverse(call: Invocation, A: Array) -> Array:
    _require_small(A)
    return solve_by_elimination(A, build(A.shape[-2:], lambda indices: indices[0].eq(indices[1]).to(A.dtype)))


def _signed_logarithm(A: Array) -> tuple[Array, Array]:
    """The determinant's sign and the logarithm of its size, which is a sum, since a product may be out of range."""
    _require_small(A)

    def entries(batch: list[Expr]) -> tuple[Expr, Expr]:
        triangle, sign = _triangle(_rows(A, batch))
        pivots = [row[0] for row in triangle]
        logarithms = [apply("log", where(pivot < 0, -pivot, pivot)) for pivot in pivots]
        return reduce(mul, [apply("sign", pivot) for pivot in pivots], sign), reduce(add, logarithms)

    return build(A.shape[:-2], lambda batch: entries(batch)[0]), build(A.shape[:-2], lambda batch: entries(batch)[1])


@rule("slogdet", "linalg_slogdet")
def _slogdet(call: Invocation, A: Array) -> tuple[Array, Array]:
    parts = _signed_logarithm(A)
    return type(call.on_tiny())(parts)


@rule("logdet")
def _logdet(call: Invocation, input: Array) -> Array:
    sign, size = _signed_logarithm(input)
    return build(sign.shape, lambda batch: where(at(sign, batch) < 0, math.nan, at(size, batch)))

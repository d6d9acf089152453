"""Rules for small matrices and vectors that belong to a pair. For one side alone, torch's own call is hoisted."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from lazyein.formula.expr import Array, Const, Expr, apply, where, working_type
from lazyein.tracing.arrays import at, broadcast_shapes, build
from lazyein.tracing.rules.registry import Invocation, Unsupported, require_pairs, rule

Rows = Sequence[Sequence[Expr]]


@rule("det", "linalg_det")
def _det(call: Invocation, A: Array) -> Array:
    require_pairs(A)
    if A.shape[-2:] not in ((1, 1), (2, 2), (3, 3)) or A.dtype not in (torch.float32, torch.float64):
        raise Unsupported
    places = [Const(place) for place in range(A.shape[-1])]
    return build(A.shape[:-2], lambda batch: _determinant([[at(A, [*batch, r, c]) for c in places] for r in places]))


def _determinant(rows: Rows) -> Expr:
    """The cofactors give its derivatives. They can cancel far more than elimination does, which gives its value."""
    expanded = _by_cofactors(rows)
    if len(rows) < 3:
        return expanded
    change = where(abs(expanded) < math.inf, expanded - apply("detach", expanded), 0)
    return apply("detach", _by_elimination(rows)) + change


def _by_cofactors(rows: Rows) -> Expr:
    if len(rows) == 1:
        return rows[0][0]
    terms = [row[0] * _by_cofactors([other[1:] for other in (*rows[:n], *rows[n + 1 :])]) for n, row in enumerate(rows)]
    return terms[0] - terms[1] if len(rows) == 2 else terms[0] - terms[1] + terms[2]


def _by_elimination(rows: Rows) -> Expr:
    """A cycle of three rows keeps the sign, so that is how the largest pivot comes first."""
    a, b, c = (abs(row[0]) for row in rows)
    is_first, is_second = (a >= b) & (a >= c), b >= c
    top, *rest = (
        [where(is_first, x, where(is_second, y, z)) for x, y, z in zip(*rows[n:], *rows[:n], strict=True)]
        for n in range(3)
    )
    pivot = where(top[0].eq(0), 1, top[0])
    return top[0] * _by_cofactors([[row[k] - row[0] / pivot * top[k] for k in (1, 2)] for row in rest])


@rule("cross", "linalg_cross")
def _cross(call: Invocation, input: Array, other: Array, dim: int | None = None) -> Array:
    if dim is None:
        dim = -1 if call.function is torch.linalg.cross else [*input.shape, 3].index(3)
    is_alike = input.ndim == other.ndim and input.dtype == other.dtype and input.dtype.is_floating_point
    if not (is_alike and -input.ndim <= dim < input.ndim and input.shape[dim] == other.shape[dim] == 3):
        raise Unsupported
    require_pairs(input, other)
    axis = dim % input.ndim

    def entry(indices: list[Expr]) -> Expr:
        places = [[*indices[:axis], Const(k), *indices[axis + 1 :]] for k in range(3)]
        a, b = ([at(x, place).to(working_type(x.dtype)) for place in places] for x in (input, other))
        x, y, z = (a[k - 2] * b[k - 1] - a[k - 1] * b[k - 2] for k in range(3))
        return where(indices[axis].eq(0), x, where(indices[axis].eq(1), y, z)).to(input.dtype)

    return build(broadcast_shapes(input.shape, other.shape), entry)

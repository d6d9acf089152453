"""Sums that are matrix products of two tiles, and the dtype that their operands may have."""

from __future__ import annotations

from functools import reduce
from operator import mul
from typing import NamedTuple

import torch

from lazyein.formula.expr import HALF_TYPES, TRUE, Apply, Const, Expr, Reduce, Var, where
from lazyein.formula.walk import postorder


class Product(NamedTuple):
    """Σₖ left(a, k) right(k, b), where (a, b) are the `variables`.

    Attributes:
        dtype: That of the operands. The sum is always float32.
        is_optimistic: Whether where(c, l r, 0) became where(c, l, 0) r, which is NaN if r is not finite.
    """

    left: Expr
    right: Expr
    variables: tuple[Var, Var]
    dtype: torch.dtype
    is_optimistic: bool


def as_product(node: Reduce, a: Var, b: Var) -> Product | None:
    if node.kind != "sum" or node.dtype != torch.float32:
        return None
    factors, condition = _factors(node.body, b)
    on_left = [factor for factor in factors if b not in factor.free]
    on_right = [factor for factor in factors if b in factor.free]
    if not on_left or not on_right:
        return None
    left, right = where(condition, reduce(mul, on_left), 0), reduce(mul, on_right)
    if a in right.free or not {a, node.var} <= set(left.free) or node.var not in right.free:
        return None
    dtype = widened_from(right)
    if dtype is None or not (widened_from(left) == dtype or _may_round(left, dtype)):
        dtype = torch.float32
    return Product(left, right, (a, b), dtype, is_optimistic=condition is not TRUE)


def _factors(body: Expr, b: Var) -> tuple[list[Expr], Expr]:
    """Factors whose product is the body where the condition holds. Elsewhere the body is 0."""
    factors: list[Expr] = []
    condition: Expr = TRUE
    pending = [body]
    while pending:
        match factor := pending.pop():
            case _ if b not in factor.free:
                factors.append(factor)
            case Apply("mul", [first, second]) if first is not second:
                pending += [second, first]
            case Apply("neg", [inner]):
                pending += [inner, Const(-1, body.dtype)]
            case Apply("where", [mask, inner, Const(0)]) if factor is body and b not in mask.free:
                condition, body = condition & mask, inner
                pending.append(inner)
            case _:
                factors.append(factor)
    return factors, condition


def widened_from(value: Expr) -> torch.dtype | None:
    """The half type that holds this float32 value exactly, if it came from one."""
    match value:
        case Apply("cast", [half]) if half.dtype in HALF_TYPES and value.dtype == torch.float32:
            return half.dtype
    return None


def _may_round(weights: Expr, dtype: torch.dtype) -> bool:
    """Whether these are softmax weights of scores in the half type, which torch would round to it too.

    They lie in [0, 1] and the largest is 1, so even float16 has the range.
    """
    match weights:
        case Apply("mul", [unscaled, Const()]) if dtype == torch.bfloat16:  # which has float32's range
            return _may_round(unscaled, dtype)
        case Apply("exp", [Apply("sub", [scores, Apply("shift") as shift])]):
            return widened_from(scores) == dtype and any(node.label == "peak" for node in postorder([shift]))
    return False

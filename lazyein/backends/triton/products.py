"""Sums that are matrix products of two tiles, and the dtype that their operands may have."""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce
from operator import mul
from typing import NamedTuple

import torch

from lazyein.formula.attention import half_type_of, widened_from
from lazyein.formula.expr import TRUE, Apply, Const, Expr, Reduce, Var, where
from lazyein.formula.walk import postorder


class Product(NamedTuple):
    """Σₖ left(a, k) right(k, b), where (a, b) are the `variables`.

    Attributes:
        dtype: That of the operands. The sum is always float32.
        is_optimistic: Whether where(c, l r, 0) became where(c, l, 0) r, which is NaN if r is not finite.
        is_split: For each operand, whether it is taken as the sum of two of that dtype, which keeps 16 bits.
    """

    left: Expr
    right: Expr
    variables: tuple[Var, Var]
    dtype: torch.dtype
    is_optimistic: bool
    is_split: tuple[bool, bool] = False, False


def tile_product(node: Reduce, a: Var, b: Var, attention: torch.dtype | None) -> Product | None:
    """`attention` is the half type of the attention that the node is a part or a derivative of, if there is one."""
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
    product, dtype = Product(left, right, (a, b), torch.float32, condition is not TRUE), widened_from(right)
    if dtype is not None and (widened_from(left) == dtype or _may_round(left, dtype)):
        return product._replace(dtype=dtype)
    if attention is None:
        return product
    # Gradients lack the bounds that would let float16 hold them, so its attention takes bfloat16 pairs throughout.
    return product._replace(dtype=torch.bfloat16, is_split=(not _is_bfloat16(left), not _is_bfloat16(right)))


def attention_type(formulas: Iterable[Expr], row: Var | None = None) -> torch.dtype | None:
    """The half type of the attention whose scores the formulas use. Of their sums, only those over `row` count."""
    nodes = postorder(formulas, lambda node: not isinstance(node, Reduce) or node.var is row)
    return next((half_type_of(node.args[0]) for node in nodes if node.label == "half_product"), None)


def _is_bfloat16(operand: Expr) -> bool:
    """Whether it is one, or is made from the weights of such attention, like the gradient that torch rounds to one."""
    return torch.bfloat16 in (widened_from(operand), attention_type([operand]))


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


def _may_round(weights: Expr, dtype: torch.dtype) -> bool:
    """Whether these are softmax weights of scores in the half type, which torch would round to it too.

    They lie in [0, 1] and the largest is 1, so even float16 has the range.
    """
    match weights:
        case Apply("mul", [unscaled, scale]) if dtype == torch.bfloat16 and not scale.free:  # it has float32's range
            return _may_round(unscaled, dtype)
        case Apply("exp", [Apply("sub", [scores, Apply("shift") as shift])]):
            is_half = dtype in (widened_from(scores), attention_type([scores]))
            return is_half and any(node.label == "peak" for node in postorder([shift]))
    return False

"""Finding where a reduction has nothing to add, from the conditions in its terms."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from lazyein.formula.expr import FALSE, TRUE, Apply, Const, Expr, Reduce, Var
from lazyein.formula.walk import postorder, rewrite


def support(bodies: Sequence[Expr], blanks: Sequence[Expr], var: Var, on_data: bool = False) -> Expr:
    """A condition on the indices, or `on_data` too, outside which each body equals its blank."""
    masks = dict.fromkeys(
        node.args[0]
        for node in postorder(bodies, lambda node: var in node.free)
        if isinstance(node, Apply) and node.op in ("where", "cast") and _is_mask(node.args[0], var)
        if on_data or node.args[0].index_only
    )
    condition: Expr = TRUE
    for mask in masks:
        for truth in (FALSE, TRUE):
            assumed = rewrite(bodies, _propagate, lambda node: _assume(node, mask, truth, var))  # noqa: B023
            pairs = zip(assumed, blanks, strict=True)
            if all(isinstance(a, Const) and isinstance(b, Const) and a.value == b.value for a, b in pairs):
                condition = condition & (mask if truth is FALSE else ~mask)
    return condition


def _is_mask(condition: Expr, var: Var) -> bool:
    free_of_inner_loops = all(other.role != "bound" for other in condition.free)
    return condition.dtype == torch.bool and var in condition.free and free_of_inner_loops


def _assume(node: Expr, mask: Expr, truth: Expr, var: Var) -> Expr | None:
    if node is mask:
        return truth
    return None if var in node.free else node


def _is_infinite(value: object) -> bool:
    return isinstance(value, float | complex) and math.isinf(abs(value))  # an index may be symbolic


def _propagate(node: Expr) -> Expr:
    """Carry a masked-out 0 or infinity upwards, as if everything it meets were finite."""
    match node:
        case Apply("mul", [Const(0), _] | [_, Const(0)]) | Apply("div", [Const(0), _]):
            return Const(0, node.dtype)
        case Apply("neg" | "square" | "abs", [Const(0)]) | Apply("drop_nan", [Const(0), _]) | Reduce("sum", Const(0)):
            return Const(0, node.dtype)
        case Apply("add" | "sub", [a, Const(0)]) | Apply("add", [Const(0), a]):
            return a
        case Apply("mul" | "div", [Const(a), Const(b)]) if _is_infinite(a) and math.isfinite(abs(b)) and b:
            return Const(a * b, node.dtype)
        case Apply("mul", [Const(a), Const(b)]):
            return Const(a * b, node.dtype)
        case Apply("neg", [Const(a)]):
            return Const(-a, node.dtype)
        case Apply("add" | "sub", [Const(a), _]) | Apply("add", [_, Const(a)]) if _is_infinite(a):
            return node if all(isinstance(arg, Const) for arg in node.args) else Const(a, node.dtype)
        case Apply("eq" | "ne" as op, [Const(a), Const(b)]):
            return Const((a == b) == (op == "eq"), torch.bool)
        case Apply("exp", [Const(a)]) if a == -math.inf:
            return Const(0, node.dtype)
    return node

"""Attention in a half type, with its scores kept in float32.

Step by step, torch would round an inner product to the half type, and again after scaling it. Its own fused attention
does neither, which is both faster and more accurate. The roundings are dropped here, before a formula is cut into
steps or differentiated, so that every step and every backend sees the same scores.
"""

from __future__ import annotations

import math

import torch

from lazyein.formula.expr import HALF_TYPES, Apply, Array, Const, Expr, Reduce, apply
from lazyein.formula.reductions import scale_for_sum, shifted_exponentials, total
from lazyein.formula.walk import body_at, canonical, operands_of, postorder

# What scales, biases, caps or masks a score. Any other op is given the rounded value, as in torch.
_SCORE_OPS = frozenset({"add", "sub", "mul", "div", "neg", "tanh", "where", "cast"})


def widened_from(value: Expr) -> torch.dtype | None:
    """The half type that holds this float32 value exactly, if it came from one."""
    match value:
        case Apply("cast", [half]) if half.dtype in HALF_TYPES and value.dtype == torch.float32:
            return half.dtype
    return None


def half_type_of(node: Expr) -> torch.dtype | None:
    """The half type of both operands, if the node is an inner product of such."""
    match node:
        case Reduce("sum", Apply("mul" | "square", args)) if widened_from(args[0]) == widened_from(args[-1]):
            return widened_from(args[0])
    return None


def half_attention(node: Reduce) -> Expr | None:
    """Σⱼ softmax(s)ⱼ vⱼ in one pass, if s comes from an inner product, and it, s and v all have one half type."""
    var, factors = node.var, operands_of(node.body, "mul")
    if len(factors) != 2 or (dtype := widened_from(factors[0])) is None or widened_from(factors[1]) != dtype:
        return None
    for weights, values in (factors, factors[::-1]):
        if (rounded := _softmax_scores(weights.args[0], node)) is None or widened_from(rounded) != dtype:
            continue
        if (scores := _unrounded(rounded)) is rounded:
            continue
        weight, _ = shifted_exponentials([var], scores)
        if dtype == torch.bfloat16:  # Each weight may be 1, and n values of this type may overflow float32.
            weight = weight * scale_for_sum(var)
        norm = total([var], weight)
        # In torch, a score of +inf makes all its row NaN. A `where` for that would slow the backward pass of the sums.
        return total([var], weight * values) / (norm + norm * 0)
    return None


def _softmax_scores(weights: Expr, summed: Reduce) -> Expr | None:
    """The scores, if these weights are their softmax along the variable of the sum."""
    match weights:
        case Apply(
            "cast", [Apply("div", [Apply("exp", [Apply("sub", [scores, Apply("shift")])]) as weight, partition])]
        ):
            match partition:
                case Apply("where", [Apply("eq", [tested, Const(math.inf)]), Const(), Reduce() as norm]):
                    is_own = tested is norm and summed.var not in norm.free and norm.var.size == summed.var.size
                    if is_own and norm.kind == "sum" and _is_same(body_at(norm, summed.var), weight):
                        return scores
    return None


def _is_same(a: Expr, b: Expr) -> bool:
    """Whether they differ only in the names of their bound variables."""
    return a.free == b.free and canonical(Array(a.free, a)) is canonical(Array(b.free, b))


def _unrounded(scores: Expr) -> Expr:
    """The scores, with no rounding between their inner products and them. Each of those is marked `half_product`."""
    wide: dict[Expr, Expr] = {}  # the float32 form of each node that comes from such a product
    for node in postorder([scores], _passes_scores_on):
        if half_type_of(node):
            wide[node] = apply("half_product", node)
        elif _passes_scores_on(node) and any(arg in wide for arg in node.args):
            args = [wide.get(arg, arg if arg.dtype == torch.bool else arg.to(torch.float32)) for arg in node.args]
            wide[node] = args[0] if node.label == "cast" else apply(node.label, *args)
    return wide.get(scores, scores)


def _passes_scores_on(node: Expr) -> bool:
    return isinstance(node, Apply) and node.op in _SCORE_OPS and node.dtype in (torch.float32, *HALF_TYPES)

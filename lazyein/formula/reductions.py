"""The reduction table: for each kind, its start value, its merge, its spelling in torch and its derivative."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from lazyein.formula.expr import Apply, Const, Expr, Number, Reduce, Var, apply, volume, where
from lazyein.formula.walk import body_at, operands_of, postorder, rewrite, seal
from lazyein.shapes.sizes import example


@dataclass(frozen=True)
class Reducer:
    spelling: Callable[[Tensor, int], Tensor]
    start: Callable[[torch.dtype], Number]
    merge: Callable[[Expr, Expr], Expr] | None = None  # None for a position, which merges beside its value
    partial: Callable[[Expr, Reduce], Expr] | None = None  # g times the derivative by one value of the body
    value: str | None = None  # for a position, the reduction that finds the value there


def _extreme(dtype: torch.dtype, high: bool) -> Number:
    if dtype == torch.bool:
        return high
    if dtype.is_floating_point:
        return math.inf if high else -math.inf
    return torch.iinfo(dtype).max if high else torch.iinfo(dtype).min


_lowest, _highest = partial(_extreme, high=False), partial(_extreme, high=True)


def _among_ties(g: Expr, node: Reduce) -> Expr:
    """Ties share evenly. The winner is also named by position, in case a later pass rounds its value differently."""
    winner = reduce_over("argmax" if node.kind == "amax" else "argmin", node.binds, node.body)
    tied = apply("contender", node.body).eq(node) | node.var.eq(winner)
    share = g / total(node.binds, tied.to(torch.int64)).to(g.dtype)
    return where(node.ne(node), g * node, where(tied, share, 0))


def finds_ties(roots: Sequence[Expr]) -> bool:
    """Whether the formulas compare values with their extreme, and so depend on how those are rounded."""
    return any(node.label == "contender" for node in postorder(roots))


def _times_the_others(g: Expr, node: Reduce) -> Expr:
    """The product of the other factors, without dividing by a zero, and with its own derivative right."""
    factor, zero = node.body, node.body.eq(0)
    zeros = total(node.binds, zero.to(torch.int64))
    nonzero = reduce_over("prod", node.binds, where(zero, 1, factor))
    other_zero = total(node.binds, where(zero, factor, 0)) - factor
    at_zero = where(zeros.eq(1), nonzero, where(zeros.eq(2), nonzero * other_zero, 0))
    return g * where(zero, at_zero, node / where(zero, 1, factor))


REDUCTIONS = {
    "sum": Reducer(lambda x, dim: x.sum(dim, dtype=x.dtype), lambda _: 0, lambda a, b: a + b, lambda g, node: g),
    "prod": Reducer(lambda x, dim: x.prod(dim, dtype=x.dtype), lambda _: 1, lambda a, b: a * b, _times_the_others),
    "amax": Reducer(torch.amax, _lowest, lambda a, b: apply("maximum", a, b), _among_ties),
    "amin": Reducer(torch.amin, _highest, lambda a, b: apply("minimum", a, b), _among_ties),
    "argmax": Reducer(torch.argmax, _highest, value="amax"),
    "argmin": Reducer(torch.argmin, _highest, value="amin"),
    # The maximum that keeps exponentials in range. It cancels, so it has no derivative and may overlook a NaN.
    "peak": Reducer(lambda x, dim: x.detach().amax(dim), _lowest, lambda a, b: where(b > a, b, a)),
}
# An entry with a merge and a derivative is torch's function of its name, and needs no code outside this table.
PLAIN_REDUCTIONS = tuple(kind for kind, entry in REDUCTIONS.items() if entry.merge and entry.partial)


def is_float_sum(node: Expr) -> bool:
    return node.label == "sum" and node.dtype.is_floating_point


def start_of(node: Reduce) -> Const:
    return Const(REDUCTIONS[node.kind].start(node.dtype), node.dtype)


def reduce_over(kind: str, variables: Sequence[Var], body: Expr) -> Expr:
    """The reduction of `body` over the variables."""
    if kind in ("amax", "amin") and len(variables) > 1 and volume(variables):
        # Nested maxima would share a gradient among ties unevenly, so `simplify` decides how to take these apart.
        return seal(Reduce(kind, variables, body))
    # The longest loop goes innermost, where kernels reduce.
    for var in sorted(variables, key=lambda var: example(var.size))[::-1]:
        node = seal(Reduce(kind, [var], body))
        if var.size == 0 and kind not in ("sum", "prod"):
            body = start_of(node)
        elif var.size == 1 and kind != "peak":
            body = Const(0) if REDUCTIONS[kind].value else body_at(node, Const(0))
        else:
            body = node
    return body


def total(variables: Sequence[Var], body: Expr) -> Expr:
    return reduce_over("sum", variables, body)


def by_values(roots: Sequence[Expr], positions: Mapping[Var, Expr] | None = None) -> tuple[Expr, ...]:
    """The formulas with each argmax or argmin as the first place where its body is extreme, or is NaN.

    `positions` gives the place that each value of a variable stands for, if it runs in another order.
    """

    def visit(node: Expr) -> Expr:
        if not isinstance(node, Reduce) or (kind := REDUCTIONS[node.kind].value) is None:
            return node
        found = node.body.eq(Reduce(kind, node.binds, node.body)) | node.body.ne(node.body)
        return Reduce("amin", node.binds, where(found, (positions or {}).get(node.var, node.var), start_of(node)))

    return rewrite(roots, visit)


def scale_for_sum(var: Var) -> float:
    """A power of two below 1 / n. With it, n values under weights of at most 1 cannot overflow their sum."""
    return 2.0 ** -example(var.size).bit_length()


def shifted_exponentials(variables: Sequence[Var], scores: Expr) -> tuple[Expr, Expr]:
    """exp(scores - shift) and the shift, from which log-sum-exp and softmax are made."""
    shift = apply("shift", reduce_over("peak", variables, scores))
    return apply("exp", scores - shift), shift


def running_peak(node: Expr) -> Reduce | None:
    """The peak p if the node is Σⱼ exp(sⱼ - shift(p)) wⱼ with p = maxⱼ sⱼ, so that one pass can find both."""
    if not (isinstance(node, Reduce) and node.kind == "sum"):
        return None
    factors = operands_of(node.body, "mul")
    for place, factor in enumerate(factors):
        match factor:
            case Apply("exp", [Apply("sub", [scores, Apply("shift", [Reduce("peak") as peak])])]):
                own = peak.var.size == node.var.size and node.var not in peak.free
                others = factors[:place] + factors[place + 1 :]
                if own and body_at(peak, node.var) is scores and peak not in postorder(others):
                    return peak
    return None

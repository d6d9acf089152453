"""Rewrites that spare an exponential, or a pass over them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from lazyein.formula.expr import Apply, Array, Const, Expr, Reduce, Var, apply
from lazyein.formula.reductions import total
from lazyein.formula.signs import is_nonpositive
from lazyein.formula.walk import body_at, canonical, postorder, rewrite


def with_fewer_exponentials(roots: Sequence[Expr]) -> tuple[Any, ...]:
    """Π exp(aₖ) = exp(Σ aₖ). With no aₖ above 0, both underflow together and neither overflows."""
    uses = Counter(arg for node in postorder(roots) for arg in node.args)

    def rule(node: Expr) -> Expr:
        match node:
            case Reduce("prod", Apply("exp", [a])) if node.var in a.free and is_nonpositive(a):
                return apply("exp", total(node.binds, a))
            case Apply("mul", [Apply("exp", [a]), Apply("exp", [b])]) if set(a.free) == set(b.free):
                if is_nonpositive(a) and is_nonpositive(b) and all(uses[factor] <= 1 for factor in node.args):
                    return apply("exp", a + b)
        return node

    return rewrite(roots, rule)


def as_share(factor: Expr, var: Var) -> Expr:
    """exp(s − m − log z) = exp(s − m) / z, if that is the softmax along `var`. A sum with it then takes one pass."""
    match factor:
        case Apply("exp", [Apply("sub", [Apply("sub", [scores, Apply("shift") as shift]), Apply("log", [norm])])]):
            pass
        case Apply("exp", [Apply("sub", [scores, Apply("add", [Apply("log", [norm]), Apply("shift") as shift])])]):
            pass
        case _:
            return factor
    match norm:
        case Apply("where", [_, Const(), Reduce("sum") as partition]) | (Reduce("sum") as partition):
            weight = apply("exp", scores - shift)
            if partition.var.size == var.size and var not in norm.free and _same(body_at(partition, var), weight):
                return weight / norm
    return factor


def _same(a: Expr, b: Expr) -> bool:
    """Whether they differ only in the names of bound variables."""
    return set(a.free) == set(b.free) and canonical(Array(a.free, a)) is canonical(Array(a.free, b))

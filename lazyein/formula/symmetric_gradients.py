"""The gradient by points that stand on both sides of a symmetric formula, as one sum instead of two.

With weights w on the entries k(xᵢ, xⱼ), the terms Σⱼ wᵢⱼ ∂₁k(xᵢ, xⱼ) and Σⱼ wⱼᵢ ∂₂k(xⱼ, xᵢ) become
Σⱼ (wᵢⱼ + wⱼᵢ) ∂₁k(xᵢ, xⱼ).
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from itertools import permutations, product

from lazyein.formula.expr import Apply, Array, Call, Const, Expr, Output, Reduce, Var, where
from lazyein.formula.masks import support
from lazyein.formula.ops import OPS
from lazyein.formula.reductions import is_float_sum, total
from lazyein.formula.symmetry import Forms, reusing
from lazyein.formula.walk import body_at, canonical, operations, postorder

# Larger terms stay apart, which bounds the depth of the recursion that joins them.
MAX_NODES = 300
# Joining changes rounding, so it must leave at most this share of the work. Identical terms leave a half.
MAX_SHARE = 0.8


def join_symmetric_terms(terms: Sequence[tuple[int, Output]]) -> list[tuple[int, Output]]:
    """The (slot, array) terms of a gradient, each added to the slot's previous one where that saves work."""
    joined: list[tuple[int, Output]] = []
    last: dict[int, int] = {}
    for slot, term in terms:
        if slot in last and (both := _joined(joined[last[slot]][1], term)) is not None:
            joined[last.pop(slot)] = slot, both
        else:
            last[slot] = len(joined)
            joined.append((slot, term))
    return joined


def _summed(term: Output) -> Var | None:
    """The variable of a real array that is a sum, and small enough to be joined."""
    if not (isinstance(term, Array) and is_float_sum(term.body)):
        return None
    nodes = list(postorder([term]))
    return term.body.binds[0] if len(nodes) <= MAX_NODES and not any(isinstance(n, Call) for n in nodes) else None


def _joined(first: Output, second: Output) -> Array | None:
    one, other = _summed(first), _summed(second)
    if one is None or other is None or one.size != other.size or one.size not in first.shape:
        return None
    first, second = canonical(first), canonical(second)
    assert isinstance(first.body, Reduce) and isinstance(second.body, Reduce)
    var, forms = Var("side", 0, one.size), Forms()
    a, b = body_at(first.body, var), body_at(second.body, var)
    # Sums of plain products are left for the rewrites that reorder them, or hand them to BLAS.
    costly = (n for n in postorder([a]) if isinstance(n, Apply) and OPS[n.op].cost > 1 and var in n.free)
    pairwise = [n for n in costly if len(n.free) > 1]
    scores = [n for n in postorder(pairwise) if n.label == "sum" and var in n.free]  # which two softmaxes may share
    if {forms[n].key for n in (*pairwise, *scores)}.isdisjoint(forms[n].key for n in postorder([b])):
        return None
    (b,) = reusing([b], scores, lambda node: True)
    term = _factored_sum(a, b, forms)
    masks = {forms[support([each], [Const(0)], var)].key for each in (a, b, term)}
    both = Array(first.binds, total([var], term))
    saves = operations([both]) <= MAX_SHARE * (operations([first]) + operations([second]))
    return both if saves and len(masks) == 1 else None


def _factored_sum(first: Expr, second: Expr, forms: Forms) -> Expr:
    """first + second, with the factors that they have in common taken out: f a + f b = f (a + b)."""

    @cache
    def add(a: Expr, b: Expr, a_sign: int, b_sign: int) -> Expr:
        match a, b:
            case Const(0), Const(0):
                return a
            case Apply("neg", [inner]), _:
                return add(inner, b, -a_sign, b_sign)
            case _, Apply("neg", [inner]):
                return add(a, inner, a_sign, -b_sign)
            case Apply("mul"), Apply("mul"):
                for (rest, factor), (other_rest, other) in product(permutations(a.args), permutations(b.args)):
                    if ratio := forms.ratio(factor, other):
                        return add(rest, other_rest, a_sign, b_sign * ratio) * factor
            case Apply("div", [p, q]), Apply("div", [r, s]) if forms[q].exact == forms[s].exact:
                return add(p, r, a_sign, b_sign) / q
            case Apply("where", [c, p, q]), Apply("where", [d, r, s]) if forms.ratio(c, d):
                return where(c, add(p, r, a_sign, b_sign), add(q, s, a_sign, b_sign))
            case Apply("add", [p, q]), Apply("add", [r, s]):
                return add(p, r, a_sign, b_sign) + add(q, s, a_sign, b_sign)
        if a_sign != b_sign:
            return a - b if a_sign > 0 else b - a
        return a + b if a_sign > 0 else -(a + b)

    return add(first, second, 1, 1)

"""Rewrites that keep a formula's value and make it cheaper, or give its distances their gradient."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache, reduce
from itertools import permutations
from operator import add, mul
from typing import Any

import torch

from lazyein.formula.attention import half_attention
from lazyein.formula.chains import reorder_chain
from lazyein.formula.counting import count_by_product
from lazyein.formula.exponentials import as_share, with_fewer_exponentials
from lazyein.formula.expr import (
    COMPARISONS,
    HALF_TYPES,
    INDEX_TYPE,
    Apply,
    Array,
    Const,
    Expr,
    Read,
    Reduce,
    Var,
    apply,
    free_in,
    points,
    where,
)
from lazyein.formula.ops import OPS
from lazyein.formula.ranges import Linear, bounds, linear, within
from lazyein.formula.reductions import reduce_over, scale_for_sum, total
from lazyein.formula.reindexing import other_arrays, other_sums
from lazyein.formula.rounding import delicate_values, is_distance
from lazyein.formula.signs import is_nonnegative, terms_of
from lazyein.formula.walk import operands_of, operations, postorder, rewrite, substitute
from lazyein.shapes.sizes import example, is_known

# A longer sum is not searched for terms with structure.
MAX_TERMS = 64
# The square of a constant within this factor of 1 leaves float32 most of its range.
MAX_SQUARED = 1e6
# Other loops add in another order, and may need another step, so they must save at least this factor of the work.
MIN_GAIN = 1.25
# A factor that leaves a sum magnifies what its terms lose to underflow, so it may be this much at most.
MAX_SCALE = 2**10


def simplify(roots: Sequence[Expr], differentiable: bool) -> tuple[Any, ...]:
    """The formulas, simplified. `differentiable` says whether derivatives will be taken of them."""
    roots = [_best_array(root, differentiable) for root in _simplified(roots, differentiable)]
    roots = with_fewer_exponentials(roots)
    spared = _without_roots(roots, differentiable, ())
    needed = {node for node in postorder(spared) if node.label == "distance"}
    return _without_roots(roots, differentiable, needed) if needed else spared


def _simplified(roots: Sequence[Expr], differentiable: bool) -> tuple[Any, ...]:
    def rule(node: Expr) -> Expr:
        if isinstance(node, Reduce) and len(node.binds) > 1:
            return _split_extremum(node, differentiable)
        if isinstance(node, Reduce) and node.kind == "sum":
            if (result := _sum(node)) is not node:
                return _simplified([result], differentiable)[0]
            return _cheapest(node, other_sums(node), differentiable) if _may_be_reindexed(node) else node
        return _pointwise(node)

    return rewrite(roots, rule)


def _cheapest(node: Expr, candidates: Iterable[Expr], differentiable: bool) -> Expr:
    """The first candidate that saves enough work, or else the node."""
    simplified = (_simplified([candidate], differentiable)[0] for candidate in candidates)
    return next((each for each in simplified if _work(each) * MIN_GAIN <= _work(node)), node)


def _work(root: Expr) -> int:
    """Like `operations`, with each op at its cost."""
    nodes = (node for node in postorder([root]) if isinstance(node, Apply | Reduce))
    return sum(
        points((*node.free, *node.binds)) * (OPS[node.op].cost if isinstance(node, Apply) else 1) for node in nodes
    )


def _may_be_reindexed(node: Reduce) -> bool:
    """A distance must keep its bits, and a softmax needs its peak and its sum in the same loop."""
    terms = postorder([node.body], lambda part: node.var in part.free)
    return not is_distance(node) and all(part.label != "shift" for part in terms)


def _best_array(root: Any, differentiable: bool) -> Any:
    """A second axis for a flattened one costs a copy, which only an array of sums can repay."""
    if not (isinstance(root, Array) and any(node.label == "sum" for node in postorder([root]))):
        return root
    best: Any = _cheapest(root, other_arrays(root), differentiable)
    if best is root:
        return root
    return Array(best.binds, best.body.with_args([_best_array(best.body.whole, differentiable), *best.body.indices]))


def _pointwise(node: Expr) -> Expr:
    match node:
        case Apply("mul", [a, b]) if a is b and node.dtype != torch.bool:
            return _pointwise(apply("square", a))
        case Apply("sqrt", [s]) if not s.dtype.is_complex and is_sum_of_squares(s):
            return apply("distance", s)
        case Apply("square", [Apply("distance", [s])]) if is_nonnegative(s):
            return s  # (√s)² = s
        case Apply("square") if (scaled := _as_scaled_square(node)) is not None:
            op, root, c = scaled
            if isinstance(c, Const) and 1 / MAX_SQUARED < abs(c.value) < MAX_SQUARED:
                return apply(op, root.args[0], c.value**2)  # (√s c)² = s c²
        case Apply("cast", [Apply("cast", [a])]) if a.dtype in HALF_TYPES and node.args[0].dtype == torch.float32:
            return a.to(node.dtype)  # widening loses nothing
        case Apply("floor_divide" | "remainder", [a, Const(divisor)]) if a.dtype == INDEX_TYPE and divisor > 0:
            return _division(node, a, divisor)
        case Apply("guard", [index, Const(size)]) if within(index, 0, size):
            return linear(index).formula()
        case Apply(op, [a, b]) if op in COMPARISONS and a.dtype == INDEX_TYPE:
            return _comparison(node, a, b)
    return node


def _as_scaled_square(node: Expr) -> tuple[str, Expr, Expr] | None:
    """The op, √s and c, if the node is (√s c)² or (√s / c)² for a single number c."""
    match node:
        case Apply("square", [Apply("mul" | "div" as op, args)]):
            for root, c in (args, args[::-1]) if op == "mul" else (args,):
                if root.label == "distance" and is_nonnegative(root.args[0]) and not c.free:
                    return op, root, c
    return None


def _without_roots(roots: Sequence[Expr], differentiable: bool, needed: Collection[Expr]) -> tuple[Any, ...]:
    """(√s c)² = s c c, and likewise for √s / c, unless √s is `needed` anyway. c² itself may be out of range."""
    delicate = delicate_values(roots) if needed else ()  # whose bits must not depend on the rest of the program

    def rule(node: Expr) -> Expr:
        if (scaled := _as_scaled_square(node)) is None or (scaled[1] in needed and node not in delicate):
            return node
        op, root, c = scaled
        s, factor = root.args[0], c if op == "mul" else apply("minimum", 1 / abs(c), torch.finfo(c.dtype).max)
        if differentiable:  # At s = 0, an infinite derivative by s would meet a difference of 0.
            s = apply("detach_up_to", s, where(factor * factor < math.inf, Const(-1, c.dtype), 0))
        return (s * c if op == "mul" else s / abs(c)) * factor

    return rewrite(roots, rule)


@lru_cache(maxsize=1024)
def is_sum_of_squares(expr: Expr) -> bool:
    """Squares, perhaps weighted, perhaps added up, and perhaps kept from 0 by a constant."""
    match expr:
        case Apply("square"):
            return True
        case Apply("add"):
            terms = [term for term in terms_of(expr) if not (isinstance(term, Const) and is_nonnegative(term))]
            return bool(terms) and all(is_sum_of_squares(term) for term in terms)
        case Apply("where", [_, Const() as floor, a] | [_, a, Const() as floor]):
            return is_nonnegative(floor) and is_sum_of_squares(a)
        case Apply("mul"):
            factors = operands_of(expr, "mul")
            return len(set(factors)) < len(factors) or any(is_sum_of_squares(factor) for factor in factors)
        case Apply("div" | "cast", [a, *_]) | Reduce("sum", a):
            return is_sum_of_squares(a)
    return False


def _division(node: Apply, dividend: Expr, divisor: int) -> Expr:
    """(q d + r) // d = q and (q d + r) % d = r, where 0 ≤ r < d. This undoes a reshape and its inverse."""
    form = linear(dividend)
    whole = {term: scale // divisor for term, scale in form.terms.items() if is_known(scale % divisor == 0)}
    quotient = Linear(whole, form.offset // divisor)
    rest = Linear({t: c for t, c in form.terms.items() if t not in whole}, form.offset % divisor).formula()
    if bounds(dividend) is None or not within(rest, 0, divisor):
        return node
    return quotient.formula() if node.op == "floor_divide" else rest


def _comparison(node: Apply, a: Expr, b: Expr) -> Expr:
    if a is b:
        return apply(node.op, Const(0), 0)
    if not node.index_only or bounds(a) is None or bounds(b) is None:
        return node
    always, sometimes = bounds(apply(node.op, linear(a - b).formula(), 0)) or (False, True)
    return Const(always, torch.bool) if always == sometimes else node


def _split_extremum(node: Reduce, differentiable: bool) -> Expr:
    """A maximum over several variables, as a maximum of maxima."""
    *outer, inner = sorted(node.binds, key=lambda var: example(var.size))
    best = value = reduce_over(node.kind, [inner], node.body)
    for var in reversed(outer):
        value = reduce_over(node.kind, [var], value)
    if not (differentiable and node.dtype.is_floating_point):
        return value
    # Its own gradient would be shared by the rows that tie. Torch's is shared by the entries, so weigh the rows.
    ties = apply("maximum", total([inner], node.body.eq(best).to(INDEX_TYPE)), 1)
    weights = where(best.eq(value), ties, 0).to(node.dtype)
    change = where(best.eq(value), (best - apply("detach", best)) * weights, 0)
    exact = apply("detach", value) + total(outer, change) / apply("maximum", total(outer, weights), 1)
    return where(abs(value) < math.inf, exact, value)


def unravel(flat: Expr, shape: Sequence[int]) -> list[Expr]:
    """The indices of a position in a flattened array."""
    indices: list[Expr] = []
    stride, count = 1, reduce(mul, shape, 1)
    for size in reversed(shape):
        index = flat // (stride or 1)
        stride *= size
        indices.append(Const(0) if size == 1 else index if stride == count else index % size)
    return indices[::-1]


def _sum(node: Reduce) -> Expr:
    var, factors = node.var, operands_of(node.body, "mul")
    if var.size == 0:
        return node
    if (count := count_by_product(node)) is not None:
        return count
    if (mean := half_attention(node)) is not None:
        return mean
    if (symmetric := _without_inner_scale(node)) is not None:
        return symmetric
    for place, factor in enumerate(factors):
        match as_share(unrounded(factor), var):
            case Apply("div", [Apply("exp", [Apply("sub", [_, Apply("shift")])]) as weight, norm]) if (
                var not in norm.free and norm.dtype == node.dtype
            ):
                return _weighted_mean(var, weight, norm, factors[:place] + factors[place + 1 :])
        if (delta := as_delta(factor, var)) is not None:
            position, value = delta
            return _sift(var, position, _with_factor(node.body, factor, value))
    distributed = _distribute(node)
    return reorder_chain(node) if distributed is node else distributed


def _without_inner_scale(node: Reduce) -> Expr | None:
    """Σ (c zᵢ) zⱼ = c Σ zᵢ zⱼ, which shows that `c * z @ z.T` is symmetric. A c below 1 may prevent an overflow."""
    for scaled, other in permutations(node.body.args if node.body.label == "mul" else (), 2):
        for point, c in permutations(scaled.args if scaled.label == "mul" else (), 2):
            is_gram = isinstance(point, Read) and isinstance(other, Read) and point.source == other.source
            if is_gram and isinstance(c, Const) and node.dtype.is_floating_point and 1 <= abs(c.value) <= MAX_SCALE:
                return total([node.var], point * other) * c
    return None


def _weighted_mean(var: Var, weight: Expr, norm: Expr, values: Sequence[Expr]) -> Expr:
    """Σ (eⱼ / z) vⱼ = (Σ c eⱼ vⱼ) / (c z). Each eⱼ may be 1, so a power of two c below 1 / n keeps the sum in range."""
    if all(value.label == "cast" and value.args[0].dtype == torch.float16 for value in values):
        return total([var], reduce(mul, values, weight)) / norm  # float32 has room for any sum of these
    scale = scale_for_sum(var)
    if set(free_in(values)) <= set(weight.free):
        return total([var], reduce(mul, [*values[:-1], values[-1] * scale], weight)) / norm / scale
    return total([var], reduce(mul, values, weight * scale)) / (norm * scale)  # a scaled matrix would be a copy


def _with_factor(product: Expr, old: Expr, new: Expr) -> Expr:
    """The product with one factor replaced, and still in its order, since another might overflow."""
    if product is old:
        return new
    a, b = product.args
    return _with_factor(a, old, new) * b if old in operands_of(a, "mul") else a * _with_factor(b, old, new)


@lru_cache(maxsize=1024)
def _distribute(node: Reduce) -> Expr:
    """Σ (a + b) v = Σ a v + Σ b v, if that frees a diagonal or a product among the terms, and saves work."""
    var, factors = node.var, operands_of(node.body, "mul")
    for place, factor in enumerate(factors):
        terms = _signed_terms(factor)
        special = [term for term in terms if _is_structured(term[1], var)]
        if special and 1 < len(terms) <= MAX_TERMS:
            others = factors[:place] + factors[place + 1 :]
            parts = [[term] for term in special] + [[term for term in terms if term not in special]]
            sums = [total([var], reduce(mul, others, _signed_sum(part))) for part in parts if part]
            result = reduce(add, [_sum(s) if isinstance(s, Reduce) and s.kind == "sum" else s for s in sums])
            if operations([result]) < operations([node]):
                return result
    return node


def _signed_terms(expr: Expr) -> list[tuple[int, Expr]]:
    terms: list[tuple[int, Expr]] = []
    pending = [(1, expr)]
    while pending and len(terms) <= MAX_TERMS:
        sign, term = pending.pop()
        match term:
            case Apply("add" | "sub" as op, [a, b]):
                pending += [(sign if op == "add" else -sign, b), (sign, a)]
            case _:
                terms.append((sign, term))
    return terms


def _signed_sum(terms: Sequence[tuple[int, Expr]]) -> Expr:
    (sign, first), *rest = terms
    return reduce(lambda a, term: a + term[1] if term[0] > 0 else a - term[1], rest, first if sign > 0 else -first)


def _is_structured(term: Expr, var: Var) -> bool:
    """Whether summing the term over `var` on its own may need no loop over pairs."""
    return any(
        as_delta(factor, var) is not None or (factor.label == "sum" and var in factor.free)
        for factor in operands_of(term, "mul")
    )


def unrounded(factor: Expr) -> Expr:
    """Weights need no trip through a half type on their way into a float32 sum."""
    match factor:
        case Apply("cast", [Apply("cast", [exact]) as rounded]) if rounded.dtype in HALF_TYPES:
            return exact
    return factor


def as_delta(factor: Expr, var: Var) -> tuple[Expr, Expr] | None:
    """If the factor is zero unless `var` is at one position: that position, and the factor's value there."""
    match factor:
        case Apply("where", [Apply("eq", [a, b]), value, Const(0)]):
            pass
        case Apply("cast", [Apply("eq", [a, b])]):
            value = Const(1, factor.dtype)
        case Apply("cast", [inner]) if (delta := as_delta(inner, var)) is not None:
            return delta[0], delta[1].to(factor.dtype)
        case _:
            return None
    if a.dtype != INDEX_TYPE or not (a.index_only and b.index_only):
        return None
    terms, offset = linear(a - b)
    sign = terms.get(var, 0)
    position = Linear({term: -sign * scale for term, scale in terms.items() if term is not var}, -sign * offset)
    if not is_known(abs(sign) == 1) or var in position.formula().free:
        return None
    return position.formula(), value


def _sift(var: Var, position: Expr, value: Expr) -> Expr:
    """Σₖ [k = p] f(k) = f(p), if p is in range"""
    if within(position, 0, var.size):
        return substitute(value, {var: position})
    inside = (position >= 0) & (position < var.size)
    return where(inside, substitute(value, {var: apply("guard", position, var.size)}), 0)

"""Which values have the same bits in every backend, and the order of addition that gives a distance its bits."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from lazyein.formula.expr import COMPARISONS, Apply, Array, Const, Expr, Read, Reduce, Scatter, Var, is_inexact
from lazyein.formula.walk import postorder
from lazyein.shapes.sizes import example

ROOTS = frozenset({"sqrt", "distance", "root"})
# The floating-point ops whose results IEEE arithmetic fixes. Each backend approximates the others in its own way.
FIXED_OPS = ROOTS | {
    *("add", "sub", "mul", "div", "neg", "square", "reciprocal", "abs", "sign", "copysign", "maximum", "minimum"),
    *("floor", "ceil", "trunc", "round", "floor_divide", "trunc_divide", "remainder", "fmod"),
    *("relu", "where", "cast", "detach", "detach_up_to", "contender", "drop_nan"),
}
# A long sum is added up in nested blocks of these lengths, the outermost in float64. The inner length halves the
# rounding error of a 64-term distance, for about 5% of its time.
OUTER_BLOCK, INNER_BLOCK = 1024, 32
# A distance is never split among tiles or threads. A longer sum may have to be, for memory or for speed.
MAX_FEATURES = 4096


def sum_blocks(length: int) -> tuple[int, ...]:
    """The lengths of the blocks of a floating-point sum, from the outside in."""
    if length == Var.UNSIZED or length > OUTER_BLOCK:
        return OUTER_BLOCK, INNER_BLOCK
    return (INNER_BLOCK,) if length > INNER_BLOCK * 3 // 2 else ()


def factors_of(term: Expr) -> tuple[Expr, ...]:
    """The two factors of a term that is multiplied and added with one rounding. Otherwise the term alone."""
    return (term.args[0], term.args[-1]) if term.label in ("mul", "square") else (term,)


@lru_cache(maxsize=1024)
def is_distance(node: Expr) -> bool:
    """Whether it sums squared or absolute differences, perhaps scaled, over one or more axes of features."""
    term, features, count = node, [], 1
    while isinstance(term, Reduce) and term.kind == "sum" and term.var.role != "row":
        features.append(term.var)
        count *= 1 if term.var.size == Var.UNSIZED else example(term.var.size)
        term = term.body
    if not (features and 0 < count <= MAX_FEATURES and node.dtype.is_floating_point):
        return False
    degrees: dict[Expr, int] = {}  # 1 for what is made from a difference, and 2 once that has lost its sign
    for part in postorder([term], _is_fixed):
        if _compares_points(part, features):
            return False
        if _is_fixed(part):
            below = [degrees[arg] for arg in part.args]
            is_difference = part.label in ("add", "sub") and all(set(features) <= set(arg.free) for arg in part.args)
            is_even = part.label in ("square", "abs", "mul") and all(below)
            degrees[part] = 2 if is_even else max(*below, is_difference)
        elif isinstance(part, Apply | Reduce) and {*node.free, *features} <= {*part.free}:
            return False  # as in the error of a kernel matrix, where this is the loop over points
        else:
            degrees[part] = 0
    return degrees[term] == 2


def _compares_points(node: Expr, summed: Sequence[Var]) -> bool:
    """Whether the summed variables number points, as j does in x[i] − y[j], and so no features."""
    if node.label not in ("add", "sub"):
        return any(var in node.free for var in summed) and is_distance(node)
    lacking, having = sorted(node.args, key=lambda arg: any(var in arg.free for var in summed))
    is_mixed = any(var in having.free for var in summed) and not any(var in lacking.free for var in summed)
    return is_mixed and not set(lacking.free) <= set(having.free)


def _is_fixed(node: Expr) -> bool:
    return isinstance(node, Apply) and node.op in FIXED_OPS


def delicate_values(roots: Sequence[Expr]) -> set[Expr]:
    """The values that can have the same bits everywhere, and whose last bit shows: in a result, a rank or a test.

    What only feeds an exponential or a long sum is not among them, and may be computed in the fastest way.
    """
    nodes = list(postorder(roots))
    repeatable: set[Expr] = set()
    for node in nodes:
        passes_on = _is_fixed(node) or isinstance(node, Array) or node.label in ("amax", "amin")
        if node.dtype.is_floating_point and not isinstance(node, Scatter):
            if passes_on or (isinstance(node, Reduce) and is_distance(node)):
                is_repeatable = all(arg in repeatable for arg in node.args if arg.dtype.is_floating_point)
            else:
                is_repeatable = not isinstance(node, Apply | Reduce)
            if is_repeatable:
                repeatable.add(node)
    # A clamp jumps nowhere, whichever way its test falls.
    clamps = {node.args[0] for node in nodes if node.label == "where" and {*node.args[1:]} == {*node.args[0].args}}
    shown: set[Expr] = {root for root in roots if isinstance(root, Array)}
    for node in reversed(nodes):
        is_discrete = not (is_inexact(node.dtype) or node in clamps or _ignores_last_bit(node))
        if is_discrete or (node in repeatable and node in shown):
            shown.update(node.args)
    return {node for node in shown & repeatable if not isinstance(node, Read | Const)}


def _ignores_last_bit(node: Expr) -> bool:
    """Whether it is a test for NaN, for an infinity or of a sign."""
    if node.label not in COMPARISONS:
        return False
    return node.args[0] is node.args[1] or any(
        isinstance(arg, Const) and example(arg.value) in (0, float("inf"), float("-inf")) for arg in node.args
    )

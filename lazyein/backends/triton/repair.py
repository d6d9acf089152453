"""Sums that leave their `drop_nan` to a repair kernel.

A gradient drops the NaN of entries that a later step has discarded, after each product, and that hides its matrix
products. On a CPU it is first tried without. Looking at the result would make a GPU wait, so there a second kernel
looks.
"""

from __future__ import annotations

from functools import lru_cache

from lazyein.backends.nest import Nest
from lazyein.formula.expr import Array, Expr
from lazyein.formula.reductions import is_float_sum
from lazyein.formula.walk import postorder

_KEEPING_NAN = frozenset({"add", "sub", "mul", "div", "neg", "square", "cast", "where", "sum"})


@lru_cache(maxsize=512)
def without_drops(nest: Nest) -> Nest:
    """The nest with no `drop_nan`, if each NaN that this lets through shows in a result. Otherwise the nest itself."""
    if not (nest.kind.folds_rows and all(is_float_sum(output.body) for output in nest.outputs)):
        return nest
    exposed: set[Expr] = set()
    for node in postorder(nest.outputs):
        if node.label == "drop_nan" or any(arg in exposed for arg in node.args):
            exposed.add(node)
    plain = nest.rewritten(lambda node: node.args[0] if node.label == "drop_nan" else node)
    return plain if exposed and all(map(_keeps_nan, _still_used(nest) & exposed)) else nest


def _still_used(nest: Nest) -> set[Expr]:
    """The nodes that are more than a part of some `drop_nan`'s test."""
    used, pending = set(), list[Expr](nest.outputs)
    while pending:
        if (node := pending.pop()) not in used:
            used.add(node)
            pending += node.args[:1] if node.label == "drop_nan" else node.args
    return used


def _keeps_nan(node: Expr) -> bool:
    return node.dtype.is_floating_point and (isinstance(node, Array) or node.label in {*_KEEPING_NAN, "drop_nan"})

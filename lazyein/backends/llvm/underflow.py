"""Keeping sums of tiny exponentials clear of subnormal numbers, on which Intel processors are very slow.

A sum that is proportional to its exponentials is computed times a power of two, the *gain*, which exp applies as it
scales its result. Nothing is flushed to zero, and normal numbers round as they would without it. If the gain makes a
sum overflow, the kernel says so, and runs again with a gain of 1.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from lazyein.backends.template import Symbol
from lazyein.formula.expr import Apply, Const, Expr, Reduce, Var, apply, where
from lazyein.formula.walk import postorder

# The least exponential stays normal times weights down to 4e-13, and sums fit up to 2e19. In float64: 1e-61 and 2e231.
GAINS = {torch.float32: 2.0**64, torch.float64: 2.0**256}


def gain(dtype: torch.dtype) -> Expr:
    return Symbol("gain", 0, dtype)


def amplified(roots: Sequence[Expr], row: Var) -> dict[Expr, Expr]:
    """Each root that has an exponential for a factor, times the gain. None, if one would then be computed twice."""
    found: dict[Expr, Expr] = {}

    def scaled(node: Expr) -> Expr:
        return found.get(node, node if isinstance(node, Const) and not node.value else node * gain(node.dtype))

    for node in postorder(roots):
        match node:
            case Apply("exp", [x]) if row in node.free:
                found[node] = apply("exp", x, gain(node.dtype))
            case Apply("mul" | "div" | "times_sum" | "neg", [a, *rest]) if a in found:
                found[node] = node.with_args([found[a], *rest])
            case Apply("mul", [a, b]) if b in found:
                found[node] = a * found[b]
            case Apply("add" | "sub", [a, b]) if a in found or b in found:
                found[node] = node.with_args([scaled(a), scaled(b)])
            case Apply("where", [condition, a, b]) if a in found or b in found:
                found[node] = where(condition, scaled(a), scaled(b))
            case Reduce("sum", body) if body in found:
                found[node] = node.with_args([found[body]])
    needed = set(postorder(found.get(root, root) for root in roots))
    if any(node.label == "exp" and {node, found[node]} <= needed for node in found):
        return {}
    return {root: found[root] for root in roots if root in found}

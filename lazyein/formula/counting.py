"""Counting the features at which two boolean vectors agree, or differ, by a matrix product."""

from __future__ import annotations

import torch

from lazyein.formula.expr import Apply, Const, Expr, Reduce, where
from lazyein.formula.reductions import total
from lazyein.shapes.sizes import is_known

# For a and b in {0, 1}, each op is p a b + q (a + b) + r. These are p, q and r.
_POLYNOMIALS = {
    **dict.fromkeys(("bitwise_and", "mul", "minimum"), (1, 0, 0)),
    **dict.fromkeys(("bitwise_or", "add", "maximum"), (-1, 1, 0)),
    **dict.fromkeys(("bitwise_xor", "ne"), (-2, 1, 0)),
    "eq": (2, -1, 1),
}
# Up to here, every partial result is an integer that float32 holds.
MAX_COUNT = 2**22


def count_by_product(node: Reduce) -> Expr | None:
    """Σₖ [a(i, k) op b(j, k)], from Σₖ a b and the count on each side."""
    var = node.var
    match node.body:
        case Apply("cast", [Apply(op, [a, b])]) if op in _POLYNOMIALS and a.dtype == torch.bool:
            sides = set(a.free), set(b.free)
        case _:
            return None
    is_between_sides = sides[0] - sides[1] and sides[1] - sides[0] and var in sides[0] & sides[1]
    if not is_between_sides or a.index_only or b.index_only or not is_known(var.size <= MAX_COUNT):
        return None
    both, each, constant = _POLYNOMIALS[op]
    left, right = (where(side, Const(1, torch.float32), 0) for side in (a, b))  # A cast would not be hoisted.
    count = total([var], left * right)
    if each:
        count = count * both + total([var], left * each + constant) + total([var], right * each)
    return count.to(node.dtype)

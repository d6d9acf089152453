"""The largest formulas that are planned. Past these, a quick refusal is better than minutes of planning."""

from __future__ import annotations

from functools import lru_cache

from lazyein.errors import LimitError
from lazyein.formula.expr import Array, Expr, Pick, Program, Reduce
from lazyein.formula.walk import postorder

# Planning takes some tens of microseconds a node.
MAX_NODES = 250_000
# Each level costs the planner about ten of Python's thousand stack frames.
MAX_NESTED_REDUCTIONS = 64


@lru_cache(maxsize=512)
def check_limits(program: Program) -> None:
    depths: dict[Expr, int] = {}
    for node in postorder(program):
        depths[node] = max((depths[arg] for arg in node.args), default=0) + isinstance(node, Reduce)
        if isinstance(node, Pick) and isinstance(node.whole, Array):  # it is planned on its own
            depths[node] = max((depths[index] for index in node.indices), default=0)
        if depths[node] > MAX_NESTED_REDUCTIONS:
            raise too_deep(f"it has more than {MAX_NESTED_REDUCTIONS} reductions or products inside one another")
        if len(depths) > MAX_NODES:
            raise LimitError(
                f"the formula has more than {MAX_NODES:,} operations. Stack its terms' tensors and sum over a new "
                "index, or evaluate parts of it first."
            )


def too_deep(how: str) -> LimitError:
    return LimitError(f"the formula is too deep: {how}. Evaluate an inner part of it first.")

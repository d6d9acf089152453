"""The blocks that lie wholly inside a mask, where a kernel need not evaluate it."""

from __future__ import annotations

from dataclasses import replace

from lazyein.backends.nest import Nest, Pairs
from lazyein.backends.template import BLOCK_ENDS
from lazyein.formula.expr import Const, Expr, Var
from lazyein.formula.ranges import may_hold


class Interior(Pairs):
    """The usual pairs. The formulas are the mask, and a condition on a block's ends under which it holds throughout."""

    @property
    def is_inside(self) -> Expr:
        return self.formulas[1]

    def facts(self, row: Var) -> dict[Expr, bool]:
        """The conditions on the row that are settled where the mask holds."""
        facts, pending = {}, [(self.formulas[0], True)]
        while pending:
            condition, holds = pending.pop()
            if row in condition.free:
                facts[condition] = holds
                if condition.label == "bitwise_not":
                    pending.append((condition.args[0], not holds))
                elif condition.label == ("bitwise_and" if holds else "bitwise_or"):
                    pending += [(part, holds) for part in condition.args]
        return facts


def with_interior(nest: Nest) -> Nest:
    """The nest with an `Interior`, if some blocks can be shown to lie inside its mask."""
    first_lane, last_lane, first_row, last_row = BLOCK_ENDS
    channels = {var: (0, var.size - 1) for var in nest.mask.free if var not in nest.outer}
    ranges = {**channels, nest.lane: (first_lane, last_lane), nest.row: (first_row, last_row)}
    is_inside = ~may_hold(~nest.mask, ranges)
    return nest if isinstance(is_inside, Const) else replace(nest, pairs=Interior((nest.mask, is_inside)))

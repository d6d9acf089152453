"""Choosing which of an array's variables become a nest's lanes, rows, batch and channels."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import permutations

from lazyein.backends.wide.widths import WIDE_LIMIT
from lazyein.formula.expr import Apply, Expr, Pick, Read, Reduce, Var, volume
from lazyein.formula.ops import OPS
from lazyein.formula.rounding import is_distance
from lazyein.formula.walk import postorder

NO_LANE, NO_ROW = Var("lane", 0, 1), Var("row", 0, 1)

# A loop longer than this amortises nothing more, and fewer lanes than this leave vectors partly empty.
LONG_LOOP = 256
FULL_LANES = 32
# A sum over more features than this is wide: longer than any head of attention.
MANY_FEATURES = 256
# The cost of a memory access that moves with both loops, in multiples of the arithmetic on one pair.
CONTIGUOUS_COST, SCATTERED_COST, CALL_COST = 2, 8, 1000


def choose_pair(body: Expr, axes: Sequence[Var], reduced: Var | None, must_reduce: bool) -> tuple[Var, Var]:
    """(lane, row): two long loops that few reads depend on together, since all other reads leave the inner loop."""
    accesses = [node for node in postorder([body]) if isinstance(node, Read | Pick)]

    def merit(pair: tuple[Var, ...]) -> tuple[float, int]:
        lane, row = pair
        cost = 1 + sum(_access_cost(node, lane) for node in accesses if lane in node.free and row in node.free)
        if row is not reduced and lane is not axes[-1]:
            cost += SCATTERED_COST  # of storing the result
        filled = min(lane.size, FULL_LANES) / FULL_LANES
        return min(lane.size, LONG_LOOP) * min(row.size, LONG_LOOP) * filled / cost, lane.size * row.size

    if reduced is not None and (points := _points_of_wide_distances(body, axes, reduced)):
        axes, must_reduce = points, True
    pairs: list[tuple[Var, ...]] = [] if reduced is None else [(axis, reduced) for axis in axes] or [(NO_LANE, reduced)]
    if reduced is None or not must_reduce:
        pairs += permutations(axes, 2)
    lane, row = max(pairs, key=merit) if pairs else ((*axes, NO_LANE)[0], NO_ROW)
    return lane, row


def _points_of_wide_distances(body: Expr, axes: Sequence[Var], reduced: Var) -> list[Var]:
    """The other axes of such distances between many points. With these as lanes, a gradient takes matrix products."""
    wide = [node for node in postorder([body]) if node.label == "sum" and node.binds[0].size > MANY_FEATURES]
    free = {var for node in wide if reduced in node.free and is_distance(node) for var in node.free}
    return [axis for axis in axes if axis in free and min(axis.size, reduced.size) >= LONG_LOOP]


def _access_cost(node: Expr, lane: Var) -> int:
    if isinstance(node, Pick):
        return CALL_COST
    return SCATTERED_COST if any(lane in index.free for index in node.args[:-1]) else CONTIGUOUS_COST


def choose_channels(body: Expr, others: Sequence[Var], lane: Var, row: Var) -> list[Var]:
    """The axes to loop over innermost: those that leave most of a pair's work unchanged, like a product's columns."""
    pairwise = [node for node in postorder([body]) if all(var in node.free or var.size == 1 for var in (lane, row))]

    def cost(node: Expr) -> int:
        each = OPS[node.op].cost if isinstance(node, Apply) else 1 if isinstance(node, Reduce) else CONTIGUOUS_COST
        return each * volume(var for var in (*node.free, *node.binds) if var.role == "bound")

    channels: list[Var] = []
    for var in sorted(others, key=lambda var: var.size):
        shared = sum(cost(node) for node in pairwise if var not in node.free)
        own = sum(cost(node) for node in pairwise if var in node.free)
        if shared >= own and volume((*channels, var)) <= WIDE_LIMIT:
            channels.append(var)
    return channels

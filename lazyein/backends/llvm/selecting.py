"""Which sink keeps the k best rows, and what that costs."""

from __future__ import annotations

import math
from typing import cast

from lazyein.backends.kinds.selection import Selection
from lazyein.backends.llvm.long_lists import SelectMany
from lazyein.backends.llvm.topk import Select, SelectTogether
from lazyein.backends.nest import Nest
from lazyein.formula.expr import volume

# `SelectTogether`'s pass is written out, and takes longer than the scalar code beyond about this many places.
MAX_TOGETHER = 32
# Up to this many places, keeping a list in order is quicker than cutting and sorting it. Found on Zen 3, as are...
MAX_IN_ORDER = 32
# ...the times of a row that enters a list, of each place that it moves, and of a place in the final sort.
ENTRY_SECONDS, MOVE_SECONDS, SORT_SECONDS = 10e-9, 0.5e-9, 12e-9


def select(nest: Nest) -> Select:
    return (Select if cast(Selection, nest.kind).rank.size <= MAX_IN_ORDER else SelectMany)(nest)


def select_for_few_rows(nest: Nest) -> Select:
    kind = cast(Selection, nest.kind)
    is_short = kind.rank.size <= MAX_TOGETHER and kind.score.dtype.is_floating_point
    return SelectTogether(nest) if is_short else select(nest)


def selection_seconds(nest: Nest) -> float:
    """On one thread. Among rows in random order, k (1 + ln(m / k)) enter a list."""
    if not isinstance(nest.kind, Selection):
        return 0.0
    k = nest.kind.rank.size
    entries = k * (1 + math.log(nest.row.size / k))
    each = entries * ENTRY_SECONDS + (entries * k / 2 * MOVE_SECONDS if k <= MAX_IN_ORDER else k * SORT_SECONDS)
    return volume((nest.lane, *nest.outer)) * each

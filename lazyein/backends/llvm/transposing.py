"""Filling a stage from a stored matrix in which each lane's entries are adjacent, as for the row sums of one.

A gather would load each entry alone. This loads a run of rows for each lane, and transposes squares of them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from lazyein.backends.llvm.control import loop_range, smaller
from lazyein.backends.llvm.memory import Memory
from lazyein.backends.llvm.vector import Vec
from lazyein.backends.nest import Nest
from lazyein.formula.expr import Expr, Read

# The side of a square: an AVX2 register of float32, and no more rows of one cache set than it has ways.
SIDE = 8
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.float32, 8: torch.float64}


def reads_across(node: Expr, nest: Nest) -> bool:
    """Whether the node reads `matrix[..., lane, ..., row]`, at one place in the batch."""
    if not (isinstance(node, Read) and node.args[-1:] == (nest.row,) and node.args.count(nest.lane) == 1):
        return False
    return all(index is nest.lane or set(index.free) <= set(nest.outer) for index in node.args[:-1])


def copy_transposed(source: Memory, start_of: Callable[[Vec], Vec], buffer: Memory, lanes: int, rows: Vec) -> None:
    """`start_of` gives where a lane's rows begin. There are at least SIDE, and at a ragged end some are done twice."""
    source, buffer = (memory._replace(dtype=_BITS[memory.dtype.itemsize]) for memory in (source, buffer))
    with loop_range(source.builder, 0, lanes, SIDE) as group:
        starts = [start_of(group + member) for member in range(SIDE)]
        with loop_range(source.builder, 0, rows, SIDE) as place:
            first = smaller(place, rows - SIDE)
            for member, vector in enumerate(_transposed([source.load(start + first, SIDE) for start in starts])):
                buffer.store((first + member) * lanes + group, vector)


def _transposed(rows: Sequence[Vec]) -> list[Vec]:
    """Each round exchanges one bit between the two indices of an entry."""
    rows = list(rows)
    for bit in (4, 2, 1):
        low = [SIDE + place - bit if place & bit else place for place in range(SIDE)]
        high = [SIDE + place if place & bit else place + bit for place in range(SIDE)]
        for upper in (number for number in range(SIDE) if not number & bit):
            a, b = rows[upper], rows[upper + bit]
            rows[upper], rows[upper + bit] = a.take_with(b, low), a.take_with(b, high)
    return rows

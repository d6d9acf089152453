"""The least and greatest value of each feature, over runs of sorted points."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lazyein.backends.tiled.program import TorchProgram
from lazyein.formula.expr import Array, Expr, Read, Source, Var, working_type
from lazyein.formula.intervals import Interval, between
from lazyein.formula.intervals.interval import is_nan

# Picks a box.
BOX = Var("box", 0)
# Rows in a leaf.
LEAF = 32


class Boxes:
    """The boxes of a binary tree over the rows, numbered as in a heap: box b holds 2 b and 2 b + 1, and the root is 1.

    The leaves are runs of LEAF points, from box `leaves` on. Those past the last point repeat the last real one.

    Args:
        features: The leaves of a formula that vary with `side`.
        first_slot: Where `tensors` will stand among a program's.

    Attributes:
        intervals: For each feature, its interval in the box BOX.
    """

    def __init__(self, features: Sequence[Expr], side: Var, first_slot: int, device: torch.device) -> None:
        self.leaves = 1 << (-(-side.size // LEAF) - 1).bit_length()
        self.intervals: dict[Expr, Interval] = {}
        slots: dict[object, tuple[int, Array]] = {}
        for feature in features:
            if not feature.dtype.is_complex:
                axes = [var for var in feature.free if var is not side]
                name = feature.source if isinstance(feature, Read) else feature
                slot, _ = slots.setdefault(name, (first_slot + 2 * len(slots), Array((side, *axes), feature)))
                shape, dtype = (2 * self.leaves, *(var.size for var in axes)), working_type(feature.dtype)
                low, high = (Read(Source(slot + end, shape, dtype), (BOX, *axes)) for end in range(2))
                self.intervals[feature] = between(low, high, is_nan(low))
        arrays = [array for _, array in slots.values()]
        self._program = TorchProgram(arrays, device)
        self.slots = 2 * len(arrays)
        self.workspace = sum(6 * self.leaves * math.prod(a.shape[1:]) * max(a.dtype.itemsize, 4) for a in arrays)

    def tensors(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The lows and the highs of each feature. A NaN shows in both."""
        return [self._heap(x, is_high) for x in self._program(tensors) for is_high in (False, True)]

    def _heap(self, feature: Tensor, is_high: bool) -> Tensor:
        extreme, join = (torch.amax, torch.maximum) if is_high else (torch.amin, torch.minimum)
        heap = feature.new_empty((2 * self.leaves, *feature.shape[1:]), dtype=working_type(feature.dtype))
        whole = len(feature) // LEAF
        heap[self.leaves :][:whole] = extreme(feature[: whole * LEAF].unflatten(0, (whole, LEAF)), 1)
        heap[self.leaves + whole :] = extreme(feature[min(whole * LEAF, len(feature) - 1) :], 0)
        for level in reversed(range(self.leaves.bit_length() - 1)):
            children = heap[2 << level : 4 << level]
            join(children[::2], children[1::2], out=heap[1 << level : 2 << level])
        return heap

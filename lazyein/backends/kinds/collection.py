"""Nests that list the pairs at which a condition holds, as `nonzero` does."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from lazyein._progress import tracked
from lazyein.backends.kinds.base import Kind
from lazyein.backends.tiled.merging import State
from lazyein.backends.tiled.reads import Window
from lazyein.formula.expr import ZERO, Array, Listing, Output, Program, Var, where


class Collection(Kind):
    """Its one buffer, which all threads share, holds a count and then the keys."""

    is_joinable = False

    def __init__(self, outputs: Program, row: Var) -> None:
        super().__init__(outputs, row)
        (output,) = outputs
        condition, key, _ = output.args
        self.terms = [(where(condition, ZERO + 1, ZERO), ZERO)]
        self.tile_formulas = self.dense_formulas = [Array(output.binds, where(condition, key, -1))]

    @staticmethod
    def matches(output: Output, row: Var) -> bool:
        return isinstance(output, Listing)

    def from_dense(self, values: State) -> Sequence[Tensor]:
        return self.from_tiles([[{}]], lambda _: values, values[0].device)

    def tile_bytes(self, lengths: dict[Var, int]) -> int:
        return (17 + 8 * len(lengths)) * math.prod(lengths.values())

    def from_tiles(
        self, strips: Iterable[Sequence[Window]], compute: Callable[[Window], State], device: torch.device
    ) -> Sequence[Tensor]:
        result = torch.zeros(self.shapes[0], dtype=torch.int64, device=device)
        for windows in strips:
            for window in tracked(windows):
                (keys,) = compute(window)
                found = keys[keys >= 0]
                _append(result, found, len(found))
        return [result]

    def combined(self, total: Tensor, part: Tensor) -> Tensor:
        _append(total, part[1:], int(part[0]))
        return total


def _append(listing: Tensor, keys: Tensor, count: int) -> None:
    room = listing[1 + int(listing[0]) :][:count]
    room.copy_(keys[: len(room)])
    listing[0] += count

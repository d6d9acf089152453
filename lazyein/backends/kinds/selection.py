"""Nests that keep the k best rows of each lane."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import cast

import torch
from torch import Tensor

from lazyein._progress import tracked
from lazyein.backends.kinds.base import Kind, lower_first
from lazyein.backends.tiled.merging import State, merge_all, states_bytes
from lazyein.backends.tiled.reads import Window
from lazyein.formula.expr import Array, Const, Expr, Output, Program, Reduce, TopK, Var
from lazyein.formula.walk import replace

PIECE = 2**16
# What torch's `topk` costs for each score, and for each that enters its list. Fitted on Zen 3, for k from 32 to 8,000.
SCAN_COST, ENTRY_COST = 75, 1800


class Selection(Kind):
    """Its buffers are the best keys, which are integers with the best lowest, and their rows.

    Its first output gives the rows. Floating-point scores may follow as a second.
    """

    folds_rows, is_joinable, merge_copies = True, False, 4

    def __init__(self, outputs: Program, row: Var) -> None:
        super().__init__(outputs, row)
        output = outputs[0]
        node = cast(TopK, output.body)
        self.score, self.rank, self.largest = node.body, node.rank, node.largest
        self._axis = output.binds.index(self.rank)
        self.shapes, self.whole = [output.shape] * 2, (self.rank,)
        axes = [var for var in output.binds if var is not self.rank]
        self.tile_formulas = [Array((*axes, row), self.score)]
        # Over the k best rows so far, that is the score to beat.
        self.standings = [Array(axes, Reduce("amin" if self.largest else "amax", [row], self.score))]

    @staticmethod
    def matches(output: Output, row: Var) -> bool:
        return isinstance(output.body, TopK) and row in output.body.binds

    def matters(self, standings: Sequence[Expr], position: Expr) -> Expr:
        return ~(self.score <= standings[0] if self.largest else self.score >= standings[0])

    def promise(self) -> Expr | None:
        return self.score if self.largest else lower_first(self.score)

    def standings_from(self, stored: Callable[[Array], Expr], position: Expr) -> Sequence[Expr]:
        (last,) = replace([stored(cast(Array, self.outputs[0]))], {self.rank: Const(self.rank.size - 1)})
        return replace([self.score], {self.row: last})

    def merged(self, parts: Sequence[Tensor]) -> State:
        keys, rows = (part.movedim((0, self._axis + 1), (-2, -1)).flatten(-2) for part in parts)
        return [best.movedim(-1, self._axis) for best in self._best(keys, rows, largest=False)]

    def finish(self, buffers: State) -> Sequence[Tensor]:
        keys, rows = (buffer.contiguous() for buffer in buffers)
        return [rows, self._scores_of(keys)] if len(self.outputs) > 1 else [rows]

    def _scores_of(self, keys: Tensor) -> Tensor:
        """In place, in pieces that stay in the cache."""
        for piece in keys.view(-1).split(PIECE):
            bits = piece.bitwise_not_() if self.largest else piece
            bits.bitwise_xor_((bits >> 8 * keys.itemsize - 1).bitwise_and_(torch.iinfo(keys.dtype).max))
        return keys.view(self.score.dtype)

    def tile_bytes(self, lengths: dict[Var, int]) -> int:
        return states_bytes(self.outputs, self.row, lengths) + 16 * math.prod(lengths.values())

    def tile_operations(self, lengths: dict[Var, int]) -> float:
        rows = lengths[self.row]
        k, lanes = min(self.rank.size, rows), math.prod(lengths.values()) // rows
        merges = 2 * k if rows < self.row.size else 0
        return lanes * (SCAN_COST * rows + ENTRY_COST * (k * (1 + math.log(rows / k)) + merges))

    def _blocks(self, windows: Sequence[Window], compute: Callable[[Window], State]) -> Iterable[tuple[Window, State]]:
        def candidates(window: Window) -> State:
            (scores,), part = compute(window), window[self.row]
            values, places = scores.topk(min(self.rank.size, len(part)), largest=self.largest)
            return values, places + part.start

        def merge(first: State, second: State) -> State:
            values, places = (torch.cat(pair, -1) for pair in zip(first, second, strict=True))
            return self._best(values, places, self.largest)

        best = merge_all(map(candidates, tracked(windows)), merge)[::-1][: len(self.outputs)]
        return [(windows[0], [part.movedim(-1, self._axis) for part in best])]

    def _best(self, values: Tensor, places: Tensor, largest: bool) -> State:
        """The k best candidates along the last axis. Among equals, the earlier comes first."""
        order = values.argsort(dim=-1, descending=largest, stable=True)[..., : self.rank.size]
        return values.gather(-1, order), places.gather(-1, order)

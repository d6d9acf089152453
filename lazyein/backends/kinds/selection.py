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


class Selection(Kind):
    """Its buffers are the best keys, which are integers with the best lowest, and their rows."""

    folds_rows, is_joinable, merge_copies = True, False, 4

    def __init__(self, outputs: Program, row: Var) -> None:
        super().__init__(outputs, row)
        (output,) = outputs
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
        return [buffers[1].contiguous()]

    def tile_bytes(self, lengths: dict[Var, int]) -> int:
        return states_bytes(self.outputs, self.row, lengths) + 16 * math.prod(lengths.values())

    def _blocks(self, windows: Sequence[Window], compute: Callable[[Window], State]) -> Iterable[tuple[Window, State]]:
        def candidates(window: Window) -> State:
            (scores,), part = compute(window), window[self.row]
            values, places = scores.topk(min(self.rank.size, len(part)), largest=self.largest)
            return values, places + part.start

        def merge(first: State, second: State) -> State:
            values, places = (torch.cat(pair, -1) for pair in zip(first, second, strict=True))
            return self._best(values, places, self.largest)

        return [(windows[0], [merge_all(map(candidates, tracked(windows)), merge)[1].movedim(-1, self._axis)])]

    def _best(self, values: Tensor, places: Tensor, largest: bool) -> State:
        """The k best candidates along the last axis. Among equals, the earlier comes first."""
        order = values.argsort(dim=-1, descending=largest, stable=True)[..., : self.rank.size]
        return values.gather(-1, order), places.gather(-1, order)

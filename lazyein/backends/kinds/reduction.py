"""Nests that reduce their rows: sums, products, extremes and their positions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import cast

from torch import Tensor

from lazyein._progress import tracked
from lazyein.backends.kinds.base import Kind
from lazyein.backends.tiled.merging import State, merge_all, merger_of, states_bytes
from lazyein.backends.tiled.reads import Window
from lazyein.formula.accumulator import Accumulator
from lazyein.formula.expr import Array, Output, Program, Reduce, Var
from lazyein.formula.reductions import by_values, start_of


class Reduction(Kind):
    """Its buffers are the fields of an accumulator."""

    folds_rows = True

    def __init__(self, outputs: Program, row: Var) -> None:
        super().__init__(outputs, row)
        self.accumulator = Accumulator(cast(Sequence[Array], outputs))
        fields = self.accumulator.fields
        self.shapes = [field.shape for field in fields]
        # Torch's argmax counts from the start of the tile, where a state needs the place in the whole range.
        self.tile_formulas = by_values(fields)
        reductions = [cast(Reduce, output.body) for output in outputs]
        if not any(node.kind.startswith("arg") for node in reductions):  # even a blank has a position
            self.terms = [(node.body, start_of(node)) for node in reductions]

    @staticmethod
    def matches(output: Output, row: Var) -> bool:
        return row in output.body.binds

    def merged(self, parts: Sequence[Tensor]) -> State:
        return merge_all(zip(*parts, strict=True), merger_of(self.accumulator, parts[0].device))

    def finish(self, buffers: State) -> Sequence[Tensor]:
        return [buffers[field] for field in self.accumulator.results]

    def tile_bytes(self, lengths: dict[Var, int]) -> int:
        return states_bytes(self.outputs, self.row, lengths)

    def _blocks(self, windows: Sequence[Window], compute: Callable[[Window], State]) -> Iterable[tuple[Window, State]]:
        def merge(first: State, second: State, window: Window) -> State:
            return merger_of(self.accumulator, first[0].device)(first, second, window)

        return [(windows[0], self.finish(merge_all(map(compute, tracked(windows)), partial(merge, window=windows[0]))))]

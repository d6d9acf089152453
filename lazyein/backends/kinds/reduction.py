"""Nests that reduce their rows: sums, products, extremes and their positions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from operator import or_
from typing import cast

import torch
from torch import Tensor

from lazyein._progress import tracked
from lazyein.backends.kinds.base import Kind, finds_rows, lower_first
from lazyein.backends.tiled.merging import State, merge_all, merger_of, states_bytes
from lazyein.backends.tiled.reads import Window
from lazyein.formula.accumulator import Accumulator
from lazyein.formula.expr import Array, Expr, Output, Program, Reduce, Var, where
from lazyein.formula.reductions import REDUCTIONS, by_values, is_float_sum, start_of
from lazyein.formula.walk import replace


class Reduction(Kind):
    """Its buffers are the fields of an accumulator."""

    folds_rows = True

    def __init__(self, outputs: Program, row: Var) -> None:
        super().__init__(outputs, row)
        self.accumulator = Accumulator(cast(Sequence[Array], outputs))
        fields = self.accumulator.fields
        self.shapes, self.standings = [field.shape for field in fields], fields
        # Torch's argmax counts from the start of the tile, where a state needs the place in the whole range.
        self.tile_formulas = by_values(fields)
        reductions = [cast(Reduce, output.body) for output in outputs]
        if not any(map(finds_rows, outputs)):  # even a blank has a position
            self.terms = [(node.body, start_of(node)) for node in reductions]

    @staticmethod
    def matches(output: Output, row: Var) -> bool:
        return row in output.body.binds

    def matters(self, standings: Sequence[Expr], position: Expr) -> Expr:
        known = {field.body: standing for field, standing in zip(self.standings, standings, strict=True)}
        return reduce(or_, (_changes(cast(Reduce, node), known, position) for node in known))

    def promise(self) -> Expr | None:
        """A guide comes last among the fields, so a softmax goes by its scores."""
        node = cast(Reduce, self.standings[-1].body)
        if node.kind in ("sum", "prod"):
            return abs(node.body) if is_float_sum(node) else None
        return lower_first(node.body) if node.kind == "amin" else node.body

    def standings_from(self, stored: Callable[[Array], Expr], position: Expr) -> Sequence[Expr]:
        return [
            replace([position], {self.row: stored(field)})[0] if finds_rows(field) else stored(field)
            for field in self.standings
        ]

    def merged(self, parts: Sequence[Tensor]) -> State:
        return merge_all(zip(*parts, strict=True), merger_of(self.accumulator, parts[0].device))

    def finish(self, buffers: State) -> Sequence[Tensor]:
        return [buffers[field] for field in self.accumulator.results]

    def tile_bytes(self, lengths: dict[Var, int]) -> int:
        return states_bytes(self.outputs, self.row, lengths)

    def _blocks(self, windows: Sequence[Window], compute: Callable[[Window], State]) -> Iterable[tuple[Window, State]]:
        def merge(first: State, second: State) -> State:
            return merger_of(self.accumulator, first[0].device)(first, second, windows[0])

        return [(windows[0], self.finish(merge_all(map(compute, tracked(windows)), merge)))]


def _changes(node: Reduce, known: Mapping[Expr, Expr], position: Expr) -> Expr:
    """Whether a term may change a reduction that stands as it is `known` to."""
    (term,), standing = replace([node.body], known), known[node]
    if is_float_sum(node):
        # A partial sum is at most the sum of all magnitudes, so n such terms stay below half a rounding of that.
        limits = torch.finfo(node.dtype)
        negligible = abs(standing) * (limits.eps / 4 / max(node.var.size, 1))
        return ~(abs(term) <= where(negligible < limits.max, negligible, limits.max))
    if (value := REDUCTIONS[node.kind].value) is not None:  # Its guide sees to better values, and this to ties.
        best = known[Reduce(value, node.binds, node.body)]
        return (term >= best if value == "amax" else term <= best) & (position < standing)
    if node.kind in ("amax", "amin", "peak"):
        return (term < standing if node.kind == "amin" else term > standing) | term.ne(term)
    return term.ne(start_of(node))

"""Which parts of a nest's sums go to matrix products, and which stay formulas.

A *side* is 0 for the lanes and 1 for the rows.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, cast

import torch

from lazyein.backends.nest import Nest, Refusal
from lazyein.backends.wide.crossing import only_sums
from lazyein.backends.wide.terms import PairSum, Term, as_weighted_sums, columns_of, decisive_values, pair_sums
from lazyein.formula.accumulator import Accumulator
from lazyein.formula.expr import Array, Expr, Var
from lazyein.formula.walk import postorder


class WideSum(NamedTuple):
    """One term of an output that applies the pairs' weights to many columns. The `kept` side is one of its axes."""

    field: Array
    columns: tuple[Var, ...]
    term: Term
    kept: int


class Layout:
    """Making one raises a Refusal if there is nothing for a matrix product to do.

    Attributes:
        accumulators: For each side that outputs keep, the state of those outputs.
        nodes: The formulas that a tile of inner products or distances stands for.
        tiles: Those sums, and any distance that serves only as a guard.
        narrow: For each side, the fields that a kernel reduces.
        wide: The terms of the others, by their weight and their guard: for differences, the distance that tells
            which pairs are close.
    """

    def __init__(self, nest: Nest) -> None:
        if not only_sums(nest):
            raise Refusal("it does not only add up")
        outputs, decisive = cast(Sequence[Array], nest.outputs), decisive_values(nest.outputs)
        by_side = [[output for output in outputs if var in output.binds] for var in (nest.lane, nest.row)]
        self.accumulators = {side: Accumulator(arrays) for side, arrays in enumerate(by_side) if arrays}
        self.nodes = {node: each.standard() for node, each in pair_sums(nest).items() if node not in decisive}
        self.tiles = list(dict.fromkeys(self.nodes.values()))
        self.narrow: dict[int, list[Array]] = {}
        self.wide: dict[tuple[Expr, PairSum | None], list[WideSum]] = {}
        for side, accumulator in self.accumulators.items():
            peaks = {field.body for field in accumulator.fields if field.body.label == "peak"}
            for field in accumulator.fields:
                terms, columns = as_weighted_sums(field, nest), columns_of(field, nest)
                if not (terms and _has_only(peaks, field.body.args[0], nest)):
                    self.narrow.setdefault(side, []).append(field)
                    continue
                for term in terms:
                    key = cast(Expr, term.weight), self._guard_for(term, columns) if term.power else None
                    self.wide.setdefault(key, []).append(WideSum(field, columns, term, side))
        if not (self.tiles or self.wide):
            raise Refusal("it has no sum over many features or columns")

    def _guard_for(self, term: Term, columns: tuple[Var, ...]) -> PairSum:
        plain = PairSum(columns, Term(difference=term.difference, power=2)).standard()
        guard = next((each for each in self.tiles if each.term.difference == plain.term.difference), plain)
        if guard not in self.tiles:
            self.tiles.append(guard)
        return guard

    @property
    def wide_sums(self) -> list[WideSum]:
        return [each for sums in self.wide.values() for each in sums]


def dtype_of(tile: PairSum) -> torch.dtype:
    return cast(Expr, tile.term.of_lane if tile.term.difference is None else tile.term.difference.of_lane).dtype


def _has_only(peaks: set[Expr], term: Expr, nest: Nest) -> bool:
    """Whether these are all the reductions over a loop of the nest that the term needs."""
    return all(node in peaks for node in postorder([term]) if nest.lane in node.binds or nest.row in node.binds)

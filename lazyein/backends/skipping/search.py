"""What a backend provides in order to skip: a way to run a sorted nest on the pairs that a criterion needs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from lazyein.backends.nest import Nest
from lazyein.backends.skipping.boxes import Boxes
from lazyein.backends.skipping.criteria import Criterion, one_sided, over_channels, standings_of
from lazyein.backends.skipping.points import SortedNest
from lazyein.formula.expr import Expr
from lazyein.formula.intervals import Bounds


class Outcome(NamedTuple):
    results: Sequence[Tensor] | None  # None if a trial on a few lanes showed that visiting every pair is faster
    share: float  # of all pairs, that were or would be visited


class Search(Protocol):
    def visit(self, tensors: Sequence[Tensor], max_share: float) -> Outcome:
        """The sorted nest's outputs, unless more than this share of the pairs would have to be visited."""


class Tests(NamedTuple):
    """What a search asks of each pair, with `standings_of` the nest for what each lane knows."""

    nest: Nest
    needed: Expr
    promise: Expr | None

    @classmethod
    def of(cls, points: SortedNest, criterion: Criterion) -> Tests:
        nest = points.nest
        needed = criterion.needs(nest, standings_of(nest), points.position)
        return cls(nest, needed, nest.kind.promise() if criterion.by_size else None)

    @property
    def formulas(self) -> list[Expr]:
        return [self.needed] if self.promise is None else [self.needed, self.promise]

    def row_features(self) -> list[Expr]:
        return one_sided(self.formulas, self.nest.row, self.nest.lane)

    def over(self, boxes: Sequence[Boxes]) -> list[Expr]:
        """The formulas' upper bounds over these boxes, and over the channels."""
        leaves = {feature: interval for each in boxes for feature, interval in each.intervals.items()}
        bounds = Bounds(leaves, tuple(each.side for each in boxes))
        return [over_channels(bounds[formula].high, self.nest) for formula in self.formulas]

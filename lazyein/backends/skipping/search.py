"""What a backend provides in order to skip: a way to run a sorted nest on the pairs that a criterion needs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from lazyein.backends.skipping.boxes import Boxes
from lazyein.backends.skipping.criteria import Criterion, one_sided, over_channels, standings_of
from lazyein.backends.skipping.points import SortedNest
from lazyein.formula.expr import Expr
from lazyein.formula.intervals import Bounds


class Outcome(NamedTuple):
    results: Sequence[Tensor] | None  # None if a trial on a few lanes showed that visiting every pair is faster
    share: float  # of all pairs, that were or would be visited


class Search(Protocol):
    def split(self, points: Tensor) -> Tensor:
        """As `order.split`."""

    def visit(self, tensors: Sequence[Tensor], max_share: float) -> Outcome:
        """The sorted nest's outputs, unless more than this share of the pairs would have to be visited."""


class Tests(NamedTuple):
    """What a search asks of each lane and box, with `standings_of` the nest for what the lane knows.

    Attributes:
        bounds: Whether the lane may need a row of the box BOX. Then, if the order matters, how promising the box is.
    """

    boxes: Boxes
    bounds: list[Expr]

    @classmethod
    def of(cls, points: SortedNest, criterion: Criterion, device: torch.device) -> Tests:
        nest = points.nest
        formulas = [criterion.needs(nest, standings_of(nest), points.position)]
        if criterion.by_size and (promise := nest.kind.promise()) is not None:
            formulas.append(promise)
        boxes = Boxes(one_sided(formulas, nest.row, nest.lane), nest.row, points.slots, device)
        bounds = Bounds(boxes.intervals, (nest.row,))
        return cls(boxes, [over_channels(bounds[formula].high, nest) for formula in formulas])

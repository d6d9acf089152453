"""A few exact rows of some matrices: what their errors are allowed to be, and the check of what they are."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lazyein.backends.nest import Refusal
from lazyein.farfield.functions import SIDES, at, computed, feature, over
from lazyein.farfield.points import Points
from lazyein.formula.expr import Array, Read, Source, Var
from lazyein.formula.reductions import total

# Rows in the sample, and the share of them that counts as largest. Without those, it all but never has a row of the
# matrix's largest 1%.
ROWS, LARGEST = 160, 0.05
# The check computes the grids of each leaf that has a row in the sample, so the rows come in runs within one leaf.
LEAVES_PER_RUN, MIN_RUNS = 24, 40
# Random vectors in the check. A vector of ones follows them.
PROBES = 3


class Norms(NamedTuple):
    """Sums of squares without the largest rows: of the entries, and of the sums of magnitudes along each axis."""

    entries: Tensor
    row_sums: Tensor
    column_sums: Tensor

    @classmethod
    def of(cls, rows: Sample, columns: Sample) -> list[Norms]:
        entries = torch.minimum(*(each.typical(each.squares) * each.size for each in (rows, columns)))
        sums = [each.typical(each.sums**2) * each.size for each in (rows, columns)]
        return [cls(*each) for each in zip(entries, *sums, strict=True)]


class Sample:
    """Rows of the matrices, or columns for `side` 1, spread evenly over the tree.

    Attributes:
        runs, places: Where the rows are in the tree's order, as starts and stops, and one by one.
        probes: What they are multiplied by, with one vector in each row.
        squares, sums: Of each row's magnitudes, of shape (matrices, rows).
    """

    def __init__(self, points: Points, side: int) -> None:
        tree, functions = points.trees[side], points.kernels.functions
        self.size, width, leaves = tree.size, points.trees[1 - side].size, -(-tree.size // tree.leaf)
        runs = min(max(leaves // LEAVES_PER_RUN, MIN_RUNS), ROWS, leaves)
        length, generator = min(-(-ROWS // runs), tree.leaf), torch.Generator().manual_seed(0)
        ends = torch.arange(runs + 1, device="cpu") * leaves // runs
        first, second = torch.rand(2, runs, dtype=torch.float64, generator=generator, device="cpu")
        starts = (ends[:-1] + (first * ends.diff()).long()) * tree.leaf
        starts += (second * ((tree.size - starts).clamp(max=tree.leaf) - length + 1).clamp(min=0)).long()
        self.runs = torch.stack([starts, (starts + length).clamp(max=tree.size)]).to(tree.device)
        self.places = (self.runs[0, :, None] + torch.arange(length, device=tree.device)).flatten()
        self.places = self.places[self.places < tree.size]
        count = len(self.places)
        self.probes = torch.ones(PROBES + 1, width, dtype=functions[0].dtype, device=tree.device)
        self.probes[:-1] = torch.randn(PROBES, width, dtype=torch.float32, generator=generator, device="cpu")

        row, column, probe = Var("row", 0, count), Var("column", 0, width), Var("probe", 0, PROBES + 1)
        slots, chosen = len(points.features), tree.order[self.places]
        taken = [x[chosen] if x.shape == (tree.size,) else x for x in points.features]
        moved = at(
            functions, lambda x: feature(slots + x.source.slot, x.dtype, *x.free) if SIDES[side] in x.free else x
        )
        vector = Read(Source(2 * slots, tuple(self.probes.shape), self.probes.dtype), (probe, column))
        program = tuple(
            Array(axes, total([column], term))
            for entry in over(moved, {SIDES[side]: row, SIDES[1 - side]: column})
            for axes, term in (((probe, row), entry * vector), ([row], entry * entry), ([row], abs(entry)))
        )
        results = computed(program, [*points.features, *taken, self.probes], tree.device)
        self._products, self.squares, self.sums = (torch.stack(results[n::3]).double() for n in range(3))
        if not bool(self.squares.isfinite().all()):
            raise Refusal("it has entries that are not finite, or nearly so")
        self._usual = self.squares.argsort(stable=True)[:, : count - int(LARGEST * count)]

    def typical(self, values: Tensor) -> Tensor:
        """The mean over each matrix's rows, without the largest."""
        return values.gather(1, self._usual).mean(1)

    def error(self, products: Sequence[Tensor]) -> float:
        """The worst relative error of these products with the probes, with or without the largest rows."""
        squares = (torch.stack(list(products)) - self._products).square()
        pairs = (squares[:, :-1].mean(1), self.squares), (squares[:, -1], self.sums**2)
        means = [(mean(error), mean(size)) for error, size in pairs for mean in (self.typical, lambda x: x.mean(1))]
        ratios = torch.cat([torch.where(error == 0, 0, error / size) for error, size in means])
        return float(ratios.nan_to_num(torch.inf).max().sqrt())

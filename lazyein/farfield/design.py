"""One fixed approximation of some matrices: its trees, blocks and grids, its check, and its products."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lazyein.backends.nest import Refusal
from lazyein.farfield.blocks import Cutter, OverBudget
from lazyein.farfield.grids import Grids
from lazyein.farfield.interactions import Interactions
from lazyein.farfield.kernels import Kernels
from lazyein.farfield.passes import Job, multiply
from lazyein.farfield.points import Points
from lazyein.farfield.sample import Norms, Sample

logger = logging.getLogger("lazyein")

# The checked error may be this share of the tolerance. The rest covers the luck of the sample.
MARGIN = 0.5
# After a failed check, the blocks are cut again for a smaller error, up to so many times in all.
ATTEMPTS = 3
# The bytes that a design keeps for each point besides its features, and for each node besides its coordinates.
POINT_BYTES, NODE_BYTES = 64, 24
# The share of its time that a design has taken by then, for 1 / r on ten million points.
AFTER_TREES, AFTER_BLOCKS, AFTER_GRIDS = 0.15, 0.6, 0.75


class Design:
    """Making one raises a Refusal unless it is checked to keep the tolerance, fits the budget and saves work.

    Args:
        reach: Is told the share of the work that is done.

    Attributes:
        pairs: How many a product visits.
        held_bytes: About what it keeps.
    """

    def __init__(
        self, kernels: Kernels, features: Sequence[Tensor], tol: float, budget: int, reach: Callable[[float], None]
    ) -> None:
        sizes = [len(features[coordinates[0].source.slot]) for coordinates in kernels.coordinates]
        self._longer = max(sizes)
        self._own_bytes = sum(x.nbytes for x in features) * 2 + POINT_BYTES * sum(sizes[: 2 - kernels.is_square])
        _require(2 * self._own_bytes <= budget)
        self._points = points = Points(kernels, features, tol)
        reach(AFTER_TREES)
        samples = [Sample(points, side) for side in range(2 - kernels.is_square)]
        cutter = Cutter(points, Norms.of(samples[0], samples[-1]), budget - self._own_bytes)
        aim = tol
        for attempt in range(ATTEMPTS):
            blocks = cutter.blocks(aim, attempt)
            reach(AFTER_BLOCKS)
            self._lay_out(blocks, budget)
            reach(AFTER_GRIDS)
            self.error = max(self._check(side, sample, budget) for side, sample in enumerate(samples))
            if self.error <= MARGIN * tol or math.isinf(self.error):
                break
            aim *= MARGIN * tol / self.error / 3
        if not self.error <= MARGIN * tol:
            raise Refusal(f"its error on exact rows stays at {self.error:.1e}")
        self.pairs = cutter.pairs_in(self._blocks)
        self._exact_pairs = cutter.pairs_in(self._blocks[:, (self._grades_used() == 0).all(0)])
        logger.info("%s", self)

    def __str__(self) -> str:
        (rows, columns), grades = self._points.trees, self._points.grades[0]
        used = [grades.orders[grade] for grade in self._grades_used().unique().tolist() if grade] or [0]
        return (
            f"points in {len(rows.points)} and {len(columns.points)} dimensions, in leaves of {rows.leaf}; "
            f"{self._blocks.shape[1]:,} blocks, with grids of {used[0]} to {used[-1]} nodes along an axis; "
            f"a row meets {self.pairs / rows.size:,.0f} points and nodes in place of {columns.size:,}, "
            f"{self._exact_pairs / rows.size:,.0f} of them in exact blocks; the error on exact rows is {self.error:.1e}"
        )

    def _grades_used(self) -> Tensor:
        return torch.stack([names % own.count for names, own in zip(self._blocks, self._points.grades, strict=True)])

    def _lay_out(self, blocks: Tensor, budget: int) -> None:
        points = self._points
        self._blocks, self._grids, self._interactions = blocks, list[Grids](), dict[int, Interactions]()
        self.held_bytes = self._own_bytes + 4 * blocks.nbytes
        for tree, grades, names in list(zip(points.trees, points.grades, blocks, strict=True))[
            : 2 - points.kernels.is_square
        ]:
            names = names.unique()
            nodes = int(grades.sizes.flatten()[names[names % grades.count > 0]].sum())
            self.held_bytes += nodes * (NODE_BYTES + 2 * tree.points[:, 0].nbytes)
            _require(self.held_bytes <= budget // 2)
            self._grids.append(Grids(tree, grades, names, points.kernels.functions[0].dtype, budget))
        self._grids *= 1 + points.kernels.is_square

    def _check(self, side: int, sample: Sample, budget: int) -> float:
        """The error at the sample's rows, from only the blocks that hold one of those."""
        points = self._points
        tree, grades = points.trees[side], points.grades[side]
        leaves = sample.runs[0] // tree.leaf + tree.first_leaf
        holds_one = torch.zeros_like(tree.counts, dtype=torch.bool)
        holds_one[leaves[:, None] >> torch.arange(tree.depth + 1, device=tree.device)] = True
        blocks, grids = self._blocks[:, holds_one[self._blocks[side] // grades.count]], list(self._grids)
        grids[side] = Grids(tree, grades, blocks[side].unique(), sample.probes.dtype, budget, sample.runs)
        jobs = [Job(matrix, bool(side), sample.probes) for matrix in range(len(points.kernels.functions))]
        interactions = Interactions(points, grids, blocks, side)
        return sample.error(multiply(interactions, jobs, budget - self.held_bytes, sample.places))

    def products(self, jobs: Sequence[Job], budget: int) -> list[Tensor]:
        """Each job's result, with one vector in each row. The budget includes what the design holds."""
        mirrors = self._points.kernels.mirrors
        jobs = [Job(mirrors[job.matrix], False, job.vectors) if job.is_transposed and mirrors else job for job in jobs]
        results: dict[int, Tensor] = {}
        budget -= self.held_bytes + sum(len(job.vectors) * job.vectors.itemsize for job in jobs) * self._longer
        for side in sorted({int(job.is_transposed) for job in jobs}):
            if side not in self._interactions:
                self._interactions[side] = Interactions(self._points, self._grids, self._blocks, side)
            own = {place: job for place, job in enumerate(jobs) if job.is_transposed == side}
            results.update(zip(own, multiply(self._interactions[side], list(own.values()), budget), strict=True))
        return [results[place] for place in range(len(jobs))]


def _require(fits: bool) -> None:
    if not fits:
        raise OverBudget

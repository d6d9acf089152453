"""One fixed approximation of some matrices: its trees, blocks and grids, its check, and its products."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lazyein.backends.nest import Refusal
from lazyein.farfield.blocks import Cutter
from lazyein.farfield.functions import evaluated
from lazyein.farfield.grids import Grids
from lazyein.farfield.interactions import Interactions
from lazyein.farfield.kernels import Kernels
from lazyein.farfield.points import Points
from lazyein.farfield.sample import Norms, Sample
from lazyein.formula.expr import Const, Expr

logger = logging.getLogger("lazyein")

# The checked error may be this share of the tolerance. The rest covers the luck of the sample.
MARGIN = 0.5
# After a failed check, the blocks are cut again for a smaller error, up to so many times in all.
ATTEMPTS = 3
# A pass takes at most so many columns, which bounds its tables and the number of kernels that are compiled.
MAX_COLUMNS = 16
# The bytes that a design keeps for each point besides its features, and for each node besides its coordinates.
POINT_BYTES, NODE_BYTES = 64, 24
# A column of a pass takes so many copies of the tables and of the moments.
COPIES = 3


class Job(NamedTuple):
    """The product of one of the matrices, or of its transpose, with the rows of `vectors`."""

    matrix: int
    is_transposed: bool
    vectors: Tensor


class Design:
    """Making one raises a Refusal unless it is checked to keep the tolerance, fits the budget and saves work.

    Attributes:
        pairs: How many a product visits.
        held_bytes: About what it keeps.
    """

    def __init__(self, kernels: Kernels, features: Sequence[Tensor], tol: float, budget: int) -> None:
        sizes = [len(features[coordinates[0].source.slot]) for coordinates in kernels.coordinates]
        self._own_bytes = sum(x.nbytes for x in features) * 2 + POINT_BYTES * sum(sizes[: 2 - kernels.is_square])
        _require(2 * self._own_bytes <= budget)
        self._points = points = Points(kernels, features, tol)
        samples = [Sample(points, side) for side in range(2 - kernels.is_square)]
        cutter = Cutter(points, Norms.of(samples[0], samples[-1]), budget - self._own_bytes)
        aim = tol
        for _ in range(ATTEMPTS):
            self._lay_out(cutter.blocks(aim), budget)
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
        return sample.error(self._products(Interactions(points, grids, blocks, side), jobs, budget, sample.places))

    def products(self, jobs: Sequence[Job], budget: int) -> list[Tensor]:
        """Each job's result, with one vector in each row."""
        mirrors = self._points.kernels.mirrors
        jobs = [Job(mirrors[job.matrix], False, job.vectors) if job.is_transposed and mirrors else job for job in jobs]
        results: dict[int, Tensor] = {}
        for side in {int(job.is_transposed) for job in jobs}:
            if side not in self._interactions:
                self._interactions[side] = Interactions(self._points, self._grids, self._blocks, side)
            own = {place: job for place, job in enumerate(jobs) if job.is_transposed == side}
            results.update(zip(own, self._products(self._interactions[side], list(own.values()), budget), strict=True))
        return [results[place] for place in range(len(jobs))]

    def _products(
        self, interactions: Interactions, jobs: Sequence[Job], budget: int, places: Tensor | None = None
    ) -> list[Tensor]:
        """Of jobs that go one way and have as many vectors each, at these sorted places or in the user's order."""
        each = COPIES * sum(len(self._points.kernels.terms[job.matrix]) for job in jobs)
        each *= max(grids.column_bytes for grids in (interactions.targets, interactions.sources))
        results = sum(len(job.vectors) * job.vectors.itemsize for job in jobs) * interactions.targets.tree.size
        room = budget - self.held_bytes - 2 * results * (places is None)
        step = min(room // 2 // each, MAX_COLUMNS)
        _require(step > 0)
        count = len(jobs[0].vectors)
        step = -(-count // -(-count // step))
        passes = [self._pass(interactions, jobs, slice(n, n + step), room // 2, places) for n in range(0, count, step)]
        return [parts[0] if len(parts) == 1 else torch.cat(parts) for parts in zip(*passes, strict=True)]

    def _pass(
        self, interactions: Interactions, jobs: Sequence[Job], vectors: slice, room: int, places: Tensor | None
    ) -> list[Tensor]:
        targets, sources = interactions.targets, interactions.sources
        # Each term is outer · (kernel @ (inner · vectors)). Terms that differ only in the outer factor share the rest.
        terms = [
            [
                (*(term[::-1] if job.is_transposed else term), id(job.vectors))
                for term in self._points.kernels.terms[job.matrix]
            ]
            for job in jobs
        ]
        given = {id(job.vectors): job.vectors[vectors] for job in jobs}
        wanted: dict[Expr, dict[tuple[Expr, int], None]] = {}
        for _, kernel, inner, name in (term for each in terms for term in each):
            wanted.setdefault(kernel, {})[inner, name] = None
        groups = list(dict.fromkeys(tuple(each) for each in wanted.values()))
        weights = torch.cat([self._times(inner, given[name]) for group in groups for inner, name in group])
        count, starts = len(given[id(jobs[0].vectors)]), [sum(map(len, groups[:n])) for n in range(len(groups) + 1)]
        runs = {group: range(count * starts[n], count * starts[n + 1]) for n, group in enumerate(groups)}
        sums = interactions.sums(
            sources.up(sources.tree.sorted(weights)), {k: runs[tuple(each)] for k, each in wanted.items()}, room
        )
        fields = targets.down(sums[0] if len(sums) == 1 else torch.cat(list(sums)))
        if places is None:
            fields, rows = torch.empty_like(fields).scatter_(1, targets.tree.order.expand_as(fields), fields), None
        else:
            fields, rows = fields[:, places], targets.tree.order[places]
        keys = [(kernel, *weight) for kernel, each in wanted.items() for weight in each]
        found = dict(zip(keys, fields.split(count), strict=True))
        parts = [[self._times(term[0], found[term[1:]], rows) for term in each] for each in terms]
        return [sum(each[1:], each[0]) for each in parts]

    def _times(self, factor: Expr, vectors: Tensor, rows: Tensor | None = None) -> Tensor:
        if factor is Const(1, factor.dtype):
            return vectors
        values = evaluated(factor, self._points.features)
        return vectors * (values if rows is None or not values.ndim else values[rows])


def _require(fits: bool) -> None:
    if not fits:
        raise Refusal("its tree and grids do not fit the budget")

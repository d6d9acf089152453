"""Cutting the matrices into blocks, each with the coarsest grids that keep its share of the error."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from lazyein.backends.nest import Refusal
from lazyein.farfield.errors import Judge
from lazyein.farfield.points import Points
from lazyein.farfield.sample import MIN_RUNS, Norms

# A block of two leaves may have this share of what one leaf's rows may, by the number of axes. These are fitted on 22
# formulas and clouds at an order of 8, so that the checked error comes to about a third of the tolerance.
LEAF_SHARES, FITTED_ORDER = {1: 1 / 200, 2: 1 / 120, 3: 0.7, 4: 1}, 8
# A larger block's share grows as this power of its side. Below 1, the levels' shares add up to a constant.
GROWTH = 0.5
# Errors also add up in a product with ones, as far as they do not cancel. This much of their square is counted.
COHERENCE = 0.01
# Judging a block takes as long as so many pairs, by the number of axes, and holding it so many bytes.
PAIRS_PER_JUDGEMENT, BLOCK_BYTES = {1: 10_000, 2: 10_000, 3: 20_000, 4: 20_000}, 128
# A product may visit at most this share of all pairs, and judging its blocks may take this share of their time. With
# more blocks than that, the check and a first product take about as long as the exact product.
MAX_WORK, MAX_JUDGING = 0.5, 0.1
# The check visits the blocks of some leaves, at this many times a product's cost. In a small tree that is all of them.
CHECK_COST = 2
# Each block of a tree's widest level leads to about so many more, so a hopeless walk ends before it judges that level.
FOLLOWERS = 0.5
# Blocks are judged in batches of at most this many bytes.
BATCH_BYTES = 2**27
# Both boxes of a block are split, unless one is this many times as wide.
UNEVEN = 1.3
# A larger grid is dearer to refine, so its allowance grows as this power of its size. It is 1 at this share of the
# finest grid's. This saves a fifth of the pairs at equal error.
COST_POWER, TYPICAL_SIZE = 3, 0.4

_NO_GAIN = "too few of its blocks are smooth: it oscillates, has kinks, or has too few points for their dimension"


class OverBudget(Refusal):
    def __init__(self) -> None:
        super().__init__("its tree and grids do not fit the budget")


class Cutter:
    """Walks down both trees at once, a level of blocks at a time."""

    def __init__(self, points: Points, norms: Sequence[Norms], budget: int) -> None:
        self._points, self._norms, self._budget = points, norms, budget
        self._judge = Judge(points, min(BATCH_BYTES, budget // 4))
        terms = [term for each in points.kernels.terms for term in each]
        self._lefts = {left: points.masses(left, 0) for left in {term.left for term in terms}}
        self._rights = {right: points.masses(right, 1) for right in {term.right for term in terms}}

    def blocks(self, tol: float, attempt: int) -> Tensor:
        """Each block's grids by name, of shape (2, blocks). Between the same points, each has its mirror image."""
        rows, columns = self._points.trees
        pending, found = torch.ones(2, 1, dtype=torch.int64, device=rows.device), list[Tensor]()
        everything, pairs, judged = rows.size * columns.size, 0, 0
        patience = 1 + attempt  # A cut that follows a failed check is finer, and giving up would waste the first.
        checked = min(MIN_RUNS * rows.leaf / rows.size, 1)
        affordable = MAX_JUDGING * everything / PAIRS_PER_JUDGEMENT[self._points.axes] * patience
        max_pairs = MAX_WORK * everything * min(patience / (1 + CHECK_COST * checked), 1)
        while pending.shape[1]:
            judged += pending.shape[1]
            if (pending.shape[1] + sum(each.shape[1] for each in found)) * BLOCK_BYTES > self._budget:
                raise OverBudget
            if judged + FOLLOWERS * pending.shape[1] > affordable:
                raise Refusal(_NO_GAIN)
            accepted, split = zip(
                *(self._decide(part, tol) for part in pending.split(self._judge.batch, 1)), strict=True
            )
            names, pending = torch.cat(accepted, 1), torch.cat(split, 1)
            if self._points.kernels.is_square:
                names = torch.cat([names, names[:, names[0] != names[1]].flip(0)], 1)
            found.append(names)
            if (pairs := pairs + self.pairs_in(names)) > max_pairs:
                raise Refusal(_NO_GAIN)
        return torch.cat(found, 1)

    def pairs_in(self, blocks: Tensor) -> int:
        first, second = (own.sizes.flatten()[names] for own, names in zip(self._points.grades, blocks, strict=True))
        return int((first * second).sum())

    def _decide(self, boxes: Tensor, tol: float) -> tuple[Tensor, Tensor]:
        """The names of the accepted blocks, and the parts of those that are split. The rest are negligible."""
        errors = self._judge(boxes, self._weights(boxes, tol))
        tails = errors.tails.split([len(tree.points) for tree in self._points.trees])
        grades = torch.stack([self._grade(side, boxes[side], tails[side], errors.rough <= 1) for side in range(2)])
        if self._points.kernels.is_square:  # a block on the diagonal is its own mirror image
            grades = torch.where(
                boxes[0] == boxes[1], torch.where(grades.amin(0) > 0, grades.amax(0), grades.amin(0)), grades
            )
        is_needed, is_done = ~(errors.whole <= 1), (grades >= 0).all(0)
        names = torch.stack([own * each.count for own, each in zip(boxes, self._points.grades, strict=True)]) + grades
        is_split = is_needed & ~is_done
        return names[:, is_needed & is_done], self._split(boxes[:, is_split], grades[:, is_split] < 0)

    def _grade(self, side: int, boxes: Tensor, tails: Tensor, is_smooth: Tensor) -> Tensor:
        """The coarsest that will do: 0 for a leaf's own points, and −1 if the box has to be split."""
        tree, grades = self._points.trees[side], self._points.grades[side]
        errors = tails.gather(1, grades.along_axes[:, boxes, 1:].mT).sum(0)
        sizes = grades.sizes[boxes, 1:].mT / (TYPICAL_SIZE * grades.orders[-1] ** len(tails))
        is_enough = errors <= sizes**COST_POWER
        grade = grades.count - is_enough.flip(0).cumprod(0).sum(0)
        has_grid, is_leaf = is_smooth & (grade < grades.count), boxes >= tree.first_leaf
        is_smaller = grades.sizes[boxes, grade.clamp(max=grades.count - 1)] < tree.counts[boxes]
        return torch.where(is_leaf, grade * (has_grid & is_smaller), torch.where(has_grid, grade, -1))

    def _split(self, boxes: Tensor, fails: Tensor) -> Tensor:
        trees = self._points.trees
        widths = torch.stack([tree.widths[own] for tree, own in zip(trees, boxes, strict=True)])
        splits = fails & ~(fails.flip(0) & (widths.flip(0) > UNEVEN * widths))
        halves = torch.tensor([[0, 0, 1, 1], [0, 1, 0, 1]], device=boxes.device)[:, None]
        parts = torch.where(splits[..., None], 2 * boxes[..., None] + halves, boxes[..., None])
        is_new = (splits[..., None] | (halves == 0)).all(0) & (
            trees[0].counts[parts[0]] * trees[1].counts[parts[1]] > 0
        )
        if self._points.kernels.is_square:
            is_new &= (boxes[0] != boxes[1])[:, None] | (parts[0] <= parts[1])
        return parts[:, is_new]

    def _weights(self, boxes: Tensor, tol: float) -> Tensor:
        """For each kernel and block, what turns a mean squared error into a multiple of the block's allowance."""
        (rows, columns), kernels = self._points.trees, self._points.kernels
        height, width = rows.counts[boxes[0]].double(), columns.counts[boxes[1]].double()
        axes, order = self._points.axes, self._points.grades[0].orders[-1]
        # The error at the nearest corner overstates the mean, and more so at higher orders.
        per_leaf = (
            LEAF_SHARES[axes] * (order / FITTED_ORDER) ** (2 * axes - 2) * 2 * rows.leaf / (rows.size + columns.size)
        )
        share = height * width / (rows.size * columns.size) + per_leaf * (height * width / rows.leaf**2) ** (GROWTH / 2)
        weights = {kernel: torch.zeros_like(share) for kernel in kernels.kernels}
        for terms, norms in zip(kernels.terms, self._norms, strict=True):
            sensitivity = 1 / norms.entries + COHERENCE * (width / norms.row_sums + height / norms.column_sums)
            for left, kernel, right in terms:
                weights[kernel] += (
                    self._lefts[left][boxes[0]] * self._rights[right][boxes[1]] * sensitivity
                ).nan_to_num()
        return (torch.stack(list(weights.values())) / (share * tol**2)).nan_to_num()

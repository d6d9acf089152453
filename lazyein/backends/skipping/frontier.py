"""Going down the tree over the rows level by level, for many groups of lanes at once."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

# Levels that one round goes down.
LEVELS = 2

# From some groups, and a table of boxes for each, a value for each box.
Test = Callable[[Tensor, Tensor], Tensor]


class Frontier(NamedTuple):
    """For each of some groups, distinct boxes of one level, with the needed ones first."""

    groups: Tensor
    seeds: Tensor  # the leaves that gave the standings, and so must be visited
    boxes: Tensor
    counts: Tensor  # how many are needed

    def part(self, chosen: Tensor, spare: int = 0) -> Frontier:
        counts = self.counts[chosen]
        width = max(int(counts.max()) + spare, 1)
        return Frontier(self.groups[chosen], self.seeds[chosen], self.boxes[chosen, :width], counts)


class Tree(NamedTuple):
    """Its boxes are numbered as in `Boxes`. One is real if it holds any of the first `leaves` leaves."""

    depth: int
    leaves: int

    def best_leaves(self, promise: Test, groups: Tensor, count: int) -> Tensor:
        """For each group, the leaves that are reached by keeping the most promising boxes of each round."""
        boxes, height = torch.ones_like(groups[:, :1]), self.depth
        while height and count:
            boxes, is_real, height = self._children(boxes, height)
            values = promise(groups, boxes).float().nan_to_num(math.inf).masked_fill(~is_real, -math.inf)
            boxes = boxes.gather(1, values.topk(min(count, self._real(height))).indices)
        return boxes[:, :count]

    def needed_leaves(self, needs: Test, groups: Tensor, seeds: Tensor, max_boxes: int) -> Iterator[Frontier]:
        """The groups' leaves. They come in several parts if a table would have more than `max_boxes` entries."""
        root = torch.ones_like(groups[:, :1])
        pending = [(Frontier(groups, seeds, root, root[:, 0]), self.depth)]
        while pending:
            known, height = pending.pop()
            if not height:
                yield known
            elif len(known.groups) > 1 and known.boxes.numel() << LEVELS > max_boxes:
                pending += [(known.part(half, spare=1), height) for half in known.counts.argsort().chunk(2)]
            else:
                pending.append(self._step(needs, known, height))

    def _step(self, needs: Test, known: Frontier, height: int) -> tuple[Frontier, int]:
        boxes, is_real, below = self._children(known.boxes, height)
        is_needed = needs(known.groups, boxes)
        for seed in known.seeds.unbind(1):
            is_needed |= boxes == (seed >> below)[:, None]
        parents = torch.arange(boxes.shape[1], device=boxes.device) >> (height - below)
        is_needed &= is_real & (parents < known.counts[:, None])
        counts, order = is_needed.sum(1), (is_needed.byte() + is_real).argsort(dim=1, descending=True, stable=True)
        # One box may lack some children. With a spare one, there are enough real boxes to fill up any list.
        width = min(int(counts.max()) + 1, self._real(below))
        return known._replace(boxes=boxes.gather(1, order[:, :width]), counts=counts), below

    def _children(self, boxes: Tensor, height: int) -> tuple[Tensor, Tensor, int]:
        """The boxes one round further down, whether each is real, and their height above the leaves."""
        levels = min(LEVELS, height)
        children = ((boxes << levels)[..., None] + torch.arange(1 << levels, device=boxes.device)).flatten(1)
        return children, children << (height - levels) < (1 << self.depth) + self.leaves, height - levels

    def _real(self, height: int) -> int:
        return -(-self.leaves >> height)

"""The ladder of grids that a box can have, from coarse to fine. Each block takes the coarsest that will do."""

from __future__ import annotations

import math

import torch

from lazyein.farfield.tree import Tree

# By the number of axes: the finest order at a tolerance of 1, and what each digit adds. From timings of 1 / r, e⁻ʳ
# and Gaussians, which are flat within two orders of these.
TOP_ORDERS = {1: (6, 2), 2: (4.5, 1.15), 3: (2.4, 1.15), 4: (2, 1)}
# A leaf has about this share of the finest grid's nodes, within these limits.
LEAF_SHARE, MIN_LEAF, MAX_LEAF = 0.6, 128, 1024
# Each grid has about this many times the nodes of the one before.
STEP = 1.35
# Along the longest axis, each order gains about this factor. An axis that is w times as long gains 1 / w times more.
CONVERGENCE = 5


def top_order(axes: int, tol: float) -> int:
    start, slope = TOP_ORDERS[axes]
    return round(start - slope * math.log10(tol))


def leaf_size(axes: int, order: int) -> int:
    return min(max(2 ** round(math.log2(LEAF_SHARE * order**axes)), MIN_LEAF), MAX_LEAF)


class Grades:
    """Grade 0 is a box's own points.

    Attributes:
        orders: For each grade, the nodes along a box's longest axis.
        along_axes: The nodes along each axis, of shape (axes, boxes, grades).
        sizes: Their product, of shape (boxes, grades).
    """

    def __init__(self, tree: Tree, top: int) -> None:
        self.orders = [top]
        while self.orders[0] > 1:
            self.orders.insert(0, min(round(self.orders[0] / STEP ** (1 / len(tree.points))), self.orders[0] - 1))
        self.orders.insert(0, 0)
        self.count = len(self.orders)
        lengths = tree.radii * tree.scales
        share = math.log(CONVERGENCE) / torch.log(CONVERGENCE * lengths.amax(0) / lengths)
        orders = torch.tensor(self.orders, device=tree.device)
        self.along_axes = (share.nan_to_num(0)[..., None] * orders + 0.75).long().clamp(min=1)
        self.sizes = self.along_axes.prod(0)
        self.sizes[:, 0] = tree.counts

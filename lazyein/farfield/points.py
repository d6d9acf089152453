"""The two sides of some matrices, as points in trees."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from lazyein.farfield.functions import SIDES, evaluated, features_in, is_pairwise
from lazyein.farfield.grades import Grades, leaf_size, top_order
from lazyein.farfield.kernels import Kernels
from lazyein.farfield.tree import Tree
from lazyein.formula.expr import Apply, Expr, Read
from lazyein.formula.walk import postorder

# The scale of an axis is found on so many points.
SAMPLED_POINTS = 256


class Points:
    """Where both sides are the same points, they share their tree.

    Attributes:
        axes: How many coordinates a point has, on the side with more.
        trees, grades: Those of the rows, and of the columns.
        labels: For each test of labels, the rows' and the columns' as small integers that are not negative.
    """

    def __init__(self, kernels: Kernels, features: Sequence[Tensor], tol: float) -> None:
        self.kernels, self.features = kernels, features
        self.axes = max(map(len, kernels.coordinates))
        top = top_order(self.axes, tol)
        self.trees, self.grades = [], []
        for coordinates in kernels.coordinates[: 1 if kernels.is_square else 2]:
            values = [features[node.source.slot] for node in coordinates]
            self.trees.append(Tree(values, list(map(self._scale, coordinates)), leaf_size(self.axes, top), top))
            self.grades.append(Grades(self.trees[-1], top))
        if kernels.is_square:
            self.trees, self.grades = self.trees * 2, self.grades * 2
        self.labels = {node: _numbered(*(self._values(arg) for arg in node.args)) for node in kernels.labels}

    def _values(self, node: Expr) -> Tensor:
        return evaluated(node, self.features)

    def _scale(self, coordinate: Read) -> float:
        """How far the difference that a coordinate enters moves with it, as 1 / scale does in (x − y) / scale."""
        nodes = [node for node in postorder(self.kernels.far) if isinstance(node, Apply) and is_pairwise(node)]
        for difference in (node for node in nodes if node.op == "sub"):
            for part in difference.args:
                if features_in([part], coordinate.free[0]) == [coordinate] and not is_pairwise(part):
                    scaled = [node for node in nodes if node.op in ("mul", "div") and _scales(node, difference)]
                    key = (
                        scaled[0].with_args([part if x is difference else x for x in scaled[0].args])
                        if scaled
                        else part
                    )
                    ratio = float(_spread(self._values(key)) / _spread(self._values(coordinate)))
                    return ratio if 0 < ratio < torch.inf else 1.0
        return 1.0

    def partners(self, label: Expr) -> tuple[Tensor, Tensor]:
        """For each box of rows, the box of the columns that share a label with one of them, as its lows and highs."""
        rows, columns = self.trees
        of_rows, of_columns = (
            tree.sorted(own).long() for tree, own in zip(self.trees, self.labels[label], strict=True)
        )
        count, ends = int(max(of_rows.max(), of_columns.max())) + 1, []
        for name, empty in (("amin", torch.inf), ("amax", -torch.inf)):
            by_label = columns.points.new_full((len(columns.points), count), empty)
            by_label.scatter_reduce_(1, of_columns.expand_as(columns.points), columns.points, name)
            ends.append(rows.folded(by_label.gather(1, of_rows.expand(len(by_label), -1)), getattr(torch, name)))
        return ends[0], ends[1]

    def masses(self, factor: Expr, side: int) -> Tensor:
        """The sum of a one-sided factor's squares over each box."""
        tree, values = self.trees[side], self._values(factor).double().square()
        return tree.folded(tree.sorted(values), torch.sum) if SIDES[side] in factor.free else tree.counts * values


def _scales(node: Apply, difference: Expr) -> bool:
    a, b = node.args
    return (a is difference and not b.free) or (b is difference and not a.free and node.op == "mul")


def _spread(values: Tensor) -> Tensor:
    sample = values[:: max(len(values) // SAMPLED_POINTS, 1)].double()
    return sample.max() - sample.min()


def _numbered(rows: Tensor, columns: Tensor) -> tuple[Tensor, ...]:
    both = torch.cat([rows, columns]).long()
    if not 0 <= int(both.min()) <= int(both.max()) < len(both):
        both = both.unique(return_inverse=True)[1]
    return both.int().split([len(rows), len(columns)])

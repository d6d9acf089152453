"""The grids of nodes that stand for the points of boxes, and the way of weights onto them and of results back.

Weights go up the tree as Chebyshev moments, which a parent takes from its children without error. A box turns its
moments into weights on each of its grids. Results go down by the transposes of the same steps.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lazyein._progress import meanwhile
from lazyein.farfield import chebyshev
from lazyein.farfield.grades import Grades
from lazyein.farfield.tree import Tree

# Points enter the moments in cells of at most so many, so that a cell's polynomials stay in the cache...
MAX_CELL = 1024
# ...and so many numbers are worked on at once, if the budget has so many bytes for each.
MAX_CHUNK, BYTES_PER_CHUNK = 2**19, 256
# Grids are worked on in groups that fill a chunk with this many columns.
TYPICAL_COLUMNS = 2


class _Grade(NamedTuple):
    places: Tensor  # of its boxes among the moments
    matrices: Tensor  # from moments to weights, for each axis and box
    kept: Tensor  # the nodes that exist, among all the boxes' full grids


class Grids:
    """A table of the points, followed by the nodes of these grids.

    Args:
        names: Box · grades + grade for each grid, where grade 0 stands for a leaf's own points.
        rows: If only some points' results are wanted, their starts and stops, with at most one run in a leaf.

    Attributes:
        coordinates: The table, of shape (axes, size).
    """

    def __init__(
        self, tree: Tree, grades: Grades, names: Tensor, dtype: torch.dtype, budget: int, rows: Tensor | None = None
    ) -> None:
        self.tree, self._dtype, self._chunk = tree, dtype, min(MAX_CHUNK, budget // BYTES_PER_CHUNK)
        leaves = None if rows is None else rows[0] // tree.leaf + tree.first_leaf
        boxes, own = names // grades.count, names % grades.count
        self._order = grades.orders[int(own.max())] if len(names) else 0
        deepest = int(torch.where(own > 0, tree.levels[boxes], 0).max()) if len(names) else 0
        self._climb(min(max(deepest, tree.depth - (MAX_CELL // tree.leaf).bit_length() + 1), tree.depth), leaves)
        self._starts = torch.zeros(2 * tree.first_leaf * grades.count, dtype=torch.int64, device=tree.device)
        self._counts = grades.sizes.flatten().clone()
        self._starts[:: grades.count] = tree.starts
        if rows is not None and leaves is not None:
            self._starts[leaves * grades.count], self._counts[leaves * grades.count] = rows[0], rows[1] - rows[0]
        self._grades: list[_Grade] = []
        tables = [tree.points]
        for grade in own[own > 0].unique().tolist():
            chosen = names[own == grade]
            counts = self._counts[chosen]
            self._starts[chosen] = sum(table.shape[1] for table in tables) + counts.cumsum(0) - counts
            step = max(self._chunk // (TYPICAL_COLUMNS * grades.orders[grade] ** len(tree.points)), 1)
            tables += [self._lay_out(part // grades.count, grades, grade) for part in meanwhile(chosen.split(step))]
        self.coordinates = torch.cat(tables, 1)
        self.size = self.coordinates.shape[1]
        self.column_bytes = (self.size + len(self._boxes) * self._order ** len(tree.points)) * dtype.itemsize

    def runs(self, names: Tensor) -> Tensor:
        """Where these grids start and stop in the table."""
        return torch.stack([self._starts[names], self._starts[names] + self._counts[names]])

    def _climb(self, level: int, leaves: Tensor | None) -> None:
        """List the cells of this level and all their ancestors, with the matrices from each to its parent."""
        tree = self.tree
        self._cell = tree.leaf << (tree.depth - level)
        every = torch.arange(-(-tree.size // self._cell), device=tree.device) + (1 << level)
        self._levels = [every if leaves is None else (leaves >> (tree.depth - level)).unique()]
        for _ in range(level):
            self._levels.insert(0, (self._levels[0] >> 1).unique_consecutive())
        self._boxes = boxes = torch.cat(self._levels)
        self._parents = torch.searchsorted(boxes, boxes >> 1)
        order, parents = max(self._order, 1), boxes[self._parents]
        own = tree.centres[:, boxes, None] + tree.radii[:, boxes, None] * chebyshev.nodes(order, tree.device)
        values = chebyshev.polynomials(tree.local(own, parents), order)
        self._shifts = (values @ chebyshev.transform(order, tree.device).mT).tril().to(self._dtype)

    def _lay_out(self, boxes: Tensor, grades: Grades, grade: int) -> Tensor:
        """The nodes of these boxes' grids. They are interpolated where rounding has put them, which loses no digits."""
        tree, order, counts = self.tree, grades.orders[grade], grades.along_axes[:, boxes, grade]
        exact = tree.centres[:, boxes, None] + tree.radii[:, boxes, None] * chebyshev.nodes_of(counts, order)
        nodes = exact.to(tree.node_type).to(tree.points.dtype)
        exists = torch.arange(order, device=tree.device) < counts[..., None]
        is_used = exists[..., None] & exists[..., None, :]
        identity = torch.eye(order, dtype=torch.float64, device=tree.device)
        values = torch.where(is_used, chebyshev.polynomials(tree.local(nodes, boxes), order), identity)
        matrices = (torch.linalg.inv_ex(values).inverse * is_used).to(self._dtype)
        kept = _spread(exists).all(0).flatten().nonzero()[:, 0]
        self._grades.append(_Grade(torch.searchsorted(self._boxes, boxes), matrices, kept))
        return _spread(nodes).flatten(1).gather(1, kept.expand(len(nodes), -1))

    def up(self, weights: Tensor) -> Tensor:
        """The weights of the whole table, from those of the sorted points. Each row is one column of a product."""
        if not self._grades:
            return weights
        columns, axes = len(weights), len(self.coordinates)
        moments = weights.new_zeros(len(self._boxes), columns, self._order**axes)
        cells, own = self.tree.in_cells(weights, self._cell, False), moments[-len(self._levels[-1]) :]
        for part, chosen, first, others in self._cells(columns):
            weighted = cells[:, chosen].transpose(0, 1)[:, :, None] * first[:, None]
            own[part] = (weighted.flatten(1, 2) @ others.mT).view(-1, *own.shape[1:])
        for part in reversed(list(self._runs(columns))):
            moments.index_add_(0, self._parents[part], chebyshev.along_axes(self._shifts[:, part], moments[part]))
        table = weights.new_empty(columns, self.size)
        table[:, : self.tree.size] = weights
        for (places, matrices, kept), nodes in meanwhile(zip(self._grades, self._parts_of(table), strict=True)):
            full = chebyshev.along_axes(matrices, self._lowest(moments, matrices)[places])
            torch.gather(full.transpose(0, 1).flatten(1), 1, kept.expand_as(nodes), out=nodes)
        return table

    def _parts_of(self, table: Tensor) -> Sequence[Tensor]:
        return table[:, self.tree.size :].split([len(grade.kept) for grade in self._grades], 1)

    def down(self, table: Tensor) -> Tensor:
        """The results at the sorted points, from those of the whole table."""
        tree, columns, axes = self.tree, len(table), len(self.coordinates)
        results = table[:, : tree.size]
        if not self._grades:
            return results
        series = table.new_zeros(len(self._boxes), columns, self._order**axes)
        for (places, matrices, kept), part in meanwhile(zip(self._grades, self._parts_of(table), strict=True)):
            shape = [matrices.shape[-1]] * axes
            full = part.new_zeros(columns, len(places) * shape[0] ** axes).scatter_(1, kept.expand_as(part), part)
            own = chebyshev.along_axes(matrices.mT, full.view(columns, len(places), -1).transpose(0, 1))
            self._lowest(series, matrices)[places] += own.unflatten(2, shape)
        for run in self._runs(columns):
            series[run] += chebyshev.along_axes(self._shifts[:, run].mT, series[self._parents[run]])
        cells, own = tree.in_cells(results, self._cell, False), series[-len(self._levels[-1]) :]
        for run, chosen, first, others in self._cells(columns):
            values = own[run].view(-1, columns * self._order, others.shape[1]) @ others
            cells[:, chosen] += (values.unflatten(1, (columns, -1)) * first[:, None]).sum(2).transpose(0, 1)
        return cells.flatten(1)[:, : tree.size]

    def _lowest(self, moments: Tensor, matrices: Tensor) -> Tensor:
        """A view of the moments that a grid with these matrices has, with an axis for each of the box's."""
        axes, order = len(matrices), matrices.shape[-1]
        return moments.unflatten(2, [self._order] * axes)[..., *[slice(order)] * axes]

    def _runs(self, columns: int) -> Iterator[slice]:
        """The boxes below the root, parents first, in runs within one level."""
        start, step = 1, max(self._chunk // (columns * self._order ** len(self.coordinates)), 1)
        for level in self._levels[1:]:
            stop = start + len(level)
            yield from (slice(first, min(first + step, stop)) for first in range(start, stop, step))
            start = stop

    def _cells(self, columns: int) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
        """Runs of the lowest boxes, their numbers within the level, and the polynomials at their points.

        Those come as the first axis's, and the products of the others', each of shape (boxes, polynomials, points).
        """
        tree, boxes, order = self.tree, self._levels[-1], self._order
        points = tree.in_cells(tree.points, self._cell, True)
        step = max(self._chunk // (self._cell * max(columns * order, order ** (len(points) - 1))), 1)
        for start in meanwhile(range(0, len(boxes), step)):
            part = slice(start, start + step)
            chosen = boxes[part] - (1 << len(self._levels) - 1)
            first, *rest = chebyshev.polynomials(tree.local(points[:, chosen], boxes[part]).to(self._dtype), order)
            others = rest.pop() if rest else first[:, :1]
            while rest:
                others = (rest.pop()[:, :, None] * others[:, None]).flatten(1, 2)
            yield part, chosen, first, others


def _spread(values: Tensor) -> Tensor:
    """Values of shape (axes, boxes, order), each repeated along the other axes of its grid."""
    axes, boxes, order = values.shape
    shaped = (
        each.reshape(boxes, *[order if axis == own else 1 for axis in range(axes)]) for own, each in enumerate(values)
    )
    return torch.stack([each.expand(boxes, *[order] * axes) for each in shaped])

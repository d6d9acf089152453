"""A k-d tree over one side's points, with the box of each cell."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lazyein.backends.skipping.order import split as split_by_torch
from lazyein.backends.sorting import rising_order
from lazyein.backends.strategies import HAS_LLVM

# A box has at least this many roundings across, times the square of the order, so that no two nodes round alike.
MIN_ROUNDINGS = 1 / 4
# The bulk of the points is what remains of a sample without this share at each end of each axis.
SAMPLED_POINTS, OUTLIERS = 1024, 0.03
# A box's middle is the median of so many of its points.
MEDIAN_OF = 15


class Tree:
    """Boxes are numbered as in a heap: box b holds 2 b and 2 b + 1, and the root is 1.

    Args:
        coordinates: A vector for each axis.
        scales: What the formula multiplies each axis by, so that cells come out about as long as wide.
        top_order: The most nodes that a box will have along an axis.

    Attributes:
        order: The user's index of each sorted point.
        points: The sorted points, of shape (axes, n).
        starts, counts: Each box's run of those. A box past the last point is empty.
        lows, highs: The ends of its points, of shape (axes, boxes).
        centres, radii: The same in float64, for the box that its grids fill.
        middles: Where most of its points are.
    """

    def __init__(self, coordinates: Sequence[Tensor], scales: Sequence[float], leaf: int, top_order: int) -> None:
        points = torch.stack(list(coordinates))
        self.size, self.leaf, self.device = points.shape[1], leaf, points.device
        self.depth = (-(-self.size // leaf) - 1).bit_length()
        self.first_leaf = 1 << self.depth
        self.scales = torch.tensor(scales, dtype=torch.float64, device=self.device)[:, None]
        self.order = _with_outliers_last(
            points if len(set(scales)) == 1 else points * self.scales.to(points.dtype), leaf
        )
        self.points = self.sorted(points)
        self.node_type = min((each.dtype for each in coordinates), key=lambda dtype: dtype.itemsize)

        boxes = torch.arange(2 * self.first_leaf, device=self.device).clamp(min=1)
        self.levels = torch.frexp(boxes.double()).exponent.long() - 1
        lengths = leaf << (self.depth - self.levels)
        self.starts = (boxes - (1 << self.levels)) * lengths
        self.counts = torch.minimum(self.size - self.starts, lengths).clamp(min=0)
        self.lows, self.highs = (self.folded(self.points, extreme) for extreme in (torch.amin, torch.amax))
        low, high = self.lows.double(), self.highs.double()
        self.centres, radii = low / 2 + high / 2, high / 2 - low / 2
        least = self.centres.abs() * (torch.finfo(self.node_type).eps * MIN_ROUNDINGS * top_order**2)
        self.radii = torch.where(radii > 0, torch.maximum(radii, least), 0)
        shares = (torch.arange(MEDIAN_OF, device=self.device) + 0.5) / MEDIAN_OF
        places = (self.starts[:, None] + (self.counts[:, None] * shares).long()).clamp(max=self.size - 1)
        self.middles = self.points[:, places].median(-1).values.double()
        self.widths = (self.radii * self.scales).norm(dim=0)

    def sorted(self, values: Tensor) -> Tensor:
        """Values for each point, along the last axis, in the tree's order."""
        return values.gather(-1, self.order.expand_as(values))

    def in_cells(self, values: Tensor, length: int, repeats: bool) -> Tensor:
        """Sorted values, of shape (…, cells, length). The last cell is filled with its last value, or with zeros."""
        if missing := -self.size % length:
            filling = values[..., -1:] if repeats else torch.zeros_like(values[..., -1:])
            values = torch.cat([values, filling.expand(*values.shape[:-1], missing)], -1)
        return values.unflatten(-1, (-1, length))

    def folded(self, values: Tensor, reduction: Callable[..., Tensor]) -> Tensor:
        """The sum, least or greatest of sorted values over each box."""
        is_sum = reduction is torch.sum
        leaves = reduction(self.in_cells(values, self.leaf, not is_sum), -1)
        heap = leaves.new_empty((*leaves.shape[:-1], 2 * self.first_leaf))
        heap[:] = 0 if is_sum else leaves[..., -1:]
        heap[..., self.first_leaf : self.first_leaf + leaves.shape[-1]] = leaves
        for level in reversed(range(self.depth)):
            heap[..., 1 << level : 2 << level] = reduction(
                heap[..., 2 << level : 4 << level].unflatten(-1, (-1, 2)), -1
            )
        return heap

    def local(self, values: Tensor, boxes: Tensor) -> Tensor:
        """Coordinates of shape (axes, boxes, …) in the boxes' own frames, from −1 to 1."""
        centres, radii = (each[:, boxes, None] for each in (self.centres, self.radii))
        return (values - centres) * torch.where(radii > 0, 1 / radii, 0)


def _with_outliers_last(points: Tensor, leaf: int) -> Tensor:
    """Among the others, each outlier would stretch a leaf so far that nothing near that leaf counted as smooth."""
    sample = points[:, :: max(points.shape[1] // SAMPLED_POINTS, 1)].sort().values
    low, high = sample[:, int(OUTLIERS * sample.shape[1]), None], sample[:, -1 - int(OUTLIERS * sample.shape[1]), None]
    margin = (high - low).max()
    is_outside = ((points < low - margin) | (points > high + margin)).any(0)
    if len(points) == 1 or not bool(is_outside.any()):
        return _order(points, leaf)
    groups = (mask.nonzero()[:, 0] for mask in (~is_outside, is_outside))
    return torch.cat([group[_order(points[:, group], leaf)] for group in groups])


def _order(points: Tensor, leaf: int) -> Tensor:
    if len(points) == 1:
        return rising_order(points[0])
    if not (points.is_cpu and HAS_LLVM):
        return split_by_torch(points[None], leaf)[0]
    from lazyein.backends.llvm.ordering import split

    return split(points[None], torch.get_num_threads(), leaf)[0]

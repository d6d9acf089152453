"""Lower bounds on kᵀ A⁻¹ k, from the part of a positive definite A that lies near each k."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from lazyein._options import current_options
from lazyein._progress import converging
from lazyein.lazy import LazyTensor
from lazyein.linalg.derivatives import may_vary, undifferentiated
from lazyein.linalg.neighbours import (
    BLOCK_ENTRY_BYTES,
    batch_height,
    blocks_of,
    coarse_first,
    factorised,
    nearest,
    nearness,
)
from lazyein.runtime.memory import current_budget

# Each layer of A's rows is this many times sparser than the one before, down to at most so many rows. For a point in
# a gap of the data, the nearest rows alone all lie on one side. A thinning of 8 left errors up to twice as large.
THINNING, LAST_LAYER = 4, 128
# So many points share one block if their neighbours together are at most so many times those of one.
SHARING = ((128, 3), (16, 2), (1, 1))
# For each neighbour of a point: its place and its score, and the copies that sorting makes.
NEIGHBOUR_BYTES = 64
# One block of more rows takes a second.
MAX_BLOCK = 4096
# Ranking so many stored scores takes less time than planning a search of each layer.
STORED_SCORES = 2**23


class LocalQuadratics:
    """Each row k of `cross` takes its nearest rows of A from each of a few disjoint layers."""

    def __init__(self, A: LazyTensor, cross: LazyTensor) -> None:
        self.A, self.cross = A, cross
        self.layers: list[Tensor] = []
        with undifferentiated():
            diagonal = A.diag()
            self.near, rest = nearness(cross, diagonal, like=A), coarse_first(nearness(A, diagonal))
        while len(rest) > LAST_LAYER:
            self.layers.append(rest[len(rest) // THINNING :])
            rest = rest[: len(rest) // THINNING]
        self.layers.append(rest)

    def size(self, count: int) -> int:
        """A point's neighbours, if it takes `count` from each layer."""
        return sum(min(count, len(layer)) for layer in self.layers)

    def fits(self, rows: int) -> bool:
        return rows <= MAX_BLOCK and 2 * BLOCK_ENTRY_BYTES * rows**2 <= current_budget(self.A.device)

    def bounds(self, points: Tensor, count: int) -> Tensor:
        """For these rows of `cross`, in float64. A block that is not positive definite gives NaN."""
        height = max(current_budget(points.device) // (2 * NEIGHBOUR_BYTES * self.size(count)), 1)
        found = points.new_zeros(len(self.cross), dtype=torch.float64)
        with converging("bounding variances", current_options().progress) as reach:
            done = 0
            for part in points.split(height):
                for members, rows in self._groups(part, count):
                    found.index_put_((members,), self._bounds(members, rows))
                    reach((done := done + members.numel()) / len(points))
        return found[points]

    def _groups(self, points: Tensor, count: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Batches of groups of points, and each group's rows of A, which may end in repeats."""
        near: LazyTensor | Tensor = self.near[points]
        if near.numel() <= min(STORED_SCORES, current_budget(points.device) // NEIGHBOUR_BYTES):
            near = self.near[points].evaluate()
        layers = [layer[nearest(near[:, layer], min(count, len(layer)))] for layer in self.layers]
        pending = torch.arange(len(points), device=points.device)
        for layer in layers:  # Points with the same nearest rows come together, by the sparsest layer first.
            pending = pending[layer[pending, 0].argsort(stable=True)]
        neighbours = torch.cat(layers, 1)
        for members, ratio in SHARING:
            width = min(ratio * neighbours.shape[1], len(self.A))
            if len(pending) and (members == 1 or self.fits(width)):
                whole = len(pending) - len(pending) % members
                groups = pending[:whole].view(-1, members)
                rows, is_small = _unions(neighbours[groups].flatten(1), width)
                pending, height = (
                    torch.cat([groups[~is_small].flatten(), pending[whole:]]),
                    batch_height(width, near.device),
                )
                if is_small.any():
                    yield from zip(points[groups[is_small]].split(height), rows[is_small].split(height), strict=True)

    def _bounds(self, members: Tensor, rows: Tensor) -> Tensor:
        is_used = torch.ones_like(rows, dtype=torch.bool)
        is_used[:, 1:] = rows[:, 1:] != rows[:, :-1]
        with undifferentiated():
            lower, is_failed = factorised(blocks_of(self.A, rows), is_used)
        k = self.cross[members[:, None, :], rows[:, :, None]].evaluate().double() * is_used[:, :, None]
        half = torch.linalg.solve_triangular(lower, k.detach(), upper=False)
        found = half.square().sum(-2).masked_fill(is_failed[:, None], torch.nan)
        if not may_vary(self.cross):
            return found
        weights = torch.linalg.solve_triangular(lower.mT, half, upper=True)  # so that autograd keeps no factors
        return found + 2 * (weights * (k - k.detach())).sum(-2)


def _unions(rows: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """The distinct numbers of each row in order, the last repeated up to `width`, and which rows have no more."""
    rows = rows.sort().values
    places = torch.nn.functional.pad(rows.diff() > 0, (1, 0)).cumsum(1)
    distinct = rows[:, -1:].repeat(1, width).scatter_(1, places.clamp(max=width - 1), rows)
    return distinct, places[:, -1] < width

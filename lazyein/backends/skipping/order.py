"""The order of a k-d tree: every aligned run of a power of two of the points is one cell."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from lazyein._progress import tracked
from lazyein.backends.sorting import ranks, rising_order

# Cells are split down to this many points: the narrowest vector of lanes that a search uses.
CELL = 16
# A cell is split along the axis in which so many of its points spread the most.
SAMPLED_POINTS = 16
# The orders that one scope keeps. A solver's products need one or two.
MAX_KEPT = 4

Orders = list[tuple[Tensor, Tensor | None]]
Split = Callable[[Tensor], Tensor]


class _State(threading.local):
    kept: Orders | None = None


_state = _State()


@contextmanager
def keeping_orders(kept: Orders | None = None) -> Iterator[None]:
    """Within this scope, points that come again are not ordered again. An outer scope serves for the inner ones.

    An order is kept with a copy of its points, and compared with the new ones, so it never outlives a change.
    """
    previous = _state.kept
    if previous is None:
        _state.kept = [] if kept is None else kept
    try:
        yield
    finally:
        _state.kept = previous


def kept_orders() -> Orders | None:
    return _state.kept


def order_of(points: Tensor, split: Split) -> tuple[Tensor | None, bool]:
    """The order of points of shape (batch, axes, n), or None if they are in it. Also whether it had to be found."""
    kept = [] if _state.kept is None else _state.kept
    for other, order in kept:
        if (other.dtype, other.device) == (points.dtype, points.device) and torch.equal(other, points):
            return order, False
    order = _sorted(points[:, 0]) if points.shape[1] == 1 else split(points)
    kept[:] = [*kept[1 - MAX_KEPT :], (points, order)]
    return order, True


def points_from(coordinates: Sequence[Tensor], labels: Sequence[Tensor]) -> Tensor:
    """New, finite points from groups of features, each of shape (batch, axes, n).

    Nothing tells how the units of two groups compare, so they get equal spreads. Labels come before all of them.
    """
    wide = torch.float64 if any(x.dtype != torch.float32 for x in (*coordinates, *labels)) else torch.float32
    groups = [_finite(x.to(wide)) for x in coordinates]
    if len(groups) > 1 or labels:
        groups = [_standardised(x) for x in groups]
    if not labels:
        return groups[0] if len(groups) == 1 else torch.cat(groups, 1)
    names = torch.cat([x.double().nan_to_num() for x in labels], 1)
    if names.shape[1] == 1 and not groups:
        return names
    rank = ranks(names[:, 0])
    for name in names.unbind(1)[1:]:
        rank = ranks(rank * name.numel() + ranks(name))
    points = torch.cat(groups, 1).double() if groups else torch.zeros_like(names[:, :1])
    points[:, 0] += rank * (4.0 * _FURTHEST)
    return points


# Standardised points are clipped to this.
_FURTHEST = 64


def _finite(x: Tensor) -> Tensor:
    """No box that holds a NaN can be skipped, so such points go into one corner together."""
    if bool(x.sum().isfinite()):
        return x
    return x.masked_fill(~x.isfinite().all(1, keepdim=True), torch.finfo(x.dtype).max)


def _standardised(x: Tensor) -> Tensor:
    sample = x[..., :: max(x.shape[-1] // 256, 1)].double().sort(-1).values
    low, middle, high = (sample[..., sample.shape[-1] * tenth // 10, None] for tenth in (1, 5, 9))
    spread = (high - low).amax(1, keepdim=True)
    return ((x - middle) / torch.where(spread > 0, spread, 1)).nan_to_num().clamp(-_FURTHEST, _FURTHEST)


def _sorted(values: Tensor) -> Tensor | None:
    return None if bool((values[:, 1:] >= values[:, :-1]).all()) else rising_order(values)


def split(points: Tensor, cell: int = CELL) -> Tensor:
    """The order of finite points, found level by level, down to cells of this size.

    Each point's number replaces the lowest bits of its coordinates, so that one array is partitioned, not two.
    """
    batch, axes, count = points.shape
    numbers, mask = torch.arange(count, device=points.device), (1 << (count - 1).bit_length()) - 1
    tagged = points.to(torch.float64, memory_format=torch.contiguous_format, copy=True).view(torch.int64)
    tagged = tagged.bitwise_and_(~mask).bitwise_or_(numbers).view(torch.float64)
    order, values = numbers.repeat(batch, 1), tagged.new_empty(batch, count)
    for level in tracked(range((count - 1).bit_length(), cell.bit_length() - 1, -1)):
        size = 1 << level
        whole = count - count % size
        runs = [(slice(whole), size), *([(slice(whole, None), count - whole)] if count - whole > size // 2 else [])]
        for part, length in runs if whole else runs[1:]:
            cells, keys = (x[:, part].unflatten(1, (-1, length)) for x in (order, values))
            cells += _widest_axes(tagged, cells)[..., None] * count
            torch.gather(tagged.view(batch, axes * count), 1, order[:, part], out=values[:, part])
            _partition(keys, size // 2)
            torch.bitwise_and(keys.view(torch.int64), mask, out=cells)
    return order


def _widest_axes(points: Tensor, cells: Tensor) -> Tensor:
    sample = cells[..., :: cells.shape[-1] // SAMPLED_POINTS][..., :SAMPLED_POINTS].mT
    picked = points.gather(2, sample.flatten(1)[:, None].expand(-1, points.shape[1], -1)).unflatten(2, sample.shape[1:])
    return (picked.amax(2) - picked.amin(2)).max(1).indices


def _partition(values: Tensor, middle: int) -> None:
    """Put the `middle` lowest values of each row first. Torch can only sort, which takes ten times as long on a CPU."""
    if values.device.type == "cpu":
        values.numpy().partition(middle)
    else:
        values.copy_(values.sort().values)

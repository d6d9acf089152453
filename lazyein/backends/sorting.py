"""Sorting and reordering long tensors on a CPU, in pieces between which Python notices Ctrl-C."""

from __future__ import annotations

from itertools import product

import torch
from torch import Tensor

from lazyein._progress import meanwhile

# One thread sorts so many values in about 0.3 s, and gathers a few numbers from so many places in less.
# Parting values adds half to the time of their sort, so up to twice as many are sorted whole.
PIECE = 2**21
# The values that part one piece from the next come from a sample of so many for each piece.
SAMPLED = 64


def gathered(tensor: Tensor, axis: int, places: Tensor) -> Tensor:
    """As `index_select`, for a tensor that carries no derivatives."""
    if len(places) <= PIECE or not tensor.is_cpu:
        return tensor.index_select(axis, places)
    result = tensor.new_empty(*tensor.shape[:axis], len(places), *tensor.shape[axis + 1 :])
    for row in product(*map(range, tensor.shape[:axis])):  # Torch is slow to fill a part that is not contiguous.
        for part, own in meanwhile(zip(result[row].split(PIECE), places.split(PIECE), strict=True)):
            torch.index_select(tensor[row], 0, own, out=part)
    return result


def rising_order(values: Tensor) -> Tensor:
    """As a stable `argsort` along the last axis, for values without NaN."""
    if values.shape[-1] <= 2 * PIECE or not values.is_cpu:
        return values.argsort(stable=True)
    if values.ndim > 1:
        return torch.stack([rising_order(row) for row in values])
    sample = values[:: max(PIECE // SAMPLED, 1)].sort().values
    edges = sample[SAMPLED::SAMPLED].contiguous()
    pieces = torch.bucketize(values.contiguous(), edges, out_int32=True)
    places = ((pieces == piece).nonzero()[:, 0] for piece in meanwhile(range(len(edges) + 1)))
    return torch.cat([own[values[own].argsort(stable=True)] for own in places])


def ranks(values: Tensor) -> Tensor:
    """For each value, how many distinct ones are lower."""
    if values.numel() <= 2 * PIECE or not values.is_cpu:
        return values.unique(return_inverse=True)[1]
    order = rising_order(values.flatten())
    rising = gathered(values.flatten(), 0, order)
    counts = torch.nn.functional.pad(rising[1:] > rising[:-1], (1, 0)).cumsum(0)
    return torch.empty_like(order).scatter_(0, order, counts).view(values.shape)

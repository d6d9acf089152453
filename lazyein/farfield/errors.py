"""What interpolation would get wrong in a block, for each order along each axis of its two boxes.

Each kernel is sampled along lines that cross a box in one axis, and the Chebyshev coefficients beyond an order give
that order's error. Intervals add what no sample may show. It is all done in float64, so that rounding adds nothing.
"""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from lazyein.backends.tiled.program import TorchProgram
from lazyein.farfield import chebyshev
from lazyein.farfield.functions import SIDES, computed, in_float64
from lazyein.farfield.kernels import Kernels
from lazyein.farfield.points import Points
from lazyein.farfield.roughness import Roughness, expanded
from lazyein.formula.expr import FALSE, Array, Const, Expr, Program, Read, Source, Var, where
from lazyein.formula.intervals import Bounds, between
from lazyein.formula.intervals.interval import anything
from lazyein.formula.walk import replace

# A line has so many more samples than the finest grid, since a symmetric kernel has no odd coefficients.
EXTRA_SAMPLES = 2
# Each axis has two lines. One passes the corner that is nearest to the other box, where most kernels vary most, and
# where the error rises exponentially with the order. The other passes the middle...
PULLS = (1.0, 0.0)
# ...and both lie up to this far aside, by amounts that no symmetry of a formula shares.
ASIDES = (0.05, 0.8)
# Where a steep op may hide a peak, the samples must vary by this share of what the interval does.
MIN_SEEN = 1 / 8
_GOLDEN = (5**0.5 - 1) / 2
# Blocks are sampled in batches of a power of four, within these limits, so that few plans serve.
MIN_BATCH, MAX_BATCH = 64, 4**7
_BLOCK = Var("block", 0, MAX_BATCH)


class Errors(NamedTuple):
    """Mean squares, in units of what the block may have.

    Attributes:
        tails: Of shape (axes of both boxes, orders, blocks).
        rough: Of the part that is not smooth.
        whole: Of the kernels themselves, which is the error of leaving the block out.
    """

    tails: Tensor
    rough: Tensor
    whole: Tensor


class Judge:
    """Takes a `batch` of blocks at a time, which needs about `room` bytes."""

    def __init__(self, points: Points, room: int) -> None:
        self._points, self._device = points, points.trees[0].device
        self._axes = sum(map(len, points.kernels.coordinates))
        self._samples = points.grades[0].orders[-1] + EXTRA_SAMPLES
        self._transform = chebyshev.transform(self._samples, self._device)
        self._lines = self._lay_lines()
        first, second = map(len, points.kernels.coordinates)
        self._paired = [n + first if n < second else n for n in range(first)]
        self._paired += [n if n < first else n + first for n in range(second)]
        pulls, asides = torch.tensor([PULLS, ASIDES], dtype=torch.float64, device=self._device)[..., None, None]
        irregular = (torch.arange(1, 1 + 2 * self._axes, device=self._device).double() * _GOLDEN).frac() * 2 - 1
        self._pulls, self._asides = pulls, asides * irregular.view(2, -1, 1)
        self._partners = [points.partners(label) for label in points.kernels.labels]
        self._numbers = [x.double() if x.dtype == torch.float32 and not x.ndim else x for x in points.features]
        each = 8 * (len(points.kernels.kernels) + 4) * len(PULLS) * self._lines.shape[-1]
        self.batch = min(max(4 ** (((room // each).bit_length() - 1) // 2), MIN_BATCH), MAX_BATCH)

    def _lay_lines(self) -> Tensor:
        """For each line, the node that each sample has in each axis, or NaN if it stays at the line's anchor."""
        is_own = torch.eye(self._axes, dtype=torch.bool, device=self._device)[..., None]
        return torch.where(is_own, chebyshev.nodes(self._samples, self._device), torch.nan).flatten(1)

    def __call__(self, boxes: Tensor, weights: Tensor) -> Errors:
        """For pairs of boxes of shape (2, blocks). A kernel's squared errors count with its row of the `weights`."""
        count = boxes.shape[1]
        size = max(4 ** (((count - 1).bit_length() + 1) // 2), MIN_BATCH)
        frames = self._frames(torch.nn.functional.pad(boxes, (0, size - count), value=1))
        kernels, slot = self._points.kernels, len(self._numbers)
        bounds = _bounds(kernels, slot, self._device)([*self._numbers, *frames], {_BLOCK: range(count)})
        lines = _lines(kernels, slot, size, self._lines.shape[-1])
        samples = computed(lines, [*self._numbers, *frames[:3], self._lines], self._device)
        squares = rough = whole = weights.new_zeros(())
        for number, (weight, values) in enumerate(zip(weights, samples, strict=True)):
            (roughness, magnitude, steep), values = bounds[3 * number : 3 * number + 3], values[..., :count]
            seen = values.amax((0, 1)) - values.amin((0, 1))
            roughness = torch.where(seen >= MIN_SEEN * steep, roughness, torch.maximum(roughness, steep))
            coefficients = self._transform @ values.unflatten(1, (-1, self._samples))
            squares = coefficients.square_().mul_(weight).add_(squares)
            rough, whole = rough + roughness.square() * weight, whole + magnitude.square() * weight
        return Errors(torch.ones_like(self._transform).triu() @ squares.mean(0), rough, whole)

    def _frames(self, boxes: Tensor) -> list[Tensor]:
        """Each axis's centre, radius and anchors. Then whether each pair of labels may meet."""
        trees = self._points.trees
        centres, radii, middles = (
            torch.cat([getattr(tree, name)[:, own] for tree, own in zip(trees, boxes, strict=True)])
            for name in ("centres", "radii", "middles")
        )
        nearest = torch.minimum(torch.maximum(middles[self._paired], centres - radii), centres + radii)
        leeway = radii - (middles - centres).abs()
        anchors = middles + self._pulls * (nearest - middles) + self._asides * leeway
        low, high = trees[1].lows[:, boxes[1]], trees[1].highs[:, boxes[1]]
        meetings = [
            ((lows[:, boxes[0]] <= high) & (highs[:, boxes[0]] >= low)).all(0) for lows, highs in self._partners
        ]
        return [centres, radii, anchors, *meetings]


def _frame(kernels: Kernels, slot: int, block: Var) -> dict[Expr, list[Expr]]:
    """Each coordinate's centre and radius."""
    coordinates = in_float64([*kernels.coordinates[0], *kernels.coordinates[1]])
    sources = [Source(slot + n, (len(coordinates), block.size), torch.float64) for n in range(2)]
    return {node: [Read(source, (Const(axis), block)) for source in sources] for axis, node in enumerate(coordinates)}


@lru_cache(maxsize=128)
def _lines(kernels: Kernels, slot: int, blocks: int, samples: int) -> Program:
    """Each kernel's values on the lines."""
    anchor, sample, block = Var("anchor", 0, len(PULLS)), Var("sample", 0, samples), Var("block", 0, blocks)
    frame, places = _frame(kernels, slot, block), dict[Expr, Expr]()
    anchors = Source(slot + 2, (anchor.size, len(frame), blocks), torch.float64)
    for axis, (coordinate, (centre, radius)) in enumerate(frame.items()):
        node = Read(Source(slot + 3, (len(frame), samples), torch.float64), (Const(axis), sample))
        places[coordinate] = where(node.eq(node), centre + radius * node, Read(anchors, (anchor, Const(axis), block)))
    return tuple(Array((anchor, sample, block), value) for value in replace(in_float64(kernels.far), places))


@lru_cache(maxsize=32)
def _bounds(kernels: Kernels, slot: int, device: torch.device) -> TorchProgram:
    """Three bounds for each kernel. These formulas are long and run briefly, so no plan would pay."""
    frame = _frame(kernels, slot, _BLOCK)
    leaves = {node: between(centre - radius, centre + radius) for node, (centre, radius) in frame.items()}
    leaves |= {node: anything(node.dtype) for node in in_float64(kernels.extras)}
    for number, label in enumerate(kernels.labels):
        leaves[label] = between(FALSE, Read(Source(slot + 3 + number, (_BLOCK.size,), torch.bool), [_BLOCK]))
    roughness = Roughness(Bounds(leaves, SIDES))
    formulas = expanded(in_float64(kernels.kernels))
    bounds = (roughness.__getitem__, roughness.magnitude, roughness.if_steep)
    arrays = [Array([_BLOCK], bound(kernel)) for kernel in formulas for bound in bounds]
    return TorchProgram(arrays, device, [_BLOCK])

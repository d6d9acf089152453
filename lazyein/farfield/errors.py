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
from lazyein.formula.expr import FALSE, Array, Const, Expr, Program, Read, Source, Var
from lazyein.formula.intervals import Bounds, between
from lazyein.formula.walk import replace

# A line has so many more samples than the finest grid, since a symmetric kernel has no odd coefficients.
EXTRA_SAMPLES = 2
# Each axis has two lines. Their other coordinates lie this far towards the other box, where most kernels vary most...
PULLS = (0.7, 0.0)
# ...and up to this far aside, by amounts that no symmetry of a formula shares.
ASIDES = (0.25, 0.8)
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
        self._partners = [points.partners(label) for label in points.kernels.labels]
        self._numbers = [x.double() if x.dtype == torch.float32 and not x.ndim else x for x in points.features]
        each = 8 * (len(points.kernels.kernels) + 4) * self._lines.shape[-1]
        self.batch = min(max(4 ** (((room // each).bit_length() - 1) // 2), MIN_BATCH), MAX_BATCH)

    def _lay_lines(self) -> Tensor:
        """For each axis and sample, its pull towards the other box and its offset, in radii."""
        axes, wide = self._axes, {"dtype": torch.float64, "device": self._device}
        pulls, asides = (torch.tensor(each, **wide)[:, None, None] for each in (PULLS, ASIDES))  # type: ignore[arg-type]
        irregular = (torch.arange(1, 1 + 2 * axes * axes, device=self._device).double() * _GOLDEN).frac() * 2 - 1
        is_own = torch.eye(axes, dtype=torch.bool, device=self._device)[:, None, :, None]
        offsets = torch.where(
            is_own, chebyshev.nodes(self._samples, self._device), irregular.view(axes, 2, axes, 1) * asides
        )
        return torch.stack([torch.where(is_own, 0, pulls).expand_as(offsets), offsets]).flatten(2)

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
        for weight, values, roughness, magnitude in zip(weights, samples, bounds[::2], bounds[1::2], strict=True):
            coefficients = self._transform @ values[:, :count].unflatten(0, (-1, self._samples))
            squares = coefficients.square_().mul_(weight).add_(squares)
            rough, whole = rough + roughness.square() * weight, whole + magnitude.square() * weight
        squares = squares.unflatten(0, (len(PULLS), self._axes)).mean(0)
        return Errors(torch.ones_like(self._transform).triu() @ squares, rough, whole)

    def _frames(self, boxes: Tensor) -> list[Tensor]:
        """Each axis's centre, radius and reach towards the other box. Then whether each pair of labels may meet."""
        trees = self._points.trees
        centres = [tree.centres[:, own] for tree, own in zip(trees, boxes, strict=True)]
        radii = [tree.radii[:, own] for tree, own in zip(trees, boxes, strict=True)]
        paired, reaches = min(map(len, centres)), [torch.zeros_like(each) for each in radii]
        for own, other, radius, reach in zip(centres, centres[::-1], radii, reaches, strict=True):
            reach[:paired] = (other[:paired] - own[:paired]).clamp(-radius[:paired], radius[:paired])
        low, high = trees[1].lows[:, boxes[1]], trees[1].highs[:, boxes[1]]
        meetings = [
            ((lows[:, boxes[0]] <= high) & (highs[:, boxes[0]] >= low)).all(0) for lows, highs in self._partners
        ]
        return [torch.cat(centres), torch.cat(radii), torch.cat(reaches), *meetings]


def _frame(kernels: Kernels, slot: int, block: Var) -> dict[Expr, list[Expr]]:
    """Each coordinate's centre, radius and reach."""
    coordinates = in_float64([*kernels.coordinates[0], *kernels.coordinates[1]])
    sources = [Source(slot + n, (len(coordinates), block.size), torch.float64) for n in range(3)]
    return {node: [Read(source, (Const(axis), block)) for source in sources] for axis, node in enumerate(coordinates)}


@lru_cache(maxsize=128)
def _lines(kernels: Kernels, slot: int, blocks: int, samples: int) -> Program:
    """Each kernel's values on the lines."""
    block, sample = Var("block", 0, blocks), Var("sample", 0, samples)
    frame, places = _frame(kernels, slot, block), dict[Expr, Expr]()
    lines = Source(slot + 3, (2, len(frame), samples), torch.float64)
    for axis, (node, (centre, radius, reach)) in enumerate(frame.items()):
        pull, offset = (Read(lines, (Const(n), Const(axis), sample)) for n in range(2))
        places[node] = centre + (reach * pull + radius * offset)
    return tuple(Array((sample, block), value) for value in replace(in_float64(kernels.far), places))


@lru_cache(maxsize=32)
def _bounds(kernels: Kernels, slot: int, device: torch.device) -> TorchProgram:
    """Each kernel's roughness and magnitude. These formulas are long and run briefly, so no plan would pay."""
    frame = _frame(kernels, slot, _BLOCK)
    leaves = {node: between(centre - radius, centre + radius) for node, (centre, radius, _) in frame.items()}
    for number, label in enumerate(kernels.labels):
        leaves[label] = between(FALSE, Read(Source(slot + 3 + number, (_BLOCK.size,), torch.bool), [_BLOCK]))
    roughness = Roughness(Bounds(leaves, SIDES))
    formulas = expanded(in_float64(kernels.kernels))
    arrays = [
        Array([_BLOCK], bound(kernel)) for kernel in formulas for bound in (roughness.__getitem__, roughness.magnitude)
    ]
    return TorchProgram(arrays, device, [_BLOCK])

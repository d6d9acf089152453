"""The matrices that a tile's products multiply, and what makes them unfit for that."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lazyein.backends.nest import Nest, Refusal
from lazyein.backends.tiled import estimates
from lazyein.backends.tiled.program import TorchProgram
from lazyein.backends.tiled.reads import Window
from lazyein.backends.wide.terms import Difference
from lazyein.formula.expr import Array, Expr, Var, volume
from lazyein.formula.walk import substitute

# The points of each side that are sampled. Their median adds about 2% to the norms of normal points.
SAMPLED = 32
# Norms stay this far below overflow, so that neither a distance nor a part of its expansion can reach it.
HEADROOM = 16


class Side:
    """A formula of one loop and some features, as a matrix with a line for each point of a window."""

    def __init__(self, formula: Expr, var: Var, features: Sequence[Var], nest: Nest, device: torch.device) -> None:
        self.width, self._var, self._itemsize = volume(features), var, formula.dtype.itemsize
        self._program = TorchProgram([Array((*nest.outer, var, *features), formula)], device)

    def __call__(self, tensors: Sequence[Tensor], window: Window) -> Tensor:
        return self._program(tensors, window)[0].reshape(-1, self.width)

    def workspace(self, lengths: dict[Var, int]) -> int:
        """With one copy, in case its strides do not suit."""
        own = lengths.get(self._var, self._var.size) * self.width * self._itemsize
        return estimates.peak_bytes(self._program, lengths) + own


class Scale:
    """A factor for each feature."""

    def __init__(self, formula: Expr, features: Sequence[Var], nest: Nest, device: torch.device) -> None:
        self._side = Side(formula, Var("unit", 0, 1), features, nest, device)

    def __call__(self, tensors: Sequence[Tensor], window: Window, dtype: torch.dtype) -> Tensor:
        """In float64. One that `dtype` could hold only in part might change a product that has no such factor."""
        scale, limits = self._side(tensors, window)[0], torch.finfo(dtype)
        if not ((scale.abs() >= limits.tiny) & (scale.abs() <= limits.max)).all():
            raise Refusal("a scale is zero, or at an end of the range")
        return scale


class Frame(NamedTuple):
    """Where points are measured from, and the factor of each feature before it is squared."""

    centre: Tensor
    scale: Tensor

    def place(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The points in this frame, and their squared norms."""
        placed = (points - self.centre).mul_(self.scale)
        norms = torch.linalg.vecdot(placed, placed)
        if not norms.max() <= torch.finfo(norms.dtype).max / HEADROOM:
            raise Refusal("a point is not finite, or its norm may overflow")
        return placed, norms


class Clouds:
    """The two sets of points of a squared distance Σₖ scale(k) (x(i, k) − y(j, k))²."""

    def __init__(
        self, difference: Difference, scale: Expr, features: Sequence[Var], nest: Nest, device: torch.device
    ) -> None:
        self.width, self.dtype = volume(features), difference.of_lane.dtype
        loops = list(zip(difference, (nest.lane, nest.row), strict=True))
        self.sides = [Side(formula, var, features, nest, device) for formula, var in loops]
        # The two samples are out of step, so that no point meets itself.
        thinned = [_thinned(formula, var, phase) for phase, (formula, var) in enumerate(loops)]
        self._samples = [Side(formula, few, features, nest, device) for formula, few in thinned]
        self._scale = Scale(scale, features, nest, device)

    def survey(self, tensors: Sequence[Tensor], batch: Window, cancellation: float) -> tuple[Frame, float]:
        """A frame, and about what share of the pairs have norms there of over `cancellation` times their distance.

        Its centre is a median, which no outlier can move.
        """
        backend: Any = torch.backends.mkldnn if tensors[0].is_cpu else torch.backends.cuda
        if self.dtype == torch.float32 and backend.matmul.fp32_precision not in ("ieee", "none"):
            raise Refusal("torch's matrix products are set to a lower precision")
        samples = [sample(tensors, batch) for sample in self._samples]
        scale = self._scale(tensors, batch, self.dtype).sqrt().to(self.dtype)
        frame = Frame(torch.cat(samples).median(0).values, scale)
        (a, a_norms), (b, b_norms) = map(frame.place, samples)
        norms = a_norms[:, None] + b_norms
        return frame, float((norms >= cancellation * (norms - 2 * a @ b.T)).float().mean())

    def workspace(self, lengths: dict[Var, int]) -> int:
        survey = 12 * SAMPLED * (self.width + SAMPLED) * self.dtype.itemsize
        return survey + sum(side.workspace(lengths) for side in self.sides)


def require_finite(arrays: Sequence[Expr], results: Sequence[Tensor]) -> None:
    """Factors were reordered, and taken out of the conditions that discard them. That shows in no finite sum."""
    sums = (result for array, result in zip(arrays, results, strict=True) if array.args[0].label == "sum")
    if not all(math.isfinite(total.sum()) for total in sums):
        raise Refusal("a sum is not finite")


def _thinned(formula: Expr, var: Var, phase: int) -> tuple[Expr, Var]:
    few = Var("sampled", 0, min(var.size, SAMPLED))
    step = var.size // few.size
    return substitute(formula, {var: few * step + phase * (step // 2)}), few

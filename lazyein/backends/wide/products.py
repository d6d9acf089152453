"""The matrix products of one tile. A tile has a line for each row, so that a kernel's lanes are adjacent in it."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from lazyein.backends.llvm import close_pairs
from lazyein.backends.llvm.matmul import as_right_factor, matmul
from lazyein.backends.nest import Nest
from lazyein.backends.tiled.grid import CPU
from lazyein.backends.tiled.reads import Window
from lazyein.backends.wide.operands import Clouds, Frame, Scale, Side
from lazyein.backends.wide.terms import Term
from lazyein.formula.expr import Const, Var

CACHE_LINE = 64


def new_tile(rows: int, lanes: int, dtype: torch.dtype) -> Tensor:
    """Its lines are padded for `close_pairs`, and are no power of two apart, which would crowd one set of the cache."""
    return torch.zeros(rows, padded(lanes, dtype), dtype=dtype, device=CPU)


def padded(lanes: int, dtype: torch.dtype) -> int:
    return -(-lanes // close_pairs.SQUARE) * close_pairs.SQUARE + CACHE_LINE // dtype.itemsize


class Factors:
    """The parts of a term that have features: its scale, and a matrix for the lanes and one for the rows."""

    def __init__(self, term: Term, features: Sequence[Var], nest: Nest) -> None:
        is_one = isinstance(term.scale, Const) and term.scale.value == 1
        self._scale = None if is_one else Scale(term.scale, features, nest, CPU)
        self.sides = [
            None if formula is None else Side(formula, var, features, nest, CPU)
            for formula, var in ((term.of_lane, nest.lane), (term.of_row, nest.row))
        ]

    def matrix(self, side: int, tensors: Sequence[Tensor], window: Window) -> Tensor:
        operand = self.sides[side]
        assert operand is not None
        return operand(tensors, window)

    def scale(self, tensors: Sequence[Tensor], batch: Window, dtype: torch.dtype) -> Tensor | None:
        return None if self._scale is None else self._scale(tensors, batch, dtype).to(dtype)

    def workspace(self, lengths: dict[Var, int]) -> int:
        return sum(side.workspace(lengths) for side in self.sides if side is not None)


class ProductTile:
    """The inner products of one window after another."""

    values: Tensor

    def __init__(self, factors: Factors, scale: Tensor | None, memory: Tensor, threads: int) -> None:
        self._factors, self._scale, self._memory, self._threads = factors, scale, memory, threads
        self._lanes: range | None = None

    def move_to(self, tensors: Sequence[Tensor], window: Window, lanes: range) -> None:
        if lanes != self._lanes:
            points = self._factors.matrix(0, tensors, window)
            points = points if self._scale is None else points * self._scale
            self._lanes, self._lane_factor = lanes, as_right_factor(points.T)
        rows = self._factors.matrix(1, tensors, window)
        self.values = matmul(rows, self._lane_factor, self._threads, self._memory[: len(rows), : len(lanes)])


class DistanceTile:
    """The squared distances of one window after another, and weighted sums of their differences.

    Attributes:
        values: The latest window's. That of a close pair has its sign bit set.
    """

    values: Tensor

    def __init__(self, clouds: Clouds, frame: Frame, memory: Tensor, threads: int) -> None:
        self._clouds, self._frame, self._memory, self._threads = clouds, frame, memory, threads
        self._lanes: range | None = None

    def move_to(self, tensors: Sequence[Tensor], window: Window, lanes: range) -> None:
        of_lanes, of_rows = self._clouds.sides
        if lanes != self._lanes:
            self._lanes, self._lane_points = lanes, of_lanes(tensors, window).contiguous()
            placed, norms = self._frame.place(self._lane_points)
            self._lane_factor = as_right_factor(placed.mul_(-2).T)
            self._lane_norms = pad(norms, (0, close_pairs.SQUARE), value=1)
        self._points = [self._lane_points, of_rows(tensors, window).contiguous()]
        placed, norms = self._frame.place(self._points[1])
        self.values = matmul(placed, self._lane_factor, self._threads, self._memory[: len(placed), : len(lanes)])
        self._close_pairs = close_pairs.finish_distances(
            self.values, self._points, [self._lane_norms, norms], self._frame.scale, self._threads
        )

    def weighted_differences(self, weights: Tensor, wanted: Sequence[tuple[int, int]]) -> list[Tensor]:
        """Σ weight · (lane's point − row's point) ** power, for each (kept side, power). It spoils `weights`."""
        sums = [torch.zeros_like(self._points[kept]) for kept, _ in wanted]
        if self._close_pairs:
            for total, (kept, power) in zip(sums, wanted, strict=True):
                close_pairs.add_differences(self.values, self._points, weights, total, power, not kept, self._threads)
            close_pairs.clear_weights(self.values, self._points, weights, self._threads)
        centred = [points - self._frame.centre for points in self._points]
        for kept in dict.fromkeys(kept for kept, _ in wanted):
            matrix, a, b = weights if kept else weights.T, centred[kept], centred[1 - kept]
            moment = matmul(matrix, b, self._threads)
            first = (a * matrix.sum(1, keepdim=True)).sub_(moment)  # Σ w (a − b)
            for total, (side, power) in zip(sums, wanted, strict=True):
                if side == kept and power == 1:
                    total.add_(first, alpha=-1 if kept else 1)
                elif side == kept:  # Σ w (a − b)² = a (Σ w (a − b) − Σ w b) + Σ w b²
                    total.addcmul_(a, first - moment).add_(matmul(matrix, b.square(), self._threads))
        return sums

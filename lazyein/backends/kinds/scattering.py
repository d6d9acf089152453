"""Nests that add each pair's value into a place that a formula gives, as the gradient of `b[i - j]` does."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import cast

import torch
from torch import Tensor

from lazyein._progress import tracked
from lazyein.backends.kinds.base import Kind
from lazyein.backends.tiled.merging import State
from lazyein.backends.tiled.reads import Window
from lazyein.formula.expr import Const, Output, Program, Scatter, Var


class Scattering(Kind):
    """Its one buffer holds the sums, in double precision."""

    adds_anywhere, is_joinable = True, False

    def __init__(self, outputs: Program, row: Var) -> None:
        super().__init__(outputs, row)
        self.output = cast(Scatter, outputs[0])
        self.terms = [(self.output.body, Const(0))]

    @staticmethod
    def matches(output: Output, row: Var) -> bool:
        return isinstance(output, Scatter)

    def combined(self, total: Tensor, part: Tensor) -> Tensor:
        return total.to(_wide(total.dtype, total.device.type)).add_(part)

    def merged(self, parts: Sequence[Tensor]) -> State:
        return [parts[0].sum(0)]

    def finish(self, buffers: State) -> Sequence[Tensor]:
        return [buffers[0].to(self.output.dtype)]

    def from_dense(self, values: State) -> Sequence[Tensor]:
        ((terms, places),) = values
        return [terms.new_zeros(math.prod(self.output.shape)).index_add(0, places, terms).view(self.output.shape)]

    def tile_bytes(self, lengths: dict[Var, int]) -> int:
        return _wide(self.output.dtype).itemsize * math.prod(self.output.shape)

    def from_tiles(
        self, strips: Iterable[Sequence[Window]], compute: Callable[[Window], State], device: torch.device
    ) -> Sequence[Tensor]:
        wide = _wide(self.output.dtype, device.type)
        total = torch.zeros(self.output.shape, dtype=wide, device=device)
        for windows in strips:
            for window in tracked(windows):
                ((values, places),) = compute(window)
                total.view(-1).index_add_(0, places, values.to(wide))
        return self.finish([total])


def _wide(dtype: torch.dtype, device_type: str = "cpu") -> torch.dtype:
    return torch.promote_types(dtype, torch.float32 if device_type == "mps" else torch.float64)

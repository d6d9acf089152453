"""A nest in tiles, each computed by torch."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from typing import cast

import torch
from torch import Tensor

from lazyein._progress import tracked
from lazyein.backends.nest import Nest
from lazyein.backends.tiled import estimates
from lazyein.backends.tiled.grid import Grid, live_fraction
from lazyein.backends.tiled.program import LONGEST_DOT, TorchProgram
from lazyein.backends.tiled.reads import Window
from lazyein.formula.expr import Call, Expr, Pick, Var, volume
from lazyein.formula.printing import describe
from lazyein.formula.walk import postorder

# The largest tensor of a tile. On a CPU, Gaussian products ran fastest from 1 to 4 MiB; elsewhere it hides launches.
TILE_BYTES = {"cpu": 2 * 2**20}
DEFAULT_TILE_BYTES = 128 * 2**20
# Merging two lists of the k best takes a sort, so their tiles are this many times k as long as they are high.
ROWS_PER_PLACE = 32


class Tiled:
    """Loops over tiles of the axes and, for a reduction, merges tiles of the rows."""

    strategy = "tiled"
    compile_seconds = 0.0

    def __init__(self, nest: Nest, device: torch.device, budget: int, keeps_all: bool = False) -> None:
        """With `keeps_all`, tiles are small enough for autograd to keep all their intermediate values."""
        self.nest, self._device, self._keeps_all = nest, device, keeps_all
        axes = dict.fromkeys(var for output in nest.outputs for var in output.binds)
        self._kept = [var for var in axes if var is not nest.row and var not in nest.kind.whole]
        self._parts = nest.kind.tile_formulas
        self.program = TorchProgram(self._parts, device, windowed=[nest.row])
        lengths = self._choose_lengths(budget)
        self._grid = Grid(nest, lengths)
        fraction = live_fraction(nest, lengths)
        tiles = math.prod(self._grid.count(var) for var in lengths)
        self.seconds = (estimates.seconds(self.program, lengths) + 8 * estimates.SECONDS_PER_CALL) * tiles * fraction
        rates = estimates.CPU_RATES if device.type == "cpu" else estimates.GPU_RATES
        self.seconds += 4 * estimates.SECONDS_PER_CALL + nest.kind.tile_operations(lengths) * tiles * rates.operation
        self.workspace = self._workspace(lengths)
        self.flops = round(nest.operations * fraction)
        shape = " × ".join(str(length) for var, length in lengths.items() if var.size > 1) or "1"
        self.summary = f"{tiles:,} tile{'s' * (tiles != 1)} of {shape}"
        if fraction < 1:
            self.summary += f", of which the mask skips {1 - fraction:.0%}"

    def _choose_lengths(self, budget: int) -> dict[Var, int]:
        """Halve the longest side until a tile suits the cache and the budget, or can get no smaller."""
        row = self.nest.row
        lengths = {var: var.size for var in (*self._kept, row)}
        if any(step.is_product for step in self.program.instructions):
            lengths[row] = min(row.size, LONGEST_DOT)
        target = TILE_BYTES.get(self._device.type, DEFAULT_TILE_BYTES)
        # What no tile size changes, such as a module's weights, does not count against the cache.
        target += 4 * estimates.largest_tensor(self.program, dict.fromkeys(lengths, 1))
        costly = _axes_of_results(self._parts)
        shape = {row: ROWS_PER_PLACE * volume(self.nest.kind.whole)} if self.nest.kind.whole else {}
        while estimates.largest_tensor(self.program, lengths) > target or self._workspace(lengths) > budget:
            longest = max(
                lengths, key=lambda var: (lengths[var] > 1 and var not in costly, lengths[var] / shape.get(var, 1))
            )
            if lengths[longest] <= 1:
                break
            lengths[longest] = -(-lengths[longest] // 2)
        return lengths

    def _workspace(self, lengths: dict[Var, int]) -> int:
        return estimates.peak_bytes(self.program, lengths, self._keeps_all) + self.nest.kind.tile_bytes(lengths)

    def run(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return self.nest.kind.from_tiles(self.strips(), partial(self.program, tensors), self._device)

    def strips(self) -> Iterator[list[Window]]:
        """For each tile of the kept variables, its windows along the rows. There is always at least one."""
        grid, row = self._grid, self.nest.row
        counts = [grid.count(var) for var in self._kept]
        for numbers in tracked(product(*map(range, counts)), math.prod(counts)):
            tiles = dict(zip(self._kept, numbers, strict=True))
            kept = {var: grid.part(var, tile) for var, tile in tiles.items()}
            yield [{**kept, row: grid.part(row, tile)} for tile in grid.live_rows(tiles) or [0]]

    def code(self) -> str:
        return "\n".join(describe(part) for part in self._parts)


def _axes_of_results(parts: Sequence[Expr]) -> set[Var]:
    """The variables that pick from the result of a node's own code. Each cut along one repeats the whole call."""
    picks = (node for node in postorder(parts) if isinstance(node, Pick) and isinstance(node.whole, Call))
    own = (pick for pick in picks if pick.whole.free and not cast(Call, pick.whole).function.is_formula)
    return {var for pick in own for var in pick.free if var not in pick.whole.free}

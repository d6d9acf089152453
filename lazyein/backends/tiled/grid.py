"""Which tiles of a nest its mask leaves with work to do."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from lazyein.backends.nest import Nest
from lazyein.backends.tiled.program import TorchProgram
from lazyein.formula.expr import TRUE, Array, Var, apply
from lazyein.formula.ranges import may_hold

# An estimate of the work that a mask leaves looks at no more than this many tiles along the lanes, and along the rows.
SAMPLED_TILES = (32, 2048)
CPU = torch.device("cpu")


class Grid:
    """A nest cut into tiles of the given lengths."""

    def __init__(self, nest: Nest, lengths: Mapping[Var, int]) -> None:
        self._nest, self._lengths = nest, lengths
        others = [var for var in nest.mask.free if var is not nest.row]
        self._tiles = {var: Var("tile", n, self.count(var)) for n, var in enumerate((*others, nest.row))}
        ranges = {
            var: (tile * self.length(var), apply("minimum", (tile + 1) * self.length(var), var.size) - 1)
            for var, tile in self._tiles.items()
        }
        self._program = TorchProgram([Array(self._tiles.values(), may_hold(nest.mask, ranges))], CPU)

    def length(self, var: Var) -> int:
        return max(self._lengths.get(var, var.size), 1)

    def count(self, var: Var) -> int:
        return -(-var.size // self.length(var))

    def part(self, var: Var, tile: int) -> range:
        return range(tile * self.length(var), min((tile + 1) * self.length(var), var.size))

    def live_rows(self, tiles: Mapping[Var, int]) -> list[int]:
        """The row tiles that may have work, beside the given tile of each other variable."""
        if self._nest.mask is TRUE:
            return list(range(self.count(self._nest.row)))
        window = {self._tiles[var]: range(tile, tile + 1) for var, tile in tiles.items() if var in self._tiles}
        return self._program((), window)[0].flatten().nonzero().flatten().tolist()


def live_fraction(nest: Nest, lengths: Mapping[Var, int]) -> float:
    """Roughly the share of tiles that the mask leaves."""
    if nest.mask is TRUE:
        return 1.0
    rows = max(lengths.get(nest.row, nest.row.size), nest.row.size // SAMPLED_TILES[1])
    grid = Grid(nest, {**lengths, nest.row: rows})
    others = [var for var in nest.mask.free if var is not nest.row]
    samples = min(SAMPLED_TILES[0], max((grid.count(var) for var in others), default=1))
    found = sum(len(grid.live_rows({var: n * grid.count(var) // samples for var in others})) for n in range(samples))
    return found / (samples * grid.count(nest.row))

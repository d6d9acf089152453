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
from lazyein.backends.tiled.merging import Merger, State, best_of, merge_all
from lazyein.backends.tiled.program import LONGEST_DOT, TorchProgram
from lazyein.backends.tiled.reads import Window, span
from lazyein.formula.accumulator import Accumulator
from lazyein.formula.expr import Array, Call, Expr, Output, Pick, Reduce, Var
from lazyein.formula.printing import describe
from lazyein.formula.reductions import position_from_value
from lazyein.formula.walk import postorder

# The largest tensor of a tile. On a CPU, Gaussian products ran fastest from 1 to 4 MiB; elsewhere it hides launches.
TILE_BYTES = {"cpu": 2 * 2**20}
DEFAULT_TILE_BYTES = 128 * 2**20


class Tiled:
    """Loops over tiles of the axes and, for a reduction, merges tiles of the rows."""

    strategy = "tiled"
    compile_seconds = 0.0

    def __init__(self, nest: Nest, device: torch.device, budget: int, keeps_all: bool = False) -> None:
        """With `keeps_all`, tiles are small enough for autograd to keep all their intermediate values."""
        self.nest, self._device, self._keeps_all = nest, device, keeps_all
        rank = nest.topk.rank if nest.topk is not None else None
        axes = dict.fromkeys(var for output in nest.outputs for var in output.binds)
        self._kept = [var for var in axes if var is not nest.row and var is not rank]
        self._parts: Sequence[Expr] = nest.outputs
        if nest.topk is not None:
            self._parts = [Array((*self._kept, nest.row), nest.topk.body)]
        elif nest.reduces:
            self._accumulator = Accumulator([output for output in nest.outputs if isinstance(output, Array)])
            self._merger = Merger(self._accumulator, device)
            self._parts = [Array(field.binds, _over_a_block(field.body)) for field in self._accumulator.fields]
        self.program = TorchProgram(self._parts, device, windowed=[nest.row])
        lengths = self._choose_lengths(budget)
        self._grid = Grid(nest, lengths)
        fraction = live_fraction(nest, lengths)
        tiles = math.prod(self._grid.count(var) for var in lengths)
        self.seconds = (estimates.seconds(self.program, lengths) + 8 * estimates.SECONDS_PER_CALL) * tiles * fraction
        self.seconds += 4 * estimates.SECONDS_PER_CALL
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
        while estimates.largest_tensor(self.program, lengths) > target or self._workspace(lengths) > budget:
            longest = max(lengths, key=lambda var: (lengths[var] > 1 and var not in costly, lengths[var]))
            if lengths[longest] <= 1:
                break
            lengths[longest] = -(-lengths[longest] // 2)
        return lengths

    def _workspace(self, lengths: dict[Var, int]) -> int:
        nest = self.nest
        extra = 0
        if nest.scatter is not None:
            extra = 8 * math.prod(nest.scatter.shape)
        elif nest.reduces:
            depth = (nest.row.size // max(lengths[nest.row], 1)).bit_length() + 4
            state = sum(16 * math.prod(lengths.get(var, var.size) for var in out.binds) for out in nest.outputs)
            extra = depth * state + (16 * math.prod(lengths.values()) if nest.topk is not None else 0)
        return estimates.peak_bytes(self.program, lengths, self._keeps_all) + extra

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        nest = self.nest
        if nest.scatter is not None:
            return [self._scatter(tensors)]
        results = [torch.empty(output.shape, dtype=output.dtype, device=self._device) for output in nest.outputs]
        for windows in self.strips():
            if nest.reduces:
                _store(results, nest.outputs, self._reduce(tensors, windows), windows[0])
            else:
                for window in tracked(windows):
                    _store(results, nest.outputs, self.program(tensors, window), window)
        return results

    def strips(self) -> Iterator[list[Window]]:
        """For each tile of the kept variables, its windows along the rows. There is always at least one."""
        grid, row = self._grid, self.nest.row
        counts = [grid.count(var) for var in self._kept]
        for numbers in tracked(product(*map(range, counts)), math.prod(counts)):
            tiles = dict(zip(self._kept, numbers, strict=True))
            kept = {var: grid.part(var, tile) for var, tile in tiles.items()}
            yield [{**kept, row: grid.part(row, tile)} for tile in grid.live_rows(tiles) or [0]]

    def _reduce(self, tensors: Sequence[Tensor], windows: Sequence[Window]) -> State:
        topk = self.nest.topk
        if topk is None:
            parts = (self.program(tensors, window) for window in tracked(windows))
            state = merge_all(parts, partial(self._merger, window=windows[0]))
            return [state[field] for field in self._accumulator.results]

        def candidates(window: Window) -> State:
            (scores,), part = self.program(tensors, window), window[self.nest.row]
            values, places = scores.topk(min(topk.rank.size, len(part)), largest=topk.largest)
            return values, places + part.start

        def merge(first: State, second: State) -> State:
            values, places = (torch.cat(pair, -1) for pair in zip(first, second, strict=True))
            return best_of(values, places, topk.rank.size, topk.largest)

        return [
            merge_all(map(candidates, tracked(windows)), merge)[1].movedim(
                -1, self.nest.outputs[0].binds.index(topk.rank)
            )
        ]

    def _scatter(self, tensors: Sequence[Tensor]) -> Tensor:
        (output,) = self.nest.outputs
        wide = torch.float64 if output.dtype == torch.float32 and self._device.type != "mps" else output.dtype
        total = torch.zeros(math.prod(output.shape), dtype=wide, device=self._device)
        for windows in self.strips():
            for window in tracked(windows):
                ((values, places),) = self.program(tensors, window)
                total.index_add_(0, places, values.to(wide))
        return total.to(output.dtype).view(output.shape)

    def code(self) -> str:
        return "\n".join(describe(part) for part in self._parts)


def _axes_of_results(parts: Sequence[Expr]) -> set[Var]:
    """The variables that pick from the result of a node's own code. Each cut along one repeats the whole call."""
    picks = (node for node in postorder(parts) if isinstance(node, Pick) and isinstance(node.whole, Call))
    own = (pick for pick in picks if pick.whole.free and not cast(Call, pick.whole).function.is_formula)
    return {var for pick in own for var in pick.free if var not in pick.whole.free}


def _over_a_block(node: Expr) -> Expr:
    """Torch's argmax counts from the start of the tile, where a state needs the place in the whole range."""
    return position_from_value(node) if isinstance(node, Reduce) and node.kind.startswith("arg") else node


def _store(results: Sequence[Tensor], outputs: Sequence[Output], values: State, window: Window) -> None:
    for result, output, value in zip(results, outputs, values, strict=True):
        result[cut_to(output, window)] = value


def cut_to(output: Output, window: Window) -> tuple[slice, ...]:
    return tuple(slice(part.start, part.stop) for part in (span(var, window) for var in output.binds))

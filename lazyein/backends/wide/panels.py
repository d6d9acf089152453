"""Sums over pairs, tile by tile: BLAS for what is wide, and kernels for what lies between.

In each tile, matrix products give the inner products and distances of its pairs. Kernels then read those, and give the
narrow outputs, and each pair's weight in the wide ones. Further products apply the weights.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor

from lazyein._progress import converging, tracked
from lazyein.backends.kinds.base import cut_to
from lazyein.backends.llvm import matmul
from lazyein.backends.llvm.close_pairs import MAX_CANCELLATION
from lazyein.backends.nest import Executable, Nest, Refusal
from lazyein.backends.tiled.grid import CPU, Grid, live_fraction
from lazyein.backends.tiled.merging import merger_of
from lazyein.backends.tiled.reads import Window, spread
from lazyein.backends.wide.attempts import Attempt
from lazyein.backends.wide.costs import Costs
from lazyein.backends.wide.epilogue import Epilogue
from lazyein.backends.wide.layout import Layout, WideSum, dtype_of
from lazyein.backends.wide.operands import Clouds, require_finite
from lazyein.backends.wide.products import DistanceTile, Factors, ProductTile, new_tile, padded
from lazyein.backends.wide.shifts import Shifts, require_small
from lazyein.backends.wide.terms import PairSum
from lazyein.formula.expr import Array, Expr, Var, volume
from lazyein.formula.walk import size_in_bytes

# The sides of a tile, the first that fits the budget. Odd multiples of 64 keep its lines in different sets of the
# cache. At 768 features BLAS ran 3% below its peak on the first, and 20% on the last but one.
SIDES = ((960, 960), (960, 448), (448, 448), (448, 192), (192, 192), (64, 64))
# A sum over more tiles than this is kept in float64.
MAX_NARROW_TILES = 32
# How many matrices of a tile's points or columns a distance, or a wide sum, holds at once.
COPIES = 4

Tile = ProductTile | DistanceTile


class Panels(Attempt):
    """Stands in for the `plain` kernels, and leaves to them the data that products would not give alike.

    `plain_cost` is what the wide loops of a pair cost those kernels, in the units of `costs`.
    """

    strategy = "fused"
    _method = "matrix products"

    def __init__(
        self,
        nest: Nest,
        plain: Executable,
        plain_cost: float,
        budget: int,
        threads: int,
        offer: Callable[[Nest], Executable],
    ) -> None:
        super().__init__(nest, plain)
        self._threads = threads
        self._layout = layout = Layout(nest)
        self._operands = {each: self._operands_of(each) for each in layout.tiles}
        self._columns = {each: Factors(each.term, each.columns, nest) for each in layout.wide_sums}
        self._shifts = Shifts(nest, layout.nodes)
        self._make_epilogues(offer)
        for lanes, rows in SIDES:
            self._lengths = self._lengths_for(lanes, rows)
            fraction = live_fraction(nest, self._lengths)
            self.costs = Costs(nest, layout, self._lengths, fraction, plain_cost)
            if not self.costs.pays():
                raise Refusal("kernels are as fast")
            if (workspace := self._workspace()) <= budget:
                break
        else:
            raise Refusal("its tiles do not fit the budget")
        self._grid = Grid(nest, self._lengths)
        kernels = [epilogue.executable(self._lengths) for epilogue in self._epilogues]
        self.seconds = self.costs.seconds(sum(kernel.seconds for kernel in kernels), threads)
        self.compile_seconds = sum(kernel.compile_seconds for kernel in kernels)
        self.workspace, self.flops = max(workspace, plain.workspace), round(nest.operations * fraction)
        shape = f"{self._lengths[nest.lane]} × {self._lengths[nest.row]}"
        self.summary = f"matrix products and LLVM kernels, in tiles of {shape}"
        if any(isinstance(operand, Clouds) for operand in self._operands.values()):
            self.summary += "; close pairs subtract first"
        if fraction < 1:
            self.summary += f"; the mask skips {1 - fraction:.0%}"

    def _operands_of(self, each: PairSum) -> Factors | Clouds:
        if each.term.difference is None:
            return Factors(each.term, each.features, self._nest)
        return Clouds(each.term.difference, each.term.scale, each.features, self._nest, CPU)

    def _make_epilogues(self, offer: Callable[[Nest], Executable]) -> None:
        nest, layout = self._nest, self._layout
        slots, pair = self._slots, (nest.row, nest.lane)
        given: dict[Expr, Any] = {
            node: (pair, abs if each.term.power else _itself) for node, each in layout.nodes.items()
        }
        self._reducers = {side: Epilogue(fields, nest, given, slots, offer) for side, fields in layout.narrow.items()}
        self._peaks = [field for fields in layout.narrow.values() for field in fields if field.body.label == "peak"]
        given = given | {field.body: (field.binds, _itself) for field in self._peaks}
        weights = [Array((*nest.outer, *pair), weight) for weight, _ in layout.wide]
        self._weigher = Epilogue(weights, nest, given, slots, offer)
        self._epilogues = [*self._reducers.values(), *([self._weigher] if weights else [])]

    def _lengths_for(self, lanes: int, rows: int) -> dict[Var, int]:
        """Beside a short loop, the other is longer."""
        nest, area = self._nest, lanes * rows
        lanes = min(nest.lane.size, lanes * max(1, rows // nest.row.size | 1))
        return {nest.lane: lanes, nest.row: min(nest.row.size, area // lanes), **dict.fromkeys(nest.outer, 1)}

    def _workspace(self) -> int:
        nest, layout, lengths = self._nest, self._layout, self._lengths
        lanes, rows = lengths[nest.lane], lengths[nest.row]
        total = max(epilogue.executable(lengths).workspace for epilogue in self._epilogues)
        total += matmul.workspace(self._threads) + self._shifts.workspace
        total += sum(lanes * rows * weight.dtype.itemsize for weight, _ in layout.wide)
        for each, operand in self._operands.items():
            dtype = dtype_of(each)
            total += rows * padded(lanes, dtype) * dtype.itemsize + operand.workspace(lengths)
            points = lanes + (COPIES if each.term.power else 1) * (lanes + rows)
            total += points * volume(each.features) * dtype.itemsize
        total += sum(factors.workspace(lengths) for factors in self._columns.values())
        for side, accumulator in layout.accumulators.items():
            for field in accumulator.fields:
                state = self._state_type(side, field)
                total += COPIES * math.prod(lengths.get(var, var.size) for var in field.binds) * state.itemsize
                is_result = field in nest.outputs and state == field.dtype
                total += 0 if is_result else size_in_bytes(field) // field.dtype.itemsize * state.itemsize
        return total

    def _state_type(self, side: int, field: Array) -> torch.dtype:
        summed = (self._nest.row, self._nest.lane)[side]
        is_long = summed.size > MAX_NARROW_TILES * self._lengths[summed]
        return torch.float64 if is_long and field.body.label == "sum" else field.dtype

    def _attempt(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        tensors = self._in_memory(tensors)
        nest, layout, grid = self._nest, self._layout, self._grid
        self._shifts.require_small(tensors)
        states = {
            field: torch.full(field.shape, start.label.value, dtype=self._state_type(side, field), device=CPU)
            for side, accumulator in layout.accumulators.items()
            for field, start in zip(accumulator.fields, accumulator.starts, strict=True)
        }
        memory = [new_tile(self._lengths[nest.row], self._lengths[nest.lane], dtype_of(each)) for each in layout.tiles]
        for places in tracked(product(*(range(var.size) for var in nest.outer)), volume(nest.outer)):
            numbers = dict(zip(nest.outer, places, strict=True))
            batch = {var: range(place, place + 1) for var, place in numbers.items()}
            tiles = {
                each: self._tile(each, tensors, batch, own) for each, own in zip(layout.tiles, memory, strict=True)
            }
            scales = {each: own.scale(tensors, batch, each.field.dtype) for each, own in self._columns.items()}
            for strip in tracked(range(grid.count(nest.lane))):
                for number in tracked(grid.live_rows({**numbers, nest.lane: strip})):
                    window = {**batch, nest.lane: grid.part(nest.lane, strip), nest.row: grid.part(nest.row, number)}
                    with converging("", False):  # which leaves the bar alone
                        self._merge(states, self._parts(tensors, window, tiles, scales), window)
                lanes = {**batch, nest.lane: grid.part(nest.lane, strip)}
                require_small(states[peak][cut_to(peak, lanes)] for peak in self._peaks if nest.lane in peak.binds)
        require_small(states[peak] for peak in self._peaks if nest.row in peak.binds)
        require_finite(list(states), list(states.values()))
        return [states[output].to(output.dtype) for output in nest.outputs]  # type: ignore[index]

    def _tile(self, each: PairSum, tensors: Sequence[Tensor], batch: Window, memory: Tensor) -> Tile:
        operand = self._operands[each]
        if isinstance(operand, Factors):
            return ProductTile(operand, operand.scale(tensors, batch, memory.dtype), memory, self._threads)
        frame, share = operand.survey(tensors, batch, MAX_CANCELLATION)
        if not self.costs.pays(share):
            raise Refusal(f"{share:.0%} of its pairs are close")
        return DistanceTile(operand, frame, memory, self._threads)

    def _parts(
        self,
        tensors: Sequence[Tensor],
        window: Window,
        tiles: dict[PairSum, Tile],
        scales: dict[WideSum, Tensor | None],
    ) -> dict[Array, Tensor]:
        """Each field, over the pairs of one tile."""
        layout = self._layout
        parts: dict[Array, Tensor] = {}
        for tile in tiles.values():
            tile.move_to(tensors, window, window[self._nest.lane])
        given = [tiles[each].values for each in layout.nodes.values()]
        for side, reducer in self._reducers.items():
            parts.update(zip(layout.narrow[side], reducer(tensors, window, given), strict=True))
        weights = (
            self._weigher(tensors, window, [*given, *(parts[peak] for peak in self._peaks)]) if layout.wide else ()
        )
        for ((_, guard), sums), weight in zip(layout.wide.items(), weights, strict=True):
            matrix = weight.view(weight.shape[-2:])
            if isinstance(distances := guard and tiles[guard], DistanceTile):
                totals = distances.weighted_differences(matrix, [(each.kept, each.term.power) for each in sums])
            else:
                others = (self._columns[each].matrix(1 - each.kept, tensors, window) for each in sums)
                totals = [
                    matmul.matmul(matrix if each.kept else matrix.T, b, self._threads)
                    for each, b in zip(sums, others, strict=True)
                ]
            for each, total in zip(sums, totals, strict=True):
                part = self._finished(each, total, scales[each], tensors, window)
                parts[each.field] = parts[each.field].add_(part) if each.field in parts else part
        return parts

    def _finished(
        self, each: WideSum, total: Tensor, scale: Tensor | None, tensors: Sequence[Tensor], window: Window
    ) -> Tensor:
        """A wide sum times the factors that it does not sum over, with the axes of its field."""
        nest, own = self._nest, self._columns[each].sides[each.kept]
        for factor in (scale, None if own is None else own(tensors, window)):
            total = total if factor is None else total.mul_(factor)
        axes = (*nest.outer, (nest.lane, nest.row)[each.kept], *each.columns)
        total = total.view(*[1] * len(nest.outer), len(total), *(var.size for var in each.columns))
        return spread(total, axes, each.field.binds, window)

    def _merge(self, states: dict[Array, Tensor], parts: dict[Array, Tensor], window: Window) -> None:
        for accumulator in self._layout.accumulators.values():
            old = [states[field][cut_to(field, window)] for field in accumulator.fields]
            new = [parts[field] for field in accumulator.fields]
            if any(field in self._peaks for field in accumulator.fields):
                for state, merged in zip(old, merger_of(accumulator, CPU)(old, new, window), strict=True):
                    state.copy_(merged)
            else:
                for state, part in zip(old, new, strict=True):
                    state.add_(part)

    def code(self) -> str:
        return "\n".join(epilogue.executable(self._lengths).code() for epilogue in self._epilogues)


def _itself(value: Expr) -> Expr:
    return value

"""The user's own kernels, summed over the blocks: between points, nodes, or one of each."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lazyein._options import current_options
from lazyein.backends.nest import Executable, Nest, Refusal
from lazyein.backends.runs import Batched, Runs
from lazyein.backends.strategies import HAS_LLVM
from lazyein.backends.tiled.tiles import Tiled
from lazyein.farfield.functions import COLUMN, SIDES, at, evaluated, feature, features_in, is_pairwise, over, transposed
from lazyein.farfield.grids import Grids
from lazyein.farfield.points import Points
from lazyein.formula.expr import Array, Const, Expr, Read, Reduce, Source, Var, apply
from lazyein.formula.walk import rewrite


class Interactions:
    """The sums that the `target` side takes over the other.

    Args:
        grids: Those of the rows, and of the columns.
        blocks: The names of each block's two grids, in the same order.
    """

    def __init__(self, points: Points, grids: Sequence[Grids], blocks: Tensor, target: int) -> None:
        self.points, self.targets, self.sources = points, grids[target], grids[1 - target]
        self._indices = {
            SIDES[target]: Var("lane", 0, self.targets.size),
            SIDES[1 - target]: Var("row", 0, self.sources.size),
        }
        self._tensors: list[Tensor] = []
        self._formulas = dict(zip(points.kernels.kernels, self._over_tables(points, grids), strict=True))
        names, order = blocks[target].sort(stable=True)
        names, counts = names.unique_consecutive(return_counts=True)
        lists = torch.stack([counts.cumsum(0) - counts, counts.cumsum(0)])
        self._runs = Runs(self.targets.runs(names), lists, self.sources.runs(blocks[1 - target][order]))
        self._executables: dict[Any, Any] = {}

    def _over_tables(self, points: Points, grids: Sequence[Grids]) -> tuple[Expr, ...]:
        """The kernels, reading what varies with one side from its table. A node's label is NaN, and equals none."""
        kernels, inputs = points.kernels, list(points.features)
        places: dict[Expr, Expr] = {}
        for side, own, coordinates in zip(SIDES, grids, kernels.coordinates, strict=True):
            for node, values in zip(coordinates, own.coordinates, strict=True):
                places[node] = feature(len(inputs), node.dtype, side)
                inputs.append(values.to(node.dtype))
            for node in features_in(kernels.extras, side):
                places[node] = feature(len(inputs), node.dtype, side)
                inputs.append(_in_table(points.features[node.source.slot], own, 0))

        slots: dict[object, int] = {}

        def stored(key: Any, side: Sequence[Var], compute: Callable[[], Tensor]) -> Expr:
            """Between the same grids both sides read one table, so that a backend can see the symmetry."""
            key = transposed(key) if grids[0] is grids[1] and isinstance(key, Expr) and COLUMN in side else key
            if key not in slots:
                slots[key] = len(self._tensors)
                self._tensors.append(compute())
            return feature(slots[key], self._tensors[slots[key]].dtype, *side)

        def labels(test: Expr, side: int) -> Tensor:
            values, own = points.labels[test][side], grids[side]
            dtype = torch.float32 if sum(map(len, points.labels[test])) <= 2**24 else torch.float64
            return _in_table(values.to(dtype), own, math.nan)

        def visit(node: Expr) -> Expr | None:
            if node in kernels.labels:
                is_own_mirror = transposed(node.args[0]) is node.args[1]
                keys = node.args if is_own_mirror else [(node, side) for side in SIDES]
                return apply("eq", *(stored(keys[n], [SIDES[n]], partial(labels, node, n)) for n in range(2)))
            if is_pairwise(node) or isinstance(node, Const):
                return None
            (function,) = at([node], lambda read: places.get(read, read))
            return stored(node, node.free, partial(evaluated, function, inputs))

        return over(rewrite(kernels.kernels, before=visit), self._indices)

    def sums(self, weights: Tensor, columns: Mapping[Expr, range], budget: int) -> Sequence[Tensor]:
        """For each kernel, its products with those rows of the weights, each of shape (columns, table)."""
        if not self._runs.rows.shape[1]:
            return [weights.new_zeros(len(each), self.targets.size) for each in columns.values()]
        key = tuple(columns.items()), len(weights), current_options().backend, torch.get_num_threads(), budget
        if key not in self._executables:
            self._executables = {key: self._executable(self._nest(weights, columns), budget)}
        return self._executables[key].run([*self._tensors, weights])

    def _nest(self, weights: Tensor, columns: Mapping[Expr, range]) -> Nest:
        lane, row = self._indices.values()
        source = Source(len(self._tensors), tuple(weights.shape), weights.dtype)

        def output(kernel: Expr, own: range) -> Array:
            channel = Var("channel", 0, len(own))
            weight = Read(source, (channel + own.start if len(own) > 1 else Const(own.start), row))
            return Array((channel, lane), Reduce("sum", [row], self._formulas[kernel] * weight))

        return Nest(tuple(output(*each) for each in columns.items()), lane, row, ())

    def _executable(self, nest: Nest, budget: int) -> Any:
        backend, device, slot = current_options().backend, self.targets.tree.device, len(self._tensors) + 1
        if device.type == "cpu" and HAS_LLVM and backend in ("auto", "llvm"):
            from lazyein.backends.llvm.ranged import fastest_ranged

            with suppress(Refusal):
                return fastest_ranged(nest, self._runs, slot, budget, self.targets is self.sources)

        def offer(batch: Nest) -> Executable:
            if backend == "triton" or (backend == "auto" and device.type != "cpu"):
                from lazyein.backends.triton.fallback import FusedOrTiled

                with suppress(Refusal):
                    return FusedOrTiled(batch, device, budget // 2, backend == "triton", lambda: None)
            return Tiled(batch, device, budget // 2)

        return Batched(nest, self._runs, slot, budget // 2, offer)


def _in_table(values: Tensor, grids: Grids, at_nodes: float) -> Tensor:
    return torch.nn.functional.pad(grids.tree.sorted(values), (0, grids.size - len(values)), value=at_nodes)

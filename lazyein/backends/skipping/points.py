"""A nest over copies of its points, with each side in the order of a tree."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from lazyein.backends.nest import Nest
from lazyein.backends.skipping.criteria import Criterion
from lazyein.backends.skipping.order import Split, order_of, points_from
from lazyein.backends.sorting import gathered
from lazyein.backends.tiled.program import TorchProgram
from lazyein.formula.expr import INDEX_TYPE, Apply, Array, Expr, Read, Source, Var, apply, free_in, volume, where
from lazyein.formula.walk import canonical, rewrite, size_in_bytes, sources

# While it is being ordered, each coordinate of a point takes a key and a tagged copy, and each point a few words.
ORDERING_BYTES_PER_AXIS, ORDERING_BYTES = 32, 32


class Side:
    """The lanes or the rows. They have an order for each value of the `batch` variables that their keys depend on."""

    def __init__(self, var: Var, nest: Nest, criterion: Criterion, device: torch.device) -> None:
        keys = criterion.keys[var]
        self.var, self._device = var, device
        self.batch = tuple(outer for outer in nest.outer if outer in free_in(key.formula for key in keys))
        arrays = {
            canonical(Array((*self.batch, *_inner(key.formula, (*self.batch, var)), var), key.formula)): key.is_label
            for key in keys
        }
        self._keys, self._program = arrays, TorchProgram(list(arrays), device)
        axes, points = sum(math.prod(array.shape) for array in arrays), volume((*self.batch, var))
        is_narrow = all(array.dtype == torch.float32 and not is_label for array, is_label in arrays.items())
        self.kept_bytes = axes * (4 if is_narrow else 8) + points * 8
        self.ordering_bytes = axes * ORDERING_BYTES_PER_AXIS + points * ORDERING_BYTES

    def order(self, tensors: Sequence[Tensor], split: Split) -> tuple[Tensor | None, bool]:
        """As `order_of`."""
        groups: dict[tuple[bool, Source | None], list[Tensor]] = {}
        for (array, is_label), key in zip(self._keys.items(), self._program(tensors), strict=True):
            name = is_label, (*sources([array]), None)[0]  # the features of one tensor are taken to share a unit
            groups.setdefault(name, []).append(key.reshape(volume(self.batch), -1, self.var.size))
        joined = [(is_label, torch.cat(keys, 1)) for (is_label, _), keys in groups.items()]
        parts = ([key for is_label, key in joined if is_label == wanted] for wanted in (False, True))
        return order_of(points_from(*parts), split) if groups else (None, False)

    def take(self, tensor: Tensor, axes: Sequence[Var], order: Tensor | None) -> Tensor:
        """A tensor over these variables, with this side in the given order."""
        axis = axes.index(self.var)
        if order is None:
            return tensor
        if not self.batch:
            return gathered(tensor, axis, order[0])
        own = [*self.batch, self.var]
        order = order.view([var.size for var in own]).permute([own.index(var) for var in axes if var in own])
        return tensor.gather(axis, order[tuple(slice(None) if var in own else None for var in axes)].expand_as(tensor))

    def inverse(self, order: Tensor | None) -> Tensor:
        numbers = torch.arange(self.var.size, device=self._device).expand(volume(self.batch), -1)
        return numbers if order is None else torch.empty_like(order).scatter_(1, order, numbers)


class SortedNest:
    """The same nest, reading sorted copies of whatever varies with one side alone.

    Attributes:
        nest: It reads the original slots, then each side's inverse order, then the copies. Its lanes come out sorted.
        position: The user's index of a row.
        slots: How many tensors it reads.
        held_bytes: Those of the orders and the copies.
        ordering_bytes: What finding the orders takes, before there is any copy.
    """

    def __init__(self, nest: Nest, criterion: Criterion, device: torch.device) -> None:
        self._original, self._device = nest, device
        self._sides = {var: Side(var, nest, criterion, device) for var in (nest.lane, nest.row)}
        self._inputs = 1 + max((source.slot for source in sources(nest.outputs)), default=-1)
        self._copies: dict[tuple[Var, Array], tuple[Source, tuple[Var, ...]]] = {}
        self.nest = replace(nest, outputs=rewrite(nest.outputs, before=self._visit))
        self.position = self._copy(nest.row, nest.row)
        self.slots = self._inputs + 2 + len(self._copies)
        self._program = TorchProgram([array for _, array in self._copies], device)
        self._inverted = {source.slot for source in sources(array for _, array in self._copies)}
        sizes = [size_in_bytes(array) for _, array in self._copies]
        kept = sum(side.kept_bytes for side in self._sides.values())
        inverses = sum(8 * volume((*side.batch, side.var)) for side in self._sides.values())
        self.held_bytes = kept + inverses + sum(sizes) + max(sizes)
        self.ordering_bytes = kept + max(side.ordering_bytes for side in self._sides.values())

    def _visit(self, node: Expr) -> Expr | None:
        sides = [var for var in self._sides if var in node.free]
        match node:
            case Read() | Var() if len(sides) == 1:
                return self._copy(node, sides[0])
            case Apply("eq" | "ne" as op, [a, b]) if len(sides) == 2 and a.dtype == INDEX_TYPE:
                # Indices are scattered by the order, but places in it are not: j = f(i) where place(j) = place(f(i)).
                for index, other in ((b, a), (a, b)):
                    if index in self._sides and index not in other.free:
                        (side,) = (var for var in sides if var is not index)
                        return apply(op, index, self._copy(self._place_of(other, cast(Var, index)), side))
        return None

    def _place_of(self, index: Expr, side: Var) -> Expr:
        """Where the point of that index stands in the side's order, or −1 if there is none."""
        axes = (*self._sides[side].batch, side)
        inverse = Source(self._inputs + (side is self._original.row), tuple(var.size for var in axes), INDEX_TYPE)
        place = Read(inverse, (*axes[:-1], apply("guard", index, side.size)))
        return where((index >= 0) & (index < side.size), place, -1)

    def _copy(self, feature: Expr, side: Var) -> Expr:
        batch = [var for var in self._original.outer if var in feature.free or var in self._sides[side].batch]
        axes = (*batch, side, *_inner(feature, (*batch, side)))
        array = canonical(Array(axes, feature))
        source = Source(self._inputs + 2 + len(self._copies), array.shape, array.dtype)
        return Read(self._copies.setdefault((side, array), (source, axes))[0], axes)

    def orders(self, tensors: Sequence[Tensor], split: Split) -> tuple[dict[Var, Tensor | None], bool]:
        """Each side's, and whether any had to be found."""
        found = {var: side.order(tensors, split) for var, side in self._sides.items()}
        return {var: order for var, (order, _) in found.items()}, any(is_new for _, is_new in found.values())

    def tensors(self, tensors: Sequence[Tensor], orders: dict[Var, Tensor | None]) -> list[Tensor]:
        """What `nest` reads."""
        result = list(tensors[: self._inputs])
        for var, side in self._sides.items():
            shape = [each.size for each in (*side.batch, var)]
            result.append(side.inverse(orders[var]).view(shape) if len(result) in self._inverted else torch.empty(0))
        made: dict[object, Tensor] = {}
        for ((var, array), (_, axes)), feature in zip(self._copies.items(), self._program(result), strict=True):
            key = array, id(orders[var]), self._sides[var].batch, axes.index(var)  # the sides may be the same points
            if key not in made:
                made[key] = self._sides[var].take(feature, axes, orders[var])
            result.append(made[key])
        return result

    def restored(self, results: Sequence[Tensor], orders: dict[Var, Tensor | None]) -> Sequence[Tensor]:
        """The results with their lanes in the user's order."""
        side, order = self._sides[self.nest.lane], orders[self.nest.lane]
        if order is None or not isinstance(self.nest.outputs[0], Array):
            return results
        inverse = side.inverse(order)
        return [side.take(x, out.binds, inverse) for x, out in zip(results, self.nest.outputs, strict=True)]


def _inner(feature: Expr, outer: Sequence[Var]) -> list[Var]:
    return [var for var in feature.free if var not in outer]

"""A nest, rewritten for a batch of small groups of its lanes. Each group has a table of its own rows, or boxes."""

from __future__ import annotations

from typing import NamedTuple, cast

import torch
from torch import Tensor

from lazyein.backends.nest import Nest
from lazyein.backends.skipping.boxes import BOX
from lazyein.formula.expr import INDEX_TYPE, Array, Const, Expr, Listing, Program, Read, Reduce, Source, Var, volume
from lazyein.formula.walk import rewrite

# Lanes in a group.
GROUP = 64


class Batch(NamedTuple):
    """Its nests read two more tensors, from `slot` on: the groups and the table.

    A group is the values of the outer variables, and then its first lane.
    """

    nest: Nest
    slot: int
    groups: int
    lanes: int
    width: int

    @classmethod
    def of(cls, nest: Nest, slot: int, groups: Tensor, table: Tensor) -> Batch:
        return cls(nest, slot, len(groups), min(GROUP, nest.lane.size - int(groups[0, -1])), table.shape[1])

    def over_rows(self, outputs: Program) -> Nest:
        """The outputs, each over the rows in the table. An array's first axes are the groups and their lanes."""
        group, lane, row = self._group, Var("lane", 0, self.lanes), Var("row", 0, self.width)

        def moved(output: Expr) -> Expr:
            others = [row if var is self.nest.row else var for var in output.binds if var not in self._placed]
            args = [self._read(arg, lane, self.nest.row, row) for arg in output.args]
            binds = (group, lane, *others)
            if isinstance(output, Listing):
                return Listing(binds, args[0], args[1], min(output.shape[0] - 1, volume(binds)))
            return output.make(output.label, tuple(args), binds, output.dtype)

        return Nest(cast(Program, tuple(map(moved, outputs))), lane, row, (group,))

    def by_row(self, formula: Expr) -> Array:
        row = Var("row", 0, self.width)
        return Array((self._group, row), self._read(formula, Const(0), self.nest.row, row))

    def at_any_lane(self, condition: Expr) -> Nest:
        """For each box in the table, whether the condition holds for some lane."""
        place, lane = Var("lane", 0, self.width), Var("row", 0, self.lanes)
        found = Reduce("amax", [lane], self._read(condition, lane, BOX, place))
        return Nest((Array((self._group, place), found),), place, lane, (self._group,))

    def at_middle_lane(self, formula: Expr) -> Nest:
        """For each box in the table, the value for one lane that stands for its group."""
        place = Var("lane", 0, self.width)
        found = self._read(formula, Const(self.lanes // 2), BOX, place)
        return Nest((Array((self._group, place), found),), place, Var("row", 0, 1), (self._group,))

    def store(self, result: Tensor, output: Array, groups: Tensor, part: Tensor) -> None:
        """Put what `over_rows` gave for an array into its places."""
        indices = [*groups[:, :-1, None].unbind(1), groups[:, -1:] + torch.arange(self.lanes, device=groups.device)]
        places = {output.binds.index(var): indices[n] for n, var in enumerate(self._placed) if var in output.binds}
        result.movedim(tuple(places), tuple(range(len(places))))[tuple(places.values())] = part

    @property
    def _group(self) -> Var:
        return Var("outer", 0, self.groups)

    @property
    def _placed(self) -> tuple[Var, ...]:
        return *self.nest.outer, self.nest.lane

    def _read(self, formula: Expr, lane: Expr, listed: Var, place: Var) -> Expr:
        """The formula at a lane of a group, with the variable `listed` at a place of the group's table."""
        groups = Source(self.slot, (self.groups, len(self._placed)), INDEX_TYPE)
        values: dict[Expr, Expr] = {var: Read(groups, (self._group, Const(n))) for n, var in enumerate(self._placed)}
        values[self.nest.lane] += lane
        values[listed] = Read(Source(self.slot + 1, (self.groups, self.width), INDEX_TYPE), (self._group, place))

        def visit(node: Expr) -> Expr:
            if listed in node.binds:
                return node.make(node.label, node.args, (place,), node.dtype)
            return values.get(node, node)

        return rewrite([formula], visit)[0]

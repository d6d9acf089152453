"""What is left of a nest in one tile, once matrix products have taken its wide sums."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache

import torch
from torch import Tensor

from lazyein.backends.nest import Executable, Nest
from lazyein.backends.tiled.reads import Window
from lazyein.backends.wide.crossing import turned
from lazyein.formula.expr import INDEX_TYPE, Array, Const, Expr, Read, Source, Var
from lazyein.formula.walk import rewrite


class Epilogue:
    """Arrays over a window of a nest's loops, for which some of their nodes have been computed already.

    Args:
        given: Each such node, with the axes of the tensor that will hold it, and what to make of an entry of that.
        first_slot: The first slot that the nest does not read.
    """

    def __init__(
        self,
        arrays: Sequence[Array],
        nest: Nest,
        given: Mapping[Expr, tuple[Sequence[Var], Callable[[Expr], Expr]]],
        first_slot: int,
        offer: Callable[[Nest], Executable],
    ) -> None:
        self._arrays, self._given, self._first_slot, self._offer = arrays, given, first_slot, offer
        self._loops = (nest.lane, nest.row, *nest.outer)
        self._executable = cache(self._for_lengths)

    def __call__(self, tensors: Sequence[Tensor], window: Window, given: Sequence[Tensor]) -> Sequence[Tensor]:
        starts = torch.tensor([window[var].start for var in self._loops], device=tensors[0].device)
        executable = self._executable(*(len(window[var]) for var in self._loops))
        return executable.run([*tensors[: self._first_slot], starts, *given])

    def executable(self, lengths: Mapping[Var, int]) -> Executable:
        return self._executable(*(lengths[var] for var in self._loops))

    def _for_lengths(self, *lengths: int) -> Executable:
        names = {var: Var(var.role, var.number, length) for var, length in zip(self._loops, lengths, strict=True)}
        starts = Source(self._first_slot, (len(names),), INDEX_TYPE)
        known: dict[Expr, Expr] = {
            var: names[var] + Read(starts, [Const(place)]) if names[var] is not var else var
            for place, var in enumerate(names)
        }
        for slot, (node, (axes, value_of)) in enumerate(self._given.items(), self._first_slot + 1):
            own = [names.get(axis, axis) for axis in axes]
            known[node] = value_of(Read(Source(slot, tuple(axis.size for axis in own), node.dtype), own))

        def bind(node: Expr) -> Expr:
            return node.make(node.label, node.args, tuple(names.get(var, var) for var in node.binds), node.dtype)

        lane, row, *outer = names.values()
        nest = Nest(
            rewrite(self._arrays, lambda node: bind(node) if node.binds else node, known.get), lane, row, (*outer,)
        )
        return self._offer(nest if lane in nest.outputs[0].binds else turned(nest))

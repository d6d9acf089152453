"""Joining the results of a reduction over adjacent ranges, in torch."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from lazyein.backends.tiled.program import TorchProgram
from lazyein.backends.tiled.reads import Window
from lazyein.formula.accumulator import Accumulator
from lazyein.formula.expr import Array, Expr, Read, Source, Var

State = Sequence[Tensor]


class Merger:
    """An accumulator's merge, as a function of tensors."""

    def __init__(self, accumulator: Accumulator, device: torch.device) -> None:
        fields = accumulator.fields
        reads = [Read(Source(slot, f.shape, f.dtype), f.binds) for slot, f in enumerate((*fields, *fields))]
        merged = accumulator.merge(reads[: len(fields)], reads[len(fields) :])
        self._program = TorchProgram([Array(f.binds, body) for f, body in zip(fields, merged, strict=True)], device)

    def __call__(self, first: State, second: State, window: Window | None = None) -> State:
        """Both states are already cut to the window."""
        return self._program([*first, *second], {var: range(len(part)) for var, part in (window or {}).items()})


merger_of = lru_cache(maxsize=256)(Merger)


def merge_all(states: Iterable[State], merge: Callable[[State, State], State]) -> State:
    """The states joined in order, as a balanced tree, so that rounding errors grow only with its depth."""
    stack: list[tuple[int, State]] = []
    for state in states:
        depth = 0
        while stack and stack[-1][0] == depth:
            depth, state = depth + 1, merge(stack.pop()[1], state)
        stack.append((depth, state))
    result = stack.pop()[1]
    while stack:
        result = merge(stack.pop()[1], result)
    return result


def states_bytes(outputs: Sequence[Expr], row: Var, lengths: Mapping[Var, int]) -> int:
    """What `merge_all` holds for one strip of tiles."""
    depth = (row.size // max(lengths[row], 1)).bit_length() + 4
    return depth * sum(16 * math.prod(lengths.get(var, var.size) for var in output.binds) for output in outputs)

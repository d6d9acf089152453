"""The backward pass of a maximum or minimum without ties.

Its formula computes a derivative at every pair, to share the gradient among ties. Where a count shows that there are
none, the gradient is that of the winners alone.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from lazyein.formula.expr import INDEX_TYPE, Array, Expr, Program, Read, Reduce, Source, apply, where
from lazyein.formula.reductions import total
from lazyein.formula.walk import body_at, compact

Runner = Callable[[Program, Sequence[Tensor]], Sequence[Tensor]]

# Fewer gain nothing, and more cannot be counted in 32 bits, which takes half the time.
CANDIDATES = range(32, 2**31)


@lru_cache(maxsize=512)
def extremes_of(program: Program) -> list[int]:
    """The outputs that are a maximum or minimum of many entries."""
    return [number for number, output in enumerate(program) if _is_long_extreme(output)]


def at_winners(
    program: Program, inputs: Sequence[Tensor], extremes: Sequence[Tensor], run: Runner
) -> tuple[Program, Sequence[Tensor]]:
    """A program of the same gradient, and the positions that it reads after the inputs. A tie leaves it as it is."""
    search, slots, reading = _programs(program, len(inputs))
    operands = [*inputs, *extremes]
    found = run(search, [operands[slot] for slot in slots])
    counts, positions = found[::2], found[1::2]
    return (reading, positions) if all(count.eq(1).all() for count in counts) else (program, [])


def _is_long_extreme(output: Expr) -> bool:
    match output:
        case Array(body=Reduce("amax" | "amin", binds=[candidate])):
            return output.dtype in (torch.float32, torch.float64) and candidate.size in CANDIDATES
    return False


@lru_cache(maxsize=512)
def _programs(program: Program, first_slot: int) -> tuple[Program, tuple[int, ...], Program]:
    search: list[Array] = []
    reading = list(program)
    for slot, number in enumerate(extremes_of(program), first_slot):
        output: Any = program[number]
        value, winner = (Read(Source(slot, output.shape, dtype), output.binds) for dtype in (output.dtype, torch.int32))
        search += [Array(output.binds, body) for body in _ties(output.body, value)]
        reading[number] = Array(output.binds, body_at(output.body, winner.to(INDEX_TYPE)))
    return *compact(search), tuple(reading)


def _ties(extreme: Reduce, value: Expr) -> tuple[Expr, Expr]:
    """How many entries have the value, and the sum of their positions. None equals a NaN."""
    tied = apply("contender", extreme.body).eq(value)
    position = where(tied, extreme.var.to(torch.int32), 0)
    return total(extreme.binds, tied.to(torch.int32)), total(extreme.binds, position)

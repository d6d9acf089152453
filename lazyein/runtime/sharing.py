"""One step, shared among the ranks of a group. Every rank ends with the whole result."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, reduce

import torch
from torch import Tensor

from lazyein.backends.tiled.merging import Merger, merge_all
from lazyein.formula.accumulator import Accumulator
from lazyein.formula.expr import Array, Call, Listing, Program, Reduce, Scatter, Var
from lazyein.formula.walk import operations, postorder, size_in_bytes
from lazyein.runtime.ranks import Ranks
from lazyein.runtime.slicing import restrict

# With less arithmetic than this, each rank does a step itself sooner than it could hear from the others.
MIN_OPERATIONS, OPERATIONS_PER_ENTRY = 10_000, 100
# An axis is shared out if it gives each rank this many entries. Otherwise a reduced one is, and the parts are merged.
MIN_SHARE = 64

Runner = Callable[[Program, Sequence[Tensor]], Sequence[Tensor]]


@lru_cache(maxsize=256)
def split_of(program: Program, ranks: int) -> Var | None:
    """The variable whose range the ranks divide, if sharing the step is worth it."""
    entries = sum(math.prod(output.shape) for output in program)
    has_own_route = any(isinstance(node, Call) and not node.function.is_formula for node in postorder(program))
    is_slight = operations(program) < max(MIN_OPERATIONS, OPERATIONS_PER_ENTRY * entries)
    if ranks == 1 or has_own_route or is_slight or isinstance(program[0], Listing):
        return None
    axes = [var for var in program[0].binds if var.role in ("lane", "row", "outer")]
    shared = (var for var in axes if all(var in output.binds for output in program))
    axis = max(shared, key=lambda var: var.size, default=None)
    body = program[0].body
    rows = [var for var in body.binds if var.role == "row" and isinstance(body, Reduce)]
    if rows and (axis is None or axis.size < min(MIN_SHARE * ranks, rows[0].size)):
        axis = rows[0]
    return axis if axis is not None and axis.size >= ranks else None


def run_shared(program: Program, tensors: Sequence[Tensor], var: Var, ranks: Ranks, run: Runner) -> Sequence[Tensor]:
    """`run` evaluates a program on this rank alone."""
    part = ranks.share(var.size)
    # A step that reduces along both its loops has outputs of both sorts.
    cut = [output for output in program if var in output.binds]
    reduced = [output for output in program if var not in output.binds and isinstance(output, Array)]
    accumulator = Accumulator(reduced)
    with ranks.together():
        values = run(*restrict((*cut, *accumulator.fields), {var: part}, tensors))
    if isinstance(program[0], Scatter):
        return [reduce(torch.add, ranks.gather(values[0]))]
    results = {
        out: _joined(value, out.binds.index(var), var.size, ranks) for out, value in zip(cut, values, strict=False)
    }
    if reduced:
        fields = zip(values[len(cut) :], accumulator.fields, strict=True)
        own = [v + part.start if f.body.label in ("argmax", "argmin") else v for v, f in fields]
        state = merge_all(zip(*map(ranks.gather, own), strict=True), Merger(accumulator, own[0].device))
        results.update(zip(reduced, (state[field] for field in accumulator.results), strict=True))
    return [results[output] for output in program]


def _joined(value: Tensor, axis: int, size: int, ranks: Ranks) -> Tensor:
    padded = value.new_zeros((*value.shape[:axis], -(-size // ranks.count), *value.shape[axis + 1 :]))
    padded.narrow(axis, 0, value.shape[axis]).copy_(value)
    parts = ranks.gather(padded)
    return torch.cat([part.narrow(axis, 0, len(ranks.share(size, rank))) for rank, part in enumerate(parts)], axis)


def exchange_bytes(program: Program, var: Var, ranks: int) -> int:
    """What a rank allocates in order to join the parts."""
    size = size_in_bytes(*program)
    is_cut = isinstance(program[0], Array) and var in program[0].binds
    return size + 2 * size // ranks if is_cut else 3 * size * (ranks + 2)

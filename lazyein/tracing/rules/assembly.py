"""Rules that build a small vector or matrix of a pair from another. For one side alone, torch's own call is hoisted."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch

from lazyein.formula.expr import Array, Const, Expr, apply, where, working_type
from lazyein.tracing.arrays import at, build
from lazyein.tracing.rules.indexing import along, join
from lazyein.tracing.rules.registry import Invocation, Unsupported, require_pairs, rule
from lazyein.tracing.rules.views import reshape


@rule("narrow", is_view=True)
def _narrow(call: Invocation, input: Array, dim: int, start: Any, length: int) -> Array:
    if isinstance(start, Array):
        raise Unsupported
    call.on_views()
    start = start + input.shape[dim] if start < 0 else start
    return along(input, dim, slice(start, start + length))


@rule("hstack", "vstack")
def _stack_flat(call: Invocation, tensors: Sequence[Array]) -> Array:
    require_pairs(*tensors)
    result, is_vertical = call.on_tiny(), call.function.__name__ == "vstack"
    parts = [reshape(part, (*[1] * (1 + is_vertical - part.ndim), *part.shape)) for part in tensors]
    return join(parts, 0 if is_vertical or result.ndim == 1 else 1, result.dtype)


@rule("diag", "diag_embed")
def _diag(call: Invocation, input: Array) -> Array:
    require_pairs(input)
    call.on_tiny()
    if call.function.__name__ == "diag" and input.ndim == 2:
        return build([min(input.shape)], lambda indices: at(input, indices * 2))
    return build([*input.shape, input.shape[-1]], lambda ij: where(ij[-2].eq(ij[-1]), at(input, ij[:-1]), 0))


@rule("diff")
def _diff(call: Invocation, input: Array, n: int = 1, dim: int = -1) -> Array:
    require_pairs(input)
    call.on_tiny()
    if input.dtype == torch.bool or n >= input.shape[dim]:
        raise Unsupported

    def difference(x: Array, _: int) -> Array:
        later, earlier = (along(x, dim, part) for part in (slice(1, None), slice(-1)))
        working = working_type(x.dtype)
        return Array(later.binds, (later.body.to(working) - earlier.body.to(working)).to(x.dtype))

    return reduce(difference, range(n), input)


@rule("pad")
def _pad(call: Invocation, input: Array, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Array:
    require_pairs(input)
    if mode != "constant" or min(pad, default=0) < 0 or 0 in input.shape:
        raise Unsupported
    call.on_tiny()
    margins = [*[(0, 0)] * (input.ndim - len(pad) // 2), *reversed(list(zip(pad[::2], pad[1::2], strict=True)))]

    def entry(indices: list[Expr]) -> Expr:
        is_inside = Const(True, torch.bool)
        for axis, (size, (before, after)) in enumerate(zip(input.shape, margins, strict=True)):
            if before or after:
                place = indices[axis] - before
                is_inside, indices[axis] = is_inside & (place >= 0) & (place < size), apply("guard", place, size)
        return where(is_inside, at(input, indices), value or 0)

    return build([size + sum(margin) for size, margin in zip(input.shape, margins, strict=True)], entry)

"""Functions that have no rule: the formula calls them whole."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lazyein.errors import TraceError
from lazyein.formula.expr import ZERO, Array, Call, Pick, Source, Var
from lazyein.formula.opaque import Autocast, Hole, TorchCall, freeze, tensors_in
from lazyein.formula.resizing import symbols_in
from lazyein.formula.walk import seal
from lazyein.shapes.fakes import faking
from lazyein.shapes.sizes import hashable, shape_of
from lazyein.tracing.arrays import build, scalar
from lazyein.tracing.rules.registry import Invocation, ones
from lazyein.tracing.trace import Observer

# A larger stand-in is one number, expanded, which a few functions refuse.
MAX_PROBE_ENTRIES = 2**20


def call_whole(
    name: str, call: Invocation, entrywise: Sequence[Var] | None = None, autocast: Autocast | None = None
) -> Any:
    """The call's results as arrays. With `entrywise`, the axes of its result, it is made once for each entry."""
    operands: list[Array] = []

    def hole(value: Any) -> Any:
        if not isinstance(value, Array):
            return value
        if entrywise is not None:  # an operand keeps one axis if it had any, so that dtypes promote as before
            value = build([1], lambda _: value.body) if value.ndim else scalar(value.body)
        operands.append(value)
        return Hole(len(operands) - 1)

    function = TorchCall(name, (), call.function, freeze((call.args, list(call.kwargs.items())), hole), autocast)
    returned, parts, temporaries = _probe(function, operands)
    results = tuple(Source(slot, shape_of(part.shape[1:]), part.dtype) for slot, part in enumerate(parts))
    function = replace(function, results=results, temporaries=temporaries)
    node = Call(function, [_sealed(array, entrywise is None) for array in operands])
    if entrywise is None:
        arrays = [build(r.shape, lambda indices, r=r: Pick(node, r, indices)) for r in results]  # type: ignore[misc]
    else:
        arrays = [Array(entrywise, Pick(node, result, [ZERO] * len(result.shape))) for result in results]
    if isinstance(returned, Tensor):
        return arrays[0]
    return type(returned)([None if part is None else arrays.pop(0) for part in returned])


class _Tally(Observer):
    """Adds up the tensors that a function makes on its way to its result."""

    allocated = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not func.is_view and func is not torch.ops.aten._unsafe_view.default:
            parts = result if isinstance(result, tuple | list) else [result]
            self.allocated += sum(part.numel() * part.element_size() for part in parts if isinstance(part, Tensor))
        return result


def _sealed(array: Array, binds_its_axes: bool) -> Array:
    """The array as an operand. An entrywise operand's body keeps the outer axes free."""
    return seal(array if binds_its_axes else Array([Var("unit", 0, 1)] * array.ndim, array.body))


def _probe(function: TorchCall, operands: Sequence[Array]) -> tuple[Any, tuple[Tensor, ...], int]:
    """What the function returns, its tensors for a batch of one, and the bytes that it allocated.

    Running it under vmap shows that the tiled backend can.
    """

    def attempt(tensors: Sequence[Tensor]) -> tuple[Any, tuple[Tensor, ...], int]:
        returned = []

        def record(*entries: Tensor) -> tuple[Tensor, ...]:
            returned.append(function.call(*entries))
            if not isinstance(returned[0], Tensor | tuple | list):
                raise TraceError(f"{function.name} gives a Python value, which cannot depend on an index.")
            return tensors_in(returned[0])

        with _Tally() as tally:
            parts = torch.vmap(record)(*tensors)
        return returned[0], parts, hashable(tally.allocated)

    if symbols := symbols_in([function, *(array.shape for array in operands)]):
        with faking(symbols[0]):
            return attempt([ones([1, *array.shape], array.dtype) for array in operands])
    blanks = [ones([], array.dtype).expand(1, *array.shape) for array in operands]
    blanks = [blank.contiguous() if blank.numel() <= MAX_PROBE_ENTRIES else blank for blank in blanks]
    try:
        return attempt(blanks)
    except TraceError:
        raise
    except Exception as error:
        with contextlib.suppress(Exception):  # The made-up values may be at fault, as in the inverse of all ones.
            return attempt([torch.empty_like(blank, device="meta") for blank in blanks])
        if "vmap" not in str(error) and "Batching rule" not in str(error):
            raise
        raise TraceError(f"{function.name} cannot run on many entries at once: {error}") from None

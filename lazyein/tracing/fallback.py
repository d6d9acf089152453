"""Functions that have no rule: the formula calls them whole."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lazyein._torch import UNSAFE_VIEW, Observer
from lazyein.errors import TraceError
from lazyein.formula.expr import ZERO, Array, Call, Pick, Source, Var
from lazyein.formula.opaque import Autocast, Hole, TorchCall, freeze, tensors_in
from lazyein.formula.resizing import symbols_in
from lazyein.formula.walk import seal
from lazyein.shapes.fakes import faking
from lazyein.shapes.sizes import hashable, shape_of
from lazyein.tracing.arrays import build, scalar
from lazyein.tracing.rules.registry import Invocation, ones

# A larger stand-in is one number, expanded, which a few functions refuse.
MAX_PROBE_ENTRIES = 2**20


def call_whole(
    name: str, call: Invocation, entrywise: Sequence[Var] | None = None, autocast: Autocast | None = None
) -> Any:
    """The call's results as arrays. With `entrywise`, the axes of its result, it is made once for each entry."""
    if name.startswith("as_strided"):
        raise TraceError(f"{name} reads a tensor's memory, and a value that depends on an index has none. Index it.")
    operands: list[Array] = []

    def hole(value: Any) -> Any:
        if not isinstance(value, Array):
            return value
        if entrywise is not None:  # an operand keeps one axis if it had any, so that dtypes promote as before
            value = build([1], lambda _: value.body) if value.ndim else scalar(value.body)
        operands.append(value)
        return Hole(len(operands) - 1)

    function = TorchCall(name, (), call.function, freeze((call.args, list(call.kwargs.items())), hole), autocast)
    returned, temporaries = _probe(function, operands)
    results = tuple(Source(slot, shape_of(part.shape), part.dtype) for slot, part in enumerate(tensors_in(returned)))
    function = replace(function, results=results, temporaries=temporaries)
    node = Call(function, [_sealed(array, entrywise is None) for array in operands])
    if entrywise is None:
        arrays = [build(r.shape, lambda indices, r=r: Pick(node, r, indices)) for r in results]  # type: ignore[misc]
    else:
        arrays = [Array(entrywise, Pick(node, result, [ZERO] * len(result.shape))) for result in results]
    if isinstance(returned, Tensor):
        return arrays[0]
    return type(returned)([None if part is None else arrays.pop(0) for part in returned])


class AllocationTally(Observer):
    """Adds up the tensors that a function makes on its way to its result."""

    allocated = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not func.is_view and func is not UNSAFE_VIEW:
            parts = result if isinstance(result, tuple | list) else [result]
            self.allocated += sum(part.numel() * part.element_size() for part in parts if isinstance(part, Tensor))
        return result


def _sealed(array: Array, binds_its_axes: bool) -> Array:
    """The array as an operand. An entrywise operand's body keeps the outer axes free."""
    return seal(array if binds_its_axes else Array([Var("unit", 0, 1)] * array.ndim, array.body))


def _probe(function: TorchCall, operands: Sequence[Array]) -> tuple[Any, int]:
    """What the function returns for made-up operands, and the bytes that it allocates."""
    if symbols := symbols_in([function, *(array.shape for array in operands)]):
        with faking(symbols[0]):
            return _try_out(function, [ones(list(array.shape), array.dtype) for array in operands])
    stand_ins = [_stand_in(array) for array in operands]
    try:
        found = _try_out(function, stand_ins)
    except TraceError:
        raise
    except Exception:
        with contextlib.suppress(Exception):  # The made-up values may be at fault, as they are for `cholesky`.
            return _try_out(function, [torch.empty_like(tensor, device="meta") for tensor in stand_ins])
        raise
    if not all(map(torch.equal, stand_ins, map(_stand_in, operands))):
        raise TraceError(
            f"{function.name} changes one of its arguments in place, and every entry would. "
            "Call it outside the function and index the result, and put modules in eval() mode."
        )
    return found


def _try_out(function: TorchCall, tensors: Sequence[Tensor]) -> tuple[Any, int]:
    """It runs for one entry, and then under vmap, which shows that the tiled backend can run it."""
    returned = function.call(*tensors)
    parts = tensors_in(returned) if isinstance(returned, Tensor | tuple | list) else (returned,)
    if not all(isinstance(part, Tensor) and part.layout == torch.strided for part in parts):
        raise TraceError(f"{function.name} gives a Python value or a sparse tensor, which cannot depend on an index.")
    try:
        with AllocationTally() as tally:
            batched = torch.vmap(lambda *entry: tensors_in(function.call(*entry)))(*(t[None] for t in tensors))
    except Exception as error:
        raise TraceError(f"{function.name} cannot run on many entries at once: {error}") from None
    if [part.shape[1:] for part in batched] != [part.shape for part in parts]:
        raise TraceError(f"{function.name} cannot run on many entries at once: vmap changes its shape.")
    return returned, hashable(tally.allocated)


def _stand_in(array: Array) -> Tensor:
    """A made-up operand, the same each time. Its floats differ, so that a matrix has full rank."""
    if math.prod(array.shape) > MAX_PROBE_ENTRIES:
        return ones([], array.dtype).expand(array.shape)
    if not array.dtype.is_floating_point:
        return ones(list(array.shape), array.dtype)
    return torch.from_numpy(np.random.default_rng(0).uniform(0.5, 1, array.shape)).to(array.dtype)

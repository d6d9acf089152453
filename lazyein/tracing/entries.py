"""Running a function of indices, to get the formula of its result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lazyein.errors import ShapeError, TraceError
from lazyein.formula.expr import NUMBERS, Array, Const, Expr, Var
from lazyein.formula.walk import sources
from lazyein.shapes.fakes import is_recorded
from lazyein.shapes.sizes import example, shape_of
from lazyein.tracing.arrays import indices_of, over, scalar
from lazyein.tracing.foreign import raise_if_foreign
from lazyein.tracing.inference import accepts_inference_tensors
from lazyein.tracing.keywords import keywords_of
from lazyein.tracing.operands import Readable
from lazyein.tracing.trace import Trace
from lazyein.tracing.value import Value, has_values


class _ValuesFirst(TorchFunctionMode):
    """Keeps traced values from a recorder's own modes. That of torch.export would turn `x[i]` into `x[int(i)]`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if has_values([args, *(kwargs or {}).values()]):
            return Value.__torch_function__(func, types, args, kwargs)
        return func(*args, **keywords_of(func, kwargs))


def call_on_indices(trace: Trace, function: Callable[..., Any], indices: Sequence[Expr]) -> Array:
    """What the function returns, as an array whose body may depend on the indices."""
    try:
        with _ValuesFirst() if is_recorded() else nullcontext():
            result = function(*[Value(scalar(index), trace, is_aliased=True) for index in indices])
    except Exception as error:
        raise_if_foreign(error)
        raise
    if isinstance(result, Value):
        if result.trace_of is not trace:
            raise TraceError("the function returns a value from another index function's run.")
        if trace.expired and not trace.expired.isdisjoint(sources([result.array])):
            raise TraceError("a value from inside le.grad's function was kept. Compute it again outside le.grad.")
        return result.array
    if isinstance(result, Tensor | Readable | np.ndarray):
        return trace.lift(result)
    if isinstance(result, (*NUMBERS, np.generic)):
        return scalar(Const(trace.lift(result), torch.tensor(example(result)).dtype))
    raise TraceError(
        f"an index function must return a tensor or a number, not {type(result).__name__}. "
        "To return several values, torch.stack them."
    )


@accepts_inference_tensors
def trace_entry(function: Callable[..., Any], shape: Sequence[int], name: str) -> tuple[Array, Sequence[Any]]:
    """The array of a function that gives one entry of a known shape, and the operand in each slot."""
    variables = [Var("entry", place, size) for place, size in enumerate(shape_of(shape))]
    with Trace() as trace:
        entry = call_on_indices(trace, function, indices_of(variables))
    if entry.ndim:
        raise ShapeError(f"{name} must return one entry, but returned shape {entry.shape}.")
    return _over(tuple(variables), entry.body), trace.items


_over = lru_cache(maxsize=1024)(over)

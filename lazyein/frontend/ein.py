"""Index functions."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import islice, product
from types import FunctionType
from typing import Any, NamedTuple, overload

import torch
from torch import Tensor

from lazyein._options import Options
from lazyein.dag.constants import as_built_now
from lazyein.dag.devices import indices_on, on_one_device
from lazyein.errors import LazyEinError, ShapeError
from lazyein.formula.checks import Fault, make_safe
from lazyein.formula.expr import TRUE, Array, Const, Var
from lazyein.formula.walk import body_at
from lazyein.frontend import messages
from lazyein.frontend.recognition import to_node
from lazyein.frontend.sizes import Conflict, Sizes, bare_sizes, infer_sizes
from lazyein.lazy import LazyTensor
from lazyein.runtime.eager import entry_point
from lazyein.runtime.execution import first_fault
from lazyein.shapes.fakes import refuse_jit_trace, unrecorded
from lazyein.tracing.arrays import over
from lazyein.tracing.entries import call_on_indices
from lazyein.tracing.inference import accepts_inference_tensors
from lazyein.tracing.keys import as_integer
from lazyein.tracing.trace import Trace, current_trace
from lazyein.tracing.value import Value

Shape = Sequence[int | None] | int | None
IndexFunction = Callable[..., Any]

# How many corners of the index range are tried for a read out of range, before all of it is searched.
MAX_CORNERS = 64


@overload
def ein(f: IndexFunction, shape: Shape = None) -> LazyTensor: ...
@overload
def ein(f: None = None, shape: Shape = None) -> Callable[[IndexFunction], LazyTensor]: ...
@entry_point
def ein(f: IndexFunction | None = None, shape: Shape = None) -> Any:
    """The lazy tensor whose entry at (i, j, ...) is `f(i, j, ...)`. Also a decorator.

    Args:
        f: Plain torch, with one index for each parameter that has no default. If it returns a vector or a matrix,
            those axes come last.
        shape: An int or None for each index. Sizes that are not given follow from what the indices read.
    """
    if f is None:
        return partial(ein, shape=shape)
    if (trace := current_trace()) is not None:
        nested = Value(_nested(trace, f, shape), trace)
        return nested if torch.is_grad_enabled() else nested.clone()  # f may return what was computed with gradients
    array, trace = _traced(f, shape)
    is_on_cpu = trace.device.type == "cpu"
    operands = trace.items if is_on_cpu else indices_on(trace.device, on_one_device(trace.items))
    node = as_built_now(to_node(array, operands, trace.device))
    if not is_on_cpu:  # as on the CPU, it turns stale if an index that was copied changes
        node._watch(item for item, operand in zip(trace.items, operands, strict=True) if item is not operand)
    if trace.watched:
        node._watch([tensor() for tensor in trace.watched])
    return node


@entry_point
def ein_arr(f: IndexFunction, shape: Shape = None) -> Tensor:
    """`ein(f, shape).evaluate()`"""
    return ein(f, shape).evaluate()


@entry_point
def infer_output_shape(f: IndexFunction) -> tuple[int, ...]:
    """The shape of `ein(f)`, with nothing computed."""
    return tuple(_traced(f, None)[0].shape)


@entry_point
def sum(f: IndexFunction, shape: Shape = None) -> Any:
    """The sum of `f` over all its indices, for use inside an index function."""
    summed = ein(f, shape)
    count = len(_index_names(f, shape))
    return summed.sum(tuple(range(count))) if count else summed


class _Run(NamedTuple):
    """One call of an index function."""

    indices: tuple[Var, ...]
    result: Array
    sizes: Sizes

    @property
    def missing(self) -> list[Var]:
        return [index for index in self.indices if index not in self.sizes]


def _run(trace: Trace, f: IndexFunction, shape: Shape) -> _Run:
    names = _index_names(f, shape)
    indices = tuple(trace.new_index(name) for name in names)
    trace.sizes |= {i: size for i, size in zip(indices, _given_sizes(shape, names), strict=True) if size is not None}
    try:
        result = call_on_indices(trace, f, indices)
        known = bare_sizes(trace.reads, trace.sizes)
    except Conflict as found:
        error = messages.conflict(found.args, indices, trace.indices, trace.items, f)
        raise messages.located(error, f) from None
    except (LazyEinError, IndexError) as error:
        if trace.is_provisional and isinstance(error, ShapeError | IndexError):  # the made-up size has got out
            error.args = (
                "the size of a nested index is not known where it is needed. Pass shape= to the nested call.",
            )
        messages.located(error, f)
        raise
    return _Run(indices, result, known if trace.is_provisional else infer_sizes(indices, result.body, known))


@accepts_inference_tensors
def _traced(f: IndexFunction, shape: Shape) -> tuple[Array, Trace]:
    refuse_jit_trace()
    with Trace() as trace:
        run = _run(trace, f, shape)
    if trace.is_provisional:
        with Trace(run.sizes, is_final=True) as trace:
            run = _run(trace, f, shape)
    _require_sizes(run, trace, f)
    array, fault = _checked(_with_sizes(run.indices, run.result, tuple(run.sizes[i] for i in run.indices)))
    if fault is not None:
        raise messages.located(messages.out_of_range(fault.size, run.result.body, run.indices, run.sizes), f)
    return array, trace


def _nested(trace: Trace, f: IndexFunction, shape: Shape) -> Array:
    run = _run(trace, f, shape)
    if run.missing and not trace.is_final:
        trace.is_provisional = True  # its size may follow from an outer index whose reads are still to come
    else:
        _require_sizes(run, trace, f)
    return _with_sizes(run.indices, run.result, tuple(run.sizes.get(index, 1) for index in run.indices))


def _require_sizes(run: _Run, trace: Trace, f: IndexFunction) -> None:
    if run.missing:
        raise messages.located(messages.unsized(run.missing, run.indices, trace.indices), f)


@lru_cache(maxsize=1024)
def _with_sizes(indices: tuple[Var, ...], result: Array, sizes: tuple[int, ...]) -> Array:
    sized = [Var(index.role, index.number, size) for index, size in zip(indices, sizes, strict=True)]
    return over([*sized, *result.binds], body_at(Array(indices, result.body), *sized))


@lru_cache(maxsize=1024)
def _checked(array: Array) -> tuple[Array, Fault | None]:
    """The array with the reads that depend only on its indices settled, and one that is out of range, if any is."""
    (array,), faults = make_safe([array], only_static=True)
    for fault in faults.values():
        condition = fault.occurs & fault.is_used
        corners = product(*([Const(0), Const(var.size - 1)] for var in condition.free))
        if any(body_at(Array(condition.free, condition), *corner) is TRUE for corner in islice(corners, MAX_CORNERS)):
            return array, fault
    with unrecorded():
        return array, first_fault(faults.values(), [], torch.device("cpu"), Options())


def _index_names(f: IndexFunction, shape: Shape) -> Sequence[str]:
    if type(f) is FunctionType and not f.__code__.co_flags & inspect.CO_VARARGS:  # spares inspect's 20 µs
        return f.__code__.co_varnames[: f.__code__.co_argcount - len(f.__defaults__ or ())]
    if not callable(f):
        raise TypeError(f"expected a function of indices, not a {type(f).__name__}. For a tensor, use le.lazify.")
    parameters = inspect.signature(f.forward if isinstance(f, torch.nn.Module) else f).parameters.values()
    names = [p.name for p in parameters if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
    for rest in (p.name for p in parameters if p.kind is p.VAR_POSITIONAL):
        if shape is None:
            raise ShapeError(f"*{rest} does not say how many indices there are. Pass shape=, with None for any size.")
        names += [f"{rest}[{n}]" for n in range((len(shape) if isinstance(shape, Sequence) else 1) - len(names))]
    return names


def _given_sizes(shape: Shape, names: Sequence[str]) -> list[int | None]:
    if shape is None:
        return [None] * len(names)
    given = shape if isinstance(shape, Sequence) else [shape]
    try:
        sizes = [None if size is None else as_integer(size) for size in given]
    except TypeError:
        sizes = [-1]
    if len(sizes) != len(names) or any(size is not None and size < 0 for size in sizes):
        raise ShapeError(
            f"shape must hold a non-negative int or None for each of ({', '.join(names)}), but is {shape!r}."
        )
    return sizes

"""Torch's functions, methods and operators on lazy tensors. All three go through `dispatch`."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lazyein.dag.constants import as_built_now
from lazyein.formula.expr import NUMBERS
from lazyein.formula.reductions import PLAIN_REDUCTIONS
from lazyein.lazy.base import DEFAULTS, LazyTensor
from lazyein.lazy.cached import cache
from lazyein.lazy.cat import concatenate
from lazyein.lazy.formula import derive
from lazyein.lazy.index import select_along_axes
from lazyein.lazy.non_lazy import lazify
from lazyein.lazy.rebatched import expand_batch, squeeze_batch
from lazyein.lazy.transposed import TransposedLazyTensor
from lazyein.operations import algebra, conversion, extremes, structural
from lazyein.operations.rearrangement import rearrange
from lazyein.runtime.eager import entry_point
from lazyein.tracing.lowering import (
    BINARY_OPERATORS,
    COMPARISON_OPERATORS,
    UNARY_OPERATORS,
    Attribute,
    meaning_of,
    python_operator,
)
from lazyein.tracing.pointwise import is_pointwise
from lazyein.tracing.rules.registry import Unsupported
from lazyein.tracing.rules.views import CASTS
from lazyein.tracing.value import has_values, trace_call

REARRANGEMENTS = ("T", "mT", "transpose", "permute", "reshape", "flatten", "squeeze", "unsqueeze", "expand")
REDUCTIONS = (*PLAIN_REDUCTIONS, "mean", "argmax", "argmin", "logsumexp", "any", "all", "trace")
# Besides the pointwise functions, these become a node that is a formula of its operands.
DERIVED = (*REDUCTIONS, "softmax", "log_softmax", "mH", "conj", "diagonal", "tril", "triu", *CASTS)
# Functions of several tensors, which are not methods.
JOINS: dict[str, Callable[..., Any]] = {
    "cat": concatenate,
    "concat": concatenate,
    "concatenate": concatenate,
    "kron": algebra.kron,
    "block_diag": algebra.block_diag,
    "einsum": algebra.einsum,
}
# These run a node's hooks, which may read its tensors.
_THROUGH_HOOKS = frozenset({"getitem", "diagonal", "trace", "mH", "to", *CASTS, *REARRANGEMENTS})
# Where these have nothing to do, torch returns their input itself, which keeps its gradient in any mode.
_MAY_RETURN_INPUT = frozenset({"to", "conj", "positive", "flatten", *CASTS})
# Any other array is another library's, and is lazified.
_NATIVE = (LazyTensor, Tensor, np.ndarray, np.generic)


def _diag(input: LazyTensor, diagonal: int = 0) -> Tensor:
    """The diagonal of the matrix, or of each in a batch. As in torch, a vector gives the matrix instead."""
    return input.evaluate().diag(diagonal) if input.ndim < 2 else input.diagonal(diagonal, -2, -1).evaluate()


# Operations with code of their own.
SPECIAL: dict[str, Callable[..., Any]] = {
    "getitem": structural.getitem,
    "matmul": structural.matmul,
    "max": partial(extremes.extreme, torch.max),
    "min": partial(extremes.extreme, torch.min),
    "topk": extremes.topk,
    "diag": _diag,
    "to": conversion.to,
    "detach": conversion.detach,
}

DEFAULTS.update(
    derive=derive,
    getitem=select_along_axes,
    product=structural.product_by_formula,
    transpose=TransposedLazyTensor,
    expand_batch=expand_batch,
    squeeze_batch=squeeze_batch,
)


def dispatch(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if has_values(args) or has_values(list(kwargs.values())):
        return trace_call(function, args, kwargs)
    name, _, in_place, _ = meaning_of(function)
    if in_place or kwargs.get("inplace") or kwargs.get("out") is not None:
        raise TypeError(f"{name} cannot write in place with a lazy tensor. Use its result, or .evaluate() first.")
    kwargs = {key: value for key, value in kwargs.items() if key not in ("inplace", "out")}
    args = tuple([x if isinstance(x, _NATIVE) or not hasattr(x, "shape") else lazify(x) for x in args])
    try:
        if name in _THROUGH_HOOKS and args and isinstance(args[0], LazyTensor):
            args[0]._check_before_rule()
        result = _apply(function, args, kwargs)
    except Exception:
        for operand in args:  # an input with a new shape or dtype is the cause, whatever failed first
            if isinstance(operand, LazyTensor):
                operand._check_fresh()
        raise
    return result if name in _MAY_RETURN_INPUT and args and result is args[0] else as_built_now(result)


def _apply(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name, swapped, _, is_torch = meaning_of(function)
    try:
        if is_torch and name in SPECIAL:
            return SPECIAL[name](*(args[::-1] if swapped else args), **kwargs)
        if is_torch and name in JOINS:
            return JOINS[name](*args, **kwargs)
        if is_torch and name in REARRANGEMENTS and args:
            return rearrange(function, *args, **kwargs)
        if is_torch and (name in DERIVED or name in REARRANGEMENTS or is_pointwise(name)):
            args = tuple(lazify(x) if isinstance(x, Tensor) and x.layout != torch.strided else x for x in args)
            plain = derive(function, *args, **kwargs)
            structured = algebra.structured(name, plain, args[::-1] if swapped else args, kwargs)
            return plain if structured is None else structured
    except Unsupported:
        pass
    raise TypeError(
        f"{name} with these arguments has no lazy form, and nothing turns dense unasked. Call .evaluate() first."
    )


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    @entry_point
    def method(*args: Any, **kwargs: Any) -> Any:
        return dispatch(function, args, kwargs)

    method.__name__ = function.__name__
    method.__doc__ = f"As `torch.Tensor.{function.__name__}`."
    return method


def _operator(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        if not all(hasattr(operand, "shape") or isinstance(operand, NUMBERS) for operand in operands):
            return NotImplemented
        return dispatch(function, operands[::-1] if reflected else operands, {})

    return method


def _pointwise_method(self: LazyTensor, name: str) -> Any:
    """There are some two hundred, which are looked up on use."""
    function = None if name.startswith("_") or name.endswith("_") else getattr(Tensor, name, None)
    if function is not None and not callable(function) and is_pointwise(name):
        return dispatch(Attribute(name), (self,), {})
    if callable(function) and is_pointwise(meaning_of(function).name):
        return partial(_method(function), self)
    if hasattr(type(self), name):  # a property failed, and its own error is the one to see
        return object.__getattribute__(self, name)
    hint = ". For the rest of torch, call .evaluate() first" if function is not None else ""
    raise AttributeError(f"{type(self).__name__} has no attribute {name!r}{hint}.")


def _install() -> None:
    members: dict[str, Any] = {
        "__torch_function__": classmethod(
            lambda cls, func, types, args=(), kwargs=None: dispatch(func, args, kwargs or {})
        ),
        "__getattr__": _pointwise_method,
        "__getitem__": _method(operator.getitem),
        "cache": cache,
    }
    for name in (*REARRANGEMENTS, *DERIVED, *SPECIAL.keys() - {"getitem"}):
        member = getattr(Tensor, name)
        members[name] = _method(member) if callable(member) else property(_method(Attribute(name)))
    for name in (*BINARY_OPERATORS, *COMPARISON_OPERATORS, *UNARY_OPERATORS, "matmul"):
        members[f"__{name}__"] = _operator(python_operator(name))
    for name in (*BINARY_OPERATORS, "matmul"):
        members[f"__r{name}__"] = _operator(python_operator(name), reflected=True)
    for name, member in members.items():
        setattr(LazyTensor, name, member)
    for member in vars(LazyTensor).values():
        inner = next((getattr(member, part) for part in ("fget", "func", "__func__") if hasattr(member, part)), member)
        if isinstance(inner, FunctionType):
            entry_point(inner)


_install()

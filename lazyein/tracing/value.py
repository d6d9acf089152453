"""The stand-in tensors that an index function computes with."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NoReturn

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributions import constraints
from torch.nn import Parameter

from lazyein._torch import (
    IS_ALL_TRUE,
    TO_COPY,
    is_autocast_on,
    is_forward_grad_enabled,
    make_wrapper_subclass,
    no_subclass_function,
)
from lazyein.errors import TraceError
from lazyein.formula.callers import note_caller
from lazyein.formula.expr import Array, Pick
from lazyein.formula.opaque import freeze
from lazyein.formula.printing import describe
from lazyein.tracing.keys import MASK_TYPES, plain_key
from lazyein.tracing.keywords import keywords_of
from lazyein.tracing.lowering import (
    BINARY_OPERATORS,
    COMPARISON_OPERATORS,
    UNARY_OPERATORS,
    Attribute,
    Meaning,
    autocast_of,
    lower,
    meaning_of,
)
from lazyein.tracing.pointwise import is_pointwise
from lazyein.tracing.rules.registry import RULES
from lazyein.tracing.rules.views import CASTS, detach
from lazyein.tracing.trace import Trace, current_trace

# What depends only on a value's shape and dtype, and so can be asked of the stand-in itself.
_FACTS = frozenset({
    "size", "dim", "ndim", "ndimension", "numel", "nelement", "len", "element_size", "itemsize", "layout",
    "is_floating_point", "is_complex", "is_signed", "is_contiguous", "is_sparse", "is_nested", "is_quantized",
    "is_meta", "is_cpu", "is_cuda", "result_type", "hash",
})  # fmt: skip
# What acts on autograd's graph, in which a value has no node. "set" is an assignment, as to `.data`.
_ON_THE_GRAPH = frozenset({
    "register_hook", "register_post_accumulate_grad_hook", "retain_grad", "requires_grad", "backward", "grad", "set",
})  # fmt: skip
_FACTORIES = frozenset({"new_zeros", "new_ones", "new_full", "new_empty", "new_tensor"})
_CONVERSIONS = frozenset({"to", "type", "type_as", "as_tensor", "contiguous", "dropout", *CASTS})
_NEEDS_NUMBERS = (
    "a value that depends on an index was used as a Python number, as by .item(), float(), range(), math.exp(), or "
    "indexing a list or a NumPy array. Use torch functions and tensors: torch.as_tensor(data)[i], torch.stack([a, b])."
)


class Value(Tensor):
    """A tensor without data: one entry's intermediate result, as a formula of the indices.

    It subclasses Tensor so that modules accept it, and so that no route into torch can bypass tracing.
    """

    array: Array
    trace_of: Trace
    is_aliased: bool  # whether, in ordinary torch, another tensor might see a change made to this one in place

    @staticmethod
    def __new__(cls: type[Value], array: Array, trace: Trace, is_aliased: bool = False) -> Value:
        value = make_wrapper_subclass(cls, array.shape, dtype=array.dtype, device=trace.device)
        value.array, value.trace_of, value.is_aliased = array, trace, is_aliased
        return value

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ == "__get__":
            func = Attribute(func.__self__.__name__)
        return trace_call(func, args, keywords_of(func, kwargs))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:  # type: ignore[override]
        raise TraceError(_NEEDS_NUMBERS)

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return torch.Size(self.array.shape)

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self.array.dtype

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self.trace_of.device

    @property
    def requires_grad(self) -> bool:
        return self.trace_of.has_gradient(self.array)

    @requires_grad.setter
    def requires_grad(self, _: bool) -> None:
        raise _no_graph("setting requires_grad")

    @property
    def is_leaf(self) -> bool:  # type: ignore[override]
        return not self.requires_grad

    @property
    def grad_fn(self) -> None:  # type: ignore[override]
        if self.requires_grad:
            raise _no_graph("grad_fn, which a module's backward hook also asks for,")

    def array_in(self, trace: Trace) -> Array:
        if getattr(self, "trace_of", None) is not trace:
            raise _escaped()
        return self.array

    def evaluate(self) -> Value:
        """A nested `ein` gives a value, which stands for the lazy tensor and for its result alike."""
        return self

    def __bool__(self) -> bool:
        if sys._getframe(1).f_globals is vars(constraints):  # a validation, whose verdict `trace_call` ignores
            return True
        raise TraceError(
            "the function branches on a value that depends on an index. "
            "Use torch.where(condition, a, b) for `if`, & | ~ for `and`, `or`, `not`, and torch.maximum for max()."
        )

    def item(self, *_: Any, **__: Any) -> NoReturn:
        raise TraceError(_NEEDS_NUMBERS)

    __index__ = __int__ = __float__ = __complex__ = __array__ = tolist = numpy = item
    __hash__ = object.__hash__

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Value({describe(self.array)})"

    def __format__(self, spec: str) -> str:
        return repr(self)


def _define_operator(dunder: str, function: Callable[..., Any], reflected: bool = False) -> None:
    # Tensor's own operators turn a TypeError, and so a TraceError, into NotImplemented.
    def method(*operands: Any) -> Any:
        return trace_call(function, operands[::-1] if reflected else operands, {})

    setattr(Value, f"__{dunder}__", method)


for _name in (*BINARY_OPERATORS, "matmul"):
    _define_operator(_name, getattr(operator, f"__{_name}__"))
    _define_operator(f"r{_name}", getattr(operator, f"__{_name}__"), reflected=True)
    if _name != "matmul":
        _define_operator(f"i{_name}", getattr(Tensor, f"__i{_name}__"))
for _name in (*COMPARISON_OPERATORS, *UNARY_OPERATORS, "getitem"):
    _define_operator(_name, getattr(operator, f"__{_name}__"))


def has_values(key: Any) -> bool:
    """Whether an argument is a traced value, or a container with one inside."""
    if isinstance(key, (tuple, list)):
        return any(map(has_values, key))
    return has_values((key.start, key.stop)) if isinstance(key, slice) else isinstance(key, Value)


def trace_call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Apply a torch function to traced values, tensors and lazy tensors."""
    if not kwargs and _is_ordinary(function) and (result := _apply_quickly(function, args)) is not None:
        return result
    if function is TO_COPY:  # what torch.as_tensor arrives as
        function = Tensor.to
    meaning = meaning_of(function)
    name = meaning.name
    if name in _FACTS:
        with no_subclass_function():
            return function(*args, **kwargs)
    if name in _ON_THE_GRAPH:
        raise _no_graph("setting an attribute" if name == "set" else function.__name__)
    if name == IS_ALL_TRUE:  # how torch.distributions validates its arguments, which have no values yet
        return torch.tensor(True)
    if name in _FACTORIES and not has_values(args[1:]):
        return function(torch.empty((), dtype=args[0].dtype, device=args[0].device), *args[1:], **kwargs)
    trace = current_trace()
    if trace is None:
        raise _escaped()
    if name in ("setitem", "copy") or kwargs.get("out") is not None:
        raise TraceError("an index function cannot assign into a tensor. Use torch.stack or torch.where.")
    if meaning.in_place or kwargs.get("inplace"):
        return _in_place(trace, meaning, function, args, kwargs)
    if function is torch.embedding:
        function, args, kwargs = F.embedding, _as_functional_embedding(*args, **kwargs), {}
    elif name in ("to", "cpu", "cuda"):
        function, args, kwargs = Tensor.to, (args[0], _dtype_after_move(trace, function, args, kwargs)), {}
    elif name == "getitem" and _needs_conversion(args[1]):
        args = (args[0], tuple(plain_key(args[0].shape, args[1])))
    return _apply(trace, meaning, function, args, kwargs)


@lru_cache(maxsize=1024)
def _is_ordinary(function: Callable[..., Any]) -> bool:
    """Whether `trace_call` has no case for it, and it gives one value."""
    name, _, in_place, is_torch = meaning_of(function)
    is_special = name in _FACTS or name in _CONVERSIONS or name == "embedding"
    return is_torch and not in_place and not is_special and (name in RULES or is_pointwise(name))


def _apply_quickly(function: Callable[..., Any], args: tuple[Any, ...]) -> Value | None:
    """What `_apply` does for plain operands, in a third of its time. Nearly all of a warm `ein` is such calls."""
    trace = current_trace()
    if trace is None or not torch.is_grad_enabled() or is_autocast_on():
        return None
    parts: list[Any] = []
    for arg in args:
        kind = type(arg)
        if kind is Value and vars(arg).get("trace_of") == trace:
            parts.append(arg.array)
        elif kind is int or (kind is float and arg):  # as a key, 0.0 would equal -0.0
            parts.append(arg)
        elif (kind is Tensor or kind is Parameter) and arg.dtype not in MASK_TYPES:
            parts.append(trace.read(arg))
        else:
            return None
    result, is_view, read = _lower_plain(function, torch.get_default_dtype(), *parts)
    if type(result) is not Array:
        return None
    if type(result.body) is Pick:
        note_caller(meaning_of(function).name, result)
    if read:
        trace.reads.append(read)
    if is_view:
        for arg in args:
            if type(arg) is Value:
                arg.is_aliased = True
    return Value(result, trace, is_view)


@lru_cache(maxsize=8192, typed=True)
def _lower_plain(function: Callable[..., Any], default_dtype: torch.dtype, *parts: Any) -> tuple[Any, bool, Any]:
    meaning, arguments = meaning_of(function), freeze((parts, []))
    result = lower(function, arguments, default_dtype, autocast=None)
    return result, meaning.is_view(result), parts if meaning.name == "getitem" else None


def _apply(trace: Trace, meaning: Meaning, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    values: list[Value] = []

    def lift(argument: Any) -> Any:
        if not isinstance(argument, Value):
            return trace.lift(argument)
        values.append(argument)
        return argument.array_in(trace)

    arguments = freeze((args, [pair for pair in kwargs.items() if pair[0] != "inplace"]), lift)
    if meaning.name in ("getitem", "embedding"):
        first, second = arguments.content[0].content[:2]
        trace.reads.append((first, second) if meaning.name == "getitem" else (second, first))
    result = lower(function, arguments, torch.get_default_dtype(), autocast=autocast_of(trace.device))
    detached = not torch.is_grad_enabled() and _is_detaching()
    if meaning.name in _CONVERSIONS and values and values[0] is args[0] and result is values[0].array:
        return args[0]  # as torch does when there is nothing to convert
    is_view = meaning.name not in _CONVERSIONS and meaning.is_view(result)
    for value in values:
        value.is_aliased |= is_view

    def wrap(array: Array | None) -> Value | None:
        if array is None:
            return None
        note_caller(meaning.name, array)
        return Value(detach(None, array) if detached else array, trace, is_view)

    return wrap(result) if isinstance(result, Array) else type(result)([wrap(array) for array in result])


def _as_functional_embedding(
    weight: Any, indices: Any, padding_idx: int = -1, scale_grad_by_freq: bool = False, sparse: bool = False
) -> tuple[Any, ...]:
    """The arguments of `F.embedding`, from those of `torch.embedding`, to which a negative `padding_idx` is none."""
    return indices, weight, padding_idx if 0 <= padding_idx < weight.shape[0] else None, None, 2.0, scale_grad_by_freq


def _escaped() -> TraceError:
    return TraceError(
        "a value that depends on an index was used outside the run of its index function. "
        "Do not keep it. For a derivative inside the function, use le.grad in place of torch.func's transforms."
    )


def _no_graph(what: str) -> TraceError:
    return TraceError(
        f"{what} needs autograd's graph, and a value that depends on an index is not part of one. "
        "Use it outside the function, on an input or on the evaluated result. For a derivative inside, use le.grad."
    )


def _is_detaching() -> bool:
    """With gradients off: whether that is a no_grad block. A custom Function also turns forward mode off."""
    if is_forward_grad_enabled() or torch.is_inference_mode_enabled():
        return True
    raise TraceError(
        "a custom autograd.Function, or a module with a backward hook, was applied to a value that depends on an "
        "index, and its backward would be lost. "
        "Apply it to whole tensors outside the function, or write it in plain torch, using .detach()."
    )


def _needs_conversion(key: Any) -> bool:
    """Whether a key has lists or masks, whose contents decide the result's shape and so cannot be lifted."""
    return any(
        isinstance(item, list | tuple | range | np.ndarray)
        or (not isinstance(item, Value) and getattr(item, "dtype", None) in MASK_TYPES)
        for item in (key if isinstance(key, tuple) else (key,))
    )


def _dtype_after_move(trace: Trace, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.dtype:
    """A formula runs on one device, so a move can only say which that is."""
    blanks = [torch.empty([0] * a.ndim, dtype=a.dtype, device=a.device) if hasattr(a, "shape") else a for a in args]
    moved = function(*blanks, **kwargs)
    if moved.device != trace.device and trace.device.type != "cpu":
        raise TraceError(f"the function moves a value from {trace.device} to {moved.device}. Move its inputs instead.")
    trace.device = moved.device
    return moved.dtype


def _in_place(trace: Trace, meaning: Meaning, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Value:
    target = args[0]
    plain = getattr(Tensor, meaning.name, getattr(torch, meaning.name, None)) if meaning.in_place else function
    reshapes = meaning.name in RULES and RULES[meaning.name].is_view
    if plain is None or reshapes or not isinstance(target, Value) or target.is_aliased:
        raise TraceError(
            f"{meaning.name} in place would change an input, or a value that another one is a view of. "
            "Write a = a + b in place of a += b."
        )
    if not torch.is_grad_enabled() and target.requires_grad:
        raise TraceError(
            f"{meaning.name} in place under no_grad would change a value and keep its old gradient. "
            "Write a + (b - a).detach() for the value of b with the gradient of a."
        )
    result = _apply(trace, meaning, plain, args, kwargs).array
    if result.shape != target.array.shape or not torch.can_cast(result.dtype, target.dtype):
        raise RuntimeError(f"a {result.dtype} result of shape {result.shape} does not fit the tensor changed in place.")
    target.array = Array(result.binds, result.body.to(target.dtype))
    return target

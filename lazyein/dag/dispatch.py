"""The table of operations. Torch's functions, methods and operators on lazy tensors all go through `dispatch`.

`LazyTensor` declares what it can do. The nodes that do it are built on that class, so they enter their code here.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, cast

import numpy as np
from torch import Tensor

from lazyein.dag.constants import as_built_now
from lazyein.dag.devices import call_on_one_device
from lazyein.dag.node import Node
from lazyein.runtime.eager import F
from lazyein.tracing.lowering import meaning_of
from lazyein.tracing.pointwise import is_pointwise
from lazyein.tracing.rules.registry import Unsupported
from lazyein.tracing.rules.views import CASTS
from lazyein.tracing.value import has_values, trace_call

# By name, each operation's code, and whether that takes the torch function before its arguments.
_OPERATIONS: dict[str, tuple[Callable[..., Any], bool]] = {}

REARRANGEMENTS = ("T", "mT", "transpose", "permute", "reshape", "flatten", "squeeze", "unsqueeze", "expand")
# These run a node's hooks, which may read its tensors.
_THROUGH_HOOKS = frozenset({"getitem", "diagonal", "trace", "mH", "to", *CASTS, *REARRANGEMENTS})
# Where these have nothing to do, torch returns their input itself, which keeps its gradient in any mode.
_MAY_RETURN_INPUT = frozenset({"to", "conj", "positive", "flatten", "dropout", *CASTS})
# Any other array is another library's, and is lazified.
_NATIVE = (Node, Tensor, np.ndarray, np.generic)


def operation(*names: str, takes_function: bool = False) -> Callable[[F], F]:
    """Enter the code of these torch functions, or `delegated` members."""

    def enter(code: F) -> F:
        _OPERATIONS.update(dict.fromkeys(names, (code, takes_function)))
        return code

    return enter


def delegated(signature: F) -> F:
    """A member of lazyein's own, whose code is the operation of its name."""
    name = signature.__name__
    return cast(F, wraps(signature)(lambda *args, **kwargs: _OPERATIONS[name][0](*args, **kwargs)))


def dispatch(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if has_values(args) or (kwargs and has_values(list(kwargs.values()))):
        return trace_call(function, args, kwargs)
    name, swapped, in_place, is_torch = meaning_of(function)
    if in_place or kwargs.get("inplace") or kwargs.get("out") is not None:
        raise TypeError(f"{name} cannot write in place with a lazy tensor. Use its result, or .evaluate() first.")
    if not is_torch or not (name in _OPERATIONS or is_pointwise(name)):
        raise _no_lazy_form(name)
    code, takes_function = _OPERATIONS.get(name) or _OPERATIONS["pointwise"]
    kwargs = {key: value for key, value in kwargs.items() if key not in ("inplace", "out")}
    args = tuple(
        [x if isinstance(x, _NATIVE) or not hasattr(x, "shape") else _OPERATIONS["lazify"][0](x) for x in args]
    )
    try:
        if name != "to":  # whose other argument only names a device
            args, kwargs = call_on_one_device(args, kwargs)
        if name in _THROUGH_HOOKS and args and isinstance(args[0], Node):
            args[0]._check_before_rule()
        result = code(function, *args, **kwargs) if takes_function else code(*args[:: -1 if swapped else 1], **kwargs)
    except Unsupported:
        raise _no_lazy_form(name) from None
    except Exception:
        for operand in args:  # an input with a new shape or dtype is the cause, whatever failed first
            if isinstance(operand, Node):
                operand._check_fresh()
        raise
    return result if name in _MAY_RETURN_INPUT and args and result is args[0] else as_built_now(result)


def _no_lazy_form(name: str) -> TypeError:
    return TypeError(
        f"{name} with these arguments has no lazy form, and nothing turns dense unasked. Call .evaluate() first."
    )

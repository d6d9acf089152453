"""One torch call on arrays, as a formula. This is a pure function, so repeated calls cost a cache lookup."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from lazyein._torch import OperatorBase, is_autocast_on, no_autocast
from lazyein.formula.expr import Array, Call, Pick
from lazyein.formula.opaque import Autocast, thaw
from lazyein.formula.resizing import symbols_in
from lazyein.shapes.fakes import is_recorded, show_to_recorder, unrecorded
from lazyein.tracing import solves  # noqa: F401  (enters its rules)
from lazyein.tracing.fallback import call_whole
from lazyein.tracing.pointwise import is_pointwise, lower_pointwise
from lazyein.tracing.rules.registry import RULES, Invocation, Unsupported, call_if_it_binds

BINARY_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
COMPARISON_OPERATORS = ("eq", "ne", "lt", "le", "gt", "ge")
UNARY_OPERATORS = ("neg", "pos", "abs", "invert")

_ALIASES = {
    "truediv": "div", "true_divide": "div", "divide": "div", "multiply": "mul", "subtract": "sub",
    "floordiv": "floor_divide", "mod": "remainder", "negative": "neg", "pos": "positive", "absolute": "abs",
    "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "invert": "bitwise_not",
    "lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift", "and_": "bitwise_and", "or_": "bitwise_or",
    "greater": "gt", "greater_equal": "ge", "less": "lt", "less_equal": "le", "not_equal": "ne",
    "arcsin": "asin", "arccos": "acos", "arctan": "atan", "arctan2": "atan2",
    "arcsinh": "asinh", "arccosh": "acosh", "arctanh": "atanh",
    "clip": "clamp", "fix": "trunc", "expit": "sigmoid", "gammaln": "lgamma", "psi": "digamma",
    "multigammaln": "mvlgamma",
    "_threshold": "threshold",
}  # fmt: skip
# The functions with a rule that autocast runs in lower precision.
_AUTOCAST = frozenset({"matmul", "linalg_matmul", "mm", "bmm", "linear", "einsum"})
# Those whose precision under autocast depends on the device. Torch is then called.
_AUTOCAST_BY_DEVICE = frozenset({"bilinear", "tensordot"})
_KEYWORD_ALIASES = {"axis": "dim", "keepdims": "keepdim"}
# They leave the result as it is. With `options`, linear_cross_entropy works in chunks, and loses gradients under vmap.
_IGNORED_KEYWORDS = ("out", "_stacklevel", "options")


class Meaning(NamedTuple):
    """What a function is, whichever of its spellings was used."""

    name: str
    swapped: bool = False  # a reflected operator
    in_place: bool = False
    is_torch: bool = True

    def is_view(self, result: Any) -> bool:
        """Whether torch's result may share memory with an operand. A call that allocates nothing must."""
        if self.name in RULES and RULES[self.name].is_view:
            return True
        parts = [result] if isinstance(result, Array) else [part for part in result if part is not None]
        calls = (part.body.whole for part in parts if isinstance(part.body, Pick))
        return any(isinstance(call, Call) and not call.function.temporaries for call in calls)


def autocast_of(device: torch.device) -> Autocast | None:
    kind = device.type
    is_on = is_autocast_on() and torch.is_autocast_enabled(kind)
    return Autocast(kind, torch.get_autocast_dtype(kind)) if is_on else None


@lru_cache(maxsize=1024)
def meaning_of(function: Callable[..., Any]) -> Meaning:
    name = getattr(function, "__name__", repr(function))
    module = getattr(function, "__module__", None) or "torch"
    if not module.startswith(("torch", "_operator", "lazyein")) or module.startswith(OperatorBase.__module__):
        return Meaning(f"{module}.{name}", is_torch=False)
    swapped = in_place = False
    if name.startswith("__"):
        name = name.strip("_")
        if name not in BINARY_OPERATORS and name[1:] in (*BINARY_OPERATORS, "div", "matmul"):
            swapped, in_place, name = name[0] == "r", name[0] == "i", name[1:]
    elif name.endswith("_") and name not in _ALIASES:
        in_place, name = True, name[:-1]
    name = name.removeprefix("special_")
    return Meaning(_ALIASES.get(name, name), swapped, in_place)


@lru_cache(maxsize=8192)
def lower(
    function: Callable[..., Any],
    arguments: Any,
    default_dtype: torch.dtype,
    whole_ok: bool = True,
    autocast: Autocast | None = None,
) -> Any:
    """The result of a call whose frozen (args, keyword pairs) hold arrays.

    Raises Unsupported if it would have to be called on whole operands, and `whole_ok` is false.
    """
    with no_autocast(), unrecorded():
        result = _lower(function, arguments, whole_ok, autocast)
    if is_recorded():
        show_to_recorder(symbols_in(result))
    return result


def _lower(function: Callable[..., Any], arguments: Any, whole_ok: bool, autocast: Autocast | None) -> Any:
    name, swapped, _, is_torch = meaning_of(function)

    def narrowed(value: Any) -> Any:
        if autocast and name in _AUTOCAST and isinstance(value, Array) and autocast.applies_to(value.dtype):
            return Array(value.binds, value.body.to(autocast.dtype))
        return value

    args, pairs = thaw(arguments, narrowed)
    kwargs = {key: value for key, value in pairs if key not in _IGNORED_KEYWORDS}
    if function is torch.Tensor.where and len(args) > 1:
        function, args = torch.where, (args[1], args[0], *args[2:])
    call = Invocation(function, args, kwargs)
    if name in ("max", "min") and isinstance(args[1] if len(args) > 1 else kwargs.get("other"), Array):
        name += "imum"
    try:
        if is_torch and name in RULES and not (autocast and name in _AUTOCAST_BY_DEVICE):
            keywords = {_KEYWORD_ALIASES.get(key, key): value for key, value in kwargs.items()}
            return call_if_it_binds(RULES[name].lower, call, *(args[::-1] if swapped else args), **keywords)
        if is_torch and is_pointwise(name) and (name != "where" or len(args) + len(kwargs) == 3):
            return lower_pointwise(name, call, swapped)
    except Unsupported:
        pass
    if not whole_ok:
        raise Unsupported
    return call_whole(name, call, autocast=autocast)


@dataclass(unsafe_hash=True)
class Attribute:
    """A tensor property such as `mT`, as a function that can be cached and pickled."""

    __name__: str

    def __call__(self, tensor: Any) -> Any:
        return getattr(tensor, self.__name__)

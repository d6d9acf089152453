"""Pointwise functions: broadcasting and type promotion, then an op from the table or a composite."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from lazyein.formula.complex_composites import COMPLEX_COMPOSITES, LIKE_REAL
from lazyein.formula.composites import COMPOSITES
from lazyein.formula.expr import COMPARISONS, NUMBERS, Array, Const, Expr, apply, where, working_type
from lazyein.formula.ops import OPS
from lazyein.shapes.sizes import example
from lazyein.tracing.arrays import axes_of, broadcast_shapes, stretched
from lazyein.tracing.fallback import call_whole
from lazyein.tracing.rules.registry import Invocation, Unsupported, call_if_it_binds, ones

# The functions that take real operands to a complex result.
_MAKING_COMPLEX = ("complex", "polar")
# The functions that choose between two values, and their parameters.
_SELECTIONS = {"where": ("condition", "input", "other"), "masked_fill": ("input", "mask", "value")}


@cache
def is_pointwise(name: str) -> bool:
    """Whether torch's function of this name maps entries to entries, whether or not it can be fused."""
    if name in COMPOSITES or name in _SELECTIONS or name in ("real", "imag") or (name in OPS and OPS[name].public):
        return True
    packets = [getattr(torch.ops.aten, spelling, None) for spelling in (name, f"special_{name}") if name[0] != "_"]
    overloads = [getattr(packet, overload) for packet in packets if packet for overload in packet.overloads()]
    return name not in ("clone", "equal") and any(torch.Tag.pointwise in overload.tags for overload in overloads)


def lower_pointwise(name: str, call: Invocation, swapped: bool) -> Any:
    """`swapped` marks a reflected operator, whose operands come in the opposite order."""
    arrays = [value for value in (*call.args, *call.kwargs.values()) if isinstance(value, Array)]
    axes = axes_of(shape := broadcast_shapes(*(array.shape for array in arrays)))
    call = call.over(lambda array: stretched(array, shape) if array.ndim else array)
    # Promotion depends on which operands have axes at all, and on nothing else about their shapes.
    probed = call.run(lambda array: ones([1] if array.ndim else [], array.dtype))
    try:
        if not isinstance(probed, torch.Tensor):
            raise Unsupported
        return Array(axes, _entry(name, call.args[::-1] if swapped else call.args, call.kwargs, probed.dtype))
    except Unsupported:
        return call_whole(name, call, entrywise=axes)


def _entry(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: torch.dtype) -> Expr:
    operands = [value for value in (*args, *kwargs.values()) if isinstance(value, (Array, *NUMBERS))]
    has_complex = any(isinstance(x, complex) or (isinstance(x, Array) and x.dtype.is_complex) for x in operands)
    if name in _SELECTIONS:
        if has_complex and not result.is_complex:
            raise Unsupported  # torch takes such a fill value only if it is real
        return _select(name, dict(zip(_SELECTIONS[name], args, strict=False)) | kwargs, result)
    is_compared = bool(operands) and (result == torch.bool or (has_complex and not result.is_complex))
    common = _common_type(operands) if is_compared else result.to_real() if name in _MAKING_COMPLEX else result

    def operand(value: Any) -> Any:
        if isinstance(value, Array):
            return value.body.to(torch.bool if name.startswith("logical") else common).to(working_type(common))
        if isinstance(value, NUMBERS):
            # Arithmetic on half types keeps a Python number's precision; a comparison rounds it first.
            return Const(value, common if name in COMPARISONS else working_type(common)).to(working_type(common))
        return value

    values = [operand(value) for value in args]
    spelling = _complex_spelling(name) if has_complex else _spelling(name)
    return call_if_it_binds(spelling, *values, **{key: operand(v) for key, v in kwargs.items()}).to(result)


def _spelling(name: str) -> Callable[..., Expr]:
    if name in COMPOSITES:
        return COMPOSITES[name]
    if name not in OPS or not OPS[name].public:
        raise Unsupported
    op = partial(apply, name)
    return (lambda input: op(input)) if len(OPS[name].partials) == 1 else (lambda input, other: op(input, other))


def _complex_spelling(name: str) -> Callable[..., Expr]:
    if name in COMPLEX_COMPOSITES:
        return COMPLEX_COMPOSITES[name]
    if name not in LIKE_REAL:
        raise Unsupported
    return _spelling(name)


def _common_type(operands: list[Any]) -> torch.dtype:
    """The dtype in which a function with a boolean result compares its operands."""
    tiny = [ones([1] if x.ndim else [], x.dtype) if isinstance(x, Array) else example(x) for x in operands]
    return torch.result_type(tiny[0], tiny[-1])


def _select(name: str, given: dict[str, Any], dtype: torch.dtype) -> Expr:
    if len(given) != 3:
        raise Unsupported
    order = _SELECTIONS["where"] if name == "where" else ("mask", "value", "input")
    condition, *choices = operator.itemgetter(*order)(given)
    chosen, other = (x.body.to(dtype) if isinstance(x, Array) else Const(x, dtype) for x in choices)
    return where(condition.body.to(torch.bool), chosen, other)

"""Nodes that are a formula of their operands."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from lazyein.dag.dispatch import operation
from lazyein.dag.node import common_device
from lazyein.dag.products import Route
from lazyein.formula.expr import Array
from lazyein.formula.opaque import freeze
from lazyein.formula.printing import describe
from lazyein.lazy.base import LazyTensor
from lazyein.tracing.lowering import lower, meaning_of
from lazyein.tracing.operands import Operands


class ExpressionLazyTensor(LazyTensor):
    """A node whose entries are already a formula. Its slot n holds operand n."""

    _route: Route | None = None

    def __init__(self, array: Array, operands: Sequence[Any], device: torch.device | None = None) -> None:
        super().__init__(*operands)
        self._array = array
        self._home = common_device(operands) or device or self._home
        if self._is_portable and device is not None:
            self._is_portable = device.type == "cpu"

    def _size(self) -> Sequence[int]:
        return self._array.shape

    def _dtype(self) -> torch.dtype:
        return self._array.dtype

    def _device(self) -> torch.device:
        return self._home

    def _formula(self) -> tuple[Array, Sequence[Any]]:
        return self._array, self._operands


class FormulaLazyTensor(ExpressionLazyTensor):
    """An index function in which `le.ein` recognised no structure. Only `le.ein` makes these."""

    _fields = ("_array", "_operands", "_home")

    def _label(self) -> str:
        return f"{type(self).__name__} {describe(self._array)} of shape"


class DerivedLazyTensor(ExpressionLazyTensor):
    """A torch operation on lazy tensors: elementwise, a reduction, or a change of shape."""

    _fields = ("_name", "_array", "_operands")

    def __init__(self, name: str, array: Array, operands: Sequence[Any]) -> None:
        super().__init__(array, operands)
        self._name = name

    def _label(self) -> str:
        return self._name


def lower_call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, list[Any]]:
    """A torch call on whole tensors and lazy tensors as a formula, by the rules that index functions use."""
    operands = Operands()
    arguments = freeze((args, list(kwargs.items())), operands.lift)
    return lower(function, arguments, torch.get_default_dtype(), whole_ok=False), operands.items


def derive(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The lazy result of a torch call, or a tuple of them."""
    result, operands = lower_call(function, *args, **kwargs)
    name = meaning_of(function).name
    if isinstance(result, Array):
        return DerivedLazyTensor(name, result, operands)
    return tuple(DerivedLazyTensor(name, array, operands) for array in result)


@operation("_derived")
def _derived(base: LazyTensor, function: Callable[..., Any], *args: Any) -> LazyTensor:
    return derive(function, base, *args)

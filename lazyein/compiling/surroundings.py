"""The names that a function reaches, so that giving one a new value starts a new trace."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch

# The search stops after this many objects, which a model of some thousands of layers stays below.
MAX_OBJECTS = 50_000
_PLAIN = (bool, int, float, complex, str, type(None), torch.dtype, torch.device)
_LIBRARIES = frozenset({"torch", "lazyein", "numpy", *sys.stdlib_module_names})
# Where a module keeps what its attributes stand for.
_MODULE_STATE = ("_parameters", "_buffers", "_modules", "training")


class Binding(NamedTuple):
    """`holder[key]`, or the contents of a cell, was `value`."""

    holder: Any
    key: Any
    value: Any


def still_hold(bindings: list[Binding]) -> bool:
    try:
        for holder, key, value in bindings:
            now = holder.cell_contents if key is None else holder[key]
            if now is not value and not (type(now) is type(value) and isinstance(now, _PLAIN) and now == value):
                return False
    except (LookupError, ValueError):  # the name is gone
        return False
    return True


def bindings_of(*roots: Any) -> list[Binding]:
    """Closures, globals, items and attributes, from the roots on. An attribute counts if reachable code names it."""
    names = {"forward", "__call__", *_MODULE_STATE}
    while True:
        known, bindings, pending = len(names), [], list(roots)
        seen: set[int] = set()
        while pending and len(seen) < MAX_OBJECTS:
            if isinstance(item := pending.pop(), (*_PLAIN, torch.Tensor)) or id(item) in seen:
                continue
            seen.add(id(item))
            found = list(_own_bindings(item, names))
            bindings += found
            pending += [binding.value for binding in found] + _parts(item, names)
        if len(names) == known:
            return bindings


def _own_bindings(item: Any, names: set[str]) -> Iterator[Binding]:
    if isinstance(item, FunctionType):
        used = set(_names_in(item.__code__))
        if not _is_library(item):
            names |= used
            yield from (Binding(item.__globals__, n, item.__globals__[n]) for n in used if n in item.__globals__)
        yield from (Binding(cell, None, cell.cell_contents) for cell in item.__closure__ or () if _is_filled(cell))
    elif isinstance(item, dict | list):
        pairs = item.items() if isinstance(item, dict) else enumerate(item)
        yield from (Binding(item, key, value) for key, value in pairs if key is not None)
    elif isinstance(state := getattr(item, "__dict__", None), dict):
        if isinstance(item, torch.nn.Module):
            names.update(getattr(item, "__constants__", ()))
        if not (isinstance(item, ModuleType) and _is_library(item)):
            yield from (Binding(state, name, value) for name, value in state.items() if name in names)


def _parts(item: Any, names: set[str]) -> list[Any]:
    """What the item leads to by ways that cannot change."""
    match item:
        case tuple():
            return list(item)
        case MethodType():
            return [item.__func__, item.__self__]
        case partial():
            return [item.func, item.args, item.keywords]
        case FunctionType():
            return [item.__defaults__, item.__kwdefaults__]
        case property():
            return [item.fget]
    kinds = (kind for kind in type(item).__mro__ if not _is_library(kind))
    return [
        getattr(item, "__wrapped__", None),
        *(m for kind in kinds for name, m in vars(kind).items() if name in names),
    ]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)


def _is_library(item: Any) -> bool:
    name = item.__name__ if isinstance(item, ModuleType) else item.__module__
    return (name or "").partition(".")[0] in _LIBRARIES - {"__main__"}


def _is_filled(cell: CellType) -> bool:
    return cell != CellType()

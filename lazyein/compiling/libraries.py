"""What the search for captured state assumes of torch, NumPy and the standard library, whose code it does not read."""

from __future__ import annotations

import functools
import gc
import importlib
import inspect
import operator
import sys
import threading
import types
from collections import OrderedDict, defaultdict, deque
from contextvars import ContextVar
from pathlib import PurePath
from typing import Any
from weakref import ref

import numpy as np
import torch

from lazyein._torch import FUNCTIONS_CLASS, OperatorBase, OpOverloadPacket, TensorBase
from lazyein.compiling.bindings import PLAIN

_ARRAY_LIBRARIES = frozenset({"torch", "lazyein", "numpy"})
_LIBRARIES = _ARRAY_LIBRARIES | sys.stdlib_module_names - {"__main__"}
# Their functions reach an object only through its special methods. Those of any other may read all its attributes.
_INCURIOUS = _ARRAY_LIBRARIES | {
    "abc", "argparse", "bisect", "builtins", "cmath", "collections", "contextlib", "contextvars", "enum", "functools",
    "heapq", "itertools", "math", "numbers", "operator", "os", "posixpath", "statistics", "sys", "threading", "types",
    "typing", "weakref",
}  # fmt: skip
# Their objects never change, or give what the docs call fixed: random numbers, times and files, or side effects.
_FIXED_HOMES = frozenset({
    "datetime", "decimal", "fractions", "io", "logging", "numpy", "pathlib", "random", "re", "time", "typing",
    "warnings",
})  # fmt: skip
_FIXED = (
    *PLAIN, range, type(...), type(NotImplemented), types.CodeType, types.GenericAlias, types.UnionType,
    types.MemberDescriptorType, types.GetSetDescriptorType, types.MethodDescriptorType, types.WrapperDescriptorType,
    type(threading.Lock()), type(threading.RLock()), np.ndarray, np.generic, torch.layout, torch.memory_format,
    torch.finfo, torch.iinfo, torch.Generator, torch.Stream, torch.ScriptFunction,
    OperatorBase, OpOverloadPacket,
)  # fmt: skip
_FIXED_NAMES = ("_abc_data", "_tuplegetter", "ProcessGroup", FUNCTIONS_CLASS)
# What they refer to cannot be replaced.
FROZEN: tuple[Any, ...] = (
    tuple, frozenset, slice, property, staticmethod, classmethod, functools.partial, operator.itemgetter,
    types.MethodType, types.MethodWrapperType, types.MappingProxyType,
    *(type(view) for table in ({0: 0}, OrderedDict()) for view in (table.keys(), table.values(), table.items())),
)  # fmt: skip
# The types written in C whose whole state the search can read.
_READABLE = frozenset({
    *FROZEN, object, type, dict, OrderedDict, defaultdict, list, deque, set, ContextVar, ref, threading.local,
    functools._lru_cache_wrapper, types.SimpleNamespace, types.FunctionType, types.ModuleType, torch.Size,
    TensorBase,
})  # fmt: skip
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8

# These read attributes by names that are not in the code, and those reach what the code does not lead to.
_REFLECTIVE = (getattr, hasattr, setattr, vars, dir, operator.attrgetter, operator.methodcaller)
_UNBOUNDED = (
    eval, exec, globals, __import__, importlib.import_module, sys._getframe, inspect.currentframe, inspect.stack,
    inspect.getmodule, gc.get_objects,
)  # fmt: skip


def home_of(item: Any) -> str:
    """The package that a module, class or function comes from. A decorator's wrapper does not hide its own."""
    if isinstance(item, types.ModuleType):
        name = vars(item).get("__name__")
    else:
        name = item.__globals__.get("__name__") if isinstance(item, types.FunctionType) else item.__module__
    package = str(name).partition(".")[0]
    return package if package == "__main__" or package.lstrip("_") not in _LIBRARIES else package.lstrip("_")


def is_library(item: Any) -> bool:
    if isinstance(item, type) and item.__module__ in ("abc", "types"):  # as does a class that they made for the user
        return _is_native(item) or vars(sys.modules[item.__module__]).get(item.__name__) is item
    return home_of(item) in _LIBRARIES


def is_installed(scope: Any) -> bool:
    """Whether these globals are those of a package that was installed, and so of none of the user's own files."""
    return not {"site-packages", "dist-packages"}.isdisjoint(PurePath(str(scope.get("__file__"))).parts)


def is_fixed(item: Any) -> bool:
    """Whether a trace may take it as it finds it."""
    kind = type(item)
    if kind is types.BuiltinFunctionType and not isinstance(item.__self__, types.ModuleType):
        return is_fixed(item.__self__)
    if issubclass(kind, type | types.ModuleType | types.FunctionType | types.BuiltinFunctionType):
        return home_of(item) in _FIXED_HOMES
    if issubclass(kind, _FIXED):
        return is_library(kind)
    return home_of(kind) in _FIXED_HOMES or kind.__name__ in _FIXED_NAMES


def is_opaque(kind: type) -> bool:
    """Whether its instances keep state where Python cannot read it, as an iterator does."""
    natives = [base for base in kind.__mro__ if _is_native(base) and base.__basicsize__ > object.__basicsize__]
    return tuple not in natives and any(base not in _READABLE and base not in _FIXED for base in natives)


def is_reflective(item: Any) -> bool:
    """Whether this function or class may read attributes that no code names."""
    is_error = isinstance(item, type) and issubclass(item, BaseException)
    is_curious = is_library(item) and home_of(item) not in _INCURIOUS and not is_error
    return is_curious or any(item is known for known in _REFLECTIVE)


def is_unbounded(item: Any) -> bool:
    return item is sys.modules or any(item is known for known in _UNBOUNDED)


def is_plumbing(item: Any) -> bool:
    return is_unbounded(item) or any(item is module for module in (sys, importlib, inspect))


def _is_native(kind: type) -> bool:
    is_python = kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
    return not is_python or isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType)

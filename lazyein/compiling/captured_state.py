"""The Python state that a function can read, so that a change to it starts a new trace.

The search errs only by finding too much. An attribute counts if reachable code names it, and all attributes count once
that code can compute a name. State that cannot be listed, or cannot be read, is a `TraceError`.
"""

from __future__ import annotations

import gc
import os
import sys
import threading
from argparse import Namespace
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import _GeneratorContextManagerBase as ContextFunction
from functools import _lru_cache_wrapper as Memoized
from importlib.util import resolve_name
from itertools import filterfalse
from operator import attrgetter, methodcaller
from types import BuiltinFunctionType, CellType, FunctionType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from lazyein._torch import GLOBAL_HOOKS, MODULE_STATE, FakeTensor
from lazyein.compiling import libraries
from lazyein.compiling.bindings import PLAIN, Binding, bind, of_attributes, of_contents, of_slot, remembered
from lazyein.compiling.bytecode import names_in
from lazyein.compiling.libraries import home_of, is_library
from lazyein.dag.node import Node
from lazyein.errors import TraceError

# The search gives up after this many objects, which a model of some thousands of layers stays below.
MAX_OBJECTS = 50_000
# What calling a module or a wrapper reads, besides what its own code names.
_CALLING = ("forward", "__call__", "__wrapped__", "training", *MODULE_STATE)
# Special methods count without being named, but for these, which count when something may call them.
_MAKING = frozenset({"__new__", "__init__", "__post_init__"})
_COPYING = frozenset({"__copy__", "__deepcopy__", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__"})
_ASSIGNING = frozenset({"__setattr__", "__delattr__"})
_PRINTING = frozenset({"__repr__", "__str__", "__format__"})
_ON_DEMAND = _MAKING | _COPYING | _ASSIGNING | _PRINTING | {"__eq__", "__ne__", "__dir__", "__init_subclass__"}
# Code that uses one of these names can compute others.
_REFLECTIVE = ("__dict__", "__getattr__", "__getattribute__", "__getstate__", "__match_args__")


class CapturedState:
    """Closures, globals, items and attributes, from the roots on.

    Args:
        with_writes: Whether to include what the code only assigns, counts up or appends to.
        called: The ids of the code that a call ran, if known. Other functions are then not searched.
    """

    def __init__(self, *roots: Any, with_writes: bool = True, called: Collection[int] = ()) -> None:
        self._names, self._with_writes, self._called = set(_CALLING), with_writes, called
        known = 0
        while known < len(self._names):
            known, self._is_reflective = len(self._names), not self._names.isdisjoint(_REFLECTIVE)
            self.bindings: list[Binding] = []
            self._reached: dict[int, Any] = {}
            self._classes: set[type] = set()
            self._memos: dict[Any, int] = {}
            self._pending = list(roots)
            while self._pending:
                if type(item := self._pending.pop()) not in PLAIN and id(item) not in self._reached:
                    self._reached[id(item)] = item
                    self._visit(item)
                if len(self._reached) > MAX_OBJECTS:
                    raise TraceError(f"it reaches over {MAX_OBJECTS:,} objects, too many to watch. Capture fewer.")

    def counts(self, name: str) -> bool:
        return self._is_reflective or name in self._names

    def tensors(self) -> list[Tensor]:
        return [item for item in self._reached.values() if issubclass(type(item), Tensor)]

    def sets_a_seed(self) -> bool:
        """Whether the code may. No recorder sees a generator being set."""
        seeders = (torch.manual_seed, torch.set_rng_state, torch.random.fork_rng)
        return any(f.__name__ in self._names or id(f) in self._reached for f in seeders)

    def holds_blanks(self) -> bool:
        """Whether the state has a tensor without data, as a trace leaves if the function stores what it computes."""
        return any(isinstance(tensor, FakeTensor) for tensor in self.tensors())

    def restore(self) -> None:
        """Undo what has changed since."""
        for binding in self.bindings:
            if not binding.holds():
                binding.restore()
        for memo, misses in self._memos.items():
            if memo.cache_info().misses != misses:
                memo.cache_clear()

    def without_writes(self, earlier: CapturedState) -> list[Binding]:
        """The bindings, less those that the function has changed or added, as in a log. Each trace would void them."""
        holds = {binding.place(): binding.holds() for binding in earlier.bindings}
        written = {owner for (owner, *_), is_kept in holds.items() if not is_kept}
        return [b for b in self.bindings if b.is_absence() or holds.get(b.place(), id(b.owner) not in written)]

    def _watch(self, bindings: Iterable[Binding]) -> None:
        for binding in bindings:
            self.bindings.append(binding)
            self._pending.append(binding.value)

    def _watch_attributes(self, owner: Any, more: Iterable[str] = (), is_named_only: bool = False) -> None:
        table, is_whole = vars(owner), self._is_reflective and not is_named_only
        present = {name for name in table if is_whole and not _is_special(name)}
        present |= {name for name in (*self._names.intersection(table), *more) if name in table}
        absent = None if is_whole else {name for name in self._names - present if name.isidentifier()}
        self._watch(of_attributes(owner, table, present, absent))

    def _visit(self, item: Any) -> None:
        kind = type(item)
        if libraries.is_unbounded(item):
            raise TraceError(f"it uses {getattr(item, '__name__', 'sys.modules')}, so what it reads cannot be listed.")
        if libraries.is_fixed(item) or issubclass(kind, (FakeTensor, torch.SymInt, torch.SymFloat, torch.SymBool)):
            return
        if issubclass(kind, type | FunctionType | BuiltinFunctionType):
            self._names |= _implied_by(item)
        if issubclass(kind, type):
            self._visit_class(item)
            self._pending += [vars(base).get(name) for base in _own_classes(item) for name in _MAKING]
        elif kind is FunctionType:
            self._visit_function(item)
        elif kind is BuiltinFunctionType:
            self._pending += [] if isinstance(item.__self__, ModuleType) else [item.__self__]
        elif issubclass(kind, ModuleType):
            self._visit_module(item)
        elif kind in (attrgetter, methodcaller):
            self._names.add("__dict__")
        elif issubclass(kind, ContextFunction):  # a decorator, which makes its generator anew for each call
            self._pending += [vars(item).get(name) for name in ("func", "args", "kwds")]
        elif libraries.is_opaque(kind):
            raise TraceError(f"it reaches a {kind.__qualname__}, whose state cannot be watched. Read that outside.")
        else:
            self._visit_instance(item)

    def _visit_function(self, function: FunctionType) -> None:
        code = function.__code__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        if is_library(function):
            self._pending += [os.environ] if function is os.getenv else []
            self._pending.append(vars(function).get("__wrapped__"))
        elif self._called and id(code) not in self._called:
            cells = {}
            if vars(function):
                self._watch_attributes(function)
        else:
            names, scope = names_in(code, self._with_writes), function.__globals__
            self._names |= names.attributes - _MAKING  # which `super().__init__` would make count for every class
            self._names |= _MAKING if "__class__" in names.attributes else set()
            cells = {name: cell for name, cell in cells.items() if name in names.cells}
            parts = ("__code__", "__defaults__", "__kwdefaults__")
            self._watch(bind(getattr, function, name) for name in parts if getattr(function, name))
            self._watch_attributes(function)
            builtins = {name for name in names.globals if name not in scope}
            self.bindings += of_attributes(scope, scope, names.globals - builtins, builtins)
            used = [scope.get(name, vars(sys.modules["builtins"]).get(name)) for name in names.globals]
            # An installed package is trusted to use the import system and the stack for its own plumbing alone.
            self._pending += filterfalse(libraries.is_plumbing, used) if libraries.is_installed(scope) else used
            for name in names.imports:
                path = resolve_name(name, scope.get("__package__")).split(".")
                self._pending += [sys.modules.get(".".join(path[: n + 1])) for n in range(len(path))]
        self._watch(bind(getattr, cell, "cell_contents") for cell in cells.values() if cell != CellType())

    def _visit_module(self, module: ModuleType) -> None:
        if not is_library(module):
            self._watch_attributes(module, ["__getattr__"], libraries.is_installed(vars(module)))
            return
        names = self._names.intersection(vars(module) if home_of(module) != "lazyein" else ()) - {"__getattr__"}
        found = list(of_attributes(module, vars(module), names, set()))
        self.bindings += found
        # Torch's functions read nothing of the user's, but the user may have replaced one.
        is_torchs = home_of(module) == "torch"
        self._pending += [b.value for b in found if not is_torchs or isinstance(b.value, ModuleType | FunctionType)]

    def _visit_class(self, kind: type) -> None:
        if kind in self._classes:
            return
        self._classes.add(kind)
        inherited = {name for base in kind.__mro__ if is_library(base) for name in vars(base)}
        for base in _own_classes(kind):
            # Operators call special methods, and a library calls the methods that it lets a subclass replace.
            methods = [name for name, member in vars(base).items() if hasattr(type(member), "__get__")]
            hooks = [name for name in methods if name in inherited or _is_special(name)]
            is_installed = libraries.is_installed(getattr(sys.modules.get(base.__module__), "__dict__", {}))
            self._watch_attributes(base, set(hooks) - _ON_DEMAND - {"__dict__", "__weakref__"}, is_installed)
        if torch.nn.Module in kind.__mro__:
            self._pending += [vars(torch.nn.modules.module)[name] for name in GLOBAL_HOOKS]
        if not is_library(type(kind)):
            self._visit_class(type(kind))

    def _visit_instance(self, item: Any) -> None:
        kind = type(item)
        self._visit_class(kind)
        self._watch(of_contents(item))
        if issubclass(kind, libraries.FROZEN):
            self._pending += [part for part in gc.get_referents(item) if part is not kind]
            self._names |= _MAKING if kind is classmethod else set()
        elif issubclass(kind, dict | set):
            self._pending += [*item, item.default_factory if isinstance(item, defaultdict) else None]
        elif kind is Memoized and not is_library(item):
            self._pending += remembered(item)
            self._memos[item] = item.cache_info().misses
        elif issubclass(kind, Node):
            self._pending += item._operands
            if is_library(kind):  # which never changes, but adds what it has worked out
                return
        if kind in libraries.FROZEN:
            return
        for base in kind.__mro__:
            slots = [name for name, member in vars(base).items() if type(member) is MemberDescriptorType]
            if "__slots__" in vars(base):
                self._watch(of_slot(item, name) for name in slots if is_library(base) or self.counts(name))
        if kind.__dictoffset__ or issubclass(kind, threading.local):
            if not issubclass(kind, Tensor):
                self.bindings += [bind(getattr, item, "__dict__"), bind(getattr, item, "__class__")]
            self._watch_attributes(item, self._read_by_library(item))

    def _read_by_library(self, item: Any) -> Iterable[str]:
        """The attributes that count because code that is not searched may read them, as that of a layer does."""
        if isinstance(item, SimpleNamespace | Namespace):
            return () if self._names.isdisjoint({"__eq__", "__repr__"}) else vars(item)
        homes = {home_of(base) for base in type(item).__mro__ if base is not torch.nn.Module and is_library(base)}
        if homes - {"builtins", "abc", "typing", "lazyein", "torch"}:
            return vars(item)
        is_public_read = isinstance(item, Node) or ("torch" in homes and not isinstance(item, Tensor))
        return [name for name in vars(item) if is_public_read and name[0] != "_"]


def _implied_by(function: Any) -> frozenset[str]:
    """The names that a library's function or class may use on its arguments."""
    if libraries.is_reflective(function):
        return frozenset({"__dict__"} if home_of(function) == "builtins" else {"__dict__", *_MAKING, *_COPYING})
    if function is type:
        return _MAKING
    return _PRINTING if any(function is known for known in (repr, str, format)) else frozenset()


def _own_classes(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if not is_library(base)]


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")

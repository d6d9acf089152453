"""The state that a function reaches, so that a change to it starts a new trace, and a trace leaves no blank in it."""

from __future__ import annotations

import dis
import gc
import sys
from collections import deque
from collections.abc import Callable, Iterator
from functools import _lru_cache_wrapper as Memoized
from functools import lru_cache, partial
from operator import getitem
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch._subclasses import FakeTensor

from lazyein.dag.node import Node

# The search stops after this many objects, which a model of some thousands of layers stays below.
MAX_OBJECTS = 50_000
_PLAIN = (bool, int, float, complex, str, frozenset, type(None), torch.dtype, torch.device)
_LIBRARIES = frozenset({"torch", "lazyein", "numpy", *sys.stdlib_module_names}) - {"__main__"}
# What calling a module reads, besides what its own code names.
_MODULE_STATE = (
    "forward", "__call__", "training", "_parameters", "_buffers", "_modules",
    "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks",
)  # fmt: skip


class Binding(NamedTuple):
    """`read(holder, key)` was `value`."""

    read: Callable[[Any, Any], Any]
    holder: Any
    key: Any
    value: Any


def still_hold(bindings: list[Binding]) -> bool:
    try:
        for read, holder, key, value in bindings:
            now = read(holder, key)
            if now is not value and not is_same(now, value):
                return False
    except (LookupError, ValueError, AttributeError):  # the name is gone
        return False
    return True


def is_same(now: Any, value: Any) -> bool:
    """What cannot change is compared by its parts, since torch.compile does not keep its identity."""
    if type(now) is not type(value):
        return False
    if isinstance(now, tuple):
        return len(now) == len(value) and all(is_same(a, b) for a, b in zip(now, value, strict=True))
    if isinstance(now, partial):
        return is_same(*[(p.func, p.args, tuple(p.keywords.items())) for p in (now, value)])
    if isinstance(now, slice | range):
        return is_same(*[(r.start, r.stop, r.step) for r in (now, value)])
    return now is value or (isinstance(now, _PLAIN) and now == value)


class CapturedState:
    """Closures, globals, items and attributes, from the roots on. An attribute counts if reachable code names it."""

    def __init__(self, *roots: Any) -> None:
        self._names, known = set(_MODULE_STATE), 0
        while known < len(self._names):
            known, pending = len(self._names), list(roots)
            self.bindings: list[Binding] = []
            self._reached: dict[int, Any] = {}
            while pending and len(self._reached) < MAX_OBJECTS:
                if isinstance(item := pending.pop(), _PLAIN) or id(item) in self._reached:
                    continue
                self._reached[id(item)] = item
                if not isinstance(item, torch.Tensor):
                    found = [Binding(*place, place[0](*place[1:])) for place in self._places_in(item)]
                    self.bindings += found
                    pending += [binding.value for binding in found] + self._parts(item)

    def sets_a_seed(self) -> bool:
        """Whether the code may. No recorder sees a generator being set."""
        return not self._names.isdisjoint(("manual_seed", "set_rng_state", "fork_rng"))

    def holds_blanks(self) -> bool:
        """Whether the state has a tensor without data, as a trace leaves if the function stores what it computes."""
        memos = gc.get_referents(*self._memos())
        memos += [value for table in memos if type(table) is dict for value in table.values()]
        return any(map(_is_blank, [*self._reached.values(), *memos]))

    def restore(self) -> None:
        """Undo what has changed since."""
        for binding in self.bindings:
            read, holder, key, value = binding
            if read is _length:
                while len(holder) > value:
                    holder.popitem() if isinstance(holder, dict) else holder.pop()
            elif read is not _members and not still_hold([binding]):
                holder.__setitem__(key, value) if read is getitem else setattr(holder, key, value)
        for memo in self._memos():
            memo.cache_clear()

    def without_logs(self, earlier: CapturedState) -> list[Binding]:
        """The bindings, less the length of each list that the function adds to, which every trace would change."""
        lengths = (b for b in earlier.bindings if b.read is _length and isinstance(b.holder, list))
        logs = {id(b.holder) for b in lengths if len(b.holder) > b.value}
        return [b for b in self.bindings if not (b.read is _length and id(b.holder) in logs)]

    def _memos(self) -> list[Any]:
        return [item for item in self._reached.values() if isinstance(item, Memoized) and not _is_library(item)]

    def _places_in(self, item: Any) -> Iterator[tuple[Callable[[Any, Any], Any], Any, Any]]:
        """What can be given a new value."""
        match item:
            case FunctionType():
                if not _is_library(item):
                    names, loaded = _names_in(item.__code__)
                    self._names |= names
                    yield from ((getitem, item.__globals__, name) for name in loaded if name in item.__globals__)
                yield from ((getattr, cell, "cell_contents") for cell in item.__closure__ or () if _is_filled(cell))
            case dict() | list() | deque():
                yield _length, item, None
                yield from ((getitem, item, key) for key in (item if isinstance(item, dict) else range(len(item))))
            case set():
                yield _members, item, None
            case type() | ModuleType() if _is_library(item):
                pass
            case ModuleType():
                yield from ((getitem, vars(item), name) for name in self._named(item))
            case type():
                for name in (name for name, v in self._named(item).items() if not hasattr(v, "__get__")):
                    yield getattr, item, name  # which can be restored
                    yield getitem, vars(item), name  # which torch.compile guards, in torch 2.11 too
            case _:
                for kind in _own_classes(type(item)):
                    slots = (name for name, v in self._named(kind).items() if isinstance(v, MemberDescriptorType))
                    yield from ((getattr, item, name) for name in slots if hasattr(item, name))
                if isinstance(state := getattr(item, "__dict__", None), dict):
                    if not isinstance(item, Node):  # which adds what it has worked out
                        yield _length, state, None  # a new attribute may hide one of the class
                    is_torchs = _runs_torchs_code(item)
                    yield from ((getitem, state, n) for n in state if n in self._names or (is_torchs and n[0] != "_"))

    def _parts(self, item: Any) -> list[Any]:
        """What the item leads to by ways that cannot change."""
        match item:
            case tuple():
                return [*item, *_own_classes(type(item))]
            case MethodType():
                return [item.__func__, item.__self__]
            case partial():
                return [item.func, item.args, item.keywords]
            case FunctionType():
                return [item.__defaults__, *(item.__kwdefaults__ or {}).values()]
            case property():
                return [item.fget]
            case type():
                return [] if _is_library(item) else [*_own_classes(item), *self._named(item).values()]
        return [getattr(item, "__wrapped__", None), *_own_classes(type(item))]

    def _named(self, item: Any) -> dict[str, Any]:
        return {name: value for name, value in vars(item).items() if name in self._names}


def _length(holder: Any, key: None) -> int:
    return len(holder)


def _members(holder: set[Any], key: None) -> frozenset[Any]:
    return frozenset(holder)


def _is_blank(item: Any) -> bool:
    if isinstance(item, Node):
        return any(isinstance(tensor, FakeTensor) for tensor in item._tensors())
    return any(map(_is_blank, item)) if isinstance(item, tuple) else isinstance(item, FakeTensor)


@lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> tuple[set[str], set[str]]:
    """What may be an attribute, strings included, since `getattr` takes them; and the globals that the code uses."""
    names = set(code.co_names)
    loaded = {step.argval for step in dis.get_instructions(code) if step.opname.endswith(("_GLOBAL", "_NAME"))}
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner = _names_in(constant)
            names, loaded = names | inner[0], loaded | inner[1]
        names.update(text for text in (constant if isinstance(constant, tuple) else [constant]) if type(text) is str)
    return names, loaded


def _own_classes(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if not _is_library(base)]


def _runs_torchs_code(item: Any) -> bool:
    """As a layer or a distribution does. That code is not searched for names, so all public attributes count."""
    homes = ("torch.nn.modules.", "torch.distributions.")
    return any(kind.__module__.startswith(homes) and kind is not torch.nn.Module for kind in type(item).__mro__)


def _is_library(item: Any) -> bool:
    name = item.__name__ if isinstance(item, ModuleType) else item.__module__
    return (name or "").partition(".")[0] in _LIBRARIES


def _is_filled(cell: CellType) -> bool:
    return cell != CellType()

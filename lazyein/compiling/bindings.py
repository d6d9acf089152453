"""Facts about Python objects that can be checked quickly, and put back."""

from __future__ import annotations

import gc
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from functools import _lru_cache_wrapper as Memoized
from functools import lru_cache
from operator import eq
from types import MappingProxyType
from typing import Any, NamedTuple
from weakref import ref

import torch

MISSING = object()
PLAIN = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device)
# What a read raises when its name is gone, or a key can no longer be compared.
_GONE = (LookupError, ValueError, AttributeError, RuntimeError)
# Up to this many, listing all of an object's attributes is quicker than looking for those that it should not have.
MAX_LISTED_KEYS = 40
_compile = lru_cache(maxsize=8)(compile)
_shares_no_key: Callable[[Any, Any], bool] = type({}.keys()).isdisjoint


class Binding(NamedTuple):
    """`read(holder, key)` was `value`. The holder is the owner, or a view of the owner's attributes."""

    read: Callable[[Any, Any], Any]
    holder: Any
    key: Any
    value: Any
    owner: Any

    def holds(self) -> bool:
        try:
            return is_same(self.read(self.holder, self.key), self.value)
        except _GONE:
            return False

    def is_absence(self) -> bool:
        return self.read is _shares_no_key

    def place(self) -> tuple[int, Any, Any]:
        """What it is about, whatever it says of that."""
        return id(self.owner), self.read, _label(self.key) if self.read in _ITEMS else None

    def restore(self) -> None:
        read, holder, key, value, owner = self
        if read is _has_length:
            while len(holder) != key:
                holder.pop() if len(holder) > key else holder.append(None)
        elif read is _has_keys or read is _shares_no_key:
            for name in [name for name in holder if (name in key) == (read is _shares_no_key)]:
                _put(owner, holder if read is _has_keys else gc.get_referents(holder)[0], name, MISSING)
        elif read is eq:
            holder.clear()
            holder.update(key)
        elif read is getattr or read is _slot:
            delattr(holder, key) if value is MISSING else object.__setattr__(holder, key, value)
        elif read in _ITEMS:
            _put(owner, holder, key, value)


class Checker:
    """Says whether some bindings all hold. A warm call pays for this, so it is one compiled expression."""

    def __init__(self, bindings: list[Binding]) -> None:
        self._bindings = bindings
        self._is_untouched = _untouched(bindings)

    def still_hold(self) -> bool:
        try:
            if self._is_untouched():
                return True
        except _GONE:
            pass
        if holds := all(binding.holds() for binding in self._bindings):
            # An equal number has replaced one, or there is a new name that does not matter.
            self._is_untouched = _untouched(self._bindings)
        return holds


def _untouched(bindings: list[Binding]) -> Callable[[], bool]:
    """A test that the very same objects are in place, which implies that the bindings hold."""
    scope: dict[str, Any] = {}
    terms = ["True"]
    for n, (read, holder, key, value, _) in enumerate(bindings):
        if read is _has_keys or (read is _shares_no_key and len(holder) <= MAX_LISTED_KEYS):
            key = [*holder]
            term = "[*{h}] == {k}" if key else "not {h}"
        else:
            value = now if is_same(now := read(holder, key), value) else value
            is_plain_item = read in _ITEMS and type(holder) in (dict, list, MappingProxyType)
            term = f"{{h}}.{key}" if read is getattr else "{h}[{k}]" if is_plain_item else "{r}({h}, {k})"
            term += " is {v}"
        scope |= {f"r{n}": read, f"h{n}": holder, f"k{n}": key, f"v{n}": value}
        terms.append(term.format(r=f"r{n}", h=f"h{n}", k=f"k{n}", v=f"v{n}"))
    return eval(_compile(f"lambda: {' and '.join(terms)}", "<captured state>", "eval"), scope)


def is_same(now: Any, value: Any) -> bool:
    if now is value or type(now) is not type(value):
        return now is value
    if type(now) in (tuple, torch.Size):
        return len(now) == len(value) and all(map(is_same, now, value))
    if type(now) in (float, complex, slice, range):
        return repr(now) == repr(value) and now == value  # 0.0 is not -0.0
    return type(now) in PLAIN and now == value


def bind(read: Callable[[Any, Any], Any], holder: Any, key: Any, owner: Any = None) -> Binding:
    return Binding(read, holder, key, read(holder, key), holder if owner is None else owner)


def of_contents(item: Any) -> Iterator[Binding]:
    """What a built-in container or reference holds."""
    kind = type(item)
    if issubclass(kind, dict):
        yield bind(_has_keys, item, [*item])
        yield from (bind(dict.__getitem__, item, key) for key in dict.keys(item))
    elif issubclass(kind, list | deque):
        yield bind(_has_length, item, len(item))
        read = list.__getitem__ if issubclass(kind, list) else deque.__getitem__
        yield from (bind(read, item, place) for place in range(len(item)))
    elif issubclass(kind, set):
        yield bind(eq, item, frozenset(item))
    elif issubclass(kind, ContextVar):
        yield bind(_context_value, item, None)
    elif issubclass(kind, ref):
        yield bind(_referent, item, None)
    elif issubclass(kind, Memoized):
        yield bind(_remembers, item, remembered(item))


def of_attributes(owner: Any, table: Any, present: Iterable[str], absent: set[str] | None) -> Iterator[Binding]:
    """Some entries of an object's `vars`, and that it has none of the `absent` names. None stands for all others."""
    if absent is None:
        yield bind(_has_keys, table, [*table], owner)
    elif absent:
        yield bind(_shares_no_key, table.keys(), absent, owner)
    read = dict.__getitem__ if isinstance(table, dict) else _class_item
    yield from (bind(read, table, name, owner) for name in present)


def of_slot(item: Any, name: str) -> Binding:
    return bind(getattr if _slot(item, name) is not MISSING else _slot, item, name)


def remembered(memo: Any) -> list[Any]:
    """The arguments and results in a `functools.cache`, which offers no way to ask for them."""
    parts = [part for part in gc.get_referents(memo) if part is not vars(memo) and not isinstance(part, type)]
    if memo.cache_info().maxsize is None:
        return [x for table in parts if type(table) is dict for pair in table.items() for x in pair]
    return parts[: 2 * memo.cache_info().currsize]


def _label(key: Any) -> Any:
    return key if type(key) in PLAIN else id(key)


def _put(owner: Any, table: Any, key: Any, value: Any) -> None:
    if isinstance(owner, type):
        delattr(owner, key) if value is MISSING else setattr(owner, key, value)
    else:
        table.__delitem__(key) if value is MISSING else table.__setitem__(key, value)


def _has_keys(holder: Any, keys: list[Any]) -> bool:
    return [*holder] == keys


def _has_length(holder: Any, length: int) -> bool:
    return len(holder) == length


def _slot(holder: Any, name: str) -> Any:
    return getattr(holder, name, MISSING)


def _context_value(variable: ContextVar[Any], _: None) -> Any:
    try:
        return variable.get()
    except LookupError:
        return MISSING


def _referent(reference: ref[Any], _: None) -> Any:
    return reference()


def _remembers(memo: Any, entries: list[Any]) -> bool:
    return set(map(id, remembered(memo))).issuperset(map(id, entries))


_class_item = type(vars(object)).__getitem__
_ITEMS = (dict.__getitem__, list.__getitem__, deque.__getitem__, _class_item, getattr)

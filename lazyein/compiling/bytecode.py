"""Which code runs, and the names by which it can reach state, read from its bytecode."""

from __future__ import annotations

import dis
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from types import CodeType, FrameType
from typing import NamedTuple

_GLOBALS = ("LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM", "STORE_ATTR", "DELETE_ATTR")
_CELLS = ("LOAD_DEREF", "LOAD_CLASSDEREF", "STORE_DEREF", "DELETE_DEREF")
_PADDING = ("EXTENDED_ARG", "PUSH_NULL", "PRECALL", "NOP")
# What follows `getattr` when its second argument is written out: a.b, then the name, perhaps a default, and the call.
_SPELLED_OUT = re.compile(r"(variable|name) (attribute )*(text|name) (variable (attribute )*|text |constant )?call ")
_ATTRIBUTE_HOOKS = ("__getattr__", "__getattribute__", "__setattr__", "__delattr__")

_HOOK_OF = {"STORE_ATTR": ["__setattr__"], "DELETE_ATTR": ["__delattr__"]}


class Names(NamedTuple):
    """Strings count as attributes, since `getattr` takes them, and so do the special methods that operators call."""

    attributes: frozenset[str]
    globals: frozenset[str]
    cells: frozenset[str]
    imports: frozenset[str]


@lru_cache(maxsize=2048)
def names_in(code: CodeType, with_writes: bool) -> Names:
    """Without writes, what the code only assigns, counts up (`calls += 1`) or appends to is left out."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in _PADDING]
    updates = {_start(step) for step in steps if step.opname == "BINARY_OP" and step.argrepr.endswith("=")} - {None}
    attributes: set[str] = set()
    globals_, cells, imports = set[str](), set[str](), set[str]()
    for place, step in enumerate(steps):
        op, name, following = step.opname, step.argval, steps[place + 1 : place + 12]
        is_log = bool(following) and following[0].opname in _ATTRIBUTES and following[0].argval == "append"
        if not with_writes and (op.startswith(("STORE", "DELETE")) or is_log or _start(step) in updates):
            continue
        if op in _GLOBALS:
            if not (name in ("getattr", "hasattr", "setattr") and _is_spelled_out(step, following, code)):
                globals_.add(name)
        elif op in _ATTRIBUTES:
            if not (name in _ATTRIBUTE_HOOKS and code.co_name in _ATTRIBUTE_HOOKS):  # which only passes a name on
                attributes.add(name)
            attributes.update(_HOOK_OF.get(op, ()))
        elif op in _CELLS:
            cells.add(name)
        elif op == "IMPORT_NAME":
            imports.add("." * steps[place - 2].argval + name)
        elif op == "MATCH_CLASS" and name:
            attributes.add("__match_args__")
        elif op == "CONTAINS_OP" or (op == "COMPARE_OP" and name in ("==", "!=")):
            attributes.update(() if steps[place - 1].opname == "LOAD_CONST" else ("__eq__", "__ne__"))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            nested = names_in(constant, with_writes)
            for found, inner in zip((attributes, globals_, cells, imports), nested, strict=True):
                found |= inner
        attributes.update(x for x in (constant if isinstance(constant, tuple) else [constant]) if type(x) is str)
    return Names(*map(frozenset, (attributes, globals_, cells, imports)))


@contextmanager
def noting_calls() -> Iterator[set[int]]:
    """The ids of the code that runs within. The set stays empty if a debugger or a coverage tool has the hook."""
    called: set[int] = set()

    def note(frame: FrameType, event: str, arg: object) -> None:
        called.add(id(frame.f_code))

    if sys.gettrace() is None:
        sys.settrace(note)
    try:
        yield called
    finally:
        sys.settrace(None) if sys.gettrace() is note else called.clear()


def _start(step: dis.Instruction) -> tuple[int | None, int] | None:
    """Where its source begins. The loads of `a.b += 1` begin where its addition does."""
    where = step.positions
    return None if where is None or where.col_offset is None else (where.lineno, where.col_offset)


def _is_spelled_out(function: dis.Instruction, steps: list[dis.Instruction], code: CodeType) -> bool:
    """Whether these arguments of `getattr` hold a literal name, or the one that a `__getattr__` was asked for."""
    asked = code.co_varnames[1:2] if code.co_name in _ATTRIBUTE_HOOKS else ()

    def word(step: dis.Instruction) -> str:
        if step.opname.startswith(("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL")):
            names = step.argval if isinstance(step.argval, tuple) else [step.argval]  # Python 3.13 loads two at once
            return " ".join("name" if name in asked else "variable" for name in names)
        if step.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            return "text" if isinstance(step.argval, str) else "constant"
        if step.opname == "CALL" and _start(step) is not None and _start(step) == _start(function):
            return "call"
        return "attribute" if step.opname == "LOAD_ATTR" else step.opname

    return _SPELLED_OUT.match("".join(f"{word(step)} " for step in steps)) is not None

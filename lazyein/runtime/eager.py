"""Keeping `torch.compile` out of lazyein's own Python."""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar

from lazyein._torch import hide_from_compiler

F = TypeVar("F", bound=Callable[..., Any])
C = TypeVar("C", bound=type)


def entry_point(function: F) -> F:
    """The compiler ends its graph at a call of the function, and leaves alone all that the function calls.

    `torch.compiler.disable` has that effect too, but imports the compiler, which takes seconds, and slows each call.
    """
    hide_from_compiler(function)
    return function


def entry_points(kind: C) -> C:
    """A class whose methods and properties are all entry points."""
    for member in vars(kind).values():
        inner = next((getattr(member, part) for part in ("fget", "func", "__func__") if hasattr(member, part)), member)
        if isinstance(inner, FunctionType):
            entry_point(inner)
    return kind

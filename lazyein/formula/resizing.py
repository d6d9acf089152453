"""Giving the symbolic sizes in a formula, or in anything that holds formulas, other values."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

from lazyein.formula.expr import Const, Expr, SymbolicNumber, Var
from lazyein.formula.walk import postorder
from lazyein.shapes.sizes import SYMBOLIC, hashable


class Resizable:
    """An object that holds sizes in a form of its own."""

    def resized(self, resize: Callable[[Any], Any]) -> Any:
        """A copy, with `resize` applied to its parts."""
        raise NotImplementedError


def resized(value: Any, size_of: Callable[[Any], Any]) -> Any:
    """The value with `size_of` applied to each symbolic number within it."""
    done: dict[Expr, Expr] = {}

    def formula(root: Expr) -> Expr:
        for node in postorder([root], lambda node: node not in done):
            if node in done:
                continue
            if isinstance(node, Const | SymbolicNumber):
                done[node] = Const(resize(node.value), node.dtype)
            else:
                binds = tuple(Var(*resize(var.label)) for var in node.binds)
                args = tuple(done[arg] for arg in node.args)
                # Rebuilding over the new children folds what has become constant.
                done[node] = node.make(resize(node.label), args, binds, node.dtype).with_args(args)
        return done[root]

    def resize(part: Any) -> Any:
        match part:
            case _ if isinstance(part, SYMBOLIC):
                # A symbol may since have been found equal to another, or to a number.
                return size_of(size) if isinstance(size := hashable(part), SYMBOLIC) else size
            case Expr():
                return formula(part)
            case Resizable():
                return part.resized(resize)
            case tuple() if hasattr(part, "_fields"):
                return type(part)(*map(resize, part))
            case tuple() | list():
                return type(part)([resize(item) for item in part])
            case dict():
                return {key: resize(item) for key, item in part.items()}
            case slice():
                return slice(resize(part.start), resize(part.stop), resize(part.step))
            case _ if dataclasses.is_dataclass(part) and not isinstance(part, type):
                twin = copy.copy(part)
                vars(twin).update(resize(vars(part)))
                return twin
        return part

    return resize(value)


def symbols_in(value: Any) -> list[Any]:
    """The symbolic numbers within a value, once each."""
    found: dict[Any, Any] = {}
    resized(value, lambda size: found.setdefault(size, size))
    return list(found)

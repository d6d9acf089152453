"""Sympy expressions as text, and as plain Python. Importing sympy takes half a second, so this is imported on use."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import SymExprPrinter

# What the symbols of each of torch's environments are called.
NAMES: WeakKeyDictionary[Any, dict[sympy.Symbol, str]] = WeakKeyDictionary()


class _Printer(SymExprPrinter):
    def __init__(self, names: Mapping[sympy.Symbol, str]) -> None:
        super().__init__()
        self._names = names

    def _print_Symbol(self, expr: sympy.Symbol) -> str:
        return self._names.get(expr, expr.name)


class _ReadablePrinter(_Printer):
    """Writes n - 1 for (-1) + n."""

    _print_Add = sympy.StrPrinter._print_Add
    _print_Mul = sympy.StrPrinter._print_Mul


def spelled(expr: Any, names: Mapping[sympy.Symbol, str]) -> str:
    """The expression in Python, with these texts for its symbols."""
    return _Printer(names).doprint(sympy.sympify(expr))


def readable(expr: Any, solver: Any) -> str:
    return _ReadablePrinter(NAMES.get(solver, {})).doprint(expr).replace("torch.sym_", "")


def by_name(expr: Any, solver: Any) -> Any:
    """The expression with each symbol that has the name of one of the solver's replaced by that."""
    expr, own = sympy.sympify(expr), {name: symbol for symbol, name in NAMES[solver].items()}
    unknown = [symbol for symbol in expr.free_symbols if symbol not in NAMES[solver]]
    if missing := sorted(symbol.name for symbol in unknown if symbol.name not in own):
        raise ValueError(f"{missing[0]} is not a size of this ShapeEnv. Make it with create_symint.")
    return expr.xreplace({symbol: own[symbol.name] for symbol in unknown})


def compiled(parameters: Sequence[str], body: str, constants: Mapping[str, Any] | None = None) -> Callable[..., Any]:
    """A function that returns the Python expression `body`."""
    return eval(f"lambda {', '.join(parameters)}: {body}", {"math": math, "torch": torch, **(constants or {})})

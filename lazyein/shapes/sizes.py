"""Sizes that are numbers or symbols.

Comparing a symbolic size records a guard, so code that was written for numbers stays right. Two kinds of code avoid
the guard: an estimate of cost uses `example`, and an analysis that may answer "unknown" uses `is_known`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any, NoReturn

import torch

SYMBOLIC = (torch.SymInt, torch.SymFloat)


class _Symbolic:
    """One of torch's symbolic numbers that hashes by its expression, so that it can be part of an interned formula."""

    def __init__(self, node: Any) -> None:
        self.node = node
        self._key = id(node.shape_env), node.expr

    @property
    def expr(self) -> Any:
        """Its sympy expression, in which sizes that were found equal are one symbol."""
        return self.node.expr

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> Any:
        if isinstance(other, _Symbolic) and (self._key == other._key or self._key[0] != other._key[0]):
            return self._key == other._key
        return super().__eq__(other)

    def __repr__(self) -> str:
        from lazyein.shapes.expressions import readable

        return readable(self.expr, self.node.shape_env)


class SymInt(_Symbolic, torch.SymInt):
    """An integer that depends on the sizes of a `ShapeEnv`. `bool` records a guard, and `int` raises."""

    def __int__(self) -> NoReturn:
        raise TypeError(
            f"the size {self} is symbolic, and int() would fix it at one value. Compute with it as it is, or pass it "
            "to ShapeEnv.evaluate_expr, which records a guard."
        )


class SymFloat(_Symbolic, torch.SymFloat):
    """A number such as `1 / n`."""


def _keep_hashable(name: str) -> None:
    def method(self: Any, *others: Any) -> Any:
        if others and isinstance(others[0], _Symbolic) and others[0].node.shape_env is not self.node.shape_env:
            raise ValueError(f"the sizes {self} and {others[0]} belong to different ShapeEnvs.")
        # Torch defines these methods only once its symbolic machinery is imported.
        return hashable(getattr(torch.SymInt, name)(self, *others))

    setattr(SymInt, name, method)


for _name in ("add", "sub", "mul", "floordiv", "mod", "pow", "truediv"):
    _keep_hashable(f"__{_name}__")
    _keep_hashable(f"__r{_name}__")
for _name in ("neg", "pos", "abs", "lt", "le", "gt", "ge"):
    _keep_hashable(f"__{_name}__")


def hashable(value: Any) -> Any:
    """One of torch's symbolic numbers as one of ours, or as a plain number if it is constant."""
    if not isinstance(value, SYMBOLIC):
        return value
    is_integer, expr = isinstance(value, torch.SymInt), value.node.expr
    if expr.is_Number:
        return int(expr) if is_integer else float(expr)
    return SymInt(value.node) if is_integer else SymFloat(value.node)


def is_symbolic(*values: Any) -> bool:
    return any(isinstance(value, SYMBOLIC) for value in values)


def shape_of(sizes: Iterable[Any]) -> tuple[int, ...]:
    """A shape in the form that formulas hold."""
    shape = tuple(sizes)
    for size in shape:
        if type(size) is not int:
            return tuple(map(hashable, shape))
    return shape


def example(value: Any) -> Any:
    """The value at the sizes that are being traced. No guard is recorded, so only a cost may depend on it."""
    return value.node.hint if isinstance(value, (*SYMBOLIC, torch.SymBool)) else value


def is_known(condition: Any) -> bool:
    """Whether a comparison of sizes holds for all of them. No guard is recorded."""
    if not isinstance(condition, torch.SymBool):
        return condition
    return condition.node.hint is not False and torch.fx.experimental.symbolic_shapes.statically_known_true(condition)


def may_assume(condition: Any) -> bool:
    """For taking a special route. A guard is recorded, except in an exported graph, which cannot be traced again."""
    return is_known(condition) if torch.compiler.is_exporting() else bool(condition)


def _extreme(pick: Callable[[Any, Any], Any], sign: int, sizes: Sequence[Any]) -> Any:
    def better(a: Any, b: Any) -> Any:
        return a if is_known(sign * a >= sign * b) else b if is_known(sign * b >= sign * a) else hashable(pick(a, b))

    return reduce(better, sizes)


def greatest(*sizes: Any) -> Any:
    """`max`, without a guard."""
    return _extreme(torch.sym_max, 1, sizes) if is_symbolic(*sizes) else max(sizes)


def least(*sizes: Any) -> Any:
    """`min`, without a guard."""
    return _extreme(torch.sym_min, -1, sizes) if is_symbolic(*sizes) else min(sizes)


def all_equal(values: Iterable[Any]) -> bool:
    """Whether sizes or shapes agree. A set would take two symbols for different, where this equates them."""
    first, *others = values
    return all(other == first for other in others)


def contiguous_strides(shape: Sequence[Any]) -> tuple[Any, ...]:
    """The strides of a contiguous tensor, whose sizes are ints or `SymInt`s."""
    strides = [1]
    for size in reversed(shape):
        strides.append(strides[-1] * greatest(size, 1))
    return tuple(strides[-2::-1])

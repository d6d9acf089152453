"""The nodes of a formula.

A formula is a scalar function of integer variables. It holds no tensors: a `Read` names a slot, and whoever runs
the formula supplies the tensors. Nodes are interned, so equal formulas are the same object and are cheap cache keys.
"""

from __future__ import annotations

import math
import operator
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self
from weakref import WeakValueDictionary

import numpy as np
import torch

from lazyein._torch import no_func
from lazyein.shapes.fakes import unrecorded
from lazyein.shapes.sizes import SYMBOLIC, example, greatest, hashable, is_known, is_symbolic, least

INDEX_TYPE = torch.int64
Number = bool | int | float | complex
# For `isinstance`: a number, or one that depends on symbolic sizes.
NUMBERS = (bool, int, float, complex, *SYMBOLIC)

COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})
# The ops that give a real number for a complex one.
REAL_OF_COMPLEX = frozenset({"real", "imag", "modulus", "angle"})
HALF_TYPES = (torch.float16, torch.bfloat16)

_interned: WeakValueDictionary[Any, Any] = WeakValueDictionary()
_lock = threading.RLock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


class Source(NamedTuple):
    """An array that a formula reads."""

    slot: int
    shape: tuple[int, ...]
    dtype: torch.dtype


def _operator(op: str) -> Callable[[Expr, Operand], Expr]:
    return lambda self, other: apply(op, self, other)


def _reflected(op: str) -> Callable[[Expr, Operand], Expr]:
    return lambda self, other: apply(op, other, self)


class Expr:
    """A node. Operators build formulas; `==` is identity, and `eq` builds the comparison."""

    __slots__ = ("__weakref__", "args", "binds", "dtype", "free", "height", "index_only", "label")

    label: Any  # what distinguishes the node, apart from its children
    args: tuple[Expr, ...]
    binds: tuple[Var, ...]  # the variables that it binds in its children
    dtype: torch.dtype
    free: tuple[Var, ...]  # in order of first appearance
    height: int  # the greatest number of a bound variable within it
    index_only: bool  # whether its value follows from the indices alone

    @classmethod
    def make(cls, label: Any, args: tuple[Expr, ...], binds: tuple[Var, ...], dtype: torch.dtype) -> Self:
        """The one node with these parts."""
        key = (cls, label, args, binds, dtype)
        node = _interned.get(key)
        if node is None:
            node = object.__new__(cls)
            node.label, node.args, node.binds, node.dtype = label, args, binds, dtype
            node._summarise()
            with _lock:
                node = _interned.setdefault(key, node)
        return node

    def _summarise(self) -> None:
        free: tuple[Var, ...] = ()
        height, index_only = 0, isinstance(self, (Apply, Const, SymbolicNumber))
        for arg in self.args:
            if arg.free and arg.free != free:
                free = tuple(dict.fromkeys(free + arg.free)) if free else arg.free
            if arg.height > height:
                height = arg.height
            index_only &= arg.index_only
        if self.binds:
            free = tuple([var for var in free if var not in self.binds])
            height = max(height, *[var.height for var in self.binds])
        self.free, self.height, self.index_only = free, height, index_only

    def with_args(self, args: Sequence[Expr]) -> Expr:
        """The same node over other children."""
        return self.make(self.label, tuple(args), self.binds, self.dtype)

    def to(self, dtype: torch.dtype) -> Expr:
        if dtype == self.dtype:
            return self
        if isinstance(self, Const):
            return Const(self.value, dtype)
        return Apply.make("cast", (self,), (), dtype)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __bool__(self) -> bool:
        raise TypeError("a formula has no truth value")

    def __neg__(self) -> Expr:
        return apply("neg", self)

    def __invert__(self) -> Expr:
        return apply("bitwise_not", self)

    def __abs__(self) -> Expr:
        return apply("abs", self)

    def __or__(self, other: Operand) -> Expr:
        return apply("bitwise_or", self, other)

    __add__, __radd__ = _operator("add"), _reflected("add")
    __sub__, __rsub__ = _operator("sub"), _reflected("sub")
    __mul__, __rmul__ = _operator("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _operator("div"), _reflected("div")
    __floordiv__, __mod__ = _operator("floor_divide"), _operator("remainder")
    __and__ = _operator("bitwise_and")
    eq, ne, __lt__, __le__, __gt__, __ge__ = map(_operator, ("eq", "ne", "lt", "le", "gt", "ge"))


Operand = Expr | Number
# With this, a subclass gives its `label` a second name, which is quicker to read than a property.
_LABEL: Any = vars(Expr)["label"]


class Const(Expr):
    """A number, already rounded to its dtype. An index may be a symbolic size."""

    __slots__ = ()
    __match_args__ = ("value",)

    def __new__(cls, value: Number | torch.SymInt | torch.SymFloat, dtype: torch.dtype = INDEX_TYPE) -> Any:
        if isinstance(value := hashable(value), SYMBOLIC) and dtype != torch.bool:
            is_index = dtype == INDEX_TYPE and isinstance(value, torch.SymInt)
            return (cls if is_index else SymbolicNumber).make(_Unknown(value), (), (), dtype)
        value = _rounded(value, dtype)
        # The text tells 0.0 from -0.0, and makes NaN equal to itself.
        return cls.make(_Literal(repr(value), value), (), (), dtype)

    @property
    def value(self) -> Any:
        return self.label.value


class SymbolicNumber(Expr):
    """Any other number that depends on symbolic sizes. It is no `Const`, so that no rewrite looks at its value."""

    __slots__ = ()
    value: Any = Const.value


class _Unknown(NamedTuple):
    value: Any


class _Literal(str):
    value: Number

    def __new__(cls, text: str, value: Number) -> Self:
        literal = super().__new__(cls, text)
        literal.value = value
        return literal


def _rounded(value: Any, dtype: torch.dtype) -> Number:
    if dtype == torch.bool:
        return bool(value)
    if dtype == INDEX_TYPE and isinstance(value, int):
        return (value + 2**63) % 2**64 - 2**63
    if dtype.is_complex:
        return complex(value)
    if dtype == torch.float64:
        return float(value)
    if dtype == torch.float32:
        with np.errstate(over="ignore"):
            return float(np.float32(value))
    exact = torch.float64 if isinstance(value, float) else INDEX_TYPE
    with no_func(), unrecorded():
        return torch.tensor(value, dtype=exact, device="cpu").to(dtype).item()


class Var(Expr):
    """An index that ranges over [0, size). Its size is UNSIZED while it is being inferred, and in compiled kernels."""

    __slots__ = ()
    UNSIZED = -1

    def __new__(cls, role: str, number: int, size: int = UNSIZED) -> Self:
        return cls.make((role, number, size), (), (), INDEX_TYPE)

    def _summarise(self) -> None:
        self.free, self.index_only = (self,), True
        self.height = self.number if self.role == "bound" else 0

    @property
    def role(self) -> str:
        return self.label[0]

    @property
    def number(self) -> int:
        return self.label[1]

    @property
    def size(self) -> int:
        return self.label[2]


class Read(Expr):
    """One entry of a source. Every index is in range."""

    __slots__ = ()
    __match_args__ = ("source", "args")
    source: Source = _LABEL

    def __new__(cls, source: Source, indices: Iterable[Expr]) -> Self:
        return cls.make(source, tuple(indices), (), source.dtype)


class Apply(Expr):
    """An op from the table, on operands of one dtype. Build it with `apply`."""

    __slots__ = ()
    __match_args__ = ("op", "args")
    op: str = _LABEL

    def with_args(self, args: Sequence[Expr]) -> Expr:
        return args[0].to(self.dtype) if self.op == "cast" else apply(self.op, *args)


class Binder(Expr):
    """A node that binds variables in a body."""

    __slots__ = ()

    @property
    def body(self) -> Expr:
        return self.args[0]

    @property
    def var(self) -> Var:
        (var,) = self.binds
        return var


class Reduce(Binder):
    """A reduction of the body. Only a maximum or minimum binds several variables, and only until it is simplified."""

    __slots__ = ()
    __match_args__ = ("kind", "body")
    kind: str = _LABEL

    def __new__(cls, kind: str, variables: Iterable[Var], body: Expr) -> Self:
        return cls.make(kind, (body,), tuple(variables), INDEX_TYPE if kind.startswith("arg") else body.dtype)


class TopK(Binder):
    """Where the body takes its `rank`-th largest or smallest value. `rank` is a variable, of size k."""

    __slots__ = ()
    largest: bool = _LABEL

    def __new__(cls, var: Var, body: Expr, rank: Var, largest: bool) -> Self:
        return cls.make(largest, (body, rank), (var,), INDEX_TYPE)

    @property
    def rank(self) -> Var:
        return self.args[1].free[0]


class Array(Binder):
    """The body at every value of the axes: a whole array, where other nodes are one number."""

    __slots__ = ()

    def __new__(cls, axes: Iterable[Var], body: Expr) -> Self:
        return cls.make(None, (body,), tuple(axes), body.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple([axis.label[2] for axis in self.binds])

    @property
    def ndim(self) -> int:
        return len(self.binds)


class Scatter(Binder):
    """An array of zeros, to which the body is added at `targets` for every value of the variables."""

    __slots__ = ()
    shape: tuple[int, ...] = _LABEL

    def __new__(cls, variables: Iterable[Var], body: Expr, targets: Iterable[Expr], shape: tuple[int, ...]) -> Self:
        return cls.make(shape, (body, *targets), tuple(variables), body.dtype)

    @property
    def targets(self) -> tuple[Expr, ...]:
        return self.args[1:]


class Listing(Binder):
    """How often the body, a condition, holds. Then the `key` of each such case, in any order, while there is room."""

    __slots__ = ()
    shape: tuple[int, ...] = _LABEL

    def __new__(cls, variables: Iterable[Var], body: Expr, key: Expr, room: int) -> Self:
        return cls.make((1 + room,), (body, key, Const(room)), tuple(variables), INDEX_TYPE)


class Call(Expr):
    """A function outside the op table, applied to arrays. `Pick` reads its results."""

    __slots__ = ()
    function: Any = _LABEL

    def __new__(cls, function: Any, arrays: Iterable[Expr]) -> Self:
        return cls.make(function, tuple(arrays), (), function.results[0].dtype)


class Pick(Expr):
    """One entry of a call's result number `result.slot`, or of an array that is worth storing whole."""

    __slots__ = ()
    result: Source = _LABEL

    def __new__(cls, whole: Call | Array, result: Source, indices: Iterable[Expr]) -> Self:
        return cls.make(result, (whole, *indices), (), result.dtype)

    @property
    def whole(self) -> Expr:
        return self.args[0]

    @property
    def indices(self) -> tuple[Expr, ...]:
        return self.args[1:]


Output = Array | Scatter | Listing
Program = tuple[Output, ...]

_FOLDS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", *COMPARISONS)},
    "maximum": greatest,
    "minimum": least,
}


def apply(op: str, *operands: Operand) -> Expr:
    """The op on these operands. Numbers take the dtype of the formula beside them; integer constants fold."""
    values = operands[1:] if op == "where" else operands
    first = values[0]
    dtype = first.dtype if isinstance(first, Expr) else next(x.dtype for x in values if isinstance(x, Expr))
    args = tuple([value if isinstance(value, Expr) else Const(value, dtype) for value in operands])
    result = result_type(op, dtype)
    if op == "where":
        condition, chosen, other = args
        if isinstance(condition, Const) or chosen is other:
            return other if condition is FALSE else chosen
    elif dtype in (INDEX_TYPE, torch.bool) and (folded := _fold(op, args, result)) is not None:
        return folded
    return Apply.make(op, args, (), result)


def result_type(op: str, dtype: torch.dtype) -> torch.dtype:
    """What the op gives for operands of this dtype."""
    if op in COMPARISONS:
        return torch.bool
    return dtype.to_real() if op in REAL_OF_COMPLEX else dtype.to_complex() if op == "complex" else dtype


def _fold(op: str, args: tuple[Expr, ...], dtype: torch.dtype) -> Expr | None:
    if op in _FOLDS and all(isinstance(arg, Const) for arg in args):
        value = _FOLDS[op](*(arg.label.value for arg in args))
        if isinstance(value, torch.SymBool):  # a comparison of sizes stays in the formula, unless its outcome is known
            return TRUE if is_known(value) else FALSE if is_known(torch.sym_not(value)) else None
        return Const(value, dtype)
    match op, args:
        case "floor_divide" | "remainder", [Const(a), Const(b)] if is_known(b != 0):
            return Const(a // b if op == "floor_divide" else a % b, dtype)
        case "checked" | "guard", [Const(index), Const(size)] if is_known(index >= 0) and is_known(index < size):
            return args[0]
        case _ if any(isinstance(arg, Const) and is_symbolic(arg.value) for arg in args):
            return None
        case ("add" | "sub" | "bitwise_or", [a, Const(0)]) | ("add" | "bitwise_or", [Const(0), a]):
            return a
        case ("mul" | "floor_divide", [a, Const(1)]) | ("mul", [Const(1), a]):
            return a
        case ("bitwise_and", [Const() as known, a] | [a, Const() as known]) if dtype == torch.bool:
            return a if known is TRUE else FALSE
        case "bitwise_or", [Const(True), _] | [_, Const(True)]:
            return TRUE
        case "bitwise_and" | "bitwise_or", [a, b] if a is b:
            return a
        case "bitwise_not", [Const(a)] if dtype == torch.bool:
            return Const(not a, dtype)
    return None


def where(condition: Expr, chosen: Operand, other: Operand) -> Expr:
    return apply("where", condition, chosen, other)


def free_in(exprs: Iterable[Expr]) -> tuple[Var, ...]:
    """The free variables of several formulas, in order of first appearance."""
    return tuple({var: None for expr in exprs for var in expr.free})


def volume(variables: Iterable[Var]) -> int:
    """How many values the variables take together."""
    return math.prod([var.size for var in variables])


def points(variables: Iterable[Var]) -> int:
    """The volume, for estimating costs: a plain number even if sizes are symbolic."""
    return math.prod([example(var.size) for var in variables])


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def working_type(dtype: torch.dtype) -> torch.dtype:
    """The dtype that arithmetic on `dtype` is done in. In a formula, half types are only read, cast and selected."""
    return torch.float32 if dtype in HALF_TYPES else dtype


TRUE, FALSE = Const(True, torch.bool), Const(False, torch.bool)
ZERO = Const(0)

"""The symbols of one trace, and what has been assumed about them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from lazyein.shapes.sizes import SYMBOLIC, SymInt, contiguous_strides, hashable

# Sizes below this are constants, since they change what broadcasting and reductions mean.
LEAST_SYMBOLIC = 2


class ShapeEnv:
    """Makes symbolic sizes from examples, and records as guards the conditions that the examples had to decide.

    Its arguments are the integers given to `create_symint` and the values given to `create_shapes_for_args`, in order.
    The algebra is that of torch's own environment on sympy, so that fake tensors can carry these sizes.
    """

    def __init__(self) -> None:
        from torch.fx.experimental import symbolic_shapes

        from lazyein.shapes import expressions, implication

        self._expressions, self._without_implied = expressions, implication.without_implied
        self._solver = symbolic_shapes.ShapeEnv(
            duck_shape=False, allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False
        )
        self._names = expressions.NAMES[self._solver] = {}
        self._arguments: list[str] = []
        self._constants: dict[str, Any] = {"Tensor": Tensor, "Integral": Integral}
        self._places: dict[Any, str] = {}  # the Python that reads each symbol from the arguments
        self._fixed: list[tuple[str, str | None]] = []  # what the arguments must satisfy, in Python and in words
        self._essential: tuple[list[Any], list[Any]] = [], []  # the solver's guards, and those that are not implied
        self._check: tuple[tuple[int, ...], Callable[..., bool]] | None = None

    def create_symint(self, name: str, value: int) -> SymInt | int:
        """A size that is `value` in the example. 0 and 1 stay plain ints, and are guarded."""
        if name in self._names.values():
            raise ValueError(f"there already is a size named {name!r}.")
        if (value := operator.index(value)) < 0:
            raise ValueError(f"a size cannot be negative, but {name} is {value}.")
        place = self._new_argument()
        self._fixed.append((f"isinstance({place}, Integral)", None))
        return self._size(name, value, place)

    def create_shapes_for_args(self, args: Sequence[Any]) -> list[Any]:
        """The sizes of each tensor, with its rank, dtype and device guarded. Other values are guarded whole."""
        return [self._shape(arg, f"arg{len(self._arguments)}") for arg in args]

    def evaluate_expr(self, expr: Any) -> Any:
        """The value of a size, a condition or a sympy expression in the example, guarded unless it is known."""
        if isinstance(expr, bool | int | float):
            return expr
        if isinstance(expr, (*SYMBOLIC, torch.SymBool)):
            if expr.node.shape_env is not self._solver:
                raise ValueError(f"{expr} belongs to another ShapeEnv.")
            expr = expr.node.expr
        value = self._solver.evaluate_expr(self._expressions.by_name(expr, self._solver))
        return int(value) if value.is_Integer else float(value) if value.is_Number else bool(value)

    def evaluate_guards_for_args(self, *args: Any) -> bool:
        """Whether all that was decided from the examples holds for these arguments too."""
        try:
            return len(args) == len(self._arguments) and bool(self._checker()(*args))
        except ZeroDivisionError:  # a guard divides by a size such as n - 2
            return False

    @property
    def guards(self) -> list[str]:
        """The conditions, in Python. That no symbol is below 2 goes without saying."""
        decided = [self._expressions.readable(guard, self._solver) for guard in self._decided()]
        return [text for _, text in self._fixed if text is not None] + decided

    def _new_argument(self) -> str:
        self._arguments.append(f"a{len(self._arguments)}")
        return self._arguments[-1]

    def _constant(self, value: Any) -> str:
        name = f"c{len(self._constants)}"
        self._constants[name] = value
        return name

    def _size(self, name: str, value: int, place: str) -> SymInt | int:
        from torch.fx.experimental.symbolic_shapes import DimDynamic

        from lazyein._torch import ConstantSource

        if value < LEAST_SYMBOLIC:
            self._fixed.append((f"{place} == {value}", f"{name} == {value}"))
            return value
        source = ConstantSource(f"size{len(self._places)}")
        symbol = self._solver.create_symbol(value, source, DimDynamic.DYNAMIC)
        self._names[symbol], self._places[symbol] = name, place
        self._fixed.append((f"{place} >= {LEAST_SYMBOLIC}", None))
        return hashable(self._solver.create_symintnode(symbol, hint=value, source=source))

    def _shape(self, arg: Any, name: str) -> Any:
        place = self._new_argument()
        if not isinstance(arg, Tensor):
            test = f"type({place}) is {self._constant(type(arg))} and {place} == {self._constant(arg)}"
            self._fixed.append((test, f"{name} == {arg!r}"))
            return arg
        self._fixed += [
            (f"isinstance({place}, Tensor) and {place}.ndim == {arg.ndim}", f"{name}.ndim == {arg.ndim}"),
            (f"{place}.dtype == {arg.dtype}", f"{name}.dtype == {arg.dtype}"),
            (f"{place}.device == {self._constant(arg.device)}", f"{name}.device == '{arg.device}'"),
        ]
        return tuple(self._size(f"{name}.shape[{a}]", n, f"{place}.shape[{a}]") for a, n in enumerate(arg.shape))

    def _layout(self, tensor: Tensor, name: str) -> tuple[Sequence[Any], Sequence[Any]]:
        """The sizes and strides of a new argument. Strides are symbols of their own unless it is contiguous."""
        shape, place = self._shape(tensor, name), self._arguments[-1]
        if tensor.is_contiguous():
            self._fixed.append((f"{place}.is_contiguous()", f"{name}.is_contiguous()"))
            return shape, contiguous_strides(shape)
        steps = enumerate(tensor.stride())
        return shape, [self._size(f"{name}.stride({a})", step, f"{place}.stride({a})") for a, step in steps]

    def _decided(self) -> list[Any]:
        asserted = (each.expr for some in self._solver.deferred_runtime_asserts.values() for each in some)
        recorded = list(dict.fromkeys([*(guard.expr for guard in self._solver.guards), *asserted]))
        if recorded != self._essential[0]:
            self._essential = recorded, self._without_implied(recorded, LEAST_SYMBOLIC)
        return self._essential[1]

    def _checker(self) -> Callable[..., bool]:
        """The guards as one plain function. They are tested in order, since a later one may divide by a size."""
        state = len(self._arguments), len(decided := self._decided())
        if self._check is None or self._check[0] != state:
            tests = [test for test, _ in self._fixed] + [self._expressions.spelled(g, self._places) for g in decided]
            body = " and ".join(f"({test})" for test in tests) or "True"
            self._check = state, self._expressions.compiled(self._arguments, body, self._constants)
        return self._check[1]

    def _calculator(self, values: Sequence[Any]) -> Callable[..., tuple[Any, ...]]:
        """A plain function from the arguments to what these symbolic numbers are for them."""
        parts = "".join(f"{self._expressions.spelled(value.expr, self._places)}, " for value in values)
        return self._expressions.compiled(self._arguments, f"({parts})")

"""Triton source, built one statement at a time."""

from __future__ import annotations

import math
import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from itertools import count

import torch

from lazyein.formula.expr import HALF_TYPES, Number

TYPE_NAMES = {
    torch.bool: "tl.int1",
    **{
        getattr(torch, name): f"tl.{name}"
        for name in ("uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64")
    },
}


@dataclass(eq=False)
class Axis:
    """One dimension of a tile. Its width is a power of two, and `valid` says which places are not padding."""

    order: int  # a tile's axes are sorted by this
    width: int
    valid: Value | None = None


@dataclass(frozen=True)
class Value:
    """A scalar or a tile that the kernel has computed."""

    text: str
    dtype: torch.dtype
    axes: tuple[Axis, ...] = ()
    depth: int = 0  # how many loops and branches are around its definition
    # For an index that is a number: None and that. For a row of a whole block: the first row, and the number to add.
    parts: tuple[Value | None, int] | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return self.text

    def along(self, axes: Sequence[Axis]) -> str:
        """Its text, ready to broadcast over these axes."""
        if not self.axes or len(self.axes) == len(axes):
            return self.text
        return f"{self.text}[{', '.join(':' if axis in self.axes else 'None' for axis in axes)}]"


@dataclass
class _Block:
    lines: list[str] = field(default_factory=list)
    known: dict[Hashable, Value] = field(default_factory=dict)


def axes_of(values: Iterable[Value]) -> tuple[Axis, ...]:
    return tuple(sorted(dict.fromkeys(axis for value in values for axis in value.axes), key=lambda axis: axis.order))


class Code:
    """The body of a kernel. Each expression is written once, outside every loop that it does not depend on."""

    def __init__(self) -> None:
        self._blocks = [_Block()]
        self._numbers = count()

    @property
    def lines(self) -> list[str]:
        """The statements, without the values that nothing uses."""
        used: set[str] = set()
        kept = []
        for line in reversed(self._blocks[0].lines):
            defined = re.match(r" *(v\d+) = ", line)
            if defined is None or defined[1] in used:
                used.update(re.findall(r"\bv\d+", line))
                kept.append(line)
        return kept[::-1]

    @property
    def depth(self) -> int:
        return len(self._blocks) - 1

    def recall(self, key: Hashable) -> Value | None:
        return next((block.known[key] for block in self._blocks if key in block.known), None)

    def remember(self, key: Hashable, value: Value) -> Value:
        """Keep a value for as long as it is in scope."""
        self._blocks[value.depth].known[key] = value
        return value

    # Expressions

    def let(self, text: str, dtype: torch.dtype, axes: Sequence[Axis] = (), uses: Iterable[Value] = ()) -> Value:
        """An expression without side effects, of the values that it `uses`."""
        if (known := self.recall(text)) is not None:  # perhaps for other axes of the same widths
            return replace(known, axes=tuple(axes))
        value = Value(self._name("v"), dtype, tuple(axes), max((used.depth for used in uses), default=0))
        self._blocks[value.depth].lines.append(f"{value} = {text}")
        return self.remember(text, value)

    def map(self, pattern: str, *operands: Value, dtype: torch.dtype | None = None) -> Value:
        """An elementwise expression, with a `{}` for each operand. By default it has the last one's dtype."""
        axes = axes_of(operands)
        text = pattern.format(*(operand.along(axes) for operand in operands))
        return self.let(text, dtype or operands[-1].dtype, axes, operands)

    def constant(self, number: Number, dtype: torch.dtype) -> Value:
        if dtype in HALF_TYPES:
            return self.cast(self.constant(number, torch.float32), dtype)
        if isinstance(number, float) and number == 0 and math.copysign(1, number) < 0:  # Triton would drop the sign
            return self.map("{} * -1.0", self.constant(0.0, dtype))
        text = f'float("{number}")' if isinstance(number, float) and not math.isfinite(number) else repr(number)
        return self.let(f"tl.full((), {text}, {TYPE_NAMES[dtype]})", dtype)

    def fma(self, a: Value, b: Value, c: Value) -> Value:
        """a b + c, rounded once."""
        axes = axes_of([a, b, c])
        return self.map("tl.fma({}, {}, {})", *(self.broadcast(x, axes) for x in (a, b, c)))

    def cast(self, value: Value, dtype: torch.dtype) -> Value:
        """A conversion by torch's route: half types through float32, and floats to small integers through int64."""
        if value.dtype == dtype:
            return value
        if torch.float32 not in (value.dtype, dtype) and (value.dtype in HALF_TYPES or dtype in HALF_TYPES):
            value = self.cast(value, torch.float32)
        if dtype == torch.bool:
            return self.map("{} != 0", value, dtype=dtype)
        if dtype == torch.bfloat16:
            return self.map("intrinsics.to_bfloat16({})", value, dtype=dtype)
        if value.dtype.is_floating_point and not dtype.is_floating_point and dtype.itemsize < 4:
            value = self.cast(value, torch.int64)
        return self.map(f"{{}}.to({TYPE_NAMES[dtype]})", value, dtype=dtype)

    def broadcast(self, value: Value, axes: Sequence[Axis]) -> Value:
        if value.axes == tuple(axes):
            return value
        shape = [axis.width for axis in axes]
        return self.let(f"tl.broadcast_to({value.along(axes)}, {shape})", value.dtype, axes, [value])

    def validity(self, axes: Iterable[Axis]) -> Value | None:
        """Which places of a tile are not padding, or None if all."""
        masks = [axis.valid for axis in axes if axis.valid is not None]
        return reduce(partial(self.map, "{} & {}"), masks) if masks else None

    def padded(self, value: Value, axis: Axis, filler: Number) -> Value:
        """The value over the whole axis, with `filler` in its padding, whatever was computed there."""
        if axis.valid is not None:
            return self.map("tl.where({}, {}, {})", axis.valid, value, self.constant(filler, value.dtype))
        return self.broadcast(value, sorted({*value.axes, axis}, key=lambda axis: axis.order))

    def reduce(self, function: str, value: Value, axis: Axis) -> Value:
        """One of the intrinsic reductions, along an axis of the value."""
        wide = value if value.dtype.itemsize >= 4 else self.cast(value, torch.int32)
        text = f"intrinsics.{function}({wide}, {value.axes.index(axis)})"
        rest = [other for other in value.axes if other is not axis]
        return self.cast(self.let(text, wide.dtype, rest, [wide]), value.dtype)

    # Statements

    def statement(self, text: str) -> None:
        self._blocks[-1].lines.append(text)

    def pin(self, text: str, dtype: torch.dtype, axes: Sequence[Axis] = (), prefix: str = "v") -> Value:
        """An expression that is evaluated here and now."""
        value = Value(self._name(prefix), dtype, tuple(axes), self.depth)
        self.statement(f"{value} = {text}")
        return value

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self._blocks.append(_Block())
        yield
        body = self._blocks.pop().lines
        self._blocks[-1].lines += [f"{header}:", *(f"    {line}" for line in body)]

    @contextmanager
    def loop(self, start: Value | int, stop: Value | int, dtype: torch.dtype) -> Iterator[Value]:
        counter = self._name("n")
        with self.block(f"for {counter} in range({start}, {stop})"):
            yield self.pin(f"tl.full((), {counter}, {TYPE_NAMES[dtype]})", dtype)

    def _name(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"


class Variable:
    """A value that loops update. It keeps its dtype and axes."""

    def __init__(self, code: Code, start: Value, axes: Sequence[Axis] = ()) -> None:
        self._code = code
        self._value = code.pin(code.broadcast(start, axes).text, start.dtype, axes, prefix="state")

    def __str__(self) -> str:
        return self._value.text

    def get(self) -> Value:
        return self._code.pin(self._value.text, self._value.dtype, self._value.axes)

    def set(self, value: Value) -> None:
        value = self._code.broadcast(self._code.cast(value, self._value.dtype), self._value.axes)
        self._code.statement(f"{self} = {value}")

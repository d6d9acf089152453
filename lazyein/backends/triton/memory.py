"""Tensors as a kernel sees them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from lazyein.backends.triton.code import Code, Value, axes_of


@dataclass(frozen=True)
class Strided:
    """A pointer argument with its strides, each a number or an argument's name. Padding is never accessed."""

    code: Code
    name: str
    dtype: torch.dtype
    strides: Sequence[int | str]
    offset_type: torch.dtype

    def load(self, indices: Sequence[Value]) -> Value:
        """The entries at these indices, and zeros in the padding."""
        pointer = self._pointer(indices)
        mask = self.code.validity(pointer.axes)
        if mask is None:
            value = self.code.map("tl.load({})", pointer)
        else:
            value = self.code.map("tl.load({1}, mask={0}, other=0.0)", mask, pointer)
        return self.code.map("{} != 0", value) if self.dtype == torch.bool else value

    def write(self, indices: Sequence[Value], value: Value, function: str = "store", only: Value | None = None) -> None:
        """Store the value, or apply an atomic function, at the places that are valid and where `only` holds."""
        code = self.code
        axes = axes_of([*indices, value, *([only] if only else [])])
        arguments = [code.broadcast(part, axes).text for part in (self._pointer(indices), code.cast(value, self.dtype))]
        mask = code.validity(axes)
        mask = code.map("{} & {}", mask, only) if mask and only else mask or only
        if mask is not None:
            arguments.append(f"mask={code.broadcast(mask, axes)}")
        if function != "store":
            arguments.append('sem="relaxed"')
        code.statement(f"tl.{function}({', '.join(arguments)})")

    def _pointer(self, indices: Sequence[Value]) -> Value:
        pointer = Value(self.name, self.dtype)
        # Scalars and outer loops come first, so that their part of the address is computed once.
        for index, stride in sorted(
            zip(indices, self.strides, strict=True), key=lambda p: (p[0].depth, len(p[0].axes))
        ):
            offset = self.code.cast(index, self.offset_type)
            pattern = "{} + {}" if stride == 1 else f"{{}} + {{}} * {stride}"
            pointer = self.code.map(pattern, pointer, offset, dtype=self.dtype)
        return pointer

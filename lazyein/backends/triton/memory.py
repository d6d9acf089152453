"""Tensors as a kernel sees them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from lazyein.backends.triton.code import Code, Value, axes_of

# The float32 entries that one instruction can load.
PACK = 4


@dataclass(frozen=True)
class Strided:
    """A pointer argument with its strides, each a number or an argument's name. Padding is never accessed.

    One that `is_packed` is contiguous float32, and its start, its unknown strides and the rows of a block all come in
    whole packs.
    """

    code: Code
    name: str
    dtype: torch.dtype
    strides: Sequence[int | str]
    offset_type: torch.dtype
    is_packed: bool = False

    def load(self, indices: Sequence[Value]) -> Value:
        """The entries at these indices, and zeros in the padding."""
        if self.is_packed and self._is_in_a_pack(indices):
            start, number = self._address(indices)
            pack = self.code.map(f"intrinsics.load_four({{}} + {number - number % PACK})", start)
            return self.code.map(f"{{}}[{number % PACK}]", pack)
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

    def _is_in_a_pack(self, indices: Sequence[Value]) -> bool:
        """Whether the entry lies in a block of whole rows that starts a pack, at a distance that is a number."""
        axis = next((axis for axis, index in enumerate(indices) if index.parts and index.parts[0]), None)
        if axis is None or axes_of(indices) or any(isinstance(stride, str) for stride in self.strides[axis:]):
            return False
        starts_a_pack = all(isinstance(stride, str) or stride % PACK == 0 for stride in self.strides[:axis])
        return starts_a_pack and all(index.parts and not index.parts[0] for index in indices[axis + 1 :])

    def _pointer(self, indices: Sequence[Value]) -> Value:
        pointer, number = self._address(indices)
        return self.code.map(f"{{}} + {number}", pointer) if number else pointer

    def _address(self, indices: Sequence[Value]) -> tuple[Value, int]:
        """A pointer and a number to add to it, which becomes part of the instruction."""
        code, pointer = self.code, Value(self.name, self.dtype)
        parts = [(*(index.parts or (index, 0)), stride) for index, stride in zip(indices, self.strides, strict=True)]
        # Scalars and outer loops come first, so that their part of the address is computed once.
        terms = sorted(((base, s) for base, _, s in parts if base), key=lambda term: (term[0].depth, len(term[0].axes)))
        terms += [(code.constant(n, self.offset_type), s) for _, n, s in parts if n and isinstance(s, str)]
        for index, stride in terms:
            pattern = "{} + {}" if stride == 1 else f"{{}} + {{}} * {stride}"
            pointer = code.map(pattern, pointer, code.cast(index, self.offset_type), dtype=self.dtype)
        return pointer, sum(n * stride for _, n, stride in parts if isinstance(stride, int))

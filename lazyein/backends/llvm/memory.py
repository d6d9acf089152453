"""Loads and stores in LLVM IR: of scalars, of runs of lanes, and of lanes at scattered places."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from llvmlite import ir

from lazyein.backends.llvm.vector import Builder, Vec, memory_type, with_lanes

POINTER = ir.PointerType()
CACHE_LINE = 64
_INT32 = ir.IntType(32)


class Memory(NamedTuple):
    """Elements of one dtype at an address. Offsets count elements.

    Memories with different `region`s never overlap, so a load from one can leave a loop that stores to another.
    """

    builder: Builder
    base: ir.Value
    dtype: torch.dtype
    region: str | None = None

    @classmethod
    def from_address(cls, address: Vec, dtype: torch.dtype) -> Memory:
        """The elements at an address that is held as an integer."""
        return cls(address.builder, address.builder.inttoptr(address.value, POINTER), dtype)

    def at(self, offset: Vec) -> ir.Value:
        return self.builder.gep(self.base, [offset.value], source_etype=memory_type(self.dtype))

    def load(self, offset: Vec, lanes: int = 1, mask: Vec | None = None) -> Vec:
        """A run of lanes. Those outside the mask touch no memory, and are zero."""
        kind = with_lanes(memory_type(self.dtype), lanes)
        if mask is None:
            raw = self._tagged(self.builder.load(self.at(offset), typ=kind, align=self.dtype.itemsize))
        else:
            raw = self.builder.intrinsic("llvm.masked.load", kind, [self.at(offset), self._align, mask, kind(None)])
        return Vec.from_memory(self.builder, raw, self.dtype)

    def store(self, offset: Vec, value: Vec, mask: Vec | None = None) -> None:
        if mask is None:
            self._tagged(self.builder.store(value.to_memory(), self.at(offset), align=self.dtype.itemsize))
        else:
            operands = [value.splat(mask.lanes).to_memory(), self.at(offset), self._align, mask]
            self.builder.intrinsic("llvm.masked.store", ir.VoidType(), operands)

    def prefetch(self, offset: Vec, count: int) -> None:
        """A hint that so many entries will be read soon. The offset need not be valid."""
        for_reading, locality, is_data = map(_INT32, (0, 3, 1))
        for step in range(0, count, CACHE_LINE // self.dtype.itemsize):
            address = self.at(offset + step)
            self.builder.intrinsic("llvm.prefetch", ir.VoidType(), [address, for_reading, locality, is_data])

    def fetch_add(self, offset: Vec, amount: Vec) -> Vec:
        """Add to an integer that threads share, and give its value before."""
        return Vec(self.builder, self.builder.atomic_rmw("add", self.at(offset), amount.value, "monotonic"), self.dtype)

    def gather(self, offsets: Vec) -> Vec:
        """Every lane's offset must be valid."""
        kind = with_lanes(memory_type(self.dtype), offsets.lanes)
        every = self.builder.const(True, torch.bool).splat(offsets.lanes)
        addresses = self.at(offsets)
        addresses.type = ir.VectorType(POINTER, offsets.lanes)  # llvmlite knows only scalar offsets
        raw = self.builder.intrinsic("llvm.masked.gather", kind, [addresses, self._align, every, kind(None)])
        return Vec.from_memory(self.builder, raw, self.dtype)

    def _tagged(self, access: ir.Instruction) -> ir.Instruction:
        """To LLVM's type-based alias analysis, each region is a type of its own."""
        if self.region is not None:
            node, start = self.builder.module.add_metadata, ir.IntType(64)(0)
            kind = node([self.region, node(["regions"]), start])
            access.set_metadata("tbaa", node([kind, kind, start]))
        return access

    @property
    def _align(self) -> ir.Value:
        return _INT32(self.dtype.itemsize)


class Strided(NamedTuple):
    """A tensor that a kernel was given."""

    memory: Memory
    strides: Sequence[Vec]

    def offset(self, indices: Sequence[Vec]) -> Vec:
        total = self.memory.builder.const(0, torch.int64)
        # Scalars first, so that as little as possible is done on vectors.
        for position, stride in sorted(zip(indices, self.strides, strict=True), key=lambda pair: pair[0].lanes):
            total = total + position * stride
        return total


def spill(vector: Vec) -> Callable[[Vec], Vec]:
    """Put a vector on the stack, and return what reads one of its lanes, chosen at run time."""
    return on_stack(vector).load if vector.lanes > 1 else lambda lane: vector


def on_stack(vector: Vec) -> Memory:
    builder, raw = vector.builder, vector.to_memory()
    with builder.goto_block(builder.function.entry_basic_block):
        slot = builder.alloca(raw.type)
        slot.type = POINTER
    builder.store(raw, slot)
    return Memory(builder, slot, vector.dtype)

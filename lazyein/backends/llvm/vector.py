"""Typed SIMD values, so that code which emits LLVM IR reads like arithmetic."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from llvmlite import ir

from lazyein.backends.llvm.target import Target

Operand: TypeAlias = "Vec | float"

_HALVES = (torch.float16, torch.bfloat16)
_UNSIGNED = (torch.bool, torch.uint8)
# The type of one lane. The 16-bit floats are for storage only, and are held as their bits.
REGISTER_TYPES = {
    torch.bool: ir.IntType(1),
    torch.uint8: ir.IntType(8),
    torch.int8: ir.IntType(8),
    torch.int16: ir.IntType(16),
    torch.int32: ir.IntType(32),
    torch.int64: ir.IntType(64),
    torch.float16: ir.IntType(16),
    torch.bfloat16: ir.IntType(16),
    torch.float32: ir.FloatType(),
    torch.float64: ir.DoubleType(),
}
DTYPES = frozenset(REGISTER_TYPES)
_INT32 = ir.IntType(32)


def memory_type(dtype: torch.dtype) -> ir.Type:
    """The type of one tensor element."""
    return ir.IntType(8) if dtype == torch.bool else REGISTER_TYPES[dtype]


def with_lanes(element: ir.Type, lanes: int) -> ir.Type:
    """The type of `lanes` elements: a plain scalar for one lane."""
    return element if lanes == 1 else ir.VectorType(element, lanes)


class Builder(ir.IRBuilder):
    """An IR builder that knows its target."""

    def __init__(self, block: ir.Block, target: Target) -> None:
        super().__init__(block)
        self.target = target

    def const(self, number: float, dtype: torch.dtype) -> Vec:
        """A scalar constant. Floats round to `dtype` and integers wrap around."""
        if dtype in _HALVES:
            number = torch.tensor(number, dtype=torch.float64).to(dtype).view(torch.int16).item()
        elif dtype.is_floating_point:
            number = ctypes.c_float(number).value if dtype == torch.float32 else float(number)
        elif dtype == torch.bool:
            number = int(bool(number))
        elif number != int(number):
            raise TypeError(f"{number} is not a value of {dtype}.")
        else:
            half = 1 << (8 * dtype.itemsize - 1)
            number = (int(number) + half) % (2 * half) - half
        return Vec(self, ir.Constant(REGISTER_TYPES[dtype], number), dtype)

    def intrinsic(self, name: str, return_type: ir.Type, args: Sequence[ir.Value | Vec]) -> ir.Value:
        """Call an intrinsic or a C function, declaring it on first use.

        An overloaded intrinsic may be named without its type suffix, as "llvm.sqrt": LLVM's parser completes it.
        """
        values = [arg.value if isinstance(arg, Vec) else arg for arg in args]
        signature = ir.FunctionType(return_type, [value.type for value in values])
        declared = self.module.globals.get(name)
        while declared is not None and declared.ftype != signature and name.startswith("llvm."):
            name += ".overload"
            declared = self.module.globals.get(name)
        return self.call(declared or ir.Function(self.module, signature, name), values)

    def freeze(self, value: ir.Value) -> ir.Value:
        """`value`, with any poison replaced by some fixed ordinary value."""
        instruction = ir.Instruction(self.block, value.type, "freeze", [value])
        self._insert(instruction)
        return instruction


def _operator(**instructions: str) -> Callable[[Vec, Operand], Vec]:
    return lambda self, other: _binary(self, other, **instructions)


def _comparison(relation: str) -> Callable[[Vec, Operand], Vec]:
    return lambda self, other: self._compare(relation, other)


class Vec:
    """A scalar (one lane) or a vector of one torch dtype.

    Operators emit one instruction each. They take operands of the same dtype or Python numbers, and splat scalars.
    """

    __slots__ = ("builder", "dtype", "value")

    def __init__(self, builder: Builder, value: ir.Value, dtype: torch.dtype) -> None:
        self.builder = builder
        self.value = value
        self.dtype = dtype

    @classmethod
    def from_memory(cls, builder: Builder, raw: ir.Value, dtype: torch.dtype) -> Vec:
        """Wrap a loaded scalar or vector of `memory_type(dtype)`."""
        return cls(builder, raw, torch.uint8).ne(0) if dtype == torch.bool else cls(builder, raw, dtype)

    def to_memory(self) -> ir.Value:
        """The value to store, as a scalar or vector of `memory_type(dtype)`."""
        return self.cast(torch.uint8).value if self.dtype == torch.bool else self.value

    @property
    def lanes(self) -> int:
        return self.value.type.count if isinstance(self.value.type, ir.VectorType) else 1

    @property
    def literal(self) -> float | None:
        """The number in a scalar from `Builder.const`, and None for anything else."""
        number = self.value.constant if isinstance(self.value, ir.Constant) else None
        return number if isinstance(number, int | float) else None

    def __repr__(self) -> str:
        return f"Vec({self.lanes} x {self.dtype})"

    def __bool__(self) -> bool:
        raise TypeError("A Vec has no value until its kernel runs. Use where() or a branch in the IR.")

    # Lanes

    def splat(self, lanes: int) -> Vec:
        """A scalar repeated in every lane. A vector that already has `lanes` lanes is returned as it is."""
        if lanes == self.lanes:
            return self
        if self.lanes != 1:
            raise ValueError(f"Cannot splat {self} to {lanes} lanes.")
        vector = ir.VectorType(self.value.type, lanes)
        if isinstance(self.value, ir.Constant):
            return self._like(_Splat(vector, self.value))
        first = self.builder.insert_element(vector(ir.Undefined), self.value, _INT32(0))
        return self._like(self.builder.shuffle_vector(first, vector(ir.Undefined), _mask([0] * lanes)))

    def take(self, positions: Sequence[int]) -> Vec:
        """The lanes at `positions`, in that order."""
        if self.lanes == 1 or list(positions) == list(range(self.lanes)):
            return self.splat(len(positions))
        if len(positions) == 1:
            return self._like(self.builder.extract_element(self.value, _INT32(positions[0])))
        return self._like(self.builder.shuffle_vector(self.value, self.value.type(ir.Undefined), _mask(positions)))

    def take_with(self, other: Vec, positions: Sequence[int]) -> Vec:
        """The lanes at `positions` in this vector followed by the other."""
        return self._like(self.builder.shuffle_vector(self.value, other.value, _mask(positions)))

    def any(self) -> Vec:
        """Whether some lane is nonzero, as a scalar."""
        mask = self.cast(torch.bool)
        if self.lanes == 1:
            return mask
        bits = self.builder.bitcast(mask.value, ir.IntType(self.lanes))
        return mask._like(self.builder.icmp_unsigned("!=", bits, bits.type(0)))

    def sum(self) -> Vec:
        """The sum of the lanes, by halves."""
        total = self
        while (half := total.lanes // 2) > 0:
            total = total.take(range(half)) + total.take(range(half, 2 * half))
        return total

    def bits(self) -> Vec:
        """A mask as one integer, with a bit for each lane."""
        bits = self.builder.bitcast(self.value, ir.IntType(self.lanes))
        return Vec(self.builder, self.builder.zext(bits, ir.IntType(64)), torch.int64)

    # Conversions

    def bitcast(self, dtype: torch.dtype) -> Vec:
        """The same bits as another dtype of the same width."""
        return self._convert("bitcast", dtype)

    def cast(self, dtype: torch.dtype) -> Vec:
        """Convert as `Tensor.to` does. A float outside an integer dtype's range gives some value of that dtype."""
        source = self.dtype
        if dtype == source:
            return self
        if source in _HALVES:
            return (_from_float16(self) if source == torch.float16 else _from_bfloat16(self)).cast(dtype)
        if dtype in _HALVES:  # Through float32, which rounds float64 twice, as torch does.
            return (_to_float16 if dtype == torch.float16 else _to_bfloat16)(self.cast(torch.float32))
        if dtype == torch.bool:
            return self.ne(0)
        if source.is_floating_point and dtype.is_floating_point:
            return self._convert("fpext" if dtype.itemsize > source.itemsize else "fptrunc", dtype)
        if source.is_floating_point:  # Through a wide integer, so that -1.0 wraps around to a uint8 of 255.
            wide = dtype == torch.int64 or (dtype == torch.uint8 and source == torch.float64)
            integer = self._convert("fptosi", torch.int64 if wide else torch.int32)
            return integer._like(self.builder.freeze(integer.value)).cast(dtype)
        if dtype.is_floating_point:
            return self._convert("uitofp" if source in _UNSIGNED else "sitofp", dtype)
        if REGISTER_TYPES[dtype].width > REGISTER_TYPES[source].width:
            return self._convert("zext" if source in _UNSIGNED else "sext", dtype)
        return self._convert("trunc", dtype)

    # Arithmetic. Integers wrap around; they divide through the primitives, which guard against traps.

    __add__ = __radd__ = _operator(floating="fadd", integer="add", boolean="or_")
    __sub__ = _operator(floating="fsub", integer="sub")
    __mul__ = __rmul__ = _operator(floating="fmul", integer="mul", boolean="and_")
    __truediv__ = _operator(floating="fdiv")
    __and__ = __rand__ = _operator(integer="and_", boolean="and_")
    __or__ = __ror__ = _operator(integer="or_", boolean="or_")
    __xor__ = __rxor__ = _operator(integer="xor", boolean="xor")

    def __rsub__(self, other: Operand) -> Vec:
        return _binary(other, self, floating="fsub", integer="sub")

    def __rtruediv__(self, other: Operand) -> Vec:
        return _binary(other, self, floating="fdiv")

    def __neg__(self) -> Vec:
        return self._like(self.builder.fneg(self.value)) if _kind(self.dtype) == "floating" else 0 - self

    def __invert__(self) -> Vec:
        return self ^ -1

    def __lshift__(self, count: Operand) -> Vec:
        """Shift by a count below the dtype's width. The primitives take any count."""
        return _binary(self, count, integer="shl")

    def __rshift__(self, count: Operand) -> Vec:
        """Shift by a count below the dtype's width, keeping the sign."""
        return _binary(self, count, integer="lshr" if self.dtype in _UNSIGNED else "ashr")

    def logical_shift_right(self, count: Operand) -> Vec:
        """Shift zeros in. AVX2 has no 64-bit shift that keeps the sign."""
        return _binary(self, count, integer="lshr")

    # Comparisons. Only `ne` holds for NaN.

    eq, ne, __lt__, __le__, __gt__, __ge__ = map(_comparison, ("==", "!=", "<", "<=", ">", ">="))

    def _compare(self, relation: str, other: Operand) -> Vec:
        a, b = broadcast(self, other)
        if _kind(self.dtype) == "floating":
            emit = self.builder.fcmp_unordered if relation == "!=" else self.builder.fcmp_ordered
        else:
            emit = self.builder.icmp_unsigned if self.dtype in _UNSIGNED else self.builder.icmp_signed
        return Vec(self.builder, emit(relation, a.value, b.value), torch.bool)

    def _convert(self, instruction: str, dtype: torch.dtype) -> Vec:
        """llvmlite emits nothing where the two types are the same."""
        converted = getattr(self.builder, instruction)(self.value, with_lanes(REGISTER_TYPES[dtype], self.lanes))
        return Vec(self.builder, converted, dtype)

    def _like(self, value: ir.Value) -> Vec:
        return Vec(self.builder, value, self.dtype)


def broadcast(*operands: Operand) -> list[Vec]:
    """The operands as Vecs of one dtype and one lane count."""
    vecs = [operand for operand in operands if isinstance(operand, Vec)]
    if len({vec.dtype for vec in vecs}) != 1:
        raise TypeError(f"Expected Vecs of exactly one dtype among {operands}.")
    builder, dtype, lanes = vecs[0].builder, vecs[0].dtype, max(vec.lanes for vec in vecs)
    return [(x if isinstance(x, Vec) else builder.const(x, dtype)).splat(lanes) for x in operands]


def where(condition: Vec, a: Operand, b: Operand) -> Vec:
    """`a` in the lanes where `condition` holds and `b` elsewhere. At least one of the two is a Vec."""
    a, b = broadcast(a, b)
    lanes = max(condition.lanes, a.lanes)
    chosen = a.builder.select(condition.splat(lanes).value, a.splat(lanes).value, b.splat(lanes).value)
    return Vec(a.builder, chosen, a.dtype)


def lanewise(intrinsic: str, *operands: Operand) -> Vec:
    """Call an intrinsic such as "llvm.sqrt", whose operands and result all have one type."""
    vecs = broadcast(*operands)
    first = vecs[0]
    return first._like(first.builder.intrinsic(intrinsic, first.value.type, vecs))


def fma(a: Operand, b: Operand, c: Operand) -> Vec:
    """a·b + c, rounded once. A target without the instruction calls libm, slowly."""
    a, b, c = broadcast(a, b, c)
    return lanewise("llvm.fma", a, b, c) if _kind(a.dtype) == "floating" else a * b + c


def per_register(emit: Callable[..., Vec], *operands: Vec) -> Vec:
    """Apply `emit` to pieces that are exactly one register wide, as a target's own intrinsics demand."""
    lanes = max(operand.lanes for operand in operands)
    width = operands[0].builder.target.vector_bytes // operands[0].dtype.itemsize
    pieces = [
        emit(*(operand.take([(start + k) % operand.lanes for k in range(width)]) for operand in operands))
        for start in range(0, lanes, width)
    ]
    return joined(pieces).take(range(lanes))


def joined(pieces: Sequence[Vec]) -> Vec:
    """Vectors of one length, end to end. Their number is a power of two."""
    while len(pieces) > 1:
        pairs = zip(pieces[::2], pieces[1::2], strict=True)
        pieces = [low.take_with(high, range(2 * low.lanes)) for low, high in pairs]
    return pieces[0]


class _Splat(ir.Constant):
    """A constant vector of equal lanes, printed once rather than lane by lane: most of a kernel's text otherwise."""

    def _get_reference(self) -> str:
        return f"splat ({self.constant[0]})"


def _mask(positions: Sequence[int]) -> ir.Constant:
    return ir.Constant(ir.VectorType(_INT32, len(positions)), [_INT32(position) for position in positions])


def _kind(dtype: torch.dtype) -> str:
    if dtype in _HALVES:
        raise TypeError(f"{dtype} is for storage only. Cast it to float32 first.")
    return "floating" if dtype.is_floating_point else "boolean" if dtype == torch.bool else "integer"


def _binary(a: Operand, b: Operand, **instructions: str) -> Vec:
    a, b = broadcast(a, b)
    instruction = instructions.get(_kind(a.dtype))
    if instruction is None:
        raise TypeError(f"{' / '.join(instructions.values())} is not defined for {a.dtype}.")
    return a._like(getattr(a.builder, instruction)(a.value, b.value))


# The 16-bit floats. Where the target has no instruction, LLVM would call helpers from a C compiler's runtime library,
# which the process may lack, so those conversions are spelled out on the bits.

_FLOAT16_REBIAS = (127 - 15) << 23


def _converts_float16(target: Target) -> bool:
    return target.has("f16c") or target.architecture == "aarch64"


def _from_bfloat16(x: Vec) -> Vec:
    return (x._convert("zext", torch.int32) << 16).bitcast(torch.float32)


def _to_bfloat16(x: Vec) -> Vec:
    bits = x.bitcast(torch.int32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16  # Ties go to the even neighbour.
    return where(x.ne(x), 0x7FC0, rounded)._convert("trunc", torch.bfloat16)


def _from_float16(x: Vec) -> Vec:
    if _converts_float16(x.builder.target):
        half = x.builder.bitcast(x.value, with_lanes(ir.HalfType(), x.lanes))
        return x._like(half)._convert("fpext", torch.float32)
    bits = x._convert("zext", torch.int32)
    magnitude = bits & 0x7FFF
    subnormal = (magnitude.cast(torch.float32) * 2.0**-24).bitcast(torch.int32)
    finite = where(magnitude < 0x0400, subnormal, (magnitude << 13) + _FLOAT16_REBIAS)
    unsigned = where(magnitude < 0x7C00, finite, (magnitude << 13) | 0x7F800000)
    return (unsigned | ((bits & 0x8000) << 16)).bitcast(torch.float32)


def _to_float16(x: Vec) -> Vec:
    if _converts_float16(x.builder.target):
        half = x.builder.fptrunc(x.value, with_lanes(ir.HalfType(), x.lanes))
        return x._like(half).bitcast(torch.float16)
    magnitude = lanewise("llvm.fabs", x)
    bits = magnitude.bitcast(torch.int32)
    # Floats just above ½ are 2⁻²⁴ apart, as subnormal halves are, so the addition does the rounding.
    subnormal = (magnitude + 0.5).bitcast(torch.int32) & 0x7FF
    normal = (bits - _FLOAT16_REBIAS + 0xFFF + ((bits >> 13) & 1)) >> 13
    unsigned = where(magnitude < 2.0**-14, subnormal, where(magnitude < 2.0**16, normal, 0x7C00))
    sign = (x.bitcast(torch.int32) >> 16) & 0x8000
    return (where(x.ne(x), 0x7E00, unsigned) | sign)._convert("trunc", torch.float16)

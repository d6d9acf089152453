"""Adding values into scattered places, with the same result whatever order the threads run in.

Floating-point atomics would round differently from run to run, and integer ones do not. So a first kernel finds the
largest exponent that each place receives, and a second adds the values as fixed-point numbers on that place's scale,
in one or more 64-bit limbs. Infinities and NaN are added apart, as floats: their order cannot matter.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from lazyein.backends.nest import Nest
from lazyein.backends.triton.code import Value, axes_of
from lazyein.backends.triton.emitter import Point
from lazyein.backends.triton.sinks import Buffer, Sink, entries
from lazyein.formula.expr import volume, working_type
from lazyein.formula.reductions import by_values

MANTISSA_BITS, BIAS, NOT_FINITE = 52, 1023, 2047  # of float64
# Bits kept beyond the precision of a place's largest term, so that many small terms still count.
GUARD_BITS = 8
# Limbs come in few widths, so that few kernels are compiled. A limb of b bits has room for 2^(62 - b) terms.
LIMB_WIDTHS = (32, 22, 16)


def limb_bits(nest: Nest) -> int:
    """The widest limb that no sum of this scatter's terms can overflow, or 0 if there is none."""
    return next((bits for bits in LIMB_WIDTHS if volume(nest.outputs[0].binds) <= 2 ** (62 - bits)), 0)


class Add(Sink):
    """The second kernel. The buffers, which start as zeros, are the exponents, what is not finite, and the limbs."""

    temporaries = 3

    def __init__(self, nest: Nest, bits: int) -> None:
        super().__init__(nest)
        (output,) = nest.outputs
        self._bits, self._dtype = bits, output.dtype
        self.roots = by_values([output.body.to(torch.float64), *output.args[1:]])
        precision = 1 - math.log2(torch.finfo(working_type(self._dtype)).eps)
        limbs = [torch.int64] * math.ceil((precision + GUARD_BITS) / bits)
        self.buffers = [Buffer(output.shape, dtype) for dtype in (torch.int32, torch.float32, *limbs)]

    def _terms(self, point: Point) -> Iterator[tuple[Value, Value, list[Value]]]:
        """For each entry that is written out: the block's values, their biased exponents, and their places."""
        code, binds = self._emit.code, self.nest.outputs[0].binds
        pattern = f"(({{}}.to(tl.int64, bitcast=True) >> {MANTISSA_BITS}) & {NOT_FINITE}).to(tl.int32)"
        for entry in entries(self._emit, binds, point):
            value, *places = (self._emit.value(root, entry) for root in self.roots)
            value = code.broadcast(value, axes_of(entry[var] for var in binds))
            yield value, code.map(pattern, value, dtype=torch.int32), places

    def block(self, point: Point) -> None:
        code, (exponents, _, *limbs) = self._emit.code, self._outputs
        for value, exponent, places in self._terms(point):
            rest = code.map(f"tl.where({{}} < {NOT_FINITE}, {{}}, 0.0)", exponent, value)
            # Into (−1, 1), in two steps because the whole factor may not be a float64.
            down = code.map(f"{BIAS - 1} - {{}}", exponents.load(places))
            for step in ("{0} >> 1", "{0} - ({0} >> 1)"):
                factor = f"((({step}) + {BIAS}).to(tl.int64) << {MANTISSA_BITS}).to(tl.float64, bitcast=True)"
                rest = code.map(f"{{1}} * {factor}", down, rest)
            for limb in limbs:
                scaled = code.map(f"{{}} * {2.0**self._bits}", rest)
                whole = self._emit.apply("round", [scaled])
                limb.write(places, whole, "atomic_add", only=code.cast(whole, torch.bool))
                rest = code.map("{} - {}", scaled, whole)

    def finish(self, buffers: Sequence[Tensor]) -> Sequence[Tensor]:
        exponents, not_finite, *limbs = buffers
        total = torch.zeros_like(not_finite, dtype=torch.float64)
        for limb in reversed(limbs):
            total.add_(limb).mul_(2.0**-self._bits)
        up = exponents - (BIAS - 1)
        for step in (up >> 1, up - (up >> 1)):
            total.mul_(step.long().add_(BIAS).bitwise_left_shift_(MANTISSA_BITS).view(torch.float64))
        return [total.add_(not_finite).to(self._dtype)]


class Measure(Add):
    """The first kernel."""

    def block(self, point: Point) -> None:
        code, (exponents, not_finite, *_) = self._emit.code, self._outputs
        for value, exponent, places in self._terms(point):
            is_special = code.map(f"{{}} == {NOT_FINITE}", exponent, dtype=torch.bool)
            not_finite.write(places, value, "atomic_add", only=is_special)
            # Exponents only grow, so a stale read costs no more than a needless atomic.
            grows = code.map("({} > {}) & ~{}", exponent, exponents.load(places), is_special)
            exponents.write(places, exponent, "atomic_max", only=grows)

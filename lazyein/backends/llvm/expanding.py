"""A kernel that takes its squared distances from inner products, and subtracts first only for the close pairs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple, cast

from lazyein.backends.llvm.close_pairs import is_far, squared_distance
from lazyein.backends.llvm.emitter import Emitter, Point
from lazyein.backends.llvm.fused import Fused
from lazyein.backends.llvm.kernel import Kernel
from lazyein.backends.llvm.memory import spill
from lazyein.backends.llvm.sinks import for_each_lane_in
from lazyein.backends.llvm.vector import Vec
from lazyein.backends.nest import Pairs
from lazyein.formula.expr import Expr, Read, Reduce


class Expansion(NamedTuple):
    """The sum −2 a·b, which stands for a distance in the outputs, and reads of what turns it into that.

    The features of the points and of the scale are adjacent.
    """

    product: Expr
    lane_norm: Expr
    row_norm: Expr
    lane_point: Expr
    row_point: Expr
    scale: Expr


class Expansions(Pairs):
    """All the pairs. The formulas are those of one `Expansion` after another."""

    def __iter__(self) -> Iterator[Expansion]:
        size = len(Expansion._fields)
        return (Expansion(*self.formulas[first : first + size]) for first in range(0, len(self.formulas), size))


class ExpandingKernel(Kernel):
    def _stage(self, emit: Emitter, node: Expr, point: Point) -> None:
        super()._stage(emit, node, point)
        for each in cast(Expansions, self.template.nest.pairs):
            if each.product is node:
                self._finish(emit, each, point)

    def _finish(self, emit: Emitter, each: Expansion, point: Point) -> None:
        """Turn the product's buffer into distances."""
        nest, feature = self.template.nest, cast(Reduce, each.product).var
        start, width = emit.range_of(feature)
        memory, offsets = emit.address(cast(Read, each.lane_norm), point)
        lane_norms, lane_at = memory.gather(offsets), spill(point[nest.lane])
        with emit.loops([nest.row], point) as entry:
            buffer, first = emit.place(each.product, entry)
            norms = lane_norms + emit.value(each.row_norm, entry)
            squares: Vec = norms + buffer.load(first, norms.lanes)
            buffer.store(first, squares)
            is_close = ~is_far(squares, norms)
            with (
                emit.builder.if_then(is_close.any().value, likely=False),
                for_each_lane_in(is_close) as lane,
                emit.scope(),
            ):
                pair = {**entry, nest.lane: lane_at(lane), feature: start}
                lines = (emit.address(cast(Read, read), pair) for read in each[3:])
                a, b, scale = (line._replace(base=line.at(offset)) for line, offset in lines)
                buffer.store(first + lane, squared_distance(a, b, scale, width))


class Expanding(Fused):
    _kernel_type = ExpandingKernel

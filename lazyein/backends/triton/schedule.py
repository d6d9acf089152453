"""What a kernel does with each variable and each sum, whatever its tile sizes.

Lanes and rows are the two axes of a tile. A channel is written out value by value if it is short, and is otherwise a
third axis. A sum is a matrix product if it can be, and is otherwise written out or looped over.

A schedule that goes row by row has only lanes in its tiles. The rows of a block are written out, so that every thread
loads the same few numbers, and multiplies and adds them with one instruction for each of its lanes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from lazyein.backends.kinds import Reduction
from lazyein.backends.nest import Nest
from lazyein.backends.triton.products import Product, attention_type, tile_product
from lazyein.formula.expr import COMPARISONS, Apply, Const, Expr, Read, Reduce, Var, volume
from lazyein.formula.walk import postorder

# None of these was timed. The first is the least that `tl.dot` takes; from the second, at most half of it is padding.
MIN_DOT_WIDTH = 16
MIN_DOT_COLUMNS = 8
# The most features or channels that are written out, one register each. Beyond it, kernels began to spill.
MAX_UNROLLED = 16
# The same, row by row, where a block's loads are not all held at once. A matrix product of 32 has no padding.
MAX_UNROLLED_BY_ROW = 31
# Nested loops are written out only up to this length, since their copies multiply.
MAX_NESTED_UNROLLED = 4
# The widest slice of a variable in a matrix product (128 is the usual head size), and in a tile of three axes.
MAX_DOT_WIDTH = 128
MAX_CHANNEL_WIDTH = 32

_STEPS = {*COMPARISONS, "sign", "floor", "ceil", "trunc", "round", "floor_divide", "trunc_divide", "remainder", "fmod"}


def power_of_two(size: int) -> int:
    """The least that is at least `size`."""
    return 1 << max(size - 1, 0).bit_length()


class Schedule:
    """The treatment of the formulas `roots`. A `careful` schedule has no optimistic or split products.

    Attributes:
        products: The sums that are matrix products.
        widths: For each channel that is an axis, its width. Programs share out a channel that is longer.
        unrolled: The other channels.
        approximate: The nodes that may use the hardware's approximations, since they only feed a long sum.
        columns: The sums along the rows that have enough columns for a matrix product, whether or not they are one.
    """

    def __init__(self, nest: Nest, roots: Sequence[Expr], careful: bool, is_row_by_row: bool = False) -> None:
        self.nest, self.nodes, self.is_row_by_row = nest, list(postorder(roots)), is_row_by_row
        self._most = MAX_UNROLLED_BY_ROW if is_row_by_row else MAX_UNROLLED
        self._attention = None if careful else attention_type(roots, nest.row)
        fixed = (nest.lane, nest.row, *nest.outer, *nest.kind.whole)
        channels = dict.fromkeys(var for output in nest.outputs for var in output.binds if var not in fixed)
        self.products: dict[Expr, Product] = {}
        for node in self.nodes:
            product = self._product(node, [var for var in channels if var in node.free])
            if product is not None and not (product.is_optimistic and (careful or nest.row not in node.binds)):
                self.products[node] = product
        self.columns = {node for node in self.products if nest.row in node.binds}
        if is_row_by_row:
            self.products.clear()
        self.widths: dict[Var, int] = {}
        self.unrolled: list[Var] = []
        for var in sorted(channels, key=lambda var: var.size):
            self._place(var)
        self.approximate = self._approximate()

    def _product(self, node: Expr, channels: Sequence[Var]) -> Product | None:
        lane, row = self.nest.lane, self.nest.row
        if not isinstance(node, Reduce):
            return None
        if node.var is row:
            widest = max(channels, key=lambda var: var.size, default=None)
            if widest is None or widest.size < MIN_DOT_COLUMNS:
                return None
            return tile_product(node, lane, widest, self._attention)
        return None if 0 < node.var.size < MIN_DOT_WIDTH else tile_product(node, lane, row, self._attention)

    def _place(self, var: Var) -> None:
        beside = {other for output in self.nest.outputs if var in output.binds for other in output.binds}
        is_columns = [var in product.variables for node, product in self.products.items() if var in node.free]
        if any(is_columns):
            self.widths[var] = max(MIN_DOT_WIDTH, min(power_of_two(var.size), MAX_DOT_WIDTH))
            sums = (node for node in self.nodes if self.nest.row in node.binds and var in node.free)
            if any(node not in self.products for node in sums):
                self.widths[var] = min(self.widths[var], MAX_CHANNEL_WIDTH)
        elif var.size * volume(beside.intersection(self.unrolled)) <= self._most:
            self.unrolled.append(var)
        else:
            is_last = all(other.size <= var.size for other in beside if other.role == "channel")
            is_only = is_last and beside.isdisjoint(self.widths)
            self.widths[var] = min(power_of_two(var.size), MAX_CHANNEL_WIDTH) if is_only else 1

    def _approximate(self) -> set[Expr]:
        """What is compared or rounded stays exact, so that ties and steps fall as they do in torch."""
        if not isinstance(self.nest.kind, Reduction):
            return set()
        pairwise = [node for node in self.nodes if self.nest.row in node.free or self.nest.row in node.binds]
        guards = {node: squared for node in pairwise if (squared := _guarded_distance(node)) is not None}
        excused = {*guards, *(test for guard in guards for test in guard.args)}
        steps = (node for node in pairwise if _is_discontinuous(node) and node not in excused)
        exact = set(postorder([*steps, *guards.values()]))
        summed = (node for node in self.nodes if self.nest.row in node.free or self.has_half_sums)  # and rescaling
        return {node for node in summed if node not in exact}

    @property
    def transposed_slots(self) -> set[int]:
        """Inputs that a loop walks along their last axis for each lane. Threads read them far better transposed."""
        lane, row = self.nest.lane, self.nest.row
        sums = (node for node in self.nodes if isinstance(node, Reduce) and node not in self.products)
        looped = {node.var for node in sums if row in node.free and not self.is_unrolled(node)}
        reads = (node for node in self.nodes if isinstance(node, Read) and len(node.args) > 1 and row not in node.free)
        return {read.source.slot for read in reads if read.args[-2] is lane and read.args[-1] in looped}

    @property
    def is_optimistic(self) -> bool:
        return any(product.is_optimistic for product in self.products.values())

    @property
    def widens_for_float32_products(self) -> bool:
        """Whether an operand of a float32 product is computed from an input of fewer than 32 bits."""
        operands = (x for product in self.products.values() if product.dtype == torch.float32 for x in product[:2])
        nodes = postorder(operands, lambda node: node not in self.products)
        return any(isinstance(node, Read) and node.dtype.itemsize < 4 for node in nodes)

    @property
    def has_half_sums(self) -> bool:
        """Whether the rows are summed by a product of half-precision operands."""
        return any(self.nest.row in n.binds and p.dtype != torch.float32 for n, p in self.products.items())

    def is_unrolled(self, node: Reduce) -> bool:
        inside = postorder([node.body], lambda part: node.var in part.free)
        is_nested = any(isinstance(part, Reduce) and node.var in part.free for part in inside)
        return 0 < node.var.size <= (MAX_NESTED_UNROLLED if is_nested else self._most)


def _guarded_distance(node: Expr) -> Expr | None:
    """r², if the node is r ≠ 0 or |q| < ∞, which radial.py puts around a slope q. No rounding of r or q changes it."""
    match node:
        case Apply("bitwise_or", [Apply("ne", [Apply("distance", [squared]), Const(0)]), is_finite]):
            match is_finite:
                case Apply("lt", [Apply("abs"), Const(math.inf)]):
                    return squared
    return None


def _is_discontinuous(node: Expr) -> bool:
    if isinstance(node, Reduce):
        return node.kind not in ("sum", "peak")
    return isinstance(node, Apply) and (node.op in _STEPS or not node.dtype.is_floating_point)

"""What a nest's wide sums cost as matrix products, and in a kernel. The unit is one multiply-add of BLAS."""

from __future__ import annotations

import math
from collections.abc import Mapping

from lazyein.backends.llvm.target import host
from lazyein.backends.nest import Nest
from lazyein.backends.wide.layout import Layout, dtype_of
from lazyein.backends.wide.terms import pair_sums
from lazyein.formula.expr import Var, volume
from lazyein.formula.walk import postorder

# All were measured on Zen 3. For one register of multiply-adds, on one thread:
SECONDS_PER_REGISTER = 2e-10
# For each torch call or kernel launch, of which a tile makes about so many for each product.
SECONDS_PER_CALL, CALLS_PER_PRODUCT = 5e-6, 12
# For each pair: writing a tile and reading it in a kernel, and more if that kernel has to gather its lanes.
TRIP, GATHERING = 12, 24
# For each feature of a point in a tile: packing it for BLAS, and centring it or adding up its sums.
PACKING, COPYING = 16, 48
# A close pair costs this for each feature, and once for itself.
CLOSE_FEATURE, CLOSE_PAIR = 3, 400
# A kernel's multiply-add, while the lanes' features fit the L1 cache, and beyond that.
KERNEL_NEAR, KERNEL_FAR, NEAR_WIDTH = 1.0, 1.3, 256


class Costs:
    """Args:
    fraction, plain_fraction: The share of the pairs that tiles visit, and of the work that the plain kernels do.
    """

    def __init__(
        self, nest: Nest, layout: Layout, lengths: Mapping[Var, int], fraction: float, plain_fraction: float
    ) -> None:
        sums, itemsize = layout.wide_sums, max(output.dtype.itemsize for output in nest.outputs)
        itemsize = max([dtype_of(each).itemsize for each in layout.tiles], default=itemsize)
        self._unit = SECONDS_PER_REGISTER * itemsize / host().vector_bytes
        self._pairs = volume((nest.lane, nest.row, *nest.outer)) * fraction
        self._tiles = math.prod(-(-var.size // length) for var, length in lengths.items()) * fraction
        per_point = 1 / lengths[nest.lane] + 1 / lengths[nest.row]
        widths = [(volume(each.features), each.term.power) for each in layout.tiles]
        widths += [(volume(each.columns), 1 + each.term.power) for each in sums]
        self._each = sum(width * (1 + (PACKING + COPYING * bool(copies)) * per_point) for width, copies in widths)
        self._each += TRIP * (len(layout.tiles) + len(layout.wide)) + GATHERING * (1 in layout.narrow)
        self._calls = CALLS_PER_PRODUCT * sum(1 + bool(copies) for _, copies in widths) * SECONDS_PER_CALL
        differences = [volume(each.features) for each in layout.tiles if each.term.power]
        differences += [volume(each.columns) for each in sums if each.term.power]
        self._close = sum(CLOSE_PAIR + CLOSE_FEATURE * width for width in differences)

        found = pair_sums(nest)
        in_kernels = [(volume(each.columns), each.term.power) for each in sums]
        for accumulator in layout.accumulators.values():
            own = [found[node] for node in postorder(accumulator.fields) if node in layout.nodes]
            in_kernels += [(volume(each.features), min(each.term.power, 1)) for each in own]
        self._plain = sum(_in_a_kernel(*each) for each in in_kernels) * plain_fraction / max(fraction, 1e-9)

    def seconds(self, kernels: float, threads: int) -> float:
        """`kernels` is the time that those of one whole tile take."""
        return self._pairs * self._each * self._unit / threads + self._tiles * (self._calls + kernels)

    def pays(self, close_share: float = 0) -> bool:
        """Whether the products are the faster way, if this share of the pairs is close."""
        calls = self._tiles * self._calls / max(self._pairs * self._unit, 1e-30)
        return self._each + calls + close_share * self._close < self._plain


def _in_a_kernel(width: int, subtractions: int) -> float:
    extra = 0.25 if host().subtracts_freely else 1
    return width * (KERNEL_NEAR if width <= NEAR_WIDTH else KERNEL_FAR) * (1 + extra * subtractions)

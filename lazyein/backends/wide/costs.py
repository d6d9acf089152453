"""What a nest's wide sums cost as matrix products, and in a kernel. The unit is one multiply-add of BLAS."""

from __future__ import annotations

import math
from collections.abc import Container, Mapping, Sequence

from lazyein.backends.llvm.target import host
from lazyein.backends.llvm.timing import FREE_SUBTRACTION
from lazyein.backends.nest import Nest
from lazyein.backends.wide.layout import Layout, dtype_of
from lazyein.backends.wide.terms import MIN_WIDTH
from lazyein.backends.wide.widths import WIDE_LIMIT
from lazyein.formula.expr import Apply, Expr, Reduce, Var, volume
from lazyein.formula.ops import OPS
from lazyein.formula.walk import postorder

# All were measured on Zen 3. For one register of multiply-adds, on one thread:
SECONDS_PER_REGISTER = 2e-10
# For each torch call or kernel launch, of which a tile makes about so many for each product.
SECONDS_PER_CALL, CALLS_PER_PRODUCT = 5e-6, 12
# For each pair: writing a tile and reading it in a kernel, and more if that kernel has to gather its lanes.
TRIP, GATHERING = 24, 24
# For each feature of a point in a tile: packing it for BLAS, and centring it or adding up its sums.
PACKING, COPYING = 16, 48
# A larger copy of a tile's points goes to fresh memory, and costs `CENTRING`.
CACHED_BYTES = 16 * 2**20
# For each pair: adding the norms to its product and testing the result.
GUARD = 8
# A close pair costs this for each feature, and once for itself.
CLOSE_FEATURE, CLOSE_PAIR = 3, 600
# A kernel's operation, while the lanes' features fit the L1 cache, and beyond that.
KERNEL_NEAR, KERNEL_FAR, NEAR_WIDTH = 1.0, 1.3, 256
# With too many features to compile in, it gathers each of them for every pair.
KERNEL_UNSIZED = 10
# An inner product within a kernel must beat the direct form by this factor, since its points are centred first.
MIN_EXPANDING_GAIN = 1.2
# For each feature, centring all the points into fresh memory. Each must then meet so many others for that to pay.
CENTRING, MIN_EXPANDED_SIDE = 300, 1024
# A kernel that does at most this share of a nest's operations is taken to use its symmetry.
SYMMETRIC_SHARE = 0.7


def in_a_kernel(roots: Sequence[Expr], nest: Nest, given: Container[Expr] = ()) -> float:
    """What one pair's wide loops cost, but for those within the `given` nodes."""
    nodes = [node for node in postorder(roots, lambda node: node not in given) if node not in given]
    fused = {node.body for node in nodes if isinstance(node, Reduce) and node.body.label in ("mul", "square")}
    total = 0.0
    for node in nodes:
        loops = {*node.free, *node.binds}
        width = volume(loops - {nest.lane, nest.row, *nest.outer})
        if isinstance(node, Apply | Reduce) and {nest.lane, nest.row} <= loops and width >= MIN_WIDTH:
            cost: float = 0 if node in fused else OPS[node.op].cost if isinstance(node, Apply) else 1
            cost = FREE_SUBTRACTION if node.label == "sub" and host().subtracts_freely else cost
            total += cost * width * _per_feature(width)
    return total


def _per_feature(width: int) -> float:
    return KERNEL_NEAR if width <= NEAR_WIDTH else KERNEL_FAR if width <= WIDE_LIMIT else KERNEL_UNSIZED


def expanding_pays(width: int, close_share: float, direct: float | None = None) -> bool:
    """Whether a kernel gains by taking a distance from an inner product. It costs `direct` otherwise."""
    each = width * _per_feature(width)
    return MIN_EXPANDING_GAIN * each + GUARD + close_share * (CLOSE_PAIR + CLOSE_FEATURE * width) < (direct or 2 * each)


def preparing_seconds(points: int, widths: Sequence[int]) -> float:
    """For centring so many points, in each of these numbers of features."""
    each = CENTRING * SECONDS_PER_REGISTER * 4 / host().vector_bytes
    return SECONDS_PER_CALL + sum(4 * CALLS_PER_PRODUCT * SECONDS_PER_CALL + points * width * each for width in widths)


class Costs:
    """Those of a nest in tiles of these lengths, of which the mask leaves a `fraction`.

    `plain` is what a pair of the whole nest costs without tiles.
    """

    def __init__(self, nest: Nest, layout: Layout, lengths: Mapping[Var, int], fraction: float, plain: float) -> None:
        sums, itemsize = layout.wide_sums, max(output.dtype.itemsize for output in nest.outputs)
        itemsize = max([dtype_of(each).itemsize for each in layout.tiles], default=itemsize)
        self._unit = SECONDS_PER_REGISTER * itemsize / host().vector_bytes
        self._pairs = volume((nest.lane, nest.row, *nest.outer)) * fraction
        self._tiles = math.prod(-(-var.size // length) for var, length in lengths.items()) * fraction
        per_point = sum(-(-var.size // lengths[var]) / var.size for var in (nest.lane, nest.row))
        widths = [(volume(each.features), each.term.power) for each in layout.tiles]
        widths += [(volume(each.columns), 1 + each.term.power) for each in sums]
        longest = max(lengths[nest.lane], lengths[nest.row]) * itemsize
        copying = [(COPYING if width * longest < CACHED_BYTES else CENTRING) * bool(copies) for width, copies in widths]
        self._each = sum(w * (1 + (PACKING + copy) * per_point) for (w, _), copy in zip(widths, copying, strict=True))
        self._each += TRIP * (len(layout.tiles) + len(layout.wide)) + GATHERING * (1 in layout.narrow)
        self._calls = CALLS_PER_PRODUCT * sum(1 + bool(copies) for _, copies in widths) * SECONDS_PER_CALL
        differences = [volume(each.features) for each in layout.tiles if each.term.power]
        differences += [volume(each.columns) for each in sums if each.term.power]
        self._each += GUARD * len(differences)
        self._close = sum(CLOSE_PAIR + CLOSE_FEATURE * width for width in differences)
        epilogues: list[Sequence[Expr]] = [*layout.narrow.values(), [weight for weight, _ in layout.wide]]
        left = sum(in_a_kernel(roots, nest, layout.nodes) for roots in epilogues)
        self._saved = plain / max(fraction, 1e-9) - left

    def seconds(self, kernels: float, threads: int) -> float:
        """`kernels` is the time that those of one whole tile take."""
        return self._pairs * self._each * self._unit / threads + self._tiles * (self._calls + kernels)

    def pays(self, close_share: float = 0) -> bool:
        """Whether the products are the faster way, if this share of the pairs is close."""
        calls = self._tiles * self._calls / max(self._pairs * self._unit, 1e-30)
        return self._each + calls + close_share * self._close < self._saved

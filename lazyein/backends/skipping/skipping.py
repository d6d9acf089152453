"""A step that looks at its data, and then visits either the pairs that matter or all of them."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from lazyein._options import format_bytes
from lazyein._progress import LONG_SECONDS, converging
from lazyein.backends.inputs import can_be_read, require_intact
from lazyein.backends.nest import Executable, Nest, Refusal
from lazyein.backends.skipping.criteria import Criterion, condition_of, criteria_of
from lazyein.backends.skipping.order import keeping_orders
from lazyein.backends.skipping.points import SortedNest
from lazyein.backends.skipping.sample import Sample
from lazyein.backends.skipping.search import Search
from lazyein.formula.expr import volume
from lazyein.formula.walk import size_in_bytes, sources

logger = logging.getLogger("lazyein")

# Makes a search from the sorted nest, its criterion, and the bytes that it may allocate besides its results.
SearchMaker = Callable[[SortedNest, Criterion, int], Search]

# A step of fewer operations takes under 5 ms, of which a look at the sample would be a noticeable part.
MIN_OPERATIONS = 5 * 10**8
# Long sums over features run faster, so that limit is added again for each 64 operations of a pair, up to 9 times.
LONG_PAIR, MAX_LONG_PAIRS = 64, 9
# On a GPU, a step this short may not wait for the device.
MIN_DEVICE_SECONDS = 0.01
# Sorting a point takes as long as about half this many operations of a kernel.
OPERATIONS_PER_POINT = 30_000
# Whole boxes are visited, so a tree is built only if the sample needs at most this share of its pairs.
MAX_SAMPLED_SHARE = 0.15
# Weighing sizes makes each box dearer, so it must leave at most this share of what the conditions leave.
MAX_SIZE_SHARE = 0.5
# A search is slower for each pair, and has no use of symmetry, so it must leave at most this share of the work.
MAX_VISITED_SHARE = 0.6
# No sample tells whether extremes can be found in few boxes. That takes about 2^d points, or a tree that costs little.
NEGLIGIBLE_TREE = 30
# What a search may take for its own buffers, besides multiples of its results.
SEARCH_BYTES, MIN_SEARCH_BYTES = 16 * 2**20, 2**16


class Skipping:
    """Stands in for an executable that visits every pair. Making one raises a Refusal if nothing can be skipped."""

    def __init__(self, plain: Executable, nest: Nest, device: torch.device, budget: int, search: SearchMaker) -> None:
        self._plain, self._nest, self._make_search = plain, nest, search
        self.strategy, self.summary, self.flops = plain.strategy, plain.summary, plain.flops
        self.seconds, self.compile_seconds, self.code = plain.seconds, plain.compile_seconds, plain.code
        trees = plain.flops / max(volume(nest.outer) * (nest.lane.size + nest.row.size) * OPERATIONS_PER_POINT, 1)
        length = min(nest.operations // volume((*nest.outer, nest.lane, nest.row)) // LONG_PAIR, MAX_LONG_PAIRS)
        least = MIN_OPERATIONS * (1 + length)
        is_short = plain.flops < least if device.type == "cpu" else plain.seconds < MIN_DEVICE_SECONDS
        if is_short or trees < 1:
            raise Refusal("it is too small for a tree to pay")
        criteria, self._reasons = criteria_of(nest)
        self._criteria = [each for each in criteria if trees >= NEGLIGIBLE_TREE or not _is_doubtful(each, nest)]
        if not self._criteria:
            raise Refusal("it has too few points for their dimension")
        self._sample = Sample(nest, self._criteria, device)
        self._sorted = [SortedNest(nest, criterion, device) for criterion in self._criteria]
        results = size_in_bytes(*nest.outputs)
        held = max(points.held_bytes for points in self._sorted) + results
        self._room = min(budget - held, max(plain.workspace, held // 4 + 4 * results + SEARCH_BYTES))
        before = max(self._sample.workspace, *(points.ordering_bytes for points in self._sorted))
        self.workspace = max(before, held + max(self._room, plain.workspace))
        if self._room < MIN_SEARCH_BYTES or self.workspace > budget:
            needed = format_bytes(max(before, held + max(MIN_SEARCH_BYTES, plain.workspace)))
            raise Refusal(f"a tree does not fit the budget, since it needs {needed} or more")
        self._sources, self._search = sources(nest.outputs), cache(self._search_by)

    def describe(self) -> str:
        what = "pairs that cannot win" if _seeks_extremes(self._nest) else "terms below rounding"
        names = [what if criterion.by_size else "pairs where its condition fails" for criterion in self._criteria]
        text = f"may skip {' and '.join(names)}, by a tree over its points"
        is_unused = self._reasons and self._criteria[0].by_size
        return f"{text}; its condition skips nothing: {self._reasons[0]}" if is_unused else text

    def _search_by(self, number: int) -> Search | str:
        try:
            return self._make_search(self._sorted[number], self._criteria[number], self._room)
        except Refusal as refusal:
            return str(refusal)

    def run(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        try:
            with torch.no_grad(), keeping_orders():
                return self._skipped([tensor.detach() for tensor in tensors])
        except Refusal as refusal:
            self._log(logging.INFO if self.seconds > LONG_SECONDS else logging.DEBUG, f"nothing, since {refusal}")
        return self._plain.run(tensors)

    def _skipped(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        if not can_be_read(tensors):
            raise Refusal("its data cannot be read")
        for source in self._sources:
            require_intact(tensors[source.slot], source)
        shares = self._sample.shares(tensors)
        number = -1 if shares[-1] < MAX_SIZE_SHARE * shares[0] or shares[0] > MAX_SAMPLED_SHARE else 0
        if shares[number] > MAX_SAMPLED_SHARE:
            raise Refusal(f"a sample needs {shares[number]:.0%} of its pairs")
        if isinstance(search := self._search(number), str):
            raise Refusal(search)
        points = self._sorted[number]
        with converging("", None):  # The bar waits: all of it stands for the pairs.
            orders, is_new = points.orders(tensors, search.split)
        worthwhile = MAX_VISITED_SHARE * self.flops / self._nest.operations
        results, share = search.visit(points.tensors(tensors, orders), worthwhile)
        if results is None:
            raise Refusal(f"a tree would leave {share:.0%} of its pairs")
        self._log(logging.INFO if is_new else logging.DEBUG, f"{1 - share:.2%}, by {'a new' if is_new else 'its'} tree")
        return points.restored(results, orders)

    def _log(self, level: int, what: str) -> None:
        nest = self._nest
        logger.log(level, "of %d × %d pairs, skipped %s", volume((*nest.outer, nest.lane)), nest.row.size, what)


def _seeks_extremes(nest: Nest) -> bool:
    return bool(nest.kind.standings) and all(array.body.label != "sum" for array in nest.kind.standings)


def _is_doubtful(criterion: Criterion, nest: Nest) -> bool:
    return criterion.by_size and _seeks_extremes(nest) and 2**criterion.dimensions > nest.row.size


def why_nothing_is_skipped(nest: Nest, otherwise: str) -> str:
    """For a step that visits every pair: what in its formula prevents skipping, or else the given reason."""
    criteria, reasons = criteria_of(nest)
    subject = "its data skip" if condition_of(nest).index_only else "its condition skips"
    return f"{subject} nothing: {otherwise if criteria else reasons[0]}"

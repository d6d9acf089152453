"""The nearest rows in many dimensions. A matrix product names candidates, and the direct form decides among them.

The product gives a lower bound on each squared distance. A lane takes a few more rows than it needs, those with the
least bounds, and scores them as any step would. It is *settled* if no distance beyond the last bound could score as
well as the worst row that it keeps. Other lanes then visit every row.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lazyein.backends.inputs import can_be_read, require_intact
from lazyein.backends.kinds import Reduction, Selection
from lazyein.backends.kinds.base import finds_rows
from lazyein.backends.nest import Executable, Nest, Refusal
from lazyein.backends.skipping.skipping import MIN_DEVICE_SECONDS
from lazyein.backends.tiled import estimates
from lazyein.backends.tiled.program import TorchProgram
from lazyein.backends.tiled.reads import spread
from lazyein.backends.wide.attempts import Attempt
from lazyein.backends.wide.operands import Clouds
from lazyein.backends.wide.terms import pair_sums
from lazyein.formula.expr import (
    INDEX_TYPE,
    Array,
    Call,
    Const,
    Expr,
    Read,
    Reduce,
    Source,
    TopK,
    Var,
    volume,
    where,
)
from lazyein.formula.intervals import Bounds, between
from lazyein.formula.ranking import TopValue
from lazyein.formula.walk import postorder, replace, size_in_bytes, substitute

# A lane takes this many more candidates than it needs, and one more for each so many. Among normal points in 64 to
# 4,096 dimensions, that settled over 99% of the lanes.
SPARE, PLACES_PER_SPARE = 7, 16
# With fewer features, even torch's steps subtract as quickly as they multiply matrices.
MIN_FEATURES = 4
# A bound is lowered by these roundings of the two norms: for each feature, in the product and in the norms...
ROUNDINGS_PER_FEATURE = 1.5
# ...and once, for centring, scaling and the direct form's own error.
ROUNDINGS = 128
# Up to this many candidates are put in the order of their rows, so that the first of equal scores wins.
MAX_ORDERED = 64
# The bounds are of no use for a pair whose norms are this many times its distance. So many of those rule them out.
MAX_CANCELLATION, MAX_CLOSE_SHARE = 256, 0.02
# It must promise to be this many times as fast as the direct form, since its unsettled lanes take longer.
MIN_GAIN = 1.15
# Placing one feature of a point, and sorting one candidate, as a number of bytes that torch writes.
BYTES_PER_FEATURE, BYTES_PER_CANDIDATE = 24, 200


class Filtered(Attempt):
    """Stands in for the `plain` executable. `offer` makes one for a nest, within a budget."""

    _method = "filter by a matrix product"

    def __init__(
        self, nest: Nest, plain: Executable, device: torch.device, budget: int, offer: Callable[[Nest, int], Executable]
    ) -> None:
        super().__init__(nest, plain)
        self._offer = offer
        self._score, self._largest, self._count = _ranking_of(nest)
        self._clouds, distance = _distance_in(self._score, nest, device)
        if self._largest and distance is (self._score.args[0] if self._score.label == "distance" else self._score):
            raise Refusal("it seeks the farthest rows")
        self._axes = (*nest.outer, nest.lane)
        dtype, width = distance.dtype, self._clouds.width + 2
        place = Var("output", 0, self._count + SPARE + self._count // PLACES_PER_SPARE)
        if 2 * place.size > nest.row.size or (device.type != "cpu" and plain.seconds < MIN_DEVICE_SECONDS):
            raise Refusal("it is too small for a filter to pay")
        features, candidates = (
            volume(nest.outer) * (nest.lane.size + nest.row.size) * width,
            volume((*self._axes, place)),
        )
        held = (
            4 * features * dtype.itemsize
            + 6 * 8 * candidates
            + self._clouds.workspace({})
            + size_in_bytes(*nest.outputs)
        )
        self._room = budget - held
        self._search = offer(self._searching(place, Var("bound", 1, width), dtype), self._room)
        self._scoring = offer(self._scoring_of(place), self._room)
        self._best_beyond = TorchProgram([self._best_score_beyond(distance)], device)
        self.workspace = held + max(each.workspace for each in (self._search, self._scoring, plain))
        rates = estimates.CPU_RATES if device.type == "cpu" else estimates.GPU_RATES
        self.seconds = self._search.seconds + self._scoring.seconds + 60 * rates.call
        self.seconds += (features * BYTES_PER_FEATURE + candidates * BYTES_PER_CANDIDATE) * rates.byte
        if self.seconds * MIN_GAIN > plain.seconds:
            raise Refusal("the direct form is as fast")
        if self.workspace > budget:
            raise Refusal("its candidates do not fit the budget")
        self.compile_seconds = self._search.compile_seconds + self._scoring.compile_seconds
        self.strategy, self.flops, self.code = plain.strategy, plain.flops, self._search.code
        self.summary = f"{self._search.summary}; a matrix product names candidates, and their distances decide"

    def _searching(self, place: Var, feature: Var, dtype: torch.dtype) -> Nest:
        """The least products of two matrices, and their rows."""
        nest = self._nest
        axes = [(*nest.outer, var, feature) for var in (nest.lane, nest.row)]
        a, b = (Read(Source(slot, tuple(var.size for var in own), dtype), own) for slot, own in enumerate(axes))
        bound = Reduce("sum", [feature], a * b)
        outputs = tuple(Array((*self._axes, place), each(nest.row, bound, place, False)) for each in (TopK, TopValue))
        return Nest(outputs, nest.lane, nest.row, nest.outer)

    def _scoring_of(self, place: Var) -> Nest:
        """Each lane's scores at the rows in a table. The candidates take the place of the lanes."""
        nest, lane, row = (
            self._nest,
            Var("lane", 0, place.size),
            Var("outer", len(self._nest.outer), self._nest.lane.size),
        )
        axes = (*nest.outer, row, lane)
        table = Source(self._slots, tuple(var.size for var in axes), INDEX_TYPE)
        score = substitute(self._score, {nest.lane: row, nest.row: Read(table, axes)})
        return Nest((Array(axes, score),), lane, Var("row", 0, 1), (*nest.outer, row))

    def _best_score_beyond(self, distance: Expr) -> Array:
        """For each lane, the best score that a squared distance of at least a given one can have, or NaN."""
        least = Read(Source(self._slots, tuple(var.size for var in self._axes), distance.dtype), self._axes)
        greatest = Const(torch.finfo(distance.dtype).max / 2, distance.dtype)
        bounds = Bounds({distance: between(least, greatest, is_positive=True)}, (self._nest.row,))
        scores = bounds[self._score]
        if bounds.unbounded:
            raise Refusal("no interval bounds its scores")
        return Array(self._axes, where(scores.wild, math.nan, scores.high if self._largest else scores.low))

    def _attempt(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        tensors = [tensor.detach() for tensor in tensors]
        if not can_be_read(tensors) or any(type(tensor) is not Tensor for tensor in tensors):
            raise Refusal("its data cannot be read")
        for source in self._sources:
            require_intact(tensors[source.slot], source)
        rows, bounds = self._search.run(self._factors(tensors))
        (beyond,) = self._best_beyond([*tensors, bounds[..., -1].clamp(min=0)])
        rows = rows.sort().values if rows.shape[-1] <= MAX_ORDERED else rows
        scores, order = self._scoring.run([*tensors, rows])[0].sort(descending=self._largest, stable=True)
        worst = scores[..., self._count - 1]
        is_settled = (worst > beyond if self._largest else worst < beyond) & ~scores.isnan().any(-1)
        lanes = (~is_settled).reshape(-1, self._nest.lane.size).any(0).nonzero()[:, 0]
        if 2 * len(lanes) > self._nest.lane.size:
            raise Refusal("the bounds settle few lanes")
        best = rows.gather(-1, order[..., : self._count]), scores[..., : self._count]
        results = [self._shaped(best[not finds_rows(output)], output.binds) for output in self._nest.outputs]
        if len(lanes):
            parts = self._offer(self._over_listed(len(lanes)), self._room).run([*tensors, lanes])
            for result, part, output in zip(results, parts, self._nest.outputs, strict=True):
                result.index_copy_(output.binds.index(self._nest.lane), lanes, part)
        return results

    def _factors(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Two matrices whose product is at most each squared distance, as the direct form computes it."""
        clouds, limits = self._clouds, torch.finfo(self._clouds.dtype)
        frame, share = clouds.survey(tensors, dict.fromkeys(self._nest.outer, range(1)), MAX_CANCELLATION)
        if share > MAX_CLOSE_SHARE:
            raise Refusal(f"{share:.0%} of its pairs are far from the centre, and close to each other")
        (a, a_norms), (b, b_norms) = (frame.place(side(tensors, {})) for side in clouds.sides)
        kept = 1 - (ROUNDINGS + ROUNDINGS_PER_FEATURE * clouds.width) * limits.eps
        left = torch.column_stack([a.mul_(-2), a_norms * kept - limits.tiny / limits.eps**2, torch.ones_like(a_norms)])
        right = torch.column_stack([b, torch.ones_like(b_norms), b_norms * kept])
        return [each.view(*(var.size for var in self._nest.outer), -1, clouds.width + 2) for each in (left, right)]

    def _shaped(self, best: Tensor, axes: tuple[Var, ...]) -> Tensor:
        ranks = self._nest.kind.whole
        return spread(best if ranks else best[..., 0], (*self._axes, *ranks), axes, {}).contiguous()

    def _over_listed(self, count: int) -> Nest:
        """The nest for the lanes in a list."""
        nest, lane = self._nest, Var("lane", 0, count)
        listed = Read(Source(self._slots, (count,), INDEX_TYPE), [lane])
        outputs = (
            Array(
                [lane if var is nest.lane else var for var in output.binds],
                substitute(output.body, {nest.lane: listed}),
            )
            for output in nest.outputs
        )
        return Nest(tuple(outputs), lane, nest.row, nest.outer)


def _ranking_of(nest: Nest) -> tuple[Expr, bool, int]:
    """The score, whether the largest is best, and how many rows a lane keeps."""
    kind = nest.kind
    if isinstance(kind, Selection):
        return kind.score, kind.largest, kind.rank.size
    bodies = [output.body for output in nest.outputs]
    rankings = {(body.args[0], str(body.label).removeprefix("arg").removeprefix("a")) for body in bodies if body.args}
    (score, extreme), *others = rankings or [(bodies[0], "")]
    has_channels = any(len(output.binds) > len(nest.outer) + 1 for output in nest.outputs)
    if not isinstance(kind, Reduction) or others or has_channels or extreme not in ("min", "max"):
        raise Refusal("it does not rank its rows")
    return score, extreme == "max", 1


def _distance_in(score: Expr, nest: Nest, device: torch.device) -> tuple[Clouds, Expr]:
    """The one squared distance through which the score depends on the row."""
    found = pair_sums(nest, MIN_FEATURES)
    distance, (features, term) = next(iter(found.items()), (score, ((), None)))
    if len(found) != 1 or term is None or term.difference is None:
        raise Refusal("it has no distance over many features")
    (rest,) = replace([score], {distance: Const(1, distance.dtype)})
    has_batched_scale = any(var in term.scale.free for var in nest.outer)
    if nest.row in rest.free or has_batched_scale or not score.dtype.is_floating_point:
        raise Refusal("its score depends on more than a distance")
    if any(isinstance(node, Call) for node in postorder([score])) or nest.lane.size == 1:
        raise Refusal("it has one lane, or a function without a formula")
    return Clouds(term.difference, term.scale, features, nest, device), distance

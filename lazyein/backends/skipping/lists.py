"""A search for backends that run whole arrays: tiles and GPU kernels.

Each group of lanes gets a list of the leaves that it needs. Groups with lists of about one length then run as a batch
of small nests. A short list is filled up with leaves that it does not need, which spares a mask.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial

import torch
from torch import Tensor

from lazyein._progress import converging, tracked
from lazyein.backends.kinds.base import finds_rows
from lazyein.backends.nest import Executable, Nest, Refusal
from lazyein.backends.skipping.batches import GROUP, Batch
from lazyein.backends.skipping.boxes import LEAF
from lazyein.backends.skipping.criteria import Criterion, standings_of
from lazyein.backends.skipping.frontier import Tree
from lazyein.backends.skipping.order import split
from lazyein.backends.skipping.points import SortedNest
from lazyein.backends.skipping.search import Outcome, Tests
from lazyein.backends.tiled.program import TorchProgram
from lazyein.formula.expr import INDEX_TYPE, Array, Expr, Output, Program, Read, Source, volume
from lazyein.formula.walk import replace

# The standings come from so many of the most promising leaves, beyond those that a list of the best would fill.
SEEDS = 6
# Groups in the trial.
TRIALS = 16
# What a number in a table takes, with the copies that sorting makes.
ENTRY_BYTES = 32
# The lists of one batch differ in length by at most this factor.
LENGTH_RATIO = 1.5


def _wide_bytes(output: Output) -> int:
    return (16 if output.dtype.is_complex else 8) * math.prod(output.shape)


class Lists:
    """`offer` makes an executable of a nest, within so many bytes."""

    split = staticmethod(split)

    def __init__(
        self,
        points: SortedNest,
        criterion: Criterion,
        device: torch.device,
        budget: int,
        offer: Callable[[Nest, int], Executable],
    ) -> None:
        self._nest = nest = points.nest
        self._boxes, bounds = Tests.of(points, criterion, device)
        self._tree = Tree(self._boxes.leaves.bit_length() - 1, nest.row.size // LEAF)
        self._device, self._position, self._slot = device, points.position, points.slots + self._boxes.slots
        self._evidence: dict[Array, Expr] = {}
        standings = nest.kind.standings_from(self._stored, points.position) if criterion.by_size else ()
        bounds = list(replace(bounds, dict(zip(standings_of(nest), standings, strict=False))))
        self._needed, self._promise = bounds[0], bounds[-1]
        self._seeds = min(SEEDS + volume(nest.kind.whole) // LEAF, self._tree.leaves) if standings else 0
        evidence, results = (sum(map(_wide_bytes, arrays)) for arrays in (self._evidence, nest.outputs))
        self._room = (budget - self._boxes.workspace - evidence - results) // 3
        self._group_bytes = 2 * GROUP * (evidence + results) // volume((*nest.outer, nest.lane))
        if not self._tree.leaves:
            raise Refusal("it has too few rows")
        if self._room < self._group_bytes + SEEDS * LEAF * ENTRY_BYTES:
            raise Refusal("a tree does not fit the budget")
        self._executable = lru_cache(maxsize=256)(lambda batched: offer(batched, self._room))

    def _stored(self, array: Array) -> Expr:
        """A read of an array that the most promising leaves will give."""
        source = Source(self._slot + len(self._evidence), array.shape, array.dtype)
        return self._evidence.setdefault(array, Read(source, array.binds))

    def visit(self, tensors: Sequence[Tensor], max_share: float) -> Outcome:
        nest, rows = self._nest, self._tree.leaves
        tensors = [*tensors, *self._boxes.tensors(tensors), *map(self._blank, self._evidence)]
        axes = [torch.arange(var.size, device=self._device) for var in nest.outer]
        firsts = torch.arange(0, nest.lane.size, GROUP, device=self._device)
        groups = torch.stack(torch.meshgrid(*axes, firsts, indexing="ij"), -1).flatten(0, -2)
        trial = groups[len(groups) // TRIALS // 2 :: max(len(groups) // TRIALS, 1)]
        with converging("", False):  # which leaves the bar alone
            share = sum(leaves.numel() for _, leaves in self._lists(tensors, trial)) / (len(trial) * rows)
        if share > max_share:
            return Outcome(None, share)
        results, visited = list(map(self._blank, nest.outputs)), 0
        for chosen, leaves in self._lists(tensors, groups):
            self._run(nest.outputs, results, tensors, chosen, leaves)
            visited += leaves.numel()
        results = [self._finished(*pair, tensors) for pair in zip(nest.outputs, results, strict=True)]
        return Outcome(results, visited / (len(groups) * rows))

    def _blank(self, output: Output) -> Tensor:
        return torch.zeros(output.shape, dtype=output.dtype, device=self._device)

    def _finished(self, output: Output, result: Tensor, tensors: Sequence[Tensor]) -> Tensor:
        if not finds_rows(output):
            return result.to(output.dtype)
        found = Read(Source(len(tensors), output.shape, INDEX_TYPE), output.binds)
        positions = Array(output.binds, replace([self._position], {self._nest.row: found})[0])
        return TorchProgram([positions], self._device)([*tensors, result])[0].contiguous()

    def _lists(self, tensors: Sequence[Tensor], groups: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Batches of groups, and the leaves of each. The last group of the lanes may be short, and goes by itself."""
        promise = partial(self._test, Batch.at_middle_lane, self._promise, tensors)
        needs = partial(self._test, Batch.at_any_lane, self._needed, tensors)
        is_short = groups[:, -1] > self._nest.lane.size - GROUP
        parts = [part for part in (groups[~is_short], groups[is_short]) if len(part)]
        for chunk in tracked([chunk for part in parts for chunk in part.split(self._fitting(self._seeds + 1))]):
            seeds = self._tree.best_leaves(promise, chunk, self._seeds)
            if self._evidence:
                self._run(tuple(self._evidence), list(tensors[self._slot :]), tensors, chunk, seeds)
            for found in self._tree.needed_leaves(needs, chunk, seeds, self._room // 2 // ENTRY_BYTES):
                classes = (found.counts.clamp(min=1).log() / math.log(LENGTH_RATIO)).ceil()
                for each in classes.unique().tolist():
                    for chosen in (classes == each).nonzero()[:, 0].split(self._fitting(round(LENGTH_RATIO**each))):
                        yield found.groups[chosen], found.part(chosen).boxes

    def _fitting(self, leaves: int) -> int:
        """How many groups a batch can take."""
        return max(self._room // (self._group_bytes + leaves * LEAF * ENTRY_BYTES), 1)

    def _test(
        self, how: Callable[[Batch, Expr], Nest], bound: Expr, tensors: Sequence[Tensor], groups: Tensor, boxes: Tensor
    ) -> Tensor:
        nest = how(Batch.of(self._nest, len(tensors), groups, boxes), bound)
        return self._executable(nest).run([*tensors, groups, boxes])[0]

    def _run(
        self, outputs: Program, results: list[Tensor], tensors: Sequence[Tensor], groups: Tensor, leaves: Tensor
    ) -> None:
        """Enter into the results what the groups get from their leaves, and from the rows after the last whole leaf."""
        rows = ((leaves - self._boxes.leaves)[..., None] * LEAF + torch.arange(LEAF, device=self._device)).flatten(1)
        rest = torch.arange(self._tree.leaves * LEAF, self._nest.row.size, device=self._device)
        rows = torch.cat([rows, rest.expand(len(rows), -1)], 1)
        batch = Batch.of(self._nest, len(tensors), groups, rows)
        if any(map(finds_rows, outputs)):  # Of equal values, a backend takes the first.
            (positions,) = TorchProgram([batch.by_row(self._position)], self._device)([*tensors, groups, rows])
            rows = rows.gather(1, positions.argsort(dim=1))
        parts = self._executable(batch.over_rows(outputs)).run([*tensors, groups, rows])
        for number, (output, part) in enumerate(zip(outputs, parts, strict=True)):
            if isinstance(output, Array):
                found = rows.gather(1, part.flatten(1)).view(part.shape) if finds_rows(output) else part
                batch.store(results[number], output, groups, found)
            else:
                results[number] = self._nest.kind.combined(results[number], part)

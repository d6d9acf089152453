"""Sums over listed pairs: runs of lanes, each with its own runs of rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from lazyein._progress import tracked
from lazyein.backends.nest import Executable, Nest
from lazyein.formula.expr import INDEX_TYPE, Array, Expr, Read, Reduce, Source, Var, apply, volume, where
from lazyein.formula.walk import substitute

# Lanes in a group, for the backends that run whole arrays.
GROUP = 32
# The rows of a batch's groups are filled up to a power of two, of at least this many...
MIN_WIDTH = 64
# ...and its table of rows has at most so many entries, of which each takes so many bytes while it is made.
MAX_ENTRIES, ENTRY_BYTES = 2**22, 48


class Runs(NamedTuple):
    """Each field has the starts in its first row, and the stops in its second. No run is empty, and no lanes overlap.

    Attributes:
        lists: For each run of lanes, its part of `rows`.
    """

    lanes: Tensor
    lists: Tensor
    rows: Tensor

    def in_vectors(self, width: int) -> tuple[Tensor, Tensor]:
        """The `lanes` and `lists` of runs that are cut to this width, and the pairs of each."""
        counts = (self.lanes[1] - self.lanes[0] + width - 1) // width
        owners = torch.repeat_interleave(counts)
        table = torch.cat([self.lanes, self.lists])[:, owners]
        table[0] += (torch.arange(len(owners), device=owners.device) - (counts.cumsum(0) - counts)[owners]) * width
        return table, self.rows_before()[table[2:]].diff(dim=0)[0] * width

    def above_the_diagonal(self) -> Runs:
        """Without the runs of rows that start before their lanes."""
        owners = torch.repeat_interleave(self.lists[1] - self.lists[0])
        is_kept = self.rows[0] >= self.lanes[0, owners]
        lists = torch.nn.functional.pad(is_kept.cumsum(0), (1, 0))[self.lists]
        has_any = lists[0] < lists[1]
        return Runs(self.lanes[:, has_any], lists[:, has_any], self.rows[:, is_kept])

    def rows_before(self) -> Tensor:
        """For each place in the list, and for its end."""
        return torch.nn.functional.pad((self.rows[1] - self.rows[0]).cumsum(0), (1, 0))


class Batched:
    """The nest's sums over the listed pairs, for tiles and GPU kernels. Each output has the lane as its last axis.

    Groups of lanes run in batches of small nests, which read their lanes and their rows from two tables after `slot`.
    """

    def __init__(self, nest: Nest, runs: Runs, slot: int, budget: int, offer: Callable[[Nest], Executable]) -> None:
        self._nest, self._runs, self._slot, self._offer = nest, runs, slot, offer
        channels = sum(volume(output.binds[:-1]) for output in nest.outputs)
        self._entries = max(min(budget // (ENTRY_BYTES + 8 * channels), MAX_ENTRIES), MIN_WIDTH)
        self._executables: dict[tuple[int, int], Executable] = {}
        self._before = runs.rows_before()
        self._schedule = list(self._batches(self._before))  # once, since each batch waits for the device

    def run(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        device = self._runs.rows.device
        results = [torch.zeros(output.shape, dtype=output.dtype, device=device) for output in self._nest.outputs]
        before = self._before
        for (first, end, start, stop), width in tracked(self._schedule):
            lanes = first[:, None] + torch.arange(GROUP, device=device)
            is_live, lanes = lanes < end[:, None], torch.minimum(lanes, end[:, None] - 1)
            places = start[:, None] + torch.arange(width, device=device)
            entries = (torch.searchsorted(before, places, right=True) - 1).clamp(max=len(before) - 2)
            rows = torch.where(places < stop[:, None], self._runs.rows[0, entries] + places - before[entries], -1)
            if (shape := (len(first), width)) not in self._executables:
                self._executables[shape] = self._offer(self._over_tables(*shape))
            for result, part in zip(results, self._executables[shape].run([*tensors, lanes, rows]), strict=True):
                result.index_add_(-1, lanes.flatten(), torch.where(is_live, part, 0).flatten(-2))
        return results

    def _batches(self, before: Tensor) -> Iterator[tuple[Tensor, int]]:
        """Groups, as their lanes and their part of all the listed rows, and the rows that each may have.

        A long list is cut up, and no batch has two parts of it, so that sums are added in a fixed order.
        """
        groups = self._runs.in_vectors(GROUP)[0]
        groups[2:] = before[groups[2:]]
        while groups.shape[1]:
            lengths = (groups[3] - groups[2]).clamp(MIN_WIDTH, self._entries)
            widths = torch.exp2(lengths.log2().round()).long().clamp(max=2 ** int(math.log2(self._entries)))
            for width in widths.unique().tolist():
                yield from ((batch, width) for batch in groups[:, widths == width].split(self._entries // width, 1))
            groups = torch.stack([groups[0], groups[1], groups[2] + widths, groups[3]])
            groups = groups[:, groups[2] < groups[3]]

    def _over_tables(self, groups: int, width: int) -> Nest:
        nest = self._nest
        group, lane, row = Var("outer", 0, groups), Var("lane", 0, GROUP), Var("row", 0, width)
        lanes, rows = (
            Read(Source(self._slot + n, (groups, v.size), INDEX_TYPE), (group, v)) for n, v in enumerate((lane, row))
        )
        places: dict[Var, Expr] = {nest.lane: lanes, nest.row: apply("maximum", rows, 0)}

        def moved(output: Array) -> Array:
            term = where(rows >= 0, substitute(cast(Reduce, output.body).body, places), 0)
            return Array((*output.binds[:-1], group, lane), Reduce("sum", [row], term))

        return Nest(tuple(moved(cast(Array, output)) for output in nest.outputs), lane, row, (group,))

"""A sum over a square of pairs that computes each pair once: whether it can, whether that pays, and its launch.

The term at (j, i) is written with the nodes of the term at (i, j) wherever they are provably the same, and both are
computed together, for i ≤ j.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lazyein.backends.inputs import in_memory
from lazyein.backends.llvm.both_ways import Triangle, TriangleKernel, lane_last
from lazyein.backends.llvm.fused import CPU, SECONDS_PER_LAUNCH, SECONDS_PER_THREAD, Fused, in_pieces
from lazyein.backends.llvm.schedule import ALIGNMENT, MAX_ROWS
from lazyein.backends.llvm.timing import LAUNCH_SECONDS, SECONDS_PER_INSTRUCTION
from lazyein.backends.nest import Nest, Refusal
from lazyein.formula.expr import Expr, Read, Source, Var, volume
from lazyein.formula.symmetry import Forms, exchanged, reusing
from lazyein.formula.walk import operations, postorder, size_in_bytes, sources

# The estimates are rough and the kernel is longer, so it must promise to be this many times as fast.
MIN_GAIN = 1.1
# The two kernels round differently, so they are compared on this many threads, however many there are.
TYPICAL_THREADS = 4
# A tile's side is a multiple of this, which whole vectors of lanes and whole blocks of rows both fill.
TILE_STEP = math.lcm(64, MAX_ROWS)
# The side is cut into about this many chunks, and half as many threads can work at once. The count does not follow
# the threads, so that results do not. Beyond the longest side, a tile's setup is too slight to matter.
CHUNKS, MAX_TILE_SIDE = 28, 4 * TILE_STEP
# For each byte of scratch memory that a vector of lanes fills as it enters a tile and empties as it leaves.
INSTRUCTIONS_PER_SETUP_BYTE = 1 / 8
# A guess at a launch that allocates nothing, on threads that are still awake.
ROUND_SECONDS = LAUNCH_SECONDS / 3
# Entries after each row of a result, so that rows a power of two apart do not compete for one set of the cache.
PADDING = 24


def mirrored_if_it_pays(nest: Nest, device: torch.device, budget: int, threads: int) -> Mirrored:
    if nest.is_square_sum and nest.lane.size > TILE_STEP:
        plain, mirrored = (each(nest, device, budget, TYPICAL_THREADS) for each in (Fused, Mirrored))
        if mirrored.workspace <= budget and mirrored.seconds * MIN_GAIN <= plain.seconds:
            return Mirrored(nest, device, budget, threads)
    raise Refusal("visiting each pair once would gain nothing")


class Mirrored(Fused):
    """Runs the tiles on and above the diagonal, in rounds within which no two add to the same sums."""

    _kernel_type = TriangleKernel

    def __init__(self, nest: Nest, device: torch.device, budget: int, threads: int) -> None:
        self._transposed: dict[tuple[Source, int], Source] = {}
        super().__init__(self._reading_transposed(with_mirrors(nest)), device, budget, threads)
        self.summary += "; by symmetry, each pair is computed once"

    def _reading_transposed(self, nest: Nest) -> Nest:
        """Lanes load their features anew in each tile, so they get copies in which that takes no gather."""
        self._inputs = 1 + max((source.slot for source in sources(nest.outputs)), default=0)

        def visit(node: Expr) -> Expr:
            if not isinstance(node, Read) or nest.lane not in node.args[:-1] or nest.row in node.free:
                return node
            axes = [index for index in node.args if isinstance(index, Var)]
            if len(set(axes)) < len(node.args) or volume(axes) != math.prod(node.source.shape):
                return node
            axes = lane_last(axes, nest.lane)
            copy = Source(self._inputs + len(self._transposed), tuple(axis.size for axis in axes), node.dtype)
            return Read(self._transposed.setdefault((node.source, node.args.index(nest.lane)), copy), axes)

        return nest.rewritten(visit)

    def _divide_work(self, budget: int) -> None:
        nest, schedule = self._nest, self._kernel.schedule
        size, batch = nest.lane.size, volume(nest.outer)
        self._chunk_rows = side = min(MAX_TILE_SIDE, TILE_STEP * max(1, round(size / CHUNKS / TILE_STEP)))
        self._chunks = rounds = -(-size // side)
        tiles = batch * rounds * (rounds + 1) // 2
        kept = sum(schedule.bytes_of(node, rows=0) for node in schedule.buffers)
        setup = side / schedule.lanes * kept * INSTRUCTIONS_PER_SETUP_BYTE * SECONDS_PER_INSTRUCTION
        share = (1 + schedule.lanes / size) / 2
        per_tile = self._work * share / tiles + setup
        self._parts, self._task_items = 1, math.ceil(SECONDS_PER_THREAD / 4 / per_tile)
        tasks = -(-tiles // rounds // self._task_items)

        self._shapes = [(*(a.size for a in lane_last(o.binds, nest.lane)[:-1]), size + PADDING) for o in nest.outputs]
        held = sum(math.prod(shape) * torch.float64.itemsize for shape in self._shapes)
        held += size_in_bytes(*self._transposed.values())
        self._threads = max(1, min(self._threads, tasks, (budget - held - ALIGNMENT) // schedule.scratch_bytes))
        self._launch_items = max(int(SECONDS_PER_LAUNCH / per_tile), self._task_items) * self._threads
        self.workspace = self._threads * schedule.scratch_bytes + ALIGNMENT + held
        idle = per_tile / 2 * (1 - 1 / self._threads)  # while a round's last tiles finish
        copying = LAUNCH_SECONDS * (len(self._shapes) + len(self._transposed)) + held * SECONDS_PER_INSTRUCTION
        self.seconds = tiles * per_tile / self._threads + rounds * (ROUND_SECONDS + idle) + copying
        self.flops = round(self.flops * share * operations(nest.formulas) / nest.operations)

    def _launches(self) -> Sequence[range]:
        """In the numbering of the kernel's tiles, where an odd round may leave its last number unused."""
        count, batch = self._chunks, volume(self._nest.outer)
        stride = (count // 2 + 1) * batch
        rounds = (range(r * stride, r * stride + ((count - r % 2) // 2 + 1) * batch) for r in range(count))
        return [launch for items in rounds for launch in in_pieces(items, self._launch_items)]

    def run(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        originals = [(in_memory(tensors[source.slot], source), axis) for source, axis in self._transposed]
        copies = [tensor.detach().movedim(axis, -1).contiguous() for tensor, axis in originals]
        return super().run([*tensors[: self._inputs], *copies])

    def _join(self, parts: Sequence[Tensor]) -> Sequence[Tensor]:
        lane = self._nest.lane
        return [
            torch.empty(output.shape, dtype=output.dtype, device=CPU).copy_(
                part[..., : lane.size].movedim(-1, output.binds.index(lane))
            )
            for part, output in zip(parts, self._nest.outputs, strict=True)
        ]


def with_mirrors(nest: Nest) -> Nest:
    if Forms().ratio(nest.mask, exchanged(nest.mask, nest.lane, nest.row)) != 1:
        raise Refusal("its mask is not symmetric")
    terms = [output.body.args[0] for output in nest.outputs]
    known = list(postorder(terms))
    mirrors = reusing([exchanged(term, nest.lane, nest.row) for term in terms], known, nest.is_worth_sharing)
    if not any(nest.is_worth_sharing(node) for node in set(known).intersection(postorder(mirrors))):
        raise Refusal("the terms at (i, j) and (j, i) share no work")
    return replace(nest, pairs=Triangle(mirrors))

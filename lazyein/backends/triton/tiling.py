"""Tile sizes. They were chosen so that kernels compile without spilling registers; none was timed on a GPU."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from lazyein.backends.nest import Nest
from lazyein.backends.triton.memory import PACK
from lazyein.backends.triton.schedule import MAX_DOT_WIDTH, MIN_DOT_WIDTH, Schedule, power_of_two
from lazyein.formula.expr import Apply, Read, Reduce, Source, Var, volume
from lazyein.formula.ops import OPS

WARP = 32
# One warp for each of a multiprocessor's four schedulers.
WARPS = 4
# Pairs for each thread in a block: enough to hide the loop's overhead. Costly formulas get fewer, to keep code short.
MAX_PAIRS, MIN_PAIRS = 32, 4
BLOCK_COST = 2048
CHANNEL_PAIRS = 2  # when each pair has a whole axis of channels
# A thread's lanes share each load along the rows. What it keeps for them should leave most of its 255 registers free.
MAX_LANES_PER_THREAD = 4
LANE_REGISTERS = 48
ROW_REGISTERS = 96  # for what a block loads
# Row by row, a Gaussian product took half an instruction a pair less with eight lanes a thread than with four. Half as
# many threads keep a program's lanes as few as in a tile.
MAX_LANES_BY_ROW, MAX_PAIRS_BY_ROW, WARPS_BY_ROW = 8, 64, 2
# What a thread keeps for its lanes, and the entries that a block loads. Matérn kernels just fit, without spilling.
REGISTERS_BY_ROW, LOADS_BY_ROW = 176, 128
# On tensor cores, blocks of 128 rows fit the registers for a formula of this cost, such as masked attention. Two such
# blocks with this many entries in each row fit the shared memory.
LONG_BLOCK_COST, LONG_BLOCK_ENTRIES = 24, 128
# With split operands, in numbers of 16 bits: what a lane may keep before blocks of 32 rows spill, and its features
# before 128 lanes leave too little shared memory.
SPLIT_LANE_HALVES, SPLIT_SHARED_HALVES = 384, 256
# A problem with fewer pairs than this needs programs more than it needs shared loads.
MANY_PAIRS = 2**24
# So few rows, such as the coordinates of a point, get a block of their own size.
FEW_ROWS = 4
# The interpreter's time goes by the operation, whatever its tile holds. Triton allows a tile 2²⁰ elements.
INTERPRETED_ELEMENTS = 2**19
INTERPRETED_LANES = 128


class Tiles(NamedTuple):
    lanes: int
    rows: int
    warps: int = WARPS
    stages: int = 1  # of the pipeline that loads a product's operands


def is_large(nest: Nest) -> bool:
    return volume((nest.lane, nest.row, *nest.outer)) >= MANY_PAIRS


def suits_row_by_row(nest: Nest, schedule: Schedule) -> bool:
    """Whether all threads would share each load, and have the registers and the lanes to use it twice or more."""
    lane, row = schedule.nest.lane, schedule.nest.row
    pairwise = [node for node in schedule.nodes if row in node.free]
    if any(isinstance(node, Read) and lane in node.free for node in pairwise):
        return False
    if any(isinstance(node, Reduce) and not schedule.is_unrolled(node) for node in pairwise):
        return False
    is_flat = max(schedule.widths.values(), default=1) == 1
    return is_flat and _row_by_row(nest, schedule).lanes > WARP * WARPS_BY_ROW


def choose_tiles(nest: Nest, schedule: Schedule) -> Tiles:
    if schedule.is_row_by_row:
        return _row_by_row(nest, schedule)
    tiles = _for_products(schedule) if schedule.products else _for_registers(nest, schedule)
    # Few lanes make a narrow tile, in steps large enough that few kernels are compiled, and rows fill it instead.
    narrow = (MIN_DOT_WIDTH,) if schedule.products else (1, 8, WARP)
    lanes = min((lanes for lanes in narrow if lanes >= nest.lane.size), default=tiles.lanes)
    if lanes < tiles.lanes:
        tiles = tiles._replace(lanes=lanes, rows=tiles.rows * (1 if schedule.products else tiles.lanes // lanes))
    if nest.row.size <= FEW_ROWS and not schedule.products:
        tiles = tiles._replace(rows=1 if nest.row.size == 1 and not nest.kind.folds_rows else min(tiles.rows, FEW_ROWS))
    return tiles


def _for_products(schedule: Schedule) -> Tiles:
    columns = sum(schedule.widths.values())
    sums = [node for node in schedule.nodes if schedule.nest.row in node.binds]
    has_three_axes = any(
        node not in schedule.products and not schedule.widths.keys().isdisjoint(node.free) for node in sums
    )
    if schedule.has_half_sums and not has_three_axes:
        return _for_tensor_cores(schedule)
    return Tiles(64 if columns <= 64 else 32, 16 if columns else 32, 2 * WARPS if columns > 16 else WARPS, stages=2)


def _for_tensor_cores(schedule: Schedule) -> Tiles:
    """Each warp has 16 lanes. Long blocks spread the rescaling of a softmax over more pairs, if they fit."""
    general, products = schedule.nest, schedule.products
    columns = sum(schedule.widths[products[node].variables[1]] for node in schedule.columns)
    if any(any(product.is_split) for product in products.values()):
        return _for_split_products(schedule, columns)

    def padded(variables: tuple[Var, ...]) -> int:
        return math.prod(power_of_two(var.size) for var in variables if var.size > 0)

    pairwise = [node for node in schedule.nodes if {general.lane, general.row} <= set(node.free)]
    cost = sum(OPS[node.op].cost for node in pairwise if isinstance(node, Apply))
    is_light = cost <= LONG_BLOCK_COST and not any(isinstance(node, Read) for node in pairwise)
    is_long = is_light and sum(_entries_of_a_row(schedule, padded).values()) <= LONG_BLOCK_ENTRIES
    return Tiles(128, 128 if is_long and columns <= 64 else 64, 2 * WARPS, stages=3 if columns <= 64 else 2)


def _for_split_products(schedule: Schedule, columns: int) -> Tiles:
    """A lane keeps its sums, and each part of its features."""
    products = schedule.products
    features = [(node.binds[0].size, product) for node, product in products.items() if node not in schedule.columns]
    parts = sum((1 + p.is_split[0]) * (power_of_two(size) if size > 0 else MAX_DOT_WIDTH) for size, p in features)
    is_tight = 2 * columns + parts > SPLIT_LANE_HALVES and any(product.is_split[1] for product in products.values())
    warps = 2 * WARPS if parts <= SPLIT_SHARED_HALVES else WARPS
    # Two sums of 64 columns spilled a few registers with two stages. Wider features leave no room for a third.
    stages = 3 if columns > 64 and parts <= MAX_DOT_WIDTH else 2
    return Tiles(MIN_DOT_WIDTH * warps, 16 if is_tight else 32, warps, stages)


def _entries_of_a_row(schedule: Schedule, count: Callable[[tuple[Var, ...]], int]) -> dict[Source, int]:
    """How many each input gives. Its reads along a channel and along features are the same entries."""
    reads = (node for node in schedule.nodes if isinstance(node, Read) and schedule.nest.row in node.free)
    return {read.source: count(read.free) for read in sorted(reads, key=lambda read: count(read.free))}


class _Demands:
    """What a lane keeps in registers, and what a pair costs."""

    def __init__(self, schedule: Schedule) -> None:
        general, nodes, self._widths = schedule.nest, schedule.nodes, schedule.widths
        sums = (node for node in nodes if isinstance(node, Reduce) and schedule.is_unrolled(node))
        self._written_out = {*schedule.unrolled, *(node.var for node in sums)}
        self.words = 2 if any(node.dtype == torch.float64 for node in nodes) else 1
        self.kept = sum(self.copies(n.free) for n in nodes if isinstance(n, Read) and general.lane in n.free)
        # A sum has a total and that of its run. The total is float64 unless there are many columns.
        self.kept += (2 if schedule.columns else 3) * sum(self.copies(output.binds) for output in general.outputs)
        self.kept += sum(2 * power_of_two(rank.size) for rank in general.kind.whole)
        work = (node for node in nodes if isinstance(node, Apply) and general.row in node.free)
        self._cost = sum(OPS[node.op].cost * self.copies(node.free) for node in work)

    def copies(self, variables: tuple[Var, ...]) -> int:
        return math.prod(var.size if var in self._written_out else self._widths.get(var, 1) for var in variables)

    def pairs(self, least: int, most: int) -> int:
        """For each thread in a block."""
        return max(least, min(most, _floor_power(BLOCK_COST // max(self._cost, 1)))) // self.words


def _row_by_row(nest: Nest, schedule: Schedule) -> Tiles:
    demands, threads = _Demands(schedule), WARP * WARPS_BY_ROW
    pairs, room = demands.pairs(2 * PACK, MAX_PAIRS_BY_ROW), REGISTERS_BY_ROW // (demands.kept * demands.words)
    per_thread = min(MAX_LANES_BY_ROW, pairs // 2, _floor_power(room), _floor_power(nest.lane.size // threads))
    loaded = max(1, sum(_entries_of_a_row(schedule, demands.copies).values()) * demands.words)
    rows = min(pairs // per_thread, MAX_PAIRS_BY_ROW // MAX_LANES_BY_ROW, _floor_power(LOADS_BY_ROW // loaded))
    return Tiles(threads * per_thread, max(rows, 2), WARPS_BY_ROW)


def _for_registers(nest: Nest, schedule: Schedule) -> Tiles:
    general, nodes, demands = schedule.nest, schedule.nodes, _Demands(schedule)
    words, kept, copies, pairs = demands.words, demands.kept, demands.copies, demands.pairs(MIN_PAIRS, MAX_PAIRS)
    if max(schedule.widths.values(), default=1) > 1:
        pairs = min(pairs, CHANNEL_PAIRS)
    per_thread = min(MAX_LANES_PER_THREAD, pairs // 2, _floor_power(LANE_REGISTERS // (kept * words)))
    if nest.kind.whole or not is_large(nest):
        per_thread, pairs = 1, min(pairs, MAX_PAIRS // 2)
    while per_thread > 1 and WARP * WARPS * per_thread >= 2 * nest.lane.size:
        per_thread, pairs = per_thread // 2, pairs // 2
    reads = (n for n in nodes if isinstance(n, Read) and general.row in n.free)
    # An entry that differs from lane to lane also has an address of its own.
    loaded = sum(copies(n.free) * (3 * per_thread if general.lane in n.free else 1) for n in reads)
    rows = min(pairs // per_thread, MAX_PAIRS // 2, _floor_power(ROW_REGISTERS // max(loaded * words, 1)))
    return Tiles(WARP * WARPS * per_thread, max(rows, 2))


def _floor_power(size: int) -> int:
    return 1 << max(size.bit_length() - 1, 0)


def interpreted_tiles(nest: Nest, schedule: Schedule) -> Tiles:
    """Large tiles, but mostly two or more along the rows, so that tests still reach the merges and the ragged end."""
    if schedule.is_row_by_row:
        return _row_by_row(nest, schedule)
    least = MIN_DOT_WIDTH if schedule.products else 2
    lanes = max(least, min(power_of_two(nest.lane.size), INTERPRETED_LANES))
    room = INTERPRETED_ELEMENTS // lanes // math.prod(schedule.widths.values())
    return Tiles(lanes, max(least, min(power_of_two(nest.row.size) // 2, room)))


def alternatives(tiles: Tiles, schedule: Schedule) -> list[Tiles]:
    """The heuristic's choice and its neighbours, for the autotuner. Rows never grow, so that chunks stay whole."""
    least = MIN_DOT_WIDTH if schedule.products else 2
    nearby = [
        tiles._replace(lanes=tiles.lanes * 2),
        tiles._replace(lanes=tiles.lanes // 2),
        tiles._replace(rows=tiles.rows // 2),
        tiles._replace(warps=WARPS if tiles.warps > WARPS else 2 * WARPS),
    ]
    return [tiles, *(each for each in nearby if min(each.lanes, each.rows) >= least)]

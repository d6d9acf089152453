"""Tile sizes. They were chosen so that kernels compile without spilling registers; none was timed on a GPU."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from lazyein.backends.nest import Nest
from lazyein.backends.triton.schedule import MIN_DOT_WIDTH, Schedule, is_unrolled, power_of_two
from lazyein.formula.expr import Apply, Read, Reduce, Var, volume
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


def choose_tiles(nest: Nest, schedule: Schedule) -> Tiles:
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
    if schedule.has_half_sums:
        return Tiles(128, 64, 2 * WARPS, stages=3 if columns <= 64 else 2)
    return Tiles(64 if columns <= 64 else 32, 16 if columns else 32, 2 * WARPS if columns > 16 else WARPS, stages=2)


def _for_registers(nest: Nest, schedule: Schedule) -> Tiles:
    general, nodes = schedule.nest, schedule.nodes
    words = 2 if any(node.dtype == torch.float64 for node in nodes) else 1
    written_out = {*schedule.unrolled, *(n.var for n in nodes if isinstance(n, Reduce) and is_unrolled(n))}

    def copies(variables: tuple[Var, ...]) -> int:
        return math.prod(var.size if var in written_out else schedule.widths.get(var, 1) for var in variables)

    kept = sum(copies(n.free) for n in nodes if isinstance(n, Read) and general.lane in n.free)
    kept += 3 * sum(copies(output.binds) for output in general.outputs)
    kept += sum(2 * power_of_two(rank.size) for rank in nest.kind.whole)
    cost = sum(OPS[n.op].cost * copies(n.free) for n in nodes if isinstance(n, Apply) and general.row in n.free)
    pairs = max(MIN_PAIRS, min(MAX_PAIRS, _floor_power(BLOCK_COST // max(cost, 1)))) // words
    if max(schedule.widths.values(), default=1) > 1:
        pairs = min(pairs, CHANNEL_PAIRS)
    per_thread = min(MAX_LANES_PER_THREAD, pairs // 2, _floor_power(LANE_REGISTERS // (kept * words)))
    if nest.kind.whole or volume((nest.lane, nest.row, *nest.outer)) < MANY_PAIRS:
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

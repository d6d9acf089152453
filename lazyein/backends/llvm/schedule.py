"""How a kernel works through a block of rows, for one vector of lanes.

The work is cut into stages. Each fills a small buffer that later stages read, and that stays in cache:

- what does not depend on the row, such as the lanes' own features, is computed once, before the first block;
- a sum over features, or over the block's rows, is a loop of its own, with its accumulators in registers;
- what several stages or several columns need is computed once for each row;
- the sine and cosine of one angle are computed in one loop, where they share nearly all their work;
- a stage that waits on the divider runs in the next one's loop, a few rows ahead, so that both kinds of unit are busy.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch

from lazyein.backends.llvm.divider import DIVIDER_CYCLES
from lazyein.backends.llvm.target import Target
from lazyein.backends.llvm.transposing import reads_across
from lazyein.backends.nest import CHEAP, INNER_LIMIT, Nest
from lazyein.backends.template import Symbol
from lazyein.formula.expr import INDEX_TYPE, Apply, Const, Expr, Read, Reduce, Var, volume
from lazyein.formula.ops import OPS
from lazyein.formula.walk import postorder

# An inner reduction this short is written out in line. Longer ones ran faster as register-tiled stages.
MAX_UNROLLED = 4
# Rows (or columns) that share a loop. With 4 vectors of lanes, 24 of 32 registers accumulate; with 2, 12 of 16.
TILE = 6
# Rows in a block: a multiple of TILE. A block's buffers should stay in the L1 or L2 cache.
MAX_ROWS = 96
BLOCK_BYTES_PER_LANE = 1536
# A tiled loop's body must be this cheap, or its temporaries would push the accumulators out of the registers.
MAX_TILED_COST = 8
# A processor overlaps short dependent chains better than long ones. Cutting them here gained 10 to 15% on Zen 5.
LONG_CHAIN = 10
# How far ahead a stage that divides runs: enough that the next stage never waits for its result. 0 keeps them apart.
ROWS_AHEAD = 2
ALIGNMENT = 64
# The most rows that a sink takes at once: the float32 lanes of the widest register.
ROW_GROUP = 16


def lanes_for(nest: Nest, target: Target) -> int:
    """Several registers' worth, so that independent instructions hide each other's latency."""
    dtypes = {node.dtype for node in postorder(nest.outputs)}
    per_register = target.vector_bytes // (8 if torch.float64 in dtypes or torch.float32 not in dtypes else 4)
    return per_register if nest.lane.size <= per_register else per_register * target.registers // 8


class Buffer(NamedTuple):
    offset: int  # in bytes, from the start of the thread's scratch memory
    loops: tuple[Var, ...]
    lanes: int


class Schedule:
    """The stages that `roots` need. A root is used once for each value of its own row and channels.

    The `grouped` roots are written out for a whole group of rows, which may run past the block's end. They must be
    short, and whatever they take from a row must come from a buffer, which has room for that.

    Attributes:
        prologue: The stages that run once for each vector of lanes, in order.
        block: Those that run for each block of rows.
        ahead: For some of those, one more that runs in the same loop.
        beside: For a sine or a cosine, the other one, which its loop computes too.
    """

    def __init__(self, nest: Nest, roots: Sequence[Expr], lanes: int, grouped: Sequence[Expr] = ()) -> None:
        self.nest, self.lanes, self.grouped = nest, lanes, grouped
        nodes = list(postorder([*roots, *grouped]))
        self._per_block: set[Expr] = set()
        for node in nodes:
            is_state = isinstance(node, Symbol) and node.label[0] == "state"
            if node is nest.row or nest.row in node.binds or is_state or not self._per_block.isdisjoint(node.args):
                self._per_block.add(node)
        inner = {var for node in nodes for var in (*node.free, *node.binds)}
        channels = (volume(self.loops_of(root)) for root in roots if nest.row not in root.free)
        self._widest = max(INNER_LIMIT, *(var.size for var in inner), *channels)
        self.beside = _sines_and_cosines([node for node in nodes if nest.row in node.free and self._can_stage(node)])
        self.staged = self._choose_stages([*roots, *grouped], nodes)
        for root in grouped:
            inline = self._inline(root)
            reads = [node for node in inline if isinstance(node, Read) and nest.row in node.free]
            self.staged.update([root] if _is_long(inline) else reads)
        self.prologue = [node for node in nodes if node in self.staged and node not in self._per_block]
        self.block = [node for node in nodes if node in self.staged and node in self._per_block]
        row_bytes = sum(self.bytes_of(node, rows=1) for node in self.block if nest.row in node.free)
        self.rows = max(TILE, min(MAX_ROWS, BLOCK_BYTES_PER_LANE * lanes // max(row_bytes, 1) // TILE * TILE))
        if grouped:  # Rows past a block's end would be wasted work, on stale bits that may be slow subnormal numbers.
            self.rows = self.rows - self.rows % math.lcm(TILE, ROW_GROUP) or max(self.rows // ROW_GROUP, 1) * ROW_GROUP
        self.scratch_bytes = 0
        self.buffers: dict[Expr, Buffer] = {}
        states = [node for node in nodes if isinstance(node, Symbol) and node in self._per_block]
        for node in (*self.prologue, *self.block, *states):
            offset = self.reserve(self.bytes_of(node, self.rows))
            self.buffers[node] = Buffer(offset, self.loops_of(node), self.lanes_of(node))
        self.block = [node for node in self.block if node not in self.beside.values()]
        self.ahead: dict[Expr, Expr] = {}
        for first, second in pairwise(self.block):
            if ROWS_AHEAD and first not in self.ahead and self._can_overlap(first, second):
                self.ahead[second] = first
        self.block = [node for node in self.block if node not in self.ahead.values()]

    def reserve(self, size: int) -> int:
        """The offset of that many more bytes of scratch memory."""
        offset = self.scratch_bytes
        self.scratch_bytes += -(-size // ALIGNMENT) * ALIGNMENT
        return offset

    def loops_of(self, node: Expr) -> tuple[Var, ...]:
        """The variables that a stage for this node loops over, the row first."""
        local = (var for var in node.free if var is not self.nest.lane and var not in self.nest.outer)
        return tuple(sorted(local, key=lambda var: var is not self.nest.row))

    def lanes_of(self, node: Expr) -> int:
        return self.lanes if self.nest.lane in node.free else 1

    def tiling(self, node: Reduce) -> tuple[Var | None, int]:
        """The variable of which several values share the reduction's loop, and how many."""
        inside = list(postorder([node.body], lambda part: part not in self.staged))
        loops = self.loops_of(node)
        if not loops or _is_long(self._inline(node.body)):
            return None, 1
        # Vectors are the expensive loads, so the tile should run along a variable that they do not depend on.
        vectors = [
            part for part in inside if self.lanes_of(part) > 1 and (part in self.staged or isinstance(part, Read))
        ]
        var = min(loops, key=lambda var: sum(var in part.free for part in vectors))
        if var is self.nest.row:
            return var, TILE
        return var, -(-var.size // -(-var.size // TILE))  # as few tiles as possible, of even length

    def _inline(self, root: Expr) -> list[Expr]:
        """What is computed wherever the root is needed, as opposed to being read from a buffer."""
        return [node for node in postorder([root], lambda node: node not in self.staged) if node not in self.staged]

    def _row_by_row(self, stage: Expr) -> list[Expr]:
        """What a stage computes for each row, if it is one plain loop over the rows. Otherwise nothing."""
        row = self.nest.row
        if self.nest.lane not in stage.free or self.loops_of(stage) != (() if row in stage.binds else (row,)):
            return []
        if reads_across(stage, self.nest):  # It may be copied in squares, and then has no such loop.
            return []
        inline = [node for arg in stage.args for node in self._inline(arg)]
        own = inline if row in stage.binds else [stage, *inline]
        return [] if any(isinstance(node, Reduce) and not is_unrolled(node) for node in own) else own

    def _can_overlap(self, first: Expr, second: Expr) -> bool:
        divides = self.nest.row in first.free and any(node.label in DIVIDER_CYCLES for node in self._row_by_row(first))
        divides &= first not in self.beside
        return divides and _is_long([node for node in self._row_by_row(second) if node.label not in DIVIDER_CYCLES])

    def bytes_of(self, node: Expr, rows: int) -> int:
        count = math.prod(rows if var is self.nest.row else var.size for var in self.loops_of(node))
        return count * self.lanes_of(node) * node.dtype.itemsize

    def _choose_stages(self, roots: Sequence[Expr], nodes: list[Expr]) -> set[Expr]:
        staged: set[Expr] = set()
        # Where each node is needed: in which stage, inside which loops. None stands for the kernel's own last stage.
        uses: dict[Expr, set[tuple[Expr | None, frozenset[Var]]]] = defaultdict(set)
        for root in roots:
            uses[root].add((None, frozenset(self.loops_of(root))))
        after: dict[Expr, int] = defaultdict(int)  # the cost of the longest chain from a node to the end of its stage
        for node in reversed(nodes):
            here = uses[node]
            if self._can_stage(node) and (self._should_stage(node, here) or self._ends_a_chain(node, after[node])):
                staged.add(node)
                here, after[node] = {(node, frozenset(self.loops_of(node)))}, 0
            if isinstance(node, Reduce) and not is_unrolled(node):
                here = {(stage, loops | {node.var}) for stage, loops in here}
            for arg in node.args:
                uses[arg] |= here
                after[arg] = max(after[arg], after[node] + _cost(node))
        return staged

    def _can_stage(self, node: Expr) -> bool:
        if isinstance(node, Const | Var | Symbol) or (isinstance(node, Read) and self.nest.lane not in node.free):
            return False
        if isinstance(node, Apply) and node.dtype == INDEX_TYPE and node.op in ("add", "sub", "neg", "mul", "guard"):
            return False  # addresses, whose form shows which loads are contiguous
        sizes = [var.size for var in self.loops_of(node) if var is not self.nest.row]
        limit = INNER_LIMIT if self.nest.row in node.free else self._widest
        return Var.UNSIZED not in sizes and math.prod(sizes) <= limit

    def _should_stage(self, node: Expr, uses: set[tuple[Expr | None, frozenset[Var]]]) -> bool:
        if (isinstance(node, Reduce) and not is_unrolled(node)) or node in self.beside or node in self.beside.values():
            return True
        if reads_across(node, self.nest):
            return True
        own, stages = set(self.loops_of(node)), {stage for stage, _ in uses}
        if any(loops - own for _, loops in uses):
            return True
        if node not in self._per_block and any(stage is None or stage in self._per_block for stage in stages):
            return True
        alike = postorder([node], lambda part: own <= set(part.free))
        return len(stages) > 1 and sum(self._cost(part) for part in alike if own <= set(part.free)) > CHEAP

    def _ends_a_chain(self, node: Expr, cost_after: int) -> bool:
        is_pairwise = self.loops_of(node) == (self.nest.row,) and self.nest.lane in node.free
        is_sum = isinstance(node, Reduce) or (node.label == "add" and node.args[1].label == "square")
        return is_pairwise and cost_after >= LONG_CHAIN and (is_sum or _cost(node) > CHEAP)

    def _cost(self, node: Expr) -> int:
        is_vector_read = isinstance(node, Read) and self.nest.lane in node.free
        return CHEAP + 1 if is_vector_read or isinstance(node, Reduce) else _cost(node)


def _sines_and_cosines(nodes: Sequence[Expr]) -> dict[Expr, Expr]:
    """Of each sine and cosine with one argument, the later by the earlier."""
    first: dict[Expr, Expr] = {}
    waves = [node for node in nodes if node.label in ("sin", "cos")]
    return {earlier: node for node in waves if (earlier := first.setdefault(node.args[0], node)) is not node}


def is_unrolled(node: Reduce) -> bool:
    return 0 < node.var.size <= MAX_UNROLLED


def _is_long(nodes: Sequence[Expr]) -> bool:
    return sum(map(_cost, nodes)) > MAX_TILED_COST


def _cost(node: Expr) -> int:
    return OPS[node.op].cost if isinstance(node, Apply) else 0

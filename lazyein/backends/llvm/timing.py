"""An estimate of a kernel's running time, for the planner to compare with torch's."""

from __future__ import annotations

from lazyein.backends.llvm.schedule import Schedule, is_unrolled
from lazyein.backends.llvm.target import Target
from lazyein.backends.llvm.transposing import reads_across
from lazyein.backends.nest import Nest
from lazyein.formula.expr import Apply, Array, Expr, Read, Reduce, TopK, volume
from lazyein.formula.ops import OPS
from lazyein.formula.powers import expand_power
from lazyein.formula.walk import postorder, rewrite

# Fitted to the 145 kernels of the benchmark's jobs on AMD Zen 3. Zen 5 takes about two thirds of the time.
COMPILE_SECONDS, COMPILE_SECONDS_PER_INSTRUCTION = 0.04, 1e-3
LAUNCH_SECONDS = 12e-6
SECONDS_PER_INSTRUCTION = 1.5e-10
INSTRUCTIONS_PER_GATHERED_LANE, INSTRUCTIONS_PER_TRANSPOSED_LANE = 5, 2
# Costs are counted in AVX-512, which scales by a power of two, or takes a number apart, in one instruction.
FUNCTION_COST, WITHOUT_AVX512 = OPS["exp"].cost, 1.7
# For each row and register. A sum takes one instruction, and half of one if it is fused with a product.
REDUCTION_INSTRUCTIONS = {"amax": 2, "amin": 2, "peak": 2, "argmax": 5, "argmin": 5}
# What a subtraction adds to the multiply-add of a long distance, where it has units of its own.
FREE_SUBTRACTION = 0.15
# A kernel keeps what does not depend on the row, if its loops are no longer than this.
LONGEST_KEPT = 2**16
# Counted in the assembly: two shuffles and an addition take the lanes of one row's mirrored terms to their sum.
INSTRUCTIONS_PER_MIRRORED_ROW = 3
INSTRUCTIONS_COMPILED_PER_MIRROR = 50


def compile_seconds(nest: Nest) -> float:
    instructions = sum(OPS[node.op].cost for node in postorder(nest.formulas) if isinstance(node, Apply))
    instructions += INSTRUCTIONS_COMPILED_PER_MIRROR * len(nest.pairs.formulas)
    return COMPILE_SECONDS + instructions * COMPILE_SECONDS_PER_INSTRUCTION


def kernel_seconds(nest: Nest, schedule: Schedule, target: Target) -> float:
    """On one thread, with nothing skipped: not even the pairs that mirrors stand for."""
    lanes = -(-nest.lane.size // schedule.lanes) * schedule.lanes
    vectors = volume(nest.outer) * lanes // schedule.lanes

    def runs(node: Expr) -> int:
        """Once for each vector of lanes and each value of its loops, or for every row if it cannot be kept."""
        loops = [var for var in (*node.free, *node.binds) if var is not nest.lane and var not in nest.outer]
        is_kept = nest.row in loops or all(0 < var.size <= LONGEST_KEPT for var in loops)
        return vectors * volume(loops) * (1 if is_kept else nest.row.size)

    def registers(node: Expr) -> float:
        width = max(part.dtype.itemsize for part in (node, *node.args))
        return schedule.lanes * max(width, 4) / target.vector_bytes if nest.lane in node.free else 1

    instructions, mirrors = 0.0, nest.pairs.mirrors
    nodes = list(postorder(rewrite((*nest.outputs, *mirrors), expand_power)))
    long_sums = (
        node for node in nodes if isinstance(node, Reduce) and node.var is not nest.row and not is_unrolled(node)
    )
    squared = (node.body.args[0] for node in long_sums if node.body.label == "square")
    spared = {node for node in squared if node.label == "sub" and target.subtracts_freely}
    for node in nodes:
        if isinstance(node, Apply):
            cost = FREE_SUBTRACTION if node in spared else OPS[node.op].cost
            scale = WITHOUT_AVX512 if cost >= FUNCTION_COST and not target.has("avx512f") else 1
            instructions += runs(node) * registers(node) * cost * scale
        elif isinstance(node, Reduce):
            is_fused = node.kind == "sum" and node.body.label in ("mul", "square")
            instructions += (
                runs(node) * registers(node) * (0.5 if is_fused else REDUCTION_INSTRUCTIONS.get(node.kind, 1))
            )
        elif isinstance(node, TopK):
            instructions += volume((nest.lane, nest.row, *nest.outer)) / 2  # Its sink prices the insertions.
        elif isinstance(node, Read) and nest.lane in node.free:
            is_run = all(nest.lane not in index.free for index in node.args[:-1]) and not _looks_up(node, nest)
            apart = INSTRUCTIONS_PER_TRANSPOSED_LANE if reads_across(node, nest) else INSTRUCTIONS_PER_GATHERED_LANE
            instructions += runs(node) * schedule.lanes * (0.5 if is_run else apart)
    instructions += sum(runs(term) * (registers(term) + INSTRUCTIONS_PER_MIRRORED_ROW) for term in mirrors)
    for output in nest.outputs:
        is_run = not nest.kind.adds_anywhere and (output.binds[-1:] == (nest.lane,) or not isinstance(output, Array))
        instructions += volume(output.binds) * (2 if is_run else INSTRUCTIONS_PER_GATHERED_LANE)
    return instructions * SECONDS_PER_INSTRUCTION


def _looks_up(read: Read, nest: Nest) -> bool:
    """Whether each lane takes its position from a table."""
    return any(isinstance(node, Read) and nest.lane in node.free for node in postorder(read.args))

"""How long a kernel takes. The figures are estimates from an A100's specifications; none was measured."""

from __future__ import annotations

import math

import torch

from lazyein.backends.nest import Nest
from lazyein.backends.triton.schedule import Schedule
from lazyein.formula.expr import Apply, Read, Reduce, TopK, volume
from lazyein.formula.ops import OPS
from lazyein.formula.walk import postorder, size_in_bytes

# Triton's Python launcher, with the allocation of the results; and one torch call, to finish them.
LAUNCH_SECONDS = 25e-6
FINISH_SECONDS = 8e-6
# The order of magnitude of a compile, from source to cubin.
COMPILE_SECONDS = 1.0
# 108 multiprocessors × 64 lanes × 1.4 GHz is 1e13 instructions a second, of which half is taken as attainable.
SECONDS_PER_INSTRUCTION = 2e-13
# The op table's costs are for a CPU. A GPU has instructions for exp2, log2, roots and reciprocals.
CPU_COST_PER_INSTRUCTION = 3
# 312 half-precision TFLOP/s against 19.5 in float32.
TENSOR_CORE_SPEEDUP = 16
SECONDS_PER_BYTE = 1e-12
SECONDS_PER_ATOMIC = 2e-11


def kernel_seconds(nest: Nest) -> float:
    """The time on the device, with nothing skipped."""
    nodes = list(postorder(nest.outputs))
    products = Schedule(nest, nest.outputs, careful=False).products
    multiplied = {node.args[0] for node in nodes if node.label == "sum" and node.args[0].label in ("mul", "square")}
    instructions = traffic = 0.0
    for node in nodes:
        points = volume((*node.free, *node.binds))
        if node in products and products[node].dtype != torch.float32:
            instructions += points / TENSOR_CORE_SPEEDUP
        elif isinstance(node, Apply | Reduce | TopK) and node not in multiplied:  # a multiply-add counts once
            cost = max(OPS[node.op].cost / CPU_COST_PER_INSTRUCTION, 1) if isinstance(node, Apply) else 1
            instructions += points * cost * (2 if node.dtype == torch.float64 else 1)
        elif isinstance(node, Read):
            traffic += min(points, math.prod(node.source.shape)) * node.dtype.itemsize
    traffic += size_in_bytes(*nest.outputs)
    seconds = max(instructions * SECONDS_PER_INSTRUCTION, traffic * SECONDS_PER_BYTE)
    return 2 * seconds + volume(nest.outputs[0].binds) * SECONDS_PER_ATOMIC if nest.kind.adds_anywhere else seconds

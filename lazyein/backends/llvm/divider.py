"""Taking float32 work off the divider, which on Intel's AVX-512 cores is over 20 times as slow as the multipliers."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import torch

from lazyein.backends.llvm import newton
from lazyein.backends.llvm.target import Target
from lazyein.backends.llvm.vector import Vec
from lazyein.backends.nest import INNER_LIMIT, Nest
from lazyein.backends.template import Template
from lazyein.formula.expr import Apply, Const, Expr, Var, apply, where
from lazyein.formula.ops import OPS
from lazyein.formula.reductions import finds_ties
from lazyein.formula.rounding import delicate_values
from lazyein.formula.walk import postorder

# Measured on Ice Lake, for one register: the cycles that an op keeps the divider busy...
DIVIDER_CYCLES = {"div": 11, "reciprocal": 11, "sqrt": 16, "distance": 16, "rsqrt": 27}
INSTRUCTIONS_PER_DIVISION, INSTRUCTIONS_PER_CYCLE = 3, 1.7
# ...and its Newton form, with the instructions that this adds.
NEWTON_FORMS = {
    "reciprocal": (newton.reciprocal, 8),
    "sqrt": (newton.sqrt, 9),
    "distance": (newton.sqrt, 9),
    "rsqrt": (newton.rsqrt, 20),
}
# A divisor further than this from 1 is brought nearer, so that both parts of its reciprocal are normal numbers.
RANGE = 2.0**64


def with_reciprocals(template: Template, target: Target) -> Template:
    """The kernel, multiplying where every row divides by the same number. A fast divider keeps one division a pair."""
    nest = template.nest
    if finds_ties(nest.outputs):  # Another kernel, with lanes and rows exchanged, must find the same.
        return template
    delicate = delicate_values(nest.formulas)

    def visit(node: Expr) -> Expr:
        match node:
            case Apply("div", [a, b]) if _is_pairwise(node, nest) and nest.row not in b.free and node not in delicate:
                if not isinstance(b, Const) and (target.divides_slowly or _times_a_pair(node, nest) > 1):
                    return _quotient(a, b)
        return node

    return template._replace(nest=nest.rewritten(visit))


def _quotient(a: Expr, b: Expr) -> Expr:
    """a / b from 46 bits of 1 / b. A quotient above 1e-30 that is a float32 comes out exact.

    Others may round to the wrong neighbour, as 1 of 50 million random ones did. Both parts of the reciprocal have
    its sign, which gives zeros and infinities theirs.
    """
    one = Const(1, b.dtype)
    scale = where(abs(b) < 1 / RANGE, RANGE, where(abs(b) > RANGE, 1 / RANGE, one))
    exact = apply("reciprocal", (b * scale).to(torch.float64))
    high = (exact * (1 - 2.0**-23)).to(b.dtype)
    low = (exact - high.to(torch.float64)).to(b.dtype)
    return apply("times_sum", a * scale, high, where(b.eq(0) | high.eq(0), high, low))


def newton_forms(nest: Nest, lanes: int, target: Target) -> dict[Expr, Callable[[Vec], Vec]]:
    """Roots and reciprocals as functions of their last operand, shared so that both kinds of unit finish together."""
    registers = lanes // newton.REGISTER_LANES
    if not (target.divides_slowly and registers):
        return {}
    ops = {node: _op(node) for node in postorder(nest.formulas) if isinstance(node, Apply) and _is_pairwise(node, nest)}
    instructions = cycles = added_instructions = saved_cycles = 0
    for node, op in ops.items():
        times = _times_a_pair(node, nest)
        instructions += times * (INSTRUCTIONS_PER_DIVISION if op in DIVIDER_CYCLES else OPS[op].cost)
        cycles += times * DIVIDER_CYCLES.get(op, 0)
        if op in NEWTON_FORMS:
            added_instructions += times * NEWTON_FORMS[op][1]
            saved_cycles += times * DIVIDER_CYCLES[op]

    def duration(moved: int) -> float:
        share = moved / registers
        return max(cycles - share * saved_cycles, (instructions + share * added_instructions) / INSTRUCTIONS_PER_CYCLE)

    best = min(range(registers + 1), key=duration)
    return {
        node: partial(NEWTON_FORMS[op][0], registers=best) for node, op in ops.items() if best and op in NEWTON_FORMS
    }


def _op(node: Apply) -> str:
    match node:
        case Apply("div", [Const(1), _]):
            return "reciprocal"
    return node.op


def _is_pairwise(node: Expr, nest: Nest) -> bool:
    return node.dtype == torch.float32 and nest.lane in node.free and nest.row in node.free


def _times_a_pair(node: Expr, nest: Nest) -> int:
    inner = set(node.free) - {nest.lane, nest.row, *nest.outer}
    return math.prod(INNER_LIMIT if var.size == Var.UNSIZED else var.size for var in inner)

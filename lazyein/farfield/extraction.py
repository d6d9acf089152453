"""From a lazy matrix's formula to a function of features, and the arrays that hold those features."""

from __future__ import annotations

import math
from collections.abc import Collection
from functools import lru_cache, partial
from typing import NamedTuple

import torch

from lazyein.backends.nest import Refusal
from lazyein.farfield.functions import COLUMN, ROW, feature, features_in, unrolled
from lazyein.farfield.kernels import Kernels
from lazyein.farfield.terms import separated
from lazyein.formula.expr import Apply, Array, Call, Const, Expr, Pick, Read, Var, apply, where
from lazyein.formula.simplify import simplify
from lazyein.formula.walk import canonical, postorder, rewrite

FLOATS = (torch.float32, torch.float64)
# Sums of a few integers up to this are exact in float32.
MAX_INTEGER = 2**22


class Extraction(NamedTuple):
    """`features` has an array for each slot of the function: over the batch axes in `batches`, then over its side."""

    function: Expr
    features: tuple[Array, ...]
    batches: tuple[tuple[int, ...], ...]


@lru_cache(maxsize=256)
def extracted(array: Array) -> Extraction | str:
    """The matrix as a function that the far field can take, or why it is none."""
    try:
        return _extracted(array)
    except Refusal as refusal:
        return str(refusal)


def _extracted(array: Array) -> Extraction:
    """Coordinates are the inputs themselves, such as x of x / scale, so that each parameter has its own derivative.

    Where that would add dimensions, as in a projection, or only curvature, they are what is computed from the inputs.
    """
    if array.dtype not in FLOATS:
        raise Refusal(f"its entries are {array.dtype}")
    *_, row, column = array.binds
    body = unrolled(array.body, lambda node: row in node.free and column in node.free)
    body = rewrite([body], partial(_without_integer_arithmetic, {row, column}))[0]
    outermost, meanings = _with_features(array, body, ())
    points = _coordinates(outermost)
    opened = {meanings[node] for node in points if node.dtype in FLOATS}
    inputs, _ = _with_features(array, body, opened)
    gain = _dimensions(points) - _dimensions(_coordinates(inputs))
    is_affine = all(
        _is_affine(node, {row, column}) for node in postorder(opened, _is_arithmetic) if _is_arithmetic(node)
    )
    chosen = inputs if gain > 0 or (gain == 0 and is_affine) else outermost
    Kernels([chosen.function])
    return chosen


def _is_affine(node: Expr, sides: set[Var]) -> bool:
    varies = [not sides.isdisjoint(arg.free) for arg in node.args]
    is_scaling = (node.label == "mul" and not all(varies)) or (node.label == "div" and not varies[1])
    return is_scaling or node.label in ("add", "sub", "neg", "cast") or not any(varies)


def _without_integer_arithmetic(sides: set[Var], node: Expr) -> Expr:
    """(a − b).float() as a.float() − b.float(), for pixels and indices. An integer too large for that becomes NaN."""

    def converted(part: Expr, may_square: bool) -> Expr:
        match part:
            case _ if not sides <= set(part.free):
                return where(abs(part.to(torch.float64)) <= MAX_INTEGER, part.to(node.dtype), math.nan)
            case Apply("add" | "sub" | "neg" | "abs" as op, args):
                return apply(op, *(converted(arg, may_square and op == "add") for arg in args))
            case Apply("square" | "mul", args) if may_square and args[0] is args[-1]:
                return apply("square", converted(args[0], False))
        return part.to(node.dtype)

    match node:
        case Apply("cast", [a]) if (
            a.dtype in (torch.int32, torch.int64) and node.dtype in FLOATS and sides <= set(a.free)
        ):
            return converted(a, a.dtype == torch.int64)
    return node


def _coordinates(extraction: Extraction) -> list[Read]:
    (terms,) = separated([extraction.function])
    return [node for node in features_in(term.kernel for term in terms) if node.free]


def _dimensions(coordinates: list[Read]) -> int:
    return max(sum(side in node.free and node.dtype in FLOATS for node in coordinates) for side in (ROW, COLUMN))


def _with_features(array: Array, body: Expr, opened: Collection[Expr]) -> tuple[Extraction, dict[Expr, Expr]]:
    """The largest parts that vary with at most one side become features. Those in `opened` give way to their inputs."""
    *batch, row, column = array.binds
    sides = {row: ROW, column: COLUMN}
    inside = {node for node in postorder(opened, _is_arithmetic) if _is_arithmetic(node)}
    slots: dict[tuple[Array, tuple[int, ...]], int] = {}
    meanings: dict[Expr, Expr] = {}

    def visit(node: Expr) -> Expr | None:
        own = [var for var in sides if var in node.free]
        if isinstance(node, Const):
            return node
        if len(own) == 2 or (own and node in inside):
            if not isinstance(node, Apply):
                raise Refusal(_obstacle(node))
            return None
        axes: list[Var] = [var for var in batch if var in node.free]
        key = canonical(Array((*axes, *own), node)), tuple(map(batch.index, axes))
        read = feature(slots.setdefault(key, len(slots)), node.dtype, *(sides[var] for var in own))
        meanings[read] = node
        return read

    (function,) = simplify(rewrite([body], before=visit), differentiable=True)
    return Extraction(function, tuple(array for array, _ in slots), tuple(axes for _, axes in slots)), meanings


def _is_arithmetic(node: Expr) -> bool:
    return isinstance(node, Apply) and any(arg.dtype in FLOATS for arg in node.args)


def _obstacle(node: Expr) -> str:
    if isinstance(node, Pick) and isinstance(node.whole, Call):
        return f"nothing bounds {node.whole.function.name}"
    return "it reads a stored value for each pair" if isinstance(node, Read | Pick) else "it ranks values for each pair"

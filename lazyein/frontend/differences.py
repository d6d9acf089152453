"""What a formula of `row - col` is like, found without evaluating it."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Mapping
from typing import Any

import torch

from lazyein.formula.expr import COMPARISONS, INDEX_TYPE, ZERO, Apply, Const, Expr, Var, is_inexact
from lazyein.formula.ranges import bounds, bounds_given, linear
from lazyein.formula.walk import postorder, rewrite, substitute
from lazyein.shapes.sizes import example, is_known, is_symbolic

# With a symbolic size, a band is looked for up to this width, and must hold up to this index.
WIDEST_BAND, ANY_INDEX = 2**12, 2**40

EVEN, ODD = 1, -1
_EVEN_OPS = ("abs", "square", "cos", "cosh")
_ODD_OPS = ("neg", "sin", "tan", "sinh", "tanh", "atan", "erf")


def depends_only_on_difference(body: Expr, row: Var, col: Var) -> bool:
    """Whether the body uses both indices, and stays the same when 1 is added to each."""
    drifts: dict[Expr, int | None] = {}
    for node in postorder([body], lambda node: row in node.free or col in node.free):
        is_constant = row not in node.free and col not in node.free
        drifts[node] = 0 if is_constant else 1 if isinstance(node, Var) else _drift(node, drifts)
    if not (row in body.free and col in body.free and drifts[body] == 0):
        return False
    # Only now is a guard on symbolic sizes worth having.
    return all(_is_exact_index(node, bool) for node, drift in drifts.items() if drift and node.label == "cast")


def _drift(node: Expr, drifts: Mapping[Expr, int | None]) -> int | None:
    """By how much the node grows when both indices grow by 1, if that is a constant."""
    known = [drift for arg in node.args if (drift := drifts[arg]) is not None]
    if len(known) < len(node.args):
        return None
    if not any(known):
        return 0
    match node:
        case Apply("sub", [a, b]) if _is_exact_index(a) and _is_exact_index(b):  # i.float() - j.float()
            return known[0] - known[1]
        case Apply("cast") if _is_exact_index(node):
            return known[0]
        case Apply(op, [a, _]) if op in COMPARISONS and a.dtype == INDEX_TYPE and known[0] == known[1]:
            return 0
        case _ if node.dtype != INDEX_TYPE:
            return None
        case Apply("add" | "sub" as op):
            return known[0] + known[1] if op == "add" else known[0] - known[1]
        case Apply("neg"):
            return -known[0]
        case Apply("mul", [Const(scale), _] | [_, Const(scale)]):
            return scale * sum(known)
        case Apply("maximum" | "minimum" | "where") if known[-1] == known[-2] and not any(known[:-2]):
            return known[-1]
    return None


def _is_exact_index(node: Expr, decide: Callable[[Any], bool] = example) -> bool:
    """Whether it is an index that was converted to a float without rounding."""
    if not (isinstance(node, Apply) and node.op == "cast" and node.dtype in (torch.float32, torch.float64)):
        return False
    ends = bounds(node.args[0]) if node.args[0].dtype == INDEX_TYPE else None
    return ends is not None and is_known(ends[0] >= 0) and decide(ends[1] < 2 * int(1 / torch.finfo(node.dtype).eps))


def is_even(body: Expr, row: Var, col: Var) -> bool:
    """Whether the body is certain to stay the same when the indices change places."""
    parities: dict[Expr, int | None] = {}
    for node in postorder([body], lambda node: row in node.free or col in node.free):
        is_constant = row not in node.free and col not in node.free
        parities[node] = EVEN if is_constant else _parity(node, [parities[arg] for arg in node.args], row, col)
    return parities[body] == EVEN


def _parity(node: Expr, known: list[int | None], row: Var, col: Var) -> int | None:
    def is_difference(expr: Expr) -> bool:
        terms, offset = linear(expr)
        return not offset and terms.keys() == {row, col} and terms[row] == -terms[col]

    if node.dtype == INDEX_TYPE and is_difference(node):
        return ODD
    match node, known:
        case Apply("eq" | "ne", [a, b]), _ if a.dtype == INDEX_TYPE and is_difference(a - b):
            return EVEN
        case Apply("sub", [a, b]), _ if _is_exact_index(a) and _is_exact_index(b):
            return ODD if is_difference(a.args[0] - b.args[0]) else None
        case _ if not known or None in known:
            return None
        case _ if ODD not in known:
            return EVEN
        case Apply(op), _ if op in _EVEN_OPS:
            return EVEN
        case Apply(op), _ if op in _ODD_OPS or (op == "cast" and is_inexact(node.dtype)):
            return ODD
        case Apply("mul" | "div"), [first, second]:
            return EVEN if first == second else ODD
        case Apply("add" | "sub"), [first, second] if first == second:
            return ODD
        case Apply("pow", [_, Const(power)]), _ if not node.dtype.is_complex and power % 2 == 0:
            return EVEN
    return None


def edge(body: Expr, fixed: Var) -> Expr:
    """The body where one index is 0. If it is `c[|i - j|]`, that is plain `c[i]`."""

    def without_abs(node: Expr) -> Expr:
        match node:
            case Apply("abs", [a]) if a.dtype == INDEX_TYPE and (ends := bounds(a)) and is_known(ends[0] >= 0):
                return a
        return node

    return rewrite([substitute(body, {fixed: ZERO})], without_abs)[0]


def reach(body: Expr, var: Var) -> int:
    """From which value of the variable on the body is zero, by its conditions on the indices alone."""
    limit, last = (WIDEST_BAND, ANY_INDEX) if is_symbolic(var.size) else (var.size, var.size - 1)
    found = bisect.bisect_left(range(limit), True, key=lambda start: _vanishes(body, {var: (start, last)}))
    return found if found < limit else var.size


def _vanishes(body: Expr, ranges: Mapping[Var, tuple[int, int]]) -> bool:
    def outcomes(condition: Expr) -> tuple[bool, bool]:
        """Whether it always holds, and whether it may."""
        return (condition.index_only and bounds_given(condition, ranges)) or (False, True)

    zeros: set[Expr] = set()
    for node in postorder([body], lambda node: isinstance(node, Apply) and node.dtype != torch.bool):
        match node:
            case _ if node.dtype == torch.bool:
                is_zero = not outcomes(node)[1]
            case Const(value):
                is_zero = value == 0
            case Apply("where", [condition, chosen, other]):
                always, may = outcomes(condition)
                is_zero = (not may or chosen in zeros) and (always or other in zeros)
            case Apply("mul", args):
                is_zero = any(arg in zeros for arg in args)
            case Apply("add" | "sub", args):
                is_zero = all(arg in zeros for arg in args)
            case Apply("cast" | "neg" | "div", [first, *_]):
                is_zero = first in zeros
            case _:
                is_zero = False
        if is_zero:
            zeros.add(node)
    return body in zeros

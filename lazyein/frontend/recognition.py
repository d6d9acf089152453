"""Reading structure out of a formula."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, reduce
from operator import mul
from typing import Any, NamedTuple

import torch

from lazyein.formula.expr import HALF_TYPES, Apply, Array, Const, Expr, Read, Reduce, Var, where
from lazyein.formula.simplify import as_delta, unrounded
from lazyein.formula.walk import body_at, compact, operands_of, substitute
from lazyein.lazy import DiagLazyTensor, FormulaLazyTensor, IndexLazyTensor, LazyTensor, MatmulLazyTensor
from lazyein.lazy.non_lazy import lazify
from lazyein.tracing.arrays import over, read_all


class Structure(NamedTuple):
    """A node, and the formulas of its arguments."""

    node: Callable[..., LazyTensor]
    parts: tuple[Array, ...]


def to_node(array: Array, operands: Sequence[Any], device: torch.device) -> LazyTensor:
    """The lazy tensor for a formula whose slot n holds operand n."""
    structure = _recognise(array)
    if structure is None:
        return _formula_node(array, operands, device)
    return structure.node(*(_argument(part, operands, device) for part in structure.parts))


def _argument(array: Array, operands: Sequence[Any], device: torch.device) -> LazyTensor:
    """An operand itself, or its transpose, if that is all the formula says."""
    if isinstance(array.body, Read):
        stored, operand = read_all(array.body.source), operands[array.body.source.slot]
        if array is stored:
            return lazify(operand)
        if stored.ndim > 1 and array is over([*stored.binds[:-2], *stored.binds[:-3:-1]], stored.body):
            return lazify(operand).mT
    return _formula_node(array, operands, device)


def _formula_node(array: Array, operands: Sequence[Any], device: torch.device) -> LazyTensor:
    (array,), slots = _compact((array,))
    return FormulaLazyTensor(array, [operands[slot] for slot in slots], device)


_compact = lru_cache(maxsize=1024)(compact)


@lru_cache(maxsize=1024)
def _recognise(array: Array) -> Structure | None:
    for rule in (_gather, _product, _diagonal):
        if (structure := rule(array)) is not None:
            return structure
    return None


def _used(axes: Sequence[Var], body: Expr) -> list[Var]:
    """The axes, with those that the body does not depend on cut to size 1, so that they broadcast."""
    return [axis if axis in body.free else Var("unit", place, 1) for place, axis in enumerate(axes)]


def _covers(array: Array) -> bool:
    return all(axis in array.body.free or axis.size == 1 for axis in array.binds)


def _gather(array: Array) -> Structure | None:
    """A[p[i], q[j]]"""
    read = array.body
    if not (isinstance(read, Read) and array.ndim and _covers(array)) or all(i.index_only for i in read.args):
        return None
    indices = [index.args[0] if index.label == "checked" else index for index in read.args]
    return Structure(IndexLazyTensor, (read_all(read.source), *(over(_used(array.binds, i), i) for i in indices)))


def _product(array: Array) -> Structure | None:
    """Σₖ a(i, k) b(k, j)"""
    body = array.body
    if array.dtype in HALF_TYPES and body.label == "cast":
        body = body.args[0]
    if array.ndim < 2 or not (isinstance(body, Reduce) and body.kind == "sum" and _covers(array)):
        return None
    *batch, row, col = array.binds
    inner = Var("inner", 0, body.var.size)
    factors = operands_of(unrounded(body_at(body, inner)), "mul")
    if array.dtype in HALF_TYPES:
        factors = [factor.args[0] if factor.label == "cast" else factor for factor in factors]
    on_left = [
        col not in factor.free and (row in factor.free or col.size > 1 or not place)
        for place, factor in enumerate(factors)
    ]
    sides = [[f for f, is_left in zip(factors, on_left, strict=True) if is_left == side] for side in (True, False)]
    if not all(sides) or any(row in f.free for f in sides[1]) or any(f.dtype != array.dtype for f in factors):
        return None
    if array.dtype in HALF_TYPES and len(factors) > 2:
        return None
    left, right = (reduce(mul, side) for side in sides)
    if inner not in left.free or inner not in right.free:
        return None
    parts = over([*_used(batch, left), row, inner], left), over([*_used(batch, right), inner, col], right)
    return Structure(MatmulLazyTensor, parts)


def _diagonal(array: Array) -> Structure | None:
    """[i = j] d(i)"""
    if array.ndim < 2 or array.shape[-1] != array.shape[-2]:
        return None
    *batch, row, col = array.binds
    body = array.body
    match body:
        case Apply("where", [Apply("ne", [a, b]), Const(0), value]):
            body = where(a.eq(b), value, 0)
    factors = operands_of(body, "mul")
    for place, factor in enumerate(factors):
        delta = as_delta(factor, col)
        if delta is not None and delta[0] is row:
            is_unit = isinstance(delta[1], Const) and delta[1].value == 1 and len(factors) > 1
            entry = reduce(mul, factors[:place] + ([] if is_unit else [delta[1]]) + factors[place + 1 :])
            return Structure(DiagLazyTensor, (over([*batch, row], substitute(entry, {col: row})),))
    return None

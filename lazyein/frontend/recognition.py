"""Reading structure out of a formula. Nothing is evaluated, and what is found is cached by the formula."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import lru_cache, partial, reduce
from operator import methodcaller, mul
from typing import Any, NamedTuple

import torch

from lazyein.formula.expr import HALF_TYPES, Apply, Array, Const, Expr, Read, Reduce, SymbolicNumber, Var, where
from lazyein.formula.simplify import as_delta, unrounded
from lazyein.formula.walk import body_at, compact, operands_of, postorder, substitute
from lazyein.frontend import differences, kronecker_factors
from lazyein.lazy import (
    DiagLazyTensor,
    FormulaLazyTensor,
    IndexLazyTensor,
    KroneckerLazyTensor,
    LazyTensor,
    MatmulLazyTensor,
    ToeplitzLazyTensor,
)
from lazyein.lazy.non_lazy import lazify
from lazyein.lazy.widened import is_widening
from lazyein.shapes.sizes import is_known, may_assume
from lazyein.tracing.arrays import over, read_all

# A formula with more sums and scalings than this at its top is left whole, which bounds the recursion here.
MAX_COMBINATIONS = 100

# The slots that hold a lazy tensor with a product of its own.
Slots = frozenset[int]


class Structure(NamedTuple):
    """A node, and its arguments: each a structure, a plain formula or a number."""

    node: Callable[..., LazyTensor]
    parts: tuple[Any, ...]


def to_node(array: Array, operands: Sequence[Any], device: torch.device) -> LazyTensor:
    """The lazy tensor for a formula whose slot n holds operand n."""
    operands = [lazify(x) if isinstance(x, torch.Tensor) and x.layout != torch.strided else x for x in operands]
    routed = frozenset(slot for slot, x in enumerate(operands) if isinstance(x, LazyTensor) and x._route is not None)
    structure = _recognise(array, routed)
    if structure is None:
        return _formula_node(array, operands, device)
    built: dict[int, Any] = {}

    def build(part: Any) -> Any:
        if id(part) not in built:
            if isinstance(part, Structure):
                built[id(part)] = part.node(*map(build, part.parts))
            else:
                built[id(part)] = _argument(part, operands, device) if isinstance(part, Array) else part
        return built[id(part)]

    node = build(structure)
    # The caller may have the node watch further tensors, so it must not be an operand itself.
    return node._shallow_copy() if any(node is operand for operand in operands) else node


def _argument(array: Array, operands: Sequence[Any], device: torch.device) -> LazyTensor:
    """An operand itself, or its transpose, if that is all the formula says."""
    if (transposed := _is_transposed_read(array)) is None:
        return _formula_node(array, operands, device)
    operand = lazify(operands[array.body.label.slot])
    return operand.mT if transposed else operand


@lru_cache(maxsize=1024)
def _is_transposed_read(array: Array) -> bool | None:
    """False if the formula is a whole operand, True if it is its transpose, and None otherwise."""
    if not isinstance(array.body, Read):
        return None
    stored = read_all(array.body.source)
    if array is stored:
        return False
    return True if stored.ndim > 1 and array is over([*stored.binds[:-2], *stored.binds[:-3:-1]], stored.body) else None


def _formula_node(array: Array, operands: Sequence[Any], device: torch.device) -> LazyTensor:
    (array,), slots = _compact((array,))
    return FormulaLazyTensor(array, [operands[slot] for slot in slots], device)


_compact = lru_cache(maxsize=1024)(compact)


@lru_cache(maxsize=4096)
def _recognise(array: Array, routed: Slots) -> Structure | None:
    if array.ndim < 2:
        return _gather(array, routed)
    if (trimmed := _part(array.binds[:-2], array.binds[-2:], array.body)) is not array:
        structure = _recognise(trimmed, routed)
        return structure and Structure(methodcaller("expand", array.shape), (structure,))
    for rule in (_diagonal, _toeplitz, _gather, _product, _kronecker, _combination):
        if (structure := rule(array, routed)) is not None:
            return structure
    return None


def _used(axes: Sequence[Var], body: Expr) -> list[Var]:
    """The axes, with those that the body does not depend on cut to size 1, so that they broadcast."""
    return [axis if axis in body.free else Var("unit", place, 1) for place, axis in enumerate(axes)]


def _part(batch: Sequence[Var], own: Sequence[Var], body: Expr) -> Array:
    """The body over its own axes, and as few of the batch axes as broadcasting allows."""
    first = next((place for place, axis in enumerate(batch) if axis in body.free), len(batch))
    return over([*_used(batch, body)[first:], *own], body)


def _matrix(batch: Sequence[Var], own: Sequence[Var], body: Expr, routed: Slots) -> Structure | Array:
    array = _part(batch, own, body)
    return _recognise(array, routed) or array


def _covers(array: Array) -> bool:
    return all(axis in array.body.free or axis.size == 1 for axis in array.binds)


def _factors(body: Expr, dtype: torch.dtype) -> list[Expr]:
    """The factors of a product, if all have this dtype. A half type rounds each product, so only two can regroup."""
    factors = operands_of(body, "mul")
    if dtype in HALF_TYPES:
        factors = [factor.args[0] if factor.label == "cast" else factor for factor in factors]
    return factors if all(f.dtype == dtype for f in factors) and (dtype not in HALF_TYPES or len(factors) < 3) else []


def _before_rounding(array: Array) -> Expr:
    return array.body.args[0] if array.dtype in HALF_TYPES and array.body.label == "cast" else array.body


def _gather(array: Array, routed: Slots) -> Structure | None:
    """A[p[i], q[j]]"""
    read = array.body
    if not (isinstance(read, Read) and array.ndim and _covers(array)) or all(i.index_only for i in read.args):
        return None
    indices = [index.args[0] if index.label == "checked" else index for index in read.args]
    return Structure(IndexLazyTensor, (read_all(read.source), *(over(_used(array.binds, i), i) for i in indices)))


def _product(array: Array, routed: Slots) -> Structure | None:
    """Σₖ a(i, k) b(k, j)"""
    body = _before_rounding(array)
    match body:
        case Apply("mul", [Read(a), Read(b)]) if 1 in a.shape and 1 in b.shape and min(len(a.shape), len(b.shape)) > 1:
            body = Reduce("sum", [Var("inner", 0, 1)], body)  # tracing drops a sum over one term
    if not (isinstance(body, Reduce) and body.kind == "sum" and _covers(array)):
        return None
    *batch, row, col = array.binds
    inner = Var("inner", 0, body.var.size)
    left: list[Expr] = []
    right: list[Expr] = []
    term = unrounded(body_at(body, inner)) if array.dtype in HALF_TYPES else body_at(body, inner)
    for place, factor in enumerate(_factors(term, array.dtype)):
        is_left = col not in factor.free and (row in factor.free or col.size > 1 or not place)
        (left if is_left else right).append(factor)
    both_are_summed = all(any(inner in f.free or inner.size == 1 for f in side) for side in (left, right))
    if not both_are_summed or any(row in f.free for f in right):
        return None
    sides = ((row, inner), left), ((inner, col), right)
    return Structure(MatmulLazyTensor, tuple(_matrix(batch, own, reduce(mul, side), routed) for own, side in sides))


def _diagonal(array: Array, routed: Slots) -> Structure | None:
    """[i = j] d(i)"""
    *batch, row, col = array.binds
    body = _before_rounding(array)
    match body:
        case Apply("where", [Apply("ne", [a, b]), Const(0), value]):
            body = where(a.eq(b), value, 0)
    factors = operands_of(body, "mul")
    for place, factor in enumerate(factors):
        delta = as_delta(factor, col)
        if delta is not None and delta[0] is row and may_assume(row.size == col.size):
            is_unit = isinstance(delta[1], Const) and delta[1].value == 1 and len(factors) > 1
            entry = reduce(mul, factors[:place] + ([] if is_unit else [delta[1]]) + factors[place + 1 :])
            return Structure(DiagLazyTensor, (over([*batch, row], substitute(entry.to(array.dtype), {col: row})),))
    return None


def _toeplitz(array: Array, routed: Slots) -> Structure | None:
    """t(i - j)"""
    *batch, row, col = array.binds
    if 0 in array.shape or not differences.depends_only_on_difference(array.body, row, col):
        return None
    down, across = differences.edge(array.body, col), differences.edge(array.body, row)
    is_symmetric = is_known(row.size == col.size) and differences.is_even(array.body, row, col)
    reach = differences.reach(down, row), differences.reach(across, col)
    first_row = None if is_symmetric else over([*batch, col], across)
    return Structure(partial(_toeplitz_node, reach), (over([*batch, row], down), first_row, array))


def _toeplitz_node(reach: tuple[int, int], column: LazyTensor, row: LazyTensor | None, entries: LazyTensor) -> Any:
    return ToeplitzLazyTensor._from_fields(column, row, reach, entries)


def _kronecker(array: Array, routed: Slots) -> Structure | None:
    """a(i // m, j // n) b(i % m, j % n)"""
    *batch, row, col = array.binds
    factors = _factors(_before_rounding(array), array.dtype)
    if len(factors) < 2 or 0 in array.shape or not (sides := kronecker_factors.split(factors, row, col)):
        return None
    return Structure(KroneckerLazyTensor, tuple(_matrix(batch, own, body, routed) for own, body in sides))


def _combination(array: Array, routed: Slots) -> Structure | None:
    """Sums and scalings with a structure among them, nested as they were written, so that they round the same."""
    *batch, row, col = array.binds
    body = _before_rounding(array)
    if array.dtype == torch.bool or sum(map(_is_combining, postorder([body], _is_combining))) > MAX_COMBINATIONS:
        return None

    def narrowed(operand: Expr) -> Expr:
        return operand.args[0] if operand.label == "cast" and operand.args[0].dtype == array.dtype else operand

    def term(operand: Expr) -> Structure | Array:
        return _matrix(batch, (row, col), operand, routed)

    def has_structure(part: Structure | Array) -> bool:
        return isinstance(part, Structure) or (_is_transposed_read(part) is not None and part.body.label.slot in routed)

    def factor(operand: Expr) -> Any:
        """A number or a 0-d formula, or else one that broadcasts as a row, a column or a batch of numbers."""
        if isinstance(operand, Const | SymbolicNumber):
            return operand.value
        return over(_used(array.binds, operand) if operand.free else [], operand)

    args = [narrowed(arg) for arg in body.args] if isinstance(body, Apply) else []
    if body.label == "cast" and isinstance(body, Apply) and is_widening(args[0].dtype, array.dtype):
        return Structure(methodcaller("to", array.dtype), (term(args[0]),)) if has_structure(term(args[0])) else None
    if body.label in ("add", "sub", "neg") and all(arg.dtype == array.dtype for arg in args):
        terms = tuple(map(term, args))
        return Structure(getattr(operator, body.label), terms) if any(map(has_structure, terms)) else None
    if body.label in ("mul", "div"):
        for base, scale in (args, args[::-1]) if body.label == "mul" else (args,):
            is_number = row not in scale.free and col not in scale.free
            is_vector = body.label == "mul" and (row not in scale.free or col not in scale.free)
            keeps_type = base.dtype == array.dtype and (scale.dtype == array.dtype or isinstance(scale, Const))
            if keeps_type and (is_number or (is_vector and _is_hidden(term(base)))) and has_structure(term(base)):
                return Structure(mul if body.label == "mul" else operator.truediv, (term(base), factor(scale)))
    return None


def _is_combining(node: Expr) -> bool:
    return isinstance(node, Apply) and node.op in ("add", "sub", "neg", "mul", "div", "cast")


def _is_hidden(part: Any) -> bool:
    """Whether it has a Toeplitz or Kronecker product within, which no formula would show."""
    if not isinstance(part, Structure):
        return False
    is_own = part.node is KroneckerLazyTensor or getattr(part.node, "func", None) is _toeplitz_node
    return is_own or (part.node is mul and _is_hidden(part.parts[0]))

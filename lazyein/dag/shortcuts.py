"""Writing the nodes' own routes into a formula, where enough of their entries are wanted for that to pay.

A sum Σₖ A[i, k] f(k) becomes a call of `A._matmul`, whether it came from `@`, `sum`, `einsum` or `le.sum`. A node
that is wanted whole may become a call of its `_assembled`. A few entries of either come from the entry formula.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Any, ClassVar, cast

import torch
from torch import Tensor

from lazyein.dag.blueprint import Blueprint, take_apart
from lazyein.dag.products import carries_derivatives, is_hidden, within_budget, workspace_bytes
from lazyein.formula.expr import (
    HALF_TYPES,
    Array,
    Call,
    Const,
    Expr,
    Pick,
    Read,
    Reduce,
    Source,
    Var,
    free_in,
    points,
    volume,
)
from lazyein.formula.opaque import Opaque
from lazyein.formula.walk import body_at, compact, operands_of, postorder, rewrite, seal
from lazyein.runtime.memory import current_budget
from lazyein.runtime.planner import KEPT_SHARE
from lazyein.shapes.sizes import example, shape_of
from lazyein.tracing.arrays import build, indices_of, read_all
from lazyein.tracing.operands import Operands

# A call must fit the budget in one piece. The planner counts its operand and its result up to three times each, and
# they are stored once more.
COPIES = 4
# A route within a formula may take the budget divided by this.
SHARE = 2

# A value, and whether it divides.
_Factor = tuple[Expr, bool]


@dataclass(frozen=True)
class _Product(Opaque):
    """From a right-hand side and a node's tensors to the node's product, or that of its transpose."""

    is_formula: ClassVar[bool] = False
    blueprint: Blueprint
    transposed: bool

    def __call__(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        node, rhs = self.blueprint.build(tensors[1:]), tensors[0]
        multiply = node._t_matmul if self.transposed else node._matmul
        result = within_budget(node, multiply, rhs, self.results[0].shape, SHARE)
        return (multiply(rhs) if result is None else result,)


@dataclass(frozen=True)
class _Assembly(Opaque):
    """From a node's tensors to all its entries."""

    is_formula: ClassVar[bool] = False
    blueprint: Blueprint

    def __call__(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return (self.blueprint.build(tensors)._assembled(),)


class Shortcuts:
    """Gives nodes their formulas, each after one that reads it, and so knows about how many entries are wanted."""

    def __init__(self, roots: Sequence[Any]) -> None:
        self._wanted = {id(root): example(root.numel()) for root in roots}
        self._largest = max(self._wanted.values())
        self._budget = current_budget(roots[0].device)
        if any(carries_derivatives(tensor) for root in roots for tensor in root._tensors()):
            self._budget //= KEPT_SHARE  # a call's backward pass takes a few times what the call does

    def formula_of(self, node: Any) -> tuple[Array, Sequence[Any]]:
        wanted = min(self._wanted.get(id(node), 0), example(node.numel()))
        if self._is_worth_assembling(node, wanted):
            return _assembly_of(node)
        array, operands = node._formula()
        if any(_hides_product(operands[slot]) for slot in _multiplied_slots(array)):
            array, operands = self._with_products(array, operands, wanted)
        for read in _reads(array):
            key = id(operands[read.source.slot])
            self._wanted[key] = self._wanted.get(key, 0) + _times_computed(read, array, wanted)
        return array, operands

    def _is_worth_assembling(self, node: Any, wanted: int) -> bool:
        """Not on the way to a much smaller result, since a reduction need never store the node."""
        if not node._assembles or not 0 < example(node.numel()) <= 2 * min(wanted, self._largest) or node._is_tangled:
            return False
        return self._fits(node, node.numel() * node.dtype.itemsize)

    def _fits(self, node: Any, arrays: int, workspace: int = 0) -> bool:
        """A route reads its node's tensors in place, unless it widens them or makes their gradients."""
        copied = [tensor for tensor in node._tensors() if carries_derivatives(tensor) or tensor.dtype in HALF_TYPES]
        inputs = sum(tensor.numel() * tensor.itemsize for tensor in copied if tensor.layout == torch.strided)
        return example(COPIES * arrays + 2 * inputs + workspace) <= self._budget

    def _with_products(self, array: Array, operands: Sequence[Any], wanted: int) -> tuple[Array, Sequence[Any]]:
        slots = list(operands)

        def read_tensor(tensor: Tensor) -> Array:
            slots.append(tensor)
            return seal(read_all(Source(len(slots) - 1, shape_of(tensor.shape), tensor.dtype)))

        def shorten(total: Expr) -> Expr:
            if not (isinstance(total, Reduce) and total.kind == "sum"):
                return total
            for found in _products_in(total):
                node = slots[found.read.source.slot]
                if _hides_product(node) and node.dtype != total.dtype:  # half types are summed in float32
                    node = node.to(total.dtype)
                if _hides_product(node) and self._pays(node, found, array, wanted):
                    blueprint, tensors = take_apart(node)
                    return found.as_call(node, blueprint, [read_tensor(t) for t in tensors], self._budget // SHARE)
            return total

        (shortened,), used = _compact(rewrite([array], shorten))
        return shortened, [slots[slot] for slot in used]

    def _pays(self, node: Any, found: _FoundProduct, array: Array, wanted: int) -> bool:
        vectors, total = found.vectors, found.total
        if not vectors or not node.numel() or not node._route_for(found.transposed):
            return False
        sums = _times_computed(total, array, wanted)
        is_mostly_wanted = 2 * sums >= example(vectors * found.height)
        is_cheaper = example(vectors * node._route.operations) < sums * example(total.var.size)
        if not (is_mostly_wanted or is_cheaper or node._only_multiplies()):
            return False
        arrays = example(vectors * sum(node.matrix_shape)) * node.dtype.itemsize
        all_columns, one_column = (example(workspace_bytes(node, n)) for n in (vectors, vectors // found.width))
        room = self._budget // SHARE
        return min(all_columns, 2 * one_column + arrays) < room and self._fits(node, arrays, min(all_columns, room))


@dataclass(frozen=True)
class _FoundProduct:
    """`total` is Σₖ A[batch, row, k] rhs(batch, k, columns) scale(row), or the same with A transposed."""

    total: Reduce
    read: Read  # of A
    transposed: bool
    inner: Var
    rhs: Expr
    columns: tuple[Var, ...]
    scales: tuple[_Factor, ...]

    @property
    def height(self) -> int:
        return self.read.source.shape[-1 if self.transposed else -2]

    @property
    def width(self) -> int:
        return self.columns[-1].size if self.columns else 1

    @property
    def vectors(self) -> int:
        return volume(self.columns) * math.prod(self.read.source.shape[:-2])

    def as_call(self, node: Any, blueprint: Blueprint, tensors: Sequence[Array], room: int) -> Expr:
        """The last of the columns' variables is the column, and the others are further batch axes in front."""
        *extra, column = self.columns or (Var("unit", 0, 1),)
        batch = [i if isinstance(i, Var) else Var("unit", 1 + n, 1) for n, i in enumerate(self.read.args[:-2])]
        axes = [*extra, *batch, self.inner, column]
        shape = (*(var.size for var in (*extra, *batch)), self.height, column.size)
        result = Source(0, shape, node.dtype)
        # With less room than all the columns would take, they go a few at a time.
        temporaries = min(example(workspace_bytes(node, self.vectors)), room)
        costs = {"temporaries": temporaries, "operations": self.vectors * node._route.operations}
        function = _Product(type(node).__name__, (result,), blueprint, self.transposed, **costs)
        rhs = seal(Array(axes, self.rhs))
        stored = build(rhs.shape, lambda indices: _stored(rhs, indices))
        call = Call(function, [seal(stored), *tensors])
        row = self.read.args[-1 if self.transposed else -2]
        whole = seal(build(shape, lambda indices: Pick(call, result, indices)))
        return reduce(_times, self.scales, _stored(whole, [*indices_of([*extra, *batch]), row, *indices_of([column])]))


@lru_cache(maxsize=1024)
def _products_in(total: Reduce) -> tuple[_FoundProduct, ...]:
    inner = Var("shortcut", 0, total.var.size)
    factors = _factors_of(body_at(total, inner))
    found = []
    for place, (factor, divides) in enumerate(factors):
        read = factor.args[0] if factor.label == "cast" and factor.args[0].dtype in HALF_TYPES else factor
        if divides or not isinstance(read, Read) or len(read.args) < 2 or inner not in read.args[-2:]:
            continue
        transposed, others = read.args[-1] is not inner, factors[:place] + factors[place + 1 :]
        batch, row = read.args[:-2], read.args[-1 if transposed else -2]
        own = [index for index in batch if isinstance(index, Var)]
        sizes = [index.size if isinstance(index, Var) else 1 for index in (*batch, inner)]
        is_whole = sizes == [*read.source.shape[:-2], read.source.shape[-2 if transposed else -1]]
        scales = tuple(each for each in others if inner not in each[0].free and set(row.free) & set(each[0].free))
        others = [each for each in others if each not in scales]
        is_apart = len({*own, inner}) == len(own) + 1
        is_apart &= set(row.free).isdisjoint((*own, inner, *free_in(value for value, _ in others)))
        rhs = reduce(_times, others, Const(1, total.dtype))
        columns = tuple(var for var in rhs.free if var is not inner and var not in own)
        # A call computes all the columns, also those in which a `where` discards a read that is out of range.
        may_fault = bool(columns) and any(node.label == "checked" for node in postorder([rhs]))
        if is_whole and is_apart and not may_fault:
            found.append(_FoundProduct(total, read, transposed, inner, rhs, columns, scales))
    return tuple(found)


def _factors_of(term: Expr) -> list[_Factor]:
    factors: list[_Factor] = []
    for factor in operands_of(term, "mul"):
        factors += (
            [*_factors_of(factor.args[0]), (factor.args[1], True)] if factor.label == "div" else [(factor, False)]
        )
    return factors


def _times(product: Expr, factor: _Factor) -> Expr:
    value, divides = factor
    return product / value if divides else value if product is Const(1, product.dtype) else product * value


def _stored(array: Array, indices: Sequence[Expr]) -> Expr:
    """An entry of an array that is computed once, in a step of its own."""
    return Pick(array, Source(0, array.shape, array.dtype), indices)


@lru_cache(maxsize=1024)
def without_final_copy(array: Array) -> Array:
    """A result is a step of its own already, and need not be stored first."""
    body = array.body
    is_stored = isinstance(body, Pick) and isinstance(body.whole, Array) and body.result.shape == array.shape
    if is_stored and list(body.args[1:]) == indices_of(array.binds):
        return build(array.shape, lambda indices: body_at(cast(Array, body.args[0]), *indices))
    return array


def _assembly_of(node: Any) -> tuple[Array, Sequence[Any]]:
    blueprint, tensors = take_apart(node)
    operands, result = Operands(), Source(0, tuple(node.shape), node.dtype)
    call = Call(_Assembly(type(node).__name__, (result,), blueprint), [seal(operands.read(t)) for t in tensors])
    whole = seal(build(result.shape, lambda indices: Pick(call, result, indices)))
    return build(result.shape, lambda indices: _stored(whole, indices)), operands.items


def _hides_product(operand: Any) -> bool:
    return not isinstance(operand, Tensor) and is_hidden(operand._route_for())


def _times_computed(part: Expr, array: Array, wanted: int) -> int:
    """For how many values of its variables a part of the array's formula is needed, if so many entries are."""
    return min(points(part.free), wanted * points(var for var in part.free if var not in array.binds))


@lru_cache(maxsize=4096)
def _multiplied_slots(array: Array) -> set[int]:
    sums = (node for node in postorder([array]) if isinstance(node, Reduce) and node.kind == "sum")
    return {found.read.source.slot for total in sums for found in _products_in(total)}


@lru_cache(maxsize=4096)
def _reads(array: Array) -> list[Read]:
    return [node for node in postorder([array]) if isinstance(node, Read)]


_compact = lru_cache(maxsize=1024)(compact)

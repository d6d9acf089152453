"""Operations that go through a node's hooks, and so keep its structure: indexing and products."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lazyein._options import current_options
from lazyein._torch import no_autocast
from lazyein.dag import deferral
from lazyein.dag.dispatch import operation
from lazyein.dag.linking import resolve
from lazyein.dag.node import common_device
from lazyein.dag.products import within_budget
from lazyein.formula.expr import Array, Program, Source
from lazyein.formula.opaque import freeze
from lazyein.lazy.base import LazyTensor
from lazyein.lazy.formula import FormulaLazyTensor, derive
from lazyein.lazy.index import IndexLazyTensor, checked_key, is_inspectable
from lazyein.lazy.matmul import MatmulLazyTensor, check_product
from lazyein.lazy.non_lazy import lazify
from lazyein.runtime.execution import run
from lazyein.runtime.memory import current_budget, over_budget
from lazyein.shapes.sizes import example
from lazyein.tracing.arrays import broadcast_shapes, read_all
from lazyein.tracing.keys import is_integer
from lazyein.tracing.lowering import autocast_of, lower
from lazyein.tracing.operands import Operands, from_numpy


@operation("getitem")
def getitem(base: Any, key: Any) -> LazyTensor:
    base = lazify(base)
    items = checked_key(base.shape, key)
    if base._route and items[0] is None and all(item is None or _is_basic(item) for item in items):
        return getitem(base, tuple(items[1:])).unsqueeze(0)  # a new batch axis
    vectors = [item for item in items if is_inspectable(item) and item.ndim == 1]
    if len(vectors) > 1 or any(not (_is_basic(i) or any(i is v for v in vectors)) for i in items):
        return IndexLazyTensor(base, *items)
    keys = [_own_axis_key(item, size, base.device) for item, size in zip(items, base.shape, strict=True)]
    result = base._passing_on(base._getitem(*keys))
    for axis in reversed([axis for axis, item in enumerate(items) if is_integer(item)]):
        result = result.squeeze(axis)
    return result


def _is_basic(item: Any) -> bool:
    return is_integer(item) or isinstance(item, slice)


def _own_axis_key(item: Any, size: int, device: torch.device) -> Any:
    if isinstance(item, Tensor):
        item = item.long()
        may_be_negative = item.numel() and (not item.is_cpu or item.min() < 0)  # a look would wait for a GPU
        return (item % size if may_be_negative else item).to(device)
    return slice(item, item + 1, 1) if is_integer(item) else item


@operation("matmul")
def matmul(left: Any, right: Any) -> Any:
    """Lazy if both sides are, and otherwise computed at once."""
    left, right = (from_numpy(side) if isinstance(side, np.ndarray) else side for side in (left, right))
    if not all(isinstance(side, Tensor | LazyTensor) for side in (left, right)):
        raise TypeError(f"cannot multiply a {type(left).__name__} by a {type(right).__name__} with @.")
    if (autocast := autocast_of(left.device)) is not None:
        left, right = (side.to(autocast.dtype) if autocast.applies_to(side.dtype) else side for side in (left, right))
    shape = check_product(left, right)
    if isinstance(left, LazyTensor) and isinstance(right, LazyTensor):
        product = MatmulLazyTensor(left if left.ndim > 1 else left[None], right if right.ndim > 1 else right[:, None])
        return product.reshape(shape)
    if deferral.state.recorder is not None:  # which route pays is decided for each size
        return derive(torch.matmul, left, right).evaluate()
    device = common_device([left, right]) or left.device
    needed, budget = math.prod(shape) * left.dtype.itemsize, current_budget(device)
    if example(needed) > budget:
        raise over_budget(f"a product of shape {shape}", needed, budget)
    lazy = left if isinstance(left, LazyTensor) else right
    lazy._check_fresh()
    if lazy.ndim == 1:
        return product_by_formula(left, right)
    if lazy is left:
        multiply, other = lazy._matmul, right if right.ndim > 1 else right[:, None]
    else:
        multiply, other = lazy._t_matmul, left.mT if left.ndim > 1 else left[:, None]
    result = multiply(other) if lazy._route is None else _by_route(lazy, multiply, other, lazy is right)
    if result is None:
        return product_by_formula(left, right)
    return result.squeeze(-1) if min(left.ndim, right.ndim) == 1 else result if lazy is left else result.mT


def _by_route(node: LazyTensor, multiply: Callable[[Tensor], Tensor], rhs: Tensor, transposed: bool) -> Tensor | None:
    """None if the node's own route does not fit the budget, and its formula may."""
    shape = (*broadcast_shapes(node.batch_shape, rhs.shape[:-2]), node.shape[-1 if transposed else -2], rhs.shape[-1])
    with no_autocast():  # as for a formula, every dtype is fixed already
        return within_budget(node, multiply, rhs, shape)


@operation("_by_formula")
def product_by_formula(left: Any, right: Any, transposed: bool = False) -> Tensor:
    """Never by a side's own route, which may be what asks for this."""
    left = derive(Tensor.transpose, left, -2, -1) if transposed else left
    is_leaf = type(left) is FormulaLazyTensor and left._visits == 1
    if is_leaf and isinstance(right, Tensor) and deferral.state.recorder is None:
        return _product_of_leaf(left, right)
    sides = (derive(Tensor.clone, x) if isinstance(x, LazyTensor) and x._route else x for x in (left, right))
    return derive(torch.matmul, *sides).evaluate()


def _product_of_leaf(left: FormulaLazyTensor, right: Tensor) -> Tensor:
    """The commonest call. Its tree is known, so building and walking one would only double a small product's time."""
    left._check_fresh()
    tensors = Operands()
    meanings = tuple(map(tensors.source_of, left._operands))
    program = _product_program(left._array, meanings, tensors.source_of(right))
    return run(program, tensors.items, common_device([left, right]) or left.device, current_options())[0]


@lru_cache(maxsize=1024)
def _product_program(array: Array, meanings: tuple[Source, ...], right: Source) -> Program:
    left = resolve(array, meanings)
    return (lower(torch.matmul, freeze(((left, read_all(right)), [])), torch.get_default_dtype(), whole_ok=False),)


@operation("diag")
def _diag(input: LazyTensor, diagonal: int = 0) -> Tensor:
    """The diagonal of the matrix, or of each in a batch. As in torch, a vector gives the matrix instead."""
    return input.evaluate().diag(diagonal) if input.ndim < 2 else input.diagonal(diagonal, -2, -1).evaluate()

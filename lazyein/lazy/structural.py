"""Operations that go through a node's hooks, and so keep its structure: indexing, products and changes of shape."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lazyein._options import current_options
from lazyein.formula.expr import Read, Var
from lazyein.lazy.base import LazyTensor
from lazyein.lazy.formula import derive
from lazyein.lazy.index import IndexLazyTensor, checked_key, is_inspectable
from lazyein.lazy.matmul import MatmulLazyTensor, check_product
from lazyein.lazy.node import common_device
from lazyein.lazy.non_lazy import lazify
from lazyein.runtime.memory import budget_for, over_budget
from lazyein.tracing.operands import from_numpy


def getitem(base: Any, key: Any) -> LazyTensor:
    base = lazify(base)
    items = checked_key(base.shape, key)
    vectors = [item for item in items if is_inspectable(item) and item.ndim == 1]
    if len(vectors) > 1 or any(not (type(i) in (int, slice) or any(i is v for v in vectors)) for i in items):
        return IndexLazyTensor(base, *items)
    keys = [_own_axis_key(item, size, base.device) for item, size in zip(items, base.shape, strict=True)]
    result = base._passing_on(base._getitem(*keys))
    for axis in reversed([axis for axis, item in enumerate(items) if type(item) is int]):
        result = result.squeeze(axis)
    return result


def _own_axis_key(item: Any, size: int, device: torch.device) -> Any:
    if isinstance(item, Tensor):
        item = item.to(device, torch.int64)
        return item % size if item.numel() and item.min() < 0 else item
    return slice(item, item + 1, 1) if isinstance(item, int) else item


def matmul(left: Any, right: Any) -> Any:
    """Lazy if both sides are, and otherwise computed at once."""
    left, right = (from_numpy(side) if isinstance(side, np.ndarray) else side for side in (left, right))
    if not all(isinstance(side, Tensor | LazyTensor) for side in (left, right)):
        raise TypeError(f"cannot multiply a {type(left).__name__} by a {type(right).__name__} with @.")
    shape = check_product(left, right)
    if isinstance(left, LazyTensor) and isinstance(right, LazyTensor):
        product = MatmulLazyTensor(left if left.ndim > 1 else left[None], right if right.ndim > 1 else right[:, None])
        return product.reshape(shape)
    device = common_device([left, right]) or left.device
    needed, budget = math.prod(shape) * left.dtype.itemsize, budget_for(current_options(), device)
    if needed > budget:
        raise over_budget(f"a product of shape {shape}", needed, budget)
    lazy = left if isinstance(left, LazyTensor) else right
    lazy._check_fresh()
    if lazy.ndim == 1:
        return product_by_formula(left, right)
    if lazy is left:
        return left._matmul(right) if right.ndim > 1 else left._matmul(right[:, None]).squeeze(-1)
    return right._t_matmul(left.mT).mT if left.ndim > 1 else right._t_matmul(left[:, None]).squeeze(-1)


def product_by_formula(left: Any, right: Any) -> Tensor:
    return derive(torch.matmul, left, right).evaluate()


def rearrange(function: Callable[..., Any], base: LazyTensor, *args: Any, **kwargs: Any) -> LazyTensor:
    """A change of shape, made by the node's own hooks if it leaves the matrix whole."""
    plain = derive(function, base, *args, **kwargs)
    read, axes = plain._array.body, list(plain._array.binds)
    if not isinstance(read, Read) or not all(
        isinstance(i, Var) or n == 1 for i, n in zip(read.args, base.shape, strict=True)
    ):
        return plain
    # Where each of the node's axes went. One of size 1 is in no formula, and is None here.
    places = [axes.index(index) if isinstance(index, Var) else None for index in read.args]
    count = len(axes)

    def is_at(targets: list[int | None]) -> bool:
        return all(place in (None, target) for place, target in zip(places, targets, strict=True))

    own = list(range(base.ndim))
    if plain.shape == base.shape and is_at([*own]):
        return base
    if min(base.ndim, count) < 2:
        return plain
    if plain.shape == (*base.batch_shape, *base.matrix_shape[::-1]) and is_at([*own[:-2], *own[:-3:-1]]):
        return base._passing_on(base._transpose_nonbatch())
    if (
        plain.matrix_shape != base.matrix_shape
        or places[-2] not in (None, count - 2)
        or places[-1] not in (None, count - 1)
    ):
        return plain
    if count >= base.ndim and is_at([axis + count - base.ndim for axis in own]):
        return base._passing_on(base._expand_batch(plain.batch_shape))
    if plain.numel() != base.numel() or not base.numel():
        return plain
    for dim in own[:-2]:
        if count == base.ndim - 1 and plain.shape == base.shape[:dim] + base.shape[dim + 1 :]:
            if is_at([axis - (axis > dim) for axis in own]):
                return base._passing_on(base._squeeze_batch(dim))
    if count == base.ndim:
        units = iter(axis for axis in own[:-2] if places[axis] is None)
        return base._passing_on(
            base._permute_batch(*(places.index(p) if p in places else next(units) for p in own[:-2]))
        )
    return plain

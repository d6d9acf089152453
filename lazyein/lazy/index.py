"""Selected entries of another lazy tensor."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lazyein._torch import is_wrapped
from lazyein.dag.devices import indices_on, read_back
from lazyein.dag.dispatch import operation
from lazyein.dag.products import Route, ThroughParts
from lazyein.formula.expr import HALF_TYPES
from lazyein.lazy.base import Key, LazyTensor
from lazyein.lazy.formula import ExpressionLazyTensor, lower_call
from lazyein.lazy.non_lazy import lazify, value_of
from lazyein.shapes.fakes import is_recorded
from lazyein.shapes.sizes import example, greatest, is_symbolic, least
from lazyein.tracing.keys import check_range, plain_key
from lazyein.tracing.rules.indexing import items_by_axis


class IndexLazyTensor(ThroughParts, ExpressionLazyTensor):
    """`base[indices]`, with torch's meaning. Only the selected entries of `base` are computed."""

    _fields = ("base", "*indices")

    def __init__(self, base: LazyTensor | Tensor, *indices: Any) -> None:
        self.base = lazify(base)
        self.indices = tuple(indices_on(self.base.device, checked_key(self.base.shape, indices)))
        super().__init__(*lower_call(operator.getitem, self.base, self.indices))
        self._is_portable = self.base._is_portable and all(x._is_portable for x in self._children())
        if (route := self.base._route) and self._is_submatrix() and self.dtype not in HALF_TYPES:
            operations = route.operations + sum(self.matrix_shape) + sum(self.base.matrix_shape)
            entries = least(math.prod(self.matrix_shape), math.prod(self.base.matrix_shape))
            if route.is_hidden if is_symbolic(entries) else example(operations) < entries:
                workspace = route.workspace + sum(self.base.matrix_shape) + 4 * greatest(*self.matrix_shape)
                self._route = Route(operations, workspace, is_hidden=True)

    def _is_submatrix(self) -> bool:
        """Whether it takes some rows and, independently, some columns of each matrix."""
        if not self.ndim == self.base.ndim == len(self.indices) or self.batch_shape != self.base.batch_shape:
            return False
        *batch, rows, cols = (None if isinstance(i, slice) else getattr(i, "shape", ()) for i in self.indices)
        height, width = self.matrix_shape
        layouts: list[Any] = [(None, None), ((height,), None), (None, (width,))]
        layouts += [((height, 1), (width,)), ((height, 1), (1, width))]
        return all(item is None for item in batch) and (rows, cols) in layouts

    def _product(self, rhs: Tensor) -> Tensor:
        return self._through(self.base._matmul, rhs, -1, -2)

    def _t_product(self, rhs: Tensor) -> Tensor:
        return self._through(self.base._t_matmul, rhs, -2, -1)

    def _through(self, multiply: Callable[[Tensor], Tensor], rhs: Tensor, inner: int, outer: int) -> Tensor:
        """A[p][:, q] v = (A w)[p], where each row of v is added to w at its place in q."""
        spread = rhs.new_zeros(*rhs.shape[:-2], self.base.shape[inner], rhs.shape[-1])
        return multiply(spread.index_add(-2, self._places(inner), rhs)).index_select(-2, self._places(outer))

    def _places(self, axis: int) -> Tensor:
        item, size = self.indices[axis], self.base.shape[axis]
        if isinstance(item, slice):
            return torch.arange(item.start, item.stop, item.step, device=self.device)
        places = value_of(lazify(item)).flatten().to(self.device, torch.int64)
        if is_inspectable(places):
            _check_extremes(places, self.ndim + axis, size)
        return torch.where(places < 0, places + size, places)


def checked_key(shape: Sequence[int], key: Any) -> list[Any]:
    """A plain key whose index tensors are in range. Lazy ones are checked when they are evaluated."""
    items = plain_key(shape, key)
    for axis, item in items_by_axis(items):
        if is_inspectable(item) and item.numel():
            _check_extremes(item, axis, shape[axis])
    return items


def _check_extremes(places: Tensor, axis: int, size: int) -> None:
    low, high = read_back(torch.stack(torch.aminmax(places)))
    check_range(low, high, axis, size)


def is_inspectable(item: Any) -> bool:
    """Whether it is a tensor whose values Python can read."""
    return isinstance(item, Tensor) and not (item.is_meta or is_recorded() or is_wrapped(item))


@operation("_getitem")
def select_along_axes(base: LazyTensor, *keys: Key) -> LazyTensor:
    """The default `_getitem`. Index tensors apply one at a time, since together torch would pair them up."""
    everything = [slice(None)] * len(keys)
    result = base
    if any(isinstance(key, slice) and key != slice(0, size, 1) for key, size in zip(keys, base.shape, strict=True)):
        result = IndexLazyTensor(base, *(key if isinstance(key, slice) else slice(None) for key in keys))
    for axis, key in enumerate(keys):
        if isinstance(key, Tensor):
            result = IndexLazyTensor(result, *everything[:axis], key)
    return result

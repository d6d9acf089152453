"""A node with its batch axes expanded or squeezed, when it has a product of its own but no rule for that."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor

from lazyein.dag.dispatch import operation
from lazyein.dag.keys import count_of, own_batch, whole
from lazyein.dag.products import Route, ThroughParts, is_hidden
from lazyein.lazy.base import Key, LazyTensor
from lazyein.lazy.formula import ExpressionLazyTensor, derive, lower_call
from lazyein.tracing.arrays import broadcast_shapes


class RebatchedLazyTensor(ThroughParts, ExpressionLazyTensor):
    """`base` without its axis `dropped`, of size 1 and counted from the end, or else expanded to `batch_shape`."""

    _fields = ("base", "batch_shape", "_dropped")

    def __init__(self, base: LazyTensor, batch_shape: Sequence[int] = (), dropped: int | None = None) -> None:
        if dropped is None:
            super().__init__(*lower_call(Tensor.expand, base, (*batch_shape, *base.matrix_shape)))
        else:
            super().__init__(*lower_call(Tensor.squeeze, base, dropped))
        self.base, self._dropped, self._route = base, dropped, base._route

    def _route_for(self, transposed: bool = False) -> Route | None:
        return None if self._is_tangled else self.base._route_for(transposed)

    def _product(self, rhs: Tensor) -> Tensor:
        return self._through(self.base._matmul, rhs)

    def _t_product(self, rhs: Tensor) -> Tensor:
        return self._through(self.base._t_matmul, rhs)

    def _getitem(self, *keys: Key) -> LazyTensor:
        *batch, rows, cols = keys
        if self._is_tangled:
            return super()._getitem(*keys)
        if self._dropped is None:
            part = self.base._getitem(*own_batch(self.base.batch_shape, batch, whole(1)), rows, cols)
            return part.expand([count_of(key) for key in keys])
        batch.insert(self.base.ndim + self._dropped, whole(1))
        return self.base._getitem(*batch, rows, cols).squeeze(self._dropped)

    def _through(self, multiply: Callable[[Tensor], Tensor], rhs: Tensor) -> Tensor:
        batch = broadcast_shapes(self.batch_shape, rhs.shape[:-2])
        if self._dropped is None:
            return multiply(rhs).expand(*batch, -1, -1).contiguous()
        return multiply(rhs.expand(*batch, -1, -1).unsqueeze(self._dropped)).squeeze(self._dropped)


@operation("_expand_batch")
def expand_batch(base: LazyTensor, batch_shape: Sequence[int]) -> LazyTensor:
    if is_hidden(base._route_for()):
        return RebatchedLazyTensor(base, batch_shape)
    return derive(Tensor.expand, base, (*batch_shape, *base.matrix_shape))


@operation("_squeeze_batch")
def squeeze_batch(base: LazyTensor, dim: int) -> LazyTensor:
    if is_hidden(base._route_for()):
        return RebatchedLazyTensor(base, dropped=dim - base.ndim)
    return derive(Tensor.squeeze, base, dim)

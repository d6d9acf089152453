"""A matrix with its rows or its columns scaled."""

from __future__ import annotations

import operator

from torch import Tensor

from lazyein.dag.products import route_of
from lazyein.lazy.base import LazyTensor
from lazyein.lazy.formula import ExpressionLazyTensor, lower_call
from lazyein.lazy.non_lazy import value_of
from lazyein.shapes.sizes import greatest


class RescaledLazyTensor(ExpressionLazyTensor):
    """`base * weights`, of one dtype, where the weights are one row or one column."""

    def __init__(self, base: LazyTensor, weights: LazyTensor) -> None:
        self.base, self.weights = base, weights if weights.ndim > 1 else weights[None]
        super().__init__(*lower_call(operator.mul, self.base, self.weights))
        route = route_of(base)
        self._route = route._replace(workspace=route.workspace + 2 * greatest(*self.matrix_shape))

    def _has_own_product(self) -> bool:
        return not self._is_tangled

    def _matmul(self, rhs: Tensor) -> Tensor:
        if self._is_tangled:
            return super()._matmul(rhs)
        weights = value_of(self.weights)
        return self.base._matmul(weights.mT * rhs) if weights.shape[-2] == 1 else weights * self.base._matmul(rhs)

    def _t_matmul(self, rhs: Tensor) -> Tensor:
        return super()._t_matmul(rhs) if self._is_tangled else self._transpose_nonbatch()._matmul(rhs)

    def _transpose_nonbatch(self) -> LazyTensor:
        return super()._transpose_nonbatch() if self._is_tangled else RescaledLazyTensor(self.base.mT, self.weights.mT)

"""A matrix with its rows or its columns scaled."""

from __future__ import annotations

import operator

from torch import Tensor

from lazyein.dag.products import ThroughParts, route_of
from lazyein.lazy.base import LazyTensor
from lazyein.lazy.formula import ExpressionLazyTensor, lower_call
from lazyein.lazy.non_lazy import value_of
from lazyein.shapes.sizes import greatest


class RescaledLazyTensor(ThroughParts, ExpressionLazyTensor):
    """`base * weights`, of one dtype, where the weights are one row or one column."""

    _fields = ("base", "weights")

    def __init__(self, base: LazyTensor, weights: LazyTensor) -> None:
        self.base, self.weights = base, weights if weights.ndim > 1 else weights[None]
        super().__init__(*lower_call(operator.mul, self.base, self.weights))
        route = route_of(base)
        self._route = route._replace(workspace=route.workspace + 2 * greatest(*self.matrix_shape))

    def _product(self, rhs: Tensor) -> Tensor:
        weights = value_of(self.weights)
        return self.base._matmul(weights.mT * rhs) if weights.shape[-2] == 1 else weights * self.base._matmul(rhs)

    def _transpose_nonbatch(self) -> LazyTensor:
        return super()._transpose_nonbatch() if self._is_tangled else RescaledLazyTensor(self.base.mT, self.weights.mT)

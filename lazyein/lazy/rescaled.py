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
    """`base * weights`, or `base / weights`, of one dtype, where the weights are one row or one column."""

    _fields = ("base", "weights", "divides")
    divides = False  # as in pickles from before it was a field

    def __init__(self, base: LazyTensor, weights: LazyTensor, divides: bool = False) -> None:
        self.base, self.weights, self.divides = base, weights if weights.ndim > 1 else weights[None], divides
        super().__init__(*lower_call(operator.truediv if divides else operator.mul, self.base, self.weights))
        route = route_of(base)
        self._route = route._replace(workspace=route.workspace + 2 * greatest(*self.matrix_shape))

    def _product(self, rhs: Tensor) -> Tensor:
        weights, scaled = value_of(self.weights), operator.truediv if self.divides else operator.mul
        if weights.shape[-2] == 1:
            return self.base._matmul(scaled(rhs, weights.mT))
        return scaled(self.base._matmul(rhs), weights)

    def _transpose_nonbatch(self) -> LazyTensor:
        if self._is_tangled:
            return super()._transpose_nonbatch()
        return RescaledLazyTensor(self.base.mT, self.weights.mT, self.divides)

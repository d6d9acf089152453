"""Complex matrices that multiply by the route of a real one, or of their conjugate."""

from __future__ import annotations

import torch
from torch import Tensor

from lazyein.dag.products import ThroughParts, route_of
from lazyein.lazy.base import LazyTensor
from lazyein.lazy.formula import ExpressionLazyTensor, lower_call
from lazyein.shapes.sizes import greatest


class ComplexifiedLazyTensor(ThroughParts, ExpressionLazyTensor):
    """A real `base` in the complex dtype of its precision. A (a + b i) = A a + (A b) i."""

    _fields = ("base",)

    def __init__(self, base: LazyTensor) -> None:
        super().__init__(*lower_call(Tensor.to, base, base.dtype.to_complex()))
        self.base, route = base, route_of(base)
        self._route = route._replace(workspace=route.workspace + 2 * greatest(*self.matrix_shape))

    def _product(self, rhs: Tensor) -> Tensor:
        return _joined(self.base._matmul(_parts(rhs)))

    def _t_product(self, rhs: Tensor) -> Tensor:
        return _joined(self.base._t_matmul(_parts(rhs)))


class ConjugateLazyTensor(ThroughParts, ExpressionLazyTensor):
    """`base.conj()`. Ā v is the conjugate of A v̄."""

    _fields = ("base",)

    def __init__(self, base: LazyTensor) -> None:
        super().__init__(*lower_call(Tensor.conj, base))
        self.base, route = base, route_of(base)
        self._route = route._replace(workspace=route.workspace + 2 * greatest(*self.matrix_shape))

    def _product(self, rhs: Tensor) -> Tensor:
        return self.base._matmul(rhs.conj().resolve_conj()).conj().resolve_conj()

    def _t_product(self, rhs: Tensor) -> Tensor:
        return self.base._t_matmul(rhs.conj().resolve_conj()).conj().resolve_conj()


def _parts(columns: Tensor) -> Tensor:
    return torch.cat([columns.real, columns.imag], -1)


def _joined(parts: Tensor) -> Tensor:
    count = parts.shape[-1] // 2
    return torch.complex(parts[..., :count], parts[..., count:])

"""A sum, scaling or product in a wider dtype."""

from __future__ import annotations

import torch
from torch import Tensor

from lazyein.dag.products import ThroughParts
from lazyein.formula.expr import is_inexact
from lazyein.lazy.base import LazyTensor
from lazyein.lazy.composite import Composite
from lazyein.lazy.formula import ExpressionLazyTensor, lower_call


class WidenedLazyTensor(ThroughParts, ExpressionLazyTensor):
    """`base.to(dtype)`. Its entries are rounded as those of `base` are, and its products keep the structure."""

    _fields = ("base", "dtype")

    def __init__(self, base: Composite, dtype: torch.dtype) -> None:
        super().__init__(*lower_call(Tensor.to, base, dtype))
        self.base, self._route = base, base._route

    def _of_wide_parts(self) -> LazyTensor:
        return self.base._rebuilt(lambda part, _: part.to(self.dtype))

    def _product(self, rhs: Tensor) -> Tensor:
        return self._of_wide_parts()._matmul(rhs)

    def _t_product(self, rhs: Tensor) -> Tensor:
        return self._of_wide_parts()._t_matmul(rhs)


def is_widening(old: torch.dtype, new: torch.dtype) -> bool:
    """Whether arithmetic in `new` gives what it would in `old`, but for rounding. Short integers wrap around."""
    if old == torch.int64:
        return new in (torch.float32, torch.float64, torch.complex64, torch.complex128)
    return is_inexact(old) and torch.promote_types(old, new) == new

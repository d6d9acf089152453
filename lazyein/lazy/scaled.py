"""A matrix times a number."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lazyein.errors import ShapeError
from lazyein.formula.expr import NUMBERS, working_type
from lazyein.lazy.base import Key, LazyTensor
from lazyein.lazy.combination import LinearCombination
from lazyein.lazy.composite import Change, submatrix
from lazyein.lazy.diag import DiagLazyTensor
from lazyein.lazy.formula import lower_call
from lazyein.lazy.non_lazy import lazify, value_of
from lazyein.shapes.sizes import greatest


class ScaledLazyTensor(LinearCombination):
    """`base * factor`, or `base / factor`, where the factor is one number for each matrix.

    The factor is a Python number, or is 0-d or of shape (*batch, 1, 1). `base` has the dtype of the result.
    """

    _fields = ("base", "factor", "divides")

    def __init__(self, base: LazyTensor | Tensor, factor: Any, divides: bool = False) -> None:
        self.base, self.divides = lazify(base), divides
        self.factor: Any = factor if isinstance(factor, NUMBERS) else lazify(factor)
        if self.base.ndim < 2 or not is_scale(self.factor):
            raise ShapeError("a scaling takes a matrix, and a factor that is 0-d or of shape (*batch, 1, 1).")
        array, operands = self._scaling(self.base)
        if array.dtype != self.base.dtype:
            self.base = self.base.to(array.dtype)
            array, operands = self._scaling(self.base)
        super().__init__(array, operands)
        route = self.base._route
        self._route = route and route._replace(workspace=route.workspace + greatest(*self.matrix_shape))

    def _scaling(self, base: LazyTensor) -> tuple[Any, list[Any]]:
        if self._negates():
            return lower_call(operator.neg, base)  # unlike a product with -1, this keeps a complex infinity
        return lower_call(operator.truediv if self.divides else operator.mul, base, self.factor)

    def _negates(self) -> bool:
        return type(self.factor) is int and self.factor == -1 and not self.divides and self.base.dtype != torch.bool

    @property
    def scale(self) -> Tensor:
        """What `base` is multiplied by, in its dtype."""
        return self._applied_to(torch.ones((), dtype=self.dtype, device=self.device)).to(self.dtype)

    def _applied_to(self, value: Any) -> Any:
        if isinstance(self.factor, NUMBERS) and not (self.divides and self.factor == 0):  # which Python refuses
            return self._operation(value, self.factor)
        factor = value_of(self.factor) if isinstance(self.factor, LazyTensor) else torch.tensor(self.factor)
        return self._operation(value, factor.to(self.device, working_type(self.dtype)))

    def _operation(self, value: Any, factor: Any) -> Any:
        return value / factor if self.divides else value * factor

    def _rebuilt(self, change: Change) -> LazyTensor:
        factor = self.factor
        if isinstance(factor, LazyTensor) and factor.ndim:
            factor = change(factor, 2)
        return ScaledLazyTensor(change(self.base, 2), factor, self.divides)

    def _cast(self, dtype: torch.dtype) -> LazyTensor | None:
        is_diagonal = isinstance(self.base, DiagLazyTensor) and self.numel()  # as in a float32 `noise * le.eye(n)`
        return DiagLazyTensor(self._diagonal().to(dtype)) if is_diagonal else None

    def _summands(self) -> Sequence[LazyTensor]:
        return (self.base,)

    def _transposed(self) -> LazyTensor:
        return ScaledLazyTensor(self.base._transpose_nonbatch(), self.factor, self.divides)

    def _submatrix(self, rows: Key, cols: Key) -> LazyTensor:
        return ScaledLazyTensor(submatrix(self.base, rows, cols), self.factor, self.divides)

    def _main_diagonal(self) -> LazyTensor:
        factor = self.factor
        if isinstance(factor, LazyTensor) and factor.ndim:
            factor = factor.squeeze(-1)
        diagonal = self.base._diagonal()
        return -diagonal if self._negates() else self._operation(diagonal, factor)


def is_scale(factor: Any) -> bool:
    """Whether a number or an array, broadcast against matrices, is constant within each."""
    return isinstance(factor, NUMBERS) or not factor.ndim or tuple(factor.shape[-2:]) == (1, 1)

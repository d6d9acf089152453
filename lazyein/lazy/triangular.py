"""Triangular matrices."""

from __future__ import annotations

import torch
from torch import Tensor

from lazyein.dag.products import Route
from lazyein.errors import ShapeError
from lazyein.formula.expr import HALF_TYPES
from lazyein.lazy.base import Key, LazyTensor
from lazyein.lazy.composite import Change, Composite, submatrix
from lazyein.lazy.formula import ExpressionLazyTensor, lower_call
from lazyein.lazy.non_lazy import lazify, value_of
from lazyein.lazy.toeplitz import ToeplitzLazyTensor
from lazyein.shapes.sizes import is_symbolic

# A stored triangle multiplies in panels of this many rows: enough for BLAS, while the masked corner stays in cache.
PANEL = 256


class TriangularLazyTensor(ExpressionLazyTensor, Composite):
    """The upper or lower triangle of a square `base`, its diagonal included. The rest of `base` is never used."""

    _fields = ("base", "upper")
    _copies_entries = True

    def __init__(self, base: LazyTensor | Tensor, upper: bool = False) -> None:
        self.base, self.upper = lazify(base), upper
        if self.base.ndim < 2 or self.base.shape[-2] != self.base.shape[-1]:
            raise ShapeError(f"a triangular matrix must be square, not of shape {tuple(self.base.shape)}.")
        super().__init__(*lower_call(torch.triu if upper else torch.tril, self.base))
        size = self.shape[-1]
        # Any other base multiplies by the formula, in which the planner skips what the mask discards.
        if isinstance(self.base, ToeplitzLazyTensor):
            self._route = self.base._route
        elif self.base._is_stored and not is_symbolic(size) and size and self.dtype not in HALF_TYPES:
            self._route = Route(size * size // 2, size + min(size, PANEL) ** 2, is_hidden=False)

    def _product(self, rhs: Tensor) -> Tensor:
        if isinstance(self.base, ToeplitzLazyTensor):
            return self.base._triangle(self.upper)._matmul(rhs)
        matrix, size, panels = value_of(self.base), self.shape[-1], []
        for start, rows in zip(range(0, size, PANEL), matrix.split(PANEL, -2), strict=True):
            corner = slice(start, start + PANEL)
            rest = slice(corner.stop, size) if self.upper else slice(0, start)
            triangle = rows[..., corner].triu() if self.upper else rows[..., corner].tril()
            panels.append(triangle @ rhs[..., corner, :] + rows[..., rest] @ rhs[..., rest, :])
        return torch.cat(panels, -2)

    def _rebuilt(self, change: Change) -> LazyTensor:
        return TriangularLazyTensor(change(self.base, 2), self.upper)

    def _transposed(self) -> LazyTensor:
        return TriangularLazyTensor(self.base._transpose_nonbatch(), not self.upper)

    def _submatrix(self, rows: Key, cols: Key) -> LazyTensor | None:
        if not (isinstance(rows, slice) and isinstance(cols, slice)):
            return None
        if rows == cols:
            return TriangularLazyTensor(submatrix(self.base, rows, cols), self.upper)
        is_inside = rows.stop <= cols.start + 1 if self.upper else cols.stop <= rows.start + 1
        return submatrix(self.base, rows, cols) if is_inside else None

    def _main_diagonal(self) -> LazyTensor:
        return self.base._diagonal()

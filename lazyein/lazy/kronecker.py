"""Kronecker products."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from operator import mul
from typing import Any

import torch
from torch import Tensor

from lazyein.dag.keys import own_batch
from lazyein.dag.products import Route, route_of
from lazyein.formula.expr import HALF_TYPES
from lazyein.lazy.base import Key, LazyTensor
from lazyein.lazy.composite import Change, Composite, as_matrices, submatrix
from lazyein.lazy.non_lazy import NonLazyTensor, value_of
from lazyein.shapes.sizes import example, greatest
from lazyein.tracing.arrays import broadcast_shapes

# Products among the factors are merged into one list up to this length, so that repeated squaring stays small.
MAX_MERGED_FACTORS = 64
# With this many columns, two AVX2 vectors' worth, a batch of products fills BLAS's tiles without a transposed copy.
MIN_COLUMNS_IN_PLACE = 16


class KroneckerLazyTensor(Composite):
    """`factors[0] ⊗ factors[1] ⊗ ...`, for matrices of any shapes. Their batch axes broadcast."""

    _fields = ("*factors",)
    _assembles = True

    def __init__(self, *factors: LazyTensor | Tensor) -> None:
        self.factors = as_matrices(factors, "the factors of a Kronecker product")
        merged = [f for part in self.factors for f in (part.factors if type(part) is KroneckerLazyTensor else [part])]
        super().__init__(*self.factors)
        if len(merged) <= MAX_MERGED_FACTORS:
            self.factors = tuple(merged)
        operations, workspace, length = 0, 0, self.shape[-1]
        for factor in (self.factors[place] for place in self._order()) if self.numel() else ():
            route, columns = route_of(factor), length // factor.shape[-1]
            operations += route.operations * columns
            # The input and the output of each step may both be copied into another layout.
            workspace = greatest(workspace, 2 * length + columns * (route.workspace + factor.shape[-2]))
            length = columns * factor.shape[-2]
        self._route = Route(operations, workspace, is_hidden=True) if self.numel() else None

    def _size(self) -> Sequence[int]:
        batch = broadcast_shapes(*(factor.batch_shape for factor in self.factors))
        return (*batch, *(math.prod(factor.shape[axis] for factor in self.factors) for axis in (-2, -1)))

    def _get_indices(self, *indices: Any) -> Tensor:
        *batch, row, col = indices
        rows, cols = (_factor_indices(i, [f.shape[axis] for f in self.factors]) for i, axis in ((row, -2), (col, -1)))
        places = zip(self.factors, rows, cols, strict=True)
        return reduce(mul, (factor[*own_batch(factor.batch_shape, batch), i, j] for factor, i, j in places))

    def _order(self) -> list[int]:
        """The factors that shorten a vector most go first."""
        ratios = [example(factor.shape[-2]) / example(factor.shape[-1]) for factor in self.factors]
        return sorted(range(len(ratios)), key=ratios.__getitem__)

    def _product(self, rhs: Tensor) -> Tensor:
        """With the rows of `rhs` as one axis for each factor, each factor acts along its own."""
        if self.dtype in HALF_TYPES:
            return self._rebuilt(lambda factor, _: factor.float())._matmul(rhs.float()).to(self.dtype)
        sizes = [*(factor.shape[-1] for factor in self.factors), rhs.shape[-1]]
        for place in self._order():
            factor, before, after = self.factors[place], math.prod(sizes[:place]), math.prod(sizes[place + 1 :])
            rhs = _along_middle(factor, rhs.reshape(*rhs.shape[:-2], before, sizes[place], after))
            sizes[place] = factor.shape[-2]
            rhs = rhs.reshape(*rhs.shape[:-3], math.prod(sizes[:-1]), sizes[-1])
        return rhs

    def _assembled(self) -> Tensor:
        def kron(a: Tensor, b: Tensor) -> Tensor:
            return (a[..., :, None, :, None] * b[..., None, :, None, :]).flatten(-2).flatten(-3, -2)

        first, *others = map(value_of, self.factors)
        return reduce(kron, others, first) if others else first.clone()

    def _rebuilt(self, change: Change) -> LazyTensor:
        return KroneckerLazyTensor(*(change(factor, 2) for factor in self.factors))

    def _submatrix(self, rows: Key, cols: Key) -> LazyTensor | None:
        """Whole blocks are a part of the first factor, times the others."""
        first, *others = self.factors
        blocks = [_blocks(key, self.shape[axis] // first.shape[axis]) for key, axis in ((rows, -2), (cols, -1))]
        if blocks[0] is None or blocks[1] is None:
            return None
        return KroneckerLazyTensor(submatrix(first, blocks[0], blocks[1]), *others)

    def _main_diagonal(self) -> LazyTensor | None:
        if any(factor.shape[-2] != factor.shape[-1] for factor in self.factors):
            return None
        return KroneckerLazyTensor(*(factor._diagonal().unsqueeze(-2) for factor in self.factors)).squeeze(-2)


def _factor_indices(index: Any, sizes: Sequence[int]) -> list[Any]:
    """An index into the product, as one into each factor."""
    indices = []
    for size in reversed(sizes[1:]):
        indices.append(index % (size or 1))
        index = index // (size or 1)
    return [index, *reversed(indices)]


def _along_middle(factor: LazyTensor, x: Tensor) -> Tensor:
    """The factor applied along the middle one of the last three axes."""
    before, size, after = x.shape[-3:]
    if not isinstance(factor, NonLazyTensor):
        columns = x.transpose(-3, -2).reshape(*x.shape[:-3], size, before * after)
        return factor._matmul(columns).unflatten(-1, (before, after)).transpose(-3, -2)
    matrix = factor.tensor  # BLAS reads either layout in place
    if after == 1:
        return (x.squeeze(-1) @ matrix.mT).unsqueeze(-1)
    if before == 1:
        return (matrix @ x.squeeze(-3)).unsqueeze(-3)
    if matrix.ndim == 2 and example(after) >= MIN_COLUMNS_IN_PLACE and not matrix.requires_grad:
        return matrix @ x  # a gradient would be one matrix for each place on the first axis
    return torch.einsum("...ij,...bja->...bia", matrix, x)


def _blocks(key: Key, size: int) -> slice | None:
    """The blocks of this size that a key selects, if it selects whole ones."""
    if isinstance(key, slice) and key.step == 1 and key.start % size == key.stop % size == 0:
        return slice(key.start // size, key.stop // size, 1)
    return None

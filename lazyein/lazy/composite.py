"""What the nodes that are built from other lazy tensors have in common."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, ClassVar

import torch
from torch import Tensor

from lazyein.dag.keys import count_of, is_whole, own_batch, whole
from lazyein.dag.node import FREE_VISITS, MAX_DEPTH
from lazyein.dag.products import Route, ThroughParts
from lazyein.errors import ShapeError
from lazyein.lazy.base import Key, LazyTensor
from lazyein.lazy.non_lazy import lazify
from lazyein.shapes.sizes import example, least

# What a call into a node costs in Python, about 10 µs, in arithmetic operations.
OPERATIONS_PER_CALL = 10_000

# From a part, and the number of its last axes that are not batch axes, to the part that replaces it.
Change = Callable[[LazyTensor, int], LazyTensor]


class Composite(ThroughParts, LazyTensor):
    """A matrix, or a batch of them, made of lazy parts of its dtype, whose batch axes broadcast.

    A subclass says how it is rebuilt from other parts, and whatever concerns only the batch follows from that. Its
    rules may recurse: a tree that is too tangled for that is handled here, by its formula.
    """

    # Whether each entry is zero or a copy of one of a part's, so that casting the parts casts the whole.
    _copies_entries: ClassVar[bool] = False

    def _dtype(self) -> torch.dtype:
        return self._operands[0].dtype

    def _rebuilt(self, change: Change) -> LazyTensor:
        raise NotImplementedError

    def _transposed(self) -> LazyTensor:
        """By default, the same structure over the parts' transposes."""
        return self._rebuilt(lambda part, _: part._transpose_nonbatch())

    def _submatrix(self, rows: Key, cols: Key) -> LazyTensor | None:
        """These rows and columns of each matrix, if they have structure."""
        return None

    def _main_diagonal(self) -> LazyTensor | None:
        """The diagonal of each matrix, if there is a better way to it than the entry formula."""
        return None

    def _t_product(self, rhs: Tensor) -> Tensor:
        return self._transposed()._matmul(rhs)

    def _route_for(self, transposed: bool = False) -> Route | None:
        """A tangled tree is not transposed, but may still multiply in less time than its formula does."""
        if self._route is None or not self._is_tangled:
            return self._route
        work = self._route.operations + self._visits * OPERATIONS_PER_CALL
        pays = not transposed and self._depth <= MAX_DEPTH and example(work) < example(math.prod(self.matrix_shape))
        return self._route if pays else None

    def _is_left_whole(self) -> bool:
        """Whether to refer to the tree, and not to rebuild it. Copies would double at each step of `a = a + a.mT`."""
        return self._is_tangled or (self._is_associative and self._visits > FREE_VISITS)

    def _transpose_nonbatch(self) -> LazyTensor:
        return super()._transpose_nonbatch() if self._is_left_whole() else self._transposed()

    def _diagonal(self) -> LazyTensor:
        found = None if self._is_left_whole() or not self.numel() else self._main_diagonal()
        return super()._diagonal() if found is None else found.expand(*self.batch_shape, least(*self.matrix_shape))

    def _cast(self, dtype: torch.dtype) -> LazyTensor | None:
        is_exact = self._copies_entries and not self._is_left_whole()
        return self._rebuilt(lambda part, _: part.to(dtype)) if is_exact else None

    def _getitem(self, *keys: Key) -> LazyTensor:
        *batch, rows, cols = keys
        if self._is_left_whole():
            return super()._getitem(*keys)
        if not all(map(is_whole, batch, self.batch_shape)):
            shape = [count_of(key) for key in batch]
            chosen = self._rebuilt(lambda part, core: _select_batch(part, core, batch))
            return submatrix(chosen.expand(*shape, *self.matrix_shape), rows, cols)
        if all(map(is_whole, (rows, cols), self.matrix_shape)):
            return self
        found = self._submatrix(rows, cols) if count_of(rows) and count_of(cols) else None
        return super()._getitem(*keys) if found is None else found

    def _expand_batch(self, batch_shape: Sequence[int]) -> LazyTensor:
        if self._is_left_whole():
            return super()._expand_batch(batch_shape)
        return self._rebuilt(lambda part, core: part.expand(*batch_shape, *part.shape[-core:]))

    def _permute_batch(self, *dims: int) -> LazyTensor:
        def permute(part: LazyTensor, core: int) -> LazyTensor:
            padded = part.expand(*[1] * (len(dims) + core - part.ndim), *part.shape)
            return padded.permute(*dims, *range(len(dims), padded.ndim))

        return super()._permute_batch(*dims) if self._is_left_whole() else self._rebuilt(permute)

    def _squeeze_batch(self, dim: int) -> LazyTensor:
        def squeeze(part: LazyTensor, core: int) -> LazyTensor:
            own = dim - len(self.batch_shape) + part.ndim - core
            return part.squeeze(own) if own >= 0 else part

        return super()._squeeze_batch(dim) if self._is_left_whole() else self._rebuilt(squeeze)


def _select_batch(part: LazyTensor, core: int, batch: Sequence[Key]) -> LazyTensor:
    keys = own_batch(part.shape[:-core], batch, whole(1))
    return part._getitem(*keys, *map(whole, part.shape[-core:])) if keys else part


def as_matrices(values: Sequence[Any], role: str) -> tuple[LazyTensor, ...]:
    """At least one lazy matrix, all of the dtype that they promote to."""
    parts = [lazify(value) for value in values]
    if not parts or any(part.ndim < 2 for part in parts):
        raise ShapeError(f"expected one or more matrices as {role}, not shapes {[tuple(p.shape) for p in parts]}.")
    return promoted(parts)


def promoted(parts: Sequence[LazyTensor]) -> tuple[LazyTensor, ...]:
    dtype = reduce(torch.promote_types, [part.dtype for part in parts])
    return tuple(part if part.dtype == dtype else part.to(dtype) for part in parts)


def submatrix(node: LazyTensor, rows: Key, cols: Key) -> LazyTensor:
    return node._getitem(*map(whole, node.batch_shape), rows, cols)

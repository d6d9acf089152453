"""The operators of the linear_operator package, on which GPyTorch is built."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from operator import add
from typing import Any

import torch
from linear_operator import operators
from linear_operator.operators import LinearOperator
from torch import Tensor

from lazyein.dag.blueprint import Blueprint, take_apart
from lazyein.dag.linking import link
from lazyein.errors import ShapeError
from lazyein.lazy import DiagLazyTensor, KroneckerLazyTensor, LazyTensor, NonLazyTensor, ToeplitzLazyTensor
from lazyein.lazy.formula import DerivedLazyTensor


def to_lazy(value: Any) -> LazyTensor | None:
    return _convert(value) if isinstance(value, LinearOperator) else None


def _convert(operator: Any) -> LazyTensor:
    """By exact class, since a subclass may mean something else."""
    if isinstance(operator, LazyLinearOperator):
        return operator.lazy
    return _EQUIVALENTS.get(getattr(operator, "_plain_class", type(operator)), ForeignLazyTensor)(operator)


class ForeignLazyTensor(LazyTensor):
    """An operator with no equivalent here, which is used through its products."""

    def __init__(self, operator: LinearOperator) -> None:
        self.parts, self.assemble = operator.representation(), operator.representation_tree()
        self.facts = tuple(operator.shape), operator.dtype
        super().__init__(*self.parts)

    def _size(self) -> Sequence[int]:
        return self.facts[0]

    def _dtype(self) -> torch.dtype:
        return self.facts[1]

    def _matmul(self, rhs: Tensor) -> Tensor:
        return self.assemble(*self.parts) @ rhs

    def _t_matmul(self, rhs: Tensor) -> Tensor:
        return self.assemble(*self.parts).mT @ rhs


def from_lazy(lazy: LazyTensor) -> LazyLinearOperator:
    if lazy.ndim < 2:
        raise ShapeError(f"a linear operator needs two axes, and this has shape {tuple(lazy.shape)}.")
    lazy._check_fresh()
    if lazy._map_tensors(Tensor.detach).requires_grad:
        # It reads parameters that it does not hold. They must be arguments, or they would get no gradient.
        (array,), read = link([lazy])
        lazy = DerivedLazyTensor("linked", array, read)
    blueprint, tensors = take_apart(lazy)  # linear_operator copies an operator by passing its tensors in again
    tensors = tensors or [torch.empty(0, dtype=lazy.dtype, device=lazy.device)]
    return RebuildableOperator(LazyLinearOperator(*tensors, blueprint=blueprint))


class LazyLinearOperator(LinearOperator):
    """A lazy tensor, to linear_operator. That package's own solvers run on it."""

    def __init__(self, *tensors: Tensor, blueprint: Blueprint) -> None:
        super().__init__(*tensors, blueprint=blueprint)

    @property
    def lazy(self) -> LazyTensor:
        return self._kwargs["blueprint"].build(self._args)

    def _like(self, lazy: LazyTensor) -> LinearOperator:
        """The operator for a lazy tensor that was derived from this one."""
        return from_lazy(lazy)

    @property
    def dtype(self) -> torch.dtype:
        return self.lazy.dtype

    @property
    def device(self) -> torch.device:
        return self.lazy.device

    def _size(self) -> torch.Size:
        return self.lazy.shape

    def _matmul(self, rhs: Tensor) -> Tensor:
        return self.lazy @ rhs

    def _t_matmul(self, rhs: Tensor) -> Tensor:
        return self.lazy.mT @ rhs

    def _diagonal(self) -> Tensor:
        return self.lazy.diag()

    def _get_indices(self, row_index: Tensor, col_index: Tensor, *batch_indices: Tensor) -> Tensor:
        return self.lazy[*batch_indices, row_index, col_index].evaluate()

    def _getitem(self, row_index: Any, col_index: Any, *batch_indices: Any) -> LinearOperator:
        return self._like(self.lazy[*batch_indices, row_index, col_index])

    def _transpose_nonbatch(self) -> LinearOperator:
        return self._like(self.lazy.mT)

    def _expand_batch(self, batch_shape: Sequence[int]) -> LinearOperator:
        return self._like(self.lazy.expand(*batch_shape, -1, -1))

    def _permute_batch(self, *dims: int) -> LinearOperator:
        return self._like(self.lazy.permute(*dims, -2, -1))

    def _unsqueeze_batch(self, dim: int) -> LinearOperator:
        return self._like(self.lazy.unsqueeze(dim))

    def _sum_batch(self, dim: int) -> LinearOperator:
        return self._like(self.lazy.sum(dim))

    def _prod_batch(self, dim: int) -> LinearOperator:
        return self._like(self.lazy.prod(dim))

    def _mul_matrix(self, other: Any) -> LinearOperator:
        """Exact, where the default goes through low-rank roots."""
        return self._like(self.lazy * (other if isinstance(other, Tensor) else _convert(other)))

    def repeat(self, *sizes: Any) -> LinearOperator:
        counts = tuple(sizes[0] if len(sizes) == 1 and not isinstance(sizes[0], int) else sizes)
        shape = (1,) * (len(counts) - self.ndim) + tuple(self.shape)
        if counts[-2:] == (1, 1) and all(1 in pair for pair in zip(counts, shape, strict=True)):
            return self.expand(*(count * size for count, size in zip(counts, shape, strict=True)))
        lazy = self.lazy.expand(shape)
        for axis, (count, size) in enumerate(zip(counts, shape, strict=True)):
            lazy = lazy[*[slice(None)] * axis, torch.arange(count * size, device=self.device) % size]
        return self._like(lazy)

    def cpu(self) -> LinearOperator:
        return self.to("cpu")

    def cuda(self, device_id: Any = None) -> LinearOperator:
        return self.to(torch.device("cuda", device_id))

    def to(self, *args: Any, **kwargs: Any) -> LinearOperator:
        return self._like(self.lazy.to(*args, **kwargs))

    def type(self, dtype: torch.dtype) -> LinearOperator:
        return self.to(dtype)

    def to_dense(self) -> Tensor:
        return self.lazy.evaluate()


class RebuildableOperator(LazyLinearOperator):
    """The same, with that operator as its only argument.

    linear_operator repeats a batch by repeating each argument and calling the class again. The tensors of a formula do
    not have its batch axes, so they must not be the arguments.
    """

    def __init__(self, operator: LazyLinearOperator) -> None:
        LinearOperator.__init__(self, operator)

    @property
    def lazy(self) -> LazyTensor:
        return self._args[0].lazy


def _sum(operator: Any) -> LazyTensor:
    return reduce(add, map(_convert, operator.linear_ops))


def _outer_square(operator: Any) -> LazyTensor:
    root = _convert(operator.root)
    return root @ root.mT


def _diagonal(operator: Any) -> LazyTensor:
    return DiagLazyTensor(operator.diagonal())


_EQUIVALENTS: dict[type, Callable[[Any], LazyTensor]] = {
    operators.DenseLinearOperator: lambda operator: NonLazyTensor(operator.tensor),
    operators.DiagLinearOperator: _diagonal,
    operators.ConstantDiagLinearOperator: _diagonal,
    operators.IdentityLinearOperator: _diagonal,
    operators.ToeplitzLinearOperator: lambda operator: ToeplitzLazyTensor(operator.column),
    operators.KroneckerProductLinearOperator: lambda operator: KroneckerLazyTensor(*map(_convert, operator.linear_ops)),
    operators.MatmulLinearOperator: lambda op: _convert(op.left_linear_op) @ _convert(op.right_linear_op),
    operators.RootLinearOperator: _outer_square,
    operators.LowRankRootLinearOperator: _outer_square,
    operators.ConstantMulLinearOperator: lambda op: _convert(op.base_linear_op) * op.expanded_constant,
    operators.SumLinearOperator: _sum,
    operators.PsdSumLinearOperator: _sum,
    operators.AddedDiagLinearOperator: _sum,
    operators.LowRankRootAddedDiagLinearOperator: _sum,
    operators.KroneckerProductAddedDiagLinearOperator: _sum,
}

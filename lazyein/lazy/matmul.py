"""The product of two lazy matrices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from lazyein.dag.keys import count_of, whole
from lazyein.dag.products import Route, route_of
from lazyein.errors import ShapeError
from lazyein.formula.chains import MAX_FACTORS
from lazyein.formula.expr import Array
from lazyein.lazy.base import Key, LazyTensor
from lazyein.lazy.composite import Change, Composite, submatrix
from lazyein.lazy.formula import lower_call
from lazyein.lazy.non_lazy import lazify
from lazyein.shapes.sizes import example, greatest
from lazyein.tracing.rules.products import product_shape


class MatmulLazyTensor(Composite):
    """`left @ right`. Their batch axes broadcast."""

    _fields = ("left", "right")
    _is_associative = True

    def __init__(self, left: LazyTensor | Tensor, right: LazyTensor | Tensor) -> None:
        self.left, self.right = lazify(left), lazify(right)
        if min(self.left.ndim, self.right.ndim) < 2:
            raise ShapeError(f"both factors must be matrices, not of shapes {self.left.shape} and {self.right.shape}.")
        self._shape = check_product(self.left, self.right)
        super().__init__(self.left, self.right)
        first, second = route_of(self.left), route_of(self.right)
        held = [
            route.workspace + (0 if isinstance(factor, MatmulLazyTensor) else greatest(*factor.matrix_shape))
            for route, factor in ((first, self.left), (second, self.right))
        ]
        workspace = greatest(*held, self.left.shape[-1])
        self._route = Route(first.operations + second.operations, workspace, first.is_hidden or second.is_hidden)

    def _size(self) -> Sequence[int]:
        return self._shape

    def _formula(self) -> tuple[Array, Sequence[Any]]:
        return lower_call(torch.matmul, self.left, self.right)

    def _chain(self) -> list[LazyTensor]:
        """The factors of this product and of the products within it, from left to right."""
        factors: list[LazyTensor] = []
        pending: list[LazyTensor] = [self]
        while pending:
            node = pending.pop()
            if isinstance(node, MatmulLazyTensor):
                pending += [node.right, node.left]
            else:
                factors.append(node)
        return factors

    def _regrouped(self, factors: Sequence[LazyTensor], reverse: bool = False) -> LazyTensor:
        """A product that is grouped as this one is, or as its mirror image, with these factors in place of its own."""
        supply = iter(factors)
        done: list[LazyTensor] = []
        pending: list[LazyTensor | None] = [self]
        while pending:
            node = pending.pop()
            if node is None:
                done[-2:] = [MatmulLazyTensor(*(done[:-3:-1] if reverse else done[-2:]))]
            elif isinstance(node, MatmulLazyTensor):
                pending += [None, node.right, node.left]
            else:
                done.append(next(supply))
        return done[0]

    def _product(self, rhs: Tensor) -> Tensor:
        chain = self._chain()
        if _has_better_order(chain, rhs.shape[-1]):
            return self._by_formula(rhs)
        return reduce(lambda result, factor: factor._matmul(result), reversed(chain), rhs)

    def _rebuilt(self, change: Change) -> LazyTensor:
        return self._regrouped([change(factor, 2) for factor in self._chain()])

    def _transposed(self) -> LazyTensor:
        return self._regrouped([factor._transpose_nonbatch() for factor in self._chain()], reverse=True)

    def _submatrix(self, rows: Key, cols: Key) -> LazyTensor | None:
        if example(count_of(rows) * count_of(cols)) > example(math.prod(self.matrix_shape)):
            return None  # the whole product is less work than its repeated parts
        first, *middle, last = self._chain()
        first, last = submatrix(first, rows, whole(first.shape[-1])), submatrix(last, whole(last.shape[-2]), cols)
        return self._regrouped([first, *middle, last])


def _has_better_order(chain: Sequence[LazyTensor], columns: int) -> bool:
    """Whether to leave the order to the planner, because going from right to left may not be the cheapest.

    Any other order multiplies two factors out first. That can pay only if the result has fewer columns than the
    right-hand side, and only for factors whose formula is their fastest product.
    """
    is_visible = not any(route_of(factor).is_hidden for factor in chain)
    outer = min(map(example, [chain[0].shape[-2], *(factor.shape[-1] for factor in chain[1:])]))
    return is_visible and example(columns) > outer and len(chain) <= MAX_FACTORS


def check_product(left: Any, right: Any) -> tuple[int, ...]:
    """The shape of `left @ right`, if torch would allow that product."""
    shape = product_shape(left.shape, right.shape)
    if left.dtype != right.dtype or left.dtype == torch.bool:
        raise RuntimeError(f"cannot multiply {left.dtype} by {right.dtype}. Give both one numeric dtype with .to().")
    return shape

"""The product of any nest of sums and scalings."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import add
from typing import Any

import torch
from torch import Tensor

from lazyein.dag.node import walk
from lazyein.dag.products import Route, route_of
from lazyein.formula.expr import HALF_TYPES, NUMBERS, Array, is_inexact
from lazyein.lazy.base import LazyTensor
from lazyein.lazy.composite import Composite
from lazyein.lazy.formula import ExpressionLazyTensor
from lazyein.shapes.sizes import is_known

# Terms with no product of their own share a kernel, this many at most: compile time grows faster than its length.
MAX_FUSED_TERMS = 64


class LinearCombination(ExpressionLazyTensor, Composite):
    """A weighted sum of matrices. Its entries follow the order in which it was written, and its product need not."""

    def __init__(self, array: Array, operands: Sequence[Any]) -> None:
        super().__init__(array, operands)
        counts = (term._term_count if isinstance(term, LinearCombination) else 1 for term in self._summands())
        self._term_count: int = min(sum(counts), MAX_FUSED_TERMS + 1)

    def _summands(self) -> Sequence[LazyTensor]:
        raise NotImplementedError

    def _applied_to(self, value: Any) -> Any:
        """A number or a tensor times the weight that this node gives its summands."""
        return value

    def _is_expanded(self) -> bool:
        """Whether the summands multiply separately, and not as one formula."""
        return self._route is not None or self._term_count > MAX_FUSED_TERMS

    def _route_for(self, transposed: bool = False) -> Route | None:
        """The sums and scalings may be tangled, since their expansion does not recurse. The terms may not."""
        if self._is_expanded() and self._is_tangled:
            terms = (node for node in walk([self], _inside) if not _inside(node))
            if transposed or any(term._route and term._is_tangled for term in terms):
                return None
        return route_of(self) if self._is_expanded() else None

    def _weighted_terms(self) -> list[tuple[Any, LazyTensor]]:
        """Each term once, with its total weight, in time linear in the number of nodes."""
        weights: dict[int, Any] = {id(self): 1}
        terms: list[tuple[Any, LazyTensor]] = []
        for node in reversed(list(walk([self], _inside))):
            weight = weights[id(node)]
            if summands := _inside(node):
                weight = node._applied_to(self._as_weight(weight))
                for key in map(id, summands):
                    weights[key] = self._as_weight(weights[key]) + weight if key in weights else weight
            else:
                terms.append((weight, node))
        return terms[::-1]

    def _as_weight(self, weight: Any) -> Any:
        """Python's integers do not wrap around as torch's do, so a large one becomes a tensor first."""
        if isinstance(weight, int) and weight not in (1, -1):
            return float(weight) if is_inexact(self.dtype) else torch.tensor(weight, device=self.device).to(self.dtype)
        return weight

    def _product(self, rhs: Tensor) -> Tensor:
        """Σ wₖ (Aₖ v) over the terms with a product of their own, and (Σ wₖ Aₖ) v over the others."""
        is_half = self.dtype in HALF_TYPES
        rhs, total, plain = rhs.float() if is_half else rhs, None, []
        for weight, term in self._weighted_terms():
            term = term.float() if is_half else term
            if term._route_for():
                total = _plus(total, weight, term._matmul(rhs))
            else:
                plain.append(term if _is_one(weight) else term * weight)
        for start in range(0, len(plain), MAX_FUSED_TERMS):
            total = _plus(total, 1, reduce(add, plain[start : start + MAX_FUSED_TERMS])._by_formula(rhs))
        assert total is not None
        return total.to(self.dtype)


def _inside(node: LazyTensor) -> list[LazyTensor]:
    return list(node._summands()) if isinstance(node, LinearCombination) and node._is_expanded() else []


def _is_one(weight: Any) -> bool:
    return isinstance(weight, NUMBERS) and is_known(weight == 1)


def _plus(total: Tensor | None, weight: Any, term: Tensor) -> Tensor:
    """total + weight × term, in one pass."""
    if total is None:
        return term if _is_one(weight) else term * weight
    if isinstance(weight, Tensor):
        return torch.addcmul(total, term, weight)
    return total + term if _is_one(weight) else total + term * weight

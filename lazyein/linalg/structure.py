"""What the solvers read from a tree of lazy tensors."""

from __future__ import annotations

from functools import reduce
from operator import add
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lazyein.dag.node import MAX_DEPTH, walk
from lazyein.dag.products import carries_derivatives
from lazyein.lazy import DiagLazyTensor, FormulaLazyTensor, LazyTensor, MatmulLazyTensor, NonLazyTensor
from lazyein.lazy.base import Wrapper
from lazyein.lazy.non_lazy import value_of
from lazyein.lazy.scaled import ScaledLazyTensor
from lazyein.lazy.sum import SumLazyTensor
from lazyein.lazy.zero import ZeroLazyTensor


class Inverse(Wrapper, LazyTensor):
    """A node that stands for the inverse of `base`. Its products are solves, so a later module defines them."""

    base: LazyTensor


class Term(NamedTuple):
    """One term of a sum: a matrix, and the scales in front of it."""

    matrix: Any  # a lazy tensor, of a kind that whoever picked the term has checked
    scales: tuple[Tensor, ...] = ()

    def scale(self, value: Tensor) -> Tensor:
        """A value of at least two axes, times the scales."""
        return reduce(lambda product, scale: product * scale.to(value.dtype), self.scales, value)

    def whole(self) -> LazyTensor:
        return reduce(lambda product, scale: product * scale, self.scales, self.matrix)


def is_square(*matrices: LazyTensor) -> bool:
    return all(matrix.shape[-1] == matrix.shape[-2] for matrix in matrices)


def is_too_deep(A: LazyTensor) -> bool:
    """Whether rules must not recurse into the tree. Nested sums add no depth, since their terms come flat."""
    if A._is_tangled or A._visits <= MAX_DEPTH:
        return A._is_tangled
    depths: dict[int, int] = {}
    for node in walk([A]):
        below = max((depths[id(child)] for child in node._children()), default=0)
        depths[id(node)] = below + (not isinstance(node, SumLazyTensor))
    return depths[id(A)] > MAX_DEPTH


def terms_of(A: LazyTensor) -> list[Term]:
    """The nonzero terms that add up to `A`, through sums and scalings."""
    found, pending = [], [Term(A)]
    while pending:
        term = pending.pop()
        match term.matrix:
            case SumLazyTensor(terms=terms) if all(is_like(each, A) for each in terms):
                pending += [Term(each, term.scales) for each in reversed(terms)]
            case ScaledLazyTensor(base=base, scale=scale) if is_like(base, A):
                pending.append(Term(base, (*term.scales, scale)))
            case ZeroLazyTensor():
                pass
            case _:
                found.append(term)
    return found


def is_like(part: LazyTensor, whole: LazyTensor) -> bool:
    return part.matrix_shape == whole.matrix_shape and part.dtype == whole.dtype


def sum_of(terms: list[Term]) -> LazyTensor:
    return reduce(add, (term.whole() for term in terms))


def split_diagonal(A: LazyTensor) -> tuple[list[Term], list[Term]]:
    """The diagonal terms, and the others."""
    terms = terms_of(A)
    diagonal = [term for term in terms if isinstance(term.matrix, DiagLazyTensor)]
    return diagonal, [term for term in terms if not isinstance(term.matrix, DiagLazyTensor)]


def diagonal_column(terms: list[Term]) -> Tensor:
    """The sum of diagonal terms as a column, which has one row if it is plainly the same in all."""

    def column(term: Term) -> Tensor:
        entries = value_of(term.matrix.entries).unsqueeze(-1)
        is_repeated = entries.stride(-2) == 0 and not carries_derivatives(entries)
        return term.scale(entries[..., :1, :] if is_repeated else entries)

    return reduce(add, map(column, terms))


def diagonal_entries(A: LazyTensor) -> Tensor | None:
    """The diagonal, if the structure shows that there is nothing else."""
    diagonal, others = split_diagonal(A)
    return diagonal_column(diagonal).squeeze(-1).expand(A.shape[:-1]) if diagonal and not others else None


def is_low_rank(term: Term) -> bool:
    return isinstance(term.matrix, MatmulLazyTensor) and term.matrix.left.shape[-1] < term.matrix.shape[-1]


def with_constants_as_products(terms: list[Term]) -> list[Term]:
    """A term whose entries are all c becomes c 1 1ᵀ, which has low rank."""

    def rewritten(term: Term) -> Term:
        A = term.matrix
        if not isinstance(A, FormulaLazyTensor) or any(axis in A._array.body.free for axis in A._array.binds[-2:]):
            return term
        left, right = (torch.ones(size, 1, dtype=A.dtype, device=A.device) for size in A.matrix_shape)
        return Term(MatmulLazyTensor(left, right.mT), (*term.scales, value_of(A[..., :1, :1])))

    return list(map(rewritten, terms))


def has_cheap_entries(A: LazyTensor) -> bool:
    """Whether a diagonal or a few rows cost less than a product: not so for a node that can only multiply."""
    for node in walk([A]):
        is_wide = isinstance(node, MatmulLazyTensor) and node.left.shape[-1] >= A.shape[-1]
        if node._only_multiplies() or (is_wide and not all(isinstance(side, NonLazyTensor) for side in node._operands)):
            return False
    return True


def has_cheap_transpose(A: LazyTensor) -> bool:
    """Whether a product with the transpose costs about as much as one with `A`, and not n of them."""
    return not any(node._only_multiplies() and type(node)._t_matmul is LazyTensor._t_matmul for node in walk([A]))

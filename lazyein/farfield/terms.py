"""A function as a sum of terms L(row) · K(row, column) · R(column), so that weights and normals add no dimension.

The features that remain in a kernel K are the coordinates of the points.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import reduce
from itertools import product
from operator import add, and_
from typing import NamedTuple

import torch

from lazyein.farfield.functions import COLUMN, ROW, features_in, is_pairwise
from lazyein.formula.expr import TRUE, Apply, Const, Expr, apply, where
from lazyein.formula.walk import operands_of, postorder

# Each term is a product of its own. The second derivatives of a dipole's field take about this many.
MAX_TERMS = 24


class Term(NamedTuple):
    left: Expr
    kernel: Expr
    right: Expr

    @classmethod
    def of(cls, node: Expr) -> Term:
        one = Const(1, node.dtype)
        if len(node.free) == 1:
            return cls(node, one, one) if node.free == (ROW,) else cls(one, one, node)
        return cls(one, node, one)

    def times(self, other: Term) -> Term:
        return Term(*map(_times, self, other))

    def with_kernel(self, change: Callable[[Expr], Expr]) -> Term:
        return self._replace(kernel=change(self.kernel))

    @property
    def whole(self) -> Expr:
        return reduce(_times, self)


def separated(functions: Sequence[Expr]) -> list[list[Term]]:
    """The terms of each function.

    A first pass multiplies everything out, to find the features that stay in a kernel even so. Sums of those alone,
    such as x − y, are then left whole.
    """
    first = _Separation((), MAX_TERMS**2)
    coordinates = features_in(term.kernel for function in functions for term in first.terms(function))
    return list(map(_Separation(coordinates, MAX_TERMS).terms, functions))


class _Separation:
    def __init__(self, coordinates: Collection[Expr], max_terms: int) -> None:
        self._coordinates, self._max_terms = coordinates, max_terms
        self._known: dict[Expr, list[Term]] = {}

    def terms(self, root: Expr) -> list[Term]:
        for node in postorder([root], is_pairwise):
            if node not in self._known:
                terms = _merged(self._of(node)) if is_pairwise(node) else []
                self._known[node] = terms if 0 < len(terms) <= self._max_terms else [Term.of(node)]
        return self._known[root]

    def _is_of_coordinates(self, node: Expr) -> bool:
        return all(part in self._coordinates for part in features_in([node]) if part.free)

    def _of(self, node: Expr) -> list[Term]:
        known = self._known
        if not (isinstance(node, Apply) and node.dtype.is_floating_point):
            return [Term.of(node)]
        match node.op, node.args:
            case "mul" | "square", args if len(known[args[0]]) * len(known[args[-1]]) > self._max_terms:
                pass
            case "mul", [a, b]:
                return [first.times(second) for first, second in product(known[a], known[b])]
            case "div", [a, b]:
                (below,) = known[b] if len(known[b]) == 1 else [Term.of(b)]
                return [Term(*map(_over, term, below)) for term in known[a]]
            case "neg", [a]:
                return _negated(known[a])
            case "cast", [a] if a.dtype == torch.bool:
                return self._masked(a, [Term.of(Const(1, node.dtype))])
            case "cast", [a] if a.dtype.is_floating_point:
                return [Term(*(part.to(node.dtype) for part in term)) for term in known[a]]
            case "where", [condition, a, Const(0)]:
                return self._masked(condition, known[a])
            case "where", [condition, Const(0), a]:
                return self._masked(_negation(condition), known[a])
            case "drop_nan", [a, test]:
                test = test if self._is_of_coordinates(test) else TRUE  # any other NaN is in a factor
                return [term.with_kernel(lambda kernel: apply("drop_nan", kernel, test)) for term in known[a]]
            case _ if self._is_of_coordinates(node):
                pass
            case "add" | "sub" as op, [a, b]:
                return known[a] + (known[b] if op == "add" else _negated(known[b]))
            case "square", [a]:
                return [first.times(second) for first, second in product(known[a], repeat=2)]
            case "where", [condition, a, b]:
                return self._masked(condition, known[a]) + self._masked(_negation(condition), known[b])
            case "exp", [a]:
                return [self._exponential(a)]
        return [Term.of(node)]

    def _masked(self, condition: Expr, terms: list[Term]) -> list[Term]:
        """A part of the condition that is about one side alone goes into that side's factor."""
        parts = operands_of(condition, "bitwise_and")
        of_rows, of_columns = ([part for part in parts if part.free == (side,)] for side in (ROW, COLUMN))
        tests = [reduce(and_, each, TRUE) for each in (of_rows, [p for p in parts if len(p.free) != 1], of_columns)]
        return [Term(*(where(test, part, 0) for test, part in zip(tests, term, strict=True))) for term in terms]

    def _exponential(self, exponent: Expr) -> Term:
        """exp(f(row) + g(column) + h) = exp(f) exp(h) exp(g), for weights that are given by their logarithms."""
        terms = self._known[exponent]
        weights = [t.whole for t in terms if len(t.whole.free) == 1 and not self._is_of_coordinates(t.whole)]
        if not weights:
            return Term.of(apply("exp", exponent))
        rest = [term.whole for term in terms if term.whole not in weights]
        parts = [*weights, *([reduce(add, rest)] if rest else [])]
        return reduce(Term.times, (Term.of(apply("exp", part)) for part in parts))


def _merged(terms: list[Term]) -> list[Term]:
    kernels: dict[tuple[Expr, Expr], list[Expr]] = {}
    for left, kernel, right in terms:
        kernels.setdefault((left, right), []).append(kernel)
    return [Term(left, reduce(add, each), right) for (left, right), each in kernels.items()]


def _negated(terms: list[Term]) -> list[Term]:
    return [term.with_kernel(Expr.__neg__) for term in terms]


def _negation(condition: Expr) -> Expr:
    match condition:
        case Apply("bitwise_not", [inner]):
            return inner
        case Apply("bitwise_or", [a, b]):
            return _negation(a) & _negation(b)
    return ~condition


def _is_one(node: Expr) -> bool:
    return isinstance(node, Const) and node.value == 1


def _times(a: Expr, b: Expr) -> Expr:
    return b if _is_one(a) else a if _is_one(b) else a * b


def _over(a: Expr, b: Expr) -> Expr:
    return a if _is_one(b) else a / b

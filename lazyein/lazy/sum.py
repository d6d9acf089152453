"""A sum of matrices."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache, reduce
from operator import add

from torch import Tensor

from lazyein.dag.node import walk
from lazyein.dag.products import Route, route_of
from lazyein.errors import ShapeError
from lazyein.formula.expr import Array, Const, is_inexact, working_type
from lazyein.lazy.base import Key, LazyTensor
from lazyein.lazy.combination import LinearCombination
from lazyein.lazy.composite import Change, as_matrices, submatrix
from lazyein.lazy.scaled import ScaledLazyTensor
from lazyein.shapes.sizes import all_equal, greatest
from lazyein.tracing.arrays import axes_of, broadcast_shapes, stretched
from lazyein.tracing.operands import Operands


class SumLazyTensor(LinearCombination):
    """The sum of matrices of one shape, whose batch axes broadcast. Adding to a sum takes constant time."""

    _fields = ("*_addends",)
    _is_associative = True

    def __init__(self, *terms: LazyTensor | Tensor) -> None:
        self._addends = as_matrices(terms, "the terms of a sum")
        if not all_equal(term.matrix_shape for term in self._addends):
            raise ShapeError(f"cannot add matrices of shapes {[tuple(term.shape) for term in self._addends]}.")
        operands = Operands()
        super().__init__(_added(tuple(map(operands.read, self._addends))), operands.items)
        if any(term._route for term in self._addends):
            routes = [route_of(term) for term in self._addends]
            # The total so far, the next term's product and their sum are held at once, however long the sum is.
            held = [
                0 if isinstance(term, SumLazyTensor) else 2 * greatest(*self.matrix_shape) for term in self._addends
            ]
            self._route = Route(
                sum(route.operations for route in routes),
                greatest(*(route.workspace + extra for route, extra in zip(routes, held, strict=True))),
                any(route.is_hidden for route in routes),
            )

    @property
    def terms(self) -> tuple[LazyTensor, ...]:
        """The terms of this sum and of the sums within it, each once. One that is repeated is scaled by its count."""
        nodes = self._nest()
        counts = Counter({id(self): 1})
        for node in reversed(nodes):
            for addend in _addends_of(node):
                counts[id(addend)] += counts[id(node)]
        return tuple(self._repeated(node, counts[id(node)]) for node in nodes if not isinstance(node, SumLazyTensor))

    def _repeated(self, term: LazyTensor, count: int) -> LazyTensor:
        if count == 1:
            return term
        return ScaledLazyTensor(term, float(count) if is_inexact(self.dtype) else Const(count).value)

    def _nest(self) -> list[LazyTensor]:
        """This sum, the sums within it and their terms, innermost first."""
        return list(walk([self], _addends_of))

    def _summands(self) -> Sequence[LazyTensor]:
        return self._addends

    def _rebuilt(self, change: Change) -> LazyTensor:
        """The same nest of sums, so that the terms are added in the same order."""
        done: dict[int, LazyTensor] = {}
        for node in self._nest():
            parts = [done[id(addend)] for addend in _addends_of(node)]
            done[id(node)] = reduce(add, parts) if parts else change(node, 2)
        return done[id(self)]

    def _submatrix(self, rows: Key, cols: Key) -> LazyTensor:
        return self._rebuilt(lambda term, _: submatrix(term, rows, cols))

    def _main_diagonal(self) -> LazyTensor | None:
        return self._rebuilt(lambda term, _: term._diagonal()) if self._route else None


def _addends_of(node: LazyTensor) -> list[LazyTensor]:
    return list(node._addends) if isinstance(node, SumLazyTensor) else []


@lru_cache(maxsize=1024)
def _added(terms: tuple[Array, ...]) -> Array:
    dtype = terms[0].dtype
    wide = working_type(dtype)
    shape = broadcast_shapes(*(term.shape for term in terms))
    body = reduce(lambda a, b: (a.to(wide) + b.to(wide)).to(dtype), (stretched(term, shape).body for term in terms))
    return Array(axes_of(shape), body)

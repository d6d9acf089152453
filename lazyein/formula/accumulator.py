"""How reductions over separate blocks of one variable join. Tiles, kernel blocks and threads all merge by this."""

from __future__ import annotations

from collections.abc import Sequence

from lazyein.formula.expr import Array, Expr, Reduce, apply, where
from lazyein.formula.reductions import REDUCTIONS, running_peak, start_of


class Accumulator:
    """The running state of arrays whose bodies are reductions over the same variable.

    Attributes:
        fields: What the state holds. Evaluated over one block, each gives that block's part. A field merges from
            itself and later fields only, so updating them in order, in place, is safe.
        results: The field that holds each of the given arrays.
    """

    def __init__(self, arrays: Sequence[Array]) -> None:
        guides = {array: guide for array in arrays if (guide := _guide(array)) is not None}
        self.fields = (*(array for array in arrays if array not in guides.values()), *dict.fromkeys(guides.values()))
        self.results = tuple(self.fields.index(array) for array in arrays)
        self._guides = {self.fields.index(array): self.fields.index(guide) for array, guide in guides.items()}

    @property
    def starts(self) -> list[Expr]:
        return [start_of(_reduction(field)) for field in self.fields]

    def merge(self, old: Sequence[Expr], new: Sequence[Expr]) -> list[Expr]:
        """The state of two sets of rows together. Sums in `old` may have a wider dtype, which is kept."""
        return [self._merge(place, old, new) for place in range(len(self.fields))]

    def _merge(self, place: int, old: Sequence[Expr], new: Sequence[Expr]) -> Expr:
        kind = _reduction(self.fields[place]).kind
        first, second = old[place], new[place].to(old[place].dtype)
        guide = self._guides.get(place)
        merge = REDUCTIONS[kind].merge
        if guide is None:
            assert merge is not None
            return merge(first, second)
        if merge is None:
            a, b = old[guide], new[guide]
            is_tied = b.eq(a) | (b.ne(b) & a.ne(a))
            better = (b > a if kind == "argmax" else b < a) | (b.ne(b) & a.eq(a)) | (is_tied & (second < first))
            return where(better | first.eq(self.starts[place]), second, first)
        shift = apply("shift", self._merge(guide, old, new))
        first_scale, second_scale = (apply("exp", state[guide] - shift).to(first.dtype) for state in (old, new))
        return first * first_scale + second * second_scale


def _reduction(array: Array) -> Reduce:
    assert isinstance(array.body, Reduce)
    return array.body


def _guide(array: Array) -> Array | None:
    """The other reduction that merging this one needs: a position's value, or the peak of a sum of exponentials."""
    node = _reduction(array)
    kind = REDUCTIONS[node.kind].value
    guide = Reduce(kind, node.binds, node.body) if kind else running_peak(node)
    if guide is None or guide.var is not node.var:
        return None
    return Array([axis for axis in array.binds if axis in guide.free], guide)

"""The size of each index, from the way that it is used. Sizes are never guessed."""

from __future__ import annotations

import operator
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from lazyein.formula.checks import as_written, conditions_of_use
from lazyein.formula.expr import TRUE, Apply, Array, Const, Expr, Read, Var
from lazyein.formula.opaque import thaw
from lazyein.formula.ranges import Interval, Linear, bounds_given, linear
from lazyein.formula.resizing import resized, symbols_in
from lazyein.formula.walk import postorder
from lazyein.shapes.sizes import all_equal, example
from lazyein.tracing.keys import plain_key
from lazyein.tracing.rules.indexing import items_by_axis

# An index that can grow this far without leaving any axis is not limited by its reads.
UNLIMITED = 2**50

Sizes = dict[Var, int]


class BareUse(NamedTuple):
    """An axis that an index reads as it is."""

    var: Var
    size: int
    slot: int | None  # of the tensor, if the read is of one
    axis: int


class Conflict(Exception):
    """Two bare uses of an index disagree. The arguments are those uses."""


class Limit(NamedTuple):
    """A read that no `where` discards, whose index must therefore stay within `size`."""

    position: Expr
    size: int


@lru_cache(maxsize=1024)
def bare_uses(array: Array, key: Any) -> tuple[BareUse, ...]:
    slot = array.body.source.slot if isinstance(array.body, Read) and array.body.source.slot >= 0 else None
    return tuple(
        BareUse(item.body, array.shape[axis], slot, axis)
        for axis, item in items_by_axis(plain_key(array.shape, thaw(key)))
        if isinstance(item, Array) and isinstance(item.body, Var) and item.body.size == Var.UNSIZED
    )


def bare_sizes(reads: Sequence[tuple[Array, Any]], given: Mapping[Var, int]) -> Sizes:
    """The sizes that were given, and those of the other indices that are read bare."""
    first: dict[Var, BareUse] = {}
    for use in (use for read in reads for use in bare_uses(*read) if use.var not in given):
        if first.setdefault(use.var, use).size != use.size:
            raise Conflict(first[use.var], use)
    return {**{index: use.size for index, use in first.items()}, **given}


def infer_sizes(indices: Sequence[Var], body: Expr, known: Sizes) -> Sizes:
    """`known`, and the sizes of those of `indices` that the body determines."""
    sizes = dict(known)
    while unsized := [index for index in indices if index not in sizes]:
        found = _largest_sizes(unsized, limits_of(body), sizes) or _compared_sizes(unsized, body, sizes)
        if not found:
            break
        sizes |= found
    return sizes


def limits_of(body: Expr) -> list[Limit]:
    return [
        Limit(as_written(*node.args), node.args[1].value)
        for node, condition in conditions_of_use([body]).items()
        if isinstance(node, Apply) and node.op == "checked" and isinstance(node.args[1], Const)
        if condition is TRUE and node.index_only
    ]


def _is_open(var: Var, sizes: Sizes) -> bool:
    return var.size == Var.UNSIZED and var not in sizes


def _ranges(sizes: Mapping[Var, int]) -> dict[Var, Interval]:
    return {var: (0, size - 1 if size else 0) for var, size in sizes.items()}


def fits(limits: Sequence[Limit], sizes: Mapping[Var, int], may_wrap: bool = False) -> bool:
    found = [(bounds_given(limit.position, _ranges(sizes)), limit.size) for limit in limits]
    return all(ends is not None and ends[0] >= (-size if may_wrap else 0) and ends[1] < size for ends, size in found)


def largest(holds: Callable[[int], bool]) -> int:
    """The largest size, up to UNLIMITED, for which a condition holds. It holds for all smaller ones too."""
    low, high = 0, 1
    while high <= UNLIMITED and holds(high):
        low, high = high, high * 2
    return low + bisect_left(range(low + 1, min(high, UNLIMITED)), True, key=lambda size: not holds(size))


def _largest_sizes(unsized: Sequence[Var], limits: Sequence[Limit], sizes: Sizes) -> Sizes:
    """The largest sizes that keep every read in range, for the indices that have just one such size."""
    own = {index: [limit for limit in limits if index in limit.position.free] for index in unsized}
    others = {
        index: {var for limit in own[index] for var in limit.position.free if var is not index and _is_open(var, sizes)}
        for index in unsized
    }
    alone: Sizes = {}
    for index in unsized:
        least = sizes | dict.fromkeys(others[index], 1)
        size = _largest_size(index, own[index], least)
        if example(size) < UNLIMITED and (size or _is_just_empty(index, own[index], least)):
            alone[index] = size
    # Indices that share a read have one answer only if all can be at their largest at once. A size of 1 is then an
    # accident of the other's range, as in x[i - j].
    return {
        index: size
        for index, size in alone.items()
        if not others[index]
        or (all(alone.get(v, 0) > 1 for v in (index, *others[index])) and fits(own[index], sizes | alone))
    }


def _largest_size(index: Var, limits: Sequence[Limit], sizes: Sizes) -> int:
    """It is searched for among numbers. If sizes are symbolic, the read that sets it is then solved for the index."""
    problem = limits, list(sizes.items())
    if not symbols_in(problem):
        return largest(lambda size: fits(limits, sizes | {index: size}))

    def at_values(size_of: Callable[[Any], int]) -> int:
        plain, known = resized(problem, size_of)
        return _largest_size(index, plain, dict(known))

    found = at_values(example)
    if found >= UNLIMITED and fits(limits, sizes | {index: UNLIMITED}):
        return found
    for limit in limits:
        last = _last_value(index, limit.position, 0, limit.size - 1, _ranges(sizes))
        if found and last is not None and example(last + 1) == found and fits(limits, sizes | {index: last + 1}):
            return last + 1
    return at_values(operator.index)  # which guards that the sizes stay as they are


def _last_value(index: Var, position: Expr, low: int, high: int, ranges: Mapping[Var, Interval]) -> int | None:
    """The value of the index after which `position` leaves [low, high], if that can be written down."""
    terms, offset = linear(position)
    moving = [term for term in terms if index in term.free]
    rest = bounds_given(Linear({t: scale for t, scale in terms.items() if t not in moving}, offset).formula(), ranges)
    if len(moving) != 1 or rest is None:
        return None
    scale, room = terms[moving[0]], (low - rest[0], high - rest[1])
    low, high = (-(-room[0] // scale), room[1] // scale) if scale > 0 else (-(room[1] // -scale), -room[0] // -scale)
    match moving[0]:
        case Var():
            return high
        case Apply("floor_divide", [inner, Const(divisor)]) if divisor > 0:
            return _last_value(index, inner, low * divisor, (high + 1) * divisor - 1, ranges)
    return None


def _is_just_empty(index: Var, limits: Sequence[Limit], sizes: Sizes) -> bool:
    """Whether the reads run out exactly before the first entry, as x[i + k] does if x is one shorter than w."""
    for limit in limits:
        first, before = (bounds_given(limit.position, _ranges(sizes) | {index: (at, at)}) for at in (0, -1))
        if first is None or before is None or first[0] < 0 or before[1] >= limit.size:
            return False
    return True


def _compared_sizes(unsized: Sequence[Var], body: Expr, sizes: Sizes) -> Sizes:
    candidates: dict[Var, list[int]] = {}
    for node in postorder([body]):
        match node:
            case Apply("eq", [Var() as a, Var() as b]):
                for index, other in ((a, b), (b, a)):
                    if index in unsized and not _is_open(other, sizes):
                        candidates.setdefault(index, []).append(sizes.get(other, other.size))
    return {index: found[0] for index, found in candidates.items() if all_equal(found)}

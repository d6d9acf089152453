"""Changes of shape. One that leaves each matrix whole goes through the node's own hooks, and keeps its structure."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import methodcaller
from typing import Any

from lazyein.dag.dispatch import REARRANGEMENTS, operation
from lazyein.formula.expr import Array, Read, Var
from lazyein.lazy.base import LazyTensor
from lazyein.lazy.formula import DerivedLazyTensor, lower_call
from lazyein.tracing.lowering import meaning_of

Hook = Callable[[LazyTensor], LazyTensor]


@operation(*REARRANGEMENTS, takes_function=True)
def rearrange(function: Callable[..., Any], *args: Any, **kwargs: Any) -> LazyTensor:
    array, operands = lower_call(function, *args, **kwargs)
    hook = _hook_for(array) if args else None
    if hook is None:
        return DerivedLazyTensor(meaning_of(function).name, array, operands)
    return args[0]._passing_on(hook(args[0]))


@lru_cache(maxsize=1024)
def _hook_for(array: Array) -> Hook | None:
    """The hook that does what this formula does, whichever function it came from."""
    read = array.body
    if not isinstance(read, Read):
        return None
    old, new, rank = read.source.shape, array.shape, len(read.args)
    if not all(isinstance(index, Var) or size == 1 for index, size in zip(read.args, old, strict=True)):
        return None
    # Where each axis went. One of size 1 is in no formula, and may be taken to have gone anywhere.
    places = [array.binds.index(index) if isinstance(index, Var) else None for index in read.args]

    def goes_to(targets: Sequence[int]) -> bool:
        return all(place in (None, target) for place, target in zip(places, targets, strict=True))

    if len(new) == rank and goes_to(range(rank)) and new == old:
        return lambda node: node
    if min(rank, len(new)) < 2:
        return None
    if goes_to([*range(rank - 2), rank - 1, rank - 2]) and new == (*old[:-2], old[-1], old[-2]):
        return methodcaller("_transpose_nonbatch")
    if any(places[axis] not in (None, len(new) + axis) for axis in (-2, -1)) or new[-2:] != old[-2:]:
        return None
    if len(new) >= rank and goes_to(range(len(new) - rank, len(new))):
        return methodcaller("_expand_batch", new[:-2])
    for dim in range(rank - 2):
        if old[dim] == 1 and new == old[:dim] + old[dim + 1 :] and goes_to([a - (a > dim) for a in range(rank)]):
            return methodcaller("_squeeze_batch", dim)
    if Counter(new) == Counter(old):
        units = (axis for axis in range(rank - 2) if places[axis] is None)
        return methodcaller(
            "_permute_batch", *(places.index(p) if p in places else next(units) for p in range(rank - 2))
        )
    return None

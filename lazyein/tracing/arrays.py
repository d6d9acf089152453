"""Arrays in the form that tracing keeps them.

An axis's variable is named by its place from the right, so arrays broadcast with no renaming. The variable of an
axis of size 1 never occurs in the body.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache

from lazyein.errors import ShapeError
from lazyein.formula.expr import ZERO, Array, Expr, Read, Source, Var
from lazyein.formula.walk import body_at
from lazyein.shapes.sizes import all_equal, shape_of


def axes_of(shape: Sequence[int]) -> list[Var]:
    return [Var("axis", len(shape) - place, size) for place, size in enumerate(shape_of(shape))]


def indices_of(variables: Iterable[Var]) -> list[Expr]:
    """The variables, with 0 for those that take no other value."""
    return [ZERO if var.size == 1 else var for var in variables]


def build(shape: Sequence[int], entry: Callable[[list[Expr]], Expr]) -> Array:
    """The array with the given entry at each list of indices."""
    axes = axes_of(shape)
    return Array(axes, entry(indices_of(axes)))


def over(variables: Sequence[Var], body: Expr) -> Array:
    """The array whose axes are these variables of the body."""
    return build([var.size for var in variables], lambda indices: body_at(Array(variables, body), *indices))


@lru_cache(maxsize=1024)
def scalar(body: Expr) -> Array:
    return Array((), body)


@lru_cache(maxsize=1024)
def read_all(source: Source) -> Array:
    return build(source.shape, lambda indices: Read(source, indices))


def at(array: Array, indices: Sequence[Expr]) -> Expr:
    """An entry. Surplus leading indices are broadcast over."""
    return body_at(array, *indices[len(indices) - array.ndim :])


def stretched(array: Array, shape: Sequence[int]) -> Array:
    """The array broadcast to a shape. Its variables change only where equal sizes have different symbols."""
    return build(shape, lambda indices: at(array, indices))


def broadcast_shapes(*shapes: Sequence[int]) -> tuple[int, ...]:
    result = []
    for place in range(-max(map(len, shapes), default=0), 0):
        sizes = [shape[place] for shape in shapes if len(shape) >= -place and shape[place] != 1] or [1]
        if not all_equal(sizes):
            listed = " and ".join(str(tuple(shape)) for shape in shapes)
            raise ShapeError(
                f"shapes {listed} do not broadcast: axis {place} has sizes {sorted(set(shape_of(sizes)))}."
            )
        result.append(sizes[0])
    return shape_of(result)

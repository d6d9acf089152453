"""The derivative of a formula by an argument, as a formula of the same indices."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache, reduce
from operator import add

from lazyein.formula.collecting import collected
from lazyein.formula.derivatives import added_at, pullback
from lazyein.formula.expr import Array, Const, Expr, Read, Scatter, Source, Var, working_type
from lazyein.formula.profiles import folded
from lazyein.formula.radial import (
    with_cancelled_slopes,
    with_steady_distances,
    with_steady_quotients,
    with_steady_signs,
)
from lazyein.formula.simplify import simplify
from lazyein.formula.walk import body_at, rewrite
from lazyein.shapes.sizes import is_known

# What an index that has no size yet is taken to range over, so that no rewrite relies on its being small.
ANY_SIZE = 2**40
_UNUSED_SLOT = -1


@lru_cache(maxsize=512)
def jacobian(result: Array, argument: Source) -> Array:
    """The axes of the result and then those of the argument, which the result reads as a source.

    Each value of the indices, and each entry of the result, is given a copy of the argument. The gradient of the sum
    of all entries by those copies is then the Jacobian.
    """
    outer = [*result.free, *result.binds]
    sizes = [ANY_SIZE if is_known(var.size == Var.UNSIZED) else var.size for var in outer]
    held = [Var("held", place, size) for place, size in enumerate(sizes)]
    entries = simplify([Array(held, body_at(Array(outer, result.body), *held))], differentiable=True)
    (steady,) = with_steady_quotients(with_steady_distances(entries, {argument.slot}))
    (gradient,) = with_steady_signs(with_cancelled_slopes((_gradient(held, steady.body, argument),)))
    axes = [Var("jacobian", place, size) for place, size in enumerate((*result.shape, *argument.shape))]
    return Array(axes, collected(body_at(gradient, *result.free, *axes), axes).to(argument.dtype))


def _gradient(held: Sequence[Var], body: Expr, argument: Source) -> Array:
    sizes = tuple(var.size for var in held)
    axes = [Var("argument", place, size) for place, size in enumerate(argument.shape)]
    copies, seed = argument._replace(shape=(*sizes, *argument.shape)), Source(_UNUSED_SLOT, sizes, body.dtype)

    def copied(node: Expr) -> Expr:
        return Read(copies, (*held, *node.args)) if isinstance(node, Read) and node.source == argument else node

    def restored(node: Expr) -> Expr:
        if isinstance(node, Read) and node.source == seed:
            return Const(1, seed.dtype)
        if isinstance(node, Read) and node.source == copies:
            return Read(argument, node.args[len(held) :])
        return folded(node) if node.label == "mul" and Const(1, node.dtype) in node.args else node

    terms = []
    for _, term in pullback((Array(held, rewrite([body], copied)[0]),), [seed], {argument.slot}):
        targets = (term.targets if isinstance(term, Scatter) else term.binds)[len(held) :]
        terms.append(added_at(axes, targets, [var for var in term.binds if var not in held], term.body))
    gradient = reduce(add, terms) if terms else Const(0, working_type(argument.dtype))
    return rewrite([Array([*held, *axes], gradient)], restored)[0]

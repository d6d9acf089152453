"""A matrix as a scalar function of its features.

A feature is one number for each row, one for each column, or one for the whole matrix. A function reads it by its slot,
at `ROW`, at `COLUMN` or at no index. Functions hold no sizes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache, reduce
from operator import add

import torch
from torch import Tensor

from lazyein._options import current_options
from lazyein.backends.nest import Refusal
from lazyein.formula.derivatives import pullback
from lazyein.formula.expr import Apply, Array, Const, Expr, Program, Read, Reduce, Source, Var, apply
from lazyein.formula.radial import with_cancelled_slopes, with_steady_quotients, with_steady_slopes
from lazyein.formula.reductions import REDUCTIONS
from lazyein.formula.symmetry import exchanged
from lazyein.formula.walk import body_at, postorder, replace, rewrite
from lazyein.runtime.execution import run

SIDES = ROW, COLUMN = Var("side", 0, 2), Var("side", 1, 2)
# A sum within a pair, such as a mixture's, is written out up to this length.
MAX_UNROLLED = 64


def feature(slot: int, dtype: torch.dtype, *side: Var) -> Read:
    return Read(Source(slot, tuple(var.size for var in side), dtype), side)


def features_in(functions: Iterable[Expr], side: Var | None = None) -> list[Read]:
    """Those of one side, or all, in order of first appearance."""
    return [node for node in postorder(functions) if isinstance(node, Read) and (side is None or side in node.free)]


def is_pairwise(node: Expr) -> bool:
    return ROW in node.free and COLUMN in node.free


def transposed(function: Expr) -> Expr:
    return exchanged(function, ROW, COLUMN)


def at(functions: Sequence[Expr], place: Callable[[Read], Expr]) -> tuple[Expr, ...]:
    """The functions, with a formula in the place of each feature."""
    return rewrite(functions, before=lambda node: place(node) if isinstance(node, Read) else None)


def over(functions: Sequence[Expr], indices: Mapping[Var, Var]) -> tuple[Expr, ...]:
    """The functions as formulas, where each slot holds its feature's values and each side has this index."""

    def read(node: Read) -> Expr:
        args = [indices[side] for side in node.free]
        return Read(node.source._replace(shape=tuple(var.size for var in args)), args)

    return at(functions, read)


def computed(program: Program, tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Work towards a design, which must come out the same whichever backend or ranks then run its products."""
    return run(program, tensors, device, current_options()._replace(backend="auto", group=None))


def evaluated(function: Expr, features: Sequence[Tensor]) -> Tensor:
    """A function of at most one side, at each point of that side."""
    if isinstance(function, Read):
        return features[function.source.slot]
    sizes = {node.free[0]: len(features[node.source.slot]) for node in features_in([function]) if node.free}
    indices = {side: Var("point", 0, size) for side, size in sizes.items()}
    return computed((Array(indices.values(), over([function], indices)[0]),), features, features[0].device)[0]


def unrolled(root: Expr, is_wanted: Callable[[Expr], bool] = lambda node: True) -> Expr:
    """The formula, with its short reductions written out."""

    def visit(node: Expr) -> Expr | None:
        if not is_wanted(node):
            return node
        if not (isinstance(node, Reduce) and len(node.binds) == 1 and (merge := REDUCTIONS[node.kind].merge)):
            return None
        if not 0 < node.var.size <= MAX_UNROLLED:
            raise Refusal(f"each of its pairs takes a reduction over {node.var.size} values")
        terms = (unrolled(body_at(node, Const(place)), is_wanted) for place in range(node.var.size))
        return apply("detach", reduce(merge, terms)) if node.kind == "peak" else reduce(merge, terms)

    return rewrite([root], before=visit)[0]


def retyped(formulas: Sequence[Expr], old: torch.dtype, new: torch.dtype) -> tuple[Expr, ...]:
    """The formulas with the new dtype wherever they have the old one, their reads included."""
    done: dict[Expr, Expr] = {}
    for node in postorder(formulas):
        args, dtype = tuple(done[arg] for arg in node.args), new if node.dtype == old else node.dtype
        match node:
            case Const(value):
                done[node] = Const(value, dtype)
            case Read(source):
                done[node] = Read(source._replace(dtype=dtype), args)
            case Apply("cast"):
                done[node] = args[0].to(dtype)
            case _:
                label = node.label._replace(dtype=dtype) if isinstance(node.label, Source) else node.label
                done[node] = node.make(label, args, node.binds, dtype)
    return tuple(done[root] for root in formulas)


def in_float64(formulas: Sequence[Expr]) -> tuple[Expr, ...]:
    return retyped(formulas, torch.float32, torch.float64)


@lru_cache(maxsize=256)
def derivatives(function: Expr, slots: frozenset[int], is_derivative: bool) -> dict[Read, Expr]:
    """The function's derivative by each feature in these slots. A row's feature counts apart from a column's."""
    features = features_in([function])
    numbers: list[Expr] = [feature(place, node.dtype) for place, node in enumerate(features)]
    seed = feature(len(features), function.dtype)
    program = (Array((), replace([function], dict(zip(features, numbers, strict=True)))[0]),)
    steady = with_steady_quotients(with_steady_slopes(program) if is_derivative else program)
    terms = pullback(steady, [seed.source], {n for n, node in enumerate(features) if node.source.slot in slots})
    arrays = with_cancelled_slopes(tuple(array for _, array in terms))
    meanings = {seed: Const(1, seed.dtype), **dict(zip(numbers, features, strict=True))}
    bodies = rewrite([array.body for array in arrays], _without_ones, meanings.get)
    parts: dict[Read, list[Expr]] = {}
    for (place, _), body in zip(terms, bodies, strict=True):
        parts.setdefault(features[place], []).append(unrolled(body).to(function.dtype))
    return {by: reduce(add, each) for by, each in parts.items()}


def _without_ones(node: Expr) -> Expr:
    match node:
        case Apply("mul", [Const(1), a] | [a, Const(1)]):
            return a
        case Apply("neg", [Const(a)]):
            return Const(-a, node.dtype)
    return node

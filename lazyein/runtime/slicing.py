"""A program cut down to part of its variables' ranges: a block of a large result, or one rank's share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from torch import Tensor

from lazyein.formula.expr import Expr, Program, Read, Source, Var
from lazyein.formula.walk import postorder, rewrite

# A tensor's slot, and for each of its axes the variable to whose part it is cut, if any.
View = tuple[int, tuple[Var | None, ...]]


def restrict(program: Program, parts: Mapping[Var, range], tensors: Sequence[Tensor]) -> tuple[Program, list[Tensor]]:
    """The program over those parts only, wherever it binds the variables, and its tensors.

    Where possible the tensors are cut, and not the formula, so that parts of equal length share one plan.
    """
    counted = _counted(program)
    cuts = tuple((var, part.start if var in counted else 0, len(part)) for var, part in parts.items())
    restricted, views = _restricted(program, cuts)

    def cut(var: Var | None) -> slice:
        return slice(None) if var is None else slice(parts[var].start, parts[var].stop)

    return restricted, [tensors[slot][tuple(map(cut, variables))] for slot, variables in views]


@lru_cache(maxsize=256)
def _counted(program: Program) -> frozenset[Expr]:
    """The variables whose values matter, and not only as the indices of reads."""
    return frozenset(arg for node in postorder(program) if not isinstance(node, Read) for arg in node.args)


@lru_cache(maxsize=256)
def _restricted(program: Program, cuts: tuple[tuple[Var, int, int], ...]) -> tuple[Any, list[View]]:
    short = {var: Var(var.role, var.number, length) for var, _, length in cuts}
    moved: dict[Expr, Expr] = {var: short[var] + start for var, start, _ in cuts}
    views: dict[View, int] = {}

    def visit(node: Expr) -> Expr | None:
        if not isinstance(node, Read):
            return moved.get(node)
        variables = tuple(index if isinstance(index, Var) and index in short else None for index in node.args)
        slot = views.setdefault((node.source.slot, variables), len(views))
        shape = tuple(
            size if var is None else short[var].size for var, size in zip(variables, node.source.shape, strict=True)
        )
        others = rewrite(node.args, rebind, visit)
        indices = [index if var is None else short[var] for var, index in zip(variables, others, strict=True)]
        return Read(Source(slot, shape, node.dtype), indices)

    def rebind(node: Expr) -> Expr:
        if short.keys().isdisjoint(node.binds):
            return node
        return node.make(node.label, node.args, tuple(short.get(var, var) for var in node.binds), node.dtype)

    return rewrite(program, rebind, visit), list(views)

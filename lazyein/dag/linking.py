"""A tree of lazy tensors as one program over plain tensors."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from torch import Tensor

from lazyein.dag.node import Node, walk
from lazyein.dag.products import offers_shortcuts
from lazyein.dag.shortcuts import Shortcuts, without_final_copy
from lazyein.dag.transposes import Tensors
from lazyein.formula.checks import body_with_checks
from lazyein.formula.expr import Array, Expr, Pick, Read, Source, Var, points
from lazyein.formula.walk import is_intricate, rewrite, seal
from lazyein.tracing.arrays import indices_of

# Reading a lazy tensor along its own axes this many times over costs more than storing it and gathering.
MAX_REPEATS = 2


def link(roots: Sequence[Any], shortcuts: bool = False) -> tuple[tuple[Array, ...], list[Tensor]]:
    """Each root's formula, with the formulas of the lazy tensors that it reads written in, and the tensors by slot.

    With `shortcuts`, the formulas call the nodes' own routes where those pay for evaluating these roots.
    Nothing is kept for next time: a node's `_get_indices` may compute with its tensors.
    """
    formulas: dict[int, tuple[Array, Sequence[Any]]] = {}
    planner = Shortcuts(roots) if shortcuts and any(map(offers_shortcuts, roots)) else None

    def read_by(node: Any) -> list[Any]:
        formulas[id(node)] = node._formula() if planner is None else planner.formula_of(node)
        return [operand for operand in formulas[id(node)][1] if isinstance(operand, Node)]

    tensors = Tensors()
    linked: dict[int, Array] = {}
    for node in walk(roots, read_by):
        array, operands = formulas[id(node)]
        meanings = [linked[id(x)] if isinstance(x, Node) else tensors.meaning_of(x) for x in operands]
        linked[id(node)] = resolve(array, tuple(meanings))
    program = tuple(linked[id(root)] for root in roots)
    return program if planner is None else tuple(map(without_final_copy, program)), tensors.items


@lru_cache(maxsize=4096)
def resolve(array: Array, meanings: tuple[Array | Source, ...]) -> Array:
    """The formula, with each slot replaced by its meaning: another slot, or a formula."""

    def read_through(node: Expr) -> Expr:
        if not isinstance(node, Read):
            return node
        meaning = meanings[node.source.slot]
        if isinstance(meaning, Source):
            return Read(meaning, node.args)
        if not isinstance(meaning.body, Read) and _is_cheaper_whole(node, meaning):
            return Pick(seal(meaning), Source(0, meaning.shape, meaning.dtype), node.args)
        return body_with_checks(meaning, node.args)

    return rewrite([array], read_through)[0]


def _is_cheaper_whole(read: Read, array: Array) -> bool:
    """Whether the read takes more entries than there are. Indices that are paired also prevent all hoisting."""
    variables: list[Var] = [var for index in read.args for var in index.free]
    are_paired = len(set(variables)) < len(variables)
    is_moved = list(read.args) != indices_of(array.binds)
    if is_moved and points(read.free) >= points(array.binds) > 0 and is_intricate(array):
        return True  # or `a = a @ a` would double its formula at each step
    return points(read.free) > points(array.binds) * (1 if are_paired else MAX_REPEATS) > 0

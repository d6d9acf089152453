"""A nest with its sizes and constants taken out, so that one compiled kernel serves every call of that form."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable
from dataclasses import replace
from typing import NamedTuple, Self

import torch

from lazyein.backends.nest import INNER_LIMIT, Nest
from lazyein.formula.expr import HALF_TYPES, INDEX_TYPE, Apply, Const, Expr, Listing, Number, Read, Scatter, Source, Var
from lazyein.formula.powers import expand_power
from lazyein.formula.ranges import may_hold
from lazyein.formula.walk import postorder, rewrite

# Constants that compilers make something of. Any other is an argument, so that changing it compiles nothing.
LITERALS = frozenset({0, 1, -1, 2, 0.5, math.inf, -math.inf})


class Symbol(Expr):
    """A leaf whose value a kernel's own code supplies, perhaps for each value of some variables."""

    __slots__ = ()

    def __new__(cls, kind: str, number: int, dtype: torch.dtype, variables: Iterable[Var] = ()) -> Self:
        return cls.make((kind, number), tuple(variables), (), dtype)


# The first and last lane and row of a block, of which a template's `is_live` is a formula.
BLOCK_ENDS = tuple(Var("end", number) for number in range(4))


class Template(NamedTuple):
    """The key of a kernel. Long variables have no size here, and sources have only a rank."""

    nest: Nest
    is_live: Expr  # false only for a block that the mask excludes
    extents: tuple[tuple[Var, Expr], ...]  # the size of each long variable
    parameters: tuple[Expr, ...]
    inputs: tuple[Source, ...]


class Arguments(NamedTuple):
    """What a template needs in order to be its nest again."""

    parameters: tuple[Number, ...]
    sources: tuple[Source, ...]


def generalise(nest: Nest, sized: Container[Var] = ()) -> tuple[Template, Arguments]:
    """The `sized` variables keep their sizes, however long they are."""
    first_lane, last_lane, first_row, last_row = BLOCK_ENDS
    nest = nest.rewritten(expand_power)
    channels = {var: (0, var.size - 1) for var in nest.mask.free if var not in nest.outer}
    is_live = may_hold(nest.mask, {**channels, nest.lane: (first_lane, last_lane), nest.row: (first_row, last_row)})
    nodes = list(postorder([*nest.formulas, is_live]))
    loops = (nest.lane, nest.row, *nest.outer)
    inner = (var for node in nodes for var in node.binds if var not in nest.kind.whole and var not in sized)
    long = dict.fromkeys((*loops, *(var for var in inner if var.size > INNER_LIMIT)))
    renamed = {var: Var(var.role, place) for place, var in enumerate(long)}
    divisors = {node.args[1] for node in nodes if isinstance(node, Apply) and node.op in ("floor_divide", "remainder")}
    values: list[Number] = [var.size for var in long]
    parameters: list[Expr] = [Symbol("parameter", place, INDEX_TYPE) for place in range(len(long))]
    inputs: dict[Source, Source] = {}

    def general(node: Expr) -> Expr:
        if isinstance(node, Var):
            return renamed.get(node, node)
        if isinstance(node, Const) and not _stays_literal(node, node in divisors):
            values.append(node.value)
            parameters.append(Symbol("parameter", len(parameters), node.dtype))
            return parameters[-1]
        if isinstance(node, Read):
            blank = Source(len(inputs), (Var.UNSIZED,) * len(node.args), node.dtype)
            return Read(inputs.setdefault(node.source, blank), node.args)
        label = (Var.UNSIZED,) * len(node.shape) if isinstance(node, Scatter | Listing) else node.label
        return node.make(label, node.args, tuple(renamed.get(var, var) for var in node.binds), node.dtype)

    *formulas, is_live = rewrite([*nest.formulas, is_live], general)
    lane, row, *outer = (renamed[var] for var in loops)
    extents = tuple(zip(renamed.values(), parameters, strict=False))
    general_nest = replace(nest.with_formulas(formulas), lane=lane, row=row, outer=tuple(outer))
    template = Template(general_nest, is_live, extents, tuple(parameters), tuple(inputs.values()))
    return template, Arguments(tuple(values), tuple(inputs))


def _stays_literal(constant: Const, is_divisor: bool) -> bool:
    value = constant.value
    if constant.dtype in HALF_TYPES or value in LITERALS or value != value:
        return True
    return is_divisor and isinstance(value, int) and value > 0 and value.bit_count() == 1

"""What the planner hands to a backend, and what it gets back."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor

from lazyein.backends.kinds import KINDS, Kind
from lazyein.formula.expr import TRUE, Apply, Call, Expr, Program, Var
from lazyein.formula.masks import support
from lazyein.formula.ops import OPS
from lazyein.formula.reductions import is_float_sum
from lazyein.formula.walk import operations, postorder, rewrite

# The longest inner loop that a kernel specialises on. 64 lanes of this many float32 features fill a quarter of an L2.
INNER_LIMIT = 1024
# Recomputing a value that costs no more than this is as cheap as storing and loading it.
CHEAP = 3


@dataclass(frozen=True)
class Pairs:
    """Which pairs a kernel visits: here all, or the band that the mask leaves. Other ways are subclasses.

    Attributes:
        formulas: What such a way evaluates, besides the nest's outputs.
    """

    formulas: tuple[Expr, ...] = ()

    @property
    def mirrors(self) -> tuple[Expr, ...]:
        """If each pair also stands for its mirror image: the term of each sum, with lane and row exchanged."""
        return ()

    def position(self, row: Var) -> Expr:
        """The index that a row has for the user."""
        return row


@dataclass(frozen=True)
class Nest:
    """Arrays that one pair of loops computes together. Its `pairs` are visited, and its `kind` collects their values.

    `lane` is an axis of each output, and `row` is another, or is reduced. Any other axis is either `outer`, a batch
    around the pair, or a channel: a short loop inside it, such as the columns of a product. `lane` and `row` have
    size 1 where there is no such loop.
    """

    outputs: Program
    lane: Var
    row: Var
    outer: tuple[Var, ...]
    pairs: Pairs = Pairs()

    @cached_property
    def kind(self) -> Kind:
        return next(kind for kind in KINDS if kind.matches(self.outputs[0], self.row))(self.outputs, self.row)

    @property
    def formulas(self) -> tuple[Expr, ...]:
        return *self.outputs, *self.pairs.formulas

    def with_formulas(self, formulas: Sequence[Any]) -> Nest:
        count = len(self.outputs)
        return replace(self, outputs=tuple(formulas[:count]), pairs=type(self.pairs)(tuple(formulas[count:])))

    def rewritten(self, visit: Callable[[Expr], Expr]) -> Nest:
        """The nest with `visit` applied to each node of its formulas, from the leaves up."""
        return self.with_formulas(rewrite(self.formulas, visit))

    @cached_property
    def is_square_sum(self) -> bool:
        """Whether its outputs are plain floating-point sums, over as many rows as there are lanes."""
        if not (self.kind.folds_rows and self.lane.size == self.row.size > 1):
            return False
        sums = {output.body for output in self.outputs}
        is_plain = all(map(is_float_sum, sums))
        return is_plain and all(node in sums for node in postorder(self.outputs) if self.row in node.binds)

    def is_worth_sharing(self, node: Expr) -> bool:
        """Whether the node is work on a pair, and not so slight that a second use would rather repeat than load it."""
        if self.lane not in node.free or self.row not in node.free or node.index_only:
            return False
        own, cost, pending = set(node.free), 0, [node]
        while pending and cost <= CHEAP:
            part = pending.pop()
            cost += OPS[part.op].cost if isinstance(part, Apply) else CHEAP + 1
            pending += [arg for arg in part.args if own <= set(arg.free)]
        return cost > CHEAP

    @cached_property
    def mask(self) -> Expr:
        """A condition on the indices, outside which the nest has nothing to do."""
        terms = self.kind.terms
        return support([term for term, _ in terms], [blank for _, blank in terms], self.row) if terms else TRUE

    @cached_property
    def operations(self) -> int:
        """The arithmetic operations that it takes with nothing skipped."""
        return operations(self.outputs)


class Refusal(Exception):
    """A backend cannot run a nest. The text says why."""


def require_fused_form(
    nest: Nest, max_nodes: int, dtypes: Container[torch.dtype], spells: Callable[[str], bool], kinds: Container[type]
) -> None:
    """Refuse a nest that is too large for a compiler, or has a kind, a call, a dtype or an op that it lacks."""
    if type(nest.kind) not in kinds:
        raise Refusal(f"a {type(nest.kind).__name__.lower()} has no fused form")
    nodes = list(postorder(nest.outputs))
    if len(nodes) > max_nodes:
        raise Refusal(f"the formula has more than {max_nodes} operations")
    for node in nodes:
        if isinstance(node, Call):
            raise Refusal(f"{node.function.name} has no fused form")
        if node.dtype not in dtypes:
            raise Refusal(f"kernels do not compute in {node.dtype}")
        if isinstance(node, Apply) and not spells(node.op):
            raise Refusal(f"{node.op} has no fused form")


class Executable(Protocol):
    """A nest, made ready for one backend. Making one compiles and computes nothing."""

    strategy: str
    seconds: float  # an estimate for one warm run
    compile_seconds: float
    workspace: int  # the bytes that a run allocates besides its results
    flops: int
    summary: str

    def run(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """The nest's outputs, from the tensor of each slot."""

    def code(self) -> str:
        """What it executes, as text."""

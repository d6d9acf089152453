"""What the planner hands to a backend, and what it gets back."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from lazyein.formula.expr import TRUE, Apply, Call, Const, Expr, Program, Reduce, Scatter, TopK, Var
from lazyein.formula.masks import support
from lazyein.formula.ops import OPS
from lazyein.formula.reductions import start_of
from lazyein.formula.walk import operations, postorder, rewrite

# The longest inner loop that a kernel specialises on. 64 lanes of this many float32 features fill a quarter of an L2.
INNER_LIMIT = 1024
# Recomputing a value that costs no more than this is as cheap as storing and loading it.
CHEAP = 3


@dataclass(frozen=True)
class Nest:
    """Arrays that one pair of loops computes together.

    If it `reduces`, each body is a reduction over `row`; otherwise `row` is an axis. Any other axis of an output is
    either `outer`, a batch around the pair, or a channel: a short loop inside it, such as the columns of a product.
    `lane` and `row` have size 1 where there is no such loop.

    A backend that visits each pair once adds `mirrors`: the term of each output's sum, with lane and row exchanged.
    """

    outputs: Program
    lane: Var
    row: Var
    outer: tuple[Var, ...]
    reduces: bool
    mirrors: tuple[Expr, ...] = ()

    @property
    def formulas(self) -> tuple[Expr, ...]:
        return *self.outputs, *self.mirrors

    def rewritten(self, visit: Callable[[Expr], Expr]) -> Nest:
        """The nest with `visit` applied to each node of its outputs and mirrors, from the leaves up."""
        formulas, count = rewrite(self.formulas, visit), len(self.outputs)
        return replace(self, outputs=formulas[:count], mirrors=formulas[count:])

    @cached_property
    def is_square_sum(self) -> bool:
        """Whether its outputs are plain floating-point sums, over as many rows as there are lanes."""
        if not (self.reduces and self.lane.size == self.row.size > 1):
            return False
        sums = {output.body for output in self.outputs}
        is_plain = all(node.label == "sum" and node.dtype.is_floating_point for node in sums)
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

    @property
    def scatter(self) -> Scatter | None:
        return self.outputs[0] if isinstance(self.outputs[0], Scatter) else None

    @property
    def topk(self) -> TopK | None:
        return self.outputs[0].body if isinstance(self.outputs[0].body, TopK) else None

    @cached_property
    def mask(self) -> Expr:
        """A condition on the indices, outside which the nest has nothing to do."""
        if self.scatter is not None:
            return support([self.scatter.body], [Const(0)], self.row)
        reductions = [output.body for output in self.outputs if isinstance(output.body, Reduce)]
        if not (self.reduces and reductions) or any(node.kind.startswith("arg") for node in reductions):
            return TRUE
        return support([node.body for node in reductions], [start_of(node) for node in reductions], self.row)

    @cached_property
    def operations(self) -> int:
        """The arithmetic operations that it takes with nothing skipped."""
        return operations(self.outputs)


class Refusal(Exception):
    """A backend cannot run a nest. The text says why."""


def require_fused_form(
    nest: Nest, max_nodes: int, dtypes: Container[torch.dtype], spells: Callable[[str], bool]
) -> None:
    """Refuse a nest that is too large for a compiled backend, or has a call, a dtype or an op that it lacks."""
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

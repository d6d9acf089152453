"""Cutting a program into jobs, each one pair of loops.

Whatever does not depend on both of a job's loops is hoisted: it becomes an earlier job, whose result is stored.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import permutations
from typing import Any

import torch

from lazyein.backends.nest import INNER_LIMIT, Nest
from lazyein.formula.checks import guards_hold
from lazyein.formula.derivatives import varying
from lazyein.formula.expr import (
    ZERO,
    Apply,
    Array,
    Call,
    Const,
    Expr,
    Output,
    Pick,
    Read,
    Reduce,
    Scatter,
    Source,
    TopK,
    Var,
    apply,
    is_inexact,
    volume,
    where,
    working_type,
)
from lazyein.formula.radial import split_by_hoisting
from lazyein.formula.ranges import linear
from lazyein.formula.reductions import running_peak, total
from lazyein.formula.rounding import is_distance
from lazyein.formula.symmetry import Forms
from lazyein.formula.walk import (
    body_at,
    canonical,
    postorder,
    rebind,
    replace,
    rewrite,
    size_in_bytes,
    sources,
    substitute,
)
from lazyein.runtime.loops import FULL_LANES, MANY_FEATURES, choose_channels, choose_pair

# Every order of an array's axes is tried for a twin, so only this many: a batch, the points and their features.
MAX_TWIN_AXES = 3
# A scatter repays a transposed copy of its result if it adds this many terms for each entry.
MIN_TURNED_TERMS = 2


@dataclass
class Job:
    """A nest with one output, and where that is stored.

    `is_core` marks the work that the `backend` option governs, as opposed to what was hoisted out of it.
    """

    nest: Nest
    target: Source
    is_core: bool

    @property
    def pairs(self) -> int:
        return self.nest.lane.size * self.nest.row.size


class Splitter:
    """Collects jobs, each after those that it reads.

    Args:
        first_slot: The first slot that no input has.
        allowance: The bytes that hoisted values may take. What does not fit stays in its loop.
        stays: Picks out values that the backend would rather compute than read.
        moving: The slots that carry derivatives.
    """

    def __init__(
        self, first_slot: int, allowance: int, stays: Callable[[Expr], object], moving: Collection[int]
    ) -> None:
        self.jobs: list[Job] = []
        self._by_output: dict[Output, Job] = {}
        self._forms = Forms()
        self._canonical = cache(canonical)  # one array may be read in very many places
        self._first_slot, self._allowance, self._stays, self._moving = first_slot, allowance, stays, moving

    def result(self, output: Output) -> Source:
        """Where one of the program's own outputs will be."""
        (output,) = rewrite([_without_unit_loops(output)], _without_empty_loops)
        (output,) = rewrite([output], self._store_whole_arrays)
        if isinstance(output, Scatter):
            output = self._with_features_last(output)
        return self._job(canonical(output), None).target

    def _with_features_last(self, scatter: Scatter) -> Output:
        """A scatter of whole columns, as in the gradient of (x @ y.T).topk(k), becomes one of rows and a transpose."""
        targets, size = scatter.targets, size_in_bytes(scatter)
        runs = [axis for axis, target in enumerate(targets) if isinstance(target, Var) and target.size >= FULL_LANES]
        is_long = volume(scatter.binds) >= MIN_TURNED_TERMS * math.prod(scatter.shape)
        if not (runs and is_long and size <= self._allowance) or targets[-1].index_only:
            return scatter
        self._allowance -= size
        order = sorted(range(len(targets)), key=lambda axis: axis == runs[-1])
        loops = sorted(scatter.binds, key=lambda var: var is targets[runs[-1]])
        turned = Scatter(loops, scatter.body, [targets[axis] for axis in order], tuple(scatter.shape[a] for a in order))
        axes = [Var("output", axis, length) for axis, length in enumerate(scatter.shape)]
        return Array(axes, Read(self._job(canonical(turned), None).target, [axes[axis] for axis in order]))

    def _job(self, output: Output, parent_pairs: int | None) -> Job:
        if output not in self._by_output:
            earlier = len(self.jobs)
            nest = self._nest(output)
            job = Job(nest, Source(self._first_slot + len(self.jobs), output.shape, output.dtype), is_core=True)
            calls = [node for node in postorder(nest.outputs) if isinstance(node, Call)]
            if parent_pairs is None:  # What is left after a large reduction is as slight as hoisted work.
                job.is_core = not any(child.is_core and child.pairs > job.pairs for child in self.jobs[earlier:])
            else:
                job.is_core = job.pairs >= parent_pairs and any(
                    isinstance(n, Reduce | TopK) for n in postorder(nest.outputs)
                )
                job.is_core &= all(len(call.free) > 1 for call in calls)  # a call on one side is hoisted work
            job.is_core &= all(call.function.is_formula for call in calls)
            self._by_output[output] = job
            self.jobs.append(job)
        return self._by_output[output]

    def _stored(self, array: Array, indices: Sequence[Expr], parent_pairs: int) -> Expr | None:
        """An entry of the array, read from its own job, if there is room for that."""
        array = self._canonical(array)
        if array not in self._by_output:
            if (twin := self._read_from_twin(array, indices)) is not None:
                return twin
            if array.ndim and size_in_bytes(array) > self._allowance:
                return None
            self._allowance -= size_in_bytes(array)
        return Read(self._job(array, parent_pairs).target, indices)

    def _read_from_twin(self, array: Array, indices: Sequence[Expr]) -> Expr | None:
        """The entry of a stored array that provably has the same values, as `x[i] * w` has those of `w * x[j]`.

        Were they stored apart, no later proof could tell that the two sides of a formula are alike.
        """
        rank, label = array.ndim, array.body.label
        alike = [other for other in self._by_output if len(other.binds) == rank and other.body.label == label]
        if not (alike and 0 < rank <= MAX_TWIN_AXES):
            return None
        stored = {self._forms[other].exact: self._by_output[other].target for other in alike}
        for order in permutations(range(rank)):
            transposed = canonical(Array([array.binds[axis] for axis in order], array.body))
            if (target := stored.get(self._forms[transposed].exact)) is not None:
                return Read(target, [indices[axis] for axis in order])
        return None

    def _nest(self, output: Output) -> Nest:
        body = output.body
        is_array = isinstance(output, Array)
        if is_array and not _is_plain(body) and any(var.size > 1 and var not in body.free for var in output.binds):
            stored = self._stored(Array(body.free, body), body.free, 0)  # computed once, then broadcast
            body = body if stored is None else stored
        reduced = None
        if is_array and isinstance(body, Reduce | TopK) and not is_distance(body):
            reduced = Var("row", 0, body.var.size)
            opened = rebind(body, [reduced])
        rank = body.rank if is_array and isinstance(body, TopK) else None
        axes = [var for var in output.binds if var.size != 1 and var is not rank]
        whole = opened if reduced is not None else output.with_args((body, *output.args[1:]))
        must_reduce = reduced is not None and (rank is not None or reduced.size > INNER_LIMIT)
        lane, row = choose_pair(whole, axes, reduced, must_reduce)
        reduces = row is reduced
        args = self._hoist([opened] if reduces else [body, *output.args[1:]], lane, row, reduces, is_array)

        others = [var for var in axes if var is not lane and var is not row]
        inner = args[0].body if reduces else args[0]
        channels = choose_channels(inner, others, lane, row) if is_array and rank is None else []
        outer = [var for var in others if var not in channels]
        names = {lane: Var("lane", 0, lane.size), row: Var("row", 0, row.size)}
        for role, variables in (("outer", outer), ("channel", channels)):
            names |= {var: Var(role, place, var.size) for place, var in enumerate(variables)}
        renamed: Any = rebind(output.with_args(args), [names.get(var, var) for var in output.binds])
        return Nest((renamed,), names[lane], names[row], tuple(names[var] for var in outer))

    def _store_whole_arrays(self, node: Expr) -> Expr:
        if isinstance(node, Pick) and isinstance(node.whole, Array):
            stored = self._stored(node.whole, node.indices, 0)
            return body_at(node.whole, *node.indices) if stored is None else stored
        return node

    def _hoist(self, roots: list[Expr], lane: Var, row: Var, reduces: bool, is_array: bool) -> tuple[Any, ...]:
        loops = [var for var in (lane, row) if var.size != 1]
        kept = {roots[0]} if reduces or (is_array and isinstance(roots[0], Reduce)) else set()
        if reduces and (peak := running_peak(roots[0])) is not None and all(v in (*peak.free, row) for v in loops):
            # The peak does not depend on the row, but stays, to be found in the same pass.
            running = rebind(peak, [row])
            roots = list(replace(roots, {peak: running}))
            kept = {roots[0], running, apply("shift", running)}
        if self._moving:
            kept |= split_by_hoisting(roots, loops, self._moving)
        is_reused = bool(self._moving) or any(node.label == "peak" for node in postorder(roots))

        def visit(node: Expr) -> Expr | None:
            if _is_plain(node):
                return node
            if node in kept or isinstance(node, Array | Call) or self._stays(node):
                return None
            if node.label == "cast" and node.args[0].dtype == torch.bool and len(loops) == 2:
                return None  # A product with a boolean stays visible as a condition.
            is_outside = any(var not in node.free for var in loops) or (is_reused and _has_few_points(node, loops))
            if is_outside or _is_a_nest_itself(node, within_reduction=reduces):
                return self._stored(Array(node.free, _zero_where_discarded(node)), node.free, lane.size * row.size)
            return None

        return rewrite(roots, before=visit)


def _is_plain(node: Expr) -> bool:
    """Whether storing the node would gain nothing. Arithmetic on indices also has to stay visible, for masks."""
    if isinstance(node, Read):
        return all(isinstance(term, Var) for index in node.args for term in linear(index).terms)
    return isinstance(node, Const | Var) or (node.index_only and isinstance(node, Apply) and not is_inexact(node.dtype))


def _has_few_points(node: Expr, loops: Sequence[Var]) -> bool:
    """Whether it is a wide product that is smaller than one of its factors.

    A gradient, or a product with values, would store it anyway. Stored once, it has the same bits for all of them.
    """
    is_wide = isinstance(node, Reduce) and node.kind == "sum" and node.var.size > MANY_FEATURES
    is_product = is_wide and node.args[0].label == "mul" and len(loops) == 2 and not is_distance(node)
    return is_product and min(var.size for var in loops) <= min(node.binds[0].size - 1, INNER_LIMIT)


def _is_a_nest_itself(node: Expr, within_reduction: bool) -> bool:
    """Whether an inner reduction's own loop is one of its best two, as opposed to a loop over features."""
    if not isinstance(node, Reduce) or is_distance(node):
        return False
    # Even a very long sum over features stays inside a reduction, whose point is not to store the pairs.
    is_long = node.var.size > INNER_LIMIT and not within_reduction
    return choose_pair(node, [var for var in node.free if var.size != 1], node.var, is_long)[1] is node.var


def _zero_where_discarded(node: Expr) -> Expr:
    """A value that leaves the `where` which discards it takes the condition along, to keep NaN out of gradients."""
    if isinstance(node, Read) or not is_inexact(node.dtype) or (isinstance(node, Reduce) and node.kind != "sum"):
        return node
    is_used = guards_hold(node)
    return node.with_args([where(is_used, node.body, 0)]) if isinstance(node, Reduce) else where(is_used, node, 0)


def _without_unit_loops(output: Output) -> Output:
    """A variable of size 1, such as a `vmap` of one entry gives, is no axis of a scatter, and gets no loop."""
    if not isinstance(output, Scatter):
        return output
    units = {var: ZERO for var in output.binds if var.size == 1}
    body, *targets = (substitute(arg, units) for arg in output.args)
    return Scatter((var for var in output.binds if var not in units), body, targets, output.shape)


def _without_empty_loops(node: Expr) -> Expr:
    if node.binds and not volume(node.binds):
        return node.with_args([_connection_to(node.args[0]), *[ZERO] * len(node.args[1:])])
    return node


def _connection_to(body: Expr) -> Expr:
    """What stands for the body of an empty loop. It is never computed, but gives the same tensors a zero gradient."""
    result: Expr = Const(0, working_type(body.dtype))
    moving = varying([body], {source.slot for source in sources([body])})
    for source in dict.fromkeys(node.source for node in moving if isinstance(node, Read)):
        empty = [Var("empty", axis, 0) for axis, size in enumerate(source.shape) if not size]
        indices = [ZERO if size else Var("empty", axis, 0) for axis, size in enumerate(source.shape)]
        result = result + total(empty, Read(source, indices).to(result.dtype))
    return result.to(body.dtype)

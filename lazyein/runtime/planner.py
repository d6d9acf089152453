"""From a program to a plan: simplify, cut into nests, and give each the cheapest strategy that fits."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple, cast

import torch

from lazyein._options import format_bytes
from lazyein.backends.nest import Executable, Nest, Refusal
from lazyein.backends.strategies import DENSE, Resources, Strategy, strategies_for
from lazyein.backends.tiled.dense import Dense
from lazyein.errors import BackendError
from lazyein.formula.checks import make_safe
from lazyein.formula.derivatives import varying
from lazyein.formula.expr import Program, volume
from lazyein.formula.radial import with_steady_distances
from lazyein.formula.reductions import finds_ties
from lazyein.formula.simplify import simplify
from lazyein.formula.walk import compact, postorder, size_in_bytes
from lazyein.runtime.grouping import group_jobs
from lazyein.runtime.jobs import Splitter
from lazyein.runtime.memory import over_budget
from lazyein.runtime.plan import Plan, Step

# A compile is charged as if spread over this many runs. A fixed figure keeps plans repeatable. Hoisted work, where a
# kernel gains less, is then fused only when it is large.
CORE_RUNS, HOISTED_RUNS = 2000, 10
# A step of fewer operations than this is taken for an experiment that runs once, however many torch calls it makes.
TOY_OPERATIONS = 20_000
# In a jitted function the trace has cost more than a compile will, so what counts is the time of a run.
REPEATED_RUNS = 100_000
# What is kept for a backward pass takes at most the free budget divided by this, since that pass needs room too.
KEPT_SHARE = 4


class Context(NamedTuple):
    """All that a plan depends on, besides the program."""

    slots: int  # how many tensors are given
    differentiable: frozenset[int]  # the slots of those that carry derivatives
    device: torch.device
    budget: int
    backend: str
    threads: int
    is_addressable: bool  # whether the inputs are plain memory, as kernels need
    is_repeated: bool = False  # whether the user has said that it will run many times, by `le.jit`


@lru_cache(maxsize=512)
def make_plan(program: Program, context: Context) -> Plan:
    result_bytes = size_in_bytes(*program)
    if result_bytes > context.budget:
        shapes = " and ".join(str(output.shape) for output in program)
        raise over_budget(f"a result of shape {shapes}", result_bytes, context.budget)
    program, faults = make_safe(with_steady_distances(program, context.differentiable))
    strategies = strategies_for(context.backend, context.device)
    allowance = (context.budget - result_bytes) // (KEPT_SHARE if context.differentiable else 2)
    splitter = Splitter(
        context.slots, allowance, lambda node: any(s.recomputes(node) for s in strategies), context.differentiable
    )
    results = tuple(splitter.result(output) for output in simplify(program, bool(context.differentiable)))
    groups = [(group, group.nest) for group in group_jobs(splitter.jobs)]
    held = sum(size_in_bytes(output) for _, nest in groups for output in nest.outputs)
    held += result_bytes - size_in_bytes(*set(results))

    steps, peak, differentiable = [], held, set(context.differentiable)
    # One step counts the ties for an extreme and others find them again. Kernels and torch would not find the same.
    ties_are_fused: bool | None = None
    for group, nest in groups:
        moving = varying(nest.outputs, differentiable)
        differentiable.update(job.target.slot for job in group.jobs if job.nest.outputs[0] in moving)
        outputs, inputs = compact(nest.outputs)
        is_core = any(job.is_core for job in group.jobs)
        has_ties = finds_ties(outputs)
        fused = ties_are_fused if has_ties else None
        own = replace(nest, outputs=outputs)
        given = Resources(context.device, context.budget - held, context.threads, bool(moving), make_plan.cache_clear)
        strategy, plain, reason = _choose(own, context, given, is_core, fused)
        executable, skips = _with_skipping(plain, own, strategy, given, context.is_addressable)
        if has_ties:
            ties_are_fused = strategy.compiles
        targets = tuple((job.target.slot, nest.outputs.index(job.nest.outputs[0])) for job in group.jobs)
        may_skip = executable is not plain
        steps.append(Step(reason, strategy.backend, skips, executable, outputs, inputs, targets, may_skip))
        peak = max(peak, held + executable.workspace)
        if moving and isinstance(executable, Dense):
            held += executable.workspace  # autograd keeps its intermediate values
    return Plan(
        tuple(steps), peak, tuple(source.slot for source in results), tuple(faults.values()), frozenset(differentiable)
    )


def _choose(
    nest: Nest, context: Context, given: Resources, is_core: bool, fused: bool | None
) -> tuple[Strategy, Executable, str]:
    """A strategy, its executable and the reason. `fused` says whether it must be a kernel, or is None."""
    room, dense = given.budget, cast(Dense, DENSE.offer(nest, given))
    if any(not volume(node.binds) for node in postorder(nest.outputs)):
        return DENSE, dense, "its range is empty"
    if dense.is_structured and dense.workspace <= room:
        return DENSE, dense, "its operands are stored, and it fits"

    is_forced = is_core and context.backend != "auto" and not dense.is_structured
    offers, verdicts = _offers(nest, context, given._replace(is_forced=is_forced))
    fitting = {}
    for each, offer in offers.items():
        # What autograd keeps of a dense step stays, and the later steps need room beside it.
        is_kept = each is DENSE and given.is_differentiated and not is_forced
        if offer.workspace <= (room // KEPT_SHARE if is_kept else room):
            fitting[each] = offer
        else:
            verdicts[each.backend] = f"needs {format_bytes(offer.workspace)}"
    if not fitting:
        needed = context.budget - room + min(offer.workspace for offer in offers.values())
        raise over_budget(f"evaluation by {' or '.join(each.backend for each in offers)}", needed, context.budget)
    if alike := {each: offer for each, offer in fitting.items() if each.compiles is fused}:
        verdicts |= {each.backend: "would round ties differently" for each in fitting if each not in alike}
        fitting = alike
    core_runs = REPEATED_RUNS if context.is_repeated else CORE_RUNS if nest.operations >= TOY_OPERATIONS else 1
    runs = core_runs if is_core else HOISTED_RUNS
    costs = {each: offer.seconds + offer.compile_seconds / runs for each, offer in fitting.items()}
    best = min(costs, key=costs.__getitem__)
    if is_forced:
        return best, fitting[best], f'the backend is set to "{best.backend}"'
    estimates = ", ".join(f"{each.backend} {cost * 1e3:.3g} ms" for each, cost in costs.items())
    return best, fitting[best], "; ".join([f"it is estimated fastest ({estimates})", *map(" ".join, verdicts.items())])


def _offers(nest: Nest, context: Context, given: Resources) -> tuple[dict[Strategy, Executable], dict[str, str]]:
    """One executable for each backend, and why the other backends have none."""
    offers: dict[Strategy, Executable] = {}
    verdicts: dict[str, str] = {}
    for strategy in strategies_for(context.backend, context.device):
        name = strategy.backend
        if any(each.backend == name for each in offers) or (given.is_forced and name != context.backend):
            continue
        try:
            if strategy.compiles and not context.is_addressable:
                raise Refusal("torch is recording a graph, or an input is a tensor subclass without memory of its own")
            offers[strategy] = strategy.offer(nest, given)
            verdicts.pop(name, None)
        except Refusal as refusal:
            reason, verdicts[name] = refusal.args[0], f"cannot run it ({refusal})"
    if not offers:
        raise BackendError(f'backend "{context.backend}" cannot run this formula: {reason}. Use "auto".')
    return offers, verdicts


def _with_skipping(
    plain: Executable, nest: Nest, strategy: Strategy, given: Resources, can_read_data: bool
) -> tuple[Executable, Callable[[], str]]:
    """The executable, able to skip by its data if it can be, and what tells a reader about that."""
    if not (nest.kind.terms or nest.kind.standings) or 1 in (nest.lane.size, nest.row.size):
        return plain, str
    from lazyein.backends.skipping.skipping import Skipping, why_nothing_is_skipped

    try:
        if strategy.search is None or not can_read_data:
            raise Refusal("it runs in one piece" if can_read_data else "they cannot be read")
        skipping = Skipping(plain, nest, given.device, given.budget, partial(strategy.search, given))
    except Refusal as refusal:
        return plain, partial(why_nothing_is_skipped, nest, str(refusal))
    return skipping, skipping.describe

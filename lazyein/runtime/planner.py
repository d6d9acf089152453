"""From a program to a plan: simplify, cut into nests, and give each the cheapest strategy that fits."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch

from lazyein._options import format_bytes
from lazyein.backends.nest import Executable, Nest, Refusal
from lazyein.backends.tiled.dense import Dense
from lazyein.backends.tiled.tiles import Tiled
from lazyein.errors import BackendError
from lazyein.formula.checks import make_safe
from lazyein.formula.derivatives import varying
from lazyein.formula.expr import Program, volume
from lazyein.formula.reductions import finds_ties
from lazyein.formula.simplify import simplify
from lazyein.formula.walk import compact, postorder
from lazyein.runtime.grouping import group_jobs
from lazyein.runtime.jobs import Splitter, size_in_bytes
from lazyein.runtime.memory import over_budget
from lazyein.runtime.plan import Plan, Step

# A machine that only runs GPU kernels needs no llvmlite. Elsewhere it is loaded now, or the first evaluation would seem
# to take the library's memory on top of its budget.
if HAS_LLVM := find_spec("llvmlite") is not None:
    import_module("llvmlite.binding")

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


def _compiler(context: Context) -> str | None:
    """The backend whose kernels are among the candidates."""
    if context.backend == "auto":
        return "llvm" if context.device.type == "cpu" else "triton"
    return context.backend if context.backend in ("llvm", "triton") else None


def _backend(module: str) -> Any:
    return import_module(f"lazyein.backends.{module}")  # on first use, since few programs need both compilers


def _kernel(name: str, nest: Nest, context: Context, room: int, is_forced: bool) -> Executable:
    if not context.is_addressable:
        raise Refusal("torch is recording a graph, or an input is a tensor subclass without memory of its own")
    if name == "triton":
        return _backend("triton.fallback").FusedOrTiled(
            nest, context.device, room, is_forced, on_failure=make_plan.cache_clear
        )
    if not HAS_LLVM:
        raise Refusal("llvmlite is not installed")
    return _backend("llvm.mirrored").fastest_kernel(nest, context.device, room, context.threads)


@lru_cache(maxsize=512)
def make_plan(program: Program, context: Context) -> Plan:
    result_bytes = sum(size_in_bytes(output) for output in program)
    if result_bytes > context.budget:
        shapes = " and ".join(str(output.shape) for output in program)
        raise over_budget(f"a result of shape {shapes}", result_bytes, context.budget)
    program, faults = make_safe(program)
    # Tensor cores take a half-precision value as it is, so on a GPU no float32 copy of one is stored.
    stays = _backend("triton.products").widened_from if _compiler(context) == "triton" else None
    allowance = (context.budget - result_bytes) // (KEPT_SHARE if context.differentiable else 2)
    splitter = Splitter(context.slots, allowance, stays=stays)
    results = tuple(splitter.result(output) for output in simplify(program, bool(context.differentiable)))
    groups = [(group, group.nest) for group in group_jobs(splitter.jobs)]
    held = sum(size_in_bytes(output) for _, nest in groups for output in nest.outputs)
    held += result_bytes - sum(size_in_bytes(source) for source in set(results))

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
        executable, reason = _choose(replace(nest, outputs=outputs), context, held, is_core, bool(moving), fused)
        if has_ties:
            ties_are_fused = executable.strategy == "fused"
        targets = tuple((job.target.slot, nest.outputs.index(job.nest.outputs[0])) for job in group.jobs)
        steps.append(Step(reason, executable, outputs, inputs, targets))
        peak = max(peak, held + executable.workspace)
        if moving and isinstance(executable, Dense):
            held += executable.workspace  # autograd keeps its intermediate values
    return Plan(tuple(steps), peak, tuple(source.slot for source in results), tuple(faults.values()))


def _choose(
    nest: Nest, context: Context, held: int, is_core: bool, differentiable: bool, fused: bool | None
) -> tuple[Executable, str]:
    """`fused` says whether it should be a kernel whatever that costs, or is None."""
    room, device = context.budget - held, context.device
    dense = Dense(nest, device, differentiable)
    if any(not volume(node.binds) for node in postorder(nest.outputs)):
        return dense, "its range is empty"
    if dense.strategy == "structured" and dense.workspace <= room:
        return dense, "its operands are stored, and it fits"

    is_forced = is_core and context.backend != "auto" and dense.strategy != "structured"
    makers: dict[str, Callable[[], Executable]] = {"dense": lambda: dense, "tiled": lambda: Tiled(nest, device, room)}
    if (compiler := _compiler(context)) is not None:
        makers[compiler] = partial(_kernel, compiler, nest, context, room, is_forced)
    names = [context.backend] if is_forced else list(makers)
    fitting, verdicts, least = {}, {}, None
    for name in names:
        try:
            candidate = makers[name]()
        except Refusal as refusal:
            if is_forced:
                raise BackendError(f'backend "{name}" cannot run this formula: {refusal}. Use "auto".') from None
            verdicts[name] = f"{name} cannot run it ({refusal})"
            continue
        least = min(least or candidate.workspace, candidate.workspace)
        # What autograd keeps of a dense step stays, and the later steps need room beside it.
        is_kept = candidate is dense and differentiable and not is_forced
        if candidate.workspace <= (room // KEPT_SHARE if is_kept else room):
            fitting[name] = candidate
        else:
            verdicts[name] = f"{name} needs {format_bytes(candidate.workspace)}"
    if not fitting:
        raise over_budget(f"evaluation by {' or '.join(names)}", held + (least or 0), context.budget)
    if alike := {name: each for name, each in fitting.items() if (each.strategy == "fused") is fused}:
        verdicts |= {name: f"{name} would round ties differently" for name in fitting if name not in alike}
        fitting = alike
    runs = _expected_runs(nest, context) if is_core else HOISTED_RUNS
    costs = {name: candidate.seconds + candidate.compile_seconds / runs for name, candidate in fitting.items()}
    best = min(costs, key=costs.__getitem__)
    if is_forced:
        return fitting[best], f'the backend is set to "{best}"'
    estimates = ", ".join(f"{name} {cost * 1e3:.3g} ms" for name, cost in costs.items())
    return fitting[best], "; ".join([f"it is estimated fastest ({estimates})", *verdicts.values()])


def _expected_runs(nest: Nest, context: Context) -> int:
    if context.is_repeated:
        return REPEATED_RUNS
    return CORE_RUNS if nest.operations >= TOY_OPERATIONS else 1

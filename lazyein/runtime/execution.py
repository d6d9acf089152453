"""Running a program, differentiably."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence
from functools import lru_cache, partial

import torch
from torch import Tensor

from lazyein._options import Options
from lazyein._options import options as set_options
from lazyein._progress import LONG_SECONDS, share, showing, tracked
from lazyein._torch import has_own_dispatch, is_autocast_on, is_transformed, no_autocast, unwrapped
from lazyein.backends.nest import Nest
from lazyein.backends.openmp import avoiding_dead_threads
from lazyein.backends.skipping.order import keeping_orders
from lazyein.backends.tiled.dense import Dense
from lazyein.backends.tiled.tiles import Tiled
from lazyein.formula.checks import Fault
from lazyein.formula.derivatives import varying
from lazyein.formula.discarding import in_branches, may_spoil
from lazyein.formula.expr import FALSE, TRUE, Array, Call, Expr, Program, Read, is_inexact, where
from lazyein.formula.radial import has_radial_function, has_slopes, has_stored_squares, with_steady_slopes
from lazyein.formula.reductions import finds_ties, reduce_over
from lazyein.formula.walk import size_in_bytes
from lazyein.runtime.autograd import Looped
from lazyein.runtime.batching import batch_size, run_as_one_batch
from lazyein.runtime.complex_plans import SplitPlan, is_complex, plan_complex
from lazyein.runtime.graphs import run_in_graph
from lazyein.runtime.limits import check_limits, too_deep
from lazyein.runtime.memory import budget_for
from lazyein.runtime.plan import Plan, Step
from lazyein.runtime.planner import Context, make_plan
from lazyein.runtime.ranks import Ranks
from lazyein.runtime.sharing import exchange_bytes, run_shared, split_of
from lazyein.shapes.fakes import is_recorded

logger = logging.getLogger("lazyein")


def plan_for(
    program: Program, tensors: Sequence[Tensor], device: torch.device, options: Options, is_repeated: bool = False
) -> Plan:
    if is_transformed():
        moving = frozenset(slot for slot, tensor in enumerate(tensors) if is_inexact(tensor.dtype))
    else:
        recording = torch.is_grad_enabled()
        moving = frozenset(slot for slot, tensor in enumerate(tensors) if recording and tensor.requires_grad)
    is_addressable = not is_recorded() and not any(map(has_own_dispatch, tensors))
    budget, threads = budget_for(options, device), torch.get_num_threads()
    context = Context(len(tensors), moving, device, budget, options.backend, threads, is_addressable, is_repeated)
    check_limits(program)
    try:
        return plan_complex(program, tensors, context) if is_complex(program) else make_plan(program, context)
    except RecursionError:
        raise too_deep("index arithmetic or conditions are nested too deeply") from None


def run(
    program: Program, tensors: Sequence[Tensor], device: torch.device, options: Options, is_discardable: bool = False
) -> list[Tensor]:
    """The program's outputs, as new tensors. `is_discardable` says that a later `where` may discard some entries."""
    if is_recorded() and all(isinstance(output, Array) for output in program):
        return run_in_graph(program, tensors, device)
    if is_transformed():
        again = partial(run, device=device, options=options, is_discardable=is_discardable)
        if (results := run_as_one_batch(program, tensors, again)) is not None:
            return results
    return run_plan(plan_for(program, tensors, device, options), tensors, device, options, is_discardable)


def run_plan(
    plan: Plan, tensors: Sequence[Tensor], device: torch.device, options: Options, is_discardable: bool = False
) -> list[Tensor]:
    if logger.isEnabledFor(logging.DEBUG):
        logger.debug("running a plan:\n%r", plan)
    if plan._is_slight and options.group is None and not options.progress and not _needs_care(tensors, device):
        return list(plan.steps[0]._executable.run([tensors[slot] for slot in plan.steps[0]._inputs]))
    values, slots = run_steps(plan, plan.steps, tensors, device, options, is_discardable), plan._results
    results = [values[slot].clone() if slot in slots[:place] else values[slot] for place, slot in enumerate(slots)]
    return plan._joined_results(results) if isinstance(plan, SplitPlan) else results


def _needs_care(tensors: Sequence[Tensor], device: torch.device) -> bool:
    is_recording = torch.is_grad_enabled()
    for tensor in tensors:
        if (is_recording and tensor.requires_grad) or tensor.device != device:
            return True
    return is_transformed() or is_autocast_on()


def run_steps(
    plan: Plan,
    steps: Sequence[Step],
    tensors: Sequence[Tensor],
    device: torch.device,
    options: Options,
    is_discardable: bool = False,
) -> dict[int, Tensor]:
    """The inputs, and the results of the plan's first steps, by slot."""
    if isinstance(plan, SplitPlan):
        tensors = plan._split_inputs(tensors)
    values = {slot: tensor if tensor.device == device else tensor.to(device) for slot, tensor in enumerate(tensors)}
    if options.group is not None:
        Ranks(options.group, device).require_agreement(tuple(step._program for step in plan.steps), tensors)
    # The formula has already fixed every dtype, so autocast has no say.
    with showing("evaluating", options.progress), no_autocast(), avoiding_dead_threads(), keeping_orders():
        if plan._faults:
            with share(0):
                if fault := first_fault(plan._faults, list(values.values()), device, options):
                    raise fault.error()
        for step in tracked(steps, weights=[step._executable.seconds for step in steps]):
            if step._executable.seconds > LONG_SECONDS and not step._may_skip:
                logger.info("a step is estimated at %.0f s: %s", step._executable.seconds, step._how())
            results = Running(plan, step, device, options)([values[slot] for slot in step._inputs], is_discardable)
            values.update((slot, results[number]) for slot, number in step._targets)
    return values


def first_fault(
    faults: Iterable[Fault], tensors: Sequence[Tensor], device: torch.device, options: Options
) -> Fault | None:
    def ever(condition: Expr) -> bool:
        (found,) = run(_search(condition), tensors, device, options._replace(backend="auto"))
        found = unwrapped(found)
        return not found.is_meta and bool(found.any())

    for fault in faults:
        both = fault.occurs & fault.is_used
        # Whether an index is out of range at all is often a far smaller search than whether it is then used.
        if (len(fault.occurs.free) == len(both.free) or ever(fault.occurs)) and ever(both):
            return fault
    return None


@lru_cache(maxsize=256)
def _search(condition: Expr) -> Program:
    # As a `where`, a condition on the indices is a mask, so most of its range is skipped.
    return (Array((), reduce_over("amax", condition.free, where(condition, TRUE, FALSE))),)


def _is_differentiated(tensors: Sequence[Tensor]) -> bool:
    return (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)) or is_transformed()


def _run_derivative(
    program: Program, tensors: Sequence[Tensor], options: Options, device: torch.device, is_discardable: bool
) -> Sequence[Tensor]:
    if _is_differentiated(tensors) and has_slopes(program):
        if not has_stored_squares(program):
            return Looped.apply(_Derivative(program, device, options, is_discardable), *tensors)
        program = with_steady_slopes(program)
    return run(program, tensors, device, options, is_discardable)


class _Derivative:
    """A derivative through a distance. It runs as it is, and is differentiated whole, in its slower and steady form."""

    is_derivative, tiled_nest = True, None

    def __init__(self, program: Program, device: torch.device, options: Options, is_discardable: bool) -> None:
        self.program, self.device, self.own_options, self.is_discardable = program, device, options, is_discardable
        self.run = self.run_derivative = partial(_run_derivative, device=device, is_discardable=is_discardable)

    def compute(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return run(self.program, inputs, self.device, self.own_options)

    def within_the_rest(self) -> Options:
        return self.own_options


class Running:
    """One step of one evaluation."""

    is_derivative = False

    def __init__(self, plan: Plan, step: Step, device: torch.device, options: Options) -> None:
        self.plan, self.step, self.device, self.options = plan, step, device, options
        self.program, self.is_discardable = step._program, False
        self.split = None if options.group is None else split_of(step._program, options.group.size())

    def __call__(self, inputs: list[Tensor], are_results_discardable: bool) -> Sequence[Tensor]:
        if not _is_differentiated(inputs) or self.is_left_to_autograd(are_results_discardable):
            return self.compute(inputs)
        return Looped.apply(self, *inputs)

    def is_left_to_autograd(self, are_results_discardable: bool = False) -> bool:
        """Otherwise `Looped` differentiates it. This also settles `is_discardable`."""
        self.is_discardable, needs_formulas = _hazards(self.plan, are_results_discardable)[self.step]
        if not isinstance(self.step._executable, Dense) or self.split is not None or needs_formulas:
            return False
        # A batch for which it is too large gets a plan of its own, from `Looped`.
        members = batch_size()
        return members == 1 or members * self.plan.peak_bytes <= budget_for(self.options, self.device)

    def run(self, program: Program, tensors: Sequence[Tensor], options: Options) -> list[Tensor]:
        """A program that `vmap` or ranks have made of the step."""
        return run(program, tensors, self.device, options, self.is_discardable)

    def run_derivative(self, program: Program, tensors: Sequence[Tensor], options: Options) -> Sequence[Tensor]:
        return _run_derivative(program, tensors, options, self.device, self.is_discardable)

    @property
    def tiled_nest(self) -> Nest | None:
        executable = self.step._executable
        return executable.nest if isinstance(executable, Tiled) and self.split is None else None

    def compute(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if self.split is None:
            return self.step._executable.run(inputs)
        program, ranks = self.step._program, Ranks(self.options.group, self.device)
        options = self.within_the_rest(exchange_bytes(program, self.split, ranks.count))._replace(group=None)
        if finds_ties(program):  # a share is planned anew, and must round as the plan's other steps do
            options = options._replace(backend=self.step._backend)
        with set_options(group=None):  # a node's own route may evaluate too, and only this rank runs this part
            return run_shared(program, inputs, self.split, ranks, partial(self.run, options=options))

    @property
    def own_options(self) -> Options:
        """A backend that was not forced on the step is not forced on what is made of it."""
        return self.options if self.step._backend == self.options.backend else self.options._replace(backend="auto")

    def within_the_rest(self, reserved: int = 0) -> Options:
        """The options for work that runs while this evaluation's stored values are still held."""
        steps = self.plan.steps
        stored = sum(
            size_in_bytes(s._program[n]) for s in steps for slot, n in s._targets if slot not in self.plan._results
        )
        kept = [s._executable.workspace for s in steps if s.strategy == "dense" and s is not self.step]
        stored = min(stored + sum(kept), self.plan.peak_bytes - self.step._executable.workspace)
        room = max(budget_for(self.options, self.device) - stored - reserved, 1)
        return self.own_options._replace(max_memory=room)


@lru_cache(maxsize=512)
def _hazards(plan: Plan, are_results_discardable: bool) -> dict[Step, tuple[bool, bool]]:
    """For each step: whether a later one may discard its values, and whether torch's autograd could get it wrong."""
    hazards, discardable = {}, set(plan._results if are_results_discardable else ())
    for step in reversed(plan.steps):
        moving = varying(step._program, [place for place, slot in enumerate(step._inputs) if slot in plan._moving])
        is_discardable = any(slot in discardable for slot, _ in step._targets)
        exposed = moving if is_discardable else in_branches(step._program, moving)
        discardable.update(step._inputs[node.source.slot] for node in exposed if isinstance(node, Read))
        may_spread_nan = any(map(may_spoil, exposed))
        # A node's own route is differentiated whole either way, and autograd need not run it again.
        is_route = any(isinstance(node, Call) and not node.function.is_formula for node in moving)
        needs_formulas = (may_spread_nan or has_radial_function(moving)) and not is_route
        hazards[step] = is_discardable and may_spread_nan, needs_formulas
    return hazards

"""What the backward pass of an evaluation will do, for `explain`. A real one plans each step as it gets there."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import torch

from lazyein._options import Options
from lazyein.backends.nest import Executable
from lazyein.backends.tiled.recompute import can_recompute
from lazyein.formula.walk import size_in_bytes, sources
from lazyein.runtime.execution import Running, plan_for
from lazyein.runtime.plan import Plan, Step
from lazyein.runtime.transforms import backward_program, peaks_of

# The gradient of a torch call is about two calls of its size.
BACKWARD_WORK = 2


def with_backward(plan: Plan, device: torch.device, options: Options) -> Plan:
    """The plan, followed by the steps that give each input its gradient from those of all the results."""
    written = [slot for step in plan.steps for slot, _ in step._targets]
    unused = count(max(written, default=0) + 1)
    reached, steps, peak = set(plan._results) & plan._moving, list(plan.steps), 0
    gradient_bytes = {slot: size_in_bytes(step._program[n]) for step in plan.steps for slot, n in step._targets}
    for number, step in reversed(list(enumerate(plan.steps, 1))):
        if not reached.isdisjoint(slot for slot, _ in step._targets):
            own = _backward_of(Running(plan, step, device, options), reached, unused)
            steps += [replace(each, _differentiates=number) for each in own.steps]
            peak = max(peak, own.peak_bytes)
            reached.update(slot for slot in step._inputs if slot in plan._moving)
            gradient_bytes |= {step._inputs[source.slot]: size_in_bytes(source) for source in sources(step._program)}
    # Autograd holds each gradient so far, and a second one while it adds a term.
    held = 2 * sum(gradient_bytes[slot] for slot in reached)
    return replace(plan, steps=tuple(steps), peak_bytes=plan.peak_bytes + held + peak)


def _backward_of(running: Running, reached: Collection[int], unused: Iterator[int]) -> Plan:
    step, moving = running.step, running.plan._moving
    read = {source.slot: _blank(source) for source in sources(step._program)}
    wanted = tuple(slot in moving for slot in step._inputs)
    leaves = [read[place] for place, is_wanted in enumerate(wanted) if is_wanted]
    if running.is_left_to_autograd():
        return _by_torch(step, "torch differentiates its own calls", 0)
    if running.tiled_nest is not None and can_recompute(running.tiled_nest, leaves):
        return _by_torch(step, "its functions have no fused form, so torch differentiates each tile", 1)

    slots_of = {number: slot for slot, number in step._targets if slot in reached}
    given = tuple(number in slots_of for number in range(len(step._program)))
    program, operands, owners = backward_program(step._program, wanted, given, False)
    blanks = [_blank(source) for source in sources(program)]
    plan = plan_for(program, blanks, running.device, running.within_the_rest())
    known = [
        *(f"t{slot}" for slot in step._inputs),
        *("peak" for _ in peaks_of(step._program)),
        *(f"dt{slots_of.get(number)}" for number in range(len(step._program))),
    ]
    names = {place: known[operand] for place, operand in enumerate(operands)}
    names |= {slot: f"dt{step._inputs[owner]}" for slot, owner in zip(plan._results, owners, strict=True)}
    names |= {slot: f"t{next(unused)}" for each in plan.steps for slot, _ in each._targets if slot not in names}
    return replace(plan, steps=tuple(replace(each, _names=names) for each in plan.steps))


def _blank(source: Any) -> torch.Tensor:
    return torch.empty(source.shape, dtype=source.dtype, device="meta")


def _by_torch(step: Step, reason: str, recomputations: int) -> Plan:
    forward = step._executable
    executable: Any = _Autograd(forward, forward.flops * (BACKWARD_WORK + recomputations))
    own = replace(step, reason=reason, _skips=str, _executable=executable, _targets=())
    return Plan((own,), (BACKWARD_WORK + recomputations) * forward.workspace, (), (), frozenset())


@dataclass(frozen=True)
class _Autograd:
    """What a plan shows of work that torch's autograd does."""

    forward: Executable
    flops: int

    def __getattr__(self, name: str) -> Any:
        return getattr(self.forward, name)

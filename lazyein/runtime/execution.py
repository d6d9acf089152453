"""Running a program, differentiably."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd import forward_ad

from lazyein._options import Options
from lazyein.backends.tiled.dense import Dense
from lazyein.formula.checks import Fault
from lazyein.formula.derivatives import varying
from lazyein.formula.expr import FALSE, TRUE, Array, Expr, Program, is_inexact, where
from lazyein.formula.reductions import reduce_over
from lazyein.runtime.memory import budget_for
from lazyein.runtime.plan import Plan, Step
from lazyein.runtime.planner import Context, make_plan
from lazyein.runtime.transforms import backward_program, batched_program, forward_program, peaks_of


def _is_transformed() -> bool:
    """Whether this runs under torch.func or forward-mode autograd, where `requires_grad` does not tell all."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def plan_for(program: Program, tensors: Sequence[Tensor], device: torch.device, options: Options) -> Plan:
    if _is_transformed():
        moving = frozenset(slot for slot, tensor in enumerate(tensors) if is_inexact(tensor.dtype))
    else:
        recording = torch.is_grad_enabled()
        moving = frozenset(slot for slot, tensor in enumerate(tensors) if recording and tensor.requires_grad)
    is_addressable = all(type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ for tensor in tensors)
    budget, threads = budget_for(options, device), torch.get_num_threads()
    return make_plan(program, Context(len(tensors), moving, device, budget, options.backend, threads, is_addressable))


def run(program: Program, tensors: Sequence[Tensor], device: torch.device, options: Options) -> list[Tensor]:
    """The program's outputs, as new tensors."""
    plan = plan_for(program, tensors, device, options)
    values = {slot: tensor if tensor.device == device else tensor.to(device) for slot, tensor in enumerate(tensors)}
    with torch._C._DisableAutocast():  # the formula has already fixed every dtype
        if plan._faults and (fault := first_fault(plan._faults, list(values.values()), device, options)):
            raise fault.error()
        for step in plan.steps:
            results = _run_step(step, [values[slot] for slot in step._inputs], device, options)
            values.update((slot, results[number]) for slot, number in step._targets)
    slots = plan._results
    return [values[slot].clone() if slot in slots[:place] else values[slot] for place, slot in enumerate(slots)]


def first_fault(
    faults: Iterable[Fault], tensors: Sequence[Tensor], device: torch.device, options: Options
) -> Fault | None:
    def ever(condition: Expr) -> bool:
        (found,) = run(_search(condition), tensors, device, options._replace(backend="auto"))
        while _functorch.is_functorch_wrapped_tensor(found):
            found = _functorch.get_unwrapped(found)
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


def _run_step(step: Step, inputs: list[Tensor], device: torch.device, options: Options) -> Sequence[Tensor]:
    is_recorded = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
    if isinstance(step._executable, Dense) or not (is_recorded or _is_transformed()):
        return step._executable.run(inputs)
    return _Looped.apply(step, device, options, *inputs)


class _Looped(torch.autograd.Function):
    """A fused or tiled step. Its derivatives are programs too, so every order of them is planned the same way."""

    @staticmethod
    def forward(step: Step, device: torch.device, options: Options, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(step._executable.run(inputs))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        step, ctx.device, ctx.options, *tensors = inputs
        ctx.program = step._program
        ctx.constant = _constant_outputs(step._program, len(tensors))
        saved = [*tensors, *(output[number] for number in peaks_of(step._program))]
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)
        ctx.mark_non_differentiable(*(output[number] for number in ctx.constant))
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Tensor | None, ...]:
        wanted, operands = ctx.needs_input_grad[3:], [*ctx.saved_tensors, *cotangents]
        program, slots, owners = backward_program(ctx.program, wanted, tuple(g is not None for g in cotangents))
        gradients: dict[int, Tensor] = {}
        for owner, term in zip(
            owners, run(program, [operands[slot] for slot in slots], ctx.device, ctx.options), strict=True
        ):
            gradients[owner] = gradients[owner] + term if owner in gradients else term
        cast = {slot: gradient.to(operands[slot].dtype) for slot, gradient in gradients.items()}
        return None, None, None, *map(cast.get, range(len(wanted)))

    @staticmethod
    def jvp(ctx: Any, *directions: Any) -> tuple[Tensor | None, ...]:
        tangents = directions[3:]
        program, slots = forward_program(ctx.program, tuple(tangent is not None for tangent in tangents))
        operands = [*ctx.saved_tensors, *tangents]
        results = run(program, [operands[slot] for slot in slots], ctx.device, ctx.options)
        return tuple(None if number in ctx.constant else result for number, result in enumerate(results))

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[int | None], *arguments: Any) -> tuple[tuple[Tensor, ...], int]:
        step, device, options, *inputs = arguments
        program = batched_program(step._program, tuple(dim is not None for dim in in_dims[3:]), info.batch_size)
        moved = [x if dim is None else x.movedim(dim, 0) for x, dim in zip(inputs, in_dims[3:], strict=True)]
        return tuple(run(program, moved, device, options)), 0


@lru_cache(maxsize=512)
def _constant_outputs(program: Program, inputs: int) -> list[int]:
    moving = varying(program, range(inputs))
    return [number for number, output in enumerate(program) if output not in moving]

"""Derivatives of a step that is not plain torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import Parameter

from lazyein._options import Options
from lazyein._progress import showing
from lazyein._torch import forward_grad_mode, is_legacy_batched, is_transformed, no_autocast
from lazyein.backends.inputs import require_intact
from lazyein.backends.skipping.order import keeping_orders, kept_orders
from lazyein.backends.tiled.recompute import can_recompute, recomputed_gradients
from lazyein.backends.tiled.tiles import Tiled
from lazyein.formula.derivatives import varying
from lazyein.formula.expr import Program
from lazyein.formula.radial import with_steady_slopes
from lazyein.formula.walk import sources
from lazyein.runtime.eager import entry_point
from lazyein.runtime.memory import advising, backward_budget, budget_for
from lazyein.runtime.transforms import backward_program, batched_program, forward_program, peaks_of, reading_peaks
from lazyein.runtime.winners import at_winners, extremes_of
from lazyein.shapes.fakes import is_recorded


class Looped(torch.autograd.Function):
    """A fused, tiled or shared step. Its derivatives are programs too, so every order is planned the same way."""

    @staticmethod
    def forward(running: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(running.compute(inputs))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        running, *tensors = inputs
        ctx.device, ctx.options = running.device, running.within_the_rest()
        ctx.options = ctx.options._replace(max_memory=backward_budget(ctx.options.max_memory))
        ctx.program, ctx.nest, ctx.is_discardable = running.program, running.tiled_nest, running.is_discardable
        ctx.run, ctx.is_derivative, ctx.orders = running.run_derivative, running.is_derivative, kept_orders()
        ctx.sources, ctx.constant = _sources_of(ctx.program), _constant_outputs(ctx.program, len(tensors))
        saved = [*tensors, *(output[number] for number in peaks_of(ctx.program))]
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)
        # Copies, since the user may change the results in place.
        ctx.extremes = [
            output[n].detach().clone() for n in extremes_of(ctx.program) if _are_readable(ctx.device, tensors)
        ]
        ctx.mark_non_differentiable(*(output[number] for number in ctx.constant))
        ctx.set_materialize_grads(False)

    @staticmethod
    @entry_point
    @advising("Differentiate a smaller result, or by fewer inputs at a time")
    def backward(ctx: Any, *cotangents: Any) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors  # Under torch's `checkpoint` they can be read only once.
        for source in () if is_transformed() or is_recorded() else ctx.sources:
            require_intact(saved[source.slot], source)
        wanted = ctx.needs_input_grad[1:]
        # The batched gradients of torch.autograd.functional's `vectorize` can pass only through plain torch.
        is_batched = any(g is not None and is_legacy_batched(g) for g in cotangents)
        options = ctx.options._replace(backend="dense") if is_batched else ctx.options
        gradients = None if is_batched else _by_recomputing(ctx, saved, wanted, cotangents)
        if gradients is None:
            can_look = not (is_batched or torch.is_grad_enabled()) and _are_readable(ctx.device, saved)
            by_formulas = _prepared(ctx, saved, cotangents, options, can_look)
            # Dropping NaNs slows kernels and keeps products from BLAS, so if possible it waits until one appears.
            can_retry = ctx.is_discardable and can_look
            gradients = by_formulas(ctx.is_discardable and not can_retry)
            if can_retry and _has_nan(gradients):
                gradients.clear()
                gradients = by_formulas(True)
        cast = {slot: gradient.to(saved[slot].dtype) for slot, gradient in gradients.items()}
        return None, *map(cast.get, range(len(wanted)))

    @staticmethod
    def jvp(ctx: Any, *directions: Any) -> tuple[Tensor | None, ...]:
        tangents = directions[1:]
        program, slots = forward_program(_differentiated(ctx), tuple(tangent is not None for tangent in tangents))
        operands = [*ctx.saved_tensors, *tangents]
        # Torch calls this with forward mode off, which would hide plain torch steps from any outer jvp.
        with forward_grad_mode(True):
            primals = [forward_ad.unpack_dual(operands[slot], level=0).primal for slot in slots]
            results = ctx.run(program, primals, options=ctx.options)
        return tuple(None if number in ctx.constant else result for number, result in enumerate(results))

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[int | None], *arguments: Any) -> tuple[tuple[Tensor, ...], int]:
        running, *inputs = arguments
        program = batched_program(running.program, tuple(dim is not None for dim in in_dims[1:]), info.batch_size)
        moved = [x if dim is None else x.movedim(dim, 0) for x, dim in zip(inputs, in_dims[1:], strict=True)]
        return tuple(running.run(program, moved, options=running.own_options)), 0


def _differentiated(ctx: Any) -> Program:
    return with_steady_slopes(ctx.program) if ctx.is_derivative else ctx.program


def _prepared(
    ctx: Any, saved: Sequence[Tensor], cotangents: Sequence[Any], options: Options, can_look: bool
) -> Callable[[bool], dict[int, Tensor]]:
    """The backward pass by formulas, as a function of whether it drops the NaNs of discarded values."""

    def run(program: Program, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        with keeping_orders(ctx.orders):
            return ctx.run(program, tensors, options=options)

    forward, wanted, given = _differentiated(ctx), ctx.needs_input_grad[1:], tuple(g is not None for g in cotangents)
    inputs, peaks = saved[: len(wanted)], saved[len(wanted) :]
    forward, winners = at_winners(forward, inputs, ctx.extremes, run) if can_look and ctx.extremes else (forward, [])
    wanted, operands = (*wanted, *[False] * len(winners)), [*inputs, *winners, *peaks, *cotangents]

    def by_formulas(is_discardable: bool) -> dict[int, Tensor]:
        program, slots, owners = backward_program(forward, wanted, given, is_discardable)
        gradients: dict[int, Tensor] = {}
        for owner, term in zip(owners, run(program, [operands[slot] for slot in slots]), strict=True):
            gradients[owner] = gradients[owner] + term if owner in gradients else term
        return gradients

    return by_formulas


def _are_readable(device: torch.device, tensors: Sequence[Tensor]) -> bool:
    """Whether they are numbers that can be read without waiting for a device."""
    is_plain = device.type == "cpu" and not is_recorded() and all(type(t) in (Tensor, Parameter) for t in tensors)
    return is_plain and not is_transformed()


def _has_nan(gradients: dict[int, Tensor]) -> bool:
    return any(gradient.sum().isnan() for gradient in gradients.values())


def _by_recomputing(
    ctx: Any, tensors: Sequence[Tensor], wanted: Sequence[bool], cotangents: Sequence[Any]
) -> dict[int, Tensor] | None:
    """The gradients of a tiled step that calls unfused functions, if only the first order is asked for."""
    if ctx.nest is None or torch.is_grad_enabled() or is_transformed():
        return None
    given = [
        pair for pair in zip(reading_peaks(ctx.program, len(wanted)), cotangents, strict=True) if pair[1] is not None
    ]
    nest = replace(ctx.nest, outputs=tuple(output for output, _ in given))
    slots = [slot for slot, is_wanted in enumerate(wanted) if is_wanted]
    if not can_recompute(nest, [tensors[slot] for slot in slots]):
        return None
    room = budget_for(ctx.options, ctx.device) - 3 * sum(tensors[slot].nbytes for slot in slots)
    tiled = Tiled(nest, ctx.device, room, keeps_all=True)
    if tiled.workspace > room:
        return None
    with showing("differentiating", ctx.options.progress), no_autocast():
        gradients = recomputed_gradients(tiled, tensors, slots, [g for _, g in given])
    # Autograd can make a NaN of what a `where` discards, which derivative formulas do not.
    return None if _has_nan(gradients) else gradients


_sources_of = lru_cache(maxsize=512)(sources)


@lru_cache(maxsize=512)
def _constant_outputs(program: Program, inputs: int) -> list[int]:
    moving = varying(program, range(inputs))
    return [number for number, output in enumerate(program) if output not in moving]

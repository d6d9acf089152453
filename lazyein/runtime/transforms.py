"""The programs for a step's backward pass, its forward derivative and its batched form."""

from __future__ import annotations

from functools import lru_cache

from lazyein.formula.derivatives import pullback, pushforward
from lazyein.formula.expr import Array, Expr, Program, Read, Scatter, Source, Var
from lazyein.formula.radial import with_cancelled_slopes, with_steady_quotients
from lazyein.formula.symmetric_gradients import join_symmetric_terms
from lazyein.formula.walk import compact, replace, rewrite, sources


def peaks_of(program: Program) -> list[int]:
    """The outputs that derivatives reuse. Nothing else of a step's is saved."""
    return [number for number, output in enumerate(program) if output.body.label == "peak"]


def reading_peaks(program: Program, first_slot: int) -> Program:
    peaks = [program[number] for number in peaks_of(program)]
    reads = {p.body: Read(Source(first_slot + n, p.shape, p.dtype), p.binds) for n, p in enumerate(peaks)}
    return replace(program, reads)


@lru_cache(maxsize=512)
def backward_program(
    program: Program, wanted: tuple[bool, ...], given: tuple[bool, ...], is_discardable: bool
) -> tuple[Program, tuple[int, ...], tuple[int, ...]]:
    """The gradient's terms, the operands that they read, and the input that each term belongs to.

    Operands are numbered through the inputs, the peaks, and then the gradient of each output, `given` or not.
    """
    first = len(wanted) + len(peaks_of(program))
    cotangents = [Source(first + n, out.shape, out.dtype) if given[n] else None for n, out in enumerate(program)]
    slots = {slot for slot, is_wanted in enumerate(wanted) if is_wanted}
    terms = join_symmetric_terms(
        pullback(with_steady_quotients(reading_peaks(program, len(wanted))), cotangents, slots, is_discardable)
    )
    return *compact(with_cancelled_slopes(tuple(term for _, term in terms))), tuple(slot for slot, _ in terms)


@lru_cache(maxsize=512)
def forward_program(program: Program, given: tuple[bool, ...]) -> tuple[Program, tuple[int, ...]]:
    """The outputs' tangents, and the operands that they read: inputs, peaks, then the tangent of each input."""
    first = len(given) + len(peaks_of(program))
    tangents = {s.slot: s._replace(slot=first + s.slot) for s in sources(program) if given[s.slot]}
    derivatives = pushforward(with_steady_quotients(reading_peaks(program, len(given))), tangents)
    return compact(with_cancelled_slopes(derivatives))


@lru_cache(maxsize=512)
def batched_program(program: Program, batched: tuple[bool, ...], size: int) -> Program:
    """The program with a new first axis on each output, and on the inputs that are `batched`."""
    batch = Var("batch", max((len(output.binds) for output in program), default=0), size)  # unlike an earlier one

    def widen(node: Expr) -> Expr:
        if isinstance(node, Read) and batched[node.source.slot]:
            return Read(node.source._replace(shape=(size, *node.source.shape)), (batch, *node.args))
        return node

    return tuple(
        Scatter((batch, *output.binds), output.body, (batch, *output.targets), (size, *output.shape))
        if isinstance(output, Scatter)
        else Array((batch, *output.binds), output.body)
        for output in rewrite(program, widen)
    )

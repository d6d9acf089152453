"""Approximate products of matrices that are functions of features, and their derivatives.

A derivative is a product with other such matrices, which get a design and a check of their own.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lazyein._options import Options, current_options, options
from lazyein._progress import showing
from lazyein._torch import is_legacy_batched, is_only_differentiated, no_autocast
from lazyein.backends.nest import Refusal
from lazyein.backends.openmp import avoiding_dead_threads
from lazyein.farfield.design import logger
from lazyein.farfield.designs import Designs
from lazyein.farfield.functions import COLUMN, SIDES, derivatives, over
from lazyein.farfield.passes import Job
from lazyein.formula.expr import Array, Expr, Read, Source, Var
from lazyein.formula.reductions import total
from lazyein.runtime.eager import entry_point
from lazyein.runtime.execution import run
from lazyein.runtime.memory import backward_budget, current_budget, narrowed
from lazyein.runtime.precision import in_full_precision

# Derivatives are promised ten times the tolerance. Their norms are less like those of their sums, hence the reserve.
DERIVATIVE_FACTOR = 3


class Request(NamedTuple):
    """Some products. Each names its matrix, whether that is transposed, and its vectors by their number."""

    designs: Designs
    functions: tuple[Expr, ...]
    shape: tuple[int, int]
    tol: float
    products: tuple[tuple[int, bool, int], ...]
    slots: int  # how many features come before the vectors
    is_derivative: bool = False


def products(request: Request, *tensors: Tensor) -> Sequence[Tensor]:
    """From the features and the vectors, one in each row, to the requested products."""
    if is_only_differentiated() and not any(map(is_legacy_batched, tensors)):
        return _Products.apply(request, *tensors)
    settings = (
        current_options()._replace(backend="dense") if any(map(is_legacy_batched, tensors)) else current_options()
    )
    return run(_exact(request, tensors), tensors, tensors[-1].device, settings)


def _approximately(request: Request, tensors: Sequence[Tensor]) -> list[Tensor]:
    features, vectors = tensors[: request.slots], [x.detach() for x in tensors[request.slots :]]
    jobs = [Job(matrix, is_transposed, vectors[number]) for matrix, is_transposed, number in request.products]
    if not all(_is_finite(job.vectors) for job in jobs):
        raise Refusal("a vector is not finite")
    tol = request.tol * (DERIVATIVE_FACTOR if request.is_derivative else 1)
    design = request.designs.of(request.functions, features, tol)
    budget = request.designs.room(vectors[0].device) + design.held_bytes
    with showing("approximating", current_options().progress), no_autocast(), avoiding_dead_threads():
        results = design.products(jobs, budget)
    if not all(map(_is_finite, results)):  # Only the exact product has NaN in the right places.
        raise Refusal("its result is not finite")
    return results


class _Products(torch.autograd.Function):
    @staticmethod
    @in_full_precision
    def forward(request: Request, *tensors: Tensor) -> tuple[Tensor, ...]:
        try:
            return tuple(_approximately(request, tensors))
        except Refusal as refusal:
            logger.info("a %s is exact, since %s", "gradient" if request.is_derivative else "product", refusal)
        device = tensors[-1].device
        with narrowed(request.designs.room(device), device):
            return tuple(run(_exact(request, tensors), tensors, device, current_options()))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.request, *tensors = inputs
        ctx.options = current_options()._replace(max_memory=backward_budget(current_budget(tensors[-1].device)))
        ctx.save_for_backward(*tensors)

    @staticmethod
    @entry_point
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        request, tensors, wanted = ctx.request, ctx.saved_tensors, ctx.needs_input_grad[1:]
        settings: Options = ctx.options
        gradients: dict[int, Tensor] = {}
        with options(**settings._asdict()):
            for place, term in (
                *_by_vectors(request, tensors, cotangents, wanted),
                *_by_features(request, tensors, cotangents, wanted),
            ):
                term = term.to(tensors[place].dtype)
                gradients[place] = gradients[place] + term if place in gradients else term
        return None, *map(gradients.get, range(len(tensors)))


def _is_finite(x: Tensor) -> bool:
    return bool(x.sum().isfinite())


def _by_vectors(
    request: Request, tensors: Sequence[Tensor], cotangents: Sequence[Tensor], wanted: Sequence[bool]
) -> list[tuple[int, Tensor]]:
    """The transposes of the same matrices."""
    chosen = [(n, each) for n, each in enumerate(request.products) if wanted[request.slots + each[2]]]
    if not chosen:
        return []
    mirrored = tuple((matrix, not is_transposed, n) for n, (matrix, is_transposed, _) in chosen)
    results = products(request._replace(products=mirrored), *tensors[: request.slots], *cotangents)
    return [(request.slots + each[2], result) for (_, each), result in zip(chosen, results, strict=True)]


def _by_features(
    request: Request, tensors: Sequence[Tensor], cotangents: Sequence[Tensor], wanted: Sequence[bool]
) -> list[tuple[int, Tensor]]:
    """The derivative of uᵀ A v by a feature is u · (∂A v) if it is a row's, and v · (∂Aᵀ u) if it is a column's."""
    slots, vectors = frozenset(n for n in range(request.slots) if wanted[n]), [*tensors[request.slots :], *cotangents]
    functions: dict[Expr, int] = {}
    needed, uses = [], []
    for place, (matrix, is_transposed, number) in enumerate(request.products):
        own = len(vectors) - len(cotangents) + place
        u, v = (number, own) if is_transposed else (own, number)
        for by, function in derivatives(request.functions[matrix], slots, request.is_derivative).items():
            is_of_columns = COLUMN in by.free
            needed.append((functions.setdefault(function, len(functions)), is_of_columns, u if is_of_columns else v))
            uses.append((by, vectors[v if is_of_columns else u]))
    if not needed:
        return []
    derived = request._replace(functions=tuple(functions), products=tuple(needed), is_derivative=True)
    results = products(derived, *tensors[: request.slots], *vectors)
    terms = ((by, result * other) for (by, other), result in zip(uses, results, strict=True))
    return [(by.source.slot, term.sum(0) if by.free else term.sum()) for by, term in terms]


def _exact(request: Request, tensors: Sequence[Tensor]) -> tuple[Array, ...]:
    arrays = []
    for matrix, is_transposed, number in request.products:
        vectors = tensors[request.slots + number]
        kept, summed = (Var("axis", n, size) for n, size in enumerate(request.shape[:: -1 if is_transposed else 1]))
        (entry,) = over(
            [request.functions[matrix]], dict(zip(SIDES[:: -1 if is_transposed else 1], (kept, summed), strict=True))
        )
        vector = Var("axis", 2, len(vectors))
        weight = Read(Source(request.slots + number, tuple(vectors.shape), vectors.dtype), (vector, summed))
        arrays.append(Array((vector, kept), total([summed], entry * weight)))
    return tuple(arrays)

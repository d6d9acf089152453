"""Approximate products of matrices that are functions of features, and their derivatives.

A derivative is a product with other such matrices, which get a design and a check of their own.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lazyein._options import Options, current_options, options
from lazyein._progress import showing
from lazyein._torch import no_autocast
from lazyein.backends.nest import Refusal
from lazyein.backends.openmp import avoiding_dead_threads
from lazyein.farfield.design import Design, Job, logger
from lazyein.farfield.functions import COLUMN, SIDES, at, derivatives, feature, over
from lazyein.farfield.kernels import kernels_of
from lazyein.formula.expr import Array, Expr, Read, Source, Var
from lazyein.formula.reductions import total
from lazyein.runtime.eager import entry_point
from lazyein.runtime.execution import run
from lazyein.runtime.memory import backward_budget, current_budget, narrowed

# A tolerance must be this many roundings of the dtype, or more.
MIN_ROUNDINGS = 16
# Derivatives are promised ten times the tolerance. Their norms are less like those of their sums, hence the reserve.
DERIVATIVE_FACTOR = 4
# A matrix keeps its own design, and those of so many sets of derivatives.
MAX_DESIGNS = 3


class Matrices:
    """The designs of one matrix and its derivatives. They are kept for as long as its features have the same values."""

    def __init__(self, share: float = 1) -> None:
        self._share, self._lock = share, threading.RLock()
        self._features: Sequence[Tensor] = ()
        self._designs: dict[Any, tuple[Design | str, int]] = {}

    def design(self, functions: tuple[Expr, ...], features: Sequence[Tensor], tol: float) -> Design | str:
        """The design, or why there is none."""
        with self._lock, torch.no_grad(), torch.inference_mode(False), no_autocast(), avoiding_dead_threads():
            if len(features) != len(self._features) or not all(map(_is_same, features, self._features)):
                self._designs = {}
                self._features = [x.detach().clone() for x in features]
            key, budget = (functions, tol), int(current_budget(features[0].device) * self._share)
            known, its_budget = self._designs.get(key, ("", -1))
            if isinstance(known, str) and its_budget < budget and (its_budget < 0 or "budget" in known):
                self._designs.pop(key, None)
                while len(self._designs) >= MAX_DESIGNS:
                    self._designs.popitem()
                self._designs[key] = self._designed(functions, tol, budget - self.held_bytes), budget
            return self._designs[key][0]

    @property
    def held_bytes(self) -> int:
        return sum(design.held_bytes for design, _ in self._designs.values() if isinstance(design, Design))

    def _designed(self, functions: tuple[Expr, ...], tol: float, budget: int) -> Design | str:
        features = self._features
        try:
            if tol < MIN_ROUNDINGS * torch.finfo(functions[0].dtype).eps:
                raise Refusal(f"rounding in {functions[0].dtype} is too coarse for this tolerance")
            if not all(bool(x.isfinite().all()) for x in features):
                raise Refusal("an input is not finite")
            # Equal features become one, so that equal points are known to be the same.
            firsts = [next(n for n, other in enumerate(features) if _is_same(x, other)) for x in features]
            merged = at(functions, lambda x: feature(firsts[x.source.slot], x.dtype, *x.free) if x.free else x)
            with showing("approximating", current_options().progress):
                return Design(kernels_of(merged), features, tol, budget)
        except Refusal as refusal:
            logger.info("a product is exact, since %s", refusal)
            return str(refusal)


def _is_same(a: Tensor, b: Tensor) -> bool:
    return a is b or ((a.dtype, a.device) == (b.dtype, b.device) and torch.equal(a, b))


class Request(NamedTuple):
    """Some products. Each names its matrix, whether that is transposed, and its vectors by their number."""

    matrices: Matrices
    functions: tuple[Expr, ...]
    shape: tuple[int, int]
    tol: float
    products: tuple[tuple[int, bool, int], ...]
    slots: int  # how many features come before the vectors
    is_derivative: bool = False


class Products(torch.autograd.Function):
    """From the features and the vectors, one in each row, to the requested products."""

    @staticmethod
    def forward(request: Request, *tensors: Tensor) -> tuple[Tensor, ...]:
        features, vectors = tensors[: request.slots], [x.detach() for x in tensors[request.slots :]]
        jobs = [Job(matrix, is_transposed, vectors[number]) for matrix, is_transposed, number in request.products]
        tol = request.tol * (DERIVATIVE_FACTOR if request.is_derivative else 1)
        design, device = request.matrices.design(request.functions, features, tol), vectors[0].device
        if isinstance(design, Design) and all(map(_is_finite, vectors)):
            budget = current_budget(device) - request.matrices.held_bytes + design.held_bytes
            try:
                with showing("approximating", current_options().progress), no_autocast(), avoiding_dead_threads():
                    results = design.products(jobs, budget)
                if all(map(_is_finite, results)):  # Otherwise only the exact product has NaN in the right places.
                    return tuple(result.clone() if len(results) > 1 else result for result in results)
            except Refusal as refusal:
                logger.info("a product is exact, since %s", refusal)
        with narrowed(max(current_budget(device) - request.matrices.held_bytes, current_budget(device) // 4), device):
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
    products = tuple((matrix, not is_transposed, n) for n, (matrix, is_transposed, _) in chosen)
    results = Products.apply(request._replace(products=products), *tensors[: request.slots], *cotangents)
    return [(request.slots + each[2], result) for (_, each), result in zip(chosen, results, strict=True)]


def _by_features(
    request: Request, tensors: Sequence[Tensor], cotangents: Sequence[Tensor], wanted: Sequence[bool]
) -> list[tuple[int, Tensor]]:
    """The derivative of uᵀ A v by a feature is u · (∂A v) if it is a row's, and v · (∂Aᵀ u) if it is a column's."""
    slots, vectors = frozenset(n for n in range(request.slots) if wanted[n]), [*tensors[request.slots :], *cotangents]
    functions: dict[Expr, int] = {}
    products, uses = [], []
    for place, (matrix, is_transposed, number) in enumerate(request.products):
        own = len(vectors) - len(cotangents) + place
        u, v = (number, own) if is_transposed else (own, number)
        for by, function in derivatives(request.functions[matrix], slots, request.is_derivative).items():
            is_of_columns = COLUMN in by.free
            products.append((functions.setdefault(function, len(functions)), is_of_columns, u if is_of_columns else v))
            uses.append((by, vectors[v if is_of_columns else u]))
    if not products:
        return []
    derived = request._replace(functions=tuple(functions), products=tuple(products), is_derivative=True)
    results = Products.apply(derived, *tensors[: request.slots], *vectors)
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

"""The largest and smallest entries along an axis, with their positions. These are computed at once."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch

from lazyein._options import current_options
from lazyein._torch import is_transformed
from lazyein.backends.openmp import avoiding_dead_threads
from lazyein.dag.dispatch import operation
from lazyein.formula.expr import Array, Read, Source, TopK, Var, working_type
from lazyein.formula.ranking import TopValue
from lazyein.formula.walk import seal
from lazyein.lazy.base import LazyTensor, evaluate
from lazyein.lazy.formula import DerivedLazyTensor, derive
from lazyein.shapes.fakes import is_recorded
from lazyein.tracing.arrays import at, axes_of, indices_of, read_all
from lazyein.tracing.keys import as_integer


@operation("max", "min", takes_function=True)
def extreme(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`max` or `min`, in any of torch's three forms."""
    result = derive(function, *args, **kwargs)
    if isinstance(result, tuple):
        positions, values = evaluate(*reversed(result))
        return getattr(torch.return_types, function.__name__)((values, positions))
    is_pairwise = any(hasattr(other, "shape") for other in (*args[1:], *kwargs.values()))
    return result if is_pairwise else result.evaluate()


@operation("topk")
def topk(input: LazyTensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """A step finds the positions. Values that need a gradient are then read at those, and others come with them."""
    shape = input.shape or (1,)
    if not -len(shape) <= dim < len(shape):
        raise IndexError(f"dim {dim} is out of range for shape {tuple(input.shape)}.")
    if not 0 <= k <= shape[dim]:
        raise RuntimeError(f"topk cannot pick {k} entries from an axis of size {shape[dim]}.")
    if input.dtype.is_complex or input.dtype == torch.bool:
        raise RuntimeError(f"topk does not support {input.dtype}.")
    if not input.ndim or not k or not input.numel():
        part = input if not input.ndim else input[(*[slice(None)] * (dim % input.ndim), slice(k))]
        return part.evaluate().topk(k, dim, largest)
    ranking, best, reading = _formulas(
        Source(0, tuple(shape), input.dtype), as_integer(k), dim % input.ndim, bool(largest)
    )
    input._check_fresh()
    if _finds_values_too(input):
        positions, values = evaluate(*(DerivedLazyTensor("topk", array, [input]) for array in (ranking, best)))
        return torch.return_types.topk((values.to(input.dtype), positions))
    positions = DerivedLazyTensor("topk", ranking, [input]).evaluate()
    values = DerivedLazyTensor("topk", reading, [input, positions]).evaluate()
    # The second computation may round differently, and the values must be in order all the same.
    with avoiding_dead_threads():
        values, order = values.sort(dim=dim, descending=largest, stable=True)
        return torch.return_types.topk((values, positions.gather(dim, order)))


def _finds_values_too(input: LazyTensor) -> bool:
    """Whether the values need no derivative, and the step cannot go to a Triton kernel, which gives only positions."""
    is_on_cpu = input.device.type == "cpu" and current_options().backend != "triton"
    is_plain = not (is_recorded() or is_transformed() or (input.requires_grad and torch.is_grad_enabled()))
    return input.dtype.is_floating_point and is_on_cpu and is_plain


@lru_cache(maxsize=256)
def _formulas(source: Source, k: int, dim: int, largest: bool) -> tuple[Array, Array, Array]:
    shape = (*source.shape[:dim], k, *source.shape[dim + 1 :])
    axes, candidate = axes_of(shape), Var("candidate", 0, source.shape[dim])
    indices = indices_of(axes)

    def entry(place: Any) -> Any:
        return at(read_all(source), [*indices[:dim], place, *indices[dim + 1 :]])

    score = entry(candidate).to(working_type(source.dtype))
    ranking, best = (Array(axes, seal(each(candidate, score, axes[dim], largest))) for each in (TopK, TopValue))
    return ranking, best, Array(axes, entry(Read(Source(1, shape, torch.int64), indices)))

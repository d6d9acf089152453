"""Rules for the losses of `torch.nn.functional`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from lazyein.formula.checks import body_with_checks, checked_id
from lazyein.formula.expr import INDEX_TYPE, ZERO, Array, Const, Operand, volume, where, working_type
from lazyein.formula.reductions import total
from lazyein.tracing.arrays import at, indices_of, over, scalar
from lazyein.tracing.rules.reductions import log_softmax
from lazyein.tracing.rules.registry import Invocation, Unsupported, call_if_it_binds, rule

LOSSES: list[str] = []

# The loss of each sample, and what their mean divides by.
Terms = tuple[Array, Operand]


def loss(terms_of: Callable[..., Terms]) -> Callable[..., Terms]:
    """Make a rule of the terms of the loss of this name. Torch passes its options by keyword, and checks them here."""
    LOSSES.append(name := terms_of.__name__.lstrip("_"))

    @rule(name)
    def lower(call: Invocation, *_args: Any, **_kwargs: Any) -> Array:
        if call.function is not getattr(F, name) or any(array.dtype.is_complex for array in call.arrays()):
            raise Unsupported
        dtype = call.on_alike(torch.zeros).dtype
        if not dtype.is_floating_point:
            raise Unsupported
        _, args, kwargs = call.over(lambda array: _widened(array, dtype))
        reduction = _reduction(*(kwargs.pop(key, None) for key in ("reduction", "size_average", "reduce")))
        terms, count = call_if_it_binds(terms_of, *args, **kwargs)
        if reduction == "none":
            return Array(terms.binds, terms.body.to(dtype))
        summed = total(terms.binds, terms.body)
        return scalar((summed if reduction == "sum" else summed / count).to(dtype))

    return terms_of


def _reduction(reduction: str, size_average: bool | None, reduce: bool | None) -> str:
    if size_average is None and reduce is None:
        return reduction
    return "none" if reduce not in (None, True) else "mean" if size_average in (None, True) else "sum"


def _widened(array: Array, dtype: torch.dtype) -> Array:
    return Array(array.binds, array.body.to(working_type(dtype))) if array.dtype.is_floating_point else array


@loss
def _cross_entropy(
    input: Array, target: Array, weight: Array | None = None, ignore_index: int = -100, label_smoothing: float = 0
) -> Terms:
    classes = input.binds[min(input.ndim - 1, 1)]
    logs = Array(input.binds, log_softmax([classes], input.body))
    if not target.dtype.is_floating_point:
        return _nll_loss(logs, target, weight, ignore_index, label_smoothing)
    shares = at(target, indices_of(input.binds))
    if label_smoothing > 0:
        shares = shares * (1 - label_smoothing) + Const(label_smoothing, input.dtype) / classes.size
    terms = logs.body * shares if weight is None else logs.body * shares * at(weight, indices_of([classes]))
    samples = [axis for axis in input.binds if axis is not classes]
    return over(samples, -total([classes], terms)), volume(samples) if classes.size else 0


@loss
def _nll_loss(
    input: Array, target: Array, weight: Array | None = None, ignore_index: int = -100, smoothing: float = 0
) -> Terms:
    classes = input.binds[min(input.ndim - 1, 1)]
    samples = [axis for axis in input.binds if axis is not classes]
    label = at(target, indices_of(samples) if samples else [ZERO] * target.ndim).to(INDEX_TYPE)
    is_counted, chosen = label.ne(ignore_index), checked_id(label, classes.size)
    weighted = input.body if weight is None else input.body * at(weight, indices_of([classes]))
    term = -body_with_checks(Array([classes], weighted), [chosen])
    if smoothing > 0:
        term = term * (1 - smoothing) - total([classes], weighted) * smoothing / classes.size
    share = Const(1, input.dtype) if weight is None else at(weight, [chosen])
    return over(samples, where(is_counted, term, 0)), total(samples, where(is_counted, share, 0))

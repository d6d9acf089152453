"""Rules for the losses of `torch.nn.functional`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from lazyein.formula.checks import body_with_checks, checked_id
from lazyein.formula.composites import clamp, log_sigmoid, xlogy
from lazyein.formula.expr import INDEX_TYPE, ZERO, Array, Const, Expr, Operand, apply, volume, where, working_type
from lazyein.formula.reductions import total
from lazyein.tracing.arrays import at, axes_of, broadcast_shapes, indices_of, over, scalar, stretched
from lazyein.tracing.rules.reductions import log_softmax, norm_over
from lazyein.tracing.rules.registry import Invocation, Unsupported, call_if_it_binds, rule
from lazyein.tracing.rules.views import reshape

LOSSES: list[str] = []
# Torch's own limits: on a logarithm and on x (1 − x) in binary cross entropy, and on a squared norm in a cosine.
LOWEST_LOG, LEAST_VARIANCE, LEAST_SQUARED_NORM = -100, 1e-12, 1e-12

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
        if not call.arrays()[0].dtype.is_floating_point:
            raise Unsupported
        _, args, kwargs = call.over(lambda array: _widened(array, dtype))
        reduction = _reduction(*(kwargs.pop(key, None) for key in ("reduction", "size_average", "reduce")))
        terms, count = call_if_it_binds(terms_of, *args, **kwargs)
        if reduction == "none":
            return Array(terms.binds, terms.body.to(dtype))
        if reduction == "batchmean":
            count = (*args[0].shape, 1)[0]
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


def _elementwise(term: Callable[..., Expr], *arrays: Array | None) -> Terms:
    """The terms of a loss whose operands broadcast. A missing one is a weight of 1."""
    shape = broadcast_shapes(*(array.shape for array in arrays if array is not None))
    dtype = next(array.dtype for array in arrays if array is not None and array.dtype.is_floating_point)
    values = [Const(1, dtype) if array is None else stretched(array, shape).body.to(dtype) for array in arrays]
    return Array(axes_of(shape), term(*values)), math.prod(shape)


def _weighted(term: Callable[[Expr], Expr], input: Array, target: Array, weight: Array | None) -> Terms:
    """A function of the error. Its mean divides by the weights' sum."""
    terms, count = _elementwise(lambda x, y, w: term(x - y) * w, input, target, weight)
    return terms, count if weight is None else total(weight.binds, weight.body.to(terms.dtype))


@loss
def _mse_loss(input: Array, target: Array, weight: Array | None = None) -> Terms:
    return _weighted(lambda error: apply("square", error), input, target, weight)


@loss
def _l1_loss(input: Array, target: Array, weight: Array | None = None) -> Terms:
    return _weighted(abs, input, target, weight)


def _huber(error: Expr, delta: float) -> Expr:
    return where(abs(error) < delta, 0.5 * error * error, delta * (abs(error) - 0.5 * delta))


@loss
def _huber_loss(input: Array, target: Array, delta: float = 1, weight: Array | None = None) -> Terms:
    return _elementwise(lambda x, y, w: _huber(x - y, delta) * w, input, target, weight)


@loss
def _smooth_l1_loss(input: Array, target: Array, beta: float = 1) -> Terms:
    return _elementwise(lambda x, y: _huber(x - y, beta) / beta if beta else abs(x - y), input, target)


@loss
def _binary_cross_entropy_with_logits(
    input: Array, target: Array, weight: Array | None = None, pos_weight: Array | None = None
) -> Terms:
    def term(x: Expr, y: Expr, w: Expr, positive: Expr) -> Expr:
        log = log_sigmoid(x) if pos_weight is None else log_sigmoid(x) * ((positive - 1) * y + 1)
        return ((1 - y) * x - log) * w

    return _elementwise(term, input, target, weight, pos_weight)


@loss
def _binary_cross_entropy(input: Array, target: Array, weight: Array | None = None) -> Terms:
    def term(x: Expr, y: Expr, w: Expr) -> Expr:
        x, y = apply("probability", x), apply("probability", y)
        fixed, lowest = apply("detach", x), Const(LOWEST_LOG, x.dtype)
        is_steep = (1 - x) * x < LEAST_VARIANCE
        p = where(is_steep, fixed, x)
        value = (y - 1) * clamp(apply("log1p", -p), lowest) - y * clamp(apply("log", p), lowest)
        return (value + where(is_steep, (x - fixed) * (fixed - y) * (1 / LEAST_VARIANCE), 0)) * w

    return _elementwise(term, input, target, weight)


@loss
def _gaussian_nll_loss(input: Array, target: Array, var: Array | float, full: bool = False, eps: float = 1e-6) -> Terms:
    if not isinstance(var, Array):
        var = Array(input.binds, Const(var, input.dtype))
    elif var.shape == input.shape[:-1]:
        var = reshape(var, (*var.shape, 1))

    def term(x: Expr, y: Expr, given: Expr) -> Expr:
        given = apply("variance", given)
        variance = where(given < eps, given - apply("detach", given) + eps, given)  # torch clamps it under no_grad
        value = 0.5 * (apply("log", variance) + apply("square", x - y) / variance)
        return value + 0.5 * math.log(2 * math.pi) if full else value

    return _elementwise(term, input, target, var)


@loss
def _cosine_embedding_loss(input1: Array, input2: Array, target: Array, margin: float = 0) -> Terms:
    shape = broadcast_shapes(input1.shape, input2.shape)
    if input1.shape[-1] != input2.shape[-1] or not input2.dtype.is_floating_point:
        raise Unsupported
    *samples, feature = axes_of(shape)
    a, b = (stretched(array, shape).body for array in (input1, input2))
    sizes = [total([feature], apply("square", x)) + LEAST_SQUARED_NORM for x in (a, b)]
    cosines = over(samples, total([feature], a * b) / apply("sqrt", sizes[0] * sizes[1]))

    def term(cosine: Expr, y: Expr) -> Expr:
        return where(y.eq(1), 1 - cosine, where(y.eq(-1), clamp(cosine - margin, Const(0, y.dtype)), 0))

    return _elementwise(term, cosines, target)


@loss
def _triplet_margin_loss(
    anchor: Array,
    positive: Array,
    negative: Array,
    margin: float = 1,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
) -> Terms:
    def distances(first: Array, second: Array) -> Array:
        gaps, _ = _elementwise(lambda a, b: a - b + eps, first, second)
        return over(gaps.binds[:-1], norm_over(gaps.binds[-1:], gaps.body, p))

    def term(near: Expr, far: Expr, other: Expr) -> Expr:
        return clamp(margin + near - (apply("minimum", far, other) if swap else far), Const(0, near.dtype))

    if not all(array.ndim and array.dtype.is_floating_point for array in (anchor, positive, negative)):
        raise Unsupported
    return _elementwise(term, distances(anchor, positive), distances(anchor, negative), distances(positive, negative))


@loss
def _multilabel_soft_margin_loss(input: Array, target: Array, weight: Array | None = None) -> Terms:
    terms, _ = _binary_cross_entropy_with_logits(input, target, weight)
    if terms.shape != input.shape:
        raise Unsupported
    *samples, classes = terms.binds
    return over(samples, total([classes], terms.body) / classes.size), volume(samples)


@loss
def _kl_div(input: Array, target: Array, log_target: bool = False) -> Terms:
    return _elementwise(lambda x, y: apply("exp", y) * (y - x) if log_target else xlogy(y, y) - y * x, input, target)


@loss
def _soft_margin_loss(input: Array, target: Array) -> Terms:
    return _elementwise(lambda x, y: apply("log1p", apply("exp", -(x * y))), input, target)


@loss
def _margin_ranking_loss(input1: Array, input2: Array, target: Array, margin: float = 0) -> Terms:
    return _elementwise(lambda a, b, y: clamp(margin - y * (a - b), Const(0, a.dtype)), input1, input2, target)


@loss
def _hinge_embedding_loss(input: Array, target: Array, margin: float = 1) -> Terms:
    def term(x: Expr, y: Expr) -> Expr:
        return where(y.ne(1), clamp(margin - x, Const(0, x.dtype)), 0) + where(y.ne(-1), x, 0)

    return _elementwise(term, input, target)


@loss
def _poisson_nll_loss(
    input: Array, target: Array, log_input: bool = True, full: bool = False, eps: float = 1e-8
) -> Terms:
    def term(x: Expr, y: Expr) -> Expr:
        value = apply("exp", x) - y * x if log_input else x - y * apply("log", x + eps)
        stirling = y * apply("log", y) - y + 0.5 * apply("log", 2 * math.pi * y)
        return value + where(y <= 1, 0, stirling) if full else value

    return _elementwise(term, input, target)

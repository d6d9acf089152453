"""Dropout. Its mask is a hash of one random seed and the indices: never stored, and the same in every step."""

from __future__ import annotations

from functools import lru_cache

import torch

from lazyein.dag.dispatch import operation
from lazyein.formula.expr import Array, Const, Expr, Read, Source, apply, where, working_type
from lazyein.lazy.base import LazyTensor
from lazyein.lazy.formula import DerivedLazyTensor
from lazyein.shapes.sizes import shape_of
from lazyein.tracing.arrays import build

# SplitMix64's increment, and the (shift, multiplier) of each round of its mixer.
INCREMENT = 0x9E3779B97F4A7C15
WIDE_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
# The rounds of Wellons's lowbias32. Only these run for each entry.
NARROW_ROUNDS = ((16, 0x7FEB352D), (15, 0x846CA68B))


@operation("dropout")
def dropout(input: LazyTensor, p: float = 0.5, training: bool = True, *, train: bool = True) -> LazyTensor:
    """`F.dropout`, or `torch.dropout`, which says `train`."""
    if not 0 <= p <= 1:
        raise ValueError(f"dropout probability has to be between 0 and 1, but got {p}")
    if not (training and train and p):
        return input
    if not input.dtype.is_floating_point:
        raise RuntimeError(f"dropout needs a real floating-point dtype, not {input.dtype}.")
    seed = torch.randint(2**63 - 1, (), device=input.device)
    array = _dropped(Source(0, shape_of(input.shape), input.dtype), float(p))
    return DerivedLazyTensor("dropout", array, [input, seed])


@lru_cache(maxsize=256)
def _dropped(source: Source, p: float) -> Array:
    dtype, threshold = working_type(source.dtype), min(round(p * 2**32), 2**32 - 1) - 2**31

    def entry(indices: list[Expr]) -> Expr:
        is_kept = _draw(Read(Source(1, (), torch.int64), ()), indices) >= threshold
        scale = where(is_kept, Const(1 / (1 - p) if p < 1 else 0, dtype), 0)
        return (Read(source, indices).to(dtype) * scale).to(source.dtype)

    return build(source.shape, entry)


def _draw(seed: Expr, indices: list[Expr]) -> Expr:
    """A uniform int32. The row and the column each get a key of 64 bits, and each round takes in half of both."""
    row, column = _key(seed, indices[:-1]), _key(~seed, indices[-1:])
    draw: Expr = Const(0, torch.int32)
    for half, (shift, multiplier) in enumerate(NARROW_ROUNDS):
        first, second = (apply("bitwise_right_shift", key, 32 * half).to(torch.int32) for key in (row, column))
        draw = _folded(draw + first + second if half else first + second, shift) * multiplier
    return draw


def _key(seed: Expr, indices: list[Expr]) -> Expr:
    key = _mixed(seed)
    for index in indices:
        key = _mixed(apply("bitwise_xor", key, index) * INCREMENT)
    return key


def _mixed(x: Expr) -> Expr:
    for shift, multiplier in WIDE_ROUNDS:
        x = _folded(x, shift) * multiplier
    return _folded(x, 31)


def _folded(x: Expr, shift: int) -> Expr:
    """x ^ (x >> shift), for an unsigned x."""
    mask = 2 ** (8 * x.dtype.itemsize - shift) - 1
    return apply("bitwise_xor", x, apply("bitwise_right_shift", x, shift) & mask)

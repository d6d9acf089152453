"""Scales for the rows and columns of a matrix that give them all about the same length."""

from __future__ import annotations

import torch
from torch import Tensor

from lazyein.lazy.base import LazyTensor
from lazyein.linalg.iterative import product_with
from lazyein.linalg.structure import has_cheap_entries
from lazyein.linalg.vectors import fixed_generator, gaussian, nonzero

# Lengths are estimated from products with this many random columns, which is within a factor of 3 for nearly all rows.
PROBES = 8
# Each round halves the exponent of what is left, and float64 has 11 bits of exponent.
ROUNDS = 12
# Lengths or scales within this factor of each other count as even.
EVEN = 16


def equilibrating_scales(A: LazyTensor, room: int, is_symmetric: bool) -> tuple[Tensor, Tensor] | None:
    """Columns r and c for which r A cᵀ is even, by Ruiz's iteration, or None if `A` is even as it is.

    They are powers of two, so scaling rounds nothing, and are equal if `A` is symmetric.
    """
    probes = gaussian((A.shape[-1], PROBES), A.dtype, A.device, fixed_generator())
    forward, backward = product_with(A, room), product_with(A.mT, room)
    # For a definite matrix the diagonal gives nearly the best scales, which the iteration would approach slowly.
    diagonal = A.diag().abs().unsqueeze(-1) if has_cheap_entries(A) else probes.real.new_ones(*A.shape[:-1], 1)
    rows = cols = _balancing(torch.where((diagonal > 0).all(-2, keepdim=True), diagonal, 1))
    for _ in range(ROUNDS):
        widths = _lengths(rows * forward(cols * probes))
        heights = widths if is_symmetric else _lengths(cols * backward(rows * probes))
        if _is_even(widths) and _is_even(heights):
            break
        rows, cols = rows * _balancing(widths), cols * _balancing(heights)
    return None if _is_even(rows.square()) and _is_even(cols.square()) else (rows, cols)


def _lengths(images: Tensor) -> Tensor:
    return nonzero(images.abs().mean(-1, keepdim=True))


def _balancing(lengths: Tensor) -> Tensor:
    """The power of two nearest to 1 / √length."""
    return torch.exp2((-0.5 * lengths.log2()).round())


def _is_even(values: Tensor) -> bool:
    return bool((values.amax(-2) <= EVEN * values.amin(-2)).all())

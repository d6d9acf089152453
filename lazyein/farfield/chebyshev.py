"""Chebyshev polynomials on [−1, 1], and their products along the axes of a box."""

from __future__ import annotations

import math

import torch
from torch import Tensor


def nodes(count: int, device: torch.device) -> Tensor:
    """The roots of the polynomial of this degree."""
    return nodes_of(torch.tensor(count, device=device), count)


def nodes_of(counts: Tensor, most: int) -> Tensor:
    """The roots for each count, along a new last axis. Those beyond the count mean nothing."""
    places = torch.arange(most, dtype=torch.float64, device=counts.device)
    return torch.sin(math.pi * (2 * places + 1 - counts[..., None]) / (2 * counts[..., None]))


def polynomials(x: Tensor, count: int) -> Tensor:
    """The first so many at x, along a new axis before the last."""
    values = x.new_empty((count, *x.shape))
    values[0], values[1:2], twice = 1, x, 2 * x
    for degree in range(2, count):
        torch.mul(twice, values[degree - 1], out=values[degree]).sub_(values[degree - 2])
    return values.movedim(0, -2)


def transform(count: int, device: torch.device) -> Tensor:
    """The matrix from a function's values at `nodes` to its coefficients."""
    matrix = polynomials(nodes(count, device), count) * (2 / count)
    matrix[0] /= 2
    return matrix


def along_axes(matrices: Tensor, values: Tensor) -> Tensor:
    """Apply matrices of shape (axes, boxes, new, old) to values of shape (boxes, columns, oldᵃˣᵉˢ)."""
    _, boxes, _, old = matrices.shape
    columns = values.shape[1]
    for matrix in matrices.flip(0):  # each turn takes the last axis, and puts its result first
        values = matrix @ values.reshape(boxes, -1, old).mT
    return values.reshape(boxes, -1, columns).mT

"""One entry of each of GPyTorch's kernels. `a` and `b` are two points, or features computed from them.

Points are subtracted before they are scaled: for years near 2000 in float32, the other order loses four digits.
"""

from __future__ import annotations

import math
import operator
from functools import reduce

import torch
from gpytorch.kernels.piecewise_polynomial_kernel import _get_cov
from torch import Tensor


def squared_distance(a: Tensor, b: Tensor, scale: Tensor) -> Tensor:
    """`scale` is one number, or one for each feature."""
    if scale.ndim:
        return ((a - b) * scale).square().sum()
    return (a - b).square().sum() * scale * scale


def distance(a: Tensor, b: Tensor, scale: Tensor) -> Tensor:
    return ((a - b) * scale).norm() if scale.ndim else (a - b).norm() * scale


def decay(t: Tensor) -> Tensor:
    return torch.exp(-t)


def matern32(r: Tensor) -> Tensor:
    return (1 + r) * torch.exp(-r)


def matern52(r: Tensor) -> Tensor:
    return (1 + r * (1 + r * (1 / 3))) * torch.exp(-r)


def rational_quadratic(t: Tensor, alpha: Tensor) -> Tensor:
    return torch.exp(-(alpha * torch.log1p(t)))


def piecewise_polynomial(r: Tensor, j: int, q: int) -> Tensor:
    # The coefficients are GPyTorch's own, which for q = 2 are not the textbook's.
    return (1 - r).clamp(min=0) ** (j + q) * _get_cov(r, j, q)


def cosine(a: Tensor, b: Tensor, frequency: Tensor, dtype: torch.dtype) -> Tensor:
    """Whole turns are removed in the precision of the operands, which is wider than `dtype`."""
    turns = (a - b).norm() * frequency
    return torch.cos(2 * math.pi * (turns - turns.round()).to(dtype))


def spectral_mixture(a: Tensor, b: Tensor, u: Tensor, v: Tensor, scales: Tensor, weights: Tensor) -> Tensor:
    """`u` and `v` are the points' phasors, of shape (mixtures, features, 2)."""
    waves = torch.exp(-((a - b) * scales).square()) * (u * v).sum(-1)
    return reduce(operator.mul, (waves * weights[:, None]).sum(0).unbind())


def dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum()


def polynomial(a: Tensor, b: Tensor, offset: Tensor, power: float) -> Tensor:
    return (dot(a, b) + offset) ** power


def task_covariance(a: Tensor, b: Tensor, factor: Tensor, deviations: Tensor) -> Tensor:
    """In this form, and not as a look-up in F Fᵀ + D, its symmetry can be proved."""
    return dot(factor[a], factor[b]) + torch.where(a == b, deviations[a] * deviations[b], 0)


def total(*terms: Tensor) -> Tensor:
    return reduce(operator.add, terms)


def product(*factors: Tensor) -> Tensor:
    return reduce(operator.mul, factors)

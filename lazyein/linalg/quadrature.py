"""Lanczos quadrature of the logarithm, from the coefficients of conjugate gradients."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from lazyein.dag.devices import read_back

# The integrand is analytic within π of the real axis, so the trapezoid rule errs by about exp(−2π² / step) = 4e-12.
STEP = 0.75
# Its tails fall as exp(−|s|), so this far beyond the spectrum they add 1e-11.
MARGIN = 25


def log_quadrature(steps: list[Tensor], turns: list[Tensor]) -> Tensor:
    """e₁ᵀ log(T) e₁ for each column, where T is the tridiagonal Lanczos matrix that CG's α and β define.

    It integrates log T = ∫ (1 / (1 + t) − (T + t)⁻¹) dt in s = log t. Each (T + t)⁻¹ is a continued fraction, so time
    and memory are linear in the iterations, where an eigendecomposition's would be cubic and square.
    """
    alpha, beta = torch.cat(steps, -2).double(), torch.cat(turns, -2).double()
    pivots = torch.where(alpha > 0, alpha.reciprocal(), 1)  # T = L diag(pivots) Lᵀ, with √β below L's unit diagonal
    ends = [pivots.min() * torch.finfo(torch.float64).eps, 4 * (pivots * (1 + beta)).max()]
    lowest, highest = read_back(torch.stack(ends))
    start, stop = math.log(min(lowest, 1)) - MARGIN, math.log(max(highest, 1)) + MARGIN
    s = torch.arange(start, stop, STEP, dtype=torch.float64, device=alpha.device)
    t = s.exp().view(-1, *[1] * (alpha.ndim - 1))
    # Eliminating from the last row up, in a form that only adds positive numbers.
    rest = t + pivots[..., -1, :]
    for row in reversed(range(alpha.shape[-2] - 1)):
        rest = t + pivots[..., row, :] * rest / (pivots[..., row, :] * beta[..., row, :] + rest)
    return STEP * (t / (1 + t) - t / rest).sum(0)

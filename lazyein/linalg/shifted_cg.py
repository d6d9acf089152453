"""A^½ b from one Krylov space, as a weighted sum of solutions of (A + t I) x = b for several shifts t."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from lazyein.errors import ConvergenceError
from lazyein.linalg.progress import closing_in
from lazyein.linalg.vectors import Operator, dot, nonzero, norm


def inverse_root_rule(lowest: float, tol: float) -> tuple[Tensor, Tensor]:
    """Shifts t and weights w with λ^−½ ≈ Σ w / (λ + t) on [lowest, 1], to a relative `tol`.

    It is the midpoint rule for λ^−½ = (2/π) ∫ ds / (λ + s²) with s = √lowest sn(u) / cn(u), which is close to the best
    rational approximation. Jacobi's functions come from the arithmetic-geometric mean.
    """
    count = math.ceil((3 - math.log(lowest)) * math.log(4 / tol) / (2 * math.pi**2))
    count += count % 2
    means, gaps, geometric = [1.0], [math.sqrt(1 - lowest)], math.sqrt(lowest)
    while gaps[-1] > 1e-15 * means[-1]:
        mean = means[-1]
        means.append((mean + geometric) / 2)
        gaps.append((mean - geometric) / 2)
        geometric = math.sqrt(mean * geometric)
    period = math.pi / (2 * means[-1])
    angle = 2 ** (len(means) - 1) * means[-1] * period * (torch.arange(count // 2, dtype=torch.float64) + 0.5) / count
    for mean, gap in zip(means[:0:-1], gaps[:0:-1], strict=True):
        angle = (angle + torch.asin(gap / mean * angle.sin())) / 2
    sn, cn = angle.sin(), angle.cos()
    shifts = lowest * (sn / cn) ** 2
    weights = 2 * period * math.sqrt(lowest) / (math.pi * count) * (cn**2 + lowest * sn**2).sqrt() / cn**2
    # Past half the period cn loses its digits, so those nodes come from the symmetry t → lowest / t.
    return torch.cat([shifts, lowest / shifts.flip(0)]), torch.cat([weights, (weights * lowest**0.5 / shifts).flip(0)])


def shifted_solves(
    multiply: Operator, b: Tensor, shifts: Tensor, weights: Tensor, tol: float, max_iter: int
) -> tuple[Tensor, Tensor]:
    """A^½ b = A Σ w x, and each x along a new first axis. The first shift is the least.

    CG runs on that shift. The residual of each other is a multiple ζ of its residual r, and A (A + t)⁻¹ shrinks every
    vector, so Σ w ζ ‖r‖ bounds the error.
    """
    scale = nonzero(norm(b))
    b = b / scale
    r, gaps = b.clone(), shifts - shifts[0]
    x = b.new_zeros(len(shifts), *b.shape)
    p = x + b
    energy = dot(r, r)
    zeta, ratio = (torch.ones_like(gaps * energy) for _ in range(2))
    memory, target, active = torch.zeros_like(energy), None, energy > 0
    stopped = torch.zeros_like(energy)  # as in `conjugate_gradients`
    with closing_in("square root", b, max_iter) as watch:
        for _ in range(max_iter):
            image = multiply(p[0]).addcmul_(p[0], shifts[0])
            curvature = dot(p[0], image)
            was_active, active = active, active & (curvature > 0)
            stopped.masked_fill_(was_active ^ active, torch.nan)
            if target is None:
                target = tol * curvature.clamp(min=0).sqrt()  # ‖A^½ b‖² = bᵀ A b
            step = torch.where(active, energy / curvature, 0)
            ratio = 1 / (1 + step * (gaps + memory * (1 - ratio)))
            zeta = zeta * ratio
            x.addcmul_(p, step * ratio)
            r.addcmul_(image, step, value=-1)
            previous, energy = energy, dot(r, r)
            excess = (weights * zeta).sum(0) * energy.sqrt() / target
            active = active & (excess > 1)
            if watch.is_due():
                errors = watch.look(torch.where(active, excess, stopped))
                if any(map(math.isnan, errors)):
                    raise ConvergenceError(
                        "A has no square root: it is not positive semidefinite to working precision."
                    )
                if not any(errors):
                    return multiply((weights * x).sum(0)) * scale, x.mul_(scale)
            turn = torch.where(active, energy / previous, 0)
            memory = turn / nonzero(step)
            p.mul_(turn * ratio**2).addcmul_(zeta, r)
    raise ConvergenceError(
        f"the square root of A did not converge in {max_iter} iterations: A is singular or very ill-conditioned. "
        "Add a multiple of le.eye(n), or raise max_memory so that a factorisation fits."
    )

"""MINRES, for symmetric matrices that are not definite. Unlike GMRES it never restarts, so it cannot stall."""

from __future__ import annotations

import torch
from torch import Tensor

from lazyein.linalg.progress import closing_in
from lazyein.linalg.solver import Goal
from lazyein.linalg.vectors import Operator, dot, nonzero, norm

# x, three Lanczos vectors, three directions, and a temporary.
VECTORS = 8


def minres(multiply: Operator, goal: Goal, max_iter: int, eps: float, b: Tensor) -> Tensor:
    """The solution. The goal is told if the iterations ran out. `eps` is the precision of the products.

    Givens rotations turn the Lanczos matrix into a triangle of three diagonals, so x needs only two past directions.
    """
    length = norm(b)
    v, x = b / nonzero(length), torch.zeros_like(b)
    v_before, d, d_before = x.clone(), x.clone(), x.clone()
    beta = sine = sine_before = size = torch.zeros_like(length)
    cosine = cosine_before = left = torch.ones_like(length)  # `left` is the signed relative residual
    active = length > 0
    with closing_in("MINRES", b, max_iter) as watch:
        for _ in range(max_iter):
            w = multiply(v).addcmul_(v_before, beta, value=-1)
            alpha = dot(v, w)
            beta_next = norm(w.addcmul_(v, alpha, value=-1))
            size = torch.maximum(size, torch.hypot(alpha, beta_next))
            above = cosine * cosine_before * beta + sine * alpha
            pivot = cosine * alpha - sine * cosine_before * beta
            # This is ‖A r‖ / ‖r‖. Once it vanishes, r lies in the null space of a singular A and can shrink no more.
            active = active & (torch.hypot(pivot, cosine * beta_next) > eps * size)
            radius = torch.where(active, torch.hypot(pivot, beta_next), torch.inf)
            d, d_before = d_before.mul_(-sine_before * beta).addcmul_(d, above, value=-1).add_(v).div_(radius), d
            cosine_before, sine_before, cosine, sine = cosine, sine, pivot / radius, beta_next / radius
            x.addcmul_(d, cosine * left)
            left = -sine * left
            excess = left.abs() / goal.tol
            active = active & (excess > 1)
            if watch.is_due() and not any(watch.look(torch.where(active, excess, 0))):
                return x.mul_(length)
            v, v_before, beta = w.div_(nonzero(beta_next)), v, beta_next
    goal.is_cut_short = True
    return x.mul_(length)

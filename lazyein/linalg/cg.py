"""Preconditioned conjugate gradients, on all columns at once."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from lazyein.linalg.progress import closing_in
from lazyein.linalg.vectors import Operator, dot, nonzero, norm

# x, r, p, A p, the preconditioned residual, and up to three temporaries.
VECTORS = 8
# A product with fewer columns costs little more than with one.
MIN_COLUMNS_TO_DROP = 5


class Iterate(NamedTuple):
    """Where CG stopped. `steps` and `turns` are its α and β, one row per iteration, and 0 once a column is done."""

    solution: Tensor
    is_converged: bool
    steps: list[Tensor]
    turns: list[Tensor]
    indefinite: Tensor | None = None  # the last directions, if one had no positive, finite curvature

    @property
    def is_definite(self) -> bool:
        return self.indefinite is None


def conjugate_gradients(
    multiply: Operator, precondition: Operator, b: Tensor, tol: float | Tensor, max_iter: int
) -> Iterate:
    """Iterate until the recurrence's residual, which may have drifted from the true one, is within `tol`."""
    scale = nonzero(norm(b))
    r = b / scale
    x, p = torch.zeros_like(r), precondition(r).clone()
    energy, active = dot(r, p), dot(r, r) > tol**2
    steps: list[Tensor] = []
    turns: list[Tensor] = []
    with closing_in("conjugate gradients") as report:
        while active.any() and len(steps) < max_iter:
            last = _last_column(active)
            image = _applied(multiply, p, last)
            curvature = dot(p, image)
            if not ((curvature > 0) & (curvature < torch.inf) & (energy > 0) | ~active).all():
                return Iterate(x.mul_(scale), False, steps, turns, p)
            step = torch.where(active, energy / curvature, 0)
            x.addcmul_(p, step)
            r.addcmul_(image, step, value=-1)
            z = _applied(precondition, r, last)
            previous, energy = energy, dot(r, z)
            excess = (energy if z is r else dot(r, r)) / tol**2
            active = active & (excess > 1)
            turn = torch.where(active, energy / previous, 0)
            torch.addcmul(z, p, turn, out=p)
            report(excess)
            steps.append(step)
            turns.append(turn)
    return Iterate(x.mul_(scale), not active.any(), steps, turns)


def _last_column(active: Tensor) -> Tensor | None:
    """The place of a column that goes on alone. Dropping the others one by one would need a kernel for each width."""
    if active.shape[-1] < MIN_COLUMNS_TO_DROP:
        return None
    places = active.flatten(0, -2).any(0).nonzero()[:, 0]
    return places if len(places) == 1 else None


def _applied(operator: Operator, columns: Tensor, only: Tensor | None) -> Tensor:
    if only is None:
        return operator(columns)
    return torch.zeros_like(columns).index_copy_(-1, only, operator(columns.index_select(-1, only)))

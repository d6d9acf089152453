"""Preconditioned conjugate gradients, on all columns at once."""

from __future__ import annotations

import math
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
    # The error that is reported for a column once it has stopped: 0, or NaN if it has broken down.
    stopped, last = torch.zeros_like(energy), None
    with closing_in("conjugate gradients", b, max_iter) as watch:
        for _ in range(max_iter):
            image = _applied(multiply, p, last)
            curvature = dot(p, image)
            was_active, active = active, active & (torch.minimum(curvature, energy) > 0) & (curvature < torch.inf)
            stopped.masked_fill_(was_active ^ active, torch.nan)
            step = torch.where(active, energy / curvature, 0)
            x.addcmul_(p, step)
            r.addcmul_(image, step, value=-1)
            z = _applied(precondition, r, last)
            previous, energy = energy, dot(r, z)
            excess = (energy if z is r else dot(r, r)) / tol**2
            active = active & (excess > 1)
            turn = torch.where(active, energy / previous, 0)
            steps.append(step)
            turns.append(turn)
            if not watch.is_due():
                p = torch.where(stopped.isnan(), p, torch.addcmul(z, p, turn))
                continue
            errors = watch.look(torch.where(active, excess, stopped))
            if any(map(math.isnan, errors)):
                return Iterate(x.mul_(scale), False, steps, turns, p)
            if not any(errors):
                return Iterate(x.mul_(scale), True, steps, turns)
            last = _last_column(errors)
            torch.addcmul(z, p, turn, out=p)
    return Iterate(x.mul_(scale), False, steps, turns)


def _last_column(errors: list[float]) -> slice | None:
    """The place of a column that goes on alone. Dropping the others one by one would need a kernel for each width."""
    if len(errors) < MIN_COLUMNS_TO_DROP or errors.count(0) != len(errors) - 1:
        return None
    place = errors.index(max(errors))
    return slice(place, place + 1)


def _applied(operator: Operator, columns: Tensor, only: slice | None) -> Tensor:
    if only is None:
        return operator(columns)
    result = torch.zeros_like(columns)
    result[..., only] = operator(columns[..., only].contiguous())
    return result

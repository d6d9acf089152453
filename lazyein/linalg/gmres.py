"""Restarted GMRES with a preconditioner on the right, on all columns at once."""

from __future__ import annotations

import torch
from torch import Tensor

from lazyein.linalg.progress import Watch, closing_in
from lazyein.linalg.solver import Goal
from lazyein.linalg.vectors import Operator, eps_of, nonzero, norm

# Besides the basis: x, r, the new direction, and temporaries.
VECTORS = 6
# A cycle that leaves more than this share of every residual has stalled: 1e-4 would take 900 more like it.
STALLED = 0.99


def gmres(multiply: Operator, precondition: Operator, goal: Goal, max_iter: int, restart: int, b: Tensor) -> Tensor:
    """The solution. The goal is told if the iterations ran out. It also stops when restarting gains nothing."""
    x, r = torch.zeros_like(b), b
    length = norm(b)
    target = goal.tol * length
    with closing_in("GMRES", b, max_iter) as watch:
        while max_iter > 0:
            size = min(restart, max_iter)
            update, count, is_reached = _cycle(lambda v: multiply(precondition(v)), r, target, size, watch)
            x += precondition(update)
            if is_reached:
                return x
            max_iter -= count
            r = b - multiply(x)
            previous, length = length, norm(r)
            if max_iter > 0 and not ((length > target) & (length < STALLED * previous)).any():
                return x
    goal.is_cut_short = True
    return x


def _cycle(multiply: Operator, r: Tensor, target: Tensor, size: int, watch: Watch) -> tuple[Tensor, int, bool]:
    """Minimise the residual over one Krylov space. Each column of `r` is a batch entry here, and vectors are rows."""
    length = norm(r)
    *lanes, n = r.mT.shape
    basis = r.new_empty(*lanes, size + 1, n)
    basis[..., 0, :] = (r / nonzero(length)).mT
    length, target = length.squeeze(-2), target.squeeze(-2)
    # The product of the Givens rotations so far, and the triangle into which they turn the Hessenberg matrix.
    rotations = torch.eye(size + 1, dtype=r.dtype, device=r.device).repeat(*lanes, 1, 1)
    triangle = r.new_zeros(*lanes, size, size)
    used = torch.zeros(*lanes, size, dtype=torch.bool, device=r.device)
    active, count, is_reached = length > target, 0, False
    while count < size and not is_reached:
        j, count = count, count + 1
        known = basis[..., :count, :]
        w = multiply(basis[..., j, :].mT).mT.unsqueeze(-2)
        column = w.new_zeros(*lanes, 1, count)
        for _ in range(2):  # Gram–Schmidt is accurate when done twice
            overlap = w @ known.mH
            w, column = w - overlap @ known, column + overlap
        below = norm(w.mT)[..., 0, 0]
        basis[..., count, :] = w.squeeze(-2) / nonzero(below)[..., None]
        column = (rotations[..., :count, :count] @ column.mT).squeeze(-1)
        radius = torch.hypot(column[..., j].abs(), below)
        # A direction that A sends into the span of the earlier images shows it singular, and adds nothing.
        active = active & (radius > eps_of(r.dtype) * torch.linalg.vector_norm(column, dim=-1))
        cosine = torch.where(active, column[..., j] / radius, 1)[..., None]
        sine = torch.where(active, below / radius, 0)[..., None]
        upper, lower = rotations[..., j, :], rotations[..., count, :]
        upper[:], lower[:] = cosine.conj() * upper + sine * lower, cosine * lower - sine * upper
        triangle[..., :j, j] = torch.where(active[..., None], column[..., :j], 0)
        triangle[..., j, j], used[..., j] = torch.where(active, radius, 1), active
        excess = rotations[..., count, 0].abs() * length / target
        active = active & (excess > 1)
        is_reached = (watch.is_due() or count == size) and not any(watch.look(torch.where(active, excess, 0)))
    image = torch.where(used[..., :count], rotations[..., :count, 0] * length[..., None], 0)
    weights = torch.linalg.solve_triangular(triangle[..., :count, :count], image.unsqueeze(-1), upper=True)
    return (weights.mT @ basis[..., :count, :]).squeeze(-2).mT, count, is_reached

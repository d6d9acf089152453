"""Block Lanczos with full reorthogonalisation and thick restarts, for the largest eigenvalues.

A small residual shows that a value is an eigenvalue, and not that it is among the largest: every random vector is
nearly an eigenvector of I + 0.01 u uᵀ, with the value 1. So each result is followed by a search for a larger one.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from lazyein.errors import ConvergenceError
from lazyein.linalg.cg import Iterate, conjugate_gradients
from lazyein.linalg.progress import closing_in
from lazyein.linalg.vectors import Operator, default_tolerance, eps_of, fixed_generator, gaussian, nonzero, norm

# The basis, its image, and a copy of one of them at a restart.
COPIES = 3
# Residuals level off at 2 to 10 roundings of ‖A‖, which is the limit for eigenvalues much smaller than that.
RESIDUAL_ROUNDINGS = 32
# The search misses an eigenvector only if each probe has less than this share of its usual component along it. That
# happens to one probe in 1,250, and so to both less than once in a million times.
PROBES, PROBE_SHARE = 2, 1e-3


def block_lanczos(
    multiply: Operator, like: Tensor, k: int, block: int, size: int, max_iter: int
) -> tuple[Tensor, Tensor]:
    """The `k` largest eigenvalues, in descending order, and their vectors, whose true residuals have been checked.

    A block of at least `k` vectors finds each repeated eigenvalue as often as it occurs. The basis holds `size`
    vectors, at least three blocks. `like` has the shape (*batch, n, 0).
    """
    generator = fixed_generator()

    def noise(columns: int = block) -> Tensor:
        return gaussian((*like.shape[:-1], columns), like.dtype, like.device, generator)

    basis, image = (like.new_empty(*like.shape[:-2], size, like.shape[-2]).mT for _ in range(2))
    projected = like.new_zeros(*like.shape[:-2], size, size, dtype=torch.float64)
    count, fresh, scale, left = 0, noise(), like.new_zeros(()), max_iter
    with closing_in("Lanczos", like, max_iter) as watch:
        while left > 0:
            new = slice(count, count + block)
            basis[..., new] = _orthonormal(fresh, basis[..., :count], noise())
            image[..., new] = multiply(basis[..., new])
            count, left = count + block, left - 1
            projected[..., new, :count] = image[..., new].mT @ basis[..., :count]
            values, mix = torch.linalg.eigh(projected[..., :count, :count])  # which reads the lower triangle
            values, mix = values.flip(-1).unsqueeze(-2).to(like.dtype), mix.flip(-1).to(like.dtype)
            vectors = basis[..., :count] @ mix[..., :block]
            fresh = image[..., :count] @ mix[..., :block] - vectors * values[..., :block]
            scale = torch.maximum(scale, values.abs().amax(-1, keepdim=True))
            allowed = torch.maximum(
                default_tolerance(like.dtype) * values[..., :k].abs(), RESIDUAL_ROUNDINGS * eps_of(like.dtype) * scale
            )
            lengths = norm(fresh[..., :k])
            excess = torch.where(lengths <= allowed / 2, 0, 2 * lengths / allowed)
            if not any(watch.look(excess)):  # every time, since eigh has waited already
                wanted = vectors[..., :k]
                if not (norm(multiply(wanted) - wanted * values[..., :k]) <= allowed).all():
                    count, fresh = 0, vectors  # the stored image has drifted, so start again from these
                    continue
                bound = values[..., k - 1 : k] + nonzero(allowed[..., -1:])
                search = _search_above(bound, multiply, wanted, nonzero(scale), noise(PROBES), max_iter)
                if search.is_converged:
                    return values[..., 0, :k], wanted.clone()
                left -= len(search.steps)
                if search.indefinite is not None:
                    fresh[..., :PROBES] = search.indefinite
            if count + block > size:
                kept = max(block, min(size // 2, size - 2 * block))
                basis[..., :kept] = basis[..., :count] @ mix[..., :kept]
                image[..., :kept] = image[..., :count] @ mix[..., :kept]
                projected[..., :kept, :kept] = image[..., :kept].mT @ basis[..., :kept]
                count = kept
    raise ConvergenceError(
        f"Lanczos did not converge in {max_iter} iterations: the wanted eigenvalues are too close to the next. "
        "Raise max_memory, or for the smallest ones use the largest of le.linalg.inv(A)."
    )


def deflated(multiply: Operator, shifts: Tensor, vectors: Tensor, scale: Tensor) -> Operator:
    """(shift − A) / scale outside the span of the orthonormal vectors, and I inside, so that rounding cannot grow."""

    def product(v: Tensor) -> Tensor:
        part = outside(vectors, v)
        return outside(vectors, shifts * part - multiply(part)) / scale + (v - part)

    return product


def outside(vectors: Tensor, v: Tensor) -> Tensor:
    """The part of `v` that is orthogonal to the orthonormal vectors."""
    return v - vectors @ (vectors.mT @ v)


def _search_above(
    bound: Tensor, multiply: Operator, found: Tensor, scale: Tensor, probes: Tensor, max_iter: int
) -> Iterate:
    """CG on bound − A, outside the vectors found. It converges only if no eigenvalue there is above the bound.

    While curvatures are positive, so are the roots of its residual polynomial, which then cannot shrink a probe's
    component along such an eigenvector. A direction of negative curvature has a Rayleigh quotient above the bound.
    """
    tol = PROBE_SHARE / math.sqrt(probes.shape[-2])
    return conjugate_gradients(deflated(multiply, bound, found, scale), lambda r: r, probes, tol, max_iter)


def _orthonormal(block: Tensor, basis: Tensor, noise: Tensor) -> Tensor:
    """Orthonormal columns that extend the basis towards the block. The noise stands in where the block has nothing."""
    block = block / nonzero(norm(block)) + eps_of(block.dtype) * noise / norm(noise)
    for _ in range(2):
        block = torch.linalg.qr(outside(basis, block)).Q
    return block

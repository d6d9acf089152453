"""Block Lanczos with full reorthogonalisation and thick restarts, for the largest eigenvalues."""

from __future__ import annotations

import torch
from torch import Tensor

from lazyein.errors import ConvergenceError
from lazyein.linalg.progress import closing_in
from lazyein.linalg.vectors import Operator, default_tolerance, eps_of, fixed_generator, gaussian, nonzero, norm

# The basis, its image, and a copy of one of them at a restart.
COPIES = 3
# Residuals level off at 2 to 10 roundings of ‖A‖, which is the limit for eigenvalues much smaller than that.
RESIDUAL_ROUNDINGS = 32


def block_lanczos(
    multiply: Operator, like: Tensor, k: int, block: int, size: int, max_iter: int
) -> tuple[Tensor, Tensor]:
    """The `k` largest eigenvalues, in descending order, and their vectors, whose true residuals have been checked.

    A block of at least `k` vectors finds each repeated eigenvalue as often as it occurs. The basis holds `size`
    vectors, at least three blocks. `like` has the shape (*batch, n, 0).
    """
    generator = fixed_generator()

    def noise() -> Tensor:
        return gaussian((*like.shape[:-1], block), like.dtype, like.device, generator)

    basis, image = (like.new_empty(*like.shape[:-2], size, like.shape[-2]).mT for _ in range(2))
    projected = like.new_zeros(*like.shape[:-2], size, size, dtype=torch.float64)
    count, fresh, scale = 0, noise(), like.new_zeros(())
    with closing_in("Lanczos") as report:
        for _ in range(max_iter):
            new = slice(count, count + block)
            basis[..., new] = _orthonormal(fresh, basis[..., :count], noise())
            image[..., new] = multiply(basis[..., new])
            count += block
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
            report(2 * lengths / allowed)
            if (lengths <= allowed / 2).all():
                wanted = vectors[..., :k]
                if (norm(multiply(wanted) - wanted * values[..., :k]) <= allowed).all():
                    return values[..., 0, :k], wanted.clone()
                count, fresh = 0, vectors  # the stored image has drifted, so start again from these
            elif count + block > size:
                kept = max(block, min(size // 2, size - 2 * block))
                basis[..., :kept] = basis[..., :count] @ mix[..., :kept]
                image[..., :kept] = image[..., :count] @ mix[..., :kept]
                projected[..., :kept, :kept] = image[..., :kept].mT @ basis[..., :kept]
                count = kept
    raise ConvergenceError(
        f"Lanczos did not converge in {max_iter} iterations: the wanted eigenvalues are too close to the next. "
        "Raise max_memory, or for the smallest ones use the largest of le.linalg.inv(A)."
    )


def _orthonormal(block: Tensor, basis: Tensor, noise: Tensor) -> Tensor:
    """Orthonormal columns that extend the basis towards the block. The noise stands in where the block has nothing."""
    block = block / nonzero(norm(block)) + eps_of(block.dtype) * noise / norm(noise)
    for _ in range(2):
        block = torch.linalg.qr(block - basis @ (basis.mT @ block)).Q
    return block

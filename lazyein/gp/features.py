"""A GP whose kernel has a low rank, k(a, b) = φ(a) · φ(b), as Bayesian linear regression on the features φ."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lazyein._options import current_options
from lazyein._torch import is_transformed, no_autocast
from lazyein.lazy import LazyTensor, MatmulLazyTensor
from lazyein.lazy.non_lazy import value_of
from lazyein.linalg.structure import terms_of, with_constants_as_products
from lazyein.linalg.vectors import eps_of, holds, joined, with_batch_as_columns
from lazyein.runtime.eager import entry_point
from lazyein.runtime.memory import current_budget
from lazyein.runtime.precision import in_full_precision

# No residual shows an error in the weights' precision, so rounding may change no eigenvalue by more than this share.
MAX_ROUNDING = 1e-3
# A point's features move by a few roundings with the number of points beside it.
FEATURE_ROUNDINGS = 32
# The features side by side, those with the targets, and two arrays in the backward pass.
COPIES = 4
# Rows are widened this many entries at a time, so that the wide copy stays in the cache.
CHUNK_ENTRIES = 2**17


class Features(NamedTuple):
    """A matrix as `rows` diag(`scales`) `columns`ᵀ. Each point has a row of features, and the scales are one row."""

    rows: Tensor
    columns: Tensor
    scales: Tensor


def features_of(A: LazyTensor, most: int) -> Features | None:
    """If `A` is a sum of products, with fewer than `most` features in all, and those may be used."""
    if current_options().solver == "iterative" or is_transformed() or A.device.type == "mps" or not A.numel():
        return None
    terms = with_constants_as_products(terms_of(A))
    if not terms or not all(isinstance(term.matrix, MatmulLazyTensor) for term in terms):
        return None
    rank = sum(term.matrix.left.shape[-1] for term in terms)
    needed = A.batch_shape.numel() * rank * (COPIES * max(A.matrix_shape) * A.dtype.itemsize + COPIES * rank * 8)
    if rank >= most or needed > current_budget(A.device):
        return None
    parts = []
    for term in terms:
        left, right = value_of(term.matrix.left), value_of(term.matrix.right).mT
        scales = term.scale(left.new_ones(1, left.shape[-1]))
        parts.append([part.expand(*A.batch_shape, -1, -1) for part in (left, right, scales)])
    return Features(*map(joined, zip(*parts, strict=True)))


def agree(a: Tensor, b: Tensor) -> bool:
    """Whether two sets of features are the same but for rounding. Their batch axes broadcast."""
    if a.shape[-2:] != b.shape[-2:]:
        return False
    a, b = a.detach(), b.detach()
    if a.is_set_to(b) or torch.equal(a, b):
        return True
    return holds((a - b).abs() <= FEATURE_ROUNDINGS * eps_of(a.dtype) * b.abs().amax(-2, keepdim=True))


class Regression(NamedTuple):
    """With scaled features F, noise D and columns of targets b, the weights have the precision I + Fᵀ D⁻¹ F = L Lᵀ.

    Attributes:
        factor: L, in float64, as the next two are.
        projected: L⁻¹ Fᵀ D⁻¹ b.
        energy: bᵀ D⁻¹ b for each column.
    """

    features: Features
    noise: Tensor
    factor: Tensor
    projected: Tensor
    energy: Tensor

    def gaussian_terms(self) -> tuple[Tensor, Tensor]:
        """bᵀ A⁻¹ b for each column and log det A, where A = F Fᵀ + D, by Woodbury's formula."""
        determinant = 2 * self.factor.diagonal(0, -2, -1).log().sum(-1) + self.noise.log().sum(-1)
        return (self.energy - self.projected.square().sum(-2)).to(self.noise.dtype), determinant.to(self.noise.dtype)

    def predict(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """For rows of unscaled features: the means, with a column for each of b's, and a root of the covariance."""
        roots = self.features.scales.double().sqrt().mT
        weights = roots * torch.linalg.solve_triangular(self.factor.mT, self.projected, upper=True)
        factor = (self.factor / roots).to(features.dtype)
        batch = torch.broadcast_shapes(factor.shape[:-2], features.shape[:-2])

        def substitute(b: Tensor) -> Tensor:
            return torch.linalg.solve_triangular(factor, b, upper=False)

        root = with_batch_as_columns(substitute, features.mT.expand(*batch, -1, -1), factor.ndim - 2).mT
        with no_autocast():
            return features @ weights.to(features.dtype), root


def regression_for(matrix: LazyTensor, noise: Tensor | None, b: Tensor) -> Regression | None:
    """For `matrix` plus a diagonal of `noise`, if that has features, and `b` has no batch axes beyond its own."""
    if noise is None or (found := features_of(matrix, matrix.shape[-1] - b.shape[-1])) is None:
        return None
    if b.dtype != noise.dtype or torch.broadcast_shapes(b.shape[:-1], noise.shape) != noise.shape:
        return None
    if not (agree(found.rows, found.columns) and holds(found.scales > 0) and holds(noise > 0)):
        return None
    rank, roots = found.rows.shape[-1], found.scales.double().sqrt()
    gram = _Gram.apply(torch.cat([found.rows, b.expand(*noise.shape, -1)], -1), noise.unsqueeze(-1))
    precision = gram[..., :rank, :rank] * (roots.mT * roots) + torch.eye(rank, dtype=gram.dtype, device=gram.device)
    largest = precision.diagonal(0, -2, -1).sum(-1)  # a bound on its eigenvalues, of which none is below 1
    if not holds(eps_of(gram.dtype) * largest <= MAX_ROUNDING):
        return None
    factor = torch.linalg.cholesky(precision)
    projected = torch.linalg.solve_triangular(factor, roots.mT * gram[..., :rank, rank:], upper=False)
    return Regression(found, noise, factor, projected, gram.diagonal(0, -2, -1)[..., rank:])


class _Gram(torch.autograd.Function):
    """Zᵀ D⁻¹ Z in float64, since it squares Z's condition number. Its gradient does not, and keeps Z's dtype."""

    @staticmethod
    def forward(ctx: Any, Z: Tensor, diagonal: Tensor) -> Tensor:
        ctx.save_for_backward(Z, diagonal)
        width, half = Z.shape[-1], Z.shape[-1] // 2
        gram, rows = Z.new_zeros(*Z.shape[:-2], width, width, dtype=torch.float64), max(CHUNK_ENTRIES // width, width)
        for chunk, weights in zip(Z.split(rows, -2), diagonal.double().rsqrt().split(rows, -2), strict=True):
            wide = chunk.to(torch.float64, copy=True).mul_(weights)
            gram[..., :half] += wide.mT @ wide[..., :half]
            gram[..., half:, half:] += wide[..., half:].mT @ wide[..., half:]
        gram[..., :half, half:] = gram[..., half:, :half].mT
        return gram

    @staticmethod
    @entry_point
    @in_full_precision
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor]:
        (Z, diagonal), g = ctx.saved_tensors, gradients[0]
        by_Z = (Z @ (g + g.mT).to(Z.dtype)).div_(diagonal)
        return by_Z, torch.linalg.vecdot(by_Z, Z).unsqueeze(-1) / (-2 * diagonal)

"""Whether a real matrix is symmetric: by proof from its formula, or else from its values."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from itertools import combinations_with_replacement

import torch
from torch import Tensor

from lazyein._torch import is_transformed
from lazyein.dag.linking import link
from lazyein.dag.node import walk
from lazyein.errors import ConvergenceError
from lazyein.formula.expr import Array, Var
from lazyein.formula.symmetry import Forms
from lazyein.formula.walk import body_at
from lazyein.lazy import DiagLazyTensor, KroneckerLazyTensor, LazyTensor, MatmulLazyTensor, NonLazyTensor
from lazyein.lazy.approximate import ApproximateLazyTensor
from lazyein.lazy.block_diag import BlockDiagLazyTensor
from lazyein.lazy.scaled import ScaledLazyTensor
from lazyein.lazy.sparse import CoordinateLazyTensor, SparseLazyTensor
from lazyein.lazy.sum import SumLazyTensor
from lazyein.lazy.toeplitz import ToeplitzLazyTensor
from lazyein.linalg.derivatives import undifferentiated
from lazyein.linalg.structure import Inverse, has_cheap_entries, is_square, is_too_deep
from lazyein.linalg.vectors import default_tolerance, eps_of, fixed_generator, gaussian, holds, is_finite, norm

# How many roundings two entries may differ by. Products such as Q D Qᵀ, computed whole, differ by up to about 3.
ENTRY_ROUNDINGS = 16
# The same for uᵀ A v and vᵀ A u, on the scale of ‖A v‖. They differ by 1 to 10.
PRODUCT_ROUNDINGS = 128
# Four vectors make six pairs, which all but rules out agreement by chance.
PROBES = 4
# The side of a tile that stays in the cache while it is compared with its transposed partner.
TILE = 256
# A GPU takes this many tiles along a side, whose temporaries together are smaller than the matrix.
DEVICE_TILES = 3


def is_provably_symmetric(A: LazyTensor) -> bool:
    """Whether `A` equals its transpose whatever its tensors hold."""
    if A.ndim < 2 or not is_square(A) or A.dtype.is_complex:
        return False
    match None if is_too_deep(A) else A:
        case DiagLazyTensor():
            return True
        case NonLazyTensor() | SparseLazyTensor() | CoordinateLazyTensor():
            return False
        case ToeplitzLazyTensor(row=row):
            return row is None
        case MatmulLazyTensor(left=NonLazyTensor(tensor=left), right=NonLazyTensor(tensor=right)):
            return not is_transformed() and left.is_set_to(right.mT)
        case ScaledLazyTensor(base=base) | Inverse(base=base) | ApproximateLazyTensor(base=base):
            return is_provably_symmetric(base)
        case SumLazyTensor(terms=parts) | KroneckerLazyTensor(factors=parts) | BlockDiagLazyTensor(parts=parts):
            return all(map(is_provably_symmetric, parts))
    return has_cheap_entries(A) and _equals_transpose(link([A])[0][0])


@lru_cache(maxsize=256)
def _equals_transpose(array: Array) -> bool:
    *batch, row, col = (Var("symmetry", place, size) for place, size in enumerate(array.shape))
    return Forms(finite=True).ratio(body_at(array, *batch, row, col), body_at(array, *batch, col, row)) == 1


def is_symmetric_to_rounding(matrix: Tensor, tol: float | None = None) -> bool:
    """Whether entries (i, j) and (j, i) agree, on the scale of the larger of themselves and √|aᵢᵢ aⱼⱼ|."""
    if matrix.is_complex():
        return False
    matrix, n, tol = matrix.detach(), matrix.shape[-1], tol or ENTRY_ROUNDINGS * eps_of(matrix.dtype)
    roots = matrix.diagonal(0, -2, -1).abs().sqrt()
    side = TILE if matrix.is_cpu else max(TILE, -(-n // DEVICE_TILES))

    def agreements() -> Iterator[Tensor]:
        for left, top in combinations_with_replacement(range(0, n, side), 2):
            rows, cols = slice(top, top + side), slice(left, left + side)
            tile, partner = matrix[..., rows, cols], matrix[..., cols, rows].mT
            if is_transformed() or not matrix.is_cpu or not torch.equal(tile, partner):
                scale = torch.maximum(roots[..., rows, None] * roots[..., None, cols], tile.abs())
                yield (((tile - partner).abs() <= tol * scale) | (tile == partner)).all()

    return all(map(holds, agreements())) if matrix.is_cpu or not n else holds(torch.stack(list(agreements())))


@undifferentiated()
def is_symmetric(A: LazyTensor, tol: float | None = None) -> bool:
    """By proof, or else because uᵀ A v = vᵀ A u for random vectors, which takes one product and no transpose."""
    if A.dtype.is_complex:
        return False
    if is_provably_symmetric(A):
        return True
    tol = tol or PRODUCT_ROUNDINGS * eps_of(A.dtype)
    if any(isinstance(node, Inverse) for node in walk([A])):  # its products are only as accurate as a solve
        tol = PRODUCT_ROUNDINGS * default_tolerance(A.dtype)
    probes = gaussian((A.shape[-1], PROBES), A.dtype, A.device, fixed_generator())
    images = A @ probes
    forms = probes.double().mT @ images.double()
    return holds((forms - forms.mT).abs() <= tol * norm(images).amax(-1, keepdim=True))


def require_finite(A: LazyTensor | Tensor, caller: str) -> None:
    with undifferentiated():
        n = A.shape[-1]
        values = A if isinstance(A, Tensor) else A @ torch.full((n, 1), 1 / n, dtype=A.dtype, device=A.device)
    if not is_finite(values):
        raise ConvergenceError(f"{caller} failed: A holds NaN or infinite entries. Check the tensors it is built from.")


def require_symmetric(A: LazyTensor | Tensor, caller: str) -> None:
    """To the default tolerance, not to rounding: a difference such as a posterior covariance has lost digits."""
    require_finite(A, caller)
    tol = default_tolerance(A.dtype)
    if not (is_symmetric_to_rounding(A, tol) if isinstance(A, Tensor) else is_symmetric(A, tol)):
        raise ConvergenceError(f"{caller} failed: A is not symmetric. If it should be, pass (A + A.mT) / 2.")

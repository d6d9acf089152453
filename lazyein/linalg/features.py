"""Low-rank terms as products of features, F Gᵀ. Where F = G, Woodbury's capacitance has a Cholesky factor."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from lazyein._torch import is_transformed
from lazyein.lazy import MatmulLazyTensor
from lazyein.lazy.non_lazy import value_of
from lazyein.linalg.structure import Term
from lazyein.linalg.vectors import eps_of, holds, joined
from lazyein.runtime.eager import entry_point

# No residual shows an error in the capacitance, so rounding may change none of its eigenvalues by more than this share.
MAX_ROUNDING = 1e-3


def features_of(terms: list[Term]) -> tuple[Tensor, Tensor] | None:
    """F and G with F Gᵀ as the sum of the terms, if all are products with positive scales. Each has a scale's root."""
    if is_transformed() or not terms or not all(isinstance(term.matrix, MatmulLazyTensor) for term in terms):
        return None
    batch, sides = torch.broadcast_shapes(*(term.whole().batch_shape for term in terms)), []
    for term in terms:
        left, right = value_of(term.matrix.left), value_of(term.matrix.right).mT
        if left.is_complex() or not holds((scale := term.scale(left.new_ones(1, 1))) > 0):
            return None
        root = scale.sqrt()
        sides.append([(side * root if term.scales else side).expand(*batch, -1, -1) for side in (left, right)])
    lefts, rights = zip(*sides, strict=True)
    return joined(lefts), joined(rights)


def symmetric_capacitance(F: Tensor, G: Tensor, diagonal: Tensor) -> Tensor | None:
    """I + Gᵀ D⁻¹ F, in the least precision that serves, if F equals G and the column `diagonal` is positive."""
    if not (torch.equal(F, G) and holds(diagonal > 0)):
        return None
    largest = 1 + (torch.linalg.vector_norm(F.detach(), dim=-1, keepdim=True).square() / diagonal.detach()).sum(-2)
    for dtype in [F.dtype] if F.device.type == "mps" else [F.dtype, torch.float64]:
        if holds(eps_of(dtype) * largest <= MAX_ROUNDING):  # the least eigenvalue is 1 or more
            identity, diagonal = torch.eye(F.shape[-1], dtype=dtype, device=F.device), diagonal.to(dtype)
            if diagonal.shape[-2] == 1:
                return identity + _Gram.apply(F.to(dtype), G.to(dtype)) / diagonal
            return identity + _Gram.apply(F * diagonal.rsqrt(), G * diagonal.rsqrt())
    return None


class _Gram(torch.autograd.Function):
    """Gᵀ F, where F and G hold the same values. A symmetric gradient then serves both with one product."""

    @staticmethod
    def forward(ctx: Any, F: Tensor, G: Tensor) -> Tensor:
        ctx.save_for_backward(F, G)
        return G.mT @ F

    @staticmethod
    @entry_point
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor]:
        (F, G), g = ctx.saved_tensors, gradients[0]
        by_F = G @ g
        return by_F, F @ g.mT if torch.is_grad_enabled() or not torch.equal(g, g.mT) else by_F

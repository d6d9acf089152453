"""Prediction with a kernel of low rank, k(a, b) = φ(a) · φ(b), as Bayesian linear regression on the features φ."""

from __future__ import annotations

from functools import cached_property
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from lazyein._options import current_options
from lazyein.gp.covariance import Covariance
from lazyein.lazy import LazyTensor, MatmulLazyTensor
from lazyein.linalg.features import features_of, symmetric_capacitance
from lazyein.linalg.structure import Term, is_low_rank, terms_of, with_constants_as_products
from lazyein.linalg.vectors import eps_of, holds, with_batch_as_columns
from lazyein.runtime.memory import current_budget

# A point's features move by a few roundings with the number of points beside it.
FEATURE_ROUNDINGS = 32
# Both sides' features, scaled, and then whitened in float64: this many times the bytes of one side's.
COPIES = 8


class Root(Covariance):
    """R Rᵀ for a thin R."""

    def __init__(self, root: Tensor) -> None:
        self.factor = root

    @cached_property
    def matrix(self) -> LazyTensor:  # type: ignore[override]
        return MatmulLazyTensor(self.factor, self.factor.mT)

    def _diagonal(self) -> Tensor:
        return self.factor.square().sum(-1)

    def zero_mean_mvn_samples(self, num_samples: int) -> Tensor:
        noise = self.factor.new_empty(*self.batch_shape, self.factor.shape[-1], num_samples).normal_()
        return (self.factor @ noise).movedim(-1, 0).contiguous()


class _Regression:
    """The training features F and noise D, and the Cholesky factor of the weights' precision, I + Fᵀ D⁻¹ F."""

    def __init__(self, features: Tensor, noise: Tensor, precision: Tensor) -> None:
        self.features, self.noise, self.factor = features, noise, torch.linalg.cholesky(precision)

    def whitened(self, columns: Tensor) -> Tensor:
        def substitute(b: Tensor) -> Tensor:
            return torch.linalg.solve_triangular(self.factor, b.to(self.factor.dtype), upper=False)

        batch = torch.broadcast_shapes(self.factor.shape[:-2], columns.shape[:-2])
        return with_batch_as_columns(substitute, columns.expand(*batch, -1, -1), self.factor.ndim - 2)

    def predict(self, features: Tensor, residual: Tensor) -> tuple[Tensor, Root]:
        root, wide = self.whitened(features.mT).mT, self.factor.dtype
        mean = root @ self.whitened(self.features.mT.to(wide) @ (residual.unsqueeze(-1) / self.noise).to(wide))
        return mean.squeeze(-1).to(features.dtype), Root(root.to(features.dtype))


_regressions: WeakKeyDictionary[Covariance, _Regression | None] = WeakKeyDictionary()


def predict_from_weights(
    train: Covariance, cross: LazyTensor, prior: Covariance, residual: Tensor
) -> tuple[Tensor, Root] | None:
    """What the data add to the prior mean, and the posterior covariance, if all three blocks share a few features.

    A test point then costs nothing for each training point, and its variance is a sum of squares, not a difference.
    """
    terms = _terms(cross)
    if current_options().solver == "iterative" or prior.noise is not None or not _is_thin(terms, cross):
        return None
    if train not in _regressions:
        with torch.inference_mode(False):  # it may take part in autograd in a later prediction
            _regressions[train] = _regression_for(train)
    regression, between, own = _regressions[train], features_of(terms), features_of(_terms(prior.matrix))
    if regression is None or between is None or own is None:
        return None
    is_shared = _agree(between[1], regression.features) and all(_agree(between[0], side) for side in own)
    return regression.predict(between[0], residual) if is_shared else None


def _terms(A: LazyTensor) -> list[Term]:
    return with_constants_as_products(terms_of(A))


def _is_thin(terms: list[Term], cross: LazyTensor) -> bool:
    if not all(map(is_low_rank, terms)):
        return False
    rank, points = sum(term.matrix.left.shape[-1] for term in terms), sum(cross.matrix_shape)
    needed = COPIES * cross.batch_shape.numel() * points * rank * cross.dtype.itemsize
    return rank < cross.shape[-1] and cross.numel() > 0 and needed <= current_budget(cross.device)


def _regression_for(train: Covariance) -> _Regression | None:
    if train.noise is None or (sides := features_of(_terms(train.matrix))) is None:
        return None
    noise = train.noise.unsqueeze(-1)
    precision = symmetric_capacitance(*sides, noise)
    return None if precision is None else _Regression(sides[0], noise, precision)


def _agree(a: Tensor, b: Tensor) -> bool:
    if a.shape[-2:] != b.shape[-2:]:
        return False
    a, b = a.detach(), b.detach()
    return torch.equal(a, b) or holds((a - b).abs() <= FEATURE_ROUNDINGS * eps_of(a.dtype) * b.abs().max())

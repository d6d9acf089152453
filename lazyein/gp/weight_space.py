"""Prediction from the posterior of the weights, for a kernel of low rank."""

from __future__ import annotations

from functools import cached_property
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from lazyein.gp.covariance import Covariance
from lazyein.gp.features import Regression, agree, features_of, regression_for
from lazyein.lazy import LazyTensor, MatmulLazyTensor


class Root(Covariance):
    """R Rᵀ for a thin R."""

    def __init__(self, root: Tensor) -> None:
        self.factor = root

    @cached_property
    def matrix(self) -> LazyTensor:  # type: ignore[override]
        return MatmulLazyTensor(self.factor, self.factor.mT)

    def _diagonal(self) -> Tensor:
        return torch.linalg.vecdot(self.factor, self.factor)

    def zero_mean_mvn_samples(self, num_samples: int) -> Tensor:
        noise = self.factor.new_empty(*self.batch_shape, self.factor.shape[-1], num_samples).normal_()
        return (self.factor @ noise).movedim(-1, 0).contiguous()


# For each training covariance that predictions still hold, its latest targets and their regression.
_regressions: WeakKeyDictionary[Covariance, tuple[Tensor, Regression | None]] = WeakKeyDictionary()


def predict_from_weights(
    train: Covariance, cross: LazyTensor, prior: Covariance, residual: Tensor
) -> tuple[Tensor, Root] | None:
    """What the data add to the prior mean, and the posterior covariance, if all three blocks share a few features.

    No test × train block is computed, and a variance is a sum of squares, where a difference would lose its digits.
    """
    n = train.shape[-1]
    if prior.noise is not None or (between := features_of(cross, n)) is None:
        return None
    if (own := features_of(prior.matrix, n)) is None or (regression := _regression(train, residual)) is None:
        return None
    pairs = [(between.columns, regression.features.rows), (between.rows, own.rows), (between.rows, own.columns)]
    pairs += [(each.scales, regression.features.scales) for each in (between, own)]
    if not all(agree(*pair) for pair in pairs):
        return None
    mean, root = regression.predict(between.rows)
    return mean.squeeze(-1), Root(root)


def _regression(train: Covariance, residual: Tensor) -> Regression | None:
    known = _regressions.get(train)
    if known is None or not torch.equal(known[0], residual):
        with torch.inference_mode(False):  # it may take part in autograd in a later prediction
            targets = residual.clone()
            known = _regressions[train] = targets, regression_for(train.matrix, train.noise, targets.unsqueeze(-1))
    return known[1]

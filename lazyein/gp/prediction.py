"""How an `ExactGP` with a fused kernel predicts."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import torch
from gpytorch import settings
from gpytorch.models.exact_prediction_strategies import DefaultPredictionStrategy
from linear_operator.operators import LinearOperator, ZeroLinearOperator
from torch import Tensor

from lazyein._torch import base_of, is_transformed
from lazyein.gp.conditioning import Conditioning
from lazyein.gp.covariance import Covariance
from lazyein.gp.errors import advising_on_points, require_finite
from lazyein.gp.kernel_matrix import KernelMatrix
from lazyein.gp.posterior import BLOCK_SHARE, Posterior
from lazyein.gp.weight_space import predict_from_weights
from lazyein.lazy import LazyTensor
from lazyein.lazy.non_lazy import lazify
from lazyein.linalg import costs
from lazyein.linalg.derivatives import may_vary
from lazyein.runtime.memory import current_budget
from lazyein.runtime.precision import in_full_precision

# A network's outputs for the training points move by a few roundings with the number of test points beside them.
FEATURE_ROUNDINGS = 32
# A block this small is stored at once. Its entries cost less than the Python of a second evaluation, about 0.3 ms.
SLIGHT_ENTRIES = 2**15


class PredictionStrategy(DefaultPredictionStrategy):
    """Each prediction looks at the model as it is now, and solves again only if the training system has changed."""

    _conditioning: Conditioning | None = None

    def __init__(self, train_inputs: Any, train_prior_dist: Any, train_labels: Tensor, likelihood: Any) -> None:
        # GPyTorch would add the noise at once, which evaluates the kernel.
        super().__init__(train_inputs, train_prior_dist, train_labels, lambda prior, _: prior)
        self.likelihood = likelihood
        del self.lik_train_train_covar
        self._remembered: dict[str, Tensor] = {}
        self._sees_train_mean: bool | None = None

    @cached_property
    def lik_train_train_covar(self) -> LinearOperator:
        return self.likelihood(self.train_prior_dist, self.train_inputs).lazy_covariance_matrix

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as None, as it deep-copies: the copy of the model solves again when it first predicts."""
        return _nothing, ()

    def get_fantasy_strategy(
        self, inputs: Any, targets: Tensor, full_inputs: Any, full_targets: Tensor, full_output: Any, **kwargs: Any
    ) -> PredictionStrategy:
        return type(self)(full_inputs, full_output, full_targets, self.likelihood.get_fantasy_likelihood(**kwargs))

    @advising_on_points
    @in_full_precision
    def exact_prediction(
        self, test_mean: Tensor, test_test_covar: LinearOperator, test_train_covar: LinearOperator
    ) -> tuple[Tensor, LinearOperator]:
        is_detached = settings.detach_test_caches.on() or not torch.is_grad_enabled()
        cross = _as_covariance(test_train_covar).lazy
        with torch.set_grad_enabled(not is_detached):
            mean = self._train_mean(test_mean, is_detached)
            covariance, residual = self._train_covariance(test_train_covar, is_detached), self.train_labels - mean
        if (observed := self._observed()) is not None:  # The others get a variance of 1, and no covariance.
            mask = observed.to(cross.dtype)
            matrix = covariance.matrix * (lazify(mask[..., :, None]) * lazify(mask[..., None, :]))
            noise = 0.0 if covariance.noise is None else covariance.noise
            covariance = Covariance(matrix).add_diagonal(torch.where(observed, noise, 1))
            cross, residual = cross * mask[..., None, :], torch.where(observed, residual, 0)
        require_finite(residual, "the targets, less their mean,")

        if not is_detached:
            train = Conditioning(covariance)
        elif self._conditioning is None or not self._conditioning.is_for(covariance):
            train = self._conditioning = Conditioning.frozen(covariance)
        else:
            train = self._conditioning
        prior = None if settings.skip_posterior_variances.on() else _as_covariance(test_test_covar)
        if prior is not None and (found := predict_from_weights(train.covariance, cross, prior, residual)):
            return test_mean + found[0], found[1]
        block = cross.evaluate() if _is_slight(cross) else cross
        mean = test_mean + (block @ train.weights(residual.unsqueeze(-1))).squeeze(-1)
        if prior is None:
            return mean, ZeroLinearOperator(*test_test_covar.shape, dtype=mean.dtype, device=mean.device)
        may_bound = settings.fast_pred_var.on() and is_detached and not _may_vary_by_points(test_train_covar, cross)
        if not (_is_slight(cross) and _is_slight(prior)):
            return mean, Posterior(prior, prior._diagonal(), lazify(block), train, may_bound)
        own = prior.to_dense()
        return mean, Posterior(Covariance(lazify(own)), own.diagonal(0, -2, -1), lazify(block), train)

    def _train_covariance(self, test_train: LinearOperator, is_detached: bool) -> Covariance:
        prior, first = self.train_prior_dist, self.train_prior_dist.lazy_covariance_matrix
        if isinstance(test_train, KernelMatrix) and isinstance(first, KernelMatrix):
            points = _without_test_batch(test_train.x2, first.x1.shape)
            points = self._steady("points", points) if is_detached else points
            first = KernelMatrix(test_train.kernel, points, points, test_train.params)
        noisy = self.likelihood(prior.__class__(prior.mean, _as_covariance(first)), self.train_inputs)
        return _as_covariance(noisy.lazy_covariance_matrix)

    def _train_mean(self, test_mean: Tensor, is_detached: bool) -> Tensor:
        """The prior mean as it is now.

        `ExactGP` computes it for the training and test points together, and passes on a view of the second part. The
        first is read from behind that view, if on the first prediction that gave the mean that was known to be right.
        """
        first, step = self.train_prior_dist.loc, test_mean.stride(-1)
        start = test_mean.storage_offset() - self.num_train * step
        if start < 0 or self._sees_train_mean is False or not test_mean.numel():
            return first
        whole = test_mean if base_of(test_mean) is None else base_of(test_mean)
        joint = whole.as_strided((*test_mean.shape[:-1], self.num_train), test_mean.stride(), start)
        current = _without_test_batch(joint, first.shape)
        if self._sees_train_mean is None:
            self._sees_train_mean = _is_same(current.detach(), first.detach())
        if not self._sees_train_mean:
            return first
        return self._steady("mean", current) if is_detached else current

    def _steady(self, name: str, value: Tensor) -> Tensor:
        """The value that was used last time, if this one differs from it only by rounding."""
        if name not in self._remembered or not _is_same(value, self._remembered[name]):
            self._remembered[name] = value.detach().clone()
        return self._remembered[name]

    def _observed(self) -> Tensor | None:
        policy = settings.observation_nan_policy.value()
        if policy == "ignore":
            return None
        observed = ~self.train_labels.isnan()
        return observed.reshape(-1, self.num_train).all(0) if policy == "mask" else observed


def _is_slight(block: LazyTensor | Covariance) -> bool:
    return block.numel() <= SLIGHT_ENTRIES and BLOCK_SHARE * costs.bytes_of(block) <= current_budget(block.device)


def _nothing() -> None:
    return None


def _as_covariance(operator: LinearOperator) -> Covariance:
    operator = operator if isinstance(operator, Covariance) else operator.evaluate_kernel()
    return operator if isinstance(operator, Covariance) else Covariance(lazify(operator))


def _may_vary_by_points(test_train: LinearOperator, cross: LazyTensor) -> bool:
    """Whether a gradient by the test points may be recorded."""
    if is_transformed() or not isinstance(test_train, KernelMatrix):
        return may_vary(cross)
    return torch.is_grad_enabled() and test_train.x1.requires_grad


def _without_test_batch(value: Tensor, shape: torch.Size) -> Tensor:
    """`value` without the copies of it that were made for a batch of test points."""
    value = value[(0,) * (value.ndim - len(shape))] if value.ndim > len(shape) else value
    return value if value.shape == shape else value[tuple(slice(size) for size in shape[-value.ndim :])]


def _is_same(a: Tensor, b: Tensor) -> bool:
    if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
        return False
    if torch.equal(a, b) or not a.is_floating_point():
        return torch.equal(a, b)
    return bool((a - b).abs().max() <= FEATURE_ROUNDINGS * torch.finfo(a.dtype).eps * b.abs().max())

"""The covariance of a prediction."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import torch
from linear_operator.operators import LinearOperator
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lazyein import linalg
from lazyein._options import Options, current_options, use_options
from lazyein.backends.skipping.order import keeping_orders
from lazyein.errors import ConvergenceError
from lazyein.gp.conditioning import Conditioning
from lazyein.gp.covariance import DENSE_COPIES, Covariance
from lazyein.gp.errors import advising_on_predictions
from lazyein.gp.variance_bounds import explained_at_least, is_worth_bounding
from lazyein.lazy import LazyTensor, MatmulLazyTensor
from lazyein.lazy.cat import concatenate
from lazyein.lazy.non_lazy import lazify
from lazyein.linalg import costs
from lazyein.linalg.derivatives import may_vary
from lazyein.runtime.memory import current_budget, over_budget, require_room
from lazyein.runtime.precision import in_full_precision

# A block of the train × test matrix takes this share of the budget, and its solution and their product as much again.
# The solver has the rest.
BLOCK_SHARE = 24


class Posterior(Covariance):
    """prior − cross A⁻¹ crossᵀ, where A is the training covariance. Nothing is solved until entries are wanted."""

    # The posterior that this one is a noisy form of, whose solves it shares.
    _before_noise: Posterior | None = None
    may_bound = False  # for pickles that predate it

    def __init__(
        self, prior: Covariance, variances: Tensor, cross: LazyTensor, train: Conditioning, may_bound: bool = False
    ) -> None:
        """`variances` is the prior's diagonal, taken before the kernel can change.

        With `may_bound`, the diagonal alone may be an upper bound, where the exact one would take long.
        """
        self.prior, self.variances, self.cross, self.train, self.may_bound = prior, variances, cross, train, may_bound
        self._is_grad_enabled, self._options = torch.is_grad_enabled(), current_options()

    @contextmanager
    def _as_when_made(self) -> Iterator[None]:
        """With the prediction's grad mode, and its options unless others are set now."""
        settings = self._options if current_options() == Options() else current_options()
        with torch.set_grad_enabled(self._is_grad_enabled), use_options(settings):
            yield

    @cached_property
    def _shape(self) -> torch.Size:
        parts = self.prior, self.cross, self.train.covariance
        return torch.broadcast_shapes(*(part.batch_shape for part in parts)) + self.prior.matrix_shape

    def _size(self) -> torch.Size:
        return self._shape

    @property
    def dtype(self) -> torch.dtype:
        return self.cross.dtype

    @property
    def device(self) -> torch.device:
        return self.cross.device

    def _plus_diagonal(self, entries: Tensor) -> Covariance:
        with self._as_when_made():
            posterior = Posterior(
                self.prior.add_diagonal(entries), self.variances + entries, self.cross, self.train, self.may_bound
            )
        posterior._before_noise = self._before_noise or self
        return posterior

    def _blocks(self, cross: LazyTensor, kept: int) -> tuple[list[LazyTensor], int]:
        """Groups of test points, and the room that leaves for solving, if `kept` bytes stay allocated meanwhile."""
        budget, (points, width) = current_budget(self.device), cross.matrix_shape
        each = max(self.batch_shape.numel() * width * self.dtype.itemsize, 1)
        if 2 * kept > budget:
            raise over_budget(f"the joint covariance of {points} predictions", 2 * kept, budget)
        count = max(math.ceil(points / max((budget - kept) // (BLOCK_SHARE * each), 1)), 1)
        height = max(math.ceil(points / count), 1)
        blocks = [cross] if count == 1 else [cross[..., k : k + height, :] for k in range(0, points, height)]
        return blocks, max(budget - kept - 2 * height * each, 1)

    def _halves(self, block: LazyTensor, room: int, settings: Options, columns: int) -> tuple[Tensor, Tensor]:
        with use_options(settings._replace(max_memory=room)):
            return self.train.halves(block.evaluate().mT, columns)

    @cached_property
    def _explained_variance(self) -> Tensor:
        if self._before_noise is not None:
            return self._before_noise._explained_variance
        may_bound = self.may_bound and current_options().solver == "auto"
        if may_bound and is_worth_bounding(train := self.train.covariance.lazy, self.cross):
            with keeping_orders():
                bound = explained_at_least(train, self.cross, self.variances, self._explained_exactly)
            if bound is not None:
                return bound
        return self._explained_exactly(self.cross)

    def _explained_exactly(self, cross: LazyTensor) -> Tensor:
        (blocks, room), settings = self._blocks(cross, 0), current_options()

        def explained(block: LazyTensor) -> Tensor:
            return torch.linalg.vecdot(*self._halves(block, room, settings, cross.shape[:-1].numel()), dim=-2)

        if len(blocks) > 1 and may_vary(cross):  # autograd would keep every block
            return torch.cat([checkpoint(explained, block, use_reentrant=False) for block in blocks], -1)
        return torch.cat([explained(block) for block in blocks], -1)

    @advising_on_predictions
    @in_full_precision
    def _diagonal(self) -> Tensor:
        with self._as_when_made():
            return self.variances - self._explained_variance

    @cached_property
    def _factors(self) -> tuple[Tensor, Tensor]:
        """L and R, of shape (train, test), with Lᵀ R = cross A⁻¹ crossᵀ."""
        if self._before_noise is not None:
            return self._before_noise._factors
        blocks, room = self._blocks(self.cross, 2 * self._cross_bytes)
        halves = [self._halves(block, room, current_options(), self.cross.shape[:-1].numel()) for block in blocks]
        left, right = zip(*halves, strict=True)
        return halves[0] if len(halves) == 1 else (torch.cat(left, -1), torch.cat(right, -1))

    @property
    def _cross_bytes(self) -> int:
        return self.shape[:-1].numel() * self.cross.shape[-1] * self.dtype.itemsize

    @cached_property
    @advising_on_predictions
    @in_full_precision
    def matrix(self) -> LazyTensor:  # type: ignore[override]
        with self._as_when_made():
            left, right = self._factors
            if left.shape[-1] > left.shape[-2] and not self._is_small():
                return self.prior.lazy - MatmulLazyTensor(left.mT, right)
            return lazify(self._dense())

    def _dense(self) -> Tensor:
        left, right = self._factors
        explained = left.mT @ right
        return self.prior.to_dense() - (explained if left is right else (explained + explained.mT) / 2)

    @advising_on_predictions
    @in_full_precision
    def to_dense(self) -> Tensor:
        with self._as_when_made():
            require_room(f"a predictive covariance of shape {tuple(self.shape)}", 3 * costs.bytes_of(self), self.device)
            return self._dense()

    def _getitem(self, row_index: Any, col_index: Any, *batch_indices: Any) -> LinearOperator:
        keys = (row_index, col_index, *batch_indices)
        is_principal = all(isinstance(key, slice) for key in keys) and row_index == col_index
        if is_principal and all(key == slice(None) for key in batch_indices) and "_factors" not in vars(self):
            with self._as_when_made():
                prior, cross = self.prior[..., row_index, row_index], self.cross[..., row_index, :]
                return Posterior(prior, self.variances[..., row_index], cross, self.train, self.may_bound)
        return super()._getitem(*keys)

    @advising_on_predictions
    @in_full_precision
    def zero_mean_mvn_samples(self, num_samples: int) -> Tensor:
        """A difference has the rounding errors of the prior, so it may have no root. The joint prior has one."""
        with self._as_when_made():
            needed = DENSE_COPIES * costs.bytes_of(self) + 4 * self._cross_bytes
            if needed <= current_budget(self.device) and current_options().solver != "iterative":
                with suppress(ConvergenceError):
                    root = linalg.cholesky(self._dense())
                    noise = torch.randn(*self.shape[:-1], num_samples, dtype=self.dtype, device=self.device)
                    return (root @ noise).movedim(-1, 0).contiguous()
            return self._corrected_prior_samples(num_samples).movedim(-1, 0).contiguous()

    def _corrected_prior_samples(self, count: int) -> Tensor:
        """Matheron's rule: if (y, f) is a draw from the joint prior, f − cross A⁻¹ y is one from the posterior."""
        train, cross, prior = (
            part.expand(*self.batch_shape, -1, -1) for part in (self.train.covariance.lazy, self.cross, self.prior.lazy)
        )
        joint = concatenate([concatenate([train, cross.mT], -1), concatenate([cross, prior], -1)], -2)
        observed, wanted = linalg.sample(joint, count).mT.split([train.shape[-1], prior.shape[-1]], -2)
        return wanted - cross @ self.train.solve(observed)

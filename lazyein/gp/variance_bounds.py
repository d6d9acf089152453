"""Variances at many test points, each given only some of the training points, which bounds the exact one from above."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from lazyein.lazy import LazyTensor
from lazyein.linalg import costs
from lazyein.linalg.dense import bytes_to_factorise
from lazyein.linalg.derivatives import undifferentiated
from lazyein.linalg.local import LocalQuadratics
from lazyein.linalg.neighbours import has_scattered_entries
from lazyein.runtime.memory import current_budget

logger = logging.getLogger("lazyein")

# A minute of two cores, in the solvers' units. Exact variances that cost less are computed.
MINUTE = 6e12
# A bound may be 5% above the exact variance. The sample is held to less, which leaves room for the other points.
SAMPLE_POINTS, SAMPLE_EXCESS = 16, 0.03
# A test point takes this many neighbours from each layer at first. They double until that lowers its variance by under
# this share, which is about what is then left. From fewer, some points in gaps of the data stopped 10% too high.
FIRST_NEIGHBOURS, LAST_GAIN = 16, 0.02
# With more, the blocks of a thousand test points take a minute.
MAX_NEIGHBOURS = 1600


def is_worth_bounding(train: LazyTensor, cross: LazyTensor) -> bool:
    """Whether exact variances are estimated at over a minute, for a model that has bounds."""
    if train.ndim > 2 or cross.ndim > 2 or len(cross) <= 2 * SAMPLE_POINTS or train.device.type == "mps":
        return False
    cost = costs.TYPICAL_ITERATIONS * costs.iteration_cost(train, len(cross))
    if bytes_to_factorise(train, False) <= current_budget(train.device):
        cost = min(cost, costs.factorisation_cost(train, len(cross)))
    return cost > MINUTE and has_scattered_entries(train) and has_scattered_entries(cross)


def explained_at_least(
    train: LazyTensor, cross: LazyTensor, variances: Tensor, exactly: Callable[[LazyTensor], Tensor]
) -> Tensor | None:
    """A lower bound on the diagonal of cross train⁻¹ crossᵀ, or None if it is too loose.

    Args:
        variances: The prior's, at the test points.
        exactly: That diagonal for some rows of `cross`.
    """
    local, variances = LocalQuadratics(train, cross), variances.detach().double()
    points = torch.arange(len(cross), device=cross.device)
    for gain in (LAST_GAIN, LAST_GAIN / 4):
        with undifferentiated():  # For a smooth kernel under much noise, all the data matter. A few points show that.
            is_hopeless = _refined(local, variances, _spread(points, SAMPLE_POINTS), gain) is None
        if is_hopeless or (found := _refined(local, variances, points, gain)) is None:
            break
        explained, gains = found
        if (
            excess := _excess(variances - explained.detach(), gains, lambda p: variances[p] - exactly(cross[p]))
        ) <= SAMPLE_EXCESS:
            logger.info("bounded %d variances by their neighbours, within %.2g%% on a sample", len(cross), 100 * excess)
            _warn_once()
            return explained.to(cross.dtype)
    logger.info("the neighbours of %d test points give no close bounds on their variances", len(cross))
    return None


def _refined(local: LocalQuadratics, variances: Tensor, points: Tensor, gain: float) -> tuple[Tensor, Tensor] | None:
    """Bounds that twice the neighbours improved by under `gain`, and by how much, if all the points get that far."""
    count, pending = FIRST_NEIGHBOURS, torch.arange(len(points), device=points.device)
    explained, gains = variances.new_full(points.shape, -torch.inf), variances.new_zeros(points.shape)
    while len(pending):
        if local.size(count) > MAX_NEIGHBOURS or not local.fits(local.size(count)):
            return None
        found, before = local.bounds(points[pending], count), explained[pending]
        gains[pending] = ((found - before).abs() / (variances[points[pending]] - found)).detach()
        if not (gains >= 0).all():  # a block is indefinite, or a variance is lost in rounding
            return None
        explained = explained.index_put((pending,), torch.maximum(found, before))
        count, pending = 2 * count, pending[gains[pending] > gain]
    return explained, gains


@undifferentiated()
def _excess(bounds: Tensor, gains: Tensor, exact: Callable[[Tensor], Tensor]) -> float:
    """The largest relative error of the bounds that settled least, and of others of every size."""
    sample = torch.cat([gains.topk(SAMPLE_POINTS // 2).indices, _spread(bounds.argsort(), SAMPLE_POINTS // 2)])
    return float((bounds[sample] / exact(sample) - 1).abs().max())


def _spread(items: Tensor, count: int) -> Tensor:
    return items[torch.arange(count, device=items.device) * (len(items) - 1) // (count - 1)]


@cache
def _warn_once() -> None:
    warnings.warn(
        "Exact variances would take over a minute, so under gpytorch.settings.fast_pred_var() these are upper bounds, "
        'within 5% on a sample. For exact ones, turn that setting off, or use le.options(solver="iterative").',
        stacklevel=2,
    )

"""Failures that are also the exceptions which GPyTorch and BoTorch catch."""

from __future__ import annotations

from linear_operator.utils.errors import NanError, NotPSDError
from torch import Tensor

from lazyein.errors import ConvergenceError, LazyEinError
from lazyein.linalg.vectors import is_finite
from lazyein.runtime.memory import advising

advising_on_points = advising("Give the GP fewer points or a smaller batch at a time")
advising_on_predictions = advising("Predict at fewer points at a time, read .variance and not the whole covariance")


class DataError(LazyEinError, NanError, ValueError):
    """Inputs or targets are not finite."""


class CovarianceError(ConvergenceError, NotPSDError):
    """A covariance matrix is not positive definite, or could not be solved with. BoTorch restarts a fit on this."""


def require_finite(data: Tensor, what: str) -> None:
    if data.is_floating_point() and not is_finite(data.detach()):
        raise DataError(f"{what} of shape {tuple(data.shape)} hold NaN or infinite values. Drop or fill those rows.")

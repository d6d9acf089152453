"""The exceptions that lazyein raises."""

import torch
from torch import Tensor


class LazyEinError(Exception):
    """The base of lazyein's own errors."""


class ShapeError(LazyEinError, ValueError):
    """Sizes conflict or cannot be inferred."""


class TraceError(LazyEinError, TypeError):
    """An index function did something that tracing cannot follow."""


class MemoryBudgetError(LazyEinError, MemoryError):
    """No plan fits the memory budget."""

    _shortage: tuple[str, int, int] | None = None  # what was refused, the bytes that it needed, and those that it had


class ConvergenceError(LazyEinError, torch.linalg.LinAlgError):
    """A solver missed its tolerance.

    Attributes:
        solution: The best that it found.
        residual: That solution's relative residual.
    """

    def __init__(self, message: str, solution: Tensor | None = None, residual: float | None = None) -> None:
        super().__init__(message)
        self.solution, self.residual = solution, residual


class StaleTensorError(LazyEinError, RuntimeError):
    """An input changed in place after the lazy tensor was built."""


class LimitError(LazyEinError, ValueError):
    """A formula is larger or deeper than lazyein plans."""


class GroupError(LazyEinError, RuntimeError):
    """The ranks of a group disagree, or one of them has failed."""


class BackendError(LazyEinError, RuntimeError):
    """The named backend is missing or cannot run the formula."""

"""The exceptions that lazyein raises."""

__all__ = ["BackendError", "LazyEinError", "MemoryBudgetError", "ShapeError", "StaleTensorError", "TraceError"]


class LazyEinError(Exception):
    """The base of lazyein's own errors."""


class ShapeError(LazyEinError, ValueError):
    """Sizes conflict or cannot be inferred."""


class TraceError(LazyEinError, TypeError):
    """An index function did something that tracing cannot follow."""


class MemoryBudgetError(LazyEinError, MemoryError):
    """No plan fits the memory budget."""


class StaleTensorError(LazyEinError, RuntimeError):
    """An input changed in place after the lazy tensor was built."""


class BackendError(LazyEinError, RuntimeError):
    """The named backend is missing or cannot run the formula."""

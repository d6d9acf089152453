"""Lazy tensor algebra for PyTorch: write one entry of an array in plain torch, and get a fused kernel."""

import gc as _gc
import importlib as _importlib
import typing as _typing

# Importing makes no garbage, yet sets off a collection that walks all of torch's objects, for about 0.1 s.
_was_collecting = _gc.isenabled()
_gc.disable()
try:
    from lazyein import interop as _interop  # noqa: F401  (registers conversions)
    from lazyein import operations as _operations  # noqa: F401  (registers the operations)
    from lazyein._options import options
    from lazyein.compiling.jit import jit
    from lazyein.errors import (
        BackendError,
        ConvergenceError,
        LazyEinError,
        MemoryBudgetError,
        ShapeError,
        StaleTensorError,
        TraceError,
    )
    from lazyein.frontend.ein import ein, ein_arr, infer_output_shape, sum
    from lazyein.frontend.grad import grad
    from lazyein.lazy import LazyTensor
    from lazyein.lazy.base import evaluate
    from lazyein.lazy.diag import diag
    from lazyein.lazy.identity import eye
    from lazyein.lazy.non_lazy import lazify
    from lazyein.lazy.toeplitz import toeplitz
    from lazyein.runtime.plan import Plan
finally:
    if _was_collecting:
        _gc.enable()

__all__ = [
    "BackendError",
    "ConvergenceError",
    "LazyEinError",
    "LazyTensor",
    "MemoryBudgetError",
    "Plan",
    "ShapeError",
    "StaleTensorError",
    "TraceError",
    "diag",
    "ein",
    "ein_arr",
    "evaluate",
    "eye",
    "grad",
    "infer_output_shape",
    "jit",
    "lazify",
    "linalg",
    "options",
    "sum",
    "toeplitz",
]

if _typing.TYPE_CHECKING:
    from lazyein import linalg


def __getattr__(name: str) -> _typing.Any:
    """Packages that many programs never use are imported when they are first named."""
    if name in ("linalg", "gp", "export", "testing"):
        return _importlib.import_module(f"lazyein.{name}")
    raise AttributeError(f"module 'lazyein' has no attribute {name!r}")

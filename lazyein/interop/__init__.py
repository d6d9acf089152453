"""Conversions to and from SciPy and linear_operator, neither of which is imported until it is needed."""

import importlib
import sys
from typing import Any

import numpy as np
import torch

from lazyein.dag.dispatch import operation
from lazyein.interop import torch_linalg  # noqa: F401  (registers torch's functions)
from lazyein.interop.mapped import from_mapped_file
from lazyein.lazy import LazyTensor
from lazyein.lazy.non_lazy import CONVERTERS

__all__: list[str] = []

# For each library that may be loaded, the module here that converts its objects.
_ADAPTERS = {"scipy.sparse": "lazyein.interop.scipy", "linear_operator": "lazyein.interop.linear_operator"}


def _adapter(library: str) -> Any:
    return importlib.import_module(_ADAPTERS[library])


def _from_library(value: Any) -> LazyTensor | None:
    if isinstance(value, np.ndarray):
        return None
    converted = (_adapter(library).to_lazy(value) for library in _ADAPTERS if library in sys.modules)
    with torch.enable_grad():  # the result stands for the operator itself, in any mode
        return next((lazy for lazy in converted if lazy is not None), None)


@operation("to_scipy")
def _to_scipy(lazy: LazyTensor) -> Any:
    return _adapter("scipy.sparse").from_lazy(lazy)


@operation("to_linear_operator")
def _to_linear_operator(lazy: LazyTensor) -> Any:
    return _adapter("linear_operator").from_lazy(lazy)


CONVERTERS.extend([from_mapped_file, _from_library])

"""Torch's own solve, logdet and cholesky on lazy tensors. `le.linalg` is imported when one is first called."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from torch import Tensor

from lazyein.dag.dispatch import operation
from lazyein.lazy.base import LazyTensor
from lazyein.lazy.non_lazy import lazify


def _linalg() -> Any:
    return import_module("lazyein.linalg")


@operation("linalg_solve")
def _solve(A: Any, B: Any, *, left: bool = True) -> Tensor:
    if left:
        return _linalg().solve(A, B)
    A = lazify(A)
    padded = B.mT[(None,) * max(A.ndim - B.ndim, 0)]  # with as many axes as A, it cannot be taken for vectors
    return _linalg().solve(A.mT, padded).mT


@operation("logdet")
def _logdet(input: LazyTensor) -> Tensor:
    return _linalg().logdet(input)


@operation("linalg_cholesky")
def _cholesky(input: LazyTensor, *, upper: bool = False) -> LazyTensor:
    factor = _linalg().cholesky(input)
    return factor.mT if upper else factor

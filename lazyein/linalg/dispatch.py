"""Torch's own solve, logdet and cholesky on lazy tensors."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from lazyein.lazy.base import LazyTensor
from lazyein.lazy.methods import SPECIAL
from lazyein.lazy.non_lazy import lazify
from lazyein.linalg.determinant import logdet
from lazyein.linalg.factors import cholesky
from lazyein.linalg.solving import solve


def _solve(A: Any, B: Any, *, left: bool = True) -> Tensor:
    if left:
        return solve(A, B)
    A = lazify(A)
    padded = B.mT[(None,) * max(A.ndim - B.ndim, 0)]  # with as many axes as A, it cannot be taken for vectors
    return solve(A.mT, padded).mT


def _logdet(input: LazyTensor) -> Tensor:
    return logdet(input)


def _cholesky(input: LazyTensor, *, upper: bool = False) -> LazyTensor:
    return cholesky(input).mT if upper else cholesky(input)


SPECIAL.update(linalg_solve=_solve, logdet=_logdet, linalg_cholesky=_cholesky)

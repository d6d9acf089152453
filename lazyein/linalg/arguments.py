"""Checks of what the public functions are given."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lazyein.dag.devices import on_one_device
from lazyein.dag.node import common_device
from lazyein.errors import ShapeError
from lazyein.lazy.base import LazyTensor
from lazyein.lazy.non_lazy import lazify
from lazyein.tracing.keys import as_integer
from lazyein.tracing.operands import from_numpy


def as_matrix(A: Any, caller: str, b: Any = None, *, square: bool = True, real: bool = False) -> LazyTensor:
    matrix, _ = on_one_device((lazify(A), b))
    if matrix.ndim < 2 or (square and matrix.shape[-1] != matrix.shape[-2]):
        kind = "square matrix" if square else "matrix"
        raise ShapeError(f"{caller} needs a {kind} or a batch of them, not shape {tuple(matrix.shape)}.")
    allowed = (torch.float32, torch.float64, *(() if real else (torch.complex64, torch.complex128)))
    if matrix.dtype not in allowed:
        raise TypeError(f"{caller} works in {', '.join(map(str, allowed))}, not {matrix.dtype}. Convert A with .to().")
    matrix._check_fresh()
    return matrix


def is_vector(A: LazyTensor, b: Any) -> bool:
    return b.ndim == 1 or (b.ndim == A.ndim - 1 and b.shape == A.shape[:-1])


def as_columns(A: LazyTensor, b: Any, caller: str) -> tuple[Tensor, bool]:
    """`b` as a matrix with the batch axes of both, and whether it was a vector, by `torch.linalg.solve`'s rule."""
    if isinstance(b, LazyTensor):
        b = on_one_device((A, b))[1].evaluate()
    elif isinstance(b, np.ndarray):
        b = from_numpy(b)
    if not isinstance(b, Tensor):
        raise TypeError(f"{caller} needs a tensor for b, not a {type(b).__name__}.")
    columns = b.unsqueeze(-1) if is_vector(A, b) else b
    sizes = list(zip(reversed(A.batch_shape), reversed(columns.shape[:-2]), strict=False))
    if not b.ndim or columns.shape[-2] != A.shape[-1] or any(1 not in pair and pair[0] != pair[1] for pair in sizes):
        raise ShapeError(
            f"{caller} got A of shape {tuple(A.shape)} and b of shape {tuple(b.shape)}. b must be a vector of "
            f"{A.shape[-1]} entries, or a matrix of {A.shape[-1]} rows whose batch axes broadcast with A's."
        )
    if b.dtype != A.dtype:
        raise RuntimeError(f"{caller} got A in {A.dtype} and b in {b.dtype}. Give both one dtype with .to().")
    common_device([A, b])
    if A.batch_shape:
        columns = columns.expand(*np.broadcast_shapes(A.batch_shape, columns.shape[:-2]), -1, -1)
    return columns, is_vector(A, b)


def is_declared_positive(assume: str | None) -> bool:
    if assume not in (None, "pos"):
        raise ValueError(f'assume must be None or "pos", not {assume!r}.')
    return assume == "pos"


def check_limits(tol: float | None, max_iter: int | None) -> None:
    if tol is not None and not 0 < tol < math.inf:
        raise ValueError(f"tol must be a positive number, not {tol!r}.")
    if max_iter is not None:
        as_count(max_iter, "max_iter", 1)


def as_count(value: int, name: str, least: int, most: float = math.inf) -> int:
    count = as_integer(value)
    if count < least or (most < math.inf and count > most):
        bounds = f"at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be {bounds}, not {count}.")
    return count

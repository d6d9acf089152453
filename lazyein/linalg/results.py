"""Empty tensors like the results of the public functions, which is all that `le.jit` needs of them while tracing."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from lazyein.dag.devices import on_one_device
from lazyein.lazy.base import LazyTensor
from lazyein.lazy.non_lazy import lazify
from lazyein.linalg.arguments import is_vector
from lazyein.tracing.arrays import broadcast_shapes


def _blank(A: LazyTensor, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=A.dtype, device=A.device)


def solution(A: Any, b: Any, **_: Any) -> Tensor:
    A = on_one_device((lazify(A), b))[0]
    own = 1 if is_vector(A, b) else 2
    return _blank(A, *broadcast_shapes(A.batch_shape, b.shape[:-own]), *b.shape[-own:])


def determinant(A: Any, *, return_error: bool = False, **_: Any) -> Any:
    value = _blank(A := lazify(A), *A.batch_shape)
    return (value, torch.empty_like(value).real) if return_error else value


def quadratic_and_determinant(A: Any, b: Any, *, return_error: bool = False, **_: Any) -> tuple[Tensor, ...]:
    A = on_one_device((lazify(A), b))[0]
    quadratic = _blank(A, *solution(A, b).shape[: -1 if is_vector(A, b) else -2])
    return quadratic, *determinant(A, return_error=True)[: 1 + return_error]


def eigenpairs(A: Any, k: int, **_: Any) -> tuple[Tensor, ...]:
    return _blank(A := lazify(A), *A.batch_shape, k), _blank(A, *A.shape[:-1], k)


def singular_triples(A: Any, k: int) -> tuple[Tensor, ...]:
    values, left = eigenpairs(A := lazify(A), k)
    return left, values, _blank(A, *A.batch_shape, k, A.shape[-1])

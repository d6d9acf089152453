"""The solves with a training covariance that predictions share."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from lazyein.dag.blueprint import take_apart
from lazyein.errors import ConvergenceError
from lazyein.gp.covariance import Covariance
from lazyein.lazy import LazyTensor
from lazyein.linalg.inverse import InverseLazyTensor
from lazyein.linalg.iterative import NOT_DEFINITE
from lazyein.linalg.stand_ins import solving_for_gp


class Conditioning:
    """Keeps the factors or the preconditioner of one matrix, and its latest solution for the targets."""

    def __init__(self, covariance: Covariance) -> None:
        self.covariance = self._solved_with = covariance
        self._solved: tuple[Tensor, Tensor] | None = None

    @staticmethod
    def frozen(covariance: Covariance) -> Conditioning:
        """On copies of the tensors, which have no history and which no later change reaches."""
        with _outside_inference_mode():
            noise = None if covariance.noise is None else _copy(covariance.noise)
            return Conditioning(Covariance(covariance.matrix._map_tensors(_copy), noise))

    @cached_property
    def _inverse(self) -> InverseLazyTensor:
        return InverseLazyTensor(self._solved_with._system())

    @cached_property
    def _fingerprint(self) -> tuple[Any, list[Tensor]]:
        return _fingerprint(self.covariance.matrix, self.covariance.noise)

    def is_for(self, covariance: Covariance) -> bool:
        """By value, since GPyTorch's setters and fused optimisers change a parameter without a trace."""
        (form, tensors), (own_form, own) = _fingerprint(covariance.matrix, covariance.noise), self._fingerprint
        return form == own_form and all(map(torch.equal, tensors, own))

    def weights(self, residual: Tensor) -> Tensor:
        """A⁻¹ times a column."""
        solved = self._solved
        if solved is None or _layout(residual) != _layout(solved[0]) or not torch.equal(residual, solved[0]):
            with _outside_inference_mode():
                solved = self._solved = _copy(residual), self.solve(residual)
        return solved[1]

    def solve(self, b: Tensor) -> Tensor:
        return self._by_inverse(lambda inverse, b: (inverse._matmul(b),), b)[0].to(b.dtype)

    def halves(self, b: Tensor, columns: int) -> tuple[Tensor, Tensor]:
        """L and R with Lᵀ R = bᵀ A⁻¹ b. `b` is a part of so many columns."""
        with _outside_inference_mode():
            left, right = self._by_inverse(lambda inverse, b: inverse._halves(b, columns), b)
        return (left.to(b.dtype),) * 2 if left is right else (left.to(b.dtype), right.to(b.dtype))

    def _by_inverse(self, use: Callable[..., tuple[Tensor, ...]], b: Tensor) -> tuple[Tensor, ...]:
        try:
            with solving_for_gp():
                results = use(self._inverse, b.to(self._inverse.dtype))
            if self._inverse._is_known_indefinite():
                raise ConvergenceError(f"a prediction failed: {NOT_DEFINITE}.")
            return results
        except ConvergenceError as error:
            self._solved_with = self._solved_with._widened(error)
        del self._inverse
        return self._by_inverse(use, b)


@contextmanager
def _outside_inference_mode() -> Iterator[None]:
    """What is kept may take part in autograd in a later prediction."""
    is_recording = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(is_recording):
        yield


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def _fingerprint(matrix: LazyTensor, noise: Tensor | None) -> tuple[Any, list[Tensor]]:
    blueprint, tensors = take_apart(matrix)
    tensors += [] if noise is None else [noise]
    return (blueprint, [_layout(tensor) for tensor in tensors]), tensors

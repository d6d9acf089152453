"""Kernels of the form profile(Σₖ term(aₖ - bₖ)), written once in the methods that torch, lazyein and KeOps share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import lazyein as le

from .peers import keops_points


def square(difference: Any) -> Any:
    return difference**2


@dataclass(frozen=True)
class Kernel:
    profile: Callable[[Any], Any]
    profile_in_place: Callable[[Tensor], Tensor]  # For eager torch, in few passes. Its argument may round below 0.
    multiply_adds: int  # Of the profile in float32, where exp takes 6, and cos and log 10.
    term: Callable[[Any], Any] = square

    def __call__(self, a: Any, b: Any) -> Any:
        return self.profile(self.term(a - b).sum(-1))

    def exact_row(self, x: Tensor, i: int) -> Tensor:
        """Row `i` of the matrix over pairs of `x`, in float64."""
        return self(x[i].double(), x.double())

    def lazy(self, x: Tensor, y: Tensor) -> "le.LazyTensor":
        return le.ein(lambda i, j: self.profile(self.term(x[i] - y[j]).sum()))

    def keops(self, x: Tensor, y: Tensor) -> Any:
        return self(*keops_points(x, y))


def _matern52(s: Any) -> Any:
    r = (5 * s).sqrt()
    return (1 + r + 5 / 3 * s) * (-r).exp()


def _matern52_in_place(s: Tensor) -> Tensor:
    minus_r = s.clamp_min_(0).sqrt().mul_(-(5**0.5))
    return s.mul_(5 / 3).sub_(minus_r).add_(1).mul_(minus_r.exp_())


def _wave(s: Any) -> Any:
    r = s.sqrt()
    return (2 * r).cos() / (1 + r)


def _wave_in_place(s: Tensor) -> Tensor:
    r = s.clamp_min_(0).sqrt_()
    return torch.mul(r, 2).cos_().div_(r.add_(1))


GAUSSIAN = Kernel(lambda s: (-0.5 * s).exp(), lambda s: s.mul_(-0.5).exp_(), 6)
MATERN52 = Kernel(_matern52, _matern52_in_place, 10)
CAUCHY = Kernel(lambda s: 1 / (1 + s), lambda s: s.add_(1).reciprocal_(), 1)
WAVE = Kernel(_wave, _wave_in_place, 12)
LOG_L1 = Kernel(lambda s: (1 + s).log(), lambda s: s.add_(1).log_(), 10, term=lambda difference: difference.abs())

"""What every route to a solution or a determinant provides."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from lazyein.linalg.stand_ins import StandIns


class Unsuitable(Exception):
    """A route cannot handle this matrix. A message, if that says something about A itself, is a clause."""


@dataclass
class Goal:
    """What an iterative method aims for, and what it reports back."""

    tol: float
    max_iter: int | None = None
    is_cut_short: bool = False
    findings: list[str] = field(default_factory=list)


class LogDet(NamedTuple):
    """A determinant's sign, the logarithm of its magnitude, and the standard error of that."""

    sign: Tensor
    magnitude: Tensor
    error: Tensor | float = 0.0

    @staticmethod
    def of_diagonal(entries: Tensor) -> LogDet:
        return LogDet(entries.sgn().prod(-1), entries.abs().log().sum(-1))

    def times(self, other: LogDet) -> LogDet:
        # Errors add, not their squares: two estimates from the same default probes are correlated.
        return LogDet(self.sign * other.sign, self.magnitude + other.magnitude, self.error + other.error)

    def power(self, exponent: int) -> LogDet:
        return LogDet(self.sign**exponent, self.magnitude * exponent, self.error * abs(exponent))


class Solver:
    """One way to apply the inverse of a matrix. It factorises on first use, and keeps its factors."""

    # Whether it has found out that the matrix is not positive definite.
    is_indefinite = False
    # The approximate products that it may use.
    stand_ins: StandIns | None = None

    def __str__(self) -> str:
        """How the log names the route."""
        return type(self).__name__.strip("_")

    def solve(self, b: Tensor, goal: Goal, transposed: bool) -> Tensor:
        """Nearly A⁻¹ b, or A⁻ᵀ b, unchecked and outside autograd. `b` has at least the matrix's batch axes."""
        raise NotImplementedError

    def vouches_for(self, x: Tensor, b: Tensor, tol: float, transposed: bool) -> bool:
        """Whether its finite solution meets the default tolerance, for a reason that needs no product with A."""
        return False

    def slogdet(self, generator: torch.Generator | None) -> LogDet:
        """The determinant, differentiably. Its batch axes broadcast to the matrix's."""
        raise NotImplementedError

"""Gaussian draws for a smooth kernel without noise, on which the shifted solves would take thousands of iterations.

A draw at some of the rows, the pivots, is made from their Cholesky factor. What they leave of the covariance, the Schur
complement S, is small, so a short Chebyshev series in S is as good as its root.
"""

from __future__ import annotations

import math
from functools import cached_property

import torch
from torch import Tensor

from lazyein._options import options
from lazyein._progress import tracked
from lazyein.lazy import LazyTensor
from lazyein.linalg import costs
from lazyein.linalg.derivatives import may_vary, undifferentiated
from lazyein.linalg.iterative import columns_that_fit, product_with
from lazyein.linalg.solver import Unsuitable
from lazyein.linalg.vectors import eps_of, estimate_norm, fixed_generator, holds, joined, norm

# The pivots' block and its factor take two matrices in float64, a backward pass two more, and all this half the room.
BYTES_PER_PIVOT_PAIR = 64
# With a quarter of the rows as pivots, a product with their columns costs half as much as one with symmetric A.
MAX_PIVOT_SHARE = 1 / 4
# Factorising the pivots' block may cost this many products.
FACTOR_PRODUCTS = 30
# Fifteen power iterations come within the first margin of ‖S‖ unless its top stands alone. The series shows if not.
POWER_STEPS, MARGINS = 15, (1.4, 8)
# The shifted solves take about this many times the root of the condition number in iterations.
ITERATIONS_PER_ROOT = 3
# If they take fewer than this, finding the series' degree would be a noticeable share of the time.
MIN_ITERATIONS = 200
# The noise, its masked copy, two terms, the total and the temporaries of a step.
VECTORS = 10


class ConditionalDraws:
    """With the pivots' block L Lᵀ and their columns C:  A = F Fᵀ + S, where F = C L⁻ᵀ. Neither F nor S is stored.

    Along every direction, a draw's standard deviation is right to within `tol` of a typical entry's, or else its
    variance is to within `roundings` of ‖A‖.
    """

    def __init__(self, A: LazyTensor, tol: float, roundings: int, room: int) -> None:
        n, self.A, self.room = A.shape[-1], A, room
        fitting = math.sqrt(room / (BYTES_PER_PIVOT_PAIR * A.batch_shape.numel()))
        count = int(min(fitting, MAX_PIVOT_SHARE * n, (3 * FACTOR_PRODUCTS * costs.product_cost(A)) ** (1 / 3)))
        if not count or costs.product_cost(A) < costs.READ_COST * n * count:  # the columns would lose A's structure
            raise Unsuitable
        order = torch.randperm(n, generator=fixed_generator(stream=1), device="cpu")
        self.pivots = order[:count].sort().values.to(A.device)
        columns = A[..., self.pivots]
        self.whole, self.spread = product_with(A, room // 4), product_with(columns, room // 4)
        with undifferentiated():
            self.like = diagonal = A.diag().unsqueeze(-1).double()
            self.error = tol * diagonal.mean(-2, keepdim=True).sqrt()
            self.size = estimate_norm(self.whole, diagonal)
        self.rounding = roundings * eps_of(A.dtype) * self.size
        # Any shift of the block leaves the sum exact. This one outweighs the rounding of its entries.
        shift = self.error.square() * max(1, roundings * eps_of(A.dtype) * math.sqrt(count) / tol**2)
        with options(max_memory=max(room // 4, 1)):
            block = columns[..., self.pivots, :].evaluate().double()
        block.diagonal(0, -2, -1).add_(shift.squeeze(-1))
        self.factor, failures = torch.linalg.cholesky_ex(block)
        if not holds(failures == 0):
            raise Unsuitable

    def _extended(self, weights: Tensor) -> Tensor:
        """F times the weights."""
        return self.spread(torch.linalg.solve_triangular(self.factor.mT, weights, upper=True))

    def _complement(self, v: Tensor) -> Tensor:
        image = self.whole(v)
        weights = torch.linalg.solve_triangular(self.factor, image[..., self.pivots, :], upper=False)
        return image - self._extended(weights)

    @cached_property
    @undifferentiated()
    def _complement_size(self) -> Tensor:
        return torch.maximum(estimate_norm(self._complement, self.like, POWER_STEPS), self.rounding + self.error**2)

    def _degree(self, highest: Tensor) -> int:
        """The series of √λ on [0, highest] errs most at 0, by √highest / (π degree)."""
        return math.ceil(float((highest.sqrt() / self.error).max()) / math.pi)

    def _is_faster(self) -> bool:
        """Than the shifted solves. A pivot's variance given the earlier ones bounds the least eigenvalue from above."""
        least = self.factor.detach().diagonal(0, -2, -1).amin(-1)[..., None, None]
        iterations = ITERATIONS_PER_ROOT * float((self.size.sqrt() / least).max())
        return iterations > MIN_ITERATIONS and iterations > self._degree(MARGINS[0] * self._complement_size)

    def coloured(self, noise: Tensor) -> Tensor:
        """A root of A times the noise, unless the shifted solves would be faster."""
        if not self._is_faster():
            raise Unsuitable
        width = columns_that_fit(noise, VECTORS * 8, self.room // 4, "a draw's vectors")
        if may_vary(self.A):  # autograd keeps two vectors for each term
            kept = 2 * 8 * self._degree(MARGINS[0] * self._complement_size)
            if columns_that_fit(noise, kept, self.room // 4, "a draw's gradient") < noise.shape[-1]:
                raise Unsuitable
        return joined([self._coloured(part) for part in noise.split(width, -1)])

    def _coloured(self, noise: Tensor) -> Tensor:
        """The pivots have no variance left in S, so their noise is free to serve F."""
        wide = noise.double()
        for margin in MARGINS:
            if (rest := self._series(wide.index_fill(-2, self.pivots, 0), margin * self._complement_size)) is not None:
                return (self._extended(wide[..., self.pivots, :]) + rest).to(noise.dtype)
        raise Unsuitable

    def _series(self, b: Tensor, highest: Tensor) -> Tensor | None:
        """S^½ b, or None if a term grows, as it does only where an eigenvalue lies outside the interval."""
        centre, radius = (highest - self.rounding) / 2, (highest + self.rounding) / 2
        first, *others = _root_coefficients(centre, radius, self._degree(highest)).split(1, -1)
        previous, term, total, limit = None, b, first * b, 1.01 * norm(b)
        for coefficient in tracked(others):
            image = (self._complement(term) - centre * term) / radius
            previous, term = term, image if previous is None else 2 * image - previous
            if not holds(norm(term.detach()) <= limit):
                return None
            total = total + coefficient * term
        return total


def _root_coefficients(centre: Tensor, radius: Tensor, degree: int) -> Tensor:
    """Of Chebyshev's series for √max(λ, 0) on an interval, along the last axis. Ample nodes keep aliasing out."""
    nodes = 32 * (degree + 1)
    angles = torch.arange(nodes, dtype=centre.dtype, device=centre.device) * (2 * math.pi / nodes)
    coefficients = 2 * torch.fft.rfft((centre + radius * angles.cos()).clamp(min=0).sqrt(), norm="forward").real
    coefficients[..., 0] /= 2
    return coefficients[..., : degree + 1]

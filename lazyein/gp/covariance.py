"""A lazy tensor as a covariance operator whose sums, solves and samples all stay with lazyein."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from numbers import Number
from types import MappingProxyType
from typing import Any

import torch
from linear_operator import settings
from linear_operator.operators import DenseLinearOperator, DiagLinearOperator, LinearOperator, ZeroLinearOperator
from linear_operator.utils.memoize import cached
from torch import Tensor

from lazyein import linalg
from lazyein._options import current_options, format_bytes
from lazyein.errors import ConvergenceError, MemoryBudgetError
from lazyein.gp.errors import CovarianceError, advising_on_points, require_finite
from lazyein.gp.features import regression_for
from lazyein.gp.wrappers import Wrappable
from lazyein.interop.linear_operator import LazyLinearOperator, from_lazy
from lazyein.lazy import DiagLazyTensor, LazyTensor, NonLazyTensor
from lazyein.lazy.non_lazy import lazify
from lazyein.linalg import costs
from lazyein.linalg.determinant import gaussian_terms
from lazyein.linalg.stand_ins import solving_for_gp
from lazyein.runtime.memory import current_budget
from lazyein.runtime.precision import in_full_precision

# A sum of lazy tensors costs about this much Python to build and to solve with, in the solvers' units: 6,000 calls.
LAZY_OVERHEAD = 4 * costs.ITERATION_OVERHEAD
# A dense factorisation with gradients holds the matrix twice, its factor, and three arrays in the backward pass.
DENSE_COPIES = 6

WITHOUT_FACTOR = (
    "It does so for base samples, and for every likelihood once BoTorch is imported. "
    "For the likelihood, use `with gpytorch.settings.fast_computations(log_prob=True)`."
)


class Covariance(Wrappable):
    """`matrix` plus a diagonal of `noise`.

    linear_operator would wrap it in a sum or a scaling of its own, whose solver stops at a residual of 1. So those
    operations return this class. It is taken apart into tensors only if that package asks for them.
    """

    noise: Tensor | None = None
    # What this is a batch of copies of. The likelihood of many samples then takes one factorisation.
    _original: Covariance | None = None

    def __new__(cls, first: Any = None, *args: Any, **kwargs: Any) -> Any:
        """linear_operator copies an operator by calling its class on `_args`. A subclass's copy is a plain one."""
        is_copy = cls is not Covariance and not args and isinstance(first, LazyLinearOperator)
        return Covariance(first) if is_copy else super().__new__(cls)

    def __init__(self, matrix: LazyTensor | LazyLinearOperator, noise: Tensor | None = None) -> None:
        self.matrix, self.noise = matrix if isinstance(matrix, LazyTensor) else matrix.lazy, noise

    @cached_property
    def lazy(self) -> LazyTensor:
        return self.matrix if self.noise is None else self.matrix + DiagLazyTensor(self.noise)

    def _like(self, lazy: LazyTensor) -> Covariance:
        return Covariance(lazy)

    # What linear_operator copies and differentiates an operator by

    _differentiable_kwargs = _nondifferentiable_kwargs = MappingProxyType[str, Any]({})

    @cached_property
    def _args(self) -> tuple[LazyLinearOperator]:
        return (from_lazy(self.lazy),)

    # Entries

    @property
    def dtype(self) -> torch.dtype:
        return self.matrix.dtype

    @property
    def device(self) -> torch.device:
        return self.matrix.device

    def _size(self) -> torch.Size:
        return self.matrix.shape

    @advising_on_points
    @in_full_precision
    def to_dense(self) -> Tensor:
        if self.noise is not None and self._is_small():
            return self.matrix.evaluate() + torch.diag_embed(self.noise)
        return self.lazy.evaluate()

    @advising_on_points
    @in_full_precision
    def _diagonal(self) -> Tensor:
        return self.matrix.diag() if self.noise is None else self.matrix.diag() + self.noise

    # Algebra

    @advising_on_points
    @in_full_precision
    def _matmul(self, rhs: Tensor) -> Tensor:
        self._warn_of_loose_solver()
        return self.lazy @ rhs

    _t_matmul = advising_on_points(in_full_precision(LazyLinearOperator._t_matmul))
    _get_indices = advising_on_points(LazyLinearOperator._get_indices)

    def matmul(self, other: Any) -> Any:
        return self._matmul(other) if isinstance(other, Tensor) else super().matmul(other)

    def __add__(self, other: Any) -> LinearOperator:
        if isinstance(other, ZeroLinearOperator) or (isinstance(other, Number) and other == 0):
            return self
        if isinstance(other, DiagLinearOperator):
            return self.add_diagonal(other.diagonal())
        return Covariance(self.lazy + (other if isinstance(other, Number) else lazify(other)))

    def add_diagonal(self, diag: Tensor) -> LinearOperator:
        shape = self.shape
        if shape[-1] != shape[-2] or diag.shape[-1:] not in ((), (1,), shape[-1:]):
            raise RuntimeError(f"cannot add a diagonal of shape {tuple(diag.shape)} to a matrix of {tuple(shape)}.")
        if diag.shape != shape[:-1]:
            diag = diag.expand(torch.broadcast_shapes(diag.shape, shape[:-1]))
        if diag.shape != shape[:-1]:
            return self.expand(*diag.shape, shape[-1]).add_diagonal(diag)
        return self._plus_diagonal(diag)

    def _plus_diagonal(self, entries: Tensor) -> Covariance:
        matrix = self.matrix
        if entries.dtype != matrix.dtype:
            dtype = torch.promote_types(entries.dtype, matrix.dtype)
            matrix, entries = matrix.to(dtype), entries.to(dtype)
        return Covariance(matrix, entries if self.noise is None else self.noise + entries)

    def _mul_constant(self, other: Tensor) -> LinearOperator:
        return Covariance(self.lazy * other[..., None, None].to(self.dtype))

    def _rescaled(self, scales: Tensor) -> Covariance:
        return Rescaled(self, scales)

    def _principal(self, rows: Tensor) -> Covariance:
        return Covariance(self.matrix[..., rows, :][..., rows], None if self.noise is None else self.noise[..., rows])

    def _expand_batch(self, batch_shape: Sequence[int]) -> LinearOperator:
        expanded = super()._expand_batch(batch_shape)
        expanded._original = self._original or self
        return expanded

    # Solvers

    def _is_small(self) -> bool:
        """Whether factorising costs less than the Python that would look for a better way, and fits."""
        fits = DENSE_COPIES * costs.bytes_of(self) <= current_budget(self.device)
        return fits and costs.factorisation_cost(self) <= LAZY_OVERHEAD

    def _system(self) -> LazyTensor:
        return NonLazyTensor(self.to_dense()) if self._is_small() else self.lazy

    def _widened(self, error: ConvergenceError) -> Covariance:
        """The same entries in float64, after a failure. Where GPyTorch would add jitter, this changes nothing."""
        can_widen = self.dtype == torch.float32 and self.device.type != "mps"
        if can_widen and 2 * DENSE_COPIES * costs.bytes_of(self) <= current_budget(self.device):
            noise = None if self.noise is None else self.noise.double()
            return Covariance(NonLazyTensor(self.matrix.evaluate().double()), noise)
        advice = "A is the GP's covariance: check the kernel, raise the least noise, or call model.double()."
        raise CovarianceError(f"{error} {advice}", error.solution, error.residual) from None

    @advising_on_points
    @in_full_precision
    @solving_for_gp()
    def solve(self, right_tensor: Tensor, left_tensor: Tensor | None = None) -> Tensor:
        columns = _as_columns(right_tensor)
        try:  # With fewer axes than A, a matrix could be taken for a batch of vectors.
            solution = linalg.solve(self._system(), columns[(None,) * (self.ndim - columns.ndim)], assume="pos")
        except ConvergenceError as error:
            solution = self._widened(error).solve(columns.double()).to(self.dtype)
        solution = solution.squeeze(-1) if right_tensor.ndim == 1 else solution
        return solution if left_tensor is None else left_tensor @ solution

    def _solve(self, rhs: Tensor, preconditioner: Any = None, num_tridiag: int | None = 0) -> Any:
        """What a wrapper that solves by its parts calls."""
        return super()._solve(rhs, preconditioner, num_tridiag) if num_tridiag else self.solve(rhs)

    def inv_quad(self, inv_quad_rhs: Tensor, reduce_inv_quad: bool = True) -> Tensor:
        columns = _as_columns(inv_quad_rhs)
        terms = (columns * self.solve(columns)).sum(-2)
        return terms.sum(-1) if reduce_inv_quad else terms

    @advising_on_points
    @in_full_precision
    def inv_quad_logdet(
        self, inv_quad_rhs: Tensor | None = None, logdet: bool = False, reduce_inv_quad: bool = True
    ) -> tuple[Tensor | None, Tensor | None]:
        if inv_quad_rhs is not None:
            require_finite(inv_quad_rhs, "the targets, less their mean,")
        if not logdet:
            return None if inv_quad_rhs is None else self.inv_quad(inv_quad_rhs, reduce_inv_quad), None
        original = self._original or self
        if inv_quad_rhs is None:
            zeros = torch.zeros(self.shape[-1], 1, dtype=self.dtype, device=self.device)
            return None, original._gaussian_terms(zeros)[1].expand(self.batch_shape)
        terms, determinant = original._gaussian_terms(_as_columns(inv_quad_rhs))
        if self._original is not None:
            terms = terms.expand(*torch.broadcast_shapes(terms.shape[:-1], self.batch_shape), -1)
            determinant = determinant.expand(self.batch_shape)
        return terms.sum(-1) if reduce_inv_quad else terms, determinant

    def _gaussian_terms(self, b: Tensor) -> tuple[Tensor, Tensor]:
        if (regression := regression_for(self.matrix, self.noise, b)) is not None:
            return regression.gaussian_terms()
        try:
            return gaussian_terms(self._system(), b)
        except ConvergenceError as error:
            terms, determinant = self._widened(error)._gaussian_terms(b.double())
            return terms.to(self.dtype), determinant.to(self.dtype)

    @advising_on_points
    @in_full_precision
    def zero_mean_mvn_samples(self, num_samples: int) -> Tensor:
        return linalg.sample(self._system(), num_samples).movedim(-2, 0).contiguous()

    def _choose_root_method(self) -> str:
        """Never Lanczos, whose root of rank 100 leaves out most of the variance.

        A known diagonalisation still comes first: `cat_rows` counts on a root and an inverse root of one kind.
        """
        method = super()._choose_root_method()
        return "cholesky" if method == "lanczos" else method

    def diagonalization(self, method: str | None = None) -> Any:
        return super().diagonalization(method=method or "symeig")

    @cached(name="cholesky")
    def _cholesky(self, upper: bool = False) -> LinearOperator:
        """GPyTorch's own, since its callers count on the jitter that it adds with a warning."""
        is_for_likelihood = self.noise is not None and settings.fast_computations.log_prob.off()
        if is_for_likelihood and current_options().solver == "iterative":
            raise ValueError(f'GPyTorch asked for a Cholesky factor under solver="iterative". {WITHOUT_FACTOR}')
        needed, budget = 2 * costs.bytes_of(self), current_budget(self.device)
        if needed > budget:
            raise MemoryBudgetError(
                f"GPyTorch asked for a Cholesky factor, which needs {format_bytes(needed)}, and max_memory is "
                f"{format_bytes(budget)}. {WITHOUT_FACTOR}"
            )
        return DenseLinearOperator(self.to_dense())._cholesky(upper=upper)


class Rescaled(Covariance):
    """D A D for a diagonal D. Its variances and samples come from A's, which a posterior has without its entries."""

    def __init__(self, base: Covariance, scales: Tensor) -> None:
        self.base, self.scales = base, scales

    @cached_property
    def matrix(self) -> LazyTensor:  # type: ignore[override]
        return self.base.lazy * self.scales.unsqueeze(-1) * self.scales.unsqueeze(-2)

    @property
    def dtype(self) -> torch.dtype:
        return torch.promote_types(self.base.dtype, self.scales.dtype)

    @property
    def device(self) -> torch.device:
        return self.base.device

    def _size(self) -> torch.Size:
        return self.base.shape

    def to_dense(self) -> Tensor:
        return self.base.to_dense() * self.scales.unsqueeze(-1) * self.scales.unsqueeze(-2)

    def _diagonal(self) -> Tensor:
        return self.base._diagonal() * self.scales.square()

    def zero_mean_mvn_samples(self, num_samples: int) -> Tensor:
        return self.base.zero_mean_mvn_samples(num_samples) * self.scales


def _as_columns(b: Tensor) -> Tensor:
    return b.unsqueeze(-1) if b.ndim == 1 else b

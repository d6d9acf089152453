"""`fuse` and `FormulaKernel`."""

from __future__ import annotations

import warnings
from copy import deepcopy
from functools import cache, partial
from typing import Any

from gpytorch.kernels import AdditiveKernel, Kernel, ProductKernel
from gpytorch.lazy import LazyEvaluatedKernelTensor
from torch import Tensor
from torch.nn import ModuleList

from lazyein.errors import ShapeError
from lazyein.gp.covariance import Covariance
from lazyein.gp.formulas import Formula, Read
from lazyein.gp.kernel_matrix import KernelMatrix, approximation_in, checked
from lazyein.gp.prediction import PredictionStrategy
from lazyein.gp.tiles import with_parameters
from lazyein.gp.translation import Points, Tree, entries_of, rule
from lazyein.gp.views import plain, plain_class, view_as


def fuse(kernel: Kernel) -> Kernel:
    """The same kernel, run as one formula, with an `ExactGP`'s solves and samples done by `le.linalg`.

    The result is an instance of the kernel's class, and shares its parameters, priors and state dict. A part of the
    kernel that has no formula runs its own `forward`, in tiles if the whole block does not fit.
    """
    if not isinstance(kernel, Kernel):
        raise TypeError(f"fuse takes an instance of gpytorch.kernels.Kernel, not {kernel!r}.")
    if isinstance(kernel, _Lazy):
        return kernel
    if (part := approximation_in(kernel)) is not None:
        name = type(part).__name__
        warnings.warn(f"{name} is an approximation with its own solver, so the kernel is not fused.", stacklevel=2)
        return kernel
    return view_as(kernel, _fused_class(plain_class(kernel)))


class _Lazy(Kernel):
    """A kernel whose matrices and predictions are lazyein's."""

    def __call__(self, x1: Tensor, x2: Tensor | None = None, *args: Any, **kwargs: Any) -> Any:
        result = super().__call__(x1, None if x2 is x1 else x2, *args, **kwargs)
        if type(result) is LazyEvaluatedKernelTensor and result.kernel is self and not result.last_dim_is_batch:
            return KernelMatrix(self, result.x1, result.x2, result.params)
        return result

    def prediction_strategy(self, train_inputs: Any, train_prior_dist: Any, train_labels: Any, likelihood: Any) -> Any:
        return PredictionStrategy(train_inputs, train_prior_dist, train_labels, likelihood)

    def __add__(self, other: Kernel) -> Kernel:
        return fuse(super().__add__(other))

    def __mul__(self, other: Kernel) -> Kernel:
        return fuse(super().__mul__(other))


class _Fused(_Lazy):
    """Goes in front of a kernel's own class."""

    _plain_class: type

    def forward(
        self, x1: Tensor, x2: Tensor, diag: bool = False, last_dim_is_batch: bool = False, **params: Any
    ) -> Any:
        if last_dim_is_batch:  # which GPyTorch has deprecated
            return plain(self).forward(x1, x2, diag=diag, last_dim_is_batch=True, **params)
        matrix = KernelMatrix(self, x1, x2, params)
        return matrix._diagonal() if diag else matrix.evaluate_kernel()

    def expand_batch(self, *sizes: Any) -> Kernel:
        """GPyTorch's own leaves the terms of a sum or a product as they were."""
        if not isinstance(self, AdditiveKernel | ProductKernel):
            return super().expand_batch(*sizes)
        expanded = deepcopy(self)
        expanded.kernels = ModuleList(kernel.expand_batch(*sizes) for kernel in expanded.kernels)
        return expanded

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """The class is made on demand, so a pickle names the plain one."""
        return _blank, (self._plain_class,), self.__getstate__()


@cache
def _fused_class(kind: type) -> type:
    return type(f"Fused{kind.__name__}", (_Fused, kind), {"_plain_class": kind, "__module__": __name__})


def _blank(kind: type) -> Any:
    return object.__new__(_fused_class(kind))


class FormulaKernel(_Lazy):
    """A base class for new kernels, which are fused without a call of `fuse`. Define `pair`."""

    def pair(self, a: Tensor, b: Tensor) -> Tensor:
        """The covariance of two points, each of shape (features,), in plain torch.

        In a kernel with a `batch_shape`, the parameters that it reads are those of one member of the batch.
        """
        raise NotImplementedError(f"{type(self).__name__} must define pair(self, a, b).")

    def forward(
        self, x1: Tensor, x2: Tensor, diag: bool = False, last_dim_is_batch: bool = False, **params: Any
    ) -> Any:
        if last_dim_is_batch:
            raise NotImplementedError("a FormulaKernel has no last_dim_is_batch. Sum over the features in pair.")
        points = checked(Points(x1, x2, params, diag))
        lazy = entries_of(self, points, _pairs(self, points))
        return lazy.evaluate() if diag else Covariance(lazy)


@rule(FormulaKernel)
def _pairs(kernel: Any, points: Points) -> Tree:
    batch = kernel.batch_shape
    batched = {name: p for name, p in kernel.named_parameters() if batch and p.shape[: len(batch)] == batch}
    settings = [Read(value, rank=value.ndim - len(batch)) for value in batched.values()]
    return Formula(partial(_pair, kernel, list(batched)), (*points.reads(), *settings), is_pure=False)


def _pair(kernel: FormulaKernel, names: list[str], a: Tensor, b: Tensor, *values: Tensor) -> Tensor:
    given = dict(zip(names, values, strict=True))
    value = with_parameters(kernel, given, kernel.pair, a, b) if given else kernel.pair(a, b)
    if not isinstance(value, Tensor) or value.numel() != 1:
        found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
        raise ShapeError(f"{type(kernel).__name__}.pair must return a tensor of one number, not {found}.")
    return value.reshape(()) if value.ndim else value  # a lengthscale has shape (1, 1), and lends it to the result

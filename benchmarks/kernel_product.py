"""The workload K(x, y) @ v, as lazyein and each of its peers would compute it."""

from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from torch import Tensor

import lazyein as le

from . import data
from .accuracy import row_error
from .kernels import Kernel, square
from .model import LAZYEIN, Call, InfeasibleError, Workload
from .peers import (
    BLOCKED,
    COMPILED,
    COMPILED_BLOCKS,
    KEOPS,
    compiled,
    distance_factors,
    in_blocks,
    pairwise_sum,
    transposed,
)

TOLERANCES = {torch.float32: 1e-6, torch.float64: 1e-13}
MAX_UNROLLED_FEATURES = 16  # Beyond this, a matrix product finds distances faster than compiled subtractions.


def forced(backend: str) -> str:
    """The name of the contender that is lazyein on this backend."""
    return f"{LAZYEIN}, {backend}"


@dataclass(frozen=True)
class KernelProduct:
    kernel: Kernel
    x: Tensor
    y: Tensor
    v: Tensor

    @classmethod
    def random(
        cls, kernel: Kernel, n: int, d: int, lengthscale: float = 1.0, dtype: torch.dtype = torch.float32
    ) -> Self:
        x, y, v = data.normal((n, d), (n, d), (n, 1), dtype=dtype)
        return cls(kernel, x / lengthscale, y / lengthscale, v)

    @classmethod
    def symmetric(cls, kernel: Kernel, x: Tensor, columns: int) -> Self:
        return cls(kernel, x, x, *data.normal((len(x), columns)))

    def workload(self, *rivals: str) -> Workload:
        """lazyein against the named peers and forced backends."""
        known: dict[str, Call] = {
            LAZYEIN: self.lazyein,
            **{forced(backend): partial(self._forced, backend) for backend in ("llvm", "tiled", "dense")},
            KEOPS: lambda: self.kernel.keops(self.x, self.y) @ self.v,
            COMPILED: self._compiled(),
            COMPILED_BLOCKS: self._compiled_blocks(),
            BLOCKED: self._blocked,
        }
        return Workload({name: known[name] for name in (LAZYEIN, *rivals)}, self.error, TOLERANCES[self.v.dtype])

    @property
    def multiply_adds(self) -> float:
        """An entry of a symmetric matrix serves two pairs."""
        entry = (self.x.shape[1] + self.kernel.multiply_adds) / (2 if self.x is self.y else 1)
        return len(self.x) * len(self.y) * (entry + self.v.shape[1]) * self.v.itemsize / 4

    def error(self, result: Tensor) -> float:
        x, y, v = (tensor.detach().double() for tensor in (self.x, self.y, self.v))
        return row_error(result, len(x), lambda i: self.kernel(x[i], y) @ v)

    def lazyein(self) -> Tensor:
        return self.kernel.lazy(self.x, self.y) @ self.v

    def _forced(self, backend: str) -> Tensor:
        try:
            with le.options(backend=backend):
                return self.lazyein()
        except le.MemoryBudgetError as error:
            raise InfeasibleError("over the memory budget") from error

    def _entries(self, xt: Tensor, yt: Tensor) -> Tensor:
        return self.kernel.profile(pairwise_sum(self.kernel.term, xt, yt))

    def _compiled(self) -> Call:
        """One fused loop nest. It suits one column and few features."""
        product = compiled(lambda xt, yt, v: _apply(self._entries(xt, yt), v))
        return lambda: product(transposed(self.x), transposed(self.y), self.v)

    def _compiled_blocks(self) -> Call:
        """Compiled entries around a matrix product, which suits many columns or many features."""
        from_points = compiled(lambda rows, yt, v: _apply(self._entries(rows.T, yt), v))
        from_factors = compiled(lambda rows, right, v: _apply(self.kernel.profile(rows @ right), v))

        def call() -> Tensor:
            if self.x.shape[1] > MAX_UNROLLED_FEATURES:
                product, (left, right) = from_factors, distance_factors(self.x, self.y)
            else:
                product, left, right = from_points, self.x, transposed(self.y)
            return in_blocks(lambda rows: product(rows, right, self.v), left, len(self.y))

        return call

    def _blocked(self) -> Tensor:
        if self.kernel.term is square:
            left, right = distance_factors(self.x, self.y)
            distances = partial(torch.mm, mat2=right)
        else:
            left = self.x
            distances = partial(self._distances_by_feature, yt=transposed(self.y))
        return in_blocks(lambda rows: self.kernel.profile_in_place(distances(rows)) @ self.v, left, len(self.y))

    def _distances_by_feature(self, rows: Tensor, yt: Tensor) -> Tensor:
        return pairwise_sum(self.kernel.term, rows.T, yt)


def _apply(entries: Tensor, v: Tensor) -> Tensor:
    """`entries @ v`. One column is spelled as a sum, which inductor fuses, where a matrix product would go to BLAS."""
    return (entries * v.T).sum(1, keepdim=True) if v.shape[1] == 1 else entries @ v

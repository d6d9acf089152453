"""Lazy tensors: the base class, and the nodes that are public."""

from lazyein.lazy import approximate  # noqa: F401 (which enters its operation in the table)
from lazyein.lazy.base import LazyTensor
from lazyein.lazy.diag import DiagLazyTensor
from lazyein.lazy.formula import FormulaLazyTensor
from lazyein.lazy.index import IndexLazyTensor
from lazyein.lazy.kronecker import KroneckerLazyTensor
from lazyein.lazy.matmul import MatmulLazyTensor
from lazyein.lazy.non_lazy import NonLazyTensor
from lazyein.lazy.toeplitz import ToeplitzLazyTensor

__all__ = [
    "DiagLazyTensor",
    "FormulaLazyTensor",
    "IndexLazyTensor",
    "KroneckerLazyTensor",
    "LazyTensor",
    "MatmulLazyTensor",
    "NonLazyTensor",
    "ToeplitzLazyTensor",
]

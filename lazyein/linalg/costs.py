"""Rough costs of the routes, in operations at the speed of a matrix product. They only rank routes."""

from __future__ import annotations

import math

from lazyein.dag.linking import link
from lazyein.formula.walk import operations
from lazyein.lazy import DiagLazyTensor, KroneckerLazyTensor, LazyTensor, MatmulLazyTensor, NonLazyTensor
from lazyein.lazy.block_diag import BlockDiagLazyTensor
from lazyein.lazy.formula import ExpressionLazyTensor
from lazyein.lazy.scaled import ScaledLazyTensor
from lazyein.lazy.sum import SumLazyTensor
from lazyein.lazy.toeplitz import ToeplitzLazyTensor
from lazyein.lazy.transposed import TransposedLazyTensor
from lazyein.linalg.structure import is_too_deep
from lazyein.linalg.symmetry import is_provably_symmetric

# Reading an entry from memory: a core streams about 2.5 billion a second, and multiplies at about 50 GFLOP/s.
READ_COST = 20
# The Python around one iteration: about 0.3 ms at 100 GFLOP/s.
ITERATION_OVERHEAD = 3e7
# Preconditioned CG takes 15 to 40 iterations on kernel matrices, and building the preconditioner about 10 more.
TYPICAL_ITERATIONS = 50
# A product with this many columns costs about twice as much as with one.
COLUMNS_PER_PASS = 16
# A fused product shares its formula among the columns. Fitted to Matérn kernels in 2 to 26 dimensions, an entry costs
# this much, plus a share of each of its operations, halved by symmetry, plus this much for each further column.
ENTRY_COST, OPERATION_SHARE, COLUMN_COST = 14, 2 / 3, 2.4
# The first touch of an entry of a fresh matrix, with its page fault: about 2 ns. Below 32 MB, memory is reused.
FRESH_COST, REUSED_BYTES = 100, 2**25
# On kernel matrices, a whole solve or estimate took as long as 17 to 40 products in float32, and 20 to 64 in float64.
PRODUCTS_PER_SOLVE = {4: 30, 8: 45}


def product_cost(A: LazyTensor) -> float:
    """The cost of a product with one column, for one matrix of the batch."""
    rows, cols = A.matrix_shape
    match None if is_too_deep(A) else A:
        case DiagLazyTensor():
            return READ_COST * rows
        case ScaledLazyTensor(base=base) | TransposedLazyTensor(base=base):
            return product_cost(base)
        case SumLazyTensor(terms=parts) | BlockDiagLazyTensor(parts=parts):
            return sum(product_cost(part) for part in parts if part.ndim > 1)
        case MatmulLazyTensor(left=left, right=right):
            return product_cost(left) + product_cost(right)
        case KroneckerLazyTensor(factors=factors):
            return sum(_cost_with(f, max(rows, cols) // max(*f.matrix_shape, 1)) for f in factors)
        case ToeplitzLazyTensor():
            return READ_COST * (rows + cols) * math.log2(rows + cols + 1)
    if A._route is not None:
        return READ_COST * A._route.operations
    if isinstance(A, NonLazyTensor) or A._only_multiplies():
        return READ_COST * rows * cols
    return max(operations(link([A])[0]) / max(A.batch_shape.numel(), 1), READ_COST * rows * cols)


def _cost_with(A: LazyTensor, columns: int) -> float:
    match None if is_too_deep(A) else A:
        case ScaledLazyTensor(base=base):
            return _cost_with(base, columns)
        case SumLazyTensor(terms=parts):
            return sum(_cost_with(part, columns) for part in parts if part.ndim > 1)
        case ExpressionLazyTensor() if A._route is None:
            share, entries = OPERATION_SHARE / (1 + is_provably_symmetric(A)), math.prod(A.matrix_shape)
            return share * product_cost(A) + entries * (ENTRY_COST + COLUMN_COST * (columns - 1))
    return product_cost(A) * (1 + (columns - 1) / COLUMNS_PER_PASS)


def iteration_cost(A: LazyTensor, columns: int) -> float:
    """One step of a Krylov method, which also makes about ten passes over its vectors."""
    vectors = 10 * READ_COST * A.shape[-1] * columns
    return A.batch_shape.numel() * (_cost_with(A, columns) + vectors) + ITERATION_OVERHEAD


def factorisation_cost(A: LazyTensor, columns: int = 0) -> float:
    """A Cholesky factorisation, writing and copying the matrix for it, and solves with it."""
    n = A.shape[-1]
    return A.batch_shape.numel() * (n**3 / 3 + n**2 * (4 * READ_COST + 2 * columns))


def direct_cost(A: LazyTensor, columns: int = 0, with_inverse: bool = False) -> float:
    """The dense route: the entries, their factor and solves. For a determinant's gradient, the way back to A too."""
    is_stored, is_fresh = isinstance(A, NonLazyTensor), bytes_of(A) > REUSED_BYTES
    entries = 0 if is_stored else A.batch_shape.numel() * OPERATION_SHARE * product_cost(A)
    arrays = is_fresh * (2 - is_stored + 2 * with_inverse) * FRESH_COST * A.numel()
    return (factorisation_cost(A) + entries) * (3 if with_inverse else 1) + arrays + 2 * columns * A.numel()


def typical_products(A: LazyTensor) -> int:
    """How many iterations an iterative route is worth, with its preconditioner and its checks."""
    return PRODUCTS_PER_SOLVE[A.dtype.to_real().itemsize]


def is_quick(cost: float) -> bool:
    """Whether no iterative method could be cheaper, so that there is no need to price one."""
    return cost <= TYPICAL_ITERATIONS * ITERATION_OVERHEAD


def bytes_of(A: LazyTensor) -> int:
    return A.numel() * A.dtype.itemsize


def diagonalisation_cost(A: LazyTensor) -> float:
    """A symmetric eigendecomposition takes about 9 n³ operations, at half the speed of a product."""
    return 18 * A.numel() * min(A.matrix_shape)


def bytes_to_diagonalise(A: LazyTensor) -> int:
    """The matrix, its vectors, LAPACK's workspace of two more, and two for what is computed from them."""
    return 6 * bytes_of(A)

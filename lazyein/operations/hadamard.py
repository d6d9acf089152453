"""The elementwise product. It is always the exact product of the entries, and keeps what structure survives."""

from __future__ import annotations

from operator import mul

from lazyein.dag.products import is_hidden
from lazyein.formula.expr import HALF_TYPES
from lazyein.lazy.base import LazyTensor
from lazyein.lazy.diag import DiagLazyTensor
from lazyein.lazy.kronecker import KroneckerLazyTensor
from lazyein.lazy.rescaled import RescaledLazyTensor
from lazyein.lazy.toeplitz import ToeplitzLazyTensor
from lazyein.shapes.sizes import least


def hadamard(plain: LazyTensor, a: LazyTensor, b: LazyTensor) -> LazyTensor | None:
    """A node for `a * b`, whose formula is `plain`, if one with more structure exists."""
    if not plain.numel() or plain._is_tangled:
        return None
    for first, second in ((a, b), (b, a)):
        if first.shape[-2:] != plain.matrix_shape or not second.ndim:
            continue
        if isinstance(first, DiagLazyTensor):  # diag(d) ∘ B = diag(d ∘ diag B)
            second._check_before_rule()
            return DiagLazyTensor(first.entries * second.expand(*second.shape[:-2], *plain.matrix_shape)._diagonal())
        is_vector = second.ndim == 1 or 1 in second.matrix_shape
        if is_vector and is_hidden(first._route) and plain.dtype not in HALF_TYPES:
            return RescaledLazyTensor(first.to(plain.dtype), second.to(plain.dtype))
    if a.shape[-2:] != b.shape[-2:]:
        return None
    if isinstance(a, ToeplitzLazyTensor) and isinstance(b, ToeplitzLazyTensor):
        row = None if a.row is None and b.row is None else a._first_row() * b._first_row()
        reach = least(a._reach[0], b._reach[0]), least(a._reach[1], b._reach[1])
        return ToeplitzLazyTensor._from_fields(a.column * b.column, row, reach, plain)
    if isinstance(a, KroneckerLazyTensor) and isinstance(b, KroneckerLazyTensor) and _factors_align(a, b):
        return KroneckerLazyTensor(*map(mul, a.factors, b.factors))  # (A ⊗ B) ∘ (C ⊗ D) = (A ∘ C) ⊗ (B ∘ D)
    return None


def _factors_align(a: KroneckerLazyTensor, b: KroneckerLazyTensor) -> bool:
    """Half types are left out, since regrouping their products would show in the result."""
    shapes = [[factor.matrix_shape for factor in node.factors] for node in (a, b)]
    return shapes[0] == shapes[1] and a.dtype == b.dtype and a.dtype not in HALF_TYPES

"""Toeplitz matrices."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache, reduce
from typing import Any

import torch
from torch import Tensor

from lazyein._torch import count_dispatch_modes, is_func_active
from lazyein.dag.constants import as_built_now
from lazyein.dag.keys import count_of, whole
from lazyein.dag.products import Route, carries_derivatives
from lazyein.errors import ShapeError
from lazyein.formula.expr import is_inexact, working_type
from lazyein.lazy.base import Key, LazyTensor
from lazyein.lazy.cat import concatenate
from lazyein.lazy.composite import Change, Composite, promoted, submatrix
from lazyein.lazy.non_lazy import lazify, value_of
from lazyein.runtime.eager import entry_point
from lazyein.shapes.sizes import example, greatest, is_known, is_symbolic, least
from lazyein.tracing.arrays import broadcast_shapes

# An FFT product of length L does three transforms of about L log₂ L multiply-adds. A pass along one diagonal does L,
# so the two routes break even at about this many diagonals for each bit of L. An operation count, not a timing.
DIAGONALS_PER_BIT = 3


class ToeplitzLazyTensor(Composite):
    """A matrix that is constant along each diagonal, from its first column and first row.

    As in SciPy, the corner is `column[0]`, and `row[0]` is ignored. Without `row` the matrix is symmetric, also when
    it is complex. The last axis of each is the vector; the others are a batch.
    """

    _fields = ("column", "row", "_reach", "_entries")
    _copies_entries = True

    def __init__(self, column: LazyTensor | Tensor, row: LazyTensor | Tensor | None = None) -> None:
        vectors = [lazify(vector) for vector in ([column] if row is None else [column, row])]
        if not all(vector.ndim for vector in vectors):
            raise ShapeError("the column and the row of a Toeplitz matrix each need at least one axis.")
        batch = broadcast_shapes(*(vector.shape[:-1] for vector in vectors))
        vectors = [v if v.shape[:-1] == batch else v.expand(*batch, v.shape[-1]) for v in promoted(vectors)]
        self.column: LazyTensor = vectors[0]
        self.row: LazyTensor | None = None if row is None else vectors[1]
        super().__init__(*vectors)
        self._entries: LazyTensor | None = None
        self._set_reach(*self.matrix_shape)

    def _set_reach(self, below: int, above: int) -> None:
        """Only the first `below` entries of the column, and the first `above` of the row, can be other than zero."""
        height, width = self.matrix_shape
        # A band is not cut to a symbolic size, so that it stays a plain number.
        self._reach = tuple(
            greatest(reach if is_symbolic(size) else least(reach, size), 1)
            for reach, size in ((below, height), (above, width))
        )
        length, diagonals = height + width, sum(self._reach) - 1
        if not self.numel() or not (is_inexact(self.dtype) or self._is_narrow(diagonals)):
            self._route = None  # an FFT would round integers
        elif self._is_narrow(diagonals):
            self._route = Route(diagonals * height, length + diagonals, is_hidden=True)
        else:
            # Both vectors, the circulant, the padded input, three spectra, the result and the transform's own buffer.
            length = fast_length(length)
            self._route = Route(DIAGONALS_PER_BIT * length * example(length).bit_length(), 8 * length, is_hidden=True)

    def _is_narrow(self, diagonals: int) -> bool:
        bits = max(map(example, self.matrix_shape)).bit_length()
        return not is_symbolic(diagonals) and diagonals <= DIAGONALS_PER_BIT * bits

    @classmethod
    def _from_fields(cls, column: Any, row: Any, reach: tuple[int, int], entries: LazyTensor | None) -> LazyTensor:
        """A node that knows its band, and a formula of its entries in which the planner can see the masks."""
        node = cls(column, row)
        node._set_reach(*reach)
        if entries is not None:
            node._entries = as_built_now(entries)
            node._adopt(node._entries)
        return node

    def _first_row(self) -> LazyTensor:
        return self.column if self.row is None else self.row

    def _size(self) -> Sequence[int]:
        return (*self.column.shape, self._first_row().shape[-1])

    def _get_indices(self, *indices: Any) -> Tensor:
        *batch, row, col = indices
        if self._entries is not None:
            return self._entries[indices]
        if self.row is None:
            return self.column[*batch, (row - col).abs()]
        return torch.where(row >= col, self.column[*batch, row - col], self.row[*batch, col - row])

    def _product(self, rhs: Tensor) -> Tensor:
        if not rhs.numel():
            return self._by_formula(rhs)
        column = _leading(self.column, self._reach[0])
        row = column if self.row is None else _leading(self.row, self._reach[1])
        is_narrow = self._is_narrow(column.shape[-1] + row.shape[-1] - 1) or not is_inexact(self.dtype)
        return (by_shifts if is_narrow else by_fft)(column, row, rhs, self.shape[-2])

    def _rebuilt(self, change: Change) -> LazyTensor:
        row = None if self.row is None else change(self.row, 1)
        entries = None if self._entries is None else change(self._entries, 2)
        return ToeplitzLazyTensor._from_fields(change(self.column, 1), row, self._reach, entries)

    def _transposed(self) -> LazyTensor:
        if self.row is None:
            return self
        if not self.numel():
            return LazyTensor._transpose_nonbatch(self)
        column = concatenate([self.column[..., :1], self.row[..., 1:]], -1)
        entries = None if self._entries is None else self._entries.mT
        return ToeplitzLazyTensor._from_fields(column, self.column, self._reach[::-1], entries)

    def _submatrix(self, rows: Key, cols: Key) -> LazyTensor | None:
        if not (isinstance(rows, slice) and isinstance(cols, slice) and rows.step == cols.step):
            return None
        batch, step, shift = list(map(whole, self.batch_shape)), rows.step, rows.start - cols.start
        if shift == 0:
            column = self.column._getitem(*batch, slice(0, (count_of(rows) - 1) * step + 1, step))
            row = self._first_row()._getitem(*batch, slice(0, (count_of(cols) - 1) * step + 1, step))
        else:
            column = LazyTensor._getitem(self, *batch, rows, slice(cols.start, cols.start + 1, 1)).squeeze(-1)
            row = LazyTensor._getitem(self, *batch, slice(rows.start, rows.start + 1, 1), cols).squeeze(-2)
        reach = (self._reach[0] - 1 - shift) // step + 1, (self._reach[1] - 1 + shift) // step + 1
        entries = None if self._entries is None else submatrix(self._entries, rows, cols)
        return ToeplitzLazyTensor._from_fields(
            column, None if self.row is None and rows == cols else row, reach, entries
        )

    def _main_diagonal(self) -> LazyTensor:
        return self.column[..., :1]

    def _triangle(self, upper: bool) -> LazyTensor:
        """The upper or lower triangle, which is Toeplitz too."""
        column, row = self.column, self._first_row()
        if upper:
            column, reach = column.unsqueeze(-1).triu().squeeze(-1), (1, self._reach[1])
        else:
            row, reach = row.unsqueeze(-2).tril().squeeze(-2), (self._reach[0], 1)
        return ToeplitzLazyTensor._from_fields(column, row, reach, None)


def _leading(vector: LazyTensor, reach: int) -> Tensor:
    """The first `reach` entries, without trailing zeros if those are constants."""
    values = value_of(vector if reach >= vector.shape[-1] else vector[..., :reach])
    if _is_constant(values) and not values[..., -1].any():
        used = values.ne(0).reshape(-1, values.shape[-1]).any(0).nonzero()
        return values[..., : int(used[-1]) + 1 if len(used) else 1]
    return values


def _is_constant(values: Tensor) -> bool:
    """Whether a route may depend on these values: not while a graph is recorded, nor at the cost of a GPU's wait."""
    is_traced = torch.compiler.is_compiling() or count_dispatch_modes()
    return type(values) is Tensor and values.is_cpu and not is_traced and not carries_derivatives(values)


@entry_point
def toeplitz(column: Any, row: Any = None) -> ToeplitzLazyTensor:
    """The matrix with this first column and first row, constant along each diagonal. Symmetric without `row`."""
    return ToeplitzLazyTensor(column, row)


def fast_length(least: int) -> int:
    """The first even length from `least` on with no prime factor above 5. A symbolic one stays as it is."""
    return least if is_symbolic(least) else _smooth_length(least)


@lru_cache(maxsize=256)
def _smooth_length(least: int) -> int:
    odd = (3**a * 5**b for a in range(least.bit_length()) for b in range(least.bit_length() // 2 + 1))
    return min(part << max(((least - 1) // part).bit_length(), 1) for part in odd)


def by_fft(column: Tensor, row: Tensor, rhs: Tensor, height: int) -> Tensor:
    """The matrix is the corner of a circulant one. `column` and `row` may stop where only zeros follow."""
    dtype, width = rhs.dtype, rhs.shape[-2]
    column, row, rhs = (tensor.to(working_type(dtype)) for tensor in (column, row, rhs))
    # No part may have a symbolic size such as n - 1, since torch would assume that it is not 1.
    shortest = greatest(height + row.shape[-1] - 1, width + column.shape[-1] - 1)
    length = fast_length(height + width if is_symbolic(shortest) else shortest)
    gap = column.new_zeros(()).expand(*column.shape[:-1], length - column.shape[-1] - row.shape[-1] + 1)
    circulant = torch.cat([column, gap, row.flip(-1)], -1)[..., None, :-1]
    forward, inverse = (torch.fft.fft, torch.fft.ifft) if dtype.is_complex else (torch.fft.rfft, torch.fft.irfft)
    product = inverse(forward(circulant) * forward(rhs.mT, length), length)
    return product[..., :height].mT.to(dtype, copy=True, memory_format=torch.contiguous_format)


def by_shifts(column: Tensor, row: Tensor, rhs: Tensor, height: int) -> Tensor:
    """One pass for each diagonal, which is exact. `column` and `row` stop where only zeros follow."""
    dtype, width = rhs.dtype, rhs.shape[-2]
    column, row, rhs = (tensor.to(working_type(dtype)) for tensor in (column, row, rhs))
    if is_symbolic(height, width):
        return _by_padded_shifts(column, row, rhs, height).to(dtype)
    result = column[..., :1, None] * rhs[..., :height, :]
    if height > width:
        result = torch.nn.functional.pad(result, (0, 0, 0, height - width))
    for shift in range(1 - row.shape[-1], column.shape[-1]):
        if shift:
            entry = (column if shift > 0 else row)[..., abs(shift), None, None]
            start, stop = max(shift, 0), min(height, width + shift)
            target, rows = result[..., start:stop, :], rhs[..., start - shift : stop - shift, :]
            if is_func_active():  # vmap has no rule for addcmul_
                target.add_(entry * rows)
            else:
                target.addcmul_(entry, rows)
    return result.to(dtype)


def _by_padded_shifts(column: Tensor, row: Tensor, rhs: Tensor, height: int) -> Tensor:
    """Every pass has the full height, so that nothing depends on which side is longer."""
    below, above, width = column.shape[-1] - 1, row.shape[-1] - 1, rhs.shape[-2]
    padded = torch.nn.functional.pad(rhs, (0, 0, below, above + (0 if is_known(height <= width) else height)))
    shifts = range(-above, below + 1)
    entries = ((column if shift >= 0 else row)[..., abs(shift), None, None] for shift in shifts)
    return reduce(torch.add, map(torch.mul, entries, (padded.narrow(-2, below - shift, height) for shift in shifts)))

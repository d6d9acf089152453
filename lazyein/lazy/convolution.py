"""The product of a Toeplitz matrix, from its first column and row as tensors."""

from __future__ import annotations

from functools import lru_cache, reduce

import torch
from torch import Tensor

from lazyein.formula.expr import working_type
from lazyein.shapes.sizes import greatest, is_known, is_symbolic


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
            _add_product(result[..., start:stop, :], entry, rhs[..., start - shift : stop - shift, :])
    return result.to(dtype)


def _by_padded_shifts(column: Tensor, row: Tensor, rhs: Tensor, height: int) -> Tensor:
    """Every pass has the full height, so that nothing depends on which side is longer."""
    below, above, width = column.shape[-1] - 1, row.shape[-1] - 1, rhs.shape[-2]
    padded = torch.nn.functional.pad(rhs, (0, 0, below, above + (0 if is_known(height <= width) else height)))
    return reduce(
        torch.add,
        (
            (column if shift >= 0 else row)[..., abs(shift), None, None] * padded.narrow(-2, below - shift, height)
            for shift in range(-above, below + 1)
        ),
    )


def _add_product(target: Tensor, a: Tensor, b: Tensor) -> None:
    if torch._C._are_functorch_transforms_active():  # vmap has no rule for addcmul_
        target.add_(a * b)
    else:
        target.addcmul_(a, b)

"""Matrix products within the budget. Torch copies an operand whole if BLAS cannot read it in place."""

from __future__ import annotations

import math
from itertools import pairwise

import torch
from torch import Tensor

from lazyein._options import current_options
from lazyein.shapes.fakes import is_recorded
from lazyein.shapes.sizes import example

# A plan does not know its inputs' strides, so it has no place for such a copy. One may take the budget divided by this.
COPY_SHARE = 16
DEFAULT_COPY_BYTES = 256 * 2**20
# Less than this is not worth a look at the strides.
SLIGHT_ENTRIES = 4096


def matrix_product(left: Tensor, right: Tensor) -> Tensor:
    """`torch.mm` or `torch.bmm`, in strips if an operand has to be copied."""
    for operand, axis in ((left, -2), (right, -1)):
        if _is_large(operand) and not _is_in_place(operand) and (strips := _pieces(operand.nbytes)) > 1:
            if operand.ndim == 3 and len(operand) > 1:
                pairs = zip(left.chunk(strips), right.chunk(strips), strict=True)
                return torch.cat([matrix_product(*pair) for pair in pairs])
            if operand.shape[axis] > 1:
                sides = ((part, right) if axis == -2 else (left, part) for part in operand.chunk(strips, axis))
                return torch.cat([matrix_product(*pair) for pair in sides], axis)
    return torch.bmm(left, right) if left.ndim == 3 else torch.mm(left, right)


def copies_too_much(left: Tensor, right: Tensor) -> bool:
    """Whether `left @ right`, with broadcasting, would copy more than a strip."""
    if not (_is_large(left) or _is_large(right)):
        return False
    batch = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2]) if max(left.ndim, right.ndim) > 2 else ()
    for operand in (left, right):
        whole = operand.expand(*batch, -1, -1) if batch else operand
        if not (_is_in_place(whole) and _has_flat_batch(whole)) and _pieces(whole.nbytes) > 1:
            return True
    return False


def _is_large(operand: Tensor) -> bool:
    return example(operand.numel()) > SLIGHT_ENTRIES and not is_recorded()


def _pieces(size: int) -> int:
    budget = current_options().max_memory
    return math.ceil(size / max(budget // COPY_SHARE if budget else DEFAULT_COPY_BYTES, SLIGHT_ENTRIES))


def _is_in_place(operand: Tensor) -> bool:
    (rows, cols), (down, across) = operand.shape[-2:], operand.stride()[-2:]
    by_rows, by_cols = across == 1 and (down >= cols or rows == 1), down == 1 and (across >= rows or cols == 1)
    return (by_rows or by_cols) and not (operand.is_conj() or operand.is_neg())


def _has_flat_batch(operand: Tensor) -> bool:
    """Whether the batch axes can be viewed as one."""
    axes = [axis for axis in zip(operand.shape[:-2], operand.stride(), strict=False) if axis[0] != 1]
    return all(outer == size * inner for (_, outer), (size, inner) in pairwise(axes))

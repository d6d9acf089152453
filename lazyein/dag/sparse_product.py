"""Products with a sparse matrix, and their derivatives, a few entries at a time."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lazyein._options import current_options
from lazyein._progress import showing, tracked
from lazyein.backends.tiled.tiles import DEFAULT_TILE_BYTES, TILE_BYTES
from lazyein.dag.products import carries_derivatives
from lazyein.runtime.memory import current_budget
from lazyein.shapes.fakes import is_recorded

# The devices that have torch's CSR products, and what those take.
CSR_DEVICES = ("cpu", "cuda")
_NATIVE_TYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)
# The indices that are made for each entry of a piece take at most this much.
INDEX_BYTES = 32
# The operands of the form Σₖ values[k] ⟨left[rows[k]], right[cols[k]]⟩.
LEFT, RIGHT, VALUES = range(3)


@dataclass(frozen=True)
class Layout:
    """How two index tensors place a matrix's entries.

    Attributes:
        compressed: The axis, if any, whose tensor says where each line starts, and not which line each entry is in.
        is_sorted: Whether the entries are in row-major order.
        room: The bytes that temporaries may take. A backward pass keeps to the figure of its forward pass.
    """

    shape: tuple[int, ...]
    compressed: int | None
    is_sorted: bool
    room: int

    def pieces(self, places: Sequence[Tensor], entry_bytes: int) -> Iterator[tuple[slice, list[Tensor]]]:
        """Runs of entries, each with its index along every axis. There is always at least one."""
        count, device = len(places[1 if self.compressed == 0 else 0]), places[0].device
        if is_recorded() or device.type == "meta":
            yield slice(None), uncompressed(places, self.compressed)
            return
        room = min(self.room, TILE_BYTES.get(device.type, DEFAULT_TILE_BYTES))
        size = max(room // (INDEX_BYTES + entry_bytes), 1)
        if count <= size:  # To find where a piece starts would wait for a GPU.
            yield slice(0, count), uncompressed(places, self.compressed)
            return
        for start in tracked(range(0, count, size)):
            part = slice(start, min(start + size, count))
            yield part, [_lines(p, part) if axis == self.compressed else p[part] for axis, p in enumerate(places)]


def room_on(device: torch.device) -> int:
    return current_budget(device) // 2


def uncompressed(places: Sequence[Tensor], compressed: int | None) -> list[Tensor]:
    """Every entry's index along each axis."""
    return [
        torch.repeat_interleave(p.diff(), output_size=len(places[1 - axis])) if axis == compressed else p
        for axis, p in enumerate(places)
    ]


def _lines(starts: Tensor, part: slice) -> Tensor:
    """The line that each of these entries is in."""
    first, last = torch.searchsorted(starts, starts.new_tensor([part.start, part.stop - 1]), right=True).tolist()
    counts = starts[max(first - 1, 0) : last + 1].clamp(part.start, part.stop).diff()
    return torch.repeat_interleave(counts, output_size=part.stop - part.start).add_(first - 1)


def sparse_product(layout: Layout, places: Sequence[Tensor], values: Tensor, rhs: Tensor, transposed: bool) -> Tensor:
    """The matrix, or its transpose, times a matrix of the dtype in which to sum."""
    operands = (rhs, None, values) if transposed else (None, rhs, values)
    is_varied = carries_derivatives(values) or carries_derivatives(rhs)
    return (_Contraction.apply if is_varied else _Contraction.forward)(layout, *places, *operands)


class _Contraction(torch.autograd.Function):
    """The form's derivative by the operand that is None. The form is linear in each, so its own are of this kind."""

    @staticmethod
    def forward(layout: Layout, rows: Tensor, cols: Tensor, left: Any, right: Any, values: Any) -> Tensor:
        if left is None and _is_native(layout, rows, cols, values, right):
            return _native_product(layout, rows, cols, values, right)
        with showing("multiplying", current_options().progress):
            return _in_pieces(layout, rows, cols, left, right, values)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.layout, *tensors = inputs
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        rows, cols, *operands = ctx.saved_tensors
        filled = [gradient if operand is None else operand.conj() for operand in operands]
        gradients = [
            _Contraction.apply(ctx.layout, rows, cols, *_with(filled, place, None))
            if is_wanted and gradient is not None
            else None
            for place, is_wanted in enumerate(ctx.needs_input_grad[3:])
        ]
        return None, None, None, *gradients

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        rows, cols, *operands = ctx.saved_tensors
        return sum(
            _Contraction.apply(ctx.layout, rows, cols, *_with(operands, place, tangent))
            for place, tangent in enumerate(tangents[3:])
            if tangent is not None
        )

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[int | None], layout: Layout, *tensors: Any) -> tuple[Tensor, int]:
        dims = in_dims[1:]
        batched = [place for place, dim in enumerate(dims) if dim is not None]
        if tensors[2 + VALUES] is not None and batched in ([2 + LEFT], [2 + RIGHT]):  # the batch is further columns
            source = tensors[batched[0]].movedim(dims[batched[0]], 1)
            result = _Contraction.apply(layout, *_with(tensors, batched[0], source.flatten(1)))
            return result.unflatten(1, source.shape[1:]), 1
        members = (
            [x if dim is None else x.select(dim, member) for x, dim in zip(tensors, dims, strict=True)]
            for member in range(info.batch_size)
        )
        return torch.stack([_Contraction.apply(layout, *member) for member in members]), 0


def _in_pieces(layout: Layout, rows: Tensor, cols: Tensor, left: Any, right: Any, values: Any) -> Tensor:
    source = left if right is None else right
    pieces = layout.pieces((rows, cols), 3 * source.shape[1] * source.itemsize)
    if values is None:
        result = source.new_empty(len(rows if layout.compressed == 1 else cols))
        for part, (row, col) in pieces:
            result[part] = (left.index_select(0, row) * right.index_select(0, col)).sum(1)
        return result
    axis = LEFT if left is None else RIGHT
    result = source.new_zeros(layout.shape[axis], source.shape[1])
    # Torch's loops are far faster over a vector than over a matrix of one column.
    is_vector = source.shape[1] == 1
    target, source = (result[:, 0], source[:, 0]) if is_vector else (result, source)
    for part, places in pieces:
        weights = values[part] if is_vector else values[part, None]
        target.index_add_(0, places[axis], source.index_select(0, places[1 - axis]) * weights)
    return result


def _with(items: Sequence[Any], place: int, item: Any) -> list[Any]:
    return [*items[:place], item, *items[place + 1 :]]


def _is_native(layout: Layout, rows: Tensor, cols: Tensor, values: Tensor, rhs: Tensor) -> bool:
    """Whether torch's CSR product applies, and its copies fit. MKL takes only 32-bit indices."""
    if not (layout.is_sorted and values.dtype == rhs.dtype and values.dtype in _NATIVE_TYPES):
        return False
    if is_recorded() or values.is_meta or not (values.numel() and rhs.numel()) or values.is_conj() or values.is_neg():
        return False
    if values.device.type not in CSR_DEVICES:
        return False
    copies = 4 * len(cols) * (cols.dtype != torch.int32) + 20 * layout.shape[0] * (layout.compressed is None)
    return copies <= layout.room and rows.dtype == cols.dtype and all(x.is_contiguous() for x in (rows, cols, values))


def _native_product(layout: Layout, rows: Tensor, cols: Tensor, values: Tensor, rhs: Tensor) -> Tensor:
    _spend_beta_warning()
    if layout.compressed is None:
        lines = torch.arange(layout.shape[0] + 1, dtype=rows.dtype, device=rows.device)
        rows = torch.searchsorted(rows, lines, out_int32=rows.dtype == torch.int32)
    matrix = torch.sparse_csr_tensor(rows, cols, values.detach(), layout.shape, check_invariants=False)
    return torch.mv(matrix, rhs[:, 0])[:, None] if rhs.shape[1] == 1 else matrix @ rhs


@cache
def _spend_beta_warning() -> None:
    """Torch warns once that CSR tensors are in beta, which is no concern of a user who did not make one."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.ones(1, 1, device="cpu").to_sparse_csr()

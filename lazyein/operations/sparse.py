"""The nonzero entries of a lazy tensor, as indices or as a sparse tensor. These are computed at once."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from lazyein._options import current_options
from lazyein._progress import meanwhile, showing, tracked
from lazyein.backends.openmp import avoiding_dead_threads
from lazyein.backends.skipping.order import keeping_orders
from lazyein.dag.deferral import refuse_to_record
from lazyein.dag.dispatch import operation
from lazyein.formula.expr import ZERO, Listing
from lazyein.lazy.base import LazyTensor, program_of
from lazyein.runtime.execution import run
from lazyein.runtime.memory import advising, current_budget, require_room

# A list's room is rounded up to this many significant bits, so that similar counts share a plan.
ROOM_BITS = 5
# The slices that a guess of the count looks at.
SAMPLED = 64
KEYS_PER_THREAD = 2**17
# So many keys are sorted in about 0.3 s.
KEYS_PER_PIECE = 2**24

_advising = advising("Count the entries with (A != 0).sum(), take those of a slice at a time")


@operation("nonzero")
@_advising
def nonzero(input: LazyTensor, as_tuple: bool = False) -> Tensor | tuple[Tensor, ...]:
    indices = _indices(input if input.ndim or not as_tuple else input[None], "nonzero()")
    return indices.unbind() if as_tuple else indices.mT


@operation("to_sparse")
@_advising
def to_sparse(input: LazyTensor) -> Tensor:
    indices = _indices(input, "to_sparse()", input.dtype.itemsize)
    values = input[indices.unbind()].evaluate() if input.ndim else input.evaluate().expand(indices.shape[1])
    return torch.sparse_coo_tensor(indices, values, input.shape, check_invariants=False, is_coalesced=True)


@operation("to_sparse_csr")
def to_sparse_csr(input: LazyTensor) -> Tensor:
    """By way of coordinates, since the gradient of torch's own CSR constructor is dense."""
    if input.ndim != 2:
        raise RuntimeError(f"to_sparse_csr takes a matrix, not shape {tuple(input.shape)}. Use to_sparse().")
    with avoiding_dead_threads():
        return to_sparse(input).to_sparse_csr()


def _indices(input: LazyTensor, call: str, value_bytes: int = 0) -> Tensor:
    """Of shape (axes, count), in row-major order. The indices of an entry are the bit fields of one sorted key."""
    refuse_to_record(f"{call}, whose size depends on the data,")
    widths = [max(size - 1, 0).bit_length() for size in input.shape]
    if sum(widths) > 63:
        raise RuntimeError(f"{call} cannot number the entries of shape {tuple(input.shape)}. Take a slice at a time.")
    shifts = [sum(widths) - end for end in accumulate(widths)]
    keys = _keys(input != 0, shifts, 8 * (1 + input.ndim) + value_bytes)
    with showing("sorting", current_options().progress), avoiding_dead_threads():
        return _in_order(keys, shifts, widths)


def _in_order(keys: Tensor, shifts: list[int], widths: list[int]) -> Tensor:
    if keys.device.type == "cpu":
        _sort(keys.numpy(), max(min(torch.get_num_threads(), len(keys) // KEYS_PER_THREAD), 1))
    else:
        keys = keys.sort().values
    indices = keys.new_empty(len(shifts), len(keys))
    for own, part in meanwhile(zip(keys.split(KEYS_PER_PIECE), indices.split(KEYS_PER_PIECE, 1), strict=True)):
        for index, shift, width in zip(part, shifts, widths, strict=True):
            field = torch.bitwise_right_shift(own, shift, out=index) if shift else own
            if shift + width < sum(widths) or not shift:
                torch.bitwise_and(field, (1 << width) - 1, out=index)
    return indices


def _sort(keys: np.ndarray, threads: int) -> None:
    """NumPy sorts in place, and several times as fast as torch, but on one thread and deaf to Ctrl-C."""
    if (count := threads * -(-len(keys) // (threads * KEYS_PER_PIECE))) < 2:
        keys.sort()
        return
    pool, pieces = ThreadPoolExecutor(threads), [(keys, count)]
    try:
        while len(pieces) < count:
            pieces = [half for halves in meanwhile(pool.map(_halved, pieces)) for half in halves]
        list(tracked(pool.map(np.ndarray.sort, [piece for piece, _ in pieces]), count))
    except BaseException:
        pool.shutdown(wait=False, cancel_futures=True)  # The threads hold the keys until their calls end.
        raise
    pool.shutdown()


def _halved(piece: tuple[np.ndarray, int]) -> list[tuple[np.ndarray, int]]:
    """For keys that are to become so many pieces: the lower ones and the higher ones, each with its share of those."""
    keys, count = piece
    if count == 1:
        return [piece]
    middle = len(keys) * (count // 2) // count
    keys.partition(middle)
    return [(keys[:middle], count // 2), (keys[middle:], count - count // 2)]


def _count(condition: LazyTensor, entry_bytes: int) -> int:
    """How many entries hold. A generous guess from a sample spares a pass, if it leaves most of the budget free."""
    if condition.ndim and (step := len(condition) // SAMPLED) >= SAMPLED:
        guess = 2 * step * (1 + int(condition[step // 2 :: step].sum(-1).sum()))
        if 2 * guess * entry_bytes <= current_budget(condition.device):
            return guess
    return int(condition.sum(-1).sum() if condition.ndim else condition)


def _keys(condition: LazyTensor, shifts: list[int], entry_bytes: int) -> Tensor:
    options = current_options()
    options = options._replace(backend="tiled") if options.backend == "triton" else options  # which cannot list
    with torch.no_grad(), keeping_orders():
        count, room = _count(condition, entry_bytes), 0
        listing = torch.zeros(1, dtype=torch.int64, device=condition.device)
        while count > room:  # A listing counts every entry, and keeps those that it has room for.
            require_room(f"a result of {count:,} nonzero entries", count * entry_bytes, condition.device)
            room = count + -count % (1 << max(count.bit_length() - ROOM_BITS, 0))
            (array,), tensors = program_of([condition])
            fields = (axis * (1 << shift) for axis, shift in zip(array.binds, shifts, strict=True) if axis.size > 1)
            key = sum(fields, ZERO)
            (listing,) = run((Listing(array.binds, array.body, key, room),), tensors, condition.device, options)
            count = int(listing[0])
    return listing[1 : 1 + count]

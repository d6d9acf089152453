"""Stand-ins for what Triton's interpreter lacks, so that it runs the very source that a GPU would.

The interpreter has no libdevice and no inline assembly, truncates to bfloat16 instead of rounding, multiplies
bfloat16 matrices as integers, and takes a Python call for each element of a custom reduction.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch import Tensor
from triton.runtime.interpreter import TensorHandle

from lazyein.backends.triton.code import TYPE_NAMES
from lazyein.backends.triton.primitives import LIBDEVICE, LIBDEVICE_BINARY


def _to_torch(tile: Any) -> Tensor:
    tensor = torch.from_numpy(np.array(tile.handle.data)).reshape([int(size) for size in tile.shape])
    return tensor.view(torch.bfloat16) if tile.dtype == tl.bfloat16 else tensor


def _to_triton(tensor: Tensor) -> Any:
    dtype = getattr(tl, TYPE_NAMES[tensor.dtype].removeprefix("tl."))
    data = (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()
    kind = tl.block_type(dtype, list(tensor.shape)) if tensor.ndim else dtype
    return tl.tensor(TensorHandle(np.atleast_1d(data), dtype), kind)


def _dot(left: Tensor, right: Tensor, total: Tensor, precision: str) -> Tensor:
    left, right = left.float(), right.float()
    if precision == "tf32":  # which ignores the low 13 bits
        left, right = ((x.view(torch.int32) & -(2**13)).view(torch.float32) for x in (left, right))
    return (left.double() @ right.double() + total).float()


def _range(*ends: Any) -> range:
    """Triton 3.6 cannot make an integer of a scalar under NumPy 2.4."""
    return range(*(end.handle.data.item() if isinstance(end, tl.tensor) else end for end in ends))


def _load_four(pointer: Any) -> list[Any]:
    if pointer.handle.data.item() % 16:
        raise ValueError("a GPU would refuse this address as misaligned")
    return [tl.load(pointer + place) for place in range(4)]


def _namespace(**functions: Callable[..., Tensor]) -> SimpleNamespace:
    def call(function: Callable[..., Tensor], *args: Any) -> Any:
        return _to_triton(function(*(_to_torch(x) if isinstance(x, tl.tensor) else x for x in args)))

    return SimpleNamespace(**{name: partial(call, function) for name, function in functions.items()})


STAND_INS: dict[str, Any] = {
    "range": _range,
    "libdevice": _namespace(rint=torch.round, **{n: getattr(torch, n) for n in (*LIBDEVICE, *LIBDEVICE_BINARY)}),
    "intrinsics": _namespace(
        exp2=lambda x: x.exp2().masked_fill(x < -126, 0),
        reciprocal=torch.reciprocal,
        to_bfloat16=partial(Tensor.to, dtype=torch.bfloat16),
        to_bfloat16_here=partial(Tensor.to, dtype=torch.bfloat16),
        round_to_bfloat16=lambda x: x.bfloat16().float(),
        dot=_dot,
        natural_power=torch.pow,
        sum=lambda x, axis: x.sum(axis, dtype=x.dtype),
        prod=lambda x, axis: x.prod(axis, dtype=x.dtype),
        amax=torch.amax,
        amin=torch.amin,
        peak=lambda x, axis: x.masked_fill(x.isnan(), -torch.inf).amax(axis),
    ),
}
STAND_INS["intrinsics"].load_four = _load_four

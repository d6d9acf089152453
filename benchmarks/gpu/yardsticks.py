"""Kernels written by hand for one job each, to set the generated ones against.

They take contiguous tensors whose sizes are multiples of their tiles, sum in float32 alone, and do not guard against
overflow.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

LOG2_E = math.log2(math.e)


class Launch(NamedTuple):
    """`kernel[grid](*arguments, **options)` fills `result`."""

    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    options: dict[str, int]
    pairs: int  # in one block
    result: Tensor


@triton.jit
def _gaussian(x, y, v, out, scale, n: tl.constexpr, lanes: tl.constexpr, rows: tl.constexpr):
    i = tl.program_id(0) * lanes + tl.arange(0, lanes)
    x0, x1, x2 = tl.load(x + 3 * i), tl.load(x + 3 * i + 1), tl.load(x + 3 * i + 2)
    total = tl.zeros([lanes], tl.float32)
    for _ in range(n // rows):
        for j in tl.static_range(rows):
            d0, d1, d2 = x0 - tl.load(y + 3 * j), x1 - tl.load(y + (3 * j + 1)), x2 - tl.load(y + (3 * j + 2))
            total += tl.exp2((d0 * d0 + d1 * d1 + d2 * d2) * scale) * tl.load(v + j)
        y += 3 * rows
        v += rows
    tl.store(out + i, total)


def gaussian_product(x: Tensor, y: Tensor, v: Tensor) -> Launch:
    """Σⱼ exp(−|xᵢ − yⱼ|² / 2) vⱼ in three dimensions."""
    lanes, rows, out = 512, 8, x.new_empty(len(x), 1)
    arguments = x, y, v, out, -0.5 * LOG2_E, len(y), lanes, rows
    return Launch(_gaussian, (len(x) // lanes,), arguments, {"num_warps": 2}, lanes * rows, out)


@triton.jit
def _attention(q, k, v, out, scale, n: tl.constexpr, width: tl.constexpr, lanes: tl.constexpr, rows: tl.constexpr):
    head, features = tl.program_id(1) * n * width, tl.arange(0, width)
    own = head + (tl.program_id(0) * lanes + tl.arange(0, lanes))[:, None] * width + features
    block = head + tl.arange(0, rows)[:, None] * width + features
    queries, total = tl.load(q + own), tl.zeros([lanes, width], tl.float32)
    peak, norm = tl.full([lanes], -float("inf"), tl.float32), tl.zeros([lanes], tl.float32)
    for start in range(0, n * width, rows * width):
        scores = tl.dot(queries, tl.trans(tl.load(k + start + block)))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights, decay = tl.exp2(scores * scale - new_peak[:, None]), tl.exp2(peak - new_peak)
        values = tl.load(v + start + block)
        total = tl.dot(weights.to(values.dtype), values, total * decay[:, None])
        peak, norm = new_peak, norm * decay + tl.sum(weights, 1)
    tl.store(out + own, total / norm[:, None])


def attention(q: Tensor, k: Tensor, v: Tensor) -> Launch:
    """Flash attention on (heads, tokens, features) in a half type, in the tiles of torch's `flex_attention`."""
    (heads, n, width), lanes, rows, out = q.shape, 128, 64, torch.empty_like(q)
    arguments = q, k, v, out, width**-0.5 * LOG2_E, n, width, lanes, rows
    return Launch(_attention, (n // lanes, heads), arguments, {"num_warps": 4, "num_stages": 3}, lanes * rows, out)

"""Sums and square roots in torch, with the bits that kernels give them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from lazyein._torch import has_own_dispatch, is_func_active, is_transformed
from lazyein.formula.rounding import INNER_BLOCK, OUTER_BLOCK, sum_blocks


def ordered_sum(factors: Sequence[Tensor]) -> Tensor:
    """The sum along the first axis of one tensor, or of the product of two, in the order of `sum_blocks`."""
    length, dtype = len(factors[0]), factors[0].dtype
    blocks = sum_blocks(length)
    first, *others = [_in_blocks(factor, blocks[-1:]).unbind() for factor in dict.fromkeys(factors)]
    if len(factors) == 1:
        total = reduce(torch.add, first)
    else:
        second = others[0] if others else first
        total = first[0] * second[0]
        for a, b in zip(first[1:], second[1:], strict=True):
            total = torch.addcmul(total, a, b)  # which rounds once
    if len(blocks) > 1:
        total = reduce(torch.add, _in_blocks(total, [blocks[0] // blocks[1]]).unbind()).double()
    return reduce(torch.add, total.unbind()).to(dtype) if blocks else total


def calls_to_sum(length: int) -> int:
    """About how many torch calls `ordered_sum` makes."""
    return INNER_BLOCK + min(length, OUTER_BLOCK) // INNER_BLOCK + 4 if sum_blocks(length) else length + 1


def _in_blocks(tensor: Tensor, block: Sequence[int]) -> Tensor:
    """The first axis as two: the place within a block, then the block. Zeros fill the last, and change no sum."""
    if not block:
        return tensor
    if spare := -len(tensor) % block[0]:
        tensor = pad(tensor, (0, 0) * (tensor.ndim - 1) + (0, spare))
    return tensor.unflatten(0, (-1, block[0])).transpose(0, 1)


def rounded_root(spelling: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """The correctly rounded square root, with the derivatives of `spelling`.

    On a CPU torch takes roots from MKL, which misses the nearest float32 for up to one number in six. NumPy does not.
    """
    if not x.is_cpu or has_own_dispatch(x):
        return spelling(x)
    if is_func_active():
        return _Rounded.apply(spelling(x), x)
    return _fill_with_root(spelling(x) if x.requires_grad or is_transformed() else torch.empty_like(x), x)


def _fill_with_root(result: Tensor, x: Tensor) -> Tensor:
    with np.errstate(invalid="ignore"):
        np.sqrt(x.numpy(force=True), out=result.detach().numpy())
    return result


class _Rounded(torch.autograd.Function):
    """The root of x in place of an approximation, which gets all the derivatives."""

    @staticmethod
    def forward(approximation: Tensor, x: Tensor) -> Tensor:
        return _fill_with_root(torch.empty_like(x), x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: Tensor) -> Tensor:
        return tangent

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[int], approximation: Tensor, x: Tensor) -> tuple[Tensor, int]:
        return _Rounded.apply(approximation.movedim(in_dims[0], 0), x.movedim(in_dims[1], 0)), 0

"""Arithmetic on batches of columns. Columns have shape (*batch, n, m), and their scalars (*batch, 1, m)."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lazyein._torch import no_func, unwrapped

Operator = Callable[[Tensor], Tensor]

# Any fixed number would do. It is not one that a user is likely to have drawn their own data with.
DEFAULT_SEED = 0x1A2E1


def dot(a: Tensor, b: Tensor) -> Tensor:
    return torch.linalg.vecdot(a, b, dim=-2).unsqueeze(-2)


def norm(a: Tensor) -> Tensor:
    """The length of each column, even if its square is out of range. To ask whether it is would wait for a GPU."""
    if a.is_cpu or not a.numel():
        squared = dot(a, a).real
        limits = torch.finfo(squared.dtype)
        if not a.numel() or holds((squared > limits.tiny / limits.eps) & (squared < limits.max)):
            return squared.sqrt()
    scale = nonzero(a.abs().amax(-2, keepdim=True))
    scaled = a / scale
    return scale * dot(scaled, scaled).real.sqrt()


def nonzero(divisor: Tensor) -> Tensor:
    """With 1 for 0, where the dividend is then 0 too."""
    return torch.where(divisor == 0, 1, divisor)


def holds(condition: Tensor) -> bool:
    """Whether it is true everywhere, which under `vmap` means in every call."""
    return bool(unwrapped(condition).all())


def is_finite(a: Tensor) -> bool:
    return holds(a.sum().isfinite()) or holds(a.isfinite())  # the sum is one quick pass, but may overflow


def is_positive(a: Tensor) -> bool:
    """Whether every entry is positive and finite."""
    return holds((a > 0) & (a < torch.inf))


def eps_of(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps


def default_tolerance(dtype: torch.dtype) -> float:
    return 1e-4 if dtype.to_real() == torch.float32 else 1e-8


def fixed_generator(stream: int = 0) -> torch.Generator:
    """Draws that repeat on every call and device, and leave the global generator alone."""
    return torch.Generator().manual_seed(DEFAULT_SEED + stream)


def gaussian(shape: Sequence[int], dtype: torch.dtype, device: torch.device, generator: torch.Generator) -> Tensor:
    with no_func():  # `vmap` has no say in a solver's own draws
        return torch.randn(tuple(shape), dtype=dtype, device=generator.device, generator=generator).to(device)


def estimate_norm(multiply: Operator, like: Tensor, steps: int = 4) -> Tensor:
    """A lower bound on ‖A‖, by power iteration. From a random start, four steps come within a factor of about 2."""
    v = gaussian((like.shape[-2], 1), like.dtype, like.device, fixed_generator())
    lengths = [norm(v)]
    for _ in range(steps):
        v = multiply(v / nonzero(lengths[-1]))
        lengths.append(norm(v))
    return torch.stack(lengths[1:]).amax(0)


def with_batch_as_columns(operator: Operator, b: Tensor, kept: int) -> Tensor:
    """`operator(b)` in one call that sees only the last `kept` batch axes, so that no factor is copied for the rest."""
    extra = b.ndim - 2 - kept
    if extra <= 0:
        return operator(b)
    leading, trailing = tuple(range(extra)), tuple(range(-extra, 0))
    moved = b.movedim(leading, trailing)
    return operator(moved.flatten(-extra - 1)).reshape(moved.shape).movedim(trailing, leading)


def joined(parts: Sequence[Tensor], dim: int = -1) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)

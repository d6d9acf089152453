"""Errors against float64."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

SAMPLED_ROWS = 128


def relative_error(actual: Tensor, expected: Tensor) -> float:
    if actual.shape != expected.shape:
        raise ValueError(f"the result has shape {tuple(actual.shape)}, not {tuple(expected.shape)}")
    wide = torch.complex128 if expected.is_complex() else torch.float64
    return ((actual.detach().to(wide) - expected).norm() / expected.to(wide).norm()).item()


def sampled_rows(n: int) -> Tensor:
    """The first and the last row, where ragged edges lie, and the same random others on every run."""
    inner = torch.randperm(n - 2, generator=torch.Generator().manual_seed(0))[: SAMPLED_ROWS - 2] + 1
    return torch.cat([torch.tensor([0, n - 1]), inner])


def row_error(actual: Tensor, n: int, oracle: Callable[[int], Tensor]) -> float:
    """The error on a sample of `n` rows. The oracle gives one row at a time, so it needs little memory."""
    if len(actual) != n:
        raise ValueError(f"the result has {len(actual)} rows, not {n}")
    rows = sampled_rows(n)
    return relative_error(actual[rows], torch.stack([oracle(row) for row in rows.tolist()]))


def worst(errors: Iterable[float]) -> float:
    """Unlike `max`, this keeps a NaN."""
    return torch.tensor(list(errors)).max().item()

"""What the peers share. Each is imported on first use, so a missing one costs only its own rows."""

import contextlib
import functools
import importlib
import io
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

KEOPS = "KeOps"
COMPILED = "torch.compile"
COMPILED_BLOCKS = "torch.compile, blocked"
BLOCKED = "blocked torch"

BLOCK_ENTRIES = 2**20  # On 2 EPYC cores, 2¹⁸ to 2²² were within a quarter of each other and 2²³ far slower.


@functools.cache
def keops() -> ModuleType:
    with contextlib.redirect_stdout(io.StringIO()):  # Its messages would land inside the tables.
        importlib.import_module("pykeops").set_verbose(False)
        return importlib.import_module("pykeops.torch")


def keops_points(x: Tensor, y: Tensor) -> tuple[Any, Any]:
    """KeOps's `x[i]` and `y[j]`."""
    return keops().LazyTensor(x[:, None]), keops().LazyTensor(y[None])


@contextlib.contextmanager
def linear_operator_solving_to(residual: float) -> Iterator[None]:
    """By default its conjugate gradients stop at a residual of 1."""
    settings = importlib.import_module("linear_operator").settings
    with settings.cg_tolerance(residual), settings.max_cg_iterations(10_000):
        yield


def compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`function` as one graph with static sizes. Nothing is imported or compiled before its first call."""

    @functools.cache
    def build() -> Callable[..., Tensor]:
        torch.compiler.reset()  # Cases share code objects, and would use up one another's recompilations.
        return torch.compile(function, fullgraph=True, dynamic=False)

    return lambda *args, **kwargs: build()(*args, **kwargs)


def in_blocks(function: Callable[[Tensor], Tensor], rows: Tensor, width: int) -> Tensor:
    """`function(rows)`, a few rows at a time, where each row makes `width` intermediate entries."""
    height = max(1, BLOCK_ENTRIES // width)
    first = function(rows[:height])
    # Small results kept between large temporaries would fragment the heap, so they go straight into one tensor.
    result = first.new_empty(len(rows), *first.shape[1:])
    result[:height] = first
    for start in range(height, len(rows), height):
        result[start : start + height] = function(rows[start : start + height])
    return result


def distance_factors(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Two matrices whose product is |x[i] - y[j]|², as |x[i]|² - 2 x[i]·y[j] + |y[j]|²."""
    left = torch.column_stack([x.square().sum(1), x, x.new_ones(len(x))])
    right = torch.column_stack([y.new_ones(len(y)), -2 * y, y.square().sum(1)])
    return left, right.T.contiguous()


def transposed(points: Tensor) -> Tensor:
    """One contiguous row per feature, which lets torch vectorise across points."""
    return points.T.contiguous()


def pairwise_sum(term: Callable[[Tensor], Tensor], xt: Tensor, yt: Tensor) -> Tensor:
    """Σₖ term(x[i, k] - y[j, k]) from transposed points, unrolled so that it fuses with a reduction over j."""
    total = term(xt[0, :, None] - yt[0])
    for k in range(1, len(xt)):
        total += term(xt[k, :, None] - yt[k])
    return total

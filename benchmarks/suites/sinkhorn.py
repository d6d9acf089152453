"""Half an iteration of Sinkhorn's algorithm in the log domain."""

import torch
from torch import Tensor

import lazyein as le

from .. import data
from ..accuracy import row_error
from ..kernels import GAUSSIAN, square
from ..meters import WARM_TIME
from ..model import LAZYEIN, Case, Settings, Speedup, Suite, Workload
from ..peers import (
    BLOCKED,
    COMPILED,
    COMPILED_BLOCKS,
    KEOPS,
    compiled,
    distance_factors,
    in_blocks,
    keops,
    keops_points,
    pairwise_sum,
    transposed,
)

EPSILON = 0.05
SHARPNESS = 1 / EPSILON


def _step(settings: Settings) -> Workload:
    n = settings.size
    x, y, g = data.normal((n, 3), (n, 3), (n,))
    x, y = torch.special.ndtr(x), torch.special.ndtr(y)  # Uniform in the unit cube.
    fused = compiled(lambda xt, yt, g: (g - SHARPNESS * pairwise_sum(square, xt, yt)).logsumexp(1))

    def with_lazyein() -> Tensor:
        return le.ein(lambda i, j: g[j] - SHARPNESS * ((x[i] - y[j]) ** 2).sum()).logsumexp(1).evaluate()

    def with_keops() -> Tensor:
        xi, yj = keops_points(x, y)
        return (keops().LazyTensor(g[None, :, None]) - SHARPNESS * xi.sqdist(yj)).logsumexp(1)[:, 0]

    def compiled_blocks() -> Tensor:
        yt = transposed(y)
        return in_blocks(lambda rows: fused(transposed(rows), yt, g), x, n)

    def blocked() -> Tensor:
        left, right = distance_factors(x, y)
        return in_blocks(lambda rows: torch.addmm(g, rows, right, alpha=-SHARPNESS).logsumexp(1), left, n)

    def exact(i: int) -> Tensor:
        return (g - SHARPNESS * square(x[i].double() - y).sum(1)).logsumexp(0)

    contenders = {
        LAZYEIN: with_lazyein,
        KEOPS: with_keops,
        COMPILED: lambda: fused(transposed(x), transposed(y), g),
        COMPILED_BLOCKS: compiled_blocks,
        BLOCKED: blocked,
    }
    return Workload(contenders, lambda result: row_error(result, n, exact))


SUITE = Suite(
    "Sinkhorn",
    f"log Σⱼ exp(gⱼ − ‖xᵢ − yⱼ‖² / {EPSILON}) for points in the unit cube.",
    (
        Case(
            "logsumexp, d = 3",
            _step,
            WARM_TIME,
            (Speedup(10, (KEOPS,)), Speedup(4, (COMPILED, COMPILED_BLOCKS))),
            multiply_adds=lambda settings: settings.size**2 * (3 + 1 + GAUSSIAN.multiply_adds),
        ),
    ),
)

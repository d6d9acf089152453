"""Data on which a tree gains little or nothing, beside the same work with no look at the data."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import lazyein as le

from .. import data
from ..accuracy import row_error
from ..meters import QUICK_TIME
from ..model import LAZYEIN, Case, Settings, Speedup, Suite, Workload
from .skipping import UNLOOKING, unlooking

POINTS, OUTLIERS, TOLERANCE = 32_768, 8, 1e-4
EXACT = "lazyein, exact"
NO_SLOWER = Speedup(1 / 1.2, (UNLOOKING, EXACT))


def _with_outliers(n: int) -> Tensor:
    x, far = data.normal((n, 3), (OUTLIERS, 3))
    x[:: n // OUTLIERS][:OUTLIERS] = 1e12 * far
    return x


def _spread(dimensions: int, n: int) -> Tensor:
    """Normal points as far apart as those in 3-D."""
    return data.normal((n, dimensions))[0] * (3 / dimensions) ** 0.5


CLOUDS: dict[str, Callable[[int], Tensor]] = {
    "one repeated point": lambda n: torch.ones(n, 3),
    "a few huge outliers": _with_outliers,
    **{f"{dimensions} dimensions": partial(_spread, dimensions) for dimensions in (4, 12, 32)},
}
# From squared distances and weights to a result. Each also runs on one dense row, as the oracle.
JOBS: dict[str, Callable[[Any, Tensor], Any]] = {
    "10 nearest": lambda s, v: s.topk(10, largest=False).values,
    "least cost": lambda s, v: (s + v).amin(-1),
    "sum under a cutoff": lambda s, v: torch.where(s < 1.5, (1.5 - s) ** 2, 0) @ v,
    "narrow Gaussian": lambda s, v: torch.exp(-10 * s) @ v,
    "log-sum-exp": lambda s, v: (v - 20 * s).logsumexp(-1),
}
LONG_RANGE: dict[str, Callable[[Any], Any]] = {
    "approximate Gaussian": lambda s: torch.exp(-0.5 * s),
    "approximate softened 1 / r": lambda s: (s + 1e-4).rsqrt(),
}


def _squares(x: Tensor) -> le.LazyTensor:
    return le.ein(lambda i, j: (x[i] - x[j]).square().sum())


def _inputs(cloud: str, settings: Settings) -> tuple[Tensor, Tensor]:
    n = settings.scaled(POINTS)
    return CLOUDS[cloud](n), data.uniform((n,))[0]


def _error(job: Callable[[Any, Tensor], Any], x: Tensor, v: Tensor, result: Tensor) -> float:
    return row_error(result, len(x), lambda i: job((x[i].double() - x).square().sum(1), v.double()))


def _skipping(name: str, cloud: str, settings: Settings) -> Workload:
    job, (x, v) = JOBS[name], _inputs(cloud, settings)

    def call() -> Tensor:
        return le.lazify(job(_squares(x), v)).evaluate()

    def error(result: Tensor) -> float:
        return _error(lambda s, v: job(s, v) + 1, x, v, result + 1)  # The distances of a repeated point have no norm.

    return Workload({LAZYEIN: call, UNLOOKING: unlooking(call)}, error, 1e-5)


def _approximating(name: str, cloud: str, settings: Settings) -> Workload:
    profile, (x, v) = LONG_RANGE[name], _inputs(cloud, settings)
    contenders = {
        LAZYEIN: lambda: profile(_squares(x)).approximate(TOLERANCE) @ v,
        EXACT: lambda: profile(_squares(x)) @ v,
    }
    return Workload(contenders, partial(_error, lambda s, v: profile(s) @ v, x, v), TOLERANCE)


SUITE = Suite(
    "Hard data",
    f"{POINTS:,} points, not far past the size from which a product is approximated, so that a wasted look at the "
    f"data shows. {OUTLIERS} outliers lie 1e12 away.",
    tuple(
        Case(f"{cloud}, {name}", partial(build, name, cloud), QUICK_TIME, (NO_SLOWER,))
        for cloud in CLOUDS
        for build, names in ((_skipping, JOBS), (_approximating, LONG_RANGE))
        for name in names
    ),
)

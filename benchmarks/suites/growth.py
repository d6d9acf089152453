"""Time against the number of points, for three jobs that each have a specialist. `tools/plot_growth.py` draws it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import itemgetter

from torch import Tensor

from .. import data
from ..meters import ONE_RUN_TIME, QUICK_TIME
from ..model import LAZYEIN, Case, Meter, Reading, Settings, Suite, Workload, is_peer
from ..peers import KEOPS, keops_points
from . import far_field, skipping, spatial

SIZES = (1_000, 3_000, 10_000, 30_000, 100_000, 300_000, 1_000_000)
# KeOps visits every pair, so it stops here. So does the Gaussian process, whose larger sizes are in "Spatial data".
MAX_KEOPS_POINTS, MAX_GP_POINTS = 30_000, 100_000
# From this size a peer is timed once, since the smaller sizes have warmed it.
LONG_POINTS = 100_000


def _with_keops(work: Workload, n: int, call: Callable[[], Tensor]) -> Workload:
    return replace(work, contenders={**work.contenders, KEOPS: call}) if n <= MAX_KEOPS_POINTS else work


def _neighbours(n: int) -> Workload:
    (x,) = data.normal((n, 3))

    def by_keops() -> Tensor:
        a, b = keops_points(x, x)
        return a.sqdist(b).argKmin(skipping.K, dim=1)

    return _with_keops(skipping.nearest_workload(x), n, by_keops)


def _potentials(n: int) -> Workload:
    x, (v,) = far_field.cube(n), data.normal((n,))

    def by_keops() -> Tensor:
        a, b = keops_points(x, x)
        return (a.sqdist(b).rsqrt() @ v[:, None])[:, 0]  # Its rsqrt of 0 is 0.

    return _with_keops(far_field.potentials_workload(x, v, far_field.SINGLE), n, by_keops)


def _likelihood(n: int) -> Workload:
    x, y = spatial.drawn(n, 2)
    calls = {LAZYEIN: spatial.lazyein_step, spatial.GPBOOST: spatial.gpboost_likelihood}
    return Workload({name: partial(call, x, y) for name, call in calls.items()}, itemgetter("error"), 0.1 / n**0.5)


def _case(name: str, build: Callable[[int], Workload], n: int) -> Case:
    def read(workload: Callable[[], Workload], contender: str) -> Reading:
        return (ONE_RUN_TIME if is_peer(contender) and n >= LONG_POINTS else QUICK_TIME).read(workload, contender)

    def scaled(settings: Settings) -> Workload:
        return build(max(settings.scaled(n), 4 * spatial.NEIGHBOURS))

    return Case(f"{name}: {n:,} points", scaled, Meter(read, QUICK_TIME.show))


SUITE = Suite(
    "Growth",
    'The jobs are those of "Skipping", "Far field" and "Spatial data", with the same settings for each peer. '
    "The Gaussian process has uniform points, and its error is the standard error of the likelihood of a point.",
    (
        *(_case(f"{skipping.K} nearest neighbours in 3-D", _neighbours, n) for n in SIZES),
        *(_case("1 / r in 3-D, to 1e-4", _potentials, n) for n in SIZES),
        *(_case("A GP's likelihood in 2-D", _likelihood, n) for n in SIZES if n <= MAX_GP_POINTS),
    ),
)

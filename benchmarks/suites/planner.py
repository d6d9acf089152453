"""Whether the planner picks the right backend."""

from ..kernel_product import KernelProduct, forced
from ..kernels import GAUSSIAN
from ..meters import WARM_TIME
from ..model import Case, Speedup, Suite

BACKENDS = tuple(map(forced, ("llvm", "tiled", "dense")))


def _case(n: int) -> Case:
    return Case(
        f"Gaussian, d = 3, n = {n:,}",
        lambda _: KernelProduct.random(GAUSSIAN, n, 3).workload(*BACKENDS),
        WARM_TIME,
        (Speedup(1 / 1.5, BACKENDS),),
    )


SUITE = Suite(
    "Planner",
    'The default, `backend="auto"`, should take at most 1.5 times as long as the best forced backend.',
    tuple(map(_case, (300, 1000, 3000, 10_000))),
)

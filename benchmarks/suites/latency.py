"""What a call costs apart from its arithmetic."""

from dataclasses import replace

from ..kernel_product import KernelProduct, forced
from ..kernels import GAUSSIAN, MATERN52
from ..meters import FIRST_CALL_TIME, WARM_TIME
from ..model import Case, Settings, Speedup, Suite, Workload
from ..peers import KEOPS, keops


def _first_call(_: Settings) -> Workload:
    # Left to itself, the planner might avoid the compiler at this size.
    workload = KernelProduct.random(MATERN52, 4096, 3).workload(forced("llvm"), KEOPS)
    return replace(workload, preparations={KEOPS: keops})


def _small_call(_: Settings) -> Workload:
    return KernelProduct.random(GAUSSIAN, 64, 3).workload(KEOPS)


SUITE = Suite(
    "Latency",
    "A first call runs once, in a fresh process with no disk cache, after imports. Every call builds its formula.",
    (
        Case("First call, Matérn 5/2, n = 4,096", _first_call, FIRST_CALL_TIME, limit=0.5),
        Case("Warm call, Gaussian, n = 64", _small_call, WARM_TIME, (Speedup(1 / 2, (KEOPS,)),)),
    ),
)

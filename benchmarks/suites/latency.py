"""What a call costs apart from its arithmetic."""

import compileall
import subprocess
import sys
from collections.abc import Callable
from dataclasses import replace

import torch

import lazyein as le

from ..kernel_product import KernelProduct, forced
from ..kernels import GAUSSIAN, MATERN52
from ..meters import FIRST_CALL_TIME, WARM_TIME
from ..model import LAZYEIN, Case, Reading, Settings, Speedup, Suite, Workload
from ..peers import KEOPS, keops

DENSE, BY_CDIST = "dense torch", "dense torch, cdist"


def _first_call(_: Settings) -> Workload:
    # Left to itself, the planner might avoid the compiler at this size.
    workload = KernelProduct.random(MATERN52, 4096, 3).workload(forced("llvm"), KEOPS)
    return replace(workload, preparations={KEOPS: keops})


def _small_call(_: Settings) -> Workload:
    return KernelProduct.random(GAUSSIAN, 64, 3).workload(KEOPS)


def _jitted_call(_: Settings) -> Workload:
    product = KernelProduct.random(GAUSSIAN, 64, 3)
    x, y, v = product.x, product.y, product.v
    jitted = le.jit(lambda x, y, v: GAUSSIAN.lazy(x, y) @ v)
    contenders = {
        LAZYEIN: lambda: jitted(x, y, v),
        DENSE: lambda: torch.exp(-0.5 * ((x[:, None] - y) ** 2).sum(-1)) @ v,
        BY_CDIST: lambda: torch.cdist(x, y).square_().mul_(-0.5).exp_() @ v,
    }
    return Workload(contenders, product.error)


def _import_time(_: Callable[[], Workload], contender: str) -> Reading:
    """The least of several, each in a new process that has imported torch. Bytecode is cached, as after an install."""
    compileall.compile_dir(le.__path__[0], quiet=1)
    code = "import time, torch; start = time.perf_counter(); import lazyein; print(time.perf_counter() - start)"
    return Reading(min(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5)), 0.0)


def _nothing(_: Settings) -> Workload:
    return Workload({LAZYEIN: lambda: None}, lambda _: 0.0)


SUITE = Suite(
    "Latency",
    "A first call runs once, in a fresh process with no disk cache, after imports. Every call but the jitted one "
    "builds its formula.",
    (
        Case("First call, Matérn 5/2, n = 4,096", _first_call, FIRST_CALL_TIME, limit=0.5),
        Case("Warm call, Gaussian, n = 64", _small_call, WARM_TIME, (Speedup(1, (KEOPS,)),)),
        Case("Warm jitted call, Gaussian, n = 64", _jitted_call, WARM_TIME, (Speedup(1 / 1.5, (DENSE, BY_CDIST)),)),
        Case("import lazyein, after torch", _nothing, replace(WARM_TIME, read=_import_time), limit=0.2),
    ),
)

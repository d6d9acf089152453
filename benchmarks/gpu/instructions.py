"""Machine instructions for each pair in the inner loops of the GPU kernels. It needs Triton and no GPU.

    python -m benchmarks.gpu.instructions [--capability 80] [--only attention]

These are facts about compiled code, and no timings. Each case takes an exponential for each pair, so a kernel's inner
loop is its shortest that has one for every pair of a thread. Under a mask, that is the loop over the blocks inside it.
Every instruction counts as one, a tensor core's too. A case adds up its kernels, and shows the most that any needs.
"""

import argparse
import sys
import warnings
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import NamedTuple

import torch
import triton
from torch import Tensor

import lazyein as le

from . import yardsticks
from .compiled import Kernel, kernels_of, target

POINTS, TOKENS, HEADS, FEATURES = 1_000_000, 8192, 2, 64
# The architecture that the limits hold for.
LIMITED_CAPABILITY = 80


class Row(NamedTuple):
    name: str
    kernels: Callable[[int], list[Kernel]]  # from a compute capability
    limit: float | None = None


class Count(NamedTuple):
    instructions: float
    registers: int
    spilled_bytes: int
    shared_bytes: int


def _points() -> list[Tensor]:
    return [torch.zeros(POINTS, width) for width in (3, 3, 1)]


def _heads(needs_gradients: bool = False) -> list[Tensor]:
    return [torch.zeros(HEADS, TOKENS, FEATURES, dtype=torch.bfloat16, requires_grad=needs_gradients) for _ in "qkv"]


def _gaussian_product() -> Tensor:
    x, y, v = _points()
    return le.ein(lambda i, j: torch.exp(-0.5 * (x[i] - y[j]).square().sum())) @ v


def _attention(is_causal: bool = False) -> Tensor:
    q, k, v = _heads(torch.is_grad_enabled())

    def score(h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        scaled = torch.dot(q[h, i], k[h, j]) * FEATURES**-0.5
        return torch.where(i >= j, scaled, -torch.inf) if is_causal else scaled

    return le.ein(score).softmax(-1) @ v


def _matern_product() -> Tensor:
    """As in a GP's step: a lengthscale for each of 9 features, and the targets beside 16 probes."""
    kernels = import_module("gpytorch").kernels
    kernel = import_module("lazyein.gp").fuse(kernels.ScaleKernel(kernels.MaternKernel(1.5, ard_num_dims=9)))
    return kernel(torch.zeros(TOKENS, 9)).matrix @ torch.zeros(TOKENS, 17)


def _forward(compute: Callable[[], Tensor], capability: int) -> list[Kernel]:
    with torch.no_grad():
        return kernels_of(compute, capability)


def _backward(compute: Callable[[], Tensor], capability: int) -> list[Kernel]:
    results: list[Tensor] = []
    kernels_of(lambda: results.append(compute()), capability)
    return kernels_of(lambda: results[0].backward(torch.ones_like(results[0])), capability)


def _by_hand(prepare: Callable[[], yardsticks.Launch], capability: int) -> list[Kernel]:
    target(capability)
    launch = prepare()
    options = {**launch.options, "enable_fp_fusion": True}
    return [Kernel(launch.kernel.warmup(*launch.arguments, grid=launch.grid, **options), launch.pairs)]


ROWS = (
    Row("Gaussian product, d = 3", partial(_forward, _gaussian_product), 10),
    Row("Gaussian product, by hand", partial(_by_hand, lambda: yardsticks.gaussian_product(*_points()))),
    Row("bfloat16 attention", partial(_forward, _attention), 10),
    Row("bfloat16 attention, by hand", partial(_by_hand, lambda: yardsticks.attention(*_heads()))),
    Row("bfloat16 attention, backward", partial(_backward, _attention), 40),
    Row("Causal bfloat16 attention", partial(_forward, partial(_attention, is_causal=True)), 11),
    Row("Matérn product, d = 9, 17 columns", partial(_forward, _matern_product), 60),
    Row("Matérn product, backward", partial(_backward, _matern_product), 132),
)


def count(kernels: list[Kernel]) -> Count:
    """Of the kernels that have an exponential for each pair. A repair kernel returns at once unless it finds a NaN."""
    counts = [
        Count(each, *kernel.usage, kernel.binary.metadata.shared)
        for kernel in kernels
        if kernel.role == "main" and (each := kernel.instructions_a_pair())
    ]
    instructions, *needs = zip(*counts, strict=True)
    return Count(sum(instructions), *map(max, needs))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--capability", type=int, default=LIMITED_CAPABILITY, help="such as 90, for sm_90")
    parser.add_argument("--only", default="", help="the rows whose names contain this")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", module="gpytorch|linear_operator")
    print(f"Triton {triton.__version__}, sm_{arguments.capability}\n")
    print(
        "| Kernel | Instructions a pair | Limit | Registers | Spilled bytes | Shared KiB |\n|---|---|---|---|---|---|"
    )
    is_missed = False
    for row in (row for row in ROWS if arguments.only in row.name):
        found, verdict = count(row.kernels(arguments.capability)), ""
        if row.limit is not None and arguments.capability == LIMITED_CAPABILITY:
            is_met = found.instructions <= row.limit and not found.spilled_bytes
            is_missed, verdict = is_missed or not is_met, f"{row.limit}{'' if is_met else ', MISSED'}"
        needs = f"{found.registers} | {found.spilled_bytes} | {found.shared_bytes / 2**10:.0f}"
        print(f"| {row.name} | {found.instructions:.2f} | {verdict} | {needs} |", flush=True)
    return int(is_missed)


if __name__ == "__main__":
    sys.exit(main())

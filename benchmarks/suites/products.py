"""Kernel matrices times vectors."""

from collections.abc import Callable

import torch

from .. import data
from ..kernel_product import KernelProduct
from ..kernels import CAUCHY, GAUSSIAN, LOG_L1, MATERN52, WAVE, Kernel
from ..meters import WARM_TIME
from ..model import Case, Settings, Speedup, Suite
from ..peers import BLOCKED, COMPILED, COMPILED_BLOCKS, KEOPS

Inputs = Callable[[Settings], KernelProduct]


def _random(kernel: Kernel, d: int, lengthscale: float = 1.0, dtype: torch.dtype = torch.float32) -> Inputs:
    return lambda settings: KernelProduct.random(kernel, settings.size, d, lengthscale, dtype)


def _protein(settings: Settings) -> KernelProduct:
    return KernelProduct.symmetric(MATERN52, data.protein(settings.data, settings.size), columns=11)


def _case(name: str, inputs: Inputs, over_keops: float, over_others: float, compiled: str = COMPILED) -> Case:
    others = (compiled, BLOCKED)
    speedups = (Speedup(over_keops, (KEOPS,)), Speedup(over_others, others))
    return Case(
        name,
        lambda settings: inputs(settings).workload(KEOPS, *others),
        WARM_TIME,
        speedups,
        multiply_adds=lambda settings: inputs(settings).multiply_adds,
    )


SUITE = Suite(
    "Products",
    "`K @ v` with one column unless stated, the formula built inside the timed call. r is the Euclidean distance. "
    "torch.compile reads transposed inputs; blocked torch expands r² into a matrix product and works in place.",
    (
        _case("Gaussian, d = 3", _random(GAUSSIAN, 3), 16, 3),
        _case("Matérn 5/2, protein, d = 9, 11 columns", _protein, 14, 5, COMPILED_BLOCKS),
        # With a lengthscale of √d, entries are near 1/e.
        _case("Gaussian, d = 64", _random(GAUSSIAN, 64, lengthscale=8), 10, 1.5, COMPILED_BLOCKS),
        _case("Gaussian, d = 3, float64", _random(GAUSSIAN, 3, dtype=torch.float64), 4, 1.3),
        _case("Cauchy 1 / (1 + r²), d = 2", _random(CAUCHY, 2), 7, 2),
        _case("Wave cos(2r) / (1 + r), d = 3", _random(WAVE, 3), 7, 2),
        _case("log(1 + L1 distance), d = 5", _random(LOG_L1, 5), 7, 2),
    ),
)

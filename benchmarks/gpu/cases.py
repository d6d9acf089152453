"""The GPU's workloads and targets."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from importlib import import_module

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import lazyein as le

from .. import data
from ..accuracy import row_error
from ..kernel_product import KernelProduct
from ..kernels import GAUSSIAN
from ..model import LAZYEIN, Case, Meter, Reading, Settings, Speedup, Suite, Workload
from ..peers import BLOCKED, COMPILED, KEOPS, compiled, distance_factors

LARGE, SMALL = 1_000_000, 1000
HEADS, TOKENS, FEATURES = 16, 8192, 64
# bfloat16 has 8 bits, and a score is rounded to it twice.
BFLOAT16_ERROR = 1e-2
# Blocks of 1 GiB, so that launches are a negligible part of blocked torch's time.
BLOCK_ENTRIES = 2**28
# The card's limit counts three subtractions, three multiply-adds, and four more for the exponential and the sum.
INSTRUCTIONS_PER_PAIR = 10
# Calls repeat until they have taken this long.
SECONDS = 0.5

DENSE, FLEX, SDPA = "dense torch", "compiled flex_attention", "scaled_dot_product_attention"


def _wait() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def _warm_time(build: Callable[[], Workload], contender: str) -> Reading:
    workload = build()
    call = workload.prepare(contender)
    error = workload.error(call())
    times: list[float] = []
    while sum(times) < SECONDS:
        _wait()
        start = time.perf_counter()
        call()
        _wait()
        times.append(time.perf_counter() - start)
    return Reading(min(times), error)


WARM_TIME = Meter(_warm_time, lambda seconds: f"{seconds * 1e3:.4g} ms")


def _points(n: int, device: torch.device) -> KernelProduct:
    return KernelProduct(GAUSSIAN, *(tensor.to(device) for tensor in data.normal((n, 3), (n, 3), (n, 1))))


def _large_product(device: torch.device, settings: Settings) -> Workload:
    product = _points(settings.scaled(LARGE), device)

    def blocked() -> Tensor:
        left, right = distance_factors(product.x, product.y)
        blocks = left.split(max(1, BLOCK_ENTRIES // len(product.y)))
        return torch.cat([GAUSSIAN.profile_in_place(rows @ right) @ product.v for rows in blocks])

    workload = product.workload(COMPILED, KEOPS)
    return replace(workload, contenders={**workload.contenders, BLOCKED: blocked})


def _small_product(device: torch.device, settings: Settings) -> Workload:
    product = _points(SMALL, device)
    workload = product.workload()
    dense = {DENSE: lambda: GAUSSIAN(product.x[:, None], product.y) @ product.v}
    return replace(workload, contenders={**workload.contenders, **dense})


def _attention(is_causal: bool, device: torch.device, settings: Settings) -> Workload:
    n, scale = settings.scaled(TOKENS), FEATURES**-0.5
    q, k, v = (tensor.to(device, torch.bfloat16) for tensor in data.normal(*[(HEADS, n, FEATURES)] * 3))

    def score(h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        scaled = torch.dot(q[h, i], k[h, j]) * scale
        return torch.where(i >= j, scaled, -torch.inf) if is_causal else scaled

    @cache
    def flex() -> Callable[..., Tensor]:
        module = import_module("torch.nn.attention.flex_attention")
        mask = module.create_block_mask(lambda _b, _h, i, j: i >= j, None, None, n, n, device) if is_causal else None
        return partial(compiled(module.flex_attention), block_mask=mask)

    def exact(i: int) -> Tensor:
        keys = slice(i + 1 if is_causal else n)
        return ((q[:, i, None].double() @ k[:, keys].double().mT * scale).softmax(-1) @ v[:, keys].double())[:, 0]

    def excess_error(result: Tensor) -> float:
        return max(row_error(result.transpose(0, 1), n, exact) - BFLOAT16_ERROR, 0.0)  # in this order, NaN stays

    contenders = {
        LAZYEIN: lambda: le.ein(score).softmax(-1) @ v,
        FLEX: lambda: flex()(q[None], k[None], v[None])[0],
        SDPA: lambda: scaled_dot_product_attention(q[None], k[None], v[None], is_causal=is_causal)[0],
    }
    return Workload(contenders, excess_error)


def _seconds_at_the_limit(device: torch.device) -> float:
    """For the large product, if every float32 unit took one instruction in every cycle."""
    card = torch.cuda.get_device_properties(device)
    utilities = import_module("triton").runtime.driver.active.utils
    kilohertz = utilities.get_device_properties(torch.cuda.current_device())["sm_clock_rate"]
    units = card.multi_processor_count * (64 if (card.major, card.minor) == (8, 0) else 128)
    return LARGE**2 * INSTRUCTIONS_PER_PAIR / (units * kilohertz * 1e3)


def suite(device: torch.device) -> Suite:
    limit = 2 * _seconds_at_the_limit(device) if device.type == "cuda" else None
    against_peers = (Speedup(10, (BLOCKED,)), Speedup(1.5, (COMPILED,)), Speedup(1.5, (KEOPS,)))
    against_flex = (Speedup(0.8, (FLEX,)),)
    return Suite(
        "GPU",
        "Gaussian products have d = 3, and lazyein's own target is half of the card's arithmetic limit. Attention is "
        f"{HEADS} heads × {TOKENS:,} tokens × {FEATURES} features in bfloat16, and its error is what exceeds "
        f"{BFLOAT16_ERROR}. Times are the best warm call, Python included. Ratio is a row's time over lazyein's.",
        (
            Case(f"Gaussian, n = {LARGE:,}", partial(_large_product, device), WARM_TIME, against_peers, limit),
            Case(f"Gaussian, n = {SMALL:,}", partial(_small_product, device), WARM_TIME, (Speedup(1 / 1.3, (DENSE,)),)),
            Case("Attention", partial(_attention, False, device), WARM_TIME, against_flex),
            Case("Causal attention", partial(_attention, True, device), WARM_TIME, against_flex),
        ),
    )

"""Kernel products and attention: the workloads that have targets."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from importlib import import_module

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import lazyein as le

from .. import data
from ..accuracy import relative_error, worst
from ..kernel_product import KernelProduct
from ..kernels import GAUSSIAN
from ..model import LAZYEIN, Case, Settings, Speedup, Suite, Workload
from ..peers import BLOCKED, COMPILED, KEOPS, compiled, distance_factors
from .timing import WARM_TIME

LARGE, SMALL = 1_000_000, 1000
HEADS, TOKENS, FEATURES = 16, 8192, 64
# bfloat16 has 8 bits, and a score is rounded to it twice.
BFLOAT16_ERROR = 1e-2
# Blocks of 1 GiB, so that launches are a negligible part of blocked torch's time.
BLOCK_ENTRIES = 2**28
# The card's limit counts three subtractions, three multiply-adds, and four more for the exponential and the sum.
INSTRUCTIONS_PER_PAIR = 10

DENSE, FLEX, SDPA = "dense torch", "compiled flex_attention", "scaled_dot_product_attention"
LEGEND = "Times are the best warm call, Python included. Ratio is a row's time over lazyein's."


def _points(n: int, device: torch.device) -> KernelProduct:
    return KernelProduct(GAUSSIAN, *(tensor.to(device) for tensor in data.normal((n, 3), (n, 3), (n, 1))))


def _large_product(peer: str, device: torch.device, settings: Settings) -> Workload:
    product = _points(settings.scaled(LARGE), device)

    def blocked() -> Tensor:
        left, right = distance_factors(product.x, product.y)
        blocks = left.split(max(1, BLOCK_ENTRIES // len(product.y)))
        return torch.cat([GAUSSIAN.profile_in_place(rows @ right) @ product.v for rows in blocks])

    if peer != BLOCKED:
        return product.workload(peer)
    return replace(product.workload(), contenders={LAZYEIN: product.lazyein, BLOCKED: blocked})


def _small_product(device: torch.device, settings: Settings) -> Workload:
    product = _points(min(SMALL, settings.scaled(LARGE)), device)
    workload = product.workload()
    dense = {DENSE: lambda: GAUSSIAN(product.x[:, None], product.y) @ product.v}
    return replace(workload, contenders={**workload.contenders, **dense})


def _attention(peer: str, is_causal: bool, with_backward: bool, device: torch.device, settings: Settings) -> Workload:
    n, scale = max(settings.scaled(TOKENS), 16), FEATURES**-0.5
    *inputs, cotangent = (tensor.to(device, torch.bfloat16) for tensor in data.normal(*[(HEADS, n, FEATURES)] * 4))
    q, k, v = (tensor.requires_grad_(with_backward) for tensor in inputs)

    def score(h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        scaled = torch.dot(q[h, i], k[h, j]) * scale
        return torch.where(i >= j, scaled, -torch.inf) if is_causal else scaled

    @cache
    def flex() -> Callable[..., Tensor]:
        module = import_module("torch.nn.attention.flex_attention")
        mask = module.create_block_mask(lambda _b, _h, i, j: i >= j, None, None, n, n, device) if is_causal else None
        return partial(compiled(module.flex_attention), block_mask=mask)

    def results(output: Tensor, leaves: Sequence[Tensor], weights: Tensor) -> list[Tensor]:
        return [output, *(torch.autograd.grad(output, leaves, weights) if with_backward else ())]

    def excess_error(found: Sequence[Tensor]) -> float:
        """On the last head."""
        a, b, c = leaves = [tensor[-1].detach().double().requires_grad_() for tensor in inputs]
        is_hidden = torch.full((n, n), is_causal, device=device).triu(1)
        output = (a @ b.T * scale).masked_fill(is_hidden, -torch.inf).softmax(-1) @ c
        pairs = zip(found, results(output, leaves, cotangent[-1].double()), strict=True)
        error = worst(relative_error(each[-1], exact.detach()) for each, exact in pairs)
        return max(error - BFLOAT16_ERROR, 0.0)  # in this order, NaN stays

    forward = {
        LAZYEIN: lambda: le.ein(score).softmax(-1) @ v,
        FLEX: lambda: flex()(q[None], k[None], v[None])[0],
        SDPA: lambda: scaled_dot_product_attention(q[None], k[None], v[None], is_causal=is_causal)[0],
    }
    contenders = {name: lambda name=name: results(forward[name](), inputs, cotangent) for name in (LAZYEIN, peer)}
    return Workload(contenders, excess_error)


def _seconds_at_half_the_limit(device: torch.device) -> float | None:
    """For the large product, if every float32 unit took one instruction in every other cycle."""
    with suppress(Exception):  # Without the clock's rate, only this target is lost.
        card = torch.cuda.get_device_properties(device)
        utilities = import_module("triton").runtime.driver.active.utils
        kilohertz = utilities.get_device_properties(device.index)["sm_clock_rate"]
        units = card.multi_processor_count * (64 if (card.major, card.minor) == (8, 0) else 128)
        return 2 * LARGE**2 * INSTRUCTIONS_PER_PAIR / (units * kilohertz * 1e3)
    return None


def _product_case(peer: str, factor: float, device: torch.device) -> Case:
    return Case(
        f"Gaussian, n = {LARGE:,}", partial(_large_product, peer, device), WARM_TIME, (Speedup(factor, (peer,)),)
    )


def _attention_cases(peer: str, with_backward: bool, factor: float | None, device: torch.device) -> list[Case]:
    suffix, targets = " and its backward pass" * with_backward, () if factor is None else (Speedup(factor, (peer,)),)
    return [
        Case(name + suffix, partial(_attention, peer, is_causal, with_backward, device), WARM_TIME, targets)
        for name, is_causal in (("Attention", False), ("Causal attention", True))
    ]


def products(device: torch.device) -> Suite:
    small = Case(f"Gaussian, n = {SMALL:,}", partial(_small_product, device), WARM_TIME, (Speedup(1 / 1.3, (DENSE,)),))
    return Suite(
        "Products",
        f"Points have 3 dimensions. lazyein's own target is half of the card's arithmetic limit. {LEGEND}",
        (small, replace(_product_case(KEOPS, 2, device), limit=_seconds_at_half_the_limit(device))),
    )


def attention(device: torch.device) -> Suite:
    return Suite(
        "Attention",
        f"{HEADS} heads × {TOKENS:,} tokens × {FEATURES} features in bfloat16. The error is what exceeds "
        f"{BFLOAT16_ERROR}, in the result or in any gradient.",
        (*_attention_cases(SDPA, False, None, device), *_attention_cases(SDPA, True, 0.8, device)),
    )


def against_compilers(device: torch.device) -> Suite:
    return Suite(
        "Slow peers",
        "The same workloads, beside the peers that take long to compile or to run.",
        (
            _product_case(COMPILED, 1.5, device),
            *_attention_cases(FLEX, False, 0.8, device),
            _product_case(BLOCKED, 10, device),
        ),
    )

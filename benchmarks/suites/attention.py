"""Attention: unmasked, in a causal window, and in that window with a learned bias."""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import lazyein as le

from .. import data
from ..accuracy import relative_error, row_error, worst
from ..meters import PEAK_MEMORY, WARM_TIME
from ..model import LAZYEIN, Case, Settings, Speedup, Suite, Workload
from ..peers import compiled

HEADS, TOKENS, FEATURES, WINDOW = 2, 8192, 64, 256
SCALE = FEATURES**-0.5
TOLERANCE = 1e-5

SDPA = "scaled_dot_product_attention"
FLEX = "compiled flex_attention"
DENSE = "dense torch"


def _inputs(settings: Settings) -> list[Tensor]:
    """Queries, keys, values, weights for a loss, and a bias."""
    return data.normal(*[(HEADS, settings.scaled(TOKENS), FEATURES)] * 4, (WINDOW,))


def _in_window(i: Tensor, j: Tensor) -> Tensor:
    return (i >= j) & (i - j < WINDOW)


def _window_mask(rows: Tensor, columns: Tensor) -> Tensor:
    return _in_window(rows[:, None], columns)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    return scaled_dot_product_attention(q[None], k[None], v[None], mask)[0]  # Its flash path needs four axes.


def _error(q: Tensor, k: Tensor, v: Tensor, keys: Callable[[int], slice], result: Tensor) -> float:
    """For attention in which query `i` sees `keys(i)`."""
    q, k, v = q.double(), k.double(), v.double()

    def exact(i: int) -> Tensor:
        return ((q[:, i, None] @ k[:, keys(i)].mT * SCALE).softmax(-1) @ v[:, keys(i)])[:, 0]

    return row_error(result.transpose(0, 1), q.shape[1], exact)


def _unmasked(settings: Settings) -> Workload:
    q, k, v, *_ = _inputs(settings)
    contenders = {
        LAZYEIN: lambda: le.ein(lambda h, i, j: torch.dot(q[h, i], k[h, j]) * SCALE).softmax(-1) @ v,
        SDPA: partial(_sdpa, q, k, v),
    }
    return Workload(contenders, partial(_error, q, k, v, lambda _: slice(None)), TOLERANCE)


def _windowed(settings: Settings) -> Workload:
    q, k, v, *_ = _inputs(settings)
    n = q.shape[1]

    def score(h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return torch.where(_in_window(i, j), torch.dot(q[h, i], k[h, j]) * SCALE, -torch.inf)

    @cache
    def additive_mask() -> Tensor:  # A boolean mask would be converted to this on every call.
        return torch.where(_window_mask(torch.arange(n), torch.arange(n)), 0.0, -torch.inf)

    @cache
    def flex() -> Callable[..., Tensor]:
        module = import_module("torch.nn.attention.flex_attention")
        mask = module.create_block_mask(lambda _batch, _head, i, j: _in_window(i, j), None, None, n, n, device="cpu")
        return partial(compiled(module.flex_attention), block_mask=mask)

    contenders = {
        LAZYEIN: lambda: le.ein(score).softmax(-1) @ v,
        SDPA: lambda: _sdpa(q, k, v, additive_mask()),
        FLEX: lambda: flex()(q[None], k[None], v[None])[0],
    }
    return Workload(contenders, partial(_error, q, k, v, lambda i: slice(max(0, i - WINDOW + 1), i + 1)), TOLERANCE)


def _biased_lazyein(q: Tensor, k: Tensor, v: Tensor, b: Tensor) -> Tensor:
    def score(h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return torch.where(_in_window(i, j), torch.dot(q[h, i], k[h, j]) * SCALE + b[i - j], -torch.inf)

    return le.ein(score).softmax(-1) @ v


def _biased_dense(q: Tensor, k: Tensor, v: Tensor, b: Tensor) -> Tensor:
    """The bias matrix is windows of one padded vector, which is far cheaper than a gather, but reverses the keys."""
    n = q.shape[1]
    by_offset = torch.nn.functional.pad(b[:n], (n - 1, max(0, n - WINDOW)), value=-torch.inf)
    return torch.baddbmm(by_offset.unfold(0, n, 1), q, k.flip(1).mT, alpha=SCALE).softmax(-1) @ v.flip(1)


def _biased_exact(q: Tensor, k: Tensor, v: Tensor, b: Tensor) -> Tensor:
    """The oracle: each block of queries against the keys within its reach."""
    blocks = []
    for i in torch.arange(q.shape[1]).split(WINDOW):
        j = torch.arange(max(0, int(i[0]) - WINDOW), int(i[-1]) + 1)
        scores = q[:, i] @ k[:, j].mT * SCALE + b[(i[:, None] - j) % WINDOW]
        blocks.append(scores.where(_window_mask(i, j), -torch.inf).softmax(-1) @ v[:, j])
    return torch.cat(blocks, 1)


def _biased(settings: Settings) -> Workload:
    q, k, v, weights, b = _inputs(settings)

    def differentiate(attend: Callable[..., Tensor], dtype: torch.dtype = torch.float32) -> tuple[Tensor, ...]:
        leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in (q, k, v, b)]
        output = attend(*leaves)
        return output.detach(), *torch.autograd.grad((weights * output).sum(), leaves)

    def error(result: tuple[Tensor, ...]) -> float:
        return worst(map(relative_error, result, differentiate(_biased_exact, torch.float64)))

    contenders = {LAZYEIN: partial(differentiate, _biased_lazyein), DENSE: partial(differentiate, _biased_dense)}
    return Workload(contenders, error, TOLERANCE)


def _multiply_adds(window: int, per_pair: int, settings: Settings) -> float:
    n = settings.scaled(TOKENS)
    return HEADS * n * min(n, window or n) * per_pair


# A score, its exponential and its share of the values. The backward pass finds the first two again, then a weight, and
# adds into q, k and v.
FORWARD, BACKWARD = 2 * FEATURES + 6, 5 * FEATURES + 6

SUITE = Suite(
    "Attention",
    f"{HEADS} heads × {TOKENS:,} tokens × {FEATURES} features. Peers' masks are built before timing. With the bias "
    "`b[i - j]`, the error is the worst over the whole output and the gradients to q, k, v and b.",
    (
        Case(
            "No mask", _unmasked, WARM_TIME, (Speedup(0.7, (SDPA,)),), multiply_adds=partial(_multiply_adds, 0, FORWARD)
        ),
        Case(
            f"Causal window of {WINDOW}",
            _windowed,
            WARM_TIME,
            (Speedup(6, (SDPA,)), Speedup(1, (FLEX,))),
            multiply_adds=partial(_multiply_adds, WINDOW, FORWARD),
        ),
        Case(
            "Window with bias, forward and backward",
            _biased,
            WARM_TIME,
            (Speedup(5, (DENSE,)),),
            multiply_adds=partial(_multiply_adds, WINDOW, FORWARD + BACKWARD),
        ),
        Case("Window with bias, memory added", _biased, PEAK_MEMORY, limit=100e6),
    ),
)

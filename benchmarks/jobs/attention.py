"""Attention."""

import math

import torch
import torch.nn.functional as F

import lazyein as le

from .job import Draw, Spellings, job


def _heads(draw: Draw, n: int, d: int = 64) -> list[torch.Tensor]:
    return [draw.normal(4, n, d) for _ in range(3)]


@job("Attention")
def _(draw: Draw) -> Spellings:
    q, k, v = _heads(draw, draw.size(2048))

    def by_quotient() -> le.LazyTensor:
        weights = le.ein(lambda h, i, j: torch.exp((q[h, i] * k[h, j]).sum() / 8))
        return (weights @ le.lazify(v)) / weights.sum(-1, keepdim=True)

    def by_einsum() -> le.LazyTensor:
        weights = F.softmax(torch.einsum("hid,hjd->hij", le.lazify(q), le.lazify(k)) / 8, -1)
        return torch.einsum("hij,hjd->hid", weights, v)

    return Spellings(
        lambda: F.scaled_dot_product_attention(q[None], k[None], v[None])[0],
        {
            "index function": lambda: le.ein(lambda h, i, j: q[h, i] @ k[h, j] / 8).softmax(-1) @ v,
            "products": lambda: (le.lazify(q) @ le.lazify(k).mT / 8).softmax(-1) @ v,
            "einsum": by_einsum,
            "quotient": by_quotient,
        },
    )


@job("Causal attention, with backward")
def _(draw: Draw) -> Spellings:
    n = draw.size(2048)
    q, k, v = map(draw.learned, _heads(draw, n))

    def scores() -> le.LazyTensor:
        return le.lazify(q) @ le.lazify(k).mT / 8

    def by_where(h: torch.Tensor, i: torch.Tensor, j: torch.Tensor) -> torch.Tensor:
        return torch.where(i >= j, q[h, i] @ k[h, j] / 8, -math.inf)

    future = le.ein(lambda i, j: j > i, shape=(n, n))
    penalty = le.ein(lambda i, j: torch.where(j > i, -math.inf, 0.0), shape=(n, n))
    return Spellings(
        lambda: F.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True)[0],
        {
            "where": lambda: le.ein(by_where).softmax(-1) @ v,
            "masked_fill": lambda: scores().masked_fill(future, -math.inf).softmax(-1) @ v,
            "added mask": lambda: (scores() + penalty).softmax(-1) @ v,
        },
    )


@job("Attention with a linear bias")
def _(draw: Draw) -> Spellings:
    n = draw.size(2048)
    (q, k, v), slopes, places = _heads(draw, n, 32), draw.uniform(4, scale=0.01), torch.arange(n)

    def by_table() -> torch.Tensor:
        table = -slopes[:, None] * places
        return le.ein(lambda h, i, j: q[h, i] @ k[h, j] / 6 + table[h, (i - j).abs()]).softmax(-1) @ v

    def plain() -> torch.Tensor:
        bias = -slopes[:, None, None] * (places[:, None] - places).abs()
        return F.scaled_dot_product_attention(q[None], k[None], v[None], bias[None], scale=1 / 6)[0]

    def by_positions() -> torch.Tensor:
        bias = slopes[:, None, None] * (le.lazify(places)[:, None] - places).abs()
        return (le.lazify(q) @ le.lazify(k).mT / 6 - bias).softmax(-1) @ v

    return Spellings(
        plain,
        {
            "indices": lambda: le.ein(lambda h, i, j: q[h, i] @ k[h, j] / 6 - slopes[h] * abs(i - j)).softmax(-1) @ v,
            "positions": by_positions,
            "table": by_table,
        },
    )


@job("Additive attention")
def _(draw: Draw) -> Spellings:
    n = draw.size(1024)
    q, k, v, w = draw.normal(n, 32), draw.normal(n, 32), draw.normal(n, 32), draw.normal(32, scale=0.3)
    A, B = draw.normal(32, 32, scale=0.2), draw.normal(32, 32, scale=0.2)
    joined = torch.cat([A, B], 1)
    return Spellings(
        lambda r: (torch.tanh((q[r] @ A.T)[:, None] + k @ B.T) @ w).softmax(-1) @ v,
        {
            "index function": lambda: le.ein(lambda i, j: w @ torch.tanh(A @ q[i] + B @ k[j])).softmax(-1) @ v,
            "broadcasting": lambda: (torch.tanh(le.lazify(q @ A.T)[:, None] + k @ B.T) * w).sum(-1).softmax(-1) @ v,
            "concatenated": lambda: (
                le.ein(lambda i, j: w @ torch.tanh(joined @ torch.cat([q[i], k[j]]))).softmax(-1) @ v
            ),
        },
        n,
    )


@job("Graph attention")
def _(draw: Draw) -> Spellings:
    n = draw.size(4096)
    h, a, edges = draw.normal(n, 16), draw.normal(32, scale=0.3), draw.uniform(n, n) < 0.3

    def by_concatenation(i: torch.Tensor, j: torch.Tensor) -> torch.Tensor:
        return torch.where(edges[i, j], F.leaky_relu(a @ torch.cat([h[i], h[j]]), 0.2), -math.inf)

    def attend(sources, edges):
        return F.leaky_relu(sources[:, None] + h @ a[16:], 0.2).masked_fill(~edges, -math.inf).softmax(-1) @ h

    return Spellings(
        lambda r: attend(h[r] @ a[:16], edges[r]),
        {
            "concatenated": lambda: le.ein(by_concatenation).softmax(-1) @ h,
            "broadcasting": lambda: attend(le.lazify(h @ a[:16]), le.lazify(edges)),
        },
        n,
    )

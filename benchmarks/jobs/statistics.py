"""Statistics over pairs."""

import torch

import lazyein as le

from .job import Draw, Spellings, by_formula, job, squared_distances


@job("Kendall's rank correlation")
def _(draw: Draw) -> Spellings:
    n = draw.size(8192)
    a = draw.normal(n)
    b = a + draw.normal(n)

    def agreement() -> le.LazyTensor:
        return le.ein(lambda i, j: torch.sign(a[i] - a[j]) * torch.sign(b[i] - b[j]))

    def by_comparisons(i: torch.Tensor, j: torch.Tensor) -> torch.Tensor:
        product = (a[i] - a[j]) * (b[i] - b[j])
        return (product > 0).int() - (product < 0).int()

    return Spellings(
        lambda: sum(((a[r, None] - a) * (b[r, None] - b)).sign_().sum() for r in torch.arange(n).split(64)),
        {
            "signs": lambda: agreement().sum(),
            "triangle": lambda: 2 * agreement().triu(1).sum(),
            "comparisons": lambda: le.ein(by_comparisons).sum(),
        },
    )


@job("Independence criterion", tolerance=1e-3)
def _(draw: Draw) -> Spellings:
    n = draw.size(4096)
    x = draw.normal(n, 3)
    y = x + draw.normal(n, 3)

    def kernels(squares) -> list:
        return [torch.exp(-squares(points, points) / 2) for points in (x, y)]

    def by_centring(K, L):
        return ((K - K.mean(0) - K.mean(1, keepdim=True) + K.mean()) * L).mean()

    def by_moments(K, L):
        return (K * L).mean() + K.mean() * L.mean() - 2 * (K.mean(1) * L.mean(1)).mean()

    return Spellings(
        lambda: by_moments(*kernels(squared_distances)),
        {"centring": lambda: by_centring(*kernels(by_formula)), "moments": lambda: by_moments(*kernels(by_formula))},
    )


@job("Likelihood of a Hawkes process, with backward", tolerance=1e-3)
def _(draw: Draw) -> Spellings:
    n = draw.size(8192)
    t, power = draw.uniform(n, scale=100).sort().values, draw.learned(1 + draw.uniform(1))

    def plain(r: slice) -> torch.Tensor:
        lags = t[r, None] - t
        return (1 + (torch.exp(-power * lags.relu().log1p()) * (lags > 0)).sum(1)).log()

    def excited(is_earlier) -> le.LazyTensor:
        return le.ein(lambda i, j: torch.where(is_earlier(i, j), (1 + t[i] - t[j]) ** -power[0], 0))

    return Spellings(
        plain,
        {
            "by time": lambda: excited(lambda i, j: t[j] < t[i]).sum(1).log1p(),
            "by index": lambda: excited(lambda i, j: (j < i) & (t[j] != t[i])).sum(1).log1p(),
        },
        n,
    )


@job("Soft histogram, with backward", tolerance=1e-3)
def _(draw: Draw) -> Spellings:
    values = draw.learned(draw.normal(draw.size(200_000)))
    centres, weights = torch.linspace(-3, 3, 128).to(draw.dtype), draw.normal(128)
    return Spellings(
        lambda r: torch.exp(-((centres[r, None] - values) ** 2)).sum(1) * weights[r],
        {
            "bins first": lambda: le.ein(lambda b, i: torch.exp(-((centres[b] - values[i]) ** 2))).sum(1) * weights,
            "values first": lambda: torch.exp(-((le.lazify(values)[:, None] - centres) ** 2)).sum(0) * weights,
            "a row for each value": lambda: le.ein(lambda i: weights * torch.exp(-(values[i] - centres).square())).sum(
                0
            ),
        },
        128,
    )


@job("Shortest paths of two steps")
def _(draw: Draw) -> Spellings:
    n = draw.size(512)
    W = draw.uniform(n, n)
    return Spellings(
        lambda: torch.stack([(row[:, None] + W).amin(0) for row in W]),
        {
            "three indices": lambda: le.ein(lambda i, j, k: W[i, k] + W[k, j]).amin(2),
            "row and column": lambda: le.ein(lambda i, j: (W[i] + W[:, j]).min()),
            "broadcasting": lambda: (le.lazify(W)[:, :, None] + W).amin(1),
        },
    )


@job("Nearest code by Hamming distance")
def _(draw: Draw) -> Spellings:
    n = draw.size(4096)
    a, b = draw.normal(n, 64) > 0, draw.normal(n, 64) > 0

    def plain(r: slice) -> torch.Tensor:
        return (64 - ((2 * a[r].float() - 1) @ (2 * b.float() - 1).T).amax(1)) / 2

    return Spellings(
        plain,
        {
            "comparison": lambda: le.ein(lambda i, j: (a[i] != b[j]).sum()).amin(1),
            "xor": lambda: (le.lazify(a)[:, None] ^ b).count_nonzero(-1).amin(1),
            "cdist": lambda: torch.cdist(le.lazify(a.float()), b.float(), p=1).amin(1),
        },
        n,
    )

"""Optimal transport, and other distances between samples."""

import torch

import lazyein as le

from .job import Draw, Spellings, by_broadcasting, by_formula, job, squared_distances

EPSILON = 0.5


@job("Sinkhorn update, in logarithms")
def _(draw: Draw) -> Spellings:
    n = draw.size(8192)
    x, y, g = draw.normal(n, 3), draw.normal(n, 3), draw.normal(n)
    costs = {
        "index function": lambda: by_formula(x, y),
        "broadcasting": lambda: by_broadcasting(x, y),
        "cdist": lambda: torch.cdist(le.lazify(x), y) ** 2,
        "expanded": lambda: le.ein(lambda i, j: x[i] @ x[i] + y[j] @ y[j] - 2 * x[i] @ y[j]),
    }
    return Spellings(
        lambda r: ((g - squared_distances(x[r], y)) / EPSILON).logsumexp(1),
        {name: lambda cost=cost: ((g - cost()) / EPSILON).logsumexp(1) for name, cost in costs.items()},
        n,
    )


@job("Sinkhorn update, by scaling")
def _(draw: Draw) -> Spellings:
    n = draw.size(8192)
    x, y, u = draw.normal(n, 3), draw.normal(n, 3), draw.uniform(n)

    def kernel() -> le.LazyTensor:
        return torch.exp(-by_formula(x, y) / EPSILON)

    return Spellings(
        lambda r: torch.exp(-squared_distances(y[r], x) / EPSILON) @ u,
        {
            "transpose": lambda: kernel().T @ u,
            "vector on the left": lambda: u @ kernel(),
            "sum": lambda: (kernel() * u[:, None]).sum(0),
            "einsum": lambda: torch.einsum("ij,i->j", kernel(), u),
        },
        n,
    )


@job("Sinkhorn update, on a stored cost matrix")
def _(draw: Draw) -> Spellings:
    n = draw.size(6000)
    C, g = draw.uniform(n, n), draw.normal(n)
    transposed = C.T.contiguous()
    return Spellings(
        lambda r: ((g - C[r]) / EPSILON).logsumexp(1),
        {
            "index function": lambda: le.ein(lambda i, j: (g[j] - C[i, j]) / EPSILON).logsumexp(1),
            "operations": lambda: ((g - le.lazify(C)) / EPSILON).logsumexp(1),
            "by columns": lambda: ((g[:, None] - le.lazify(transposed)) / EPSILON).logsumexp(0),
            "transposed view": lambda: ((g[:, None] - le.lazify(C.T)) / EPSILON).logsumexp(0),
        },
        n,
    )


@job("Barycentric map")
def _(draw: Draw) -> Spellings:
    n = draw.size(8192)
    x, y, g = draw.normal(n, 3), draw.normal(n, 3), draw.normal(n)

    def scores() -> le.LazyTensor:
        return g - by_formula(x, y)

    def normalised(K: le.LazyTensor) -> le.LazyTensor:
        return K / K.sum(1, keepdim=True)

    return Spellings(
        lambda r: (g - squared_distances(x[r], y)).softmax(1) @ y,
        {
            "softmax": lambda: scores().softmax(1) @ y,
            "log_softmax": lambda: scores().log_softmax(1).exp() @ y,
            "normalised rows": lambda: normalised(scores().exp()) @ y,
            "broadcasting": lambda: (scores().softmax(1)[:, :, None] * y).sum(1),
        },
        n,
    )


@job("Cost of a transport plan, with backward")
def _(draw: Draw) -> Spellings:
    n = draw.size(4096)
    x, y, f, g = draw.learned(draw.normal(n, 3)), draw.normal(n, 3), draw.normal(n), draw.normal(n)

    def paid(C: le.LazyTensor, f: torch.Tensor = f) -> le.LazyTensor:
        return (torch.exp(-C / EPSILON + f[:, None] + g) * C).sum(1)

    def entry(i: torch.Tensor, j: torch.Tensor) -> torch.Tensor:
        cost = torch.dist(x[i], y[j]) ** 2
        return cost * torch.exp(f[i]) * torch.exp(g[j]) * torch.exp(-cost / EPSILON)

    return Spellings(
        lambda r: paid(squared_distances(x[r], y), f[r]),
        {
            "operations": lambda: paid(by_formula(x, y)),
            "broadcasting": lambda: paid(by_broadcasting(x, y)),
            "index function": lambda: le.ein(entry).sum(1),
        },
        n,
    )


@job("Maximum mean discrepancy, with backward", tolerance=1e-3)
def _(draw: Draw) -> Spellings:
    n = draw.size(4096)
    x, y = draw.learned(draw.normal(n, 10)), draw.normal(n, 10) + 0.5
    weights = torch.full((n,), 1 / n, dtype=draw.dtype)

    def discrepancy(mean):
        return mean(x, x) + mean(y, y) - 2 * mean(x, y)

    return Spellings(
        lambda: discrepancy(lambda a, b: torch.exp(-squared_distances(a, b) / 20).mean()),
        {
            "mean": lambda: discrepancy(lambda a, b: torch.exp(-by_formula(a, b) / 20).mean()),
            "quadratic form": lambda: discrepancy(lambda a, b: weights @ torch.exp(-by_formula(a, b) / 20) @ weights),
            "cdist": lambda: discrepancy(lambda a, b: torch.exp(-(torch.cdist(le.lazify(a), b) ** 2) / 20).mean()),
        },
    )


@job("Energy distance")
def _(draw: Draw) -> Spellings:
    n = draw.size(8192)
    x, y = draw.normal(n, 8), draw.normal(n, 8)
    return Spellings(
        lambda r: torch.cdist(x[r], y).mean(1),
        {
            "norm": lambda: le.ein(lambda i, j: (x[i] - y[j]).norm()).mean(1),
            "cdist": lambda: torch.cdist(le.lazify(x), y).mean(1),
            "power": lambda: (by_formula(x, y) ** 0.5).mean(1),
            "inner sum": lambda: le.ein(lambda i: le.sum(lambda j: torch.dist(x[i], y[j])) / n),
        },
        n,
    )

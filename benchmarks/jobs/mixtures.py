"""Mixtures, clustering and smoothing."""

import math

import torch
from torch.distributions import MultivariateNormal

import lazyein as le

from .job import Draw, Spellings, by_broadcasting, by_formula, job, squared_distances

LOG_TAU = math.log(math.tau)


@job("Diagonal mixture, with backward")
def _(draw: Draw) -> Spellings:
    n, k, d = draw.size(50_000), 64, 16
    x, mean, log_scale = draw.normal(n, d), draw.learned(draw.normal(k, d)), draw.learned(draw.normal(k, d, scale=0.2))

    def plain(r: slice) -> torch.Tensor:
        precision = torch.exp(-2 * log_scale)
        squares = x[r].square() @ precision.T - 2 * x[r] @ (mean * precision).T + (mean.square() * precision).sum(1)
        return (-0.5 * (squares + d * LOG_TAU) - log_scale.sum(1)).logsumexp(1)

    def entry(i: torch.Tensor, j: torch.Tensor) -> torch.Tensor:
        return -0.5 * (((x[i] - mean[j]) / log_scale[j].exp()) ** 2).sum() - log_scale[j].sum() - 0.5 * d * LOG_TAU

    def by_distribution(i: torch.Tensor, j: torch.Tensor) -> torch.Tensor:
        return torch.distributions.Normal(mean[j], log_scale[j].exp()).log_prob(x[i]).sum()

    def broadcast() -> le.LazyTensor:
        z = (le.lazify(x)[:, None] - mean) * torch.exp(-log_scale)
        return (-0.5 * z * z - log_scale - 0.5 * LOG_TAU).sum(-1).logsumexp(1)

    return Spellings(
        plain,
        {
            "index function": lambda: le.ein(entry).logsumexp(1),
            "distributions": lambda: le.ein(by_distribution).logsumexp(1),
            "broadcasting": broadcast,
        },
        n,
    )


@job("Mixture with full covariances")
def _(draw: Draw) -> Spellings:
    n, k, d = draw.size(50_000), 64, 8
    x, mean, root = draw.normal(n, d), draw.normal(k, d), draw.normal(k, d, d, scale=0.3)
    S = root @ root.mT + torch.eye(d)

    def plain(r: slice) -> torch.Tensor:
        L = torch.linalg.cholesky(S)
        z = torch.linalg.solve_triangular(L, (x[r] - mean[:, None]).mT, upper=False)
        return (-0.5 * z.square().sum(1).T - L.diagonal(0, 1, 2).log().sum(1)).logsumexp(1)

    def likelihood(squares):
        return le.ein(lambda i, j: -0.5 * (squares(x[i] - mean[j], j) + torch.logdet(S[j]))).logsumexp(1)

    def by_triangle(r: torch.Tensor, j: torch.Tensor) -> torch.Tensor:
        return torch.linalg.solve_triangular(torch.linalg.cholesky(S[j]), r[:, None], upper=False).square().sum()

    def by_factor(r: torch.Tensor, j: torch.Tensor) -> torch.Tensor:
        return r @ torch.cholesky_solve(r[:, None], torch.linalg.cholesky(S[j]))[:, 0]

    def by_distribution(i: torch.Tensor, j: torch.Tensor) -> torch.Tensor:
        return MultivariateNormal(mean[j], S[j]).log_prob(x[i]) + 0.5 * d * LOG_TAU

    return Spellings(
        plain,
        {
            "solve": lambda: likelihood(lambda r, j: r @ torch.linalg.solve(S[j], r)),
            "triangular solve": lambda: likelihood(by_triangle),
            "Cholesky solve": lambda: likelihood(by_factor),
            "distributions": lambda: le.ein(by_distribution).logsumexp(1),
            "inverse": lambda: likelihood(lambda r, j: r @ torch.linalg.inv(S[j]) @ r),
            "einsum": lambda: likelihood(lambda r, j: torch.einsum("a,ab,b->", r, S.inverse()[j], r)),
        },
        n,
    )


@job("Overlaps of Gaussians")
def _(draw: Draw) -> Spellings:
    n = draw.size(1024)
    x, root = draw.normal(n, 3), draw.normal(n, 3, 3, scale=0.3)
    S = root @ root.mT + torch.eye(3)

    def plain(r: slice) -> torch.Tensor:
        gaps, sums = x[r, None] - x, S[r, None] + S
        return torch.exp(-0.5 * ((gaps * torch.linalg.solve(sums, gaps)).sum(-1) + sums.logdet())).sum(1)

    def overlaps(exponent):
        return le.ein(lambda i, j: torch.exp(-0.5 * exponent(x[i] - x[j], S[i] + S[j]))).sum(1)

    return Spellings(
        plain,
        {
            "solve": lambda: overlaps(lambda r, C: r @ torch.linalg.solve(C, r) + C.logdet()),
            "inverse": lambda: overlaps(lambda r, C: r @ C.inverse() @ r + C.det().log()),
            "distributions": lambda: overlaps(
                lambda r, C: -2 * MultivariateNormal(torch.zeros(3), C).log_prob(r) - 3 * LOG_TAU
            ),
        },
        n,
    )


@job("Means of an EM step")
def _(draw: Draw) -> Spellings:
    n, k, d = draw.size(100_000), 128, 8
    x, mean = draw.normal(n, d), draw.normal(k, d)

    def shares() -> le.LazyTensor:
        return (-by_formula(x, mean) / 2).softmax(1)

    def inner_sum() -> le.LazyTensor:
        R = shares()
        return le.ein(lambda j: le.sum(lambda i: R[i, j] * x[i]))

    return Spellings(
        lambda: (-squared_distances(x, mean) / 2).softmax(1).T @ x,
        {
            "product": lambda: shares().T @ x,
            "einsum": lambda: torch.einsum("nk,nd->kd", shares(), x),
            "broadcasting": lambda: (shares()[:, :, None] * x[:, None]).sum(0),
            "inner sum": inner_sum,
        },
    )


@job("Assignment of k-means")
def _(draw: Draw) -> Spellings:
    n, d = draw.size(100_000), 16
    x, centres = draw.normal(n, d), draw.normal(512, d)

    def gaps(nearest) -> torch.Tensor:
        return (x - centres[nearest]).norm(dim=1)

    return Spellings(
        lambda r: (x[r] - centres[(centres.square().sum(1) - 2 * x[r] @ centres.T).argmin(1)]).norm(dim=1),
        {
            "argmin": lambda: gaps(by_formula(x, centres).argmin(1).evaluate()),
            "cdist": lambda: gaps(torch.cdist(le.lazify(x), centres).min(1).indices),
            "argmax": lambda: gaps((-by_broadcasting(x, centres)).argmax(1).evaluate()),
            "topk": lambda: gaps(by_formula(x, centres).topk(1, largest=False).indices[:, 0]),
        },
        n,
    )


@job("Density estimate")
def _(draw: Draw) -> Spellings:
    n, width = draw.size(8192), 0.7
    x, y = draw.normal(n, 4), draw.normal(n, 4)

    def product_kernel(i: torch.Tensor, j: torch.Tensor) -> torch.Tensor:
        return torch.exp(-0.5 * ((x[i] - y[j]) / width) ** 2).prod()

    return Spellings(
        lambda r: torch.exp(squared_distances(x[r], y) / (-2 * width**2)).mean(1),
        {
            "mean": lambda: torch.exp(-by_formula(x, y) / (2 * width**2)).mean(1),
            "logsumexp": lambda: (-by_formula(x, y) / (2 * width**2)).logsumexp(1).exp() / n,
            "norm": lambda: le.ein(lambda i, j: torch.exp(-0.5 * ((x[i] - y[j]).norm() / width) ** 2)).mean(1),
            "product of kernels": lambda: le.ein(product_kernel).mean(1),
        },
        n,
    )


@job("Kernel regression, with backward by its widths", tolerance=1e-3)
def _(draw: Draw) -> Spellings:
    n = draw.size(4096)
    x, z, widths = draw.normal(n, 5), draw.normal(n, 5), draw.learned(1 + draw.uniform(5))
    y = z[:, 0].square()

    def smoothed(K):
        return (K @ y) / K.sum(1)

    return Spellings(
        lambda r: smoothed(torch.exp(-squared_distances(x[r] / widths, z / widths))),
        {
            "scaled points": lambda: smoothed(torch.exp(-by_formula(x / widths, z / widths))),
            "scaled differences": lambda: smoothed(
                le.ein(lambda i, j: (-((x[i] - z[j]) / widths).square().sum()).exp())
            ),
            "softmax": lambda: (-by_formula(x / widths, z / widths)).softmax(1) @ y,
        },
        n,
    )

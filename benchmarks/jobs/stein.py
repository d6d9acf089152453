"""Stein's methods, and other work with the derivatives of a kernel."""

import torch

import lazyein as le

from .job import Draw, Spellings, by_formula, job, squared_distances


def _gaussian(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.exp(-(a - b).square().sum() / 4)


def _multiquadric(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return (1 + (a - b).square().sum()) ** -0.5


@job("Stein variational update")
def _(draw: Draw) -> Spellings:
    n = draw.size(8192)
    x, score = draw.normal(n, 4), draw.normal(n, 4)

    def plain(r: slice) -> torch.Tensor:
        K = torch.exp(squared_distances(x[r], x) / -4)
        return K @ (score - x / 2) + K.sum(1, keepdim=True) * x[r] / 2

    def by_grad(i: torch.Tensor, j: torch.Tensor) -> torch.Tensor:
        return _gaussian(x[j], x[i]) * score[j] + le.grad(_gaussian)(x[j], x[i])

    def by_products() -> le.LazyTensor:
        K = torch.exp(-by_formula(x, x) / 4)
        return K @ le.lazify(score) + (K.sum(1, keepdim=True) * x - K @ le.lazify(x)) / 2

    return Spellings(
        plain,
        {
            "by hand": lambda: le.ein(lambda i, j: _gaussian(x[i], x[j]) * (score[j] + (x[i] - x[j]) / 2)).sum(1),
            "le.grad": lambda: le.ein(by_grad).sum(1),
            "products": by_products,
        },
        n,
    )


@job("Stein discrepancy")
def _(draw: Draw) -> Spellings:
    n, d = draw.size(8192), 4
    x, score = draw.normal(n, d), draw.normal(n, d) + 0.5

    def stein(r2, agreement, drift):
        k = (1 + r2) ** -0.5
        return k * agreement + k**3 * (drift + d) - 3 * k**5 * r2

    def plain(r: slice) -> torch.Tensor:
        own = (x * score).sum(1)
        drift = own[r, None] + own - score[r] @ x.T - x[r] @ score.T
        return stein(squared_distances(x[r], x), score[r] @ score.T, drift).sum(1)

    def by_hand(i: torch.Tensor, j: torch.Tensor) -> torch.Tensor:
        gap = x[i] - x[j]
        return stein(gap @ gap, score[i] @ score[j], (score[i] - score[j]) @ gap)

    def by_grad(i: torch.Tensor, j: torch.Tensor) -> torch.Tensor:
        k, points = _multiquadric, (x[i], x[j])
        slopes = le.grad(k, 0)(*points) @ score[j] + le.grad(k, 1)(*points) @ score[i]
        return k(*points) * (score[i] @ score[j]) + slopes + le.grad(le.grad(k, 0), 1)(*points).trace()

    return Spellings(plain, {"by hand": lambda: le.ein(by_hand).sum(1), "le.grad": lambda: le.ein(by_grad).sum(1)}, n)


@job("Product with a curl-free kernel")
def _(draw: Draw) -> Spellings:
    n = draw.size(8192)
    x, y, v = draw.normal(n, 3), draw.normal(n, 3), draw.normal(n, 3)

    def plain(r: slice) -> torch.Tensor:
        K = torch.exp(squared_distances(x[r], y) / -4)
        along = K * (x[r] @ v.T - (y * v).sum(1))
        return K @ v / 2 - (along.sum(1, keepdim=True) * x[r] - along @ y) / 4

    def block(i: torch.Tensor, j: torch.Tensor) -> torch.Tensor:
        gap = x[i] - y[j]
        return _gaussian(x[i], y[j]) * (torch.eye(3) / 2 - torch.outer(gap, gap) / 4)

    def hessians() -> le.LazyTensor:
        return le.ein(lambda i, j: le.grad(le.grad(_gaussian, 0), 1)(x[i], y[j]))

    return Spellings(
        plain,
        {
            "blocks": lambda: le.ein(lambda i, j: block(i, j) @ v[j]).sum(1),
            "le.grad": lambda: torch.einsum("ijab,jb->ia", hessians(), v),
            "flat matrix": lambda: (le.ein(block).permute(0, 2, 1, 3).reshape(3 * n, 3 * n) @ v.flatten()).view(n, 3),
        },
        n,
    )

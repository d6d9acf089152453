"""Point clouds and particles."""

import math

import torch

import lazyein as le

from .job import Draw, Spellings, by_broadcasting, by_formula, job, squared_distances


@job("Chamfer distance of a batch, with backward", tolerance=1e-2)
def _(draw: Draw) -> Spellings:
    n = draw.size(2048)
    x, y = draw.learned(draw.normal(16, n, 3)), draw.normal(16, n, 3)

    def plain() -> torch.Tensor:
        with torch.no_grad():
            nearest = [(D.argmin(1), D.argmin(0)) for D in map(squared_distances, x, y)]
        gaps = [
            (a - b[to]).square().sum() + (b - a[fro]).square().sum()
            for a, b, (to, fro) in zip(x, y, nearest, strict=True)
        ]
        return torch.stack(gaps)

    def batched() -> le.LazyTensor:
        return le.ein(lambda b, i, j: (x[b, i] - y[b, j]).square().sum())

    def by_amin(D: le.LazyTensor) -> le.LazyTensor:
        return D.amin(2).sum(1) + D.amin(1).sum(1)

    def by_min(D: le.LazyTensor) -> torch.Tensor:
        return D.min(2).values.sum(1) + D.min(1).values.sum(1)

    return Spellings(
        plain,
        {
            "min": lambda: by_min(batched()),
            "amin": lambda: by_amin(batched()),
            "broadcasting": lambda: by_min(by_broadcasting(x, y)),
            "cdist": lambda: by_amin(torch.cdist(le.lazify(x), y) ** 2),
        },
    )


@job("16 nearest neighbours", tolerance=1e-3)
def _(draw: Draw) -> Spellings:
    n = draw.size(16_384)
    x, y = draw.uniform(n, 3), draw.uniform(n, 3)
    return Spellings(
        lambda r: torch.cdist(x[r], y).topk(16, largest=False).values,
        {
            "squares": lambda: by_formula(x, y).topk(16, largest=False).values.sqrt(),
            "cdist": lambda: torch.cdist(le.lazify(x), y).topk(16, largest=False).values,
            "negated": lambda: (-(-by_broadcasting(x, y)).topk(16).values).sqrt(),
        },
        n,
    )


@job("Count of neighbours in a radius", tolerance=1e-3)
def _(draw: Draw) -> Spellings:
    n, radius = draw.size(16_384), 0.1
    x = draw.uniform(n, 3)
    return Spellings(
        lambda r: (squared_distances(x[r], x) < radius**2).sum(1),
        {
            "sum": lambda: (by_formula(x, x) < radius**2).sum(1),
            "count_nonzero": lambda: (torch.cdist(le.lazify(x), x) < radius).count_nonzero(1),
            "where": lambda: le.ein(lambda i, j: torch.where((x[i] - x[j]).norm() < radius, 1.0, 0.0)).sum(1),
            "product": lambda: (by_broadcasting(x, x).sqrt() < radius).float() @ torch.ones(n),
        },
        n,
    )


@job("Hausdorff distance", tolerance=1e-3)
def _(draw: Draw) -> Spellings:
    n = draw.size(16_384)
    x, y = draw.uniform(n, 3), draw.uniform(n, 3)
    return Spellings(
        lambda: torch.stack([squared_distances(part, y).amin(1).max() for part in x.split(64)]).max().sqrt(),
        {
            "amin": lambda: by_formula(x, y).amin(1).amax().sqrt(),
            "cdist": lambda: torch.cdist(le.lazify(x), y).min(1).values.max(),
            "nested": lambda: le.ein(lambda i: le.ein(lambda j: (x[i] - y[j]).norm()).amin()).max(),
        },
    )


@job("Gravity")
def _(draw: Draw) -> Spellings:
    n, softening = draw.size(8192), 0.05
    x, mass = draw.normal(n, 3), draw.uniform(n)

    def plain(r: slice) -> torch.Tensor:
        weights = mass * (squared_distances(x[r], x) + softening).rsqrt() ** 3
        return weights @ x - weights.sum(1, keepdim=True) * x[r]

    def pull(i: torch.Tensor, j: torch.Tensor) -> torch.Tensor:
        d = x[j] - x[i]
        return mass[j] * d / (d @ d + softening) ** 1.5

    def by_broadcast() -> le.LazyTensor:
        d = x - le.lazify(x)[:, None]
        return (d * mass[:, None] / (d.square().sum(-1, keepdim=True) + softening).sqrt() ** 3).sum(1)

    def potential(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return torch.rsqrt((a - b).square().sum() + softening)

    return Spellings(
        plain,
        {
            "index function": lambda: le.ein(pull).sum(1),
            "broadcasting": by_broadcast,
            "le.grad": lambda: le.ein(lambda i, j: mass[j] * le.grad(potential)(x[i], x[j])).sum(1),
        },
        n,
    )


@job("Biot–Savart law")
def _(draw: Draw) -> Spellings:
    n = draw.size(8192)
    x, y, current = draw.normal(n, 3), draw.normal(n, 3), draw.normal(n, 3)

    def plain(r: slice) -> torch.Tensor:
        weights = (squared_distances(x[r], y) + 0.05).rsqrt() ** 3
        return torch.linalg.cross(weights @ current, x[r]) - weights @ torch.linalg.cross(current, y)

    def field(cross):
        return le.ein(lambda i, j: cross(current[j], x[i] - y[j]) * ((x[i] - y[j]).square().sum() + 0.05) ** -1.5).sum(
            1
        )

    def by_components(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return torch.stack([a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]])

    return Spellings(
        plain,
        {
            "cross": lambda: field(torch.linalg.cross),
            "components": lambda: field(by_components),
            "roll": lambda: field(lambda a, b: a.roll(-1) * b.roll(1) - a.roll(1) * b.roll(-1)),
        },
        n,
    )


@job("Image of anisotropic blobs, with backward", tolerance=1e-3)
def _(draw: Draw) -> Spellings:
    side, k = math.isqrt(draw.size(16_384)), 1024
    ticks = torch.arange(side, dtype=draw.dtype) / side
    pixels = torch.cartesian_prod(ticks, ticks)
    centres, colours = draw.learned(draw.uniform(k, 2)), draw.learned(draw.uniform(k, 3))
    shapes = 4 * torch.eye(2) + draw.normal(k, 2, 2)

    def plain(r: slice) -> torch.Tensor:
        whitened = (pixels[r] @ shapes.flatten(0, 1).T).unflatten(1, (k, 2)) - (shapes @ centres[..., None])[..., 0]
        return torch.exp(-whitened.square().sum(-1)) @ colours

    def blob(pixel: torch.Tensor, j: torch.Tensor) -> torch.Tensor:
        return torch.exp(-(shapes[j] @ (pixel - centres[j])).square().sum())

    def on_a_grid() -> le.LazyTensor:
        image = le.ein(lambda u, v, j: blob(torch.stack([ticks[u], ticks[v]]), j) * colours[j])
        return image.sum(2).flatten(0, 1)

    return Spellings(
        plain, {"product": lambda: le.ein(lambda i, j: blob(pixels[i], j)) @ colours, "grid": on_a_grid}, side**2
    )


@job("Best overlap of boxes")
def _(draw: Draw) -> Spellings:
    n = draw.size(8192)
    low, other_low = draw.uniform(n, 2), draw.uniform(n, 2)
    high, other_high = low + 0.1 + draw.uniform(n, 2), other_low + 0.1 + draw.uniform(n, 2)

    def overlap(a0, a1, b0, b1):
        shared = (torch.minimum(a1, b1) - torch.maximum(a0, b0)).clamp(min=0).prod(-1)
        return shared / ((a1 - a0).prod(-1) + (b1 - b0).prod(-1) - shared)

    def plain(r: slice) -> torch.Tensor:
        width, height = (
            (high[r, k, None].minimum(other_high[:, k]) - low[r, k, None].maximum(other_low[:, k])).relu_()
            for k in (0, 1)
        )
        shared = width * height
        return (shared / ((high[r] - low[r]).prod(1)[:, None] + (other_high - other_low).prod(1) - shared)).amax(1)

    return Spellings(
        plain,
        {
            "index function": lambda: le.ein(lambda i, j: overlap(low[i], high[i], other_low[j], other_high[j])).amax(
                1
            ),
            "broadcasting": lambda: (
                overlap(le.lazify(low)[:, None], le.lazify(high)[:, None], other_low, other_high).max(1).values
            ),
        },
        n,
    )

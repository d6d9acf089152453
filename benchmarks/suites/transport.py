"""A whole entropic transport problem, from coarse to fine, beside GeomLoss's multiscale solver."""

import math
from importlib import import_module

import torch
from torch import Tensor

import lazyein as le

from .. import data
from ..accuracy import sampled_rows
from ..meters import ONE_RUN_TIME
from ..model import LAZYEIN, Case, Settings, Speedup, Suite, Workload
from ..peers import keops

GEOMLOSS = "GeomLoss, multiscale"
BLUR = 0.01
# The mean relative error of a point's mass. GeomLoss has no stopping rule, and reaches this at its default settings.
MARGINAL_ERROR = 0.13
# Each step of the annealing shrinks the blur by this factor.
SCALING = 0.8

Measure = tuple[Tensor, Tensor]  # points, and the logarithms of their masses


def softmin(x: Tensor, target: Measure, g: Tensor, blur: float) -> Tensor:
    y, bias = target[0], target[1] + g / blur**2
    scores = le.ein(lambda i, j: bias[j] - ((x[i] - y[j]) ** 2).sum() * (0.5 / blur**2))
    return -(blur**2) * scores.logsumexp(1).evaluate()


def clustered(x: Tensor, side: float) -> Measure:
    """The centre of mass of each cube of a grid."""
    _, cells, counts = ((x / side).long() @ torch.tensor([1, 2**20, 2**40])).unique(True, True, True)
    return x.new_zeros(len(counts), 3).index_add(0, cells, x) / counts[:, None], (counts / len(x)).log()


def potentials(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Anneals on ever finer clusters, and then iterates on the points until their masses are right."""
    blur, b, g = 1.0, clustered(y, 2), torch.zeros(1)
    while (blur := blur * SCALING) > BLUR:
        a = clustered(x, 2 * blur)
        f, b = softmin(a[0], b, g, blur), clustered(y, 2 * blur)
        g = softmin(b[0], a, f, blur)
    f, masses = softmin(x, b, g, BLUR), torch.full((len(x),), -math.log(len(x)))
    while True:
        g = softmin(y, (x, masses), f, BLUR)
        f, earlier = softmin(x, (y, masses), g, BLUR), f
        if ((earlier - f) / BLUR**2).expm1().abs().mean() <= MARGINAL_ERROR:
            return earlier, g


def _transport(settings: Settings) -> Workload:
    n = settings.scaled(100_000)
    x, y = data.uniform((n, 3), (n, 3))
    y = y + 0.1 * (torch.pi * y.roll(1, 1)).sin() * (torch.pi * y).sin()

    def with_geomloss(count: int = n) -> tuple[Tensor, ...]:
        keops()
        options = {"blur": BLUR, "backend": "multiscale", "debias": False, "potentials": True}
        return tuple(f.flatten() for f in import_module("geomloss").SamplesLoss(**options)(x[:count], y[:count]))

    def error(result: tuple[Tensor, ...]) -> float:
        def of_masses(a: Tensor, b: Tensor, f: Tensor, g: Tensor) -> float:
            scores = (f[i] + g.double() - (a[i].double() - b).square().sum(1) / 2 for i in sampled_rows(n))
            return float(torch.stack([(s / BLUR**2).exp().mean() - 1 for s in scores]).abs().mean())

        return max(of_masses(x, y, *result), of_masses(y, x, *result[::-1]))

    contenders = {LAZYEIN: lambda: potentials(x, y), GEOMLOSS: with_geomloss}
    preparations = {LAZYEIN: contenders[LAZYEIN], GEOMLOSS: lambda: with_geomloss(2000)}
    return Workload(contenders, error, 1.1 * MARGINAL_ERROR, preparations)  # The error is read from a sample.


SUITE = Suite(
    "Transport",
    f"Uniform points in the unit cube, to warped ones, at blur {BLUR} and a marginal error of {MARGINAL_ERROR:.0%}.",
    (Case("Sinkhorn, 100,000 points", _transport, ONE_RUN_TIME, (Speedup(20, (GEOMLOSS,)),)),),
)

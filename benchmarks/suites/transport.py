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
# The mean relative error of a point's mass, which both must reach.
MARGINAL_ERROR = 0.05
# GeomLoss has no stopping rule. This is the fastest annealing, in steps of 0.05, that reaches that error.
SCALING = 0.9
COARSE_POINTS = 4000


def softmin(x: Tensor, y: Tensor, g: Tensor, epsilon: float) -> Tensor:
    scores = le.ein(lambda i, j: g[j] / epsilon - ((x[i] - y[j]) ** 2).sum() * (0.5 / epsilon))
    return -epsilon * (scores.logsumexp(1).evaluate() - math.log(len(y)))


def potentials(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Anneals on a sample of the points, and then iterates on all until their masses are right."""
    few_x, few_y, epsilon = x[:COARSE_POINTS], y[:COARSE_POINTS], BLUR**2
    g = few_y.new_zeros(len(few_y))
    for blur in torch.logspace(0, math.log10(BLUR), 30).tolist():
        g = softmin(few_y, few_x, softmin(few_x, few_y, g, blur**2), blur**2)
    f = softmin(x, few_y, g, epsilon)
    while True:
        g = softmin(y, x, f, epsilon)
        f, earlier = softmin(x, y, g, epsilon), f
        if ((earlier - f) / epsilon).expm1().abs().mean() <= MARGINAL_ERROR:
            return earlier, g


def _transport(settings: Settings) -> Workload:
    n = settings.scaled(100_000)
    x, y = data.uniform((n, 3), (n, 3))
    y = y + 0.1 * (torch.pi * y.roll(1, 1)).sin() * (torch.pi * y).sin()

    def with_geomloss(count: int = n) -> tuple[Tensor, ...]:
        keops()
        options = {"blur": BLUR, "scaling": SCALING, "backend": "multiscale", "debias": False, "potentials": True}
        return tuple(f.flatten() for f in import_module("geomloss").SamplesLoss(**options)(x[:count], y[:count]))

    def error(result: tuple[Tensor, ...]) -> float:
        def of_masses(a: Tensor, b: Tensor, f: Tensor, g: Tensor) -> float:
            scores = (f[i] + g.double() - (a[i].double() - b).square().sum(1) / 2 for i in sampled_rows(n))
            return float(torch.stack([(s / BLUR**2).exp().mean() - 1 for s in scores]).abs().mean())

        return max(of_masses(x, y, *result), of_masses(y, x, *result[::-1]))

    contenders = {LAZYEIN: lambda: potentials(x, y), GEOMLOSS: with_geomloss}
    preparations = {LAZYEIN: contenders[LAZYEIN], GEOMLOSS: lambda: with_geomloss(2000)}
    return Workload(contenders, error, 1.25 * MARGINAL_ERROR, preparations)  # The error is read from a sample.


SUITE = Suite(
    "Transport",
    f"Uniform points in the unit cube, to warped ones, at blur {BLUR} and a marginal error of {MARGINAL_ERROR:.0%}.",
    (Case("Sinkhorn, 100,000 points", _transport, ONE_RUN_TIME, (Speedup(20, (GEOMLOSS,)),)),),
)

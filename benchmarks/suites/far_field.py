"""Long-range formulas under `approximate`, beside two multipole codes and the exact product."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import lazyein as le

from .. import data
from ..accuracy import row_error
from ..meters import ONE_RUN_TIME, PEAK_MEMORY, WARM_TIME
from ..model import LAZYEIN, Case, Meter, Reading, Settings, Speedup, Suite, Workload, is_peer

POINTS = 1_000_000
FMM3D, FERREUS = "fmm3dpy", "ferreus_bbfmm"
EXACT, TENTH = "lazyein, exact (from a sample of rows)", "lazyein, a tenth of the points"
# The exact product is timed on one row in so many.
THINNING = 200

# From the difference of two points, along the last axis, to an entry.
Profile = Callable[[Tensor], Tensor]
Cloud = Callable[[int], Tensor]


class Accuracy(NamedTuple):
    """The settings with which each contender is fastest at a measured error of at most `tol`."""

    tol: float
    dtype: torch.dtype
    eps: float
    order: int
    cell: int


SINGLE, DOUBLE = Accuracy(1e-4, torch.float32, 1e-2, 5, 120), Accuracy(1e-8, torch.float64, 1e-7, 10, 400)


def coulomb(d: Tensor) -> Tensor:
    r = d.norm(dim=-1)
    return torch.where(r > 0, 1 / r, 0)


def cube(n: int) -> Tensor:
    return data.uniform((n, 3))[0]


def sphere(n: int) -> Tensor:
    return torch.nn.functional.normalize(data.normal((n, 3))[0])


def normal_plane(n: int) -> Tensor:
    return data.normal((n, 2))[0]


def embedding(n: int) -> Tensor:
    """Twenty clusters of different widths, spread over 100 units as a finished t-SNE is."""
    centres, widths, choices = data.uniform((20, 2), (20, 1), (n,))
    own = (20 * choices).long()
    return 100 * centres[own] + (1 + 3 * widths[own]) * normal_plane(n)


def matrix(profile: Profile, rows: Tensor, columns: Tensor) -> le.LazyTensor:
    return le.ein(lambda i, j: profile(rows[i] - columns[j]))


def product_error(profile: Profile, x: Tensor, v: Tensor, result: Tensor) -> float:
    return row_error(torch.as_tensor(result), len(x), lambda i: profile(x[i].double() - x) @ v.double())


def _fmm3d(x: Tensor, v: Tensor, eps: float, outputs: int) -> object:
    sources, charges = x.detach().double().numpy().T, 4 * np.pi * v.double().numpy()
    return import_module("fmm3dpy").lfmm3d(eps=eps, sources=sources, charges=charges, pg=outputs)


def _ferreus(x: Tensor, v: Tensor, order: int, cell: int) -> np.ndarray:
    fmm, points, weights = import_module("ferreus_bbfmm"), x.double().numpy(), v.double().numpy()[:, None]
    settings = fmm.FmmParams(cell, fmm.M2LCompressionType.ACA, 10.0**-order, 1024)
    tree = fmm.FmmTree(points, order, fmm.KernelParams(fmm.FmmKernelType.Laplacian), True, params=settings)
    tree.set_weights(weights)
    return np.ravel(tree.evaluate(weights, points))


def potentials_workload(x: Tensor, v: Tensor, accuracy: Accuracy) -> Workload:
    contenders = {
        LAZYEIN: lambda: matrix(coulomb, x, x).approximate(accuracy.tol) @ v,
        FMM3D: lambda: _fmm3d(x, v, accuracy.eps, 1).pot,
        FERREUS: partial(_ferreus, x, v, accuracy.order, accuracy.cell),
    }
    return Workload(contenders, partial(product_error, coulomb, x, v), accuracy.tol)


def _potentials(cloud: Cloud, accuracy: Accuracy, settings: Settings) -> Workload:
    n = settings.scaled(POINTS)
    x, v = cloud(n).to(accuracy.dtype), data.normal((n,), (n,), dtype=accuracy.dtype)[1]
    return potentials_workload(x, v, accuracy)


def _forces(settings: Settings) -> Workload:
    n = settings.scaled(POINTS)
    x, q = cube(n).requires_grad_(), data.normal((n,))[0]

    def with_lazyein() -> Tensor:
        energy = q @ (matrix(coulomb, x, x).approximate(SINGLE.tol) @ q) / 2
        return torch.autograd.grad(energy, x)[0]

    def force_on(i: int) -> Tensor:
        d = x[i].detach().double() - x.detach()
        return -q[i] * (q * coulomb(d) ** 3) @ d

    contenders = {
        LAZYEIN: with_lazyein,
        FMM3D: lambda: q[:, None] * torch.from_numpy(_fmm3d(x, q, SINGLE.eps, 2).grad.T),
    }
    return Workload(contenders, lambda forces: row_error(forces, n, force_on), SINGLE.tol)


def _beside_exact(profile: Profile, cloud: Cloud, vectors: Callable[[Tensor], Tensor], settings: Settings) -> Workload:
    x = cloud(settings.scaled(POINTS))
    v, rows = vectors(x), x[::THINNING]

    def error(result: Tensor) -> float:
        own = x if len(result) == len(x) else rows
        return row_error(result, len(own), lambda i: profile(own[i].double() - x) @ v.double())

    contenders = {
        LAZYEIN: lambda: matrix(profile, x, x).approximate(SINGLE.tol) @ v,
        EXACT: lambda: matrix(profile, rows, x) @ v,
    }
    return Workload(contenders, error, SINGLE.tol)


def _tenfold(settings: Settings) -> Workload:
    def product(n: int) -> Callable[[], tuple[Tensor, ...]]:
        x, v = cube(n), data.normal((n,))[0]
        return lambda: (x, v, matrix(coulomb, x, x).approximate(SINGLE.tol) @ v)

    n = settings.scaled(POINTS)
    warm = dict.fromkeys((LAZYEIN, TENTH), product(n // 20))  # so that the memory of compiling is left out
    contenders = {LAZYEIN: product(n), TENTH: product(n // 10)}
    return Workload(contenders, lambda outcome: product_error(coulomb, *outcome), SINGLE.tol, warm)


def _time(build: Callable[[], Workload], contender: str) -> Reading:
    """The peers compile nothing and take many seconds, so they run once."""
    reading = (ONE_RUN_TIME if is_peer(contender) else WARM_TIME).read(build, contender)
    return replace(reading, value=reading.value * THINNING) if contender == EXACT else reading


def _case(name: str, build: Callable[[Settings], Workload], factor: float, *peers: str) -> Case:
    return Case(name, build, Meter(_time, WARM_TIME.show), (Speedup(factor, peers),))


def _exact_case(name: str, factor: float, profile: Profile, cloud: Cloud, vectors: Callable[[Tensor], Tensor]) -> Case:
    return _case(name, partial(_beside_exact, profile, cloud, vectors), factor, EXACT)


def _random(x: Tensor) -> Tensor:
    return data.normal((len(x),), (len(x),))[1]


SUITE = Suite(
    "Far field",
    f"{POINTS:,} points in float32 at a tolerance of {SINGLE.tol:g}, unless stated. Times include the tree, the choice "
    f"of blocks and the check. The peers compute in float64, and the wheel of {FMM3D} uses one core.",
    (
        _case("1 / r, uniform in a cube", partial(_potentials, cube, SINGLE), 4, FMM3D, FERREUS),
        _case("1 / r, on a sphere", partial(_potentials, sphere, SINGLE), 4, FMM3D, FERREUS),
        _case("1 / r in float64 at 1e-8, in a cube", partial(_potentials, cube, DOUBLE), 1, FMM3D, FERREUS),
        _case("1 / r in float64 at 1e-8, on a sphere", partial(_potentials, sphere, DOUBLE), 1, FMM3D, FERREUS),
        _case("forces of 1 / r", _forces, 2, FMM3D),
        _exact_case(
            "wide Gaussian density, 2-D",
            200,
            lambda d: torch.exp(-2 * d.square().sum(-1)),
            normal_plane,
            lambda x: torch.ones(len(x)),
        ),
        _exact_case(
            "repulsion of t-SNE",
            50,
            lambda d: (1 + d.square().sum(-1)) ** -2,
            embedding,
            lambda x: torch.cat([torch.ones(len(x), 1), x - 50], 1),
        ),
        _exact_case("screened Coulomb, 3-D", 50, lambda d: coulomb(d) * torch.exp(-5 * d.norm(dim=-1)), cube, _random),
        _exact_case(
            "thin-plate spline, 2-D",
            50,
            lambda d: torch.xlogy(d.square().sum(-1), d.square().sum(-1)),
            normal_plane,
            _random,
        ),
        _case("1 / r, ten times the points", _tenfold, 1 / 13, TENTH),
        Case("its memory", _tenfold, PEAK_MEMORY, (Speedup(1 / 13, (TENTH,)),)),
    ),
)

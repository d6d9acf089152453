"""Formulas over one set of points, beside the same over a copy of them, whose symmetry cannot be proved."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

import lazyein as le

from .. import data
from ..accuracy import relative_error, row_error, worst
from ..kernel_product import KernelProduct
from ..kernels import MATERN52, square
from ..meters import ONE_RUN_TIME, WARM_TIME
from ..model import LAZYEIN, Case, Settings, Speedup, Suite, Workload
from ..peers import in_blocks

EVERY_PAIR = "lazyein, over x and x.clone()"
GAIN = (Speedup(1.4, (EVERY_PAIR,)),)
NOISE, RESIDUAL = 0.1, 1e-4

Difference = Callable[[Tensor, Tensor, Tensor], Tensor]


def _inputs(columns: int, settings: Settings) -> KernelProduct:
    return KernelProduct.symmetric(MATERN52, data.protein(settings.data, settings.size), columns)


def _product(columns: int, settings: Settings) -> Workload:
    once = _inputs(columns, settings)
    return Workload({LAZYEIN: once.lazyein, EVERY_PAIR: replace(once, y=once.x.clone()).lazyein}, once.error)


def _gradients(difference: Difference, settings: Settings) -> Workload:
    points = data.protein(settings.data, settings.size)
    v, weights = data.normal(*[(len(points), 11)] * 2)
    x, scale, v = leaves = [tensor.requires_grad_() for tensor in (points, torch.ones(points.shape[1]), v)]

    def differentiate(other_side: Callable[[Tensor], Tensor]) -> tuple[Tensor, ...]:
        y = other_side(x)
        matrix = le.ein(lambda i, j: MATERN52.profile(square(difference(x[i], y[j], scale)).sum()))
        return torch.autograd.grad(matrix @ v, leaves, weights)

    def error(result: tuple[Tensor, ...]) -> float:
        to_x, to_scale, to_v = result
        a, left, right = (tensor.detach().double() for tensor in (x, weights, v))

        def exact(i: int) -> Tensor:
            r = 5**0.5 * (a[i] - a).norm(dim=1)
            return (right @ left[i] + left @ right[i]) * 5 / 3 * (1 + r) * (-r).exp() @ (a - a[i])

        # Scaling a feature and its lengthscale together changes nothing, which ties the two gradients.
        by_scale = relative_error(to_scale, -(a * to_x).sum(0))
        return worst([row_error(to_x, len(a), exact), by_scale, KernelProduct(MATERN52, x, x, weights).error(to_v)])

    contenders = {LAZYEIN: partial(differentiate, lambda x: x), EVERY_PAIR: partial(differentiate, torch.clone)}
    return Workload(contenders, error, tolerance=1e-4)


def _solve(settings: Settings) -> Workload:
    x = data.protein(settings.data, settings.size)
    (b,) = data.normal((len(x), 1))

    def solve(y: Tensor) -> Tensor:
        with le.options(max_memory="100MB"):
            return le.linalg.solve(MATERN52.lazy(x, y) + NOISE * le.eye(len(x)), b, assume="pos", tol=RESIDUAL)

    def residual(solution: Tensor) -> float:
        points, solution = x.double(), solution.double()
        product = in_blocks(lambda rows: MATERN52.profile(torch.cdist(rows, points) ** 2) @ solution, points, len(x))
        return relative_error(product + NOISE * solution, b.double())

    contenders = {LAZYEIN: partial(solve, x), EVERY_PAIR: partial(solve, x.clone())}
    return Workload(contenders, residual, RESIDUAL, preparations=contenders)


def _product_case(name: str, columns: int) -> Case:
    return Case(
        name, partial(_product, columns), WARM_TIME, GAIN, multiply_adds=lambda s: _inputs(columns, s).multiply_adds
    )


SUITE = Suite(
    "Symmetry",
    "Matérn 5/2 on protein, d = 9. Gradients are of a product with 11 columns, to the points, a lengthscale for each "
    f"feature, and the columns; their time includes the product's. The solve adds {NOISE} I and has 100 MB, and its "
    "time includes building a preconditioner.",
    (
        _product_case("Product, 1 column", 1),
        _product_case("Product, 11 columns", 11),
        Case("Gradients, x[i] / l − x[j] / l", partial(_gradients, lambda a, b, s: a / s - b / s), WARM_TIME, GAIN),
        Case("Gradients, (x[i] − x[j]) / l", partial(_gradients, lambda a, b, s: (a - b) / s), WARM_TIME, GAIN),
        Case(f"Solve to {RESIDUAL:.0e}", _solve, ONE_RUN_TIME, GAIN),
    ),
)

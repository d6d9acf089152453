"""Differentiating a kernel product."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import data
from ..accuracy import row_error, worst
from ..kernel_product import KernelProduct
from ..kernels import GAUSSIAN
from ..meters import WARM_TIME
from ..model import LAZYEIN, Case, Settings, Speedup, Suite, Workload
from ..peers import KEOPS


def _gradient_error(gradient: Tensor, *inputs: Tensor) -> float:
    """For the gradient in `a` of Σᵢⱼ left[i] exp(-|a[i] - b[j]|² / 2) right[j]."""
    a, b, left, right = (tensor.detach().double() for tensor in inputs)
    return row_error(gradient, len(a), lambda i: left[i] * (GAUSSIAN(a[i], b) * right[:, 0]) @ (b - a[i]))


def _forward_and_backward(settings: Settings) -> Workload:
    n = settings.size
    x, y, v, weights = data.normal((n, 3), (n, 3), (n, 1), (n, 1))
    points = (x.requires_grad_(), y.requires_grad_())

    def differentiate(matrix: Callable[[Tensor, Tensor], Any]) -> tuple[Tensor, ...]:
        product = matrix(x, y) @ v
        return product, *torch.autograd.grad((weights * product).sum(), points)

    def error(result: tuple[Tensor, ...]) -> float:
        product, to_x, to_y = result
        forward = KernelProduct(GAUSSIAN, x, y, v).error(product)
        return worst([forward, _gradient_error(to_x, x, y, weights, v), _gradient_error(to_y, y, x, v, weights)])

    contenders = {LAZYEIN: partial(differentiate, GAUSSIAN.lazy), KEOPS: partial(differentiate, GAUSSIAN.keops)}
    return Workload(contenders, error, tolerance=1e-5)


SUITE = Suite(
    "Gradients",
    "`K @ v` and its gradients to both point sets. The error is the worst of the three.",
    (
        Case(
            "Gaussian, d = 3, forward and backward",
            _forward_and_backward,
            WARM_TIME,
            (Speedup(10, (KEOPS,)),),
            # Three passes find the entries. One adds them into a column, and two weigh them and add into three.
            multiply_adds=lambda settings: settings.size**2 * (3 * (3 + GAUSSIAN.multiply_adds) + 1 + 2 * (1 + 3)),
        ),
    ),
)

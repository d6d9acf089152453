"""An approximation keeps its tolerance, on random formulas, clouds of points and tolerances."""

import random

import pytest
import torch

from tests.support.checks import gradients, randn
from tests.support.choices import seeds
from tests.support.far_field import CLOUDS, assert_keeps, both, cloud, forced, share_of_pairs

SEEDS = seeds(range(14))

SQUARES = [
    lambda a, b: (a - b).square().sum(-1),
    lambda a, b: ((a - b) * torch.linspace(0.3, 3, a.shape[-1])).square().sum(-1),
    lambda a, b: (a.asinh() - b.asinh()).square().sum(-1),
    lambda a, b: (a - b).abs().sum(-1).square(),
    lambda a, b: (a - b).square().sum(-1) * (1 + (a * b).sum(-1).tanh().square()),
]


def root(s):
    return torch.where(s > 0, torch.where(s > 0, s, 1).sqrt(), 0)


PROFILES = [
    lambda s: torch.where(s > 0, torch.where(s > 0, s, 1).rsqrt(), 0),
    lambda s: torch.where(s > 0, s * torch.where(s > 0, s, 1).log(), 0),
    lambda s: (-s).exp(),
    lambda s: (1 + root(s)) * (-root(s)).exp(),
    lambda s: (1 + s) ** -1.5,
    lambda s: (0.1 + s).sqrt(),
    lambda s: (3 * root(s)).cos() / (1 + s),
    lambda s: (1 - root(s)).relu() ** 3,
    lambda s: torch.where(s < 1, 1 + s, 2 / (1 + s)),
    lambda s: (4 * (1 - s)).sigmoid(),
]


def drawn(seed):
    """The lazy and dense matrix, the inputs that have gradients, and a tolerance."""
    choose = random.Random(seed)
    torch.manual_seed(seed)
    axes, rows = choose.choice([1, 2, 2, 3]), choose.randrange(300, 1100)
    x = cloud(rows, axes, choose.choice(list(CLOUDS))).requires_grad_()
    y = x if choose.random() < 0.6 else cloud(choose.randrange(300, 1100), axes, choose.choice(list(CLOUDS)))
    scale = torch.tensor(10 ** choose.uniform(-1.5, 1), dtype=torch.float64, requires_grad=True)
    square, profile = choose.choice(SQUARES), choose.choice(PROFILES)
    left, right = (
        choose.choice([torch.ones_like, torch.clone, lambda w: (3 * w).exp()])(randn(len(z))) for z in (x, y)
    )
    lazy, dense = both(lambda i, j: left[i] * profile(square(x[i], y[j]) / scale**2) * right[j], len(x), len(y))
    return lazy, dense, [x, scale], 10 ** choose.uniform(-7 if axes < 3 else -3, -1.5)


@pytest.mark.parametrize("seed", SEEDS)
def test_products_keep_the_tolerance(seed):
    lazy, dense, _, tol = drawn(seed)
    with forced():
        approximation = lazy.approximate(tol)
        assert_keeps(tol, approximation, dense)
        print(f"it visits {share_of_pairs(approximation):.0%} of the pairs")


@pytest.mark.parametrize("seed", SEEDS[::5])
def test_gradients_by_the_points_keep_ten_times_the_tolerance(seed):
    lazy, dense, (x, _), tol = drawn(seed)
    v, weights = randn(dense.shape[1], 4), randn(len(dense), 4)
    with forced():
        (found,), (expected,) = (gradients(A @ v, [x], weights) for A in (lazy.approximate(tol), dense))
    assert (found - expected).norm() <= 10 * tol * expected.norm()

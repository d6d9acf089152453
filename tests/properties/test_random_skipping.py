"""Skipping gives what visiting every pair gives, on random formulas and awkward points."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

import lazyein as le
from tests.support.choices import seeds
from tests.support.skipping import forced, never
from tests.support.tiers import THINNING

SEEDS = seeds(range(48 // THINNING))


def with_some(x, value):
    return x.index_put((torch.randint(len(x), (2,)), torch.randint(x.shape[1], (2,))), x.new_tensor(value))


CLOUDS = {
    "uniform": lambda x: x,
    "repeated": lambda x: x[torch.randint(20, (len(x),))],
    "on a grid": lambda x: (x * 8).round() / 8,
    "collinear": lambda x: x[:, :1].expand_as(x),
    "clustered": lambda x: (x * 3).floor() / 3 + 1e-3 * torch.randn_like(x),
    "outliers": lambda x: with_some(with_some(x, 1e6), -1e25),
    "far from zero": lambda x: x + 3e4,
    "NaN": lambda x: with_some(x, math.nan),
    "infinities": lambda x: with_some(with_some(x, math.inf), -math.inf),
}
WEIGHTS = {
    "normal": lambda v: v,
    "of all magnitudes": lambda v: v * 10 ** (12 * torch.rand_like(v) - 6),
    "mostly zero": lambda v: v * (torch.rand_like(v) < 0.05),
    "one huge": lambda v: with_some(v, 1e30),
}
DIFFERENCES = {
    "plain": lambda a, b: a - b,
    "scaled": lambda a, b: 2 * a - b / 0.5,
    "periodic": lambda a, b: a - b - (a - b).round(),
    "wrapped": lambda a, b: (a - b + 0.5) % 1 - 0.5,
    "warped": lambda a, b: (3 * a).sin() - (3 * b).sin(),
}
NORMS = {
    "euclidean": lambda d: d.norm(),
    "root of squares": lambda d: (d.square().sum() + 1e-6).sqrt(),
    "manhattan": lambda d: d.abs().sum(),
    "chebyshev": lambda d: d.abs().amax(),
    "cubic": lambda d: d.abs().pow(3).sum().pow(1 / 3),
}
PROFILES = {
    "gaussian": lambda r: torch.exp(-((r / 0.02) ** 2)),
    "ripple": lambda r: torch.exp(-r / 0.005) * (50 * r).cos(),
    "steep power": lambda r: (1 + 100 * r) ** -16,
    "cutoff": lambda r: torch.where(r < 0.1, 1 / (r + 0.01), 0),
    "negated cutoff": lambda r: torch.where(r >= 0.1, 0, r),
    "shell": lambda r: torch.where((r > 0.05) & (r <= 0.125), r, 0),
    "compact": lambda r: F.relu(1 - 8 * r) ** 3,
    "softplus": lambda r: F.softplus(20 - 400 * r),
}


def ranked(values, k, largest):
    result = values.topk(k, largest=largest)
    assert (result.indices.sort().values.diff() > 0).all()
    return result.values, result.values


# Each takes the distances, a profile of them and the weights. It gives its result, and the scale of its rounding.
OPERATIONS = {
    "product": lambda r, K, v: (K @ v, K.abs() @ v.abs()),
    "sum down columns": lambda r, K, v: (K.sum(0), K.abs().sum(0)),
    "count": lambda r, K, v: ((r < 0.125).sum(1), 0),
    "nonzero": lambda r, K, v: ((~(r > 0.06)).nonzero(), 0),
    "nearest": lambda r, K, v: ranked(r, 3, False),
    "furthest": lambda r, K, v: ranked(r, 35, True),
    "argmin": lambda r, K, v: (r.argmin(1), 0),
    "argmax": lambda r, K, v: ((v[:, 0].tanh() / 50 - r).argmax(1), 0),
    "amax": lambda r, K, v: ((K * v[:, 0]).amax(1), (K * v[:, 0]).amax(1).abs()),
    "logsumexp": lambda r, K, v: ((v[:, 0].tanh() - 300 * r).logsumexp(1), 1 + 300 * r.amin(1)),
    "softmax": lambda r, K, v: ((-300 * r).softmax(1) @ v, (-300 * r).softmax(1) @ v.abs()),
}


def computed(x):
    return x.evaluate() if isinstance(x, le.LazyTensor) else torch.as_tensor(x)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_result_is_the_same(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    tables = CLOUDS, WEIGHTS, DIFFERENCES, NORMS, PROFILES, OPERATIONS
    names = [draw.choice(list(table)) for table in tables]
    cloud, weigh, difference, norm, profile, operation = (table[n] for table, n in zip(tables, names, strict=True))
    dtype, dimensions = draw.choice([torch.float32, torch.float64]), draw.randint(1, 3)
    x, y = (cloud(torch.rand(draw.randint(200, 700), dimensions, dtype=dtype)) for _ in range(2))
    y = draw.choice([x, y])
    v = weigh(torch.randn(len(y), 2, dtype=dtype))
    r = le.ein(lambda i, j: norm(difference(x[i], y[j])))
    with le.options(backend=draw.choice(["llvm", "llvm", "tiled"])):
        with never():
            expected, scale = map(computed, operation(r, profile(r), v))
        with forced() as seen:
            result = computed(operation(r, profile(r), v)[0])
    assert seen.skipped or dimensions == 1, names  # where so small a matrix may be stored
    limits = torch.finfo(dtype)
    is_same = (result == expected) | (result.isnan() & expected.isnan())
    assert (is_same | ((result - expected).abs() <= 100 * limits.eps * scale + limits.tiny)).all(), names


@pytest.mark.parametrize("cloud", CLOUDS)
@pytest.mark.parametrize("profile", ["cutoff", "negated cutoff"])
def test_sieved_rows_give_the_same_product_and_gradient(cloud, profile, monkeypatch):
    monkeypatch.setattr("lazyein.backends.llvm.descent.SIEVE_RATIO", 0)
    x = CLOUDS[cloud](torch.rand(701, 2, dtype=torch.float64)).requires_grad_()
    v, weights = torch.randn(2, 701, 2, dtype=torch.float64)

    def outcome():
        product = le.ein(lambda i, j: PROFILES[profile]((x[i] - x[j]).norm())) @ v
        return product, torch.autograd.grad(product, x, weights)

    with le.options(backend="llvm"):
        with never():
            expected = outcome()
        with forced(MAX_SIZE_SHARE=0) as seen:
            result = outcome()
    torch.testing.assert_close(result, expected, equal_nan=True)
    assert len(seen.skipped) >= 2

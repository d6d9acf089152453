"""A distance has the same bits whichever step computes it, so a radius selects the neighbours that it came from."""

from fractions import Fraction

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import lazyein as le
from tests.support.backends import COMPILERS
from tests.support.checks import assert_matches_with_gradients, cases, dense, randn

BACKENDS = ["dense", "tiled", *(name for name in COMPILERS if name == "llvm")]

SPELLINGS = {
    "norm": lambda a, b, w: (a - b).norm(),
    "linalg.norm": lambda a, b, w: torch.linalg.norm(a - b),
    "squared": lambda a, b, w: ((a - b) ** 2).sum(),
    "root": lambda a, b, w: ((a - b) ** 2).sum().sqrt(),
    "mean": lambda a, b, w: (a - b).square().mean() ** 0.5,
    "dot": lambda a, b, w: (a - b) @ (a - b),
    "L1": lambda a, b, w: (a - b).abs().sum(),
    "lengthscale": lambda a, b, w: (a - b).norm() / w[0] + b[0] * 0.3,
    "squared lengthscale": lambda a, b, w: ((a - b).norm() / w[0]) ** 2,
    "Chebyshev": lambda a, b, w: (a - b).abs().amax() / w[0],
    "cdist": lambda a, b, w: torch.cdist(a[None], b[None])[0, 0],
    "lengthscales": lambda a, b, w: ((a - b) / w).norm(),
    "scaled points": lambda a, b, w: torch.dist(a / w, b / w),
    "weights": lambda a, b, w: (w * (a - b)) @ (a - b),
    "pairwise_distance": lambda a, b, w: F.pairwise_distance(a, b),
    "periodic": lambda a, b, w: (a - b - w * torch.round((a - b) / w)).norm(),
}


def distances(spelling, features, dtype, n=37, m=70):
    x, y = torch.randn(n, *features, dtype=dtype), torch.randn(m, *features, dtype=dtype)
    w = torch.rand(features, dtype=dtype) + 0.5
    return le.ein(lambda i, j: spelling(x[i], y[j], w))


def assert_one_value(D, backends=BACKENDS):
    whole = D.evaluate(backend="dense")
    for backend in backends:
        with le.options(backend=backend):
            assert torch.equal(D.evaluate(), whole)
            nearest = D.topk(4, largest=False).values
            assert torch.equal(nearest, whole.topk(4, largest=False).values)
            assert torch.equal((nearest[:, -1:] >= D).sum(1).evaluate(), (whole <= nearest[:, -1:]).sum(1))


def test_radius_from_topk_selects_as_many_neighbours():
    x = torch.randn(100, 3)
    D = le.ein(lambda i, j: (x[i] - x[j]).norm())
    assert (D.topk(4, largest=False).values[:, -1:] >= D).sum(1).evaluate().tolist() == [4] * 100


@cases("spelling", SPELLINGS)
def test_spelling_has_one_value(spelling):
    D = distances(spelling, (5,), torch.float32)
    for backend in BACKENDS:
        assert torch.equal(D.evaluate(backend=backend), D.evaluate(backend="dense"))
    assert_one_value(D, ["dense"])


@pytest.mark.parametrize(
    ("features", "dtype"),
    [((3,), torch.float64), ((70,), torch.float32), ((1100,), torch.float32), ((3, 50), torch.float64)],
    ids=str,
)
def test_any_number_of_features_has_one_value(features, dtype):
    assert_one_value(distances(SPELLINGS["norm"], features, dtype))


@pytest.mark.parametrize("backend", BACKENDS)
def test_extremes_and_parts_have_the_values_of_the_whole(backend):
    D = distances(SPELLINGS["lengthscales"], (300,), torch.float32, n=9)
    whole = D.evaluate(backend="dense")
    with le.options(backend=backend):
        for part in (lambda t: t.amin(1), lambda t: t.min(0).values, lambda t: t[3, 5], lambda t: t.diagonal()):
            assert torch.equal(dense(part(D)), part(whole))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("features", [3, 48, 49, 1100])
def test_order_and_rounding_are_as_documented(features, dtype):
    def chain(differences):
        total = dtype(0)
        for difference in differences:
            total = dtype(Fraction(float(difference)) ** 2 + Fraction(float(total)))
        return total

    def in_blocks(differences):
        return sum(chain(differences[start : start + 32]) for start in range(0, len(differences), 32))

    def distance(d):
        if len(d) > 1024:
            return dtype(sum(float(in_blocks(d[start : start + 1024])) for start in range(0, len(d), 1024)))
        return chain(d) if len(d) <= 48 else in_blocks(d)

    x, y = np.random.default_rng(0).standard_normal((2, 3, features)).astype(dtype)
    a, b = torch.from_numpy(x), torch.from_numpy(y)
    found = le.ein(lambda i, j: (a[i] - b[j]).norm()).evaluate()
    assert found.tolist() == np.sqrt([[distance(p - q) for q in y] for p in x]).tolist()


@pytest.mark.parametrize("features", [3, 70])
def test_derivatives_change_no_value(features):
    x, y = randn(20, features, requires_grad=True), randn(30, features)

    def matrix(x):
        return le.ein(lambda i, j: (x[i] - y[j]).norm()).evaluate()

    plain = matrix(x.detach())
    assert torch.equal(matrix(x), plain)
    assert torch.equal(torch.vmap(lambda x: torch.func.vjp(matrix, x)[0])(x[None])[0], plain)
    assert torch.equal(torch.func.jvp(matrix, (x,), (x,))[0], plain)
    assert_matches_with_gradients(matrix(x), (x[:, None] - y).norm(dim=-1), [x])


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_square_keeps_its_value_beside_its_root(backend):
    x, length = torch.randn(60, 3), torch.tensor(0.7)
    r = le.ein(lambda i, j: (x[i] - x[j]).norm())
    D = (r / length) ** 2
    with le.options(backend=backend):
        radii = D.topk(4, largest=False).values[:, -1:]
        assert torch.where(radii >= D, 1 + r, 0).evaluate().count_nonzero(1).tolist() == [4] * 60


def test_broadcast_lazy_points_have_one_value():
    x, y = le.lazify(torch.randn(37, 5)), le.lazify(torch.randn(70, 5))
    assert_one_value((x[:, None] - y).square().sum(-1).sqrt())


def test_a_search_that_skips_pairs_finds_the_same_values():
    x = torch.rand(6000, 3)
    D = le.ein(lambda i, j: (x[i] - x[j]).norm() / 0.3)
    radii = D.topk(4, largest=False).values[:, -1:]
    rows = D[:200].evaluate(backend="dense")
    assert torch.equal(radii[:200], rows.topk(4, largest=False).values[:, -1:])
    assert torch.equal((radii >= D).sum(1).evaluate()[:200], (rows <= radii[:200]).sum(1))


@pytest.mark.parametrize("p", [1, 2, 3, float("inf")])
def test_cdist_is_torchs(p, backend):
    x, y = randn(4, 2, 3, 5, requires_grad=True), randn(6, 1, 1, 5)
    found = le.ein_arr(lambda i, j, b, m: torch.cdist(x[i], y[j], p)[b, m, 0])
    assert_matches_with_gradients(found, torch.cdist(x[:, None], y, p)[..., 0], [x])

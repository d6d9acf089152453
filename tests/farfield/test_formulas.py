"""Which formulas the far field takes, and that it keeps the tolerance on them."""

import math

import pytest
import torch

import lazyein as le
from lazyein.farfield import blocks, design
from tests.support.checks import assert_matches, cases, randn
from tests.support.far_field import CLOUDS, assert_keeps, both, cloud, forced, share_of_pairs

N = 1200


def norm(d):
    return d.norm(dim=-1)


def dot(a, b):
    return (a * b).sum(-1)


def coulomb(x, y):
    return lambda i, j: torch.where(norm(x[i] - y[j]) > 0, 1 / norm(x[i] - y[j]), 0)


def dipoles(x):
    normals = torch.randn_like(x)
    return lambda i, j: torch.where(i != j, dot(normals[j], x[i] - x[j]) / norm(x[i] - x[j]) ** 2, 0)


def weighted(x):
    a, b, keep = randn(N).exp(), randn(N), torch.rand(N) < 0.7
    return lambda i, j: torch.where(keep[j] & (i != j), a[i] * norm(x[i] - x[j]).log() * b[j], 0) / 3


def log_weights(x):
    f, g = randn(N), randn(N)
    return lambda i, j: ((f[i] + g[j] - (x[i] - x[j]).square().sum(-1)) / 0.5).exp()


def molecules(x):
    names = (x[:, 0] * 40).long() * 10**12 - (x[:, 1] * 40).long()
    return lambda i, j: (names[i] != names[j]) / (1e-3 + norm(x[i] - x[j]))


def projected(x):
    wide, axes = torch.cat([x, 0.01 * randn(N, 6)], 1), torch.eye(8, 2).double() + 0.1 * randn(8, 2)
    return lambda i, j: (-norm(wide[i] @ axes - wide[j] @ axes)).exp()


def varying_scale(x):
    def scale(a):
        return 0.3 + a[..., 0].square() + a[..., 1].sin().square()

    return lambda i, j: (-(x[i] - x[j]).square().sum(-1) / (scale(x[i]) + scale(x[j]))).exp() * scale(x[i]).sqrt()


def mixture(x):
    weights, scales = randn(6).abs(), torch.linspace(0.2, 1, 6).double()
    return lambda i, j: (weights * (-norm(x[i] - x[j])[..., None] / scales).exp()).sum(-1)


def on_the_globe(x):
    def place(a):
        return torch.stack([a[..., 0].cos() * a[..., 1].cos(), a[..., 0].cos() * a[..., 1].sin(), a[..., 0].sin()], -1)

    return lambda i, j: (-norm(place(x[i]) - place(x[j]))).exp()


def with_noise(x):
    noise = randn(N).abs()
    return lambda i, j: 2 / (1 + (x[i] - x[j]).square().sum(-1)) + (i == j) * noise[i] + 0.1


def own_diagonal(x):
    radii = randn(N).abs() + 0.1
    return lambda i, j: 1 / torch.where(i == j, radii[i], norm(x[i] - x[j]))


def pixels(x):
    places = (1000 * x).long()
    return lambda i, j: (1 + (places[i] - places[j]).square().sum(-1).double()).rsqrt()


def folded(x):
    return lambda i, j: (-((50 * x[i]).sin() - 50 * x[j] % 1).square().sum(-1)).exp()


FORMULAS = {
    "singular": lambda x: coulomb(x, x),
    "not invariant": lambda x: (
        lambda i, j: (-norm(x[i] - x[j]) * (1 + dot(x[i], x[j]))).exp() * (x[i, 0] - x[j, 1]).sin()
    ),
    "scaled axes": lambda x: lambda i, j: (-norm((x[i] - x[j]) / x.new_tensor([0.1, 5]))).exp(),
    "periodic": lambda x: lambda i, j: (-(math.pi * (x[i] - x[j])).sin().square().sum(-1)).exp(),
    "of the indices": lambda x: lambda i, j: 1 / (1 + (i / N - (j / N) ** 2).double().abs()),
    **{f.__name__: f for f in (dipoles, weighted, log_weights, molecules, projected, varying_scale, mixture)},
    **{f.__name__: f for f in (on_the_globe, with_noise, own_diagonal, pixels, folded)},
}


@cases("formula", FORMULAS)
def test_a_formula_of_points_is_interpolated_within_the_tolerance(formula):
    lazy, dense = both(formula(cloud(N, 2)), N, N)
    approximation = lazy.approximate(1e-3)
    assert_keeps(1e-3, approximation, dense)
    assert share_of_pairs(approximation) < 0.6


@pytest.mark.parametrize("kind", CLOUDS)
@pytest.mark.parametrize(("axes", "tol", "dtype"), [(1, 1e-9, torch.float64), (2, 1e-4, torch.float32)])
def test_any_cloud_of_points(kind, axes, tol, dtype):
    x = cloud(N, axes, kind, dtype)
    approximation = le.ein(coulomb(x, x)).approximate(tol)
    assert_keeps(tol, approximation, both(coulomb(x.double(), x.double()), N, N)[1])
    assert share_of_pairs(approximation) < 0.8


def test_the_sides_may_differ_in_size_and_dimension(streaming_backend):
    x, y = cloud(150, 3), cloud(330, 2) + 0.9
    lazy, dense = both(lambda i, j: 1 / (norm(x[i, :2] - y[j]) + x[i, 2] + 0.5), 150, 330)
    approximation = lazy.approximate(1e-2)
    assert_keeps(1e-2, approximation, dense)
    assert share_of_pairs(approximation) < 0.5


SPELLINGS = {
    "shifted": lambda r, eye: 1 / (r + eye) - eye,
    "filled": lambda r, eye: (1 / r).masked_fill(eye.bool(), 0),
    "chosen": lambda r, eye: torch.where(eye > 0, 0, r**-1),
    "replaced": lambda r, eye: torch.nan_to_num(1 / r, posinf=0),
}


@cases("spelling", SPELLINGS)
def test_ways_to_leave_out_the_diagonal(spelling):
    x = cloud(N, 2)
    lazy, dense = both(lambda i, j: norm(x[i] - x[j]), N, N)
    approximation = spelling(lazy, le.eye(N, dtype=torch.float64)).approximate(1e-3)
    assert_keeps(1e-3, approximation, spelling(dense, torch.eye(N).double()))
    assert share_of_pairs(approximation) < 0.6


def test_a_value_that_only_the_diagonal_reads_stays_with_its_row(monkeypatch):
    monkeypatch.setattr(design, "MARGIN", math.inf)
    t, own = cloud(N, 1)[:, 0], -3.0 * (torch.arange(N) < 3).double()
    lazy, dense = both(lambda i, j: (-torch.where(i == j, own[i], ((t[i] - t[j]) / 1e-5) ** 2)).exp(), N, N)
    assert_keeps(1e-3, lazy.approximate(1e-3), dense)


def test_integers_too_large_for_floats_are_subtracted_exactly():
    times, v = torch.randint(1000, (N,)) + 2**60, randn(N)
    lazy, dense = both(lambda i, j: 1 / (1 + (times[i] - times[j]).double().square()), N, N)
    assert_matches(lazy.approximate(1e-3) @ v, dense @ v)


def test_three_dimensions():
    x = cloud(3000, 3)
    lazy, dense = both(coulomb(x, x), 3000, 3000)
    assert_keeps(1e-2, lazy.approximate(1e-2), dense)
    assert share_of_pairs(lazy.approximate(1e-2)) < 0.6


def test_batches_broadcast_against_the_vectors():
    x, scales = torch.stack([cloud(500, 1), cloud(500, 1)]), torch.tensor([0.1, 1, 3]).double()
    lazy = le.ein(lambda a, b, i, j: (-norm(x[a, i] - x[a, j]) / scales[b]).exp())
    dense = (-torch.cdist(x, x, p=1)[:, None] / scales[:, None, None]).exp()
    approximation, vectors = lazy.approximate(1e-7), randn(2, 1, 3, 500, 2)
    assert_matches(approximation @ vectors, dense @ vectors, 1e-5)
    assert_matches(vectors[0, 0, 0, :, 0] @ approximation, vectors[0, 0, 0, :, 0] @ dense, 1e-5)
    assert share_of_pairs(approximation) < 0.3


def spike(x):
    """It touches a handful of entries, in rows that a sample is unlikely to hold."""
    a, b = x[3], x[-3]
    return lambda i, j: (
        1 + 1e3 * (-((x[i] - a).square() + (x[j] - b).square()).sum(-1) * 1e6).exp() + dot(x[i], x[j]).sin()
    )


HIDDEN = {
    "thin ring": lambda x: lambda i, j: 1 + 30 * (-(((norm(x[i] - x[j]) - 0.5) / 1e-4) ** 2)).exp(),
    "thin algebraic ring": lambda x: lambda i, j: 1 + 1e-9 / (1e-11 + (norm(x[i] - x[j]) - 0.5) ** 2),
    "kink": lambda x: lambda i, j: (norm(x[i] - x[j]) - 0.3).abs(),
    "step": lambda x: lambda i, j: torch.where(norm(x[i] - x[j]) < 0.4, 1.0, 0.5).double(),
    "wave": lambda x: lambda i, j: (500 * norm(x[i] - x[j])).cos(),
    "nearest image": lambda x: lambda i, j: (-norm((x[i] - x[j] + 0.5) % 1 - 0.5)).exp(),
    "spike": spike,
}


@cases("formula", HIDDEN)
def test_blocks_that_are_not_smooth_run_exactly(formula, monkeypatch):
    monkeypatch.setattr(design, "MARGIN", math.inf)  # the blocks must be right without the check
    lazy, dense = both(formula(cloud(N, 2)), N, N)
    assert_keeps(1e-4, lazy.approximate(1e-4), dense)


def test_a_few_huge_rows_hide_nothing():
    x, scale = cloud(N, 2), torch.where(torch.arange(N) % 150 == 0, 1e8, 1).double()
    lazy, dense = both(lambda i, j: scale[i] * (-norm(x[i] - x[j])).exp(), N, N)
    assert_keeps(1e-4, lazy.approximate(1e-4), dense)


def test_the_check_catches_blocks_that_were_cut_too_coarsely(monkeypatch):
    monkeypatch.setattr(blocks, "LEAF_SHARES", {2: 1e6})
    x = cloud(N, 2)
    lazy, dense = both(coulomb(x, x), N, N)
    assert_keeps(1e-6, lazy.approximate(1e-6), dense)
    monkeypatch.setattr(design, "ATTEMPTS", 1)
    assert "its error on exact rows stays at" in str(lazy.approximate(1e-6).explain())


def in_five_dimensions(_):
    x = cloud(N, 5)
    return coulomb(x, x)


def from_a_table(x):
    table, kinds = randn(3, 3), torch.randint(3, (N,))
    return lambda i, j: table[kinds[i], kinds[j]] * (-norm(x[i] - x[j])).exp()


REFUSED = {
    "5 dimensions": in_five_dimensions,
    "a stored value for each pair": from_a_table,
    "int64 values": lambda x: lambda i, j: (i < j) * (-norm(x[i] - x[j])).exp(),
    "nothing bounds": lambda x: lambda i, j: torch.special.airy_ai(norm(x[i] - x[j])),
    "not finite": lambda x: lambda i, j: 1 / norm(x[i] - x[j]),
    "complex": lambda x: lambda i, j: (1j * norm(x[i] - x[j])).exp(),
    "a few products": lambda x: lambda i, j: x[i, 0] * x[j, 1] + 1,
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_cannot_be_interpolated_is_exact_and_says_why(reason):
    lazy, dense = both(REFUSED[reason](cloud(N, 2)), N, N)
    vectors = randn(N, 2).to(dense.dtype)
    assert_matches(lazy.approximate(1e-2) @ vectors, dense @ vectors)
    assert reason in str(lazy.approximate(1e-2).explain()).partition("is exact, because")[2]


def test_it_is_exact_where_blocks_would_save_nothing(monkeypatch):
    monkeypatch.setattr(blocks, "MAX_WORK", 0.5)
    assert "too few of its blocks are smooth" in str(le.ein(HIDDEN["wave"](cloud(N, 2))).approximate(1e-3).explain())


def test_a_small_tree_is_given_up_if_its_check_would_cost_what_it_saves(monkeypatch):
    x = cloud(N, 2)
    lazy = le.ein(coulomb(x, x))
    monkeypatch.setattr(blocks, "MAX_WORK", 1.5 * share_of_pairs(lazy.approximate(1e-3)))
    assert "too few of its blocks are smooth" in str(lazy.approximate(1e-3).explain())
    monkeypatch.setattr(blocks, "CHECK_COST", 0)
    assert "is exact" not in str(lazy.approximate(1e-3).explain())


def test_a_tolerance_below_rounding_gives_the_exact_product():
    x, v = cloud(N, 2, dtype=torch.float32), torch.randn(N)
    lazy = le.ein(coulomb(x, x))
    assert torch.equal(lazy.approximate(1e-7) @ v, lazy @ v)
    assert "too coarse" in str(lazy.approximate(1e-7).explain())


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("where", ["points", "vector"])
def test_nan_and_infinity_spread_as_in_the_exact_product(value, where):
    x, v = cloud(N, 2), randn(N)
    (x if where == "points" else v)[5] = value
    lazy, dense = both(lambda i, j: (-norm(x[i] - x[j])).exp(), N, N)
    assert_matches(lazy.approximate(1e-3) @ v, dense @ v)


def test_one_infinite_entry_stays_in_its_row():
    x, v = cloud(5000, 1), randn(5000)
    x[11] = x[4000]
    lazy = le.ein(lambda i, j: torch.where(i != j, 1 / norm(x[i] - x[j]), 0))
    with forced(leaf=64):
        assert (lazy.approximate(1e-3) @ v).isinf().nonzero().flatten().tolist() == [11, 4000]

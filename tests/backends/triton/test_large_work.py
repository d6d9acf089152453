"""The kernels that only large reductions get: those that go row by row, and those with a loop inside the mask."""

import pytest
import torch
from torch import inf, nan

import lazyein as le
from lazyein.backends.triton import fused
from lazyein.runtime import autograd
from tests.support.backends import DEVICE, allowing_tf32
from tests.support.checks import assert_matches, assert_matches_with_gradients, cases
from tests.support.kernels import dense_gaussian, gaussian

pytestmark = pytest.mark.usefixtures("large_work")

# Two lanes for each thread, and a few over. Several whole blocks of rows, and a ragged one.
LANES, ROWS = 131, 19


@pytest.fixture(autouse=True)
def one_chunk(monkeypatch, large_work):
    monkeypatch.setattr(fused, "MIN_CHUNK_ROWS", 10**6)


def normal(*shapes):
    return [torch.randn(shape).to(DEVICE) for shape in shapes]


def indices(*sizes):
    return torch.meshgrid(*(torch.arange(size, device=DEVICE) for size in sizes), indexing="ij")


def row_by_row(lazy):
    assert "row by row" in str(lazy.explain())
    return lazy


@cases(
    "reduce",
    {
        "sum": lambda t: t.sum(1),
        "prod": lambda t: (1 + t).prod(1),
        "amax": lambda t: (-t).amax(1),
        "argmin": lambda t: (4 * t).round().argmin(1),
        "any": lambda t: (t > 0.9).any(1),
        "count": lambda t: (t > 0.5).sum(1),
        "logsumexp": lambda t: (200 * t).logsumexp(1),
    },
)
@pytest.mark.parametrize("special", [0, nan], ids=str)
def test_reduction(reduce, special):
    x, y = normal((LANES, 2), (ROWS, 2))
    x[5, 0], y[-1, 1] = special, inf
    assert_matches(row_by_row(reduce(gaussian(x, y))), reduce(dense_gaussian(x, y)))


@pytest.mark.parametrize(("features", "columns"), [(3, 1), (2, 9), (17, 1)])
def test_product_and_its_gradient(features, columns):
    x, y, v = normal((LANES, features), (ROWS, features), (ROWS, columns))
    x, y = x.div(features).requires_grad_(), y / features
    assert_matches_with_gradients(row_by_row(gaussian(x, y) @ le.lazify(v)), dense_gaussian(x, y) @ v, [x])


@cases(
    "arrange",
    {
        "aligned": lambda y: y,
        "offset": lambda y: y.new_empty(y.numel() + 1)[1:].view_as(y).copy_(y),
        "transposed": lambda y: y.mT.contiguous().mT,
        "sliced": lambda y: torch.cat([y, y], -1)[..., :3],
    },
)
@pytest.mark.parametrize("rows", [8, 9])
def test_rows_are_loaded_in_packs_only_where_memory_has_them(rows, arrange):
    x, y = normal((LANES, 3), (2, rows, 3))
    y = arrange(y)
    lazy = le.ein(lambda b, i, j: (x[i] - y[b, j]).square().sum().sqrt()).sum(2)
    assert_matches(row_by_row(lazy), (x[:, None] - y[:, None]).norm(dim=-1).sum(2))


def test_discarded_rows_and_the_padding_add_nothing():
    x, y, v = normal((LANES,), (ROWS,), (ROWS, 8))
    v[2, 3], v[-1, 4] = nan, inf
    lazy = le.ein(lambda i, j, c: torch.where(x[i] > y[j], (x[i] - y[j]).exp() * v[j, c], 0)).sum(1)
    terms = torch.where((x[:, None] > y)[..., None], (x[:, None] - y).exp()[..., None] * v, 0)
    assert_matches(row_by_row(lazy), terms.sum(1))


def test_tensor_cores_take_over_if_tf32_is_allowed():
    x, y, v = normal((LANES, 2), (ROWS, 2), (ROWS, 16))
    lazy = row_by_row(gaussian(x, y) @ le.lazify(v))
    assert "intrinsics.dot" not in lazy.explain().steps[-1].code()
    with allowing_tf32():
        assert "intrinsics.dot" in lazy.explain().steps[-1].code()
        assert_matches(lazy, dense_gaussian(x, y) @ v, 1e-2)


MASKS = {
    "causal": lambda i, j: i + 20 >= j,
    "band": lambda i, j: (i - j < 270) & (j - i < 150),
    "outside a band": lambda i, j: ~((i - j < 9) & (j - i < 9)),
    "window or prefix": lambda i, j: (abs(i - j) < 5) | (j < 130),
}


@cases("mask", MASKS)
def test_attention_inside_and_at_the_edge_of_a_mask(mask):
    q, k, v = (part.bfloat16() for part in normal((260, 16), (400, 16), (400, 16)))
    lazy = le.ein(lambda i, j: torch.where(mask(i, j), torch.dot(q[i], k[j]) / 3, -inf)).softmax(-1) @ le.lazify(v)
    assert "".join(step.code() for step in lazy.explain().steps).count("in range(") == 2
    expected = torch.where(mask(*indices(260, 400)), q.double() @ k.double().T / 3, -inf).softmax(-1) @ v.double()
    assert_matches(lazy, expected.bfloat16(), 5e-3)


@cases("mask", {"from the middle": lambda i, j: (j < 9) | (j > i + 1), "not": lambda i, j: ~((j > i + 17) | (i > 128))})
def test_rows_inside_and_at_the_edge_of_a_mask(mask):
    x, y = normal((LANES,), (41,))
    lazy = le.ein(lambda i, j: torch.where(mask(i, j), (x[i] - y[j]).abs(), 0)).sum(1)
    assert_matches(row_by_row(lazy), torch.where(mask(*indices(LANES, 41)), (x[:, None] - y).abs(), 0).sum(1))


@pytest.mark.parametrize("lanes", [40, LANES])
def test_gradients_keep_their_products_and_drop_what_a_later_step_discards(lanes, monkeypatch):
    monkeypatch.setattr(autograd, "_are_readable", lambda *_: False)  # as on a GPU
    x, y, v = normal((ROWS, 2), (lanes, 2), (lanes, 8))
    x[3], is_kept = nan, torch.arange(ROWS, device=DEVICE) != 3
    v.requires_grad_()
    sums = gaussian(x, y) @ le.lazify(v)
    result = le.ein(lambda i, c: torch.where(is_kept[i], sums[i, c], 0)).evaluate()
    (gradient,) = torch.autograd.grad(result.sum(), v)
    assert_matches(gradient, dense_gaussian(x[is_kept], y).sum(0)[:, None].expand_as(v))

"""What is particular to GPU kernels: their tiles, matrix products, split reductions and scatters."""

import pytest
import torch
from torch import inf, nan

import lazyein as le
from tests.support.backends import DEVICE, allowing_tf32, nothing_stored
from tests.support.checks import assert_matches, cases, dense
from tests.support.kernels import dense_gaussian, gaussian

pytestmark = pytest.mark.usefixtures("gpu_tiles")


def normal(*shapes, dtype=torch.float32):
    return [torch.randn(shape).to(DEVICE, dtype) for shape in shapes]


def code(lazy):
    return "\n".join(step.code() for step in lazy.explain().steps if step.strategy == "fused")


def indices(*sizes):
    return torch.meshgrid(*(torch.arange(size, device=DEVICE) for size in sizes), indexing="ij")


def assert_close_with_gradients(f, reference, inputs, tolerance):
    """Against float64."""
    weights = None
    results = []
    for function, dtype in ((f, inputs[0].dtype), (reference, torch.float64)):
        leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in inputs]
        output = function(*leaves)
        weights = torch.randn_like(output) if weights is None else weights.to(dtype)
        results.append([output, *torch.autograd.grad(output, leaves, weights)])
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() <= tolerance * expected.norm()


def causal_scores(q, k):
    return le.ein(lambda h, i, j: torch.where(i >= j, torch.dot(q[h, i], k[h, j]) / 4, -inf))


def dense_attention(q, k, v):
    i, j = indices(q.shape[1], k.shape[1])
    return torch.where(i >= j, q @ k.mT / 4, -inf).softmax(-1) @ v


@cases(
    "reduce",
    {
        "sum": lambda t: t.sum(1),
        "prod": lambda t: (1 + t / 100).prod(1),
        "amax": lambda t: (-t).amax(1),
        "argmin": lambda t: t.argmin(1),
        "any": lambda t: (t > 0.99).any(1),
        "logsumexp": lambda t: (50 * t).logsumexp(1),
        "topk": lambda t: t.topk(5).indices,
    },
)
def test_split_reduction(reduce):
    x, y = normal((131, 2), (403, 2), dtype=torch.float64)
    assert_matches(reduce(gaussian(x, y)), reduce(dense_gaussian(x, y)))


@pytest.mark.no_kernel
def test_few_outputs_split_the_rows():
    x, y = normal((3, 2), (100_000, 2))
    assert "chunks of rows" in str(gaussian(x, y).sum(1).explain())


def test_first_of_equal_extremes_wins_across_chunks():
    x, y = torch.ones(40, device=DEVICE), torch.zeros(600, device=DEVICE)
    y[[150, 151, 500]] = 1
    assert le.ein(lambda i, j: torch.minimum(x[i], y[j])).argmax(1).evaluate().tolist() == [150] * 40


def test_top_k_of_the_worst_possible_keys_gives_distinct_rows():
    x, y = torch.zeros(3, dtype=torch.int64, device=DEVICE), torch.full((300,), 2**63 - 1, device=DEVICE)
    rows = le.ein(lambda i, j: x[i] | y[j]).topk(7, largest=False).indices
    assert all(len(set(row)) == 7 for row in rows.tolist())


def test_sum_of_what_no_row_changes_counts_every_row_once():
    x, y = normal((5,), (77,))
    assert_matches(le.ein(lambda i, j: torch.where(y[j] < inf, x[i], 0)).sum(1), 77 * x)


@pytest.mark.parametrize(("features", "columns"), [(3, 1), (3, 9), (20, 3), (40, 140)])
@nothing_stored()
def test_gaussian_product_and_its_gradients(features, columns):
    x, y, v = normal((45, features), (70, features), (70, columns))
    inputs = [x / features**0.5, y / features**0.5, v]
    assert_close_with_gradients(
        lambda x, y, v: gaussian(x, y) @ v, lambda x, y, v: dense_gaussian(x, y) @ v, inputs, 2e-6
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.float16, 3e-3), (torch.bfloat16, 3e-2)])
def test_causal_attention_and_its_gradients(dtype, tolerance):
    inputs = normal((2, 70, 24), (2, 83, 24), (2, 83, 20), dtype=dtype)
    assert_close_with_gradients(lambda q, k, v: causal_scores(q, k).softmax(-1) @ v, dense_attention, inputs, tolerance)


@pytest.mark.no_kernel
def test_wide_features_are_a_matrix_product_and_distances_are_not():
    (x,) = normal((100, 32))
    assert "intrinsics.dot" in code(le.ein(lambda i, j: torch.dot(x[i], x[j]).tanh()).sum(1))
    assert "intrinsics.dot" not in code(gaussian(x, x).sum(1))


def test_float32_weights_are_not_rounded_for_half_values():
    x, v = *normal((60, 2)), *normal((60, 16), dtype=torch.bfloat16)
    K = gaussian(x, x)
    actual = le.ein(lambda i, c: le.sum(lambda j: K[i, j] * v[j, c].float()))
    assert_matches(actual, dense_gaussian(x, x) @ v.float())


def test_tf32_only_when_torch_allows_it():
    (x,) = normal((100, 32))
    lazy = le.ein(lambda i, j: torch.dot(x[i], x[j]).tanh()).sum(1)
    assert "tf32" not in code(lazy)
    with allowing_tf32():
        assert "tf32" in code(lazy)
        rough = lazy.evaluate()
    expected = (x.double() @ x.double().T).tanh().sum(1).float()
    assert_matches(lazy, expected)
    assert_matches(rough, expected, 3e-2)
    assert not torch.equal(rough, lazy.evaluate())


def test_padding_does_not_leak_into_a_matrix_product():
    # Both factors are infinite where a padded load gives 0.
    x, v = (part.abs() + 1 for part in normal((21,), (21, 9)))
    actual = le.ein(lambda i, j: 1 / (x[i] * x[j] + x[j])) @ (1 / v)
    assert_matches(actual, (1 / (x[:, None] * x + x)) @ (1 / v))


def test_discarded_nan_stays_out_of_a_masked_matrix_product():
    x, v = normal((40,), (40, 16))
    v[25, 3], v[30, 4] = nan, inf
    lazy = le.ein(lambda i, j, c: torch.where(x[i] > x[j], (x[i] - x[j]).exp() * v[j, c], 0)).sum(1)
    assert "intrinsics.dot" in code(lazy)
    assert_matches(lazy, torch.where((x[:, None] > x)[..., None], (x[:, None] - x).exp()[..., None] * v, 0).sum(1))


@cases("mask", {"band": lambda i, j: abs(i - j) < 9, "window or prefix": lambda i, j: (abs(i - j) < 5) | (j < 3)})
def test_blocks_outside_a_mask_are_not_read(mask):
    # A product with the mask spreads NaN from every block that is computed.
    (x,) = normal((700,))
    y = x.clone()
    y[400:420] = nan
    result = le.ein(lambda i, j: mask(i, j) * (x[i] - y[j]).cos()).sum(1).evaluate()
    assert_matches(result[:128], (mask(*indices(700, 700)) * (x[:, None] - x).cos()).sum(1)[:128])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_scatter_is_accurate_at_every_scale(dtype):
    limits = torch.finfo(dtype)
    scales = torch.tensor([limits.tiny, 1e-20, 1, 1e20, limits.max / 2**14], dtype=dtype, device=DEVICE)
    x, table = *normal((60,), dtype=dtype), torch.ones(5, dtype=dtype, device=DEVICE, requires_grad=True)
    lazy = le.ein(lambda i, j: (x[i] - x[j]).abs() * table[(i + j) % 5].relu() * scales[(i + j) % 5])
    lazy.sum(1).evaluate().backward(torch.ones_like(x))
    places = sum(indices(60, 60)) % 5
    terms = ((x[:, None] - x).abs() * scales[places]).double()
    expected = torch.stack([terms[places == place].sum() for place in range(5)])
    torch.testing.assert_close(table.grad, expected.to(dtype), rtol=8 * limits.eps, atol=0)


def test_scatter_keeps_infinities_and_nan_in_their_places():
    matrix = torch.ones(6, 6, device=DEVICE)
    matrix[0, 1], matrix[0, 2], matrix[1, 1], matrix[3, 0] = inf, inf, -inf, nan
    table = torch.ones(11, device=DEVICE, requires_grad=True)
    le.ein(lambda i, j: matrix[i, j] * table[i + j]).evaluate().backward(torch.ones_like(matrix))
    assert_matches(table.grad.cpu(), torch.tensor([1, inf, nan, nan, 5, 6, 5, 4, 3, 2, 1]))


def test_scatter_does_not_depend_on_the_order_of_its_terms():
    (weights,) = normal((50, 50))
    weights = weights * torch.logspace(-6, 6, 50, device=DEVICE)

    def gradient(matrix):
        table = torch.ones(99, device=DEVICE, requires_grad=True)
        le.ein(lambda i, j: matrix[i, j] * table[i + j]).evaluate().backward(torch.ones_like(matrix))
        return table.grad

    assert torch.equal(gradient(weights), gradient(weights.T.contiguous()))


def test_strided_and_broadcast_inputs():
    x, y = normal((40, 6), (3, 1))
    x, y = x[::2, 1::2], y.expand(3, 50).T
    assert_matches(gaussian(x, y).sum(1), dense_gaussian(x, y).sum(1))


def test_index_arithmetic_is_narrow_only_where_it_fits():
    small, large = (le.ein(lambda i, j: (i * scale + j) % 1001, shape=(9, 9)).sum(1) for scale in (7, 2**40))  # noqa: B023
    assert "tl.program_id(0).to(tl.int32)" in code(small)
    assert "tl.program_id(0).to(tl.int64)" in code(large)
    assert large.evaluate().tolist() == [sum((i * 2**40 + j) % 1001 for j in range(9)) for i in range(9)]


def tanh_scores(q, k):
    return le.ein(lambda i, j: torch.dot(q[i], k[j]).tanh())


FINISHES = {
    "entries": lambda t, v: t * 2,
    "amax": lambda t, v: t.amax(1),
    "top-k": lambda t, v: t.topk(4).values,
    "logsumexp": lambda t, v: t.logsumexp(1),
    "two kinds of columns": lambda t, v: t @ v[:, :9] @ v[:9, :3] + (t * t) @ v[:, 9:12],
}


@pytest.mark.parametrize(("lanes", "features"), [(2, 16), (37, 17), (5, 130)])
@cases("finish", FINISHES)
@nothing_stored()
def test_inner_products_under_every_kind_of_kernel(finish, lanes, features):
    q, k, v = normal((lanes, features), (41, features), (41, 12))
    assert_close_with_gradients(
        lambda q, k: dense(finish(tanh_scores(q, k), v)),
        lambda q, k: finish((q @ k.T).tanh(), v.double()),
        [q / features**0.5, k],
        1e-5,
    )


@cases("finish", FINISHES)
@nothing_stored()
def test_inner_products_whose_length_is_an_argument(finish):
    q, k, v = normal((18, 1030), (41, 1030), (41, 12))
    expected = finish((q.double() / 32 @ k.double().T).tanh(), v.double())
    assert_matches(finish(tanh_scores(q / 32, k), v), expected.float())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("channels", [(2, 3), (3, 20), (20, 40)], ids=str)
@nothing_stored()
def test_two_axes_of_channels(channels, dtype):
    x, y, v = normal((9, 2), (19, 2), (19, *channels), dtype=dtype)
    K = gaussian(x, y)
    lazy = le.ein(lambda i, a, b: le.sum(lambda j: K[i, j] * v[j, a, b]))
    assert_matches(lazy, torch.einsum("ij,jab->iab", dense_gaussian(x, y), v))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["amax", "argmin", "prod", "logsumexp"])
def test_reductions_of_half_values(name, dtype):
    (x,) = normal((300,), dtype=dtype)
    x = 1 + x / 50
    lazy = le.ein(lambda i, j: torch.where(i > j, x[:9][i], x[j]))
    wanted = getattr(torch.where(torch.gt(*indices(9, 300)), x[:9, None], x).float(), name)(1)
    assert_matches(getattr(lazy, name)(1), wanted if name == "argmin" else wanted.to(dtype))

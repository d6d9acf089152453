"""Sums over many features or columns, as matrix products: of BLAS in tiles, or within a kernel."""

import math

import pytest
import torch
import torch.nn.functional as F

import lazyein as le
from tests.support.backends import nothing_stored
from tests.support.checks import assert_matches, assert_matches_with_gradients, cases, randn
from tests.support.memory import with_peak_bytes

PRODUCTS = "matrix products and LLVM kernels"
EXPANDED = "close pairs subtract first"
N, M, D = 70, 150, 101


def differences(x, y):
    return x[:, None] - y


def clusters(count, features, dtype=torch.float64, spread=1e-3):
    """Three tight clusters far from one another and from zero, with some points repeated."""
    centres = 10 + torch.randn(3, features, dtype=dtype, generator=torch.Generator().manual_seed(1))
    points = centres[torch.arange(count) % 3] + spread * torch.randn(count, features, dtype=dtype)
    points[:3] = centres
    return points


def contrastive(scores):
    labels = torch.arange(scores.shape[0])
    return F.cross_entropy(scores, labels) + F.cross_entropy(scores.T, labels)


def test_a_contrastive_loss_computes_its_scores_once_in_each_pass(products):
    x, y, t = randn(M, D, requires_grad=True), randn(M, D, requires_grad=True), randn(requires_grad=True)
    loss = contrastive(le.ein(lambda i, j: F.cosine_similarity(x[i], y[j], dim=0) * t))
    assert_matches_with_gradients(loss, contrastive(F.normalize(x) @ F.normalize(y).T * t), [x, y, t])
    assert products.count(PRODUCTS) == 2 and not products.refusals


def test_a_product_and_its_transpose_read_the_same_tensors(products):
    x, y = randn(M, D, requires_grad=True), randn(M, D, requires_grad=True)
    assert_matches_with_gradients(contrastive(le.lazify(x) @ le.lazify(y).T), contrastive(x @ y.T), [x, y])
    assert products.count(PRODUCTS) == 2


@pytest.mark.parametrize("backend", ["dense", "tiled"])
def test_sums_along_both_loops_run_without_products(products, backend):
    x, y = randn(M, D, requires_grad=True), randn(M, D, requires_grad=True)
    with le.options(backend=backend):
        assert_matches_with_gradients(contrastive(le.ein(lambda i, j: x[i] @ y[j])), contrastive(x @ y.T), [x, y])


DISTANCES = {
    "squared": lambda d, scales: (d**2).sum(-1) / scales[0],
    "norm": lambda d, scales: d.norm(dim=-1) / scales[0],
    "lengthscales": lambda d, scales: (d / scales).square().sum(-1),
}


@cases("distance", DISTANCES)
def test_distances_and_their_gradients(expanding, distance):
    x, y, v = clusters(N, D, spread=0.1).requires_grad_(), clusters(M, D, spread=0.1).requires_grad_(), randn(M)
    scales = (10 + torch.rand(D, dtype=torch.float64)).requires_grad_()
    found = le.ein(lambda i, j: torch.exp(-distance(x[i] - y[j], scales))) @ v
    assert_matches_with_gradients(found, torch.exp(-distance(differences(x, y), scales)) @ v, [x, y, scales])
    assert expanding.count(EXPANDED) >= 2 and not expanding.refusals


def test_close_pairs_lose_no_digits(expanding):
    """Expanded, these distances would be wrong in their first digit."""
    x, y = (clusters(count, D, torch.float32).requires_grad_() for count in (N, M))
    found = le.ein(lambda i, j: torch.exp(-1e4 * ((x[i] - y[j]) ** 2).sum())).sum(1).log().evaluate()
    wanted = (-1e4 * differences(x.double(), y.double()).square().sum(-1)).logsumexp(1)
    assert (found - wanted).abs().max() < 2e-6
    for ours, theirs in zip(*(torch.autograd.grad(each.sum(), [x, y]) for each in (found, wanted)), strict=True):
        assert ((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).median() < 1e-6
    assert expanding.count(EXPANDED) >= 2 and not expanding.refusals


@pytest.mark.parametrize("dim", [0, 1])
def test_huge_scores_are_rounded_alike_in_both_passes(expanding, dim):
    """One rounding of the outlier's scores is 32, so its weights would be far from adding up to 1."""
    x, y = torch.randn(300, 40), torch.randn(310, 40)
    x[7] *= 1e3
    y[200] *= 1e3
    x.requires_grad_(), y.requires_grad_()
    scores = le.ein(lambda i, j: -5 * ((x[i] - y[j]) ** 2).sum())
    found = scores.logsumexp(dim).sum().evaluate()
    wanted = (-5 * differences(x.double(), y.double()).square().sum(-1)).logsumexp(dim).sum()
    for ours, theirs in zip(*(torch.autograd.grad(each, [x, y]) for each in (found, wanted)), strict=True):
        assert (ours - theirs).norm() < 1e-5 * theirs.norm()
    assert len(expanding.refusals) == expanding.count(PRODUCTS)


@pytest.mark.parametrize("value", [math.nan, math.inf, 1.5e19, 3e38])
def test_special_points_give_what_the_direct_form_gives(expanding, value):
    x, y = torch.randn(N, D), torch.randn(M, D)
    x[5, 3] = y[77, 3] = y[78, 4] = value
    found = le.ein(lambda i, j: torch.exp(-((x[i] - y[j]) ** 2).sum() / D)).sum(1)
    assert_matches(found, torch.exp(-differences(x, y).square().sum(-1) / D).sum(1))
    assert expanding.refusals


def test_a_discarded_nan_stays_out_of_the_gradient(expanding):
    x, y = randn(N, D, requires_grad=True), randn(M, D)
    y[7] = math.nan
    is_valid = ~y.isnan().any(1)
    found = le.ein(lambda i, j: torch.where(is_valid[j], (x[i] @ y[j]).sin(), 0)).sum(1)
    assert_matches_with_gradients(found, (x @ y[is_valid].T).sin().sum(1), [x])


def test_a_compared_distance_stays_direct(expanding):
    x, y = torch.randn(N, D), torch.randn(M, D)
    squares = le.ein(lambda i, j: ((x[i] - y[j]) ** 2).sum())
    radii = squares.topk(5, largest=False).values[:, -1:]
    assert torch.where(squares <= radii, squares / squares, 0).sum(1).evaluate().tolist() == [5] * N
    assert not expanding.count(EXPANDED)


def test_masked_attention_over_a_batch_with_strided_inputs(products):
    q, k, v = (randn(40, M, 2, requires_grad=True) for _ in range(3))
    scores = le.ein(lambda b, i, j: torch.where(j <= i, q[:, i, b] @ k[:, j, b], -math.inf), (2, M, M))
    wanted = F.scaled_dot_product_attention(*(each.permute(2, 1, 0) for each in (q, k, v)), is_causal=True, scale=1)
    assert_matches_with_gradients(scores.softmax(-1) @ v.permute(2, 1, 0), wanted, [q, k, v])
    assert products.count(PRODUCTS) and not products.refusals


def test_keys_that_are_also_values(products):
    x, y = randn(N, D, requires_grad=True), randn(M, D, requires_grad=True)
    found = le.ein(lambda i, j: x[i] @ y[j] / 10).softmax(1) @ y
    assert_matches_with_gradients(found, (x @ y.T / 10).softmax(1) @ y, [x, y])
    assert products.count(PRODUCTS) == 2 and not products.refusals


def test_second_derivatives(products):
    x, y = randn(N, D, requires_grad=True), randn(M, D, requires_grad=True)

    def slope(total):
        return torch.autograd.grad(total, x, create_graph=True)[0]

    found = le.ein(lambda i, j: torch.exp(-((x[i] - y[j]) ** 2).sum() / D)).sum().evaluate()
    wanted = torch.exp(-differences(x, y).square().sum(-1) / D).sum()
    assert_matches_with_gradients(slope(found), slope(wanted), [x, y])


@pytest.mark.parametrize("budget", [None, 150_000])
@nothing_stored()
def test_kernels_take_any_number_of_features_and_columns(budget):
    pytest.importorskip("llvmlite")
    x, y, v = randn(9, 1100), randn(20, 1100), randn(20, 1030)
    with le.options(backend="llvm", max_memory=budget):
        found = le.ein(lambda i, j: torch.exp(-(x[i] - y[j]).abs().mean())) @ v
    assert_matches(found, torch.exp(-differences(x, y).abs().mean(-1)) @ v)


def test_a_large_contrastive_loss_takes_products_and_keeps_its_budget():
    pytest.importorskip("llvmlite")
    x, y, budget = torch.randn(1500, 256, requires_grad=True), torch.randn(1500, 256), 8_000_000
    with le.options(max_memory=budget):
        loss = contrastive(le.ein(lambda i, j: x[i] @ y[j] / 16))
        assert PRODUCTS in repr(loss.explain())
        value, forward = with_peak_bytes(loss.evaluate)
    assert max(forward, with_peak_bytes(value.backward)[1]) <= budget
    assert_matches(value.detach(), contrastive(x.detach() @ y.T / 16))


@pytest.mark.parametrize("scale", [10, 0.5])
def test_a_softmax_of_a_gram_matrix_has_one_sum_for_its_gradient(scale):
    pytest.importorskip("llvmlite")
    z, partners = (randn(M, 40) / 6).requires_grad_(), torch.arange(M).roll(1)
    scores = (scale * le.lazify(z) @ le.lazify(z).T).masked_fill(le.eye(M) > 0, -math.inf)
    wanted = F.cross_entropy((scale * z @ z.T).fill_diagonal_(-math.inf), partners)
    with le.options(backend="llvm"):
        assert_matches_with_gradients(F.cross_entropy(scores, partners), wanted, [z])
        lines = repr(scores.logsumexp(1).explain(backward=True)).splitlines()
    assert sum("+=" in line and "exp(" in line for line in lines) == (1 if scale > 1 else 2)


def test_few_points_with_many_features_have_their_scores_computed_once():
    """Scores of a million are rounded by 0.1, so a softmax of two versions of them would not add up to 1."""
    x, y = (30 + torch.randn(count, 1031) for count in (20, 30))
    with le.options(backend="llvm"):
        means = le.ein(lambda i, j: x[i] @ y[j]).softmax(1) @ torch.ones(30, 1031)
    torch.testing.assert_close(means, torch.ones(20, 1031))


def test_a_gradient_takes_products_with_more_features_than_points(products):
    x, y = randn(256, 300, requires_grad=True), randn(260, 300, requires_grad=True)
    found = le.ein(lambda i, j: torch.exp(-((x[i] - y[j]) ** 2).sum() / 300)).sum(1)
    assert_matches_with_gradients(found, torch.exp(-torch.cdist(x, y).square() / 300).sum(1), [x, y])
    assert products.count(PRODUCTS) == 2 and not products.refusals

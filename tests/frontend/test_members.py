"""Selections, statistics, losses and dropout of lazy tensors. Torch's operator database tries other arguments."""

import math
import pickle

import pytest
import torch
import torch.nn.functional as F

import lazyein as le
from tests.support import skipping
from tests.support.checks import assert_matches, assert_matches_with_gradients, cases, randn, strategies

N, M = 9, 13
PLACES = torch.arange(N * 4).view(N, 4) * 5 % M
LABELS = torch.tensor([3, 0, -100, 12, 3, 7, 7, 1, -100])
WEIGHTS = torch.linspace(0.5, 2, M, dtype=torch.float64)
SHARES = torch.linspace(0, 1, N * M, dtype=torch.float64).view(N, M)

OPERATIONS = {
    "gather": lambda K: K.gather(1, PLACES) + K.take_along_dim(PLACES[:1], 1),
    "flip and roll": lambda K: K.flip(0).roll((2, -15), (0, 1)).roll(3).sum(1),
    "spread": lambda K: K.var(1) + K.std(1, correction=2) + K.var(False),
    "norms": lambda K: K.norm(dim=0) + K.norm(0.5, 0) + torch.linalg.vector_norm(K, -math.inf, 0),
    "distances": lambda K: F.cosine_similarity(K[:, None], SHARES, -1) + F.pairwise_distance(F.normalize(K), SHARES),
    "counts": lambda K: torch.where(K > 0, K, math.nan).nansum(1) + K.relu().count_nonzero(1),
    "softmax": lambda K: F.softmax(K, 0) + F.log_softmax(K, dim=1),
    "labels": lambda K: F.cross_entropy(K, LABELS, WEIGHTS, label_smoothing=0.1),
    "probabilities": lambda K: torch.nn.CrossEntropyLoss(reduction="none")(K, SHARES),
    "likelihood": lambda K: F.nll_loss(K.log_softmax(1), LABELS, reduction="sum"),
}


def scores(x, y):
    return le.ein(lambda i, j: torch.sin(x[i] - y[j]).sum()), torch.sin(x[:, None] - y).sum(-1)


@cases("operation", OPERATIONS)
def test_values_and_gradients_are_torchs(operation, backend):
    x, y = randn(N, 2, requires_grad=True), randn(M, 2)
    lazy, dense = scores(x, y)
    assert isinstance(operation(lazy), le.LazyTensor)
    assert_matches_with_gradients(operation(lazy), operation(dense), [x])


@cases("operation", OPERATIONS)
def test_special_values_are_torchs(operation):
    dense = randn(N, M)
    dense[0, 0], dense[1, 5], dense[2, 2], dense[3, 3], dense[4] = math.nan, math.inf, math.nan, -math.inf, 0
    assert_matches(operation(le.lazify(dense)), operation(dense))


def test_l1_loss_keeps_the_weight_that_torch_does_not_pass_on():
    def loss(a, b=SHARES, weight=SHARES):
        return F.l1_loss(a, b, weight=weight)

    x = randn(N, M, requires_grad=True)
    by_rows = le.ein(lambda i: loss(x[i], SHARES[i], SHARES[i])) @ (SHARES.sum(1) / SHARES.sum())
    for found in (loss(le.lazify(x)), by_rows, le.jit(loss)(x)):
        assert_matches_with_gradients(found, loss(x), [x])


MISTAKES = {
    "label": lambda K: F.cross_entropy(K, LABELS + 1, ignore_index=-99),
    "negative label": lambda K: F.cross_entropy(K, LABELS, ignore_index=0),
    "too few labels": lambda K: F.cross_entropy(K, LABELS[1:]),
    "too few weights": lambda K: F.nll_loss(K, LABELS, WEIGHTS[1:]),
    "smoothing": lambda K: F.cross_entropy(K, LABELS, label_smoothing=2.0),
    "reduction": lambda K: F.nll_loss(K, LABELS, reduction="max"),
    "too many rows": lambda K: K[1:].gather(1, PLACES),
    "shifts": lambda K: K.roll((1, 2), 0),
    "features": lambda K: torch.cdist(K, K[:, :1]),
    "axis": lambda K: K.var(2),
    "probability": lambda K: F.dropout(K, 1.5, training=False),
    "integers": lambda K: F.dropout(K.long()),
}


@cases("mistake", MISTAKES)
def test_what_torch_refuses_is_refused_alike(mistake):
    lazy, dense = scores(randn(N, 2), randn(M, 2))
    with pytest.raises(Exception) as refusal:
        mistake(dense)
    with pytest.raises(refusal.type):
        mistake(lazy).evaluate()


DISTANCES = {
    "cdist": lambda x: torch.cdist(le.lazify(x), x),
    "norm": lambda x: le.ein(lambda i, j: x[i] - x[j]).norm(dim=-1),
    "broadcast": lambda x: torch.linalg.norm(le.lazify(x)[:, None] - x[None], dim=2),
}


@cases("distance", DISTANCES)
def test_a_distance_skips_as_the_written_one_does(distance):
    x = torch.rand(600, 2)
    found = []
    for D in (distance(x), le.ein(lambda i, j: (x[i] - x[j]).norm())):
        with skipping.forced() as shares, le.options(backend="llvm"):
            found.append((D.topk(3, largest=False).values, (D < 0.05).sum(1).evaluate(), shares.skipped))
    torch.testing.assert_close(*found, rtol=0, atol=0)
    assert len(shares.skipped) == 2 and min(shares.skipped) > 0.5


def test_a_contrastive_loss_stores_no_logits():
    x = torch.randn(4000, 8)
    loss = F.cross_entropy(F.dropout(le.ein(lambda i, j: x[i] @ x[j]), 0.1), torch.arange(4000))
    assert "fused" in strategies(loss.explain(max_memory="2MB"))


def test_dropout_has_one_mask(backend):
    x, y, v = randn(N, 2, requires_grad=True), randn(M, 2), randn(M, 2, requires_grad=True)
    lazy, dense = scores(x, y)
    dropped = torch.nn.Dropout(0.3)(lazy.softmax(1))
    expected = dense.softmax(1) * (dropped.evaluate(backend="dense") != 0) / 0.7
    assert_matches_with_gradients(dropped @ v, expected @ v, [x, v])
    assert_matches(pickle.loads(pickle.dumps(dropped)).T[3:, 2], expected.T[3:, 2])


def test_dropout_is_random_and_follows_the_generator():
    ones = le.lazify(torch.ones(())).expand(2, 300, 300)
    torch.manual_seed(1)
    first, second = (F.dropout(ones, 0.5).evaluate() - 1 for _ in range(2))
    torch.manual_seed(1)
    assert torch.equal(F.dropout(ones, 0.5).evaluate() - 1, first)
    others = [1, second, first.mT, *(first.roll(1, axis) for axis in range(3))]
    others.append(first.roll(1, 1) * first.roll(1, 2) * first.roll((1, 1), (1, 2)))
    assert all((first * other).mean().abs() < 0.013 for other in others)  # 5 standard errors
    assert torch.linalg.matrix_norm(first, 2).max() < 2.1 * 300**0.5
    assert (F.dropout(ones, 0.1) == 0).double().mean().item() == pytest.approx(0.1, abs=0.004)


def test_dropout_at_its_ends():
    K = le.lazify(torch.tensor([1, math.nan, math.inf]).half())
    assert F.dropout(K, 0.0) is K and F.dropout(K, training=False) is K and torch.dropout(K, 0.5, train=False) is K
    assert_matches(F.dropout(K, 1.0), F.dropout(K.evaluate(), 1.0))


@pytest.mark.parametrize("compiler", [le.jit, lambda f: torch.compile(le.jit(f), backend="eager", fullgraph=True)])
def test_a_compiled_function_draws_a_new_mask(compiler):
    def f(x, labels):
        return F.cross_entropy(F.dropout(le.ein(lambda i, j: x[i] @ x[j]).roll(1, 0)), labels).evaluate()

    compiled = compiler(f)
    for n in (7, 7, 9):
        x, labels = randn(n, 2), torch.arange(n)
        with torch.random.fork_rng():
            expected = f(x, labels)
        assert_matches(compiled(x, labels), expected)

"""Functions of a pair that people often write fuse, and have torch's values. Work on one side is done once."""

import math
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import linalg, special
from torch.distributions import MultivariateNormal

import lazyein as le
from tests.support.backends import COMPILERS
from tests.support.checks import assert_matches, assert_matches_with_gradients, cases, in_one_kernel, loop, randn

W = torch.linspace(-1, 2, 3, dtype=torch.float64)

FUNCTIONS = {
    "vectors": lambda a, b: linalg.cross(a, b).roll(1) * (a - b).cumsum(0) + (a * b).cumprod(-1),
    "determinants": lambda a, b: torch.stack([a, b, a * b]).det() + linalg.det(torch.stack([a, b])[:, 1:]),
    "norms": lambda a, b: F.layer_norm(a - b, (3,), W, W) + F.rms_norm(a * b, [3], W),
    "gates": lambda a, b: F.glu(torch.cat([a, b])) * F.prelu(a - b, W[:1]) + F.softmin(a * b, 0).nan_to_num(),
    "evaluation mode": lambda a, b: F.rrelu(F.batch_norm((a - b)[None], W, W.exp(), b, a)) * sum(torch.std_mean(a * b)),
    "errors": lambda a, b: F.mse_loss(a, b) + F.l1_loss(a, b) + F.huber_loss(a, b) + F.smooth_l1_loss(a, b, beta=2),
    "likelihoods": lambda a, b: (
        F.binary_cross_entropy_with_logits(a, b, W, pos_weight=W, reduction="sum")
        + F.kl_div(a, b.exp(), reduction="batchmean")
        + F.poisson_nll_loss(a, b.exp(), full=True)
    ),
    "probabilities": lambda a, b: (
        F.binary_cross_entropy((a * b).sigmoid().nan_to_num(), (a - b).sigmoid().nan_to_num(), W)
        + F.gaussian_nll_loss(a, b, (a * b).relu(), full=True, eps=0.1)
        + F.multilabel_soft_margin_loss(a * b, W, W)
    ),
    "embeddings": lambda a, b: (
        F.cosine_embedding_loss(torch.stack([a, -b]), torch.stack([b, a]), torch.tensor([1, -1]), -0.5)
        + F.triplet_margin_loss(a, b, a * b, swap=True)
        + F.bilinear(a, b, W.outer(W).tril()[None], W[:1])
    ),
    "assembly": lambda a, b: (
        torch.tensordot(torch.vstack([a, b]), (a - b).diag(), 1)[1] * F.pad((a * b).diff(), (1, 0), value=2)
        + torch.hstack([a, b]).narrow(0, -4, 3) * linalg.matrix_norm(a.outer(b))
    ),
    "bins": lambda a, b: (
        (torch.bucketize(a * b, W) + torch.searchsorted(W[:2], (a - b).round(), side="right")) * a
        + torch.isclose(a, b, atol=0.5)
    ),
    "margins": lambda a, b: (
        F.soft_margin_loss(a, W * b) + F.margin_ranking_loss(a, b, W) + F.hinge_embedding_loss(a - b, W)
    ),
}


@cases("f", FUNCTIONS)
def test_values_and_gradients_are_torchs(f, backend):
    x, y = randn(4, 3, requires_grad=True), randn(5, 3)
    lazy = le.ein(lambda i, j: f(x[i], y[j]))
    assert "no fused form" not in str(lazy.explain())
    assert_matches_with_gradients(lazy, loop(lambda i, j: f(x[i], y[j]), (4, 5)), [x])


@cases("f", FUNCTIONS)
def test_special_values_are_torchs(f):
    x, y = randn(4, 3), randn(3, 3)
    x[0, 1], x[1], x[2], y[0] = math.nan, 0, y[1], 0
    assert_matches(le.ein(lambda i, j: f(x[i], y[j])), loop(lambda i, j: f(x[i], y[j]), (4, 3)))


LINE = torch.cat([torch.linspace(-12, 14, 417), torch.logspace(-44, 30, 200), -torch.logspace(-30, 1, 50)])
UNIT = torch.cat([torch.linspace(-1.125, 1.125, 289), torch.logspace(-44, 0, 200), 1 - torch.logspace(-7, 0, 50)])
# Each with its arguments, and the size below which its error is absolute where it crosses zero by cancellation.
SPECIAL = {
    "lgamma": (torch.lgamma, LINE, lambda x: 8 * (x < 0)),
    "digamma": (torch.digamma, LINE, lambda x: 4 + 0 * x),
    "erfcx": (special.erfcx, LINE, torch.zeros_like),
    "log_ndtr": (special.log_ndtr, LINE, lambda x: 1.0 * (x > 1)),
    "erfinv": (torch.erfinv, UNIT, torch.zeros_like),
    "ndtri": (special.ndtri, UNIT, torch.zeros_like),
}


@cases("case", SPECIAL)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("compiler", COMPILERS)
def test_special_functions_are_accurate(case, dtype, compiler):
    (function, x, floor), limits = case, torch.finfo(dtype)
    x = torch.cat([x, torch.tensor([-0.0, math.inf, -math.inf, math.nan])]).to(dtype)
    table = torch.stack([x, x], 1)
    found, exact = le.ein(lambda i, j: function(table[i, j])).evaluate(backend=compiler)[:, 0], function(x.double())
    is_close = (found - exact).abs() <= 8 * limits.eps * (exact.abs() + floor(x) + limits.tiny)
    is_same = (found == exact.to(dtype)) | (found.isnan() & exact.isnan())
    assert not x[~(is_same | (is_close & exact.isfinite()))].tolist()


@pytest.mark.parametrize("backend", ["llvm", "dense"], indirect=True)
def test_losses_refuse_the_values_that_torch_does(backend):
    p = torch.tensor([0.5, 1.0, 1.5])
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        le.ein_arr(lambda i, j: F.binary_cross_entropy(p[i] * p[j], p[0]))
    with pytest.raises(ValueError, match="var has negative"):
        le.ein_arr(lambda i, j: F.gaussian_nll_loss(p[i], p[j], p[i] - p[j]))
    discarded = le.ein(lambda i, j: torch.where(i + j < 2, F.binary_cross_entropy(p[i] * p[j], p[0]), 0))
    assert_matches(discarded[0], F.pad(F.binary_cross_entropy(p[:2] / 2, p[0].expand(2), reduction="none"), (0, 1)))


def test_saturated_cross_entropy_has_torchs_gradient():
    p = torch.tensor([0, 1e-20, 0.3, 1], dtype=torch.float64, requires_grad=True)
    labels = torch.tensor([0, 0.5, 1], dtype=torch.float64)
    expected = F.binary_cross_entropy(*torch.broadcast_tensors(p[:, None], labels), reduction="none")
    assert_matches_with_gradients(le.ein(lambda i, j: F.binary_cross_entropy(p[i], labels[j])), expected, [p], 1e-7)


@pytest.mark.parametrize("compiler", COMPILERS)
def test_constant_powers_are_products_with_the_values_of_pow(compiler):
    x = torch.cat([LINE, torch.tensor([-0.0, math.inf, -math.inf, math.nan])])
    powers = [lambda x, p=p: x**p for p in (1.5, 5.5, -1.5, -3, -3.5)]
    exact = torch.stack([power(x.double()) for power in powers]).float()
    torch.testing.assert_close(in_one_kernel(powers, x, compiler), exact, rtol=5e-7, atol=1e-44, equal_nan=True)


def test_a_thin_determinant_keeps_its_digits():
    x, floors = randn(20, 3).float(), torch.tensor([1e-3, 1e-4])[:, None, None] * torch.eye(3)
    found = le.ein_arr(lambda i, j: linalg.det(torch.outer(x[i], x[i]) + floors[j]))
    exact = linalg.det((x[:, None, :, None] * x[:, None, None] + floors).double())
    torch.testing.assert_close(found.double(), exact, rtol=0.02, atol=0)


SOLVES = {
    "solve": lambda S, d: linalg.solve(S, d),
    "from the right": lambda S, d: linalg.solve(S, torch.stack([d, d * d]), left=False),
    "batch of vectors": lambda S, d: linalg.solve(torch.stack([S, S.mT]), torch.stack([d, -d])),
    "triangular": lambda S, d: linalg.solve_triangular(S, d[:, None], upper=False),
    "unit triangle": lambda S, d: linalg.solve_triangular(S, d[None], upper=True, left=False, unitriangular=True),
    "cholesky": lambda S, d: torch.cholesky_solve(d[:, None], linalg.cholesky(S @ S.mT)) + torch.logdet(S @ S.mT),
    "upper factor": lambda S, d: d[:, None].cholesky_solve(S.triu(), upper=True),
    "LU": lambda S, d: linalg.lu_solve(*linalg.lu_factor(S), d[:, None]),
    "covariance": lambda S, d: MultivariateNormal(torch.zeros_like(d), S @ S.mT + torch.eye(3)).log_prob(d),
    "density": lambda S, d: MultivariateNormal(torch.zeros_like(d), scale_tril=S.tril().abs()).log_prob(d),
}


@cases("f", SOLVES)
def test_a_shared_matrix_is_factorised_once(f):
    x, mean, S = (randn(*shape, requires_grad=True) for shape in ((4, 3), (5, 3), (5, 3, 3)))

    def entry(i, j):
        return f(S[j], x[i] - mean[j])

    expected = loop(entry, (4, 5))
    assert_matches_with_gradients(le.ein(entry), expected, [x, mean, S], 1e-8)
    with le.options(backend="llvm"), torch.no_grad():  # which raises if a pair calls torch
        assert_matches(le.ein(entry), expected, 1e-8)


def test_matrices_that_depend_on_no_index_are_factorised_once():
    x, mean, root = randn(40, 3, requires_grad=True), randn(5, 3), randn(5, 3, 3, requires_grad=True)
    S = root @ root.mT + torch.eye(3)
    normals = MultivariateNormal(mean, S)

    def entry(i):
        return normals.log_prob(x[i]) * linalg.solve(S, x[i] - mean).sum(1)

    expected = loop(entry, (40,))
    assert_matches_with_gradients(le.ein(entry), expected, [x, root], 1e-8)
    with le.options(backend="llvm"), torch.no_grad():
        assert_matches(le.ein(entry), expected, 1e-8)


OF_A_PAIR = {
    "solve": lambda S: linalg.solve(S, S[0] ** 2),
    "from the right": lambda S: linalg.solve(torch.stack([S, -S.mT]), S[:1] ** 2, left=False),
    "inverse": lambda S: linalg.inv(S) * S[1:, 1:].inverse().sum(),
    "triangles": lambda S: (
        linalg.solve_triangular(S, S[:, :1], upper=True)
        + linalg.solve_triangular(S, S[:1], upper=False, left=False, unitriangular=True)
    ),
    "cholesky": lambda S: (
        linalg.cholesky(S + 20 * torch.eye(3)) * linalg.cholesky(S[1:, 1:] + 20 * torch.eye(2), upper=True)[0, 1]
    ),
    "slogdet": lambda S: linalg.slogdet(S).sign * S[1:, 1:].slogdet().logabsdet,
    "logdet": lambda S: torch.stack([S, -S]).logdet() + torch.logdet(S[:2, :2] @ S[:2, :2].mT),
}


@cases("f", OF_A_PAIR)
def test_a_small_matrix_of_a_pair_is_eliminated_in_the_formula(f):
    A, B = randn(4, 3, 3, requires_grad=True), randn(5, 3, 3)
    with torch.no_grad():
        if f is not OF_A_PAIR["triangles"]:
            A[0, 0, 0], A[1, 0, 0] = -B[0, 0, 0], 1e-14 - B[1, 0, 0]  # neither works without pivoting
    lazy = le.ein(lambda i, j: f(A[i] + B[j]))
    assert "no fused form" not in str(lazy.explain())
    assert_matches_with_gradients(lazy, loop(lambda i, j: f(A[i] + B[j]), (4, 5)), [A], 1e-7)


@pytest.mark.parametrize("compiler", COMPILERS)
def test_elimination_in_kernels_spans_the_range_and_refuses_a_singular_matrix(compiler):
    A, scales, b = randn(6, 2, 2).float(), torch.tensor([1e-30, 1, 1e30]), torch.ones(2)

    def entry(S):
        return torch.cat([linalg.solve(S, S @ b), S.logdet()[None]])

    expected = loop(lambda i, j: entry(A[i] * scales[j]), (6, 3))
    assert_matches(le.ein(lambda i, j: entry(A[i] * scales[j])).evaluate(backend=compiler), expected, 1e-4)
    A[3, :, 0] = 0
    assert le.ein_arr(lambda i, j: torch.logdet(A[i] * scales[j]))[3].tolist() == [-math.inf] * 3
    with pytest.raises(linalg.LinAlgError, match="singular"):
        le.ein(lambda i, j: linalg.inv(A[i] * scales[j])[1, 1]).evaluate(backend=compiler)
    with pytest.raises(linalg.LinAlgError, match="positive-definite"):
        le.ein(lambda i, j: linalg.cholesky(A[i] * scales[j])[0, 1]).evaluate(backend=compiler)


def test_a_shared_solve_has_a_small_residual():
    t = torch.linspace(0, 1, 12, dtype=torch.float64)
    S, x = torch.exp(-((t[:, None] - t) ** 2))[None] + 1e-10 * torch.eye(12), torch.stack([t, t.cos()])
    found = le.ein_arr(lambda i, j: linalg.solve(S[j], S[j] @ x[i]))[:, 0]
    assert_matches(found @ S[0], x @ S[0], 1e-11)


def test_solves_refuse_what_torch_does():
    x, S = randn(4, 3), torch.ones(2, 3, 3, dtype=torch.float64)
    with pytest.raises(linalg.LinAlgError, match="singular"):
        le.ein_arr(lambda i, j: linalg.solve(S[j], x[i]))
    for wrong in (x[:, :2], x.float()):
        with pytest.raises(RuntimeError):
            le.ein(lambda i, j: linalg.solve(S[j], wrong[i]))  # noqa: B023


def test_a_plan_names_what_does_not_fuse_and_its_line():
    x, line = randn(300, 3), sys._getframe().f_lineno
    K = le.ein(lambda i, j: (x[i] - x[j]).sort().values)
    plan = str(special.airy_ai(K[..., 0]).sum(1).explain())
    assert f"sort at test_everyday_functions.py:{line + 1} has no fused form" in plan
    assert f"airy_ai at test_everyday_functions.py:{line + 2} has no fused form" in plan

"""A refusal from inside a solver or a GP says what can be done there."""

import pytest
import torch
from gpytorch import kernels as gk

import lazyein as le
from lazyein import linalg
from lazyein.gp import fuse
from tests.gp.models import Laplace
from tests.gp.test_wrappers import posterior
from tests.support.checks import cases

N = 500


def covariance(x, kernel=gk.RBFKernel):
    return fuse(kernel())(x).add_jitter(1.0)


def trained(x, kernel=gk.RBFKernel):
    return sum(covariance(x, kernel).inv_quad_logdet(x, logdet=True))


CALLS = {
    "solve": (lambda x: linalg.solve(covariance(x), x), "fewer columns"),
    "inv": (lambda x: linalg.inv(covariance(x)) @ x[:, 0], "fewer columns"),
    "logdet": (lambda x: linalg.logdet(covariance(x), method="exact"), "estimate"),
    "inv_quad_logdet": (lambda x: linalg.inv_quad_logdet(covariance(x), x), "fewer columns"),
    "cholesky": (lambda x: linalg.cholesky(covariance(x)), "need no factor"),
    "pivoted_cholesky": (lambda x: linalg.pivoted_cholesky(covariance(x), 50), "rank"),
    "eigsh": (lambda x: linalg.eigsh(covariance(x), 5), "Lower k"),
    "svds": (lambda x: linalg.svds(covariance(x), 5), "Lower k"),
    "sqrt_matmul": (lambda x: linalg.sqrt_matmul(covariance(x), x), "fewer columns"),
    "sample": (lambda x: linalg.sample(covariance(x), 1), "fewer samples"),
    "entries": (lambda x: covariance(x).to_dense(), "fewer points"),
    "product": (lambda x: covariance(x) @ x.repeat(1, 9), "fewer points"),
    "likelihood": (trained, "fewer points"),
    "likelihood in tiles": (lambda x: trained(x, Laplace), "fewer points"),
    "draws": (lambda x: covariance(x).zero_mean_mvn_samples(9), "fewer points"),
    "predictive covariance": (lambda x: posterior(fuse(gk.RBFKernel()), x).to_dense(), ".variance"),
    "predictive draws": (lambda x: posterior(fuse(gk.RBFKernel()), x).zero_mean_mvn_samples(9), ".variance"),
}


@cases("case", CALLS)
def test_a_budget_error_gives_advice_that_applies(case):
    call, advice = case
    with le.options(max_memory="15KB"), pytest.raises(le.MemoryBudgetError, match=advice) as caught:
        call(torch.rand(N, 2))
    assert ".save" not in str(caught.value)
    assert "15 kB" in str(caught.value)


def test_a_large_inverse_can_still_be_written_in_blocks():
    with le.options(max_memory="100KB"), pytest.raises(le.MemoryBudgetError, match=r"\.save"):
        linalg.inv(covariance(torch.rand(N, 2))).evaluate()

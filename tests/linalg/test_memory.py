"""What the solvers allocate, as torch's allocator reports it, stays within the budget."""

from itertools import accumulate

import pytest
import torch

import lazyein as le
from lazyein.linalg import eigsh, inv_quad_logdet, logdet, pivoted_cholesky, sample, solve, sqrt_matmul, svds
from tests.linalg.catalogue import matern
from tests.support.checks import cases

SIZE = 700


def peak_bytes(call):
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    events = sorted((e for e in profile.kineto_results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns())
    return max(accumulate(event.nbytes() for event in events))


CALLS = {
    "solve": lambda A, b: solve(A, b[:, 0]),
    "many columns": lambda A, b: solve(A, b),
    "asymmetric": lambda A, b: solve(A + A.tril(), b[:, :2]),
    "logdet": lambda A, b: logdet(A),
    "likelihood": lambda A, b: sum(inv_quad_logdet(A, b[:, 0])),
    "eigsh": lambda A, b: eigsh(A, 3)[1],
    "svds": lambda A, b: svds(A, 2)[1],
    "sqrt_matmul": lambda A, b: sqrt_matmul(A, b[:, :2]),
    "sample": lambda A, b: sample(A, 2),
    "pivoted_cholesky": lambda A, b: pivoted_cholesky(A, 20).evaluate(),
}


@cases("call", CALLS)
@pytest.mark.parametrize(  # 0.6, 2.3 and 6.1 copies of the matrix
    ("budget", "backward"), [(1_200_000, True), (4_500_000, False), (4_500_000, True), (12_000_000, True)]
)
def test_the_peak_is_within_the_budget(call, budget, backward):
    x, b = torch.randn(SIZE, 2, requires_grad=backward), torch.randn(SIZE, 40)
    A = matern(x) + 5 * le.eye(SIZE)

    def run():
        with le.options(max_memory=budget, backend="llvm"):
            result = call(A, b)
        if backward:
            result.sum().backward()

    assert peak_bytes(run) <= budget

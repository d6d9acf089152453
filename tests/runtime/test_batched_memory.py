"""The budget counts every member of a `vmap`."""

import torch
from torch.func import grad, jacfwd, jacrev, vmap

import lazyein as le
from tests.support.checks import assert_matches, cases, randn
from tests.support.memory import with_peak_bytes


def products(x, v):
    def lazy(scale):
        return le.ein(lambda i, j: torch.exp(-scale * ((x[i] - x[j]) ** 2).sum())) @ v

    return lazy, lambda scale: torch.exp(-scale * ((x[:, None] - x) ** 2).sum(-1)) @ v


def test_jacobian_by_a_scalar_needs_little_besides_torchs_identity():
    n, scale = 800, torch.tensor(0.7, dtype=torch.float64)
    lazy, dense = products(randn(n, 3), randn(n))
    with le.options(max_memory="1MB"):
        jacobian, peak = with_peak_bytes(lambda: jacrev(lazy)(scale))
    assert_matches(jacobian, jacfwd(dense)(scale))
    assert peak <= 8 * n * n + 1e6


@cases("transform", {"value": lambda f: f, "gradient": lambda f: grad(lambda s: f(s).sum()), "tangent": jacfwd})
def test_many_small_members_keep_to_the_budget(transform):
    scales = torch.rand(200, dtype=torch.float64)
    lazy, dense = products(randn(30, 2), randn(30))
    with le.options(max_memory="1MB"):
        result, peak = with_peak_bytes(lambda: vmap(transform(lazy))(scales))
    assert_matches(result, vmap(transform(dense))(scales))
    assert peak <= 1e6

"""Random trees that mix skipping, `approximate`, complex formulas and `le.grad` with other nodes equal dense torch."""

import re

import pytest
import torch

import lazyein as le
from tests.support import far_field, skipping
from tests.support.checks import dense, gradients
from tests.support.choices import seeded, seeds
from tests.support.mixtures import DENSE, LAZY, PERTURBED, random_mixture
from tests.support.trees import numbers

# An approximation's error is smooth, so along one vector it may be √n times that of noise. A gradient may add 10 times.
MARGIN = 150
# Quick examples, and the paths that each must take. A change to the generator needs new ones.
FIXED = {
    415: {"skipping", "grad"},
    434: {"complex", "grad"},
    935: {"skipping", "complex", "grad"},
    1009: {"skipping", "complex"},
    1396: {"skipping", "far field", "grad"},
}


def outcome(case, constructors, inputs, norm):
    result = dense(case.run(constructors, inputs, norm))
    leaves = list(inputs.values())
    weights = torch.randn(result.shape, dtype=result.dtype, generator=torch.Generator().manual_seed(0))
    if case.order == 1 or not result.requires_grad:
        return [result, *gradients(result, leaves, weights)]
    slopes = torch.autograd.grad(result, leaves, weights, create_graph=True, materialize_grads=True)
    along_a_line = sum((slope * numbers(0, *slope.shape)).sum() for slope in slopes)
    return [result, *gradients(along_a_line, leaves, None)]


def check(case):
    """Returns the paths that the case took."""
    inputs = {}
    norm = 1 + float(torch.linalg.matrix_norm(case.run(DENSE, inputs).detach(), 2).max())
    expected = outcome(case, DENSE, inputs, norm)
    is_approximate = "approximate" in case.tree
    moved = outcome(case, PERTURBED, inputs, norm) if is_approximate else expected
    options = le.options(**case.options)
    with far_field.forced(leaf=16), far_field.watching() as shares, skipping.forced() as seen, options:
        found = outcome(case, LAZY, inputs, norm)
    for name, got, exact, other in zip(["value", *inputs], found, expected, moved, strict=True):
        assert (got.shape, got.dtype) == (exact.shape, exact.dtype), name
        allowed = 1e-9 * (norm + exact.norm())
        if shares:
            allowed = allowed + MARGIN * (other - exact).norm() + 10 * case.tol * exact.norm()
        assert (got - exact).norm() <= allowed, name
    paths = {
        "skipping": any(share > 0 for share in seen.skipped),
        "far field": bool(shares),
        "complex": bool(re.search(r"\dj|complex|waves", case.tree)),
        "grad": "grad" in case.tree,
    }
    return {name for name, is_taken in paths.items() if is_taken}


@pytest.mark.parametrize("seed", seeds(FIXED))
def test_mixture_has_the_dense_value_and_gradients(seed):
    print(case := seeded(random_mixture, seed))
    assert check(case) >= FIXED.get(seed, set())

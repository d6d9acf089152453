"""Random complex index functions equal dense autograd, as they are written and split into real parts."""

import torch

import lazyein as le
from tests.support.checks import assert_matches_with_gradients
from tests.support.choices import for_all
from tests.support.complex_formulas import random_complex_formula, split_without_compiling

SIZES = [(3, 4), (1, 1), (7, 35), (35, 7), (19, 19), (1, 67)]
USES = [
    *["K", "K @ v", "K @ v[:, 0]", "K.mH @ (K @ v)", "K.tril() @ v", "K.sum(0)", "K.mean()", "K.real.logsumexp(1)"],
    *["(K + 5).abs().sum(1)", "torch.linalg.vector_norm(K + 5, dim=1)", "K.var(0, correction=0)"],
]


@for_all(lambda choose: (random_complex_formula(choose, SIZES), choose(USES)), spread=10)
def test_complex_formula_has_the_dense_value_and_gradients(case):
    formula, use = case
    inputs, v = formula.inputs(), torch.randn(formula.m, 2, dtype=torch.complex128)
    leaves = [x.requires_grad_() for x in (*inputs.values(), v) if x.is_floating_point() or x.is_complex()]
    expected = eval(use, {"K": formula.by_vmap(inputs), "v": v, "torch": torch})
    for way in (le.options(backend="tiled"), split_without_compiling()):
        with way:
            found = eval(use, {"K": formula.lazy(inputs), "v": v, "torch": torch})
            assert_matches_with_gradients(found, expected, leaves, 1e-8)

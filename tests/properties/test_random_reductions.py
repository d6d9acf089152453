"""Random index functions under a random reduction or product equal dense autograd, in value and gradient."""

import torch

from tests.support.checks import assert_matches, assert_matches_with_gradients, dense
from tests.support.choices import for_all
from tests.support.formulas import random_formula
from tests.support.schedules import on_every_schedule
from tests.support.trees import numbers

SIZES = [(3, 4), (1, 1), (7, 65), (65, 7), (65, 203), (203, 33), (1, 203), (130, 1)]

# K is n × m, v is m × columns and u is columns × n.
REDUCTIONS = [
    *["K @ v", "u @ K", "K @ v[:, 0]", "K.mT @ u.mT", "K.softmax(-1) @ v", "u @ K.log_softmax(0)", "K.tril(1) @ v"],
    *["K.sum({dim})", "K.mean({dim})", "K.logsumexp({dim})", "K.amax({dim})", "K.amin({dim})"],
    *["(1 + K / 64).prod({dim})", "K.max({dim}).values", "K.topk(min(3, n, m), {dim}, largest=False).values"],
    *["K.sum()", "K.amax()", "K.logsumexp((0, 1))", "K.logsumexp({dim}).mean()", "K.diagonal()"],
]


def random_reduction(choose):
    return random_formula(choose, SIZES), choose(REDUCTIONS).format(dim=choose([1, 0])), choose([1, 2, 5, 11])


def random_search(choose):
    return random_formula(choose, SIZES), choose(["argmax", "argmin"]), choose([1, 0])


@for_all(random_reduction, spread=60)
def test_reduced_formula_has_the_dense_value_and_gradients(case):
    formula, reduction, columns = case
    inputs = formula.inputs()
    factors = {"v": numbers(1, formula.m, columns), "u": numbers(2, columns, formula.n)}
    tensors = [*inputs.values(), *factors.values()]
    leaves = [tensor.requires_grad_() for tensor in tensors if tensor.is_floating_point()]

    def reduce(matrix):
        return eval(reduction, {"K": matrix, "n": formula.n, "m": formula.m, **factors})

    expected = reduce(formula.by_vmap(inputs))
    on_every_schedule(
        lambda: assert_matches_with_gradients(reduce(formula.lazy(inputs)), expected, leaves, 1e-8),
        [expected, *tensors],
    )


@for_all(random_search, spread=10)
def test_position_of_an_extreme_holds_the_extreme(case):
    # Rounding may break a tie either way, so the value at the position is compared and not the position.
    formula, name, dim = case
    inputs = formula.inputs()
    matrix = formula.by_vmap(inputs)
    expected = matrix.gather(dim, getattr(torch, name)(matrix, dim, keepdim=True))

    def check():
        positions = dense(getattr(formula.lazy(inputs), name)(dim, keepdim=True))
        assert_matches(matrix.gather(dim, positions), expected)

    on_every_schedule(check, [expected, *inputs.values()])

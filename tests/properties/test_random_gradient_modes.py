"""What is built under `no_grad` is a constant in a random tree, even beside the same thing built with gradients."""

import torch

import lazyein as le
from tests.support.checks import assert_matches_with_gradients
from tests.support.choices import for_all
from tests.support.formulas import random_formula
from tests.support.schedules import on_every_schedule
from tests.support.trees import numbers

SIZES = [(4, 4), (9, 9), (33, 33)]
# All are square. P and Q are earlier steps.
LEAVES = ["formula()", "formula()", "stored(M)", "diagonal(v)"]
STEPS = [
    *["P * Q", "P + Q", "P - Q.mT", "P @ Q / n", "P.mT", "P.tanh()", "2 * P", "P * v", "P.softmax(-1)"],
    *["P.sum(1, keepdim=True) / n * Q", "P[list(range(n))[::-1]]", "P.tril()"],
]
ENDS = ["P", "P @ v", "P.sum()", "(P * Q).sum()", "(P + Q) @ v", "(P * Q).logsumexp(0)", "(P @ Q).diagonal()"]


def random_steps(choose):
    """Each step is its source, the places of P and Q, and whether gradients are on while it is built."""
    sources = [choose(LEAVES), choose(LEAVES), *(choose(STEPS) for _ in range(choose([0, 1, 2, 3])))]
    steps = [(source, choose([-1, -2]), choose([-2, 0]), choose([True, False])) for source in sources]
    return random_formula(choose, SIZES), [*steps, (choose(ENDS), -1, choose([-2, 0]), True)]


def run(steps, scope, frozen):
    built = []
    for source, p, q, has_gradients in steps:
        operands = {"P": built[p], "Q": built[q]} if len(built) >= 2 else {}
        with torch.set_grad_enabled(has_gradients):
            result = eval(source, scope | operands)
        built.append(result if has_gradients else frozen(result))
    return built[-1]


@for_all(random_steps, spread=10)
def test_tree_built_partly_without_gradients_has_the_dense_gradients(case):
    formula, steps = case
    inputs, shared = formula.inputs(), {"M": numbers(1, formula.n, formula.n), "v": numbers(2, formula.n)}
    tensors = [*inputs.values(), *shared.values()]
    leaves = [tensor.requires_grad_() for tensor in tensors if tensor.is_floating_point()]
    dense = {"formula": lambda: formula.by_vmap(inputs), "stored": lambda M: M, "diagonal": torch.diag}
    lazy = {"formula": lambda: formula.lazy(inputs), "stored": le.lazify, "diagonal": le.diag}
    # `lazify` computes nothing, and so its result is the tensor itself in either mode.
    expected = run(steps, {"n": formula.n, **shared, **dense}, lambda x: x if x is shared["M"] else x.detach())
    on_every_schedule(
        lambda: assert_matches_with_gradients(
            run(steps, {"n": formula.n, **shared, **lazy}, lambda tree: tree), expected, leaves, 1e-8
        ),
        [*tensors, *[shared["M"]] * len(steps)],
    )

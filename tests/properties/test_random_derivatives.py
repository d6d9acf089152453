"""`le.grad` of a random index function, by any of its inputs, equals torch's, and so do its own gradients."""

import re
from dataclasses import replace

import pytest

import lazyein as le
from tests.support.checks import assert_matches_with_gradients
from tests.support.choices import seeded, seeds
from tests.support.formulas import random_formula

SIZES = [(3, 4), (1, 1), (4, 4), (9, 2)]
# What to differentiate by: the reads that become the argument, and its value. With a group, an index follows.
ARGUMENTS = [
    *[(rf"\b{name}\b", name) for name in "swtEFy"],
    *[(re.escape(read), read) for read in ("a[i]", "b[j]", "A[i, j]", "t[i - j]", "F[p[i]]")],
    (r"\bx\[i(?:\]|, ())", "x[i]"),
    (r"\by\[j(?:\]|, ())", "y[j]"),
]
USES = ["K", "K.sum(0)", "K.sum(1)", "K.square().sum()", "K.logsumexp(1)"]


def differentiated(choose, body, name):
    """The derivative of `body` by something that it reads, or else by s."""
    arguments = [argument for argument in ARGUMENTS if re.search(argument[0], body)]
    pattern, value = choose(arguments or ARGUMENTS[:1])
    inner = re.sub(pattern, lambda read: f"{name}[" if read.lastindex else name, body)
    return f"le.grad(lambda {name}: {inner})({value})"


def random_derivative(choose):
    formula = random_formula(choose, SIZES)
    body = formula.source.removeprefix("lambda i, j: ")
    body = body.replace("vector_norm(", "vector_norm(5 + ")  # Torch's second derivative of a norm is NaN at 0.
    for name in "PQ"[: choose([1, 1, 2])]:
        body = differentiated(choose, body, name)
    return replace(formula, source=f"lambda i, j: {body}"), choose(USES), choose(["llvm", "tiled", "dense", "auto"])


@pytest.mark.parametrize("seed", seeds(range(10)))
def test_derivative_in_a_formula_has_the_dense_value_and_gradients(seed):
    formula, use, backend = seeded(random_derivative, seed)
    print(formula, use, backend)
    inputs = formula.inputs()
    leaves = [tensor.requires_grad_() for tensor in inputs.values() if tensor.is_floating_point()]
    expected = eval(use, {"K": formula.by_loop(inputs)})
    with le.options(backend=backend):
        assert_matches_with_gradients(eval(use, {"K": formula.lazy(inputs)}), expected, leaves, 1e-8)

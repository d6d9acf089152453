"""Whenever a trace's guards accept new sizes, its replay equals a fresh evaluation."""

from dataclasses import replace

import pytest
import torch

import lazyein as le
from tests.support.checks import assert_matches, randn
from tests.support.choices import for_all
from tests.support.formulas import random_formula

pytestmark = pytest.mark.filterwarnings("error:le.jit cannot trace")

SIZES = [(5, 4), (7, 7), (3, 9), (2, 2), (1, 6), (6, 1), (12, 3)]
FINISHES = ["K.evaluate()", "K @ torch.ones(m, dtype=K.dtype)", "K.logsumexp(0).evaluate()", "K.diag()"]

# Each takes a matrix to a matrix.
STEPS = [
    *["K.mT", "K[1:]", "K[:, :-1]", "K[::2]", "K[:3, -2:]", "K.tril()", "K.triu(1)", "K.softmax(-1)", "K.tanh()"],
    *["K / K.shape[0]", "K * K.shape[1] ** 0.5", "K + K.sum(0, keepdim=True)", "K @ K.mT", "K * K", "K - 1"],
    *["torch.cat([K, 2 * K])", "torch.block_diag(K, K.mT)", "torch.kron(K, le.lazify(A[:2, :2]))"],
    *["K.reshape(K.shape[1], -1)", "K.flatten()[None]", "K @ le.toeplitz(K.sum(0))", "le.diag(K.mean(1)) @ K"],
    *["K.mT @ K + le.eye(K.shape[1], dtype=K.dtype)", "K.mT if K.shape[0] > K.shape[1] else K"],
    "K[torch.arange(K.shape[0]) // 2]",
]
LEAVES = [
    "le.lazify(A)",
    "le.toeplitz(a, b)",
    "le.ein(lambda i, j: torch.sin(a[i] - b[j]))",
    "le.ein(lambda i, j: A[i] @ A[j])",
    "le.ein(lambda i, j: torch.where((i - j).abs() < 2, b[0] * (i - j), 0), shape=A.shape)",
    "le.ein(lambda i, j: torch.where(i == j, a[i], 0))",
    "le.ein(lambda i, j: A[i // 2, j] * a[i % 2])",
    "le.ein(lambda i, j: a[2 * i] * b[j + 1], shape=(None, b.shape[0] - 1))",
]


def assert_replays_alike(function, calls):
    """A call that the function itself refuses must be refused."""
    jitted = le.jit(function)
    for inputs in calls:
        try:
            expected = function(**inputs)
        except (le.ShapeError, IndexError, RuntimeError) as error:
            with pytest.raises(type(error)):
                jitted(**inputs)
        else:
            assert_matches(jitted(**inputs), expected, 1e-9)


def defined(parameters, lines, fixed):
    """A function of those lines, which reads the `fixed` names as globals. `le.jit` does not trace a call of `eval`."""
    names, taken = {"torch": torch, "le": le, **fixed}, [name for name in parameters if name not in fixed]
    exec("\n    ".join([f"def function({', '.join(taken)}, **_):", *lines]), names)
    return names["function"]


def random_calls(choose):
    formula = random_formula(choose, SIZES[:3])
    others = [replace(formula, n=n, m=m, d=choose([formula.d, 4])) for n, m in (choose(SIZES) for _ in range(3))]
    # A finish that skips entries may skip a read out of range, which a replay reports only when it is evaluated.
    return formula.source, choose(FINISHES[:-1]), [formula, *others], choose(["", "", "wF", "by"])


@for_all(random_calls, spread=15)
def test_replayed_formula_equals_a_fresh_one(case):
    source, finish, formulas, captured = case
    # A captured tensor has fixed sizes, which some symbols are then found equal to.
    fixed = {name: tensor for name, tensor in formulas[0].inputs().items() if name in captured}

    lines = ["n, m, d = sizes.shape", f"K = le.ein({source}, shape=sizes.shape[:2])", f"return {finish}"]
    function = defined(["sizes", *formulas[0].inputs()], lines, fixed)
    assert_replays_alike(function, [{"sizes": torch.empty(f.n, f.m, f.d), **f.inputs()} for f in formulas])


def random_steps(choose):
    steps = [choose(LEAVES), *(choose(STEPS) for _ in range(choose([1, 2, 3]))), choose(FINISHES)]
    return steps, choose(["", "", "a", "b"]), [choose(SIZES[:3]), *(choose(SIZES) for _ in range(3))]


@for_all(random_steps, spread=25)
def test_replayed_tree_equals_a_fresh_one(case):
    steps, captured, sizes = case
    fixed = {name: randn(size) for name, size in zip("ab", sizes[0], strict=True) if name in captured}

    lines = [line for step in steps for line in (f"K = {step}", "m = K.shape[-1] if K.ndim else None")]
    function = defined("Aab", [*lines, "return K"], fixed)
    assert_replays_alike(function, [{"A": randn(n, m), "a": randn(n), "b": randn(m)} for n, m in sizes])

"""Symbolic sizes compute as integers do, and guard exactly what does not follow from what is known."""

import itertools
import operator

import pytest
import sympy
import torch

from lazyein.shapes import ShapeEnv, SymInt, contiguous_strides

ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]
COMPARISONS = [operator.lt, operator.le, operator.eq, operator.ne, operator.gt, operator.ge]


def symbols(**examples):
    env = ShapeEnv()
    return env, *(env.create_symint(name, value) for name, value in examples.items())


@pytest.mark.parametrize("op", ARITHMETIC)
def test_arithmetic_and_its_reflection_match_integers(op):
    env, a, b = symbols(a=17, b=5)
    results = [op(a, b), op(a, 3), op(40, a), op(b - a, b), op(a, -b)]
    assert all(isinstance(result, SymInt) for result in results)
    assert env.guards == []
    assert [env.evaluate_expr(r) for r in results] == [op(17, 5), op(17, 3), op(40, 17), op(-12, 5), op(17, -5)]


@pytest.mark.parametrize("op", COMPARISONS)
def test_guards_accept_exactly_the_sizes_that_decide_alike(op):
    def decisions(a, b):
        return bool(op(a // 2, b - 1)), bool(op(7, a % b + a))

    env, a, b = symbols(a=8, b=5)
    traced = decisions(a, b)
    assert traced == decisions(8, 5)
    for sizes in itertools.product(range(14), repeat=2):
        assert env.evaluate_guards_for_args(*sizes) == (min(sizes) > 1 and decisions(*sizes) == traced)


def test_what_always_holds_costs_no_guard():
    env, a, b = symbols(a=6, b=4)
    assert a + 1 > a and a * b >= 4 and a != 1 and 2 * a % 2 == 0 and a * b // b == a and a % b >= 0 and a
    assert env.guards == []


def test_what_follows_from_guards_costs_no_more():
    env, a, b, c = symbols(a=5, b=7, c=9)
    assert a > 3 and a < b < c
    assert a > 2 and a > 3 and a <= b and a != b and a < b + 1 and a < c and c - a >= 2 and not c < a
    assert env.guards == ["a > 3", "a < b", "b < c"]


def test_equated_sizes_become_one_symbol():
    env, a, b = symbols(a=5, b=5)
    assert a.expr != b.expr
    assert a == b
    assert a.expr == b.expr and a - b == 0 and a * a == a * b
    assert env.guards == ["a == b"]
    assert env.evaluate_guards_for_args(9, 9) and not env.evaluate_guards_for_args(9, 8)


def test_int_raises_and_evaluating_guards():
    env, a = symbols(a=5)
    with pytest.raises(TypeError, match="symbolic"):
        int(a)
    assert env.evaluate_expr(sympy.Symbol("a") > 3) is True
    assert env.evaluate_guards_for_args(6)
    assert env.evaluate_expr(a + 1) == 6
    assert env.evaluate_guards_for_args(5) and not env.evaluate_guards_for_args(6)


@pytest.mark.parametrize("value", [0, 1])
def test_zero_and_one_are_specialised(value):
    env, a = symbols(a=value)
    assert a == value and env.guards == [f"a == {value}"]
    assert [env.evaluate_guards_for_args(n) for n in range(3)] == [n == value for n in range(3)]


def test_rank_dtype_and_device_are_guarded():
    env = ShapeEnv()
    (rows, columns), (length,) = env.create_shapes_for_args([torch.empty(4, 3), torch.empty(3)])
    assert columns == length and isinstance(rows, SymInt)
    x = torch.empty(9, 5)
    assert env.evaluate_guards_for_args(x, torch.empty(5))
    for other in torch.empty(6), torch.empty(5, 1), torch.empty(5).double(), torch.empty(5, device="meta"), 5:
        assert not env.evaluate_guards_for_args(x, other)
    assert not env.evaluate_guards_for_args(x)


def test_contiguous_strides_of_numbers_and_of_symbols():
    for shape in (2, 3, 4), (), (5,), (3, 0, 2), (1, 1):
        assert contiguous_strides(shape) == torch.empty(shape).stride()
    env, a, b, c = symbols(a=2, b=3, c=4)
    strides = contiguous_strides((a, b, c))
    assert strides == (b * c, c, 1) and env.guards == []
    assert [env.evaluate_expr(stride) for stride in strides] == [12, 4, 1]


def test_bad_sizes_are_refused():
    env, _ = symbols(a=2)
    with pytest.raises(ValueError, match="already"):
        env.create_symint("a", 3)
    with pytest.raises(ValueError, match="negative"):
        env.create_symint("b", -1)
    with pytest.raises(ValueError, match="z is not a size"):
        env.evaluate_expr(sympy.Symbol("z") > 1)


def test_bounds_of_quotients_and_remainders_cost_no_guard():
    env = ShapeEnv()
    n, m = env.create_symint("n", 8), env.create_symint("m", 3)
    assert n % m < m and n // 2 < n and n // m <= n and not env.guards
    assert n // (m - 1) < n
    assert not env.evaluate_guards_for_args(8, 2)


def test_guards_refuse_what_is_no_size_or_would_divide_by_zero():
    env = ShapeEnv()
    n, m = env.create_symint("n", 8), env.create_symint("m", 3)
    assert n // (m - 2) > 2
    assert [env.evaluate_guards_for_args(8, m) for m in (4, 2, 3.5, "3")] == [True, False, False, False]


def test_sizes_of_two_environments_do_not_mix():
    env = ShapeEnv()
    n, m = env.create_symint("n", 8), ShapeEnv().create_symint("m", 3)
    for use in lambda: n + m, lambda: n > m, lambda: env.evaluate_expr(m):
        with pytest.raises(ValueError, match="ShapeEnv"):
            use()

"""Random trees of lazy operations, under random index expressions, equal the same program on dense tensors."""

import lazyein as le
from tests.support.checks import assert_matches
from tests.support.choices import for_all
from tests.support.schedules import on_every_schedule
from tests.support.trees import DENSE, LAZY, random_indexed_leaf, random_program


def assert_runs_alike(program):
    expected = program.run(DENSE)
    lazy = program.run(LAZY)
    assert isinstance(lazy, le.LazyTensor)
    on_every_schedule(lambda: assert_matches(lazy, expected, 1e-9), [expected])


@for_all(random_program, spread=120)
def test_tree_of_operations_equals_dense_torch(program):
    assert_runs_alike(program)


@for_all(random_indexed_leaf, spread=80)
def test_index_expression_selects_what_torch_selects(program):
    assert_runs_alike(program)

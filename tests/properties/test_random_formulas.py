"""Random index functions equal a plain loop over their entries."""

from tests.support.checks import assert_matches
from tests.support.choices import for_all
from tests.support.formulas import random_formula
from tests.support.schedules import on_every_schedule

# Ragged in either direction, yet few enough entries for a Python loop.
SIZES = [(3, 4), (1, 1), (7, 7), (65, 3), (2, 67), (17, 19), (1, 203), (131, 1)]


@for_all(lambda choose: random_formula(choose, SIZES), spread=50)
def test_float64_formula_equals_a_loop(formula):
    inputs = formula.inputs()
    expected = formula.by_loop(inputs)
    on_every_schedule(lambda: assert_matches(formula.lazy(inputs), expected), [expected, *inputs.values()])


@for_all(lambda choose: random_formula(choose, SIZES, mixed=True), spread=50)
def test_formula_of_mixed_dtypes_equals_a_loop(formula):
    inputs = formula.inputs()
    expected = formula.by_loop(inputs)
    # Even a float64 result may have passed through float32.
    on_every_schedule(lambda: assert_matches(formula.lazy(inputs), expected, 1e-4), [expected, *inputs.values()])

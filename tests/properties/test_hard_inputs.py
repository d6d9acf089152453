"""Random formulas equal dense torch at the ends of float32's range, and where points coincide."""

from tests.support.checks import assert_matches_with_gradients
from tests.support.choices import for_all
from tests.support.formulas import MAGNITUDES, random_kernel, with_extreme_magnitudes, with_repeated_points
from tests.support.rounding import within_rounding
from tests.support.schedules import on_every_schedule
from tests.support.trees import numbers

SIZES = [(3, 4), (7, 7), (65, 7), (5, 67), (33, 33)]
# K is n × m and v has m rows. With ties, only the value of an extreme is well defined, and not its gradient.
SMOOTH = ["K", "K @ v", "K.sum(0)", "K.mean(1)", "K.logsumexp(1)", "K.softmax(-1) @ v"]
EXTREMES = ["K.amax(1)", "K.topk(2, 1, largest=False).values"]


def random_extreme_case(choose):
    formula = with_extreme_magnitudes(choose, random_kernel(choose, SIZES))
    return formula, choose([*SMOOTH, *EXTREMES]), choose([1, choose(MAGNITUDES)])


def random_repeated_case(choose):
    return with_repeated_points(choose, random_kernel(choose, SIZES)), choose(SMOOTH)


@for_all(random_extreme_case, spread=25)
def test_formula_of_extreme_magnitudes_is_right_where_dense_torch_is(case):
    formula, reduction, scale = case
    inputs = formula.inputs() | {"v": (scale * numbers(1, formula.m, 2).abs()).float()}

    def compute(matrix_of, inputs):
        matrix = matrix_of(inputs)
        return eval(reduction, {"K": matrix, "v": inputs["v"].to(matrix.dtype)})

    check = within_rounding(lambda inputs: compute(formula.by_vmap, inputs), inputs)
    on_every_schedule(lambda: check(compute(formula.lazy, inputs)), [formula.by_vmap(inputs), *inputs.values()])


@for_all(random_repeated_case, spread=10)
def test_formula_of_repeated_points_has_the_dense_value_and_gradients(case):
    formula, reduction = case
    inputs = formula.inputs() | {"v": numbers(1, formula.m, 2)}
    leaves = [tensor.requires_grad_() for tensor in inputs.values() if tensor.is_floating_point()]
    expected = eval(reduction, {"K": formula.by_vmap(inputs), **inputs})
    on_every_schedule(
        lambda: assert_matches_with_gradients(
            eval(reduction, {"K": formula.lazy(inputs), **inputs}), expected, leaves, 1e-8
        ),
        [expected, *inputs.values()],
    )

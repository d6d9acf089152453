"""Reductions over any axes, with torch's signatures and return types."""

import pytest
import torch

import lazyein as le
from tests.support.checks import assert_matches, assert_matches_with_gradients, cases, randn
from tests.support.kernels import as_formula
from tests.support.nodes import NODES

OVER_ONE_AXIS = ["sum", "mean", "prod", "amax", "amin", "argmax", "argmin", "logsumexp", "softmax", "log_softmax"]


@pytest.fixture
def cube():
    a, b = randn(2, 5), randn(2, 7)
    return le.ein(lambda n, i, j: torch.sin(a[n, i] - b[n, j])), torch.sin(a[:, :, None] - b[:, None])


@pytest.mark.parametrize("dim", [0, 1, -1])
@pytest.mark.parametrize("name", OVER_ONE_AXIS)
def test_reduction_over_one_axis(cube, name, dim, backend):
    lazy, dense = cube
    result = getattr(lazy, name)(dim)
    assert isinstance(result, le.LazyTensor)
    assert_matches(result, getattr(dense, name)(dim))


@pytest.mark.parametrize("name", ["sum", "mean", "amax", "amin", "logsumexp"])
def test_reduction_over_several_axes(cube, name, backend):
    lazy, dense = cube
    assert_matches(getattr(lazy, name)((-1, 0)), getattr(dense, name)((-1, 0)))


@pytest.mark.parametrize("name", ["sum", "mean", "prod", "amax", "amin", "argmax", "argmin"])
def test_reduction_over_everything(cube, name, backend):
    lazy, dense = cube
    assert_matches(getattr(lazy, name)(), getattr(dense, name)())


@pytest.mark.parametrize("name", [*OVER_ONE_AXIS[:-2], "any", "all"])
def test_torch_function_takes_dim_and_keepdim(cube, name):
    lazy, dense = cube
    reduce = getattr(torch, name)
    assert_matches(reduce(lazy, dim=1, keepdim=True), reduce(dense, dim=1, keepdim=True))


@pytest.mark.parametrize("dim", [(), (0,), (-1,), ((0, 2),)], ids=str)
@pytest.mark.parametrize(("name", "threshold"), [("any", 0.9), ("all", -0.9)])
def test_any_and_all(cube, name, threshold, dim, backend):
    lazy, dense = cube
    assert_matches(getattr(lazy > threshold, name)(*dim), getattr(dense > threshold, name)(*dim))


@cases(
    "operation",
    {
        "centred": lambda t: t - t.mean(-1, keepdim=True),
        "normalised by rows, summed by columns": lambda t: (t.exp() / t.exp().sum(2, keepdim=True)).sum(1),
        "maximum of minima": lambda t: t.amin(2).amax(1),
        "sum of sums": lambda t: t.sum(0).sum(-1),
        "slice of a reduction": lambda t: t.logsumexp(2)[1, [4, 0]],
        "slice of a softmax": lambda t: t.softmax(-1)[..., 2:4],
        "functional softmax": lambda t: torch.nn.functional.softmax(t, dim=1) + torch.log_softmax(t, 2),
        "sum in another dtype": lambda t: (t > 0).sum(1, dtype=torch.float32),
    },
)
def test_reductions_compose(cube, operation, backend):
    lazy, dense = cube
    assert_matches(operation(lazy), operation(dense))


@pytest.mark.parametrize("dim", [1, -1])
@pytest.mark.parametrize("name", ["max", "min"])
def test_max_and_min_return_values_and_indices_at_once(cube, name, dim, backend):
    lazy, dense = cube
    result, expected = getattr(lazy, name)(dim), getattr(dense, name)(dim)
    assert type(result) is type(expected)
    torch.testing.assert_close(result, expected)


@pytest.mark.parametrize("function", [torch.max, torch.min])
def test_max_and_min_take_torchs_other_forms(cube, function):
    lazy, dense = cube
    torch.testing.assert_close(function(lazy), function(dense))
    torch.testing.assert_close(function(lazy, dim=0, keepdim=True), function(dense, dim=0, keepdim=True))


@pytest.mark.parametrize(
    ("k", "dim", "largest"), [(1, -1, True), (3, -1, False), (2, 1, True), (7, 2, True), (0, 2, True)]
)
def test_topk_returns_sorted_values_and_indices_at_once(cube, k, dim, largest, backend):
    lazy, dense = cube
    result, expected = lazy.topk(k, dim, largest), dense.topk(k, dim, largest)
    assert type(result) is type(expected)
    torch.testing.assert_close(result, expected)


def test_topk_beyond_the_size_is_an_error(cube, backend):
    with pytest.raises((RuntimeError, ValueError, IndexError)):
        cube[0].topk(8)


@pytest.mark.parametrize("name", ["argmax", "argmin"])
def test_first_of_tied_extremes_wins(name, small_budget):
    matrix = torch.randint(3, (65, 203)).double()
    assert_matches(getattr(as_formula(matrix), name)(1), getattr(matrix, name)(1))
    assert_matches(getattr(as_formula(matrix), name)(), getattr(matrix, name)())


def test_topk_among_ties_picks_distinct_entries_that_hold_the_values(small_budget):
    matrix = torch.randint(3, (65, 203)).double()
    values, indices = as_formula(matrix).topk(5)
    assert_matches(values, matrix.topk(5).values)
    assert_matches(matrix.gather(1, indices), values)
    assert (indices.sort().values.diff() > 0).all()


@cases(
    "reduce",
    {
        "rows": lambda t: t.sum(1),
        "columns": lambda t: t.mean(0),
        "everything": lambda t: t.sum(),
        "logsumexp": lambda t: t.logsumexp(1),
        "trace": lambda t: t.trace(),
    },
)
@cases("build", NODES)
def test_every_node_reduces_like_a_tensor(build, reduce):
    lazy, dense, inputs = build()
    assert isinstance(reduce(lazy), le.LazyTensor)
    assert_matches_with_gradients(reduce(lazy), reduce(dense), inputs)


@pytest.mark.parametrize("name", ["amax", "amin", "argmax", "prod", "logsumexp"])
def test_zeros_off_a_diagonal_take_part_in_a_reduction(name, backend):
    entries = torch.tensor([-2.0, 3.0, -1.0])
    assert_matches(getattr(le.diag(entries), name)(1), getattr(torch.diag(entries), name)(1))


@pytest.mark.parametrize("name", ["sum", "mean", "prod", "logsumexp", "any", "all"])
def test_reduction_over_an_empty_axis_gives_its_start_value(name, backend):
    matrix = torch.zeros(3, 0)
    assert_matches(getattr(as_formula(matrix), name)(1), getattr(matrix, name)(1))


@pytest.mark.parametrize("name", ["sum", "amax", "argmin", "softmax"])
def test_reduction_to_no_outputs_is_empty(name, backend):
    matrix = torch.zeros(0, 3)
    assert_matches(getattr(as_formula(matrix), name)(1), getattr(matrix, name)(1))


@pytest.mark.parametrize("name", ["amax", "amin", "argmax", "min"])
def test_extreme_of_an_empty_axis_is_an_error(name, backend):
    with pytest.raises((IndexError, ValueError, RuntimeError)):
        getattr(as_formula(torch.zeros(3, 0)), name)(1).evaluate()


def test_axis_out_of_range_is_an_index_error(cube):
    with pytest.raises(IndexError):
        cube[0].sum(3)


def test_repeated_axis_is_an_error(cube):
    with pytest.raises((RuntimeError, ValueError)):
        cube[0].sum((2, -1))

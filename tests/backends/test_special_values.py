"""NaN and the infinities behave as in torch, wherever they fall among lanes, blocks and tiles."""

import pytest
import torch
from torch import inf, nan

import lazyein as le
from tests.support.checks import assert_matches, assert_matches_with_gradients, cases, randn
from tests.support.kernels import as_formula, dense_gaussian, gaussian

LENGTH = 203
POSITIONS = [0, 1, 63, 64, 100, 128, 201, 202]

REDUCTIONS = {
    "sum": lambda t: t.sum(1),
    "prod": lambda t: t.prod(1),
    "amax": lambda t: t.amax(1),
    "amin": lambda t: t.amin(1),
    "argmax": lambda t: t.argmax(1),
    "argmin": lambda t: t.argmin(1),
    "max": lambda t: t.max(1).values,
    "position of min": lambda t: t.min(1).indices,
    "largest": lambda t: t.topk(3).values,
    "smallest": lambda t: t.topk(3, largest=False).values,
    "logsumexp": lambda t: t.logsumexp(1),
    "attention": lambda t: t.softmax(1) @ torch.linspace(1, 2, LENGTH, dtype=t.dtype),
    "log_softmax": lambda t: t.log_softmax(1)[:, 100],
    "all": lambda t: t.all(1),
}


def special_rows(dtype):
    """Rows with one special value at each position, with two, with nothing else, and with all but one."""
    rows = []
    for value in (nan, inf, -inf):
        rows.append(torch.full((LENGTH,), value))
        for position in POSITIONS:
            ordinary = 1 + torch.randn(LENGTH) / 10
            here, opposite = torch.arange(LENGTH) == position, torch.arange(LENGTH) == (position + 90) % LENGTH
            rows.append(torch.where(here, value, ordinary))
            rows.append(torch.where(here, ordinary, value))
            rows.append(torch.where(here, value, torch.where(opposite, -inf, ordinary)))
    return torch.stack(rows).to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@cases("reduce", REDUCTIONS)
def test_special_value_anywhere_in_a_row(reduce, dtype, small_budget):
    matrix = special_rows(dtype)
    assert_matches(reduce(as_formula(matrix)), reduce(matrix))


@pytest.mark.parametrize("name", ["sum", "amin", "argmax", "logsumexp"])
def test_special_value_anywhere_in_one_long_row(name, small_budget):
    for value in (nan, inf, -inf):
        for position in (0, 25_000, 50_002):
            row = randn(50_003)
            row[position] = value
            assert_matches(getattr(2 * le.lazify(row), name)(0), getattr(2 * row, name)(0))


def test_logsumexp_of_minus_infinity(backend):
    matrix = torch.tensor([[-inf, 0], [0, -inf], [-inf, -inf]])
    assert as_formula(matrix).logsumexp(1).evaluate().tolist() == [0, 0, -inf]


def test_nan_in_one_query_point_stays_in_its_row(backend):
    x, y, v = randn(65, 3), randn(203, 3), randn(203, 2)
    x[17, 1] = nan
    result = gaussian(x, y) @ v
    assert result.isnan().any(1).nonzero().tolist() == [[17]]
    assert_matches(result, dense_gaussian(x, y) @ v)
    assert_matches(gaussian(x, y).amin(1), dense_gaussian(x, y).amin(1))


@cases(
    "f",
    {
        "times zero": lambda a, b: (a + b) * 0,
        "minus itself": lambda a, b: (a + b) - (a + b),
        "over itself": lambda a, b: (a + b) / (a + b),
        "equal to itself": lambda a, b: (a + b) == (a + b),
        "negated comparison": lambda a, b: ~(a < b),
        "square of a root": lambda a, b: (a + b).sqrt() ** 2,
        "exp of a log": lambda a, b: (a + b).log().exp(),
        "maximum": torch.maximum,
        "clamp": lambda a, b: (a + b).clamp(-1, 1),
        "relu": lambda a, b: torch.relu(a + b),
        "where discards": lambda a, b: torch.where(a > b, a, 0),
    },
)
def test_simplification_keeps_special_values(f, backend):
    values = torch.tensor([nan, inf, -inf, 0, -2, 3])
    assert_matches(le.ein(lambda i, j: f(values[i], values[j])), f(values[:, None], values))


def test_zero_weight_on_an_infinite_value_gives_nan(backend):
    matrix, v = torch.tensor([[0.0, 1.0], [1.0, 1.0]]), torch.tensor([inf, 1.0])
    assert_matches(as_formula(matrix) @ v, torch.tensor([nan, inf]))


def test_minus_infinity_gets_no_gradient_from_logsumexp(backend):
    matrix = randn(3, LENGTH)
    matrix[0, :150] = matrix[1, 50:] = -inf
    matrix.requires_grad_()
    assert_matches_with_gradients(as_formula(matrix).logsumexp(1), matrix.logsumexp(1), [matrix])

"""Sizes come from use and are never guessed."""

import pytest
import torch

import lazyein as le
from tests.support.checks import assert_matches, cases, loop

x, w, a = torch.arange(9.0), torch.arange(4.0) + 1, torch.arange(3.0) - 5
points, T = torch.arange(10.0).reshape(5, 2), torch.arange(60.0).reshape(3, 4, 5)
p = torch.tensor([2, 0, 1, 1, 0, 2])

# The function, then the sizes of its indices.
INFERRED = {
    "bare reads": (lambda i, j: x[i] * w[j], (9, 4)),
    "bare reads that agree": (lambda i: T[i, 0, 0] * a[i], (3,)),
    "every axis": (lambda k, i, j: T[i, j, k], (5, 3, 4)),
    "after an ellipsis": (lambda i: T[..., i].sum(), (5,)),
    "after None": (lambda i: T[None, i].sum(), (3,)),
    "after a slice": (lambda i: T[:, i].sum(), (4,)),
    "after an int": (lambda i: T[0][i].sum(), (4,)),
    "of a computed tensor": (lambda i: (2 * x[2:])[i], (7,)),
    "of an index tensor": (lambda i: a[p[i]], (6,)),
    "bare read beside a derived one": (lambda i: w[i] * x[2 * i], (4,)),
    "vector result": (lambda i, j: points[i] * w[j], (5, 4)),
    "matrix result": (lambda i: T[i], (3,)),
    "offset": (lambda i: x[i + 2], (7,)),
    "tightest of two offsets": (lambda i: x[i + 1] - x[i + 3], (6,)),
    "sliding window": (lambda i, k: x[i + k] * w[k], (6, 4)),
    "strided window": (lambda i, k: x[2 * i + k] * a[k], (4, 3)),
    "stride over an odd length": (lambda i: x[2 * i], (5,)),
    "stride over an even length": (lambda i: w[2 * i], (2,)),
    "reversal": (lambda i: x[8 - i], (9,)),
    "quotient and remainder": (lambda i: a[i // 4] * w[i % 4], (12,)),
    "equality": (lambda i, j: torch.where(i == j, w[i], 0), (4, 4)),
    "equality the other way": (lambda i, j: (i == j) * w[j], (4, 4)),
    "equality between sized indices": (lambda i, j: (i == j) * x[i] * w[j], (9, 4)),
}

UNSIZED = {
    "unused index": lambda i, j: x[i],
    "indices as values": lambda i, j: i + j,
    "two ways to split a sum": lambda i, j: x[i + j],
    "window that starts below zero": lambda i, k: x[i - k] * w[k],
    "remainder alone": lambda i: w[i % 4],
    "inequality": lambda i, j: (i <= j) * x[i],
    "equality of two unsized indices": lambda i, j: i == j,
    "inner index": lambda i: le.sum(lambda k: x[i] * k),
}

OUT_OF_RANGE = {
    "shape beyond a bare read": (lambda i: x[i], (10,)),
    "past the end": (lambda i: x[i + 1], (9,)),
    "before the start": (lambda i: x[i - 10], (3,)),
    "sum of indices": (lambda i, j: x[i + j], (5, 6)),
    "constant": (lambda i: points[i, 2], None),
}


@cases("case", INFERRED)
def test_sizes_are_inferred_from_use(case):
    f, sizes = case
    expected = loop(f, sizes)
    assert le.infer_output_shape(f) == tuple(expected.shape)
    assert_matches(le.ein(f), expected)


def test_inferred_shape_is_a_tuple_of_ints_and_computes_nothing():
    long = torch.zeros(3_000_000)
    shape = le.infer_output_shape(lambda i, j: torch.sin(long[i] - long[j]))
    assert isinstance(shape, tuple)
    assert [type(size) for size in shape] == [int, int]
    assert shape == (3_000_000, 3_000_000)


@pytest.mark.parametrize(("shape", "sizes"), [((2, 3), (2, 3)), ((None, 1), (9, 1)), ((None, None), (9, 4))])
def test_entry_of_shape_wins_over_the_axes_read(shape, sizes, backend):
    def f(i, j):
        return torch.sin(x[i] * w[j])

    assert_matches(le.ein(f, shape), loop(f, sizes))


def test_entry_of_shape_settles_a_conflict():
    assert_matches(le.ein(lambda i: x[i] * w[i], shape=(4,)), x[:4] * w)


def test_one_given_size_settles_the_other_in_a_sum():
    assert_matches(le.ein(lambda i, j: x[i + j], shape=(None, 3)), x.unfold(0, 3, 1))


def test_shape_of_an_inner_sum_wins_too():
    assert_matches(le.ein(lambda i: le.sum(lambda k: T[i, k, 0], shape=(2,))), T[:, :2, 0].sum(1))


def test_guarded_read_does_not_limit_the_size():
    assert le.infer_output_shape(lambda i: x[i + 1] + torch.where(i + 3 < 9, x[i + 3], 0)) == (8,)


@cases("f", UNSIZED)
def test_index_without_a_size_asks_for_shape(f):
    with pytest.raises(le.ShapeError, match="shape="):
        le.ein(f)
    with pytest.raises(le.ShapeError, match="shape="):
        le.infer_output_shape(f)


def test_conflict_names_the_index_the_sizes_the_line_and_the_remedy():
    with pytest.raises(le.ShapeError) as caught:
        le.ein(lambda row, column: a[row] * x[column] * w[column])
    for part in ["column", "9", "4", "test_sizes.py", "shape="]:
        assert part in str(caught.value)


def test_axis_of_size_one_does_not_broadcast_against_a_longer_one():
    one = torch.ones(1)
    with pytest.raises(le.ShapeError):
        le.ein(lambda i: one[i] * x[i])


@pytest.mark.parametrize("shape", [(9,), (9, 4, 1), (-1, 4)], ids=["too short", "too long", "negative"])
def test_malformed_shape_is_refused(shape):
    with pytest.raises(le.ShapeError):
        le.ein(lambda i, j: x[i] * w[j], shape=shape)


@cases("case", OUT_OF_RANGE)
def test_read_that_the_sizes_put_out_of_range_fails_when_built(case):
    with pytest.raises(IndexError):
        le.ein(*case)


def test_shifted_read_beside_a_bare_one_gives_the_shape_that_fits():
    with pytest.raises(IndexError, match=r"shape=\(8,\)"):
        le.ein(lambda i: x[i + 1] - x[i])
    assert_matches(le.ein(lambda i: x[i + 1] - x[i], shape=(8,)), x.diff())


@pytest.mark.parametrize("bad", [9, -10, 2**40])
def test_gather_out_of_range_fails_by_evaluation(bad, backend):
    positions = torch.tensor([0, bad, 1])
    with pytest.raises(IndexError):
        le.ein(lambda i, j: torch.sin(x[positions[i]] * w[j])).evaluate()


@pytest.mark.parametrize("bad", [6, -10, 2**40])
def test_pairwise_gather_out_of_range_fails_by_evaluation(bad, backend):
    starts = torch.tensor([0, bad, 1])
    with pytest.raises(IndexError):
        le.ein(lambda i, j: x[starts[i] + j] * w[j]).sum(1).evaluate()

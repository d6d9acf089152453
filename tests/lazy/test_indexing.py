"""Indexing a lazy tensor selects what it selects from the dense one."""

import numpy as np
import pytest
import torch

import lazyein as le
from lazyein.lazy import IndexLazyTensor
from tests.support.checks import assert_matches, assert_matches_with_gradients, cases, randn
from tests.support.nodes import NODES

rows, columns = torch.tensor([5, 0, -1, 2]), torch.tensor([-6, 3, 3, 1])
mask = torch.tensor([True, False, False, True, True, False])

MATRIX_KEYS = {
    "entry": np.s_[2, 2],
    "last row": np.s_[-1],
    "column": np.s_[:, -2],
    "block": np.s_[1:4, 2:],
    "steps": np.s_[1::2, ::3],
    "slice past the end": np.s_[-100:100, 4:100],
    "empty slice": np.s_[4:2],
    "new axes": np.s_[None, :, None, 1:3],
    "list with repeats": np.s_[:, [1, 1, 2]],
    "empty list": np.s_[[], :],
    "paired tensors": np.s_[rows, columns],
    "outer tensors": np.s_[rows[:, None], columns],
    "matrix of rows": np.s_[rows.reshape(2, 2)],
    "int beside a tensor": np.s_[3, columns],
    "row mask": np.s_[mask],
}

# For a shape of (2, 6, 3, 7).
BATCH_KEYS = {
    "nothing": (),
    "ellipsis": ...,
    "ellipsis between ints": np.s_[1, ..., -1],
    "ellipsis over no axes": np.s_[1, 2, ..., 0, 3],
    "adjacent tensors stay in place": np.s_[:, rows, [0, 2, 1, 1]],
    "separated tensors move to the front": np.s_[:, rows, :, columns],
    "tensors separated by None": np.s_[:, rows, None, [0, 2, 1, 1]],
    "int does not separate tensors": np.s_[:, rows, 1, columns],
    "int apart from a tensor": np.s_[0, :, :, columns],
    "tensor of one entry broadcasts": np.s_[[1], rows],
    "0-d tensor": np.s_[torch.tensor(1), :, torch.tensor(-1)],
    "int32 tensor": np.s_[:, rows.int()],
    "nested list": np.s_[:, [[0, 1], [5, 5]]],
    "numpy array and integer": np.s_[np.int64(1), np.array([4, 0])],
    "tensor as a slice bound": np.s_[:, torch.tensor(2) :],
    "list of bools": np.s_[[False, True], ...],
    "mask over two axes": np.s_[:, torch.arange(18).reshape(6, 3) % 4 == 0],
    "mask beside a tensor": np.s_[:, mask, :, [0, 6, 3]],
    "mask of nothing": np.s_[:, torch.zeros(6, dtype=torch.bool)],
    "True": np.s_[:, True],
    "False": False,
}

BAD_KEYS = {
    "int past the end": 6,
    "int before the start": np.s_[:, -8],
    "tensor past the end": torch.tensor([0, 6]),
    "0-d tensor past the end": torch.tensor(7),
    "list before the start": np.s_[:, [-8]],
    "too many indices": np.s_[0, 0, 0],
    "tensors that do not broadcast": np.s_[[0, 1], [0, 1, 2]],
    "mask of the wrong length": torch.ones(5, dtype=torch.bool),
    "float tensor": torch.tensor([1.0]),
}


@cases("key", MATRIX_KEYS)
@cases("build", NODES)
def test_every_node_indexes_like_a_tensor(build, key):
    lazy, dense, inputs = build()
    assert isinstance(lazy[key], le.LazyTensor)
    assert_matches_with_gradients(lazy[key], dense[key], inputs)


@cases("key", MATRIX_KEYS)
def test_indexed_formula_runs_on_every_backend(key, backend):
    lazy, dense, _ = NODES["formula"]()
    assert_matches(lazy[key], dense[key])


@cases("key", BATCH_KEYS)
@pytest.mark.parametrize("kind", ["stored", "product", "formula"])
def test_batch_axes_index_like_any_other(kind, key):
    left, right = randn(2, 6, 3, 4), randn(2, 1, 4, 7)
    dense = left @ right
    lazy = {
        "stored": le.lazify(dense),
        "product": le.lazify(left) @ le.lazify(right),
        "formula": le.ein(lambda a, b, i, j: 2 * dense[a, b, i, j] - torch.dot(left[a, b, i], right[a, 0, :, j])),
    }[kind]
    assert_matches(lazy[key], dense[key])


@cases("key", BAD_KEYS)
@cases("build", NODES)
def test_bad_index_raises_index_error(build, key):
    lazy, dense, _ = build()
    with pytest.raises(IndexError):
        dense[key]
    with pytest.raises(IndexError):
        lazy[key].evaluate()


def test_negative_step_is_refused_as_in_torch():
    with pytest.raises(ValueError, match="step"):
        le.eye(3)[::-1]


@pytest.mark.parametrize("row", [7, torch.tensor(7), torch.tensor([7])], ids=["int", "0-d tensor", "tensor"])
def test_row_beyond_a_formula_that_could_compute_it_is_still_out_of_range(row):
    band = torch.arange(20.0)
    lazy = le.ein(lambda i, j: band[i - j + 2], shape=(3, 3))
    with pytest.raises(IndexError):
        lazy[row].evaluate()


def test_row_beyond_a_slice_is_out_of_range():
    with pytest.raises(IndexError):
        le.lazify(randn(9, 9)).exp()[:3][torch.tensor([3])].evaluate()


def test_negative_tensor_index_finds_the_diagonal(backend):
    assert le.diag(torch.tensor([1.0, 2.0, 3.0]))[torch.tensor(-1), torch.tensor(2)].item() == 3
    assert le.diag(torch.tensor([1.0, 2.0, 3.0]))[torch.tensor([-1]), torch.tensor([2])].item() == 3


@cases("build", NODES)
def test_indexing_composes(build):
    lazy, dense, _ = build()
    assert_matches(lazy[1:][[3, 0, -1]].T[::2][-1], dense[1:][[3, 0, -1]].T[::2][-1])


@cases("build", NODES)
def test_mask_over_the_whole_matrix(build):
    lazy, dense, _ = build()
    assert_matches(lazy[dense > 0.1], dense[dense > 0.1])


@cases("build", NODES)
def test_repeated_columns_each_count_in_a_product(build, backend):
    lazy, dense, _ = build()
    v = randn(3)
    assert_matches(lazy[:, [1, 1, 2]] @ v, dense[:, [1, 1, 2]] @ v)


def test_more_paired_indices_than_the_matrix_has_entries(backend):
    a, b = randn(6, 4), randn(4, 6)
    i, j = torch.randint(6, (2, 37))
    assert_matches((le.lazify(a) @ le.lazify(b))[i, j], (a @ b)[i, j])


def test_index_node_pairs_its_indices_as_torch_does():
    lazy, dense, _ = NODES["formula"]()
    assert_matches(IndexLazyTensor(lazy, rows, columns), dense[rows, columns])


def test_entries_cannot_be_assigned():
    with pytest.raises(TypeError):
        le.eye(3)[0, 0] = 2

"""A lazy tensor's facts, and how it behaves as a Python object."""

import copy
import pickle

import numpy as np
import pytest
import torch

import lazyein as le
from tests.support.checks import assert_matches, cases, randn
from tests.support.kernels import dense_gaussian, gaussian
from tests.support.nodes import NODES


@cases("build", NODES)
def test_facts_are_those_of_the_dense_tensor(build):
    lazy, dense, _ = build()
    assert lazy.shape == lazy.size() == lazy.matrix_shape == dense.shape
    assert (lazy.size(0), lazy.size(-1), len(lazy)) == (dense.size(0), dense.size(-1), len(dense))
    assert (lazy.ndim, lazy.dim(), lazy.numel()) == (2, 2, dense.numel())
    assert (lazy.dtype, lazy.device, lazy.requires_grad) == (dense.dtype, dense.device, True)
    assert lazy.batch_shape == ()


def test_last_two_axes_are_the_matrix():
    lazy = le.lazify(randn(2, 3, 4, 5)).exp()
    assert (lazy.batch_shape, lazy.matrix_shape) == ((2, 3), (4, 5))
    assert isinstance(lazy.shape, torch.Size)


def test_only_floating_results_of_differentiable_inputs_require_grad():
    x = randn(3, 2, requires_grad=True)
    assert not gaussian(x.detach(), x.detach()).requires_grad
    assert not (gaussian(x, x) > 0.5).requires_grad
    assert not gaussian(x, x).argmax(1).requires_grad


def test_hash_is_by_identity():
    a = randn(2, 2)
    first, second = le.lazify(a), le.lazify(a)
    assert {first: 1, second: 2}[first] == 1
    assert len({first, second, first}) == 2


def test_bool_follows_torch():
    lazy = le.lazify(torch.tensor([[0.0, 2.0]]))
    assert lazy[0, 1]
    assert not lazy[:, :1]
    with pytest.raises(RuntimeError, match="ambiguous"):
        bool(lazy)


def test_item_gives_a_python_number():
    lazy = le.ein(lambda i, j: 10 * i + j, shape=(3, 4))
    items = [lazy[2, 3].item(), (lazy / 2)[:1, 1:2].item(), (lazy > 5).any().item()]
    assert items == [23, 0.5, True]
    assert [type(item) for item in items] == [int, float, bool]


def test_item_needs_exactly_one_entry():
    with pytest.raises((RuntimeError, ValueError)):
        le.eye(2).item()


def test_iteration_yields_the_rows():
    x = randn(3, 2)
    assert_matches(torch.stack([row.evaluate() for row in gaussian(x, x)]), dense_gaussian(x, x))


@cases("convert", {"numpy": lambda lazy: lazy.numpy(), "asarray": np.asarray})
def test_numpy_conversion_evaluates(convert):
    x = randn(3, 2)
    array = convert(gaussian(x, x))
    assert type(array) is np.ndarray
    assert_matches(torch.from_numpy(array), dense_gaussian(x, x))


def test_asarray_takes_a_dtype():
    assert np.asarray(le.eye(2), dtype=np.int16).dtype == np.int16


def test_to_dense_is_evaluate():
    x = randn(3, 2)
    assert_matches(gaussian(x, x).to_dense(), dense_gaussian(x, x))


@cases("function", {"sort": torch.sort, "fft": torch.fft.fft, "cumsum": lambda lazy: torch.cumsum(lazy, 0)})
def test_other_torch_functions_point_to_evaluate(function):
    with pytest.raises(TypeError, match=r"\.evaluate\(\)"):
        function(le.eye(3))


def test_repr_gives_the_shape_and_computes_nothing():
    x = torch.zeros(300_000, 1)
    assert "300000" in repr(gaussian(x, x)).replace(",", "").replace("_", "")


@cases("clone", {"pickle": lambda lazy: pickle.loads(pickle.dumps(lazy)), "deepcopy": copy.deepcopy})
@cases("build", NODES)
def test_copy_has_the_same_type_and_value_and_its_own_inputs(build, clone):
    lazy, dense, inputs = build()
    cloned, expected = clone(lazy), dense.detach().clone()
    for tensor in inputs:
        tensor.detach().zero_()
    assert type(cloned) is type(lazy)
    assert_matches(cloned, expected)


def test_pickle_holds_the_inputs_and_not_the_entries():
    x = torch.randn(2_000, 2)
    assert len(pickle.dumps(gaussian(x, x).sum(1))) < 100_000


def test_formula_over_a_module_pickles():
    layer, x = torch.nn.Linear(2, 1), torch.randn(4, 2)
    lazy = le.ein(lambda i, j: layer(x[i] - x[j]).sum())
    assert_matches(pickle.loads(pickle.dumps(lazy)), layer(x[:, None] - x).sum(-1))

"""`le.lazify`, `le.diag` and `le.eye`, and inputs of every memory layout."""

import numpy as np
import pytest
import torch

import lazyein as le
from lazyein.lazy import DiagLazyTensor, NonLazyTensor
from tests.support.checks import assert_matches, cases, randn
from tests.support.kernels import dense_gaussian, gaussian

# All are 9 × 4.
TENSOR_LAYOUTS = {
    "transposed": lambda: randn(4, 9).T,
    "strided": lambda: randn(18, 12)[::2, ::3],
    "expanded rows": lambda: randn(1, 4).expand(9, 4),
    "expanded columns": lambda: randn(9, 1).expand(9, 4),
    "offset": lambda: randn(12, 7)[3:, 1:5],
    "overlapping": lambda: randn(12).unfold(0, 4, 1),
    "negated view": lambda: torch.randn(9, 4, dtype=torch.complex128).conj().imag,
}

ARRAY_LAYOUTS = {
    "contiguous": lambda array: array,
    "read-only": lambda array: np.frombuffer(array.tobytes()).reshape(array.shape),
    "fortran": np.asfortranarray,
    "reversed": lambda array: array[::-1, ::-1],
    "strided": lambda array: array[::2, 1:],
    "broadcast": lambda array: np.broadcast_to(array[0], (3, 4)),
    "big-endian": lambda array: array.astype(">f8"),
}


@pytest.mark.parametrize("shape", [(), (3,), (3, 4), (2, 1, 3, 4), (0, 3)])
def test_lazify_wraps_a_tensor_of_any_rank(shape):
    tensor = randn(*shape)
    assert isinstance(le.lazify(tensor), NonLazyTensor)
    assert_matches(le.lazify(tensor), tensor)


def test_lazify_accepts_what_is_already_lazy():
    assert_matches(le.lazify(le.eye(3)), torch.eye(3))


def test_lazify_refuses_what_is_not_an_array():
    with pytest.raises(TypeError):
        le.lazify("matrix")


@cases("make", TENSOR_LAYOUTS)
def test_tensor_layout_does_not_change_the_result(make, backend):
    tensor, other = make(), randn(9, 4)
    plain = torch.tensor(tensor.tolist(), dtype=torch.float64)
    assert_matches((le.lazify(tensor) * other).sum(0), (plain * other).sum(0))
    assert_matches(gaussian(tensor, tensor) @ tensor, dense_gaussian(plain, plain) @ plain)


@pytest.mark.filterwarnings("error::UserWarning")
@cases("lay_out", ARRAY_LAYOUTS)
def test_numpy_layout_does_not_change_the_result(lay_out, backend):
    array = lay_out(randn(9, 4).numpy())
    plain = torch.tensor(array.tolist(), dtype=torch.float64)
    lazy = le.lazify(array)
    assert_matches(lazy, plain)
    assert_matches(lazy[1:, [0, -1]].exp().sum(0), plain[1:, [0, -1]].exp().sum(0))
    assert_matches(lazy @ plain.T, plain @ plain.T)


@pytest.mark.parametrize("name", ["bool", "uint8", "int32", "int64", "float16", "float32", "complex64"])
def test_numpy_dtype_is_kept(name):
    assert_matches(le.lazify(np.eye(3, dtype=name)), torch.eye(3).to(getattr(torch, name)))


def test_index_function_reads_a_lazified_array(backend):
    tensor = randn(5, 2)
    points = le.lazify(tensor.numpy())
    assert_matches(gaussian(points, points), dense_gaussian(tensor, tensor))


@pytest.mark.parametrize("shape", [(1,), (4,), (2, 3, 4)])
def test_diag_puts_its_last_axis_on_the_diagonal(shape):
    entries = randn(*shape)
    assert isinstance(le.diag(entries), DiagLazyTensor)
    assert_matches(le.diag(entries), torch.diag_embed(entries))


@pytest.mark.parametrize("keywords", [{}, {"dtype": torch.float64}, {"dtype": torch.int64, "device": "cpu"}])
def test_eye_follows_torch(keywords):
    assert_matches(le.eye(4, **keywords), torch.eye(4, **keywords))

"""SciPy's sparse matrices and operators, in and out."""

import numpy as np
import pytest
import torch
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, aslinearoperator, cg, eigsh

import lazyein as le
from lazyein.testing import check_lazy
from tests.support.checks import randn
from tests.support.kernels import dense_gaussian, gaussian


@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "dia", "lil", "bsr"])
def test_sparse_matrix_comes_in(layout):
    matrix = sparse.random(6, 7, density=0.4, random_state=0, format=layout)
    assert check_lazy(le.lazify(matrix), torch.from_numpy(matrix.toarray())) is None


def test_repeated_coordinates_add_up():
    matrix = sparse.coo_array(([1.0, 2.0], ([0, 0], [1, 1])), shape=(2, 2))
    assert le.lazify(matrix).evaluate().tolist() == [[0, 3], [0, 0]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex128])
def test_operator_comes_in(dtype):
    dense = torch.randn(5, 7, dtype=dtype)
    assert check_lazy(le.lazify(aslinearoperator(dense.numpy())), dense) is None


def test_gradient_flows_through_an_operator():
    lazy = le.lazify(aslinearoperator(torch.randn(4, 3, dtype=torch.complex128).numpy()))
    rhs = torch.randn(2, 3, 2, dtype=torch.complex128, requires_grad=True)
    assert torch.autograd.gradcheck(lambda rhs: lazy @ rhs, [rhs], check_forward_ad=True)


def test_operator_with_only_matvec_multiplies_without_being_stored():
    n = 200_000
    running_sum = le.lazify(LinearOperator((n, n), np.cumsum, dtype=np.float64))
    assert (running_sum @ torch.ones(n, dtype=torch.float64))[-1] == n


@pytest.fixture
def system():
    x = randn(60, 2)
    return gaussian(x, x) + le.eye(60, dtype=torch.float64), (dense_gaussian(x, x) + torch.eye(60)).numpy()


def test_cg_solves_with_a_lazy_matrix(system):
    lazy, dense = system
    b = np.arange(60.0)
    solution, status = cg(lazy.to_scipy(), b, rtol=1e-10)
    assert status == 0
    np.testing.assert_allclose(dense @ solution, b, atol=1e-6)


def test_eigsh_finds_the_spectrum_of_a_lazy_matrix(system):
    lazy, dense = system
    np.testing.assert_allclose(np.sort(eigsh(lazy.to_scipy(), 3)[0]), np.linalg.eigvalsh(dense)[-3:])


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32, torch.complex128])
@pytest.mark.parametrize("scale", [0.5, 0.5 + 1j])
def test_operator_goes_out_with_numpy_promotion(dtype, scale):
    dense = (5 * torch.randn(3, 4, dtype=dtype if dtype.is_complex else None)).to(dtype)
    operator, array = le.lazify(dense).to_scipy(), dense.numpy()
    right, left = scale * np.arange(8).reshape(4, 2), scale * np.arange(3)
    np.testing.assert_allclose(operator @ right, array @ right, rtol=1e-5)
    np.testing.assert_allclose(operator.H @ left, array.conj().T @ left, rtol=1e-5)


def test_batch_cannot_go_out():
    with pytest.raises(le.ShapeError, match="matrices"):
        le.lazify(torch.ones(2, 3, 3)).to_scipy()

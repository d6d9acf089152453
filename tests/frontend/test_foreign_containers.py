"""Other libraries' containers in an index function give the result, or an error with the remedy."""

import numpy as np
import pytest
import torch

import lazyein as le
from tests.support.checks import assert_matches, assert_matches_with_gradients, cases, randn

pd = pytest.importorskip("pandas")
sparse = pytest.importorskip("scipy.sparse")

x = torch.arange(9.0).reshape(3, 3)
df, csr, table = pd.DataFrame(x.numpy()), sparse.csr_array(np.eye(3)), {0: 1.0, 1: 2.0, 2: 3.0}

FOREIGN = {
    "column": lambda i: df[0][i],
    "frame": lambda i: df[i],
    "iloc": lambda i: df.iloc[i, 0],
    "loc": lambda i: df.loc[i, 0],
    "at": lambda i: df.at[i, 0],
    "iat": lambda i: df.iat[i, 0],
    "slice of a column": lambda i: df[0][i : i + 1],
    "column on the left": lambda i: df[0] * x[i],
    "column on the right": lambda i: x[i] * df[0],
    "column as a key": lambda i: x[i, df[0].astype(int) % 3],
    "sparse entry": lambda i: csr[i, 0],
    "sparse product": lambda i: x[i] @ csr,
    "dict": lambda i: table[i],
}


@cases("f", FOREIGN)
def test_the_error_gives_the_line_and_the_remedy(f):
    with pytest.raises(le.TraceError, match=r"test_foreign_containers\.py.*\n.*torch\.tensor\(series"):
        le.ein(f, shape=3)


def test_a_container_of_tensors_keeps_its_results_and_errors():
    class Rows:
        def __getitem__(self, key):
            return x[key]

    assert_matches(le.ein(lambda i: Rows()[i] * df[0][1].item()), 3 * x)
    with pytest.raises(IndexError, match="too many"):
        le.ein(lambda i: Rows()[i, 0, 0])
    with pytest.raises(KeyError):
        le.ein(lambda i: x[i] * df["missing"])


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_a_sparse_tensor_is_read_like_a_dense_one(layout, backend):
    dense, v = randn(4, 5).relu(), randn(4, 5, requires_grad=True)
    stored = dense.to_sparse(layout=layout)
    result = le.ein(lambda i, j: (stored[i] - v[j]).square().sum()).sum(1)
    assert_matches_with_gradients(result, (dense[:, None] - v).square().sum((1, 2)), [v])
    assert_matches(le.ein(lambda i: stored @ v[i]), v @ dense.T)

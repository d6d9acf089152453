"""Other libraries' arrays give their own values, or an error that says what to do."""

import numpy as np
import pytest
import scipy.sparse
import torch

import lazyein as le
from tests.support.checks import assert_matches, cases

pytestmark = pytest.mark.filterwarnings("ignore")

X = torch.tensor([1.0, 2.0], dtype=torch.float64)
K, DENSE = le.ein(lambda i, j: (X[i] - X[j]).exp()), (X[:, None] - X).exp()
MASKED, MATRIX = np.ma.array([1.0, 100.0], mask=[0, 1]), np.arange(4.0).reshape(2, 2)

MASKED_USES = {
    "lazify": lambda: le.lazify(MASKED),
    "diag": lambda: le.diag(MASKED),
    "operator": lambda: MASKED + K,
    "constant": lambda: K * np.ma.masked,
    "product": lambda: K @ MASKED,
    "key": lambda: K[MASKED.astype(int) % 2],
    "mask": lambda: K[MASKED > 0],
    "index function": lambda: le.ein(lambda i: X[i] * MASKED),
    "solve": lambda: le.linalg.solve(K + le.eye(2), MASKED),
}


@cases("use", MASKED_USES)
def test_masked_entries_are_refused(use):
    with pytest.raises(TypeError, match="filled"):
        use()


LAYOUTS = {
    "nothing masked": np.ma.array,
    "matrix": np.matrix,
    "reversed": lambda a: a[::-1].copy()[::-1],
    "columns first": np.asfortranarray,
    "swapped bytes": lambda a: a.astype(">f8"),
    "field of a record": lambda a: np.rec.fromarrays([a, a.astype("i1")])["f0"],
    "csr_matrix": scipy.sparse.csr_matrix,
    "dia_array": scipy.sparse.dia_array,
}


@cases("layout", LAYOUTS)
def test_any_layout_is_an_operand(layout):
    array, dense = layout(MATRIX), torch.from_numpy(MATRIX)
    assert_matches(le.lazify(array)[0], dense[0])
    assert_matches(K + array, DENSE + dense)
    assert_matches(array - K, dense - DENSE)
    assert_matches(K * array, DENSE * dense)
    assert_matches(K @ array, DENSE @ dense)


class Table:
    shape, __hash__ = (2, 2), None


REFUSALS = {
    "torch.tensor": (lambda: torch.tensor(K), r"K\.evaluate\(\)"),
    "torch.as_tensor": (lambda: torch.as_tensor(K, dtype=torch.float32), r"K\.evaluate\(\)"),
    "size": (lambda: le.eye(2.0), "must be an int"),
    "unknown array": (lambda: K + Table(), "not Table. Convert"),
    "nested": (lambda: le.lazify(torch.nested.nested_tensor([X, X[:1]])), "nested"),
    "jagged": (lambda: le.lazify(torch.nested.nested_tensor([X, X[:1]], layout=torch.jagged)), "nested"),
    "quantized": (lambda: le.lazify(torch.quantize_per_tensor(X.float(), 0.1, 0, torch.qint8)), "quantized"),
}


@cases("refusal", REFUSALS)
def test_refusal_names_the_cause(refusal):
    use, message = refusal
    with pytest.raises(TypeError, match=message):
        use()


def test_size_of_an_identity_may_be_any_integer():
    assert le.eye(np.int64(2)).shape == le.eye(torch.tensor(2)).shape == (2, 2)

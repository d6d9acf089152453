import torch

import lazyein as le
from lazyein.linalg.symmetry import is_provably_symmetric, is_symmetric, is_symmetric_to_rounding
from tests.support.checks import cases

generator = torch.Generator().manual_seed(0)
x, y, t = torch.randn(9, 3, generator=generator), torch.randn(9, 3, generator=generator), torch.arange(9.0).sqrt()
small = torch.arange(9, dtype=torch.uint8)

SYMMETRIC = {
    "gaussian": lambda i, j: torch.exp(-((x[i] - x[j]) ** 2).sum()),
    "distance": lambda i, j: torch.linalg.vector_norm(x[i] / 2 - x[j] / 2),
    "periodic": lambda i, j: torch.exp(-(torch.sin(3 * (t[i] - t[j]) / 2) ** 2)),
    "polynomial": lambda i, j: (torch.dot(x[i], x[j]) + 1) ** 3,
    "brownian": lambda i, j: torch.minimum(t[i], t[j]) + (i == j),
    "odd times odd": lambda i, j: (t[i] - t[j]) * torch.tanh(x[i, 0] - x[j, 0]),
    "gram": lambda i, j: torch.dot(x[i], x[j]),
}
ASYMMETRIC = {
    "two sets": lambda i, j: torch.exp(-((x[i] - y[j]) ** 2).sum()),
    "odd": lambda i, j: torch.sin(t[i] - t[j]),
    "cube": lambda i, j: (t[i] - t[j]) ** 3,
    "shifted": lambda i, j: (t[i] - t[j] + 1) ** 2,
    "ratio": lambda i, j: (1 + t[i]) / (1 + t[j]),
    "ordered": lambda i, j: (t[i] < t[j]).float(),
    "largest gap": lambda i, j: (x[i] - x[j]).amax(),
    "unsigned": lambda i, j: (small[i] - small[j]).float().abs(),
}


@cases("f", SYMMETRIC)
def test_symmetric_formulas_are_proved(f):
    assert is_provably_symmetric(le.ein(f))


@cases("f", ASYMMETRIC)
def test_asymmetric_formulas_are_neither_proved_nor_passed(f):
    A = le.ein(f)
    assert not is_provably_symmetric(A)
    assert not is_symmetric(A)
    assert not is_symmetric_to_rounding(A.evaluate())


def test_values_decide_where_the_formula_cannot():
    Q = torch.randn(300, 300)
    matrix = (Q * torch.rand(300)) @ Q.mT
    assert not torch.equal(matrix, matrix.mT)
    assert is_symmetric(le.lazify(matrix))
    assert is_symmetric_to_rounding(matrix)
    assert not is_symmetric_to_rounding(torch.tensor([[1e12, 0, 0], [0, 2, 1], [0, 0, 2]]))

"""Conjugate gradients on columns that converge at different times."""

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

from lazyein.linalg.cg import conjugate_gradients


@pytest.mark.parametrize("batch", [(), (2,)])
def test_the_last_column_goes_on_alone(batch):
    root = torch.randn(*batch, 60, 60, dtype=torch.float64)
    A, b = root @ root.mT / 60 + torch.eye(60), torch.randn(*batch, 60, 9, dtype=torch.float64)
    tol, widths = torch.full((9,), 1e-2).index_fill(0, torch.tensor(4), 1e-10), []

    def multiply(columns):
        widths.append(columns.shape[-1])
        return A @ columns

    run = conjugate_gradients(multiply, lambda r: r / A.diagonal(0, -2, -1)[..., None], b, tol, 200)
    assert run.is_converged and run.is_definite
    assert ((A @ run.solution - b).norm(dim=-2) <= tol * b.norm(dim=-2)).all()
    assert set(widths) == {1, 9} and widths.count(1) > widths.count(9)


def test_errors_are_read_from_a_tensor_subclass_too():
    b, scales = torch.randn(20, 2, dtype=torch.float64), torch.linspace(1, 9, 20)[:, None]
    run = conjugate_gradients(lambda p: scales * p, lambda r: r, TwoTensor(b, b.clone()), 1e-10, 50)
    torch.testing.assert_close(run.solution.a, b / scales)

"""Conjugate gradients on columns that converge at different times."""

import pytest
import torch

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

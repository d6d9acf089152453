"""The covariance of a fused Matérn process's gradient."""

import pytest
import torch
from gpytorch.kernels import MaternKernel, ScaleKernel
from torch.testing import assert_close

from lazyein.gp import fuse


@pytest.mark.parametrize(("nu", "curvature"), [(1.5, 3), (2.5, 5 / 3)])
@pytest.mark.parametrize("features", [None, 2])
@pytest.mark.parametrize("gap", [0, 1e-7])
def test_mixed_derivative_between_equal_points(nu, curvature, features, gap):
    kernel = ScaleKernel(MaternKernel(nu, ard_num_dims=features))
    kernel.outputscale, kernel.base_kernel.lengthscale = 1, 1
    a, b = torch.tensor([[gap, 1.0]], requires_grad=True), torch.tensor([[0, 1.0]], requires_grad=True)
    (slope,) = torch.autograd.grad(fuse(kernel)(a, b).to_dense().sum(), a, create_graph=True)
    (mixed,) = torch.autograd.grad(slope[0, 1], b, create_graph=True)
    assert_close(mixed, torch.tensor([[0.0, curvature]]), atol=1e-5, rtol=1e-5)
    raw = kernel.base_kernel.raw_lengthscale
    expected = torch.autograd.grad(curvature / kernel.base_kernel.lengthscale[0, -1] ** 2, raw)
    assert_close(torch.autograd.grad(mixed[0, 1], raw), expected, atol=1e-5, rtol=1e-5)

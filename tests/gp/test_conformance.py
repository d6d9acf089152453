"""The test cases that GPyTorch ships for its own kernels."""

import unittest
from functools import partial

import pytest
import torch
from gpytorch import kernels as gk
from gpytorch.test import base_kernel_test_case as shipped

from lazyein.gp import fuse
from tests.gp.models import Cauchy, DoubledRBF

pytestmark = pytest.mark.usefixtures("float32")


class Case(shipped.BaseKernelTestCase):
    seed = 0
    has_ard = True

    def create_kernel_no_ard(self, **kwargs):
        torch.manual_seed(1)  # the cases expect two new kernels to be equal
        return fuse(self.make(**kwargs))

    def create_kernel_ard(self, num_dims, **kwargs):
        if not self.has_ard:
            raise NotImplementedError
        return self.create_kernel_no_ard(ard_num_dims=num_dims, **kwargs)


def case(make, **members):
    return type("Case", (Case, unittest.TestCase), {"make": staticmethod(make), **members})


def combined(kind, active_dims=None, **kwargs):
    return kind(gk.MaternKernel(active_dims=active_dims, **kwargs), gk.RQKernel(active_dims=active_dims, **kwargs))


TestRBF = case(gk.RBFKernel)
TestMatern12, TestMatern32, TestMatern52 = (case(partial(gk.MaternKernel, nu)) for nu in (0.5, 1.5, 2.5))
TestRQ = case(gk.RQKernel)
TestPeriodic = case(gk.PeriodicKernel)
TestCosine = case(gk.CosineKernel, has_ard=False)
TestLinear = case(gk.LinearKernel)
TestPolynomial = case(partial(gk.PolynomialKernel, 2), has_ard=False)
TestPiecewisePolynomial = case(gk.PiecewisePolynomialKernel)
TestConstant = case(gk.ConstantKernel, has_ard=False)
TestScale = case(lambda **kw: gk.ScaleKernel(gk.RBFKernel(**kw), batch_shape=kw.get("batch_shape")))
TestMultitask = case(lambda **kw: gk.MultitaskKernel(gk.RBFKernel(), 2, **kw), has_ard=False)
TestSum = case(partial(combined, gk.AdditiveKernel))
TestProduct = case(partial(combined, gk.ProductKernel))
TestFormulaKernel = case(Cauchy)
TestOwnForward = case(DoubledRBF)


class TestSpectralMixture(Case, unittest.TestCase):
    def make(self, **kwargs):
        return gk.SpectralMixtureKernel(2, **{"ard_num_dims": len(kwargs.get("active_dims", "ab")), **kwargs})

    def create_data_no_batch(self):
        return torch.randn(50, 10)

    def test_active_dims_list(self):
        self.check_active_dims([0, 2, 4, 6])

    def test_active_dims_range(self):
        self.check_active_dims(list(range(3, 9)))

    def check_active_dims(self, dims):
        """The shipped cases would give a kernel of two features more than two."""
        x, kernel = self.create_data_no_batch(), self.create_kernel_no_ard(active_dims=dims)
        self.assertAllClose(kernel(x).to_dense(), self.create_kernel_ard(len(dims))(x[:, dims]).to_dense())


class TestIndex(Case, unittest.TestCase):
    has_ard = False

    def make(self, **kwargs):
        return gk.IndexKernel(4, **kwargs)

    def create_data_no_batch(self):
        return torch.randint(4, (50, 10))

    def create_data_single_batch(self):
        return torch.randint(4, (2, 3, 1))

    def create_data_double_batch(self):
        return torch.randint(4, (3, 2, 50, 1))

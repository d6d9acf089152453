"""`torch.jit.trace` would bake results in as constants, so it is refused wherever it first meets lazyein."""

import gpytorch
import pytest
import torch

import lazyein as le
from lazyein.gp import fuse
from tests.gp.models import Cauchy, Laplace
from tests.support.checks import cases

pytestmark = pytest.mark.filterwarnings("ignore")


def gaussian(x):
    return le.ein(lambda i, j: torch.exp(-((x[i] - x[j]) ** 2).sum()))


def predictor(kernel):
    class Model(gpytorch.models.ExactGP):
        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(torch.zeros(len(x)), self.covar_module(x))

    model = Model(torch.rand(9, 2), torch.rand(9), gpytorch.likelihoods.GaussianLikelihood())
    model.covar_module = kernel
    model.eval().requires_grad_(False)(torch.rand(3, 2))
    return lambda x: model(x).mean


def built_before(use):
    K = gaussian(torch.rand(6, 2)) + le.eye(6)
    return lambda x: use(K, x)


FUNCTIONS = {
    "a fused GP": lambda: predictor(fuse(gpytorch.kernels.RBFKernel())),
    "a GP with its own forward": lambda: predictor(fuse(Laplace())),
    "a formula kernel": lambda: predictor(Cauchy()),
    "a formula": lambda: lambda x: gaussian(x) @ x,
    "a structure": lambda: lambda x: le.toeplitz(x[:, 0]) @ x,
    "an identity of a traced size": lambda: lambda x: le.eye(x.shape[0]) @ x,
    "a dense solve": lambda: lambda x: le.linalg.solve(x.mT @ x, x[0]),
    "an earlier tensor's product": lambda: built_before(lambda K, x: K @ x),
    "an earlier tensor's entries": lambda: built_before(lambda K, x: K.evaluate() @ x),
    "an earlier tensor's sum": lambda: built_before(lambda K, x: (K * x[:, 0]).sum(1).evaluate()),
    "an earlier tensor's slice": lambda: built_before(lambda K, x: K[: x.shape[1]] @ x),
    "an earlier tensor's solve": lambda: built_before(le.linalg.solve),
}


@cases("make", FUNCTIONS)
def test_the_tracer_and_its_alternatives_are_named(make):
    function, x = make(), torch.rand(6, 2)
    with pytest.raises(le.TraceError, match=r"torch\.jit\.trace .* le\.jit .* lazyein\.export"):
        torch.jit.trace(function, x)
    assert function(x).isfinite().all()

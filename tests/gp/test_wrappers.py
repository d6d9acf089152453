"""linear_operator's wrappers take an operator apart and rebuild it. Each of ours must come out as a dense one does."""

import pytest
import torch
from gpytorch import kernels as gk
from linear_operator import operators as ops
from linear_operator import to_dense

import lazyein as le
from lazyein.gp import fuse
from lazyein.gp.conditioning import Conditioning
from lazyein.gp.covariance import Covariance
from lazyein.gp.posterior import Posterior
from tests.support.checks import assert_matches, assert_matches_with_gradients, cases

pytestmark = pytest.mark.filterwarnings("ignore")
N = 4


def posterior(kernel, x):
    z = torch.rand(3, 2)
    prior, train = kernel(x), Conditioning(kernel(z).add_jitter(0.5))
    return Posterior(prior, prior.diagonal(), kernel(x, z).lazy, train)


OURS = {
    "kernel matrix": lambda kernel, x: kernel(x),
    "with noise": lambda kernel, x: kernel(x).add_jitter(0.5),
    "posterior": posterior,
    "lazy tensor": lambda kernel, x: le.lazify(kernel(x)).to_linear_operator(),
}


def interpolated(K):
    places = torch.tensor([[0, 1], [1, 3], [2, 0]]).expand(2, 3, 2)
    return ops.InterpolatedLinearOperator(K, places, places + 0.5, places, places + 0.5)


WRAPPERS = {
    "none": lambda K: K,
    "batch repeat": lambda K: ops.BatchRepeatLinearOperator(K, torch.Size([2])),
    "batch repeat, new axis": lambda K: ops.BatchRepeatLinearOperator(K, torch.Size([2, 1])),
    "batch repeat of a sum": lambda K: ops.BatchRepeatLinearOperator(ops.SumLinearOperator(K, K), torch.Size([2])),
    "repeat": lambda K: K.repeat(3, 2, 1, 1),
    "added diagonal": lambda K: ops.AddedDiagLinearOperator(K, ops.DiagLinearOperator(torch.ones(2, N))),
    "scaled": lambda K: ops.ConstantMulLinearOperator(K, torch.tensor([2.0, 3.0])),
    "kronecker": lambda K: ops.KroneckerProductLinearOperator(K, ops.DenseLinearOperator(torch.ones(2, 2, 2))),
    "block diagonal": ops.BlockDiagLinearOperator,
    "interleaved": ops.BlockInterleavedLinearOperator,
    "sum of the batch": ops.SumBatchLinearOperator,
    "cat": lambda K: ops.CatLinearOperator(K, K, dim=0),
    "matmul": lambda K: ops.MatmulLinearOperator(K, K),
    "root": ops.RootLinearOperator,
    "masked": lambda K: ops.MaskedLinearOperator(K, torch.arange(N) != 1, torch.arange(N) != 1),
    "interpolated": interpolated,
}
USES = {
    "first": lambda A: A[0],
    "second": lambda A: A[1],
    "block": lambda A: A[..., 1:, :2],
    "entries": lambda A: A[..., torch.tensor([0, 2]), torch.tensor([1, 1])],
    "diagonal": lambda A: A.diagonal(),
    "transpose": lambda A: A.mT,
    "unsqueeze": lambda A: A.unsqueeze(0),
    "clone": lambda A: A.clone(),
    "detach": lambda A: A.detach(),
    "cpu": lambda A: A.cpu(),
    "float": lambda A: A.float(),
    "tree": lambda A: A.representation_tree()(*A.representation()),
    "class": lambda A: type(A)(*A._args, **A._kwargs),
    "lazify": lambda A: le.lazify(A).evaluate(),
}


@cases("wrap", WRAPPERS)
@cases("make", OURS)
def test_a_wrapped_operator_is_its_matrix(make, wrap):
    kernel = fuse(gk.ScaleKernel(gk.RBFKernel()))
    K = make(kernel, torch.rand(2, N, 2))
    ours, theirs = wrap(K), wrap(ops.DenseLinearOperator(K.to_dense()))
    for name, use in USES.items():
        torch.testing.assert_close(to_dense(use(ours)), to_dense(use(theirs)), msg=name)
    v = torch.randn(ours.shape[-1], 1)
    assert_matches_with_gradients(ours @ v, theirs.to_dense() @ v, [*kernel.parameters()], 1e-8)


@cases("make", OURS)
def test_a_single_matrix_is_repeated(make):
    K = make(fuse(gk.RBFKernel()), torch.rand(N, 2))
    for place in range(2):
        member = ops.BatchRepeatLinearOperator(K, torch.Size([2]))[place]
        assert_matches(member.to_dense(), K.to_dense())
        assert isinstance(member, Covariance) == isinstance(K, Covariance)  # and so keeps its solvers

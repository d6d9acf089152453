"""A kernel with its own `forward` may look at all its points, and not only at two."""

import pytest
import torch
from gpytorch import kernels as gk

import lazyein as le
from lazyein.gp import fuse
from tests.gp.models import DoubledRBF, Laplace, shaken
from tests.support.checks import assert_matches, assert_matches_with_gradients, cases

N = 600
TIGHT = {"max_memory": "500KB"}


class TrainingNoise(gk.Kernel):
    """I for the whole training set twice, and 0 for anything else."""

    def __init__(self, x):
        super().__init__()
        self.x = x

    def forward(self, x1, x2, diag=False, **params):
        is_training = torch.equal(x1, self.x) and torch.equal(x2, self.x)
        return torch.full((len(x1),), float(is_training)) if diag else torch.eye(len(x1), len(x2)) * is_training


class Slopes(gk.RBFKernelGrad):
    def forward(self, x1, x2, **params):
        return super().forward(x1, x2, **params)


class NoiseForEachPoint(gk.Kernel):
    def __init__(self, x):
        super().__init__()
        self.noise = torch.nn.Parameter(torch.rand(len(x)))

    def forward(self, x1, x2, diag=False, **params):
        noise = self.noise * torch.ones(len(x1))
        return noise if diag else noise.diag()


class Standardised(gk.RBFKernel):
    def __init__(self, x):
        super().__init__()

    def forward(self, x1, x2, **params):
        return super().forward(x1 / x1.std(), x2 / x1.std(), **params)


@cases("make", {kind.__name__: kind for kind in (TrainingNoise, NoiseForEachPoint, Standardised)})
def test_a_block_that_fits_has_the_unfused_values(make):
    x = torch.rand(N, 2)
    kernel = gk.ScaleKernel(gk.RBFKernel() + make(x))
    K, dense = fuse(kernel)(x), kernel(x).to_dense()
    assert_matches(K.diagonal(), dense.diagonal())
    assert_matches_with_gradients(K @ x, dense @ x, [*kernel.parameters()], 1e-8)


def test_tiles_that_would_lose_the_diagonal_are_refused():
    x = torch.rand(N, 2)
    kernel = fuse(gk.RBFKernel() + TrainingNoise(x))
    with le.options(**TIGHT):
        assert kernel(x).diagonal()[0] == 2
        for other in (x, x.clone()):
            with pytest.raises(le.TraceError, match=r"TrainingNoise .* diag=True"):
                kernel(x, other) @ x


class Rough(gk.MaternKernel):
    def forward(self, x1, x2, **params):
        return super().forward(x1, x2, **params)


@cases("make", {"ignores diag": Laplace, "own forward": DoubledRBF, "derivatives": Slopes})
@pytest.mark.parametrize("batch", [(), (2,)], ids=["single", "batched"])
def test_tiles_of_a_pairwise_kernel_have_the_unfused_values(make, batch):
    kernel, x = shaken(make(batch_shape=torch.Size(batch))), torch.rand(*batch, 150, 2)
    dense = kernel(x).to_dense()
    v = torch.randn(dense.shape[-1], 1)
    with le.options(max_memory=6 * dense.nbytes // 5):
        K = fuse(kernel)(x)
        assert_matches_with_gradients(K @ v, dense @ v, [*kernel.parameters()], 1e-7)
    assert "TiledKernel" in K.lazy._tree()


def test_rounding_on_the_diagonal_is_not_taken_for_dependence(float32):
    kernel, x = Rough(0.5).initialize(lengthscale=0.01), torch.rand(N, 3)
    with le.options(**TIGHT):
        assert_matches(fuse(kernel)(x) @ x, kernel(x).to_dense() @ x, 0.1)

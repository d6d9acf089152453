"""A fused kernel has the plain kernel's entries, gradients, parameters and interface."""

import copy
import pickle
import subprocess
import sys
from functools import partial

import gpytorch
import pytest
import torch
from gpytorch import kernels as gk
from linear_operator import to_dense

import lazyein as le
from lazyein.gp import FormulaKernel, fuse
from lazyein.lazy import FormulaLazyTensor, KroneckerLazyTensor
from lazyein.linalg.structure import terms_of
from lazyein.linalg.symmetry import is_provably_symmetric
from tests.gp.models import Cauchy, DoubledRBF, Laplace, by_cholesky, matern, shaken
from tests.support.checks import assert_matches, assert_matches_with_gradients, cases, strategies


def spectral(ard_num_dims=2, **kwargs):
    return gk.SpectralMixtureKernel(3, ard_num_dims=ard_num_dims, **kwargs)


WITH_ARD = {
    "rbf": gk.RBFKernel,
    **{f"matern {nu}": partial(gk.MaternKernel, nu) for nu in (0.5, 1.5, 2.5)},
    "rq": gk.RQKernel,
    "periodic": gk.PeriodicKernel,
    "linear": gk.LinearKernel,
    **{f"piecewise {q}": partial(gk.PiecewisePolynomialKernel, q) for q in range(4)},
    "scale": lambda batch_shape=(), **kw: gk.ScaleKernel(gk.RBFKernel(batch_shape=batch_shape, **kw)),
    "sum": lambda **kw: gk.RBFKernel(**kw) + gk.LinearKernel(**kw),
    "product": lambda **kw: gk.RQKernel(**kw) * gk.PeriodicKernel(**kw),
}
FORMULAS = {
    **WITH_ARD,
    "cosine": gk.CosineKernel,
    "polynomial": partial(gk.PolynomialKernel, 3),
    "spectral": spectral,
    "constant": gk.ConstantKernel,
}
TILED = {
    "unknown": Laplace,
    "own forward": DoubledRBF,
    "unknown factor": lambda **kw: gk.ScaleKernel(DoubledRBF(**kw)) * gk.RBFKernel(**kw) + gk.LinearKernel(**kw),
}
KERNELS = {
    **FORMULAS,
    **TILED,
    **{f"{name}, ard": partial(make, ard_num_dims=2) for name, make in WITH_ARD.items()},
    "active dims": lambda **kw: matern(active_dims=[1], **kw) * gk.RBFKernel(active_dims=[0], **kw) + matern(**kw),
    "multitask": lambda **kw: gk.MultitaskKernel(matern(**kw), 3, rank=2, **kw),
    "lcm": lambda **kw: gk.LCMKernel([gk.RBFKernel(**kw), gk.RQKernel(**kw)], 2),
    "second derivatives": gk.RBFKernelGradGrad,
}
KEOPS = {
    "rbf": gk.keops.RBFKernel,
    **{f"matern {nu}": partial(gk.keops.MaternKernel, nu) for nu in (0.5, 2.5)},
    "periodic": gk.keops.PeriodicKernel,
}
WITH_DERIVATIVES = {
    "rbf": gk.RBFKernelGrad,
    "rbf, ard": partial(gk.RBFKernelGrad, ard_num_dims=2),
    "matern": gk.Matern52KernelGrad,
    "matern, ard": lambda **kw: gk.ScaleKernel(gk.Matern52KernelGrad(ard_num_dims=2, **kw)),
    "polynomial": partial(gk.PolynomialKernelGrad, 3),
}


def assert_same_entries(kernel, x1, x2=None, tolerance=1e-8):
    inputs = [*kernel.parameters(), *(x for x in (x1, x2) if x is not None and x.requires_grad)]
    with by_cholesky():
        expected = kernel(x1, x2).to_dense()
    assert_matches_with_gradients(fuse(kernel)(x1, x2).to_dense(), expected, inputs, tolerance)
    return expected


@cases("make", KERNELS)
@pytest.mark.parametrize("batch", [(), (3,)], ids=["single", "batched"])
def test_entries_and_gradients_match_gpytorch(make, batch):
    kernel = shaken(make(batch_shape=torch.Size(batch)))
    x1, x2 = torch.rand(7, 2, requires_grad=True), torch.rand(7, 2, requires_grad=True)
    if isinstance(kernel, gk.RBFKernelGradGrad):  # which does not broadcast
        x1, x2 = x1.expand(*batch, -1, -1), x2.expand(*batch, -1, -1)
    expected = assert_same_entries(kernel, x1, x2).diagonal(0, -2, -1)
    if not isinstance(kernel, gk.RBFKernelGradGrad):  # which has no diagonal for two sets of points
        assert_matches_with_gradients(fuse(kernel)(x1, x2, diag=True), expected, [*kernel.parameters()], 1e-8)


@cases("make", {name: KERNELS[name] for name in ("matern 2.5, ard", "product", "cosine", "spectral", "piecewise 2")})
def test_products_match_on_each_backend(make, streaming_backend):
    kernel, x, v = shaken(make()), torch.rand(37, 2), torch.randn(37, 2)
    with by_cholesky():
        expected = kernel(x, x + 0.1).to_dense() @ v
    assert_matches_with_gradients(fuse(kernel)(x, x + 0.1) @ v, expected, [*kernel.parameters()], 1e-8)


@cases("make", FORMULAS)
def test_no_formula_falls_back_to_tiles(make):
    lazy = fuse(make())(torch.rand(3000, 2)).lazy
    assert "tiled" not in strategies((lazy @ le.lazify(torch.rand(3000, 1))).explain(max_memory="5MB"))
    assert is_provably_symmetric(lazy)


@cases("make", KEOPS)
def test_keops_kernels_are_formulas(make):
    kernel = shaken(make(ard_num_dims=2) * gk.keops.RBFKernel(active_dims=[1]))
    x1, x2 = torch.rand(7, 2, requires_grad=True), torch.rand(5, 2)
    assert_same_entries(kernel, x1, x2)
    assert is_provably_symmetric(fuse(kernel)(x1).lazy)


@cases("make", WITH_DERIVATIVES)
@pytest.mark.parametrize("batch", [(), (3,)], ids=["single", "batched"])
def test_derivative_kernels_match_gpytorch(make, batch):
    kernel = shaken(make(batch_shape=torch.Size(batch)))
    x1, x2 = torch.rand(*batch, 5, 2, requires_grad=True), torch.rand(*batch, 4, 2, requires_grad=True)
    assert_same_entries(kernel, x1, x2)
    diagonal = assert_same_entries(kernel, x1.detach(), tolerance=1e-6).diagonal(0, -2, -1)
    assert_matches(fuse(kernel)(x1, diag=True), diagonal, 1e-6)


@cases("make", {name: WITH_DERIVATIVES[name] for name in ("rbf", "matern, ard")})
def test_derivative_kernels_fuse(make):
    kernel, x, v = shaken(make()), torch.rand(20, 2), torch.randn(60, 1)
    with le.options(backend="llvm"):
        product = fuse(kernel)(x) @ v
    assert_matches_with_gradients(product, kernel(x).to_dense() @ v, [*kernel.parameters()], 1e-6)


def test_a_whole_tree_is_one_formula():
    kernel = fuse(gk.ScaleKernel(gk.RBFKernel() * gk.PeriodicKernel() + matern() + gk.RQKernel()))
    assert isinstance(kernel(torch.rand(9, 1)).lazy, FormulaLazyTensor)


def test_multitask_is_a_kronecker_product():
    assert isinstance(fuse(gk.MultitaskKernel(matern(), 3))(torch.rand(9, 2))[6:, :6].lazy, KroneckerLazyTensor)
    for kernel in (gk.ScaleKernel(gk.MultitaskKernel(matern(), 3)), KERNELS["lcm"]()):
        terms = terms_of(fuse(kernel)(torch.rand(9, 2)).lazy)
        assert {type(term.matrix) for term in terms} == {KroneckerLazyTensor}


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("width", [1, 2])
def test_index_kernel(batch, width):
    kernel = shaken(gk.IndexKernel(4, rank=2, batch_shape=torch.Size(batch)))
    assert_same_entries(kernel, torch.randint(4, (9, width)), torch.randint(4, (5, width)))


def test_index_kernel_times_a_data_kernel(backend):
    kernel = shaken(gk.RBFKernel(active_dims=[0]) * gk.IndexKernel(3, active_dims=[1]))
    x = torch.stack([torch.rand(20), torch.randint(3, (20,))], -1)
    assert_same_entries(kernel, x, x[:15])


def test_task_out_of_range_raises():
    with pytest.raises(IndexError):
        fuse(gk.IndexKernel(3))(torch.tensor([0, 3])).to_dense()


def test_batches_of_kernel_and_points_broadcast():
    kernel = shaken(gk.ScaleKernel(gk.RQKernel(batch_shape=(2, 1)), batch_shape=(3,)))
    assert_same_entries(kernel, torch.rand(4, 1, 1, 5, 2), torch.rand(3, 6, 2))


@pytest.mark.parametrize(
    "key", [(0,), (..., slice(1, 4), slice(2, None)), (..., slice(0, 0), slice(None)), (1, 2), (..., [0, 2], [1, 1])]
)
def test_indexing_keeps_values_and_gradients(key):
    kernel, x = shaken(matern(batch_shape=torch.Size([2]))), torch.rand(5, 2)
    actual = to_dense(fuse(kernel)(x)[key])
    assert_matches_with_gradients(actual, kernel(x).to_dense()[key], [*kernel.parameters()], 1e-7)


def test_operator_algebra_is_exact():
    kernel, x, d = shaken(matern()), torch.rand(6, 2), torch.rand(2, 6)
    K, dense = fuse(kernel)(x), kernel(x).to_dense()
    assert_matches((K * K).to_dense(), dense * dense)
    assert_matches((2 * K + K - dense).to_dense(), 2 * dense)
    assert_matches(K.add_diagonal(d).add_jitter(0.5).to_dense(), dense + torch.diag_embed(d + 0.5))
    assert_matches(K.repeat(2, 2, 3).to_dense(), dense.repeat(2, 2, 3))
    assert_matches(K.add_jitter(1.0).solve(d[0]), torch.linalg.solve(dense + torch.eye(6), d[0]))
    assert_matches(K.add_jitter(1.0).logdet(), torch.logdet(dense + torch.eye(6)))
    assert K.requires_grad and not K.detach().requires_grad


def test_each_call_sees_the_current_parameters_and_settings():
    kernel, x = gk.MaternKernel(1.5), torch.rand(5, 2)
    fused = fuse(kernel)
    fused(x).to_dense()
    kernel.nu, fused.lengthscale = 2.5, 0.3
    assert_matches(fused(x).to_dense(), kernel(x).to_dense())
    assert_matches(fused(x, x.flip(0)).to_dense(), kernel(x).to_dense().flip(1))


@cases("make", {name: KERNELS[name] for name in ("matern 1.5", "matern 0.5, ard", "piecewise 1", "cosine")})
def test_equal_points_have_a_zero_gradient(make, backend):
    x = torch.ones(4, 2, requires_grad=True)
    kernel = fuse(make())
    for gradient in torch.autograd.grad(kernel(x).to_dense().sum(), [x, *kernel.parameters()]):
        assert not gradient.any()


def test_far_points_keep_their_distance(float32, backend):
    kernel = gk.RBFKernel().initialize(lengthscale=1.0)
    entries = fuse(kernel)(torch.tensor([0, 1, 1e5, 1e5 + 1])).to_dense()
    assert_matches(entries[[0, 2], [1, 3]].detach(), torch.full((2,), 0.60653), 1e-5)


CLOCKS = {
    "periodic": lambda: gk.PeriodicKernel().initialize(period_length=0.997, lengthscale=0.2),
    "cosine": lambda: gk.CosineKernel().initialize(period_length=0.13),
    "spectral": lambda: spectral(1).initialize(mixture_scales=0.003, mixture_means=3.1, mixture_weights=0.3),
    "short": lambda: gk.RQKernel().initialize(lengthscale=0.07),
}


@cases("make", CLOCKS)
def test_raw_years_lose_no_digits_in_float32(make, float32, backend):
    kernel, years = make(), 1958 + 44 * torch.rand(60)
    wide = copy.deepcopy(kernel).double()
    actual, expected = fuse(kernel)(years).to_dense(), wide(years.double() - 1980).to_dense()
    assert actual.dtype == torch.float32
    assert (actual - expected).abs().max() < 2e-6
    found, wanted = (torch.autograd.grad(K.sum(), [*k.parameters()]) for K, k in ((actual, kernel), (expected, wide)))
    torch.testing.assert_close(found, wanted, rtol=2e-3, atol=1e-3, check_dtype=False)


def test_parameters_priors_and_state_dicts_are_shared():
    def make():
        prior = gpytorch.priors.GammaPrior(2.0, 3.0)
        return (
            matern(lengthscale_prior=prior, lengthscale_constraint=gpytorch.constraints.Interval(0.1, 5)) + spectral()
        )

    kernel, other = shaken(make()), shaken(make())
    fused = fuse(kernel)
    assert type(kernel) is gk.AdditiveKernel and isinstance(fused, gk.AdditiveKernel) and fuse(fused) is fused
    assert all(a is b for a, b in zip(fused.parameters(), kernel.parameters(), strict=True))
    assert [name for name, *_ in fused.named_priors()] == ["kernels.0.base_kernel.lengthscale_prior"]
    assert list(fused.state_dict()) == list(other.state_dict())
    fused.load_state_dict(other.state_dict())
    torch.testing.assert_close(kernel.state_dict(), other.state_dict())
    other.load_state_dict(shaken(fused).state_dict())
    torch.testing.assert_close(kernel.state_dict(), other.state_dict())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda kernel: pickle.loads(pickle.dumps(kernel))])
def test_a_copy_is_fused_and_independent(duplicate):
    kernel = fuse(gk.RBFKernel(lengthscale_prior=gpytorch.priors.GammaPrior(2.0, 3.0)))
    twin = duplicate(kernel)
    twin.lengthscale = 3.0
    assert type(twin) is type(kernel)
    assert (twin.lengthscale.item(), kernel.lengthscale.item()) == pytest.approx((3.0, 0.6931472))


def test_sums_and_products_of_fused_kernels_are_fused():
    kernel = fuse(gk.RBFKernel()) * Cauchy() + fuse(matern())
    assert isinstance(kernel(torch.rand(5, 2)).lazy, FormulaLazyTensor)


def test_white_noise_that_compares_its_inputs_survives_tiling():
    class White(gk.Kernel):
        def forward(self, x1, x2, **params):
            return torch.eye(len(x1)) if torch.equal(x1, x2) else torch.zeros(len(x1), len(x2))

    v = torch.randn(300, 1)
    with le.options(max_memory="100KB"):
        assert_matches(fuse(White())(torch.rand(300, 1)) @ v, v)


def test_a_gradient_that_tiles_would_lose_is_an_error():
    scale = torch.ones((), requires_grad=True)

    class Captures(Laplace):
        def forward(self, x1, x2, **params):
            return scale * super().forward(x1, x2)

    with pytest.raises(le.TraceError, match="not one of its parameters"):
        fuse(Captures())(torch.rand(4, 1)).to_dense()


def test_keyword_arguments_reach_a_kernel_in_tiles():
    class Shifted(Laplace):
        def forward(self, x1, x2, shift, **params):
            return super().forward(x1, x2) + shift

    kernel, x = gk.ScaleKernel(Shifted()), torch.rand(4, 1)
    for shift in (1.0, 2.0):
        assert_matches(fuse(kernel)(x, shift=shift).to_dense(), kernel(x, shift=shift).to_dense())


def test_an_approximation_is_left_alone():
    kernel = gk.ScaleKernel(gk.GridInterpolationKernel(gk.RBFKernel(), 10, 1))
    with pytest.warns(UserWarning, match="not fused"):
        assert fuse(kernel) is kernel


@pytest.mark.parametrize("batch", [(), (3,)], ids=["single", "batched"])
def test_formula_kernel_is_its_pair(batch, backend):
    kernel, x = shaken(Cauchy(ard_num_dims=2, batch_shape=torch.Size(batch))), torch.rand(6, 2)
    scaled = x / kernel.lengthscale
    expected = 1 / (1 + (scaled.unsqueeze(-2) - scaled.unsqueeze(-3)).square().sum(-1))
    assert_matches_with_gradients(kernel(x).to_dense(), expected, [kernel.raw_lengthscale])


def test_formula_kernel_subclass_may_wrap_forward():
    class Doubled(Cauchy):
        def forward(self, x1, x2, **params):
            return 2 * super().forward(x1, x2, **params)

    x = torch.rand(5, 2)
    assert_matches(Doubled()(x).to_dense(), 2 * Cauchy()(x).to_dense())


class Vector(FormulaKernel):
    def pair(self, a, b):
        return a * b


MISTAKES = {
    "not a kernel": (lambda: fuse(gk.RBFKernel), TypeError, "an instance"),
    "no pair": (lambda: FormulaKernel()(torch.rand(3, 2)).to_dense(), NotImplementedError, "must define pair"),
    "vector pair": (lambda: Vector()(torch.rand(3, 2)).to_dense(), le.ShapeError, "one number"),
    "ard": (lambda: fuse(matern() + gk.RBFKernel(ard_num_dims=3))(torch.rand(3, 2)).to_dense(), RuntimeError, "ard"),
    "outputs": (lambda: fuse(matern() + gk.RBFKernelGrad())(torch.rand(3, 2)).to_dense(), le.ShapeError, "outputs"),
    "diag": (lambda: fuse(matern())(torch.rand(3, 2), torch.rand(4, 2), diag=True), le.ShapeError, "as many"),
}


@cases("mistake", MISTAKES)
def test_mistakes_are_named(mistake):
    call, kind, words = mistake
    with pytest.raises(kind, match=words):
        call()


def test_gpytorch_is_optional():
    code = """if True:
        import sys, lazyein
        assert "gpytorch" not in sys.modules
        sys.modules["gpytorch"] = None
        import lazyein.gp
    """
    assert (
        "lazyein.gp needs GPyTorch"
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )


def test_tiles_compute_each_row_once():
    heights = []

    class Counted(Laplace):
        def forward(self, x1, x2, **params):
            heights.extend([len(x1)] * (len(x2) == 1500))
            return super().forward(x1, x2)

    fuse(gk.RBFKernel() * Counted())(torch.rand(1500, 2)) @ torch.ones(1500, 3)
    assert sum(heights) == 1500

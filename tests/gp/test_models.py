"""Training, prediction and sampling, against plain GPyTorch with Cholesky in float64."""

import copy
import pickle
from contextlib import contextmanager

import gpytorch
import linear_operator
import pytest
import torch
from gpytorch import kernels as gk
from gpytorch import likelihoods, means, settings, variational

import lazyein as le
from lazyein.gp import fuse
from lazyein.linalg import cg, dense
from tests.gp.models import (
    Cauchy,
    DoubledRBF,
    Model,
    assert_agree,
    by_cholesky,
    data,
    likelihood_and_gradient,
    matern,
    moments,
    shaken,
    twins,
)
from tests.linalg.test_memory import peak_bytes
from tests.support.checks import cases

KERNELS = {
    "scaled": matern,
    "summed": lambda: matern() + gk.LinearKernel() + gk.ConstantKernel(),
    "product": lambda: gk.RBFKernel() * gk.PeriodicKernel(),
    "tiled": lambda: gk.ScaleKernel(DoubledRBF()),
    "linear": gk.LinearKernel,
}


@pytest.fixture(autouse=True)
def without_gpytorchs_solvers(monkeypatch):
    def refuse(*args, **kwargs):
        raise AssertionError("an approximate solver of linear_operator ran")

    monkeypatch.setattr(linear_operator.utils, "linear_cg", refuse)
    monkeypatch.setattr(linear_operator.utils.lanczos, "lanczos_tridiag", refuse)


@contextmanager
def counting(owner, name):
    calls, original = [], getattr(owner, name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, lambda *args: calls.append(1) or original(*args))
        yield calls


def predicting(x):
    def measure(model):
        prediction = model.likelihood(model.eval()(x))
        return prediction.mean, prediction.variance, prediction.covariance_matrix

    return measure


def assert_same_model(fused, plain, x):
    assert_agree(likelihood_and_gradient, fused, plain)
    assert_agree(predicting(x), fused, plain)


@cases("make", KERNELS)
def test_small_model_matches(make):
    assert_same_model(*twins(*data(40), make()), torch.rand(7, 2))


@pytest.mark.parametrize(
    ("name", "noise"), [("scaled", "learned"), ("summed", "fixed"), ("product", "learned"), ("tiled", "fixed")]
)
def test_matrix_free_model_matches(name, noise):
    x, y = data(810)  # above the size at which GPyTorch turns to its own iterations
    fixed = likelihoods.FixedNoiseGaussianLikelihood(0.5 + torch.rand(810), learn_additional_noise=True)
    fused, plain = twins(x, y, KERNELS[name](), fixed if noise == "fixed" else None)
    test = torch.rand(5, 2)
    with le.options(max_memory="5MB"), counting(cg, "conjugate_gradients") as runs:  # the matrix takes 5.2 MB
        found = likelihood_and_gradient(fused)
        assert len(runs) <= 2  # the probes ride with the targets, in two groups at most
        assert_agree(lambda model: moments(model, test), fused, plain, 1e-6)
    with by_cholesky():
        value, gradient = likelihood_and_gradient(plain)
    assert abs(found[0] - value) < 0.004
    assert (found[1] - gradient).norm() < 0.1 * gradient.norm()  # 16 probes, on few points


@pytest.mark.parametrize("solver", ["direct", "iterative"])
def test_a_named_solver_reaches_training_and_prediction(solver):
    (fused, plain), x = twins(*data(40), gk.LinearKernel() + matern()), torch.rand(3, 2)
    with le.options(solver=solver), counting(cg, "conjugate_gradients") as runs, counting(dense, "Factors") as made:
        likelihood_and_gradient(fused)
        assert_agree(lambda model: moments(model, x), fused, plain, 1e-6)
    assert (bool(made), bool(runs)) == (solver == "direct", solver == "iterative")


def test_training_stays_within_the_budget():
    model = Model(*data(810), fuse(matern()))
    with le.options(max_memory="4MB"):
        assert peak_bytes(lambda: likelihood_and_gradient(model)) <= 4e6


def test_tiles_stay_within_the_budget():
    kernel, x, v = fuse(gk.RBFKernel() * DoubledRBF()), torch.rand(200, 2), torch.randn(200, 1)
    with le.options(max_memory="800KB"):  # less than three of the matrices
        assert peak_bytes(lambda: (kernel(x) @ v).sum().backward()) <= 8e5


def test_model_that_fits_is_exact_above_gpytorchs_limit():
    assert_same_model(*twins(*data(810), matern()), torch.rand(7, 2))


def test_priors_count():
    kernel = matern(lengthscale_prior=gpytorch.priors.GammaPrior(2.0, 3.0))
    assert_agree(likelihood_and_gradient, *twins(*data(20), kernel))


@pytest.mark.parametrize(
    ("own", "train", "test"), [((3,), (3,), ()), ((3,), (), (2, 1)), ((), (3,), (2, 3)), ((), (), (4,))]
)
def test_batches(own, train, test):
    own = torch.Size(own)
    x, y = data(12, batch=train)
    parts = (
        matern(batch_shape=own),
        likelihoods.GaussianLikelihood(batch_shape=own),
        means.ConstantMean(batch_shape=own),
    )
    assert_same_model(*twins(x, y.expand(*(train or own), -1), *parts), torch.rand(*test, 5, 2))


@pytest.mark.parametrize(("n", "rank"), [(12, 0), (12, 1), (350, 0)])
def test_multitask(n, rank):
    x, y = data(n)
    parts = likelihoods.MultitaskGaussianLikelihood(2, rank=rank), means.MultitaskMean(means.ConstantMean(), 2)
    assert_same_model(*twins(x, torch.stack([y, -y], -1), gk.MultitaskKernel(matern(), 2), *parts), torch.rand(4, 2))


def test_deep_kernel():
    network = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))
    assert_same_model(*twins(*data(30), matern(), network=network), torch.rand(5, 2))


def test_formula_kernel_needs_no_fuse():
    x, y = data(810)
    plain = Model(x, y, gk.ScaleKernel(gk.RQKernel().initialize(alpha=1.0, lengthscale=0.5**0.5)))
    for wrap in (lambda kernel: kernel, fuse):
        fused = Model(x, y, wrap(gk.ScaleKernel(Cauchy().initialize(lengthscale=1.0))))
        assert_agree(lambda model: likelihood_and_gradient(model)[0], fused, plain)
        assert_agree(predicting(x[:4] + 0.1), fused, plain)


def test_kernel_matrices_that_forward_combines():
    class Hadamard(Model):
        def forward(self, x):
            covariance = self.covar_module(x).mul(self.other(x))
            return gpytorch.distributions.MultivariateNormal(self.mean_module(x), covariance)

    x, y = data(30)
    fused = Hadamard(x, y, fuse(matern()))
    fused.other = gk.RQKernel()
    oracle = Model(x, y, matern() * gk.RQKernel())
    assert_same_model(fused, oracle, torch.rand(4, 2))


def test_repeated_inputs_and_a_constant_column():
    x, y = data(15)
    x = torch.cat([x, torch.ones(15, 1)], -1).repeat(2, 1)
    assert_same_model(*twins(x, y.repeat(2), matern(ard_num_dims=3)), x[:4])


def test_likelihood_of_many_samples_takes_one_factor():
    fused, plain = twins(*data(10), matern())
    values = torch.randn(4, 3, 10)
    with counting(dense, "Factors") as made:
        assert_agree(lambda model: model.likelihood(model(*model.train_inputs)).log_prob(values), fused, plain)
    assert len(made) == 1


@pytest.mark.parametrize("detach", [True, False])
@pytest.mark.parametrize("budget", [None, "300KB"])
def test_gradients_of_predictions(detach, budget):
    x = torch.rand(40, 2, requires_grad=True)

    def measure(model):
        with settings.detach_test_caches(detach), le.options(max_memory=budget):
            prediction = model.eval()(x)
            total = prediction.mean.sin().sum() + prediction.variance.sqrt().sum()
        return torch.autograd.grad(total, [x] if detach else [x, *model.parameters()])

    fused, plain = twins(*data(60), matern())
    with torch.inference_mode():
        fused.eval()(x.detach()).variance.sum()
    assert_agree(measure, fused, plain)
    assert_agree(measure, fused, copy.deepcopy(plain))  # the first backward pass has freed nothing that is kept


def test_second_derivative_of_the_likelihood():
    def measure(model):
        value = model.likelihood(model(*model.train_inputs)).log_prob(model.train_targets)
        slopes = torch.autograd.grad(value, [*model.parameters()], create_graph=True)
        return torch.autograd.grad(sum(slope.square().sum() for slope in slopes), [*model.parameters()])

    assert_agree(measure, *twins(*data(15), gk.ScaleKernel(gk.RQKernel())))


def test_variances_build_no_test_by_test_block():
    (fused, plain), x, found = twins(*data(50), matern()), torch.rand(50_000, 2), []
    with le.options(max_memory="10MB"):
        assert peak_bytes(lambda: found.append(fused.likelihood(fused.eval()(x)).variance)) <= 10e6
    with by_cholesky():
        torch.testing.assert_close(found[0][::500], plain.likelihood(plain.eval()(x[::500])).variance)


def test_prediction_remembers_its_budget_and_grad_mode():
    fused, _ = twins(*data(50), matern())
    with torch.no_grad(), le.options(max_memory="1MB"):
        prediction = fused.eval()(torch.rand(1000, 2))
    assert not prediction.variance.requires_grad
    with pytest.raises(le.MemoryBudgetError):
        _ = prediction.covariance_matrix


def test_a_prediction_outlives_a_change_of_the_model():
    (fused, plain), x = twins(*data(20), matern() + DoubledRBF()), torch.rand(5, 2)
    prediction = fused.eval()(x)
    shaken(fused)
    torch.testing.assert_close(prediction.variance, plain.eval()(x).variance)


def test_parts_of_a_prediction():
    x = torch.rand(9, 2)

    def measure(model):
        parts = [model.eval()(x)[key] for key in (slice(2, 5), torch.tensor([4, 1]))]
        return [(part.variance, part.covariance_matrix) for part in parts]

    assert_agree(measure, *twins(*data(20), matern()))


@pytest.mark.parametrize("setting", [settings.fast_pred_var, settings.skip_posterior_variances])
@pytest.mark.filterwarnings("ignore:Negative variance")
def test_prediction_settings(setting):
    x = torch.rand(5, 2)
    with setting():
        assert_agree(lambda model: moments(model, x), *twins(*data(20), matern()))


def test_repeated_predictions_reuse_the_solve():
    network = torch.nn.Linear(2, 2)
    fused, _ = twins(*data(200), matern(), mean=means.LinearMean(2), network=network)
    with counting(dense, "Factors") as made:
        for shape in [(3,), (50,), (4, 2)]:
            moments(fused, torch.rand(*shape, 2))
    assert len(made) == 1
    fused.train()
    with le.options(max_memory="500KB"), counting(cg, "conjugate_gradients") as runs, torch.no_grad():
        for count in (3, 50):
            fused.eval()(torch.rand(count, 2))
    assert len(runs) == 1


CHANGES = {
    "lengthscale": lambda model: model.covar_module.base_kernel.initialize(lengthscale=0.2),
    "noise": lambda model: model.likelihood.initialize(noise=0.05),
    "mean": lambda model: model.mean_module.weights.data.add_(1),
    "network": lambda model: model.network.weight.data.mul_(2),
    "targets": lambda model: model.set_train_data(targets=-model.train_targets),
    "more training": lambda model: model.train().covar_module.initialize(outputscale=3.0),
}


@cases("change", CHANGES)
def test_no_prediction_is_stale(change):
    fused, plain = twins(*data(20), matern(), mean=means.LinearMean(2), network=torch.nn.Linear(2, 2))
    x = torch.rand(2, 5, 2)
    moments(fused, x)
    change(fused), change(plain)
    assert_agree(lambda model: moments(model, x), fused, plain)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@cases("make", {"formula": matern, "tiled": DoubledRBF, "own": Cauchy})
def test_model_is_copied_after_predicting(duplicate, make):
    (fused, _), x = twins(*data(20), make()), torch.rand(5, 2)
    fused.eval()(x).variance.sum().backward()
    twin, before = duplicate(fused), moments(fused, x)
    shaken(fused)
    torch.testing.assert_close(moments(twin, x), before)


@pytest.mark.parametrize(("inputs", "targets"), [((), ()), ((), (3,)), ((2,), (3, 2))])
@pytest.mark.parametrize("is_fixed", [False, True])
def test_fantasy_model(inputs, targets, is_fixed):
    new_x, new_y, x = torch.rand(*inputs, 4, 2), torch.randn(*targets, 4), torch.rand(5, 2)
    noise = {"noise": 0.1 + torch.rand(4)} if is_fixed else {}

    def measure(model):
        moments(model, x)
        return moments(model.get_fantasy_model(new_x, new_y, **noise), x)

    likelihood = likelihoods.FixedNoiseGaussianLikelihood(0.1 + torch.rand(15)) if is_fixed else None
    assert_agree(measure, *twins(*data(15), matern(), likelihood))


def test_prior_samples_have_the_priors_variance(float32):
    kernel = fuse(gk.MaternKernel(1.5).initialize(lengthscale=0.1))
    x = 10 * torch.rand(3000, 2)
    draws = gpytorch.distributions.MultivariateNormal(torch.zeros(3000), kernel(x)).sample(torch.Size([20]))
    assert draws.var() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("repeats", [1, 2], ids=["regular", "singular"])
def test_posterior_samples_have_the_posteriors_covariance(repeats):
    (fused, plain), x = twins(*data(15), matern()), torch.rand(3, 2).repeat(repeats, 1)
    draws, expected = fused.eval()(x).rsample(torch.Size([20_000])), plain.eval()(x)
    scale = expected.variance.max().item()
    torch.testing.assert_close(draws.T.cov(), expected.covariance_matrix, rtol=0, atol=0.04 * scale)
    torch.testing.assert_close(draws.mean(0), expected.mean, rtol=0, atol=0.04 * scale**0.5)
    assert draws.requires_grad


def test_posterior_samples_without_room_for_their_covariance():
    fused, x = Model(*data(30), fuse(matern())), 40 * torch.rand(600, 2)
    with torch.no_grad(), le.options(max_memory="2MB"):
        prediction = fused.eval()(torch.cat([x, fused.train_inputs[0]]))
        scores = (prediction.sample(torch.Size([8])) - prediction.mean) / prediction.stddev
    assert scores.square().mean().item() == pytest.approx(1, abs=0.15)
    assert scores[:, 600:].square().mean().item() < 2  # where the prior's variance is several times the posterior's


@pytest.mark.parametrize("where", ["inputs", "targets", "test points"])
def test_nan_in_the_data_is_named(where):
    (x, y), test = data(10), torch.rand(3, 2)
    {"inputs": x, "targets": y, "test points": test}[where][1] = torch.nan
    model = Model(x, y, fuse(matern()))
    with pytest.raises(ValueError, match="hold NaN"):
        moments(model, test)
    if where != "test points":
        with settings.debug(False), pytest.raises(ValueError, match="hold NaN"):
            likelihood_and_gradient(model)


@pytest.mark.parametrize("policy", ["mask", "fill"])
def test_missing_targets_are_left_out_on_request(policy):
    (x, y), test = data(12), torch.rand(3, 2)
    fused, plain = twins(x[:10], y[:10], matern())
    fused.set_train_data(x, y.masked_fill(torch.arange(12) >= 10, torch.nan), strict=False)
    with settings.observation_nan_policy(policy):
        assert_agree(lambda model: moments(model, test), fused, plain)


def test_a_kernel_that_is_no_covariance_is_an_error():
    x, y = data(30)
    model = Model(10 * x, y, fuse(gk.CosineKernel()))  # which is indefinite in two dimensions
    for use in (likelihood_and_gradient, lambda model: moments(model, x)):
        with pytest.raises(linear_operator.utils.errors.NotPSDError, match="not positive definite"):
            use(model)


def test_nearly_noiseless_data_in_float32(float32):
    x = torch.linspace(0, 1, 400)
    plain = Model(x, x.sin(), gk.ScaleKernel(gk.RBFKernel()).initialize(outputscale=20.0))
    plain.likelihood.noise = 1.1e-4  # Rounding the entries takes 8e-5 from an eigenvalue, and factorising takes more.
    fused = copy.deepcopy(plain)
    fused.covar_module = fuse(fused.covar_module)
    with torch.no_grad():
        assert torch.linalg.cholesky_ex(fused.likelihood(fused(x)).covariance_matrix).info > 0
    found, expected = (
        (likelihood_and_gradient(m)[0], m.eval()(x[:5].to(m.train_targets)).mean) for m in (fused, plain.double())
    )
    torch.testing.assert_close(found, expected, rtol=0.02, atol=0.002, check_dtype=False)


class Variational(gpytorch.models.ApproximateGP):
    def __init__(self, strategy, inducing, kernel):
        super().__init__(strategy(self, inducing, variational.CholeskyVariationalDistribution(len(inducing))))
        self.covar_module = kernel

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(x.new_zeros(x.shape[:-1]), self.covar_module(x))


@pytest.mark.parametrize("strategy", [variational.VariationalStrategy, variational.UnwhitenedVariationalStrategy])
def test_variational_model(strategy):
    (x, y), inducing, likelihood = data(30), torch.rand(6, 2), likelihoods.GaussianLikelihood()

    def measure(model):
        torch.manual_seed(0)  # the first call draws the variational mean
        elbo = gpytorch.mlls.VariationalELBO(likelihood, model, 30)(model(x), y)
        return elbo, torch.autograd.grad(elbo, [*model.parameters()]), moments(model, x), model(x).covariance_matrix

    assert_agree(
        measure, Variational(strategy, inducing, fuse(matern())), Variational(strategy, inducing, matern()), 1e-6
    )

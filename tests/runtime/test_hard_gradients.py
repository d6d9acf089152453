"""Derivatives in corners, and the plans of backward passes."""

import itertools
import math

import pytest
import torch
from torch import nn
from torch.func import jacfwd, jvp, linearize
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import lazyein as le
from lazyein.runtime import execution, planner
from tests.support.checks import points
from tests.support.kernels import dense_gaussian, gaussian


def backward_plans(result, monkeypatch):
    plans, plan_for = [], execution.plan_for
    monkeypatch.setattr(execution, "plan_for", lambda *args: plans.append(plan_for(*args)) or plans[-1])
    result.sum().backward()
    return plans


@pytest.mark.parametrize("backend", ["llvm", "tiled"])
def test_forward_over_forward_follows_a_moving_tangent(backend):
    x, y = points(4), points(5)

    def hessian(f):
        return jacfwd(jacfwd(lambda x: f(x.tanh()).sum()))(x)

    with le.options(backend=backend):
        found = hessian(lambda x: gaussian(x, y).sum(1).evaluate())
    assert_close(found, hessian(lambda x: dense_gaussian(x, y).sum(1)))


def test_a_gathered_half_gradient_accumulates_in_float32():
    w = torch.zeros(3, dtype=torch.bfloat16, requires_grad=True)
    p, z = torch.zeros(1000, dtype=torch.int64), torch.ones(1000)
    le.ein(lambda i: w[p[i]] * z[i]).sum().evaluate().backward()
    assert w.grad[0] == 1000


def test_a_discarded_read_out_of_range_spreads_no_nan_to_a_parameter():
    r, c, s = torch.tensor([0.0, 1, 2]), torch.ones(3), torch.tensor(1.5, requires_grad=True)
    le.ein_arr(lambda i, j: c[i] * c[j] + torch.where(i + 1 < 3, s * r[i + 1].log() * c[j], 0)).sum().backward()
    assert_close(s.grad, torch.tensor(3 * math.log(2)))


def test_attention_over_no_keys_has_a_zero_gradient():
    x, y = points(3, requires_grad=True), points(0)
    (gaussian(x, y).softmax(1) @ y).sum().backward()
    assert_close(x.grad, torch.zeros_like(x))


@pytest.mark.parametrize("backend", ["llvm", "tiled"])
def test_atan2_has_torchs_gradient_at_the_origin(backend):
    x = points(4, 2, requires_grad=True)
    with le.options(backend=backend):
        angles = le.ein_arr(lambda i, j: torch.atan2(x[i, 0] - x[j, 0], x[i, 1] - x[j, 1]))
    expected = torch.atan2(*(x[:, None] - x).unbind(-1))
    assert_close(*(torch.autograd.grad(a.sum(), x) for a in (angles, expected)))


@pytest.mark.parametrize("backend", ["llvm", "tiled"])
def test_a_vectorised_jacobian_works(backend):
    x, y = points(4), points(5)
    jacobian = torch.autograd.functional.jacobian
    with le.options(backend=backend):
        found = jacobian(lambda x: gaussian(x, y).softmax(1) @ y, x, vectorize=True)
    assert_close(found, jacobian(lambda x: dense_gaussian(x, y).softmax(1) @ y, x))


@pytest.mark.parametrize("kind", ["mahalanobis", "mixture", "mlp", "amax"])
def test_a_backward_pass_stores_nothing_of_the_full_size(kind, monkeypatch):
    x, y = torch.randn(300, 3, requires_grad=True), torch.randn(400, 3, requires_grad=True)
    M, scales = torch.eye(3, requires_grad=True), torch.rand(5, requires_grad=True)
    net = nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 1))
    K = {
        "mahalanobis": lambda: le.ein(lambda i, j: (-(x[i] - y[j]) @ M @ (x[i] - y[j])).exp()).sum(1),
        "mixture": lambda: le.ein(lambda i, j: (-(x[i] - y[j]).square().sum() * scales).exp().sum()).sum(1),
        "mlp": lambda: le.ein(lambda i, j: net(x[i] - y[j])[0]).sum(1),
        "amax": lambda: gaussian(x, y).amax(),
    }[kind]()
    with le.options(backend="llvm"):
        plans = backward_plans(K.evaluate(), monkeypatch)
    assert max(math.prod(out.shape) for plan in plans for step in plan.steps for out in step._program) < 300 * 400


def test_the_gradient_of_a_minimum_takes_few_passes(monkeypatch):
    x, y = torch.randn(300, 3, requires_grad=True), torch.randn(400, 3, requires_grad=True)
    with le.options(backend="llvm"):
        nearest = le.ein(lambda i, j: (x[i] - y[j]).square().sum()).amin(1).evaluate()
        plans = backward_plans(nearest, monkeypatch)
    assert sum(step.flops > 300 * 400 for plan in plans for step in plan.steps) <= 4


def test_linearize_records_the_whole_evaluation():
    x, y, t = points(300), points(400), points(300)

    def f(x):
        return gaussian(x, y).sum(1).evaluate()

    assert_close(linearize(f, x)[1](t), jvp(lambda x: dense_gaussian(x, y).sum(1), (x,), (t,))[1])


@pytest.mark.parametrize("fused_steps", ["000", "001", "010", "011", "100", "101", "110"])
def test_tied_maxima_share_the_whole_gradient_whichever_steps_are_cheaper_fused(fused_steps, monkeypatch):
    # Backends round differently, so ties that one of them counts may not be ties in another.
    x, y = points(40), points(5).repeat(30, 1).requires_grad_()
    choices = itertools.cycle(fused_steps)

    def offers(*args, make=planner._offers):
        found, refusals = make(*args)
        for kernel in (offer for strategy, offer in found.items() if strategy.compiles):
            kernel.seconds = kernel.compile_seconds = 1e-9 if next(choices) == "1" else 1e9
        return found, refusals

    monkeypatch.setattr(planner, "_offers", offers)
    planner.make_plan.cache_clear()
    result = le.ein(lambda i, j: (x[i] - y[j]).logsumexp(0)).amax(1).evaluate(max_memory="100KB")
    (gradient,) = torch.autograd.grad(result.sum(), y)
    planner.make_plan.cache_clear()
    (expected,) = torch.autograd.grad((x[:, None] - y).logsumexp(-1).amax(1).sum(), y)
    assert_close(gradient.view(30, 5, 3).sum(0), expected.view(30, 5, 3).sum(0))


CHECKPOINTED = {
    "sum": lambda K, x: K.sum(1).evaluate(),
    "logsumexp": lambda K, x: K.logsumexp(1).evaluate(),
    "amax": lambda K, x: (K * le.ein(lambda i, j: x[i, 0] * x[j, 1])).amax(1).evaluate(),
    "cached": lambda K, x: (cached := K.cache()) @ (cached @ x),
    "solve": lambda K, x: le.linalg.solve(K, x),
    "logdet": lambda K, x: le.linalg.logdet(K),
    "estimated logdet": lambda K, x: le.linalg.logdet(K, method="estimate"),
    "inv_quad_logdet": lambda K, x: sum(le.linalg.inv_quad_logdet(K, x)),
    "eigsh": lambda K, x: le.linalg.eigsh(K, 2)[0],
    "root": lambda K, x: le.linalg.sqrt_matmul(K, x),
}


@pytest.mark.parametrize("name", CHECKPOINTED)
def test_activation_checkpointing_changes_no_gradient(name, backend):
    x = points(30).detach().requires_grad_()

    def loss(x):
        with le.options(backend=backend):
            return CHECKPOINTED[name](gaussian(x, x) + le.eye(30, dtype=x.dtype), x).square().sum()

    assert_close(torch.autograd.grad(checkpoint(loss, x, use_reentrant=False), x), torch.autograd.grad(loss(x), x))


def test_activation_checkpointing_of_an_unfused_function():
    x = points(30).detach().requires_grad_()

    def loss(x):
        return le.ein(lambda i, j: (x[i] * x[j]).sort().values[0]).sum().evaluate(backend="tiled")

    expected = torch.autograd.grad((x[:, None] * x).sort().values[..., 0].sum(), x)
    assert_close(torch.autograd.grad(checkpoint(loss, x, use_reentrant=False), x), expected)

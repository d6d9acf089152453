"""What `torch.where` or `masked_fill` discards adds nothing to any derivative."""

import math

import pytest
import torch
from torch.func import grad, hessian, jacfwd, jacrev, vmap
from torch.testing import assert_close

import lazyein as le
from lazyein.dag.linking import link
from lazyein.formula.derivatives import pullback
from lazyein.formula.expr import Source
from lazyein.formula.symmetric_gradients import join_symmetric_terms
from tests.support.checks import cases, grid, points, randn


def inverse_squares(x, condition):
    def entry(i, j):
        s = (x[i] - x[j]).square().sum()
        return torch.where(condition(i, j, s), 1 / s, 0)

    return le.ein(entry)


def kept_inverse_squares(x, condition):
    i, j = grid(len(x), len(x))
    s = (x[i] - x[j]).square().sum(-1)
    return 1 / s[condition(i, j, s)]


def within_cutoff(i, j, s):
    return (i != j) & (s < 6.25)


def derivatives(f, *inputs):
    """The gradients, alone and on the way to a product with the Hessian, and that product."""
    first = torch.autograd.grad(f(*inputs), inputs)
    again = torch.autograd.grad(f(*inputs), inputs, create_graph=True)
    return first, again, torch.autograd.grad(sum(g.sin().sum() for g in again), inputs, materialize_grads=True)


@cases("condition", {"indices": lambda i, j, s: i != j, "data": lambda i, j, s: s > 0, "both": within_cutoff})
def test_a_discarded_singularity_has_no_derivatives(condition, backend):
    x = (3 * points(20)).requires_grad_()
    found = derivatives(lambda x: inverse_squares(x, condition).sum().evaluate(), x)
    assert_close(found, derivatives(lambda x: kept_inverse_squares(x, condition).sum(), x))


# Each is spoilt where `a` is 0, negative or NaN.
BRANCHES = {
    "hoisted": lambda a, b, w: (a * w).log() * b,
    "hoisted sum": lambda a, b, w: (a * w * torch.arange(1, 4)).sqrt().sum() * b,
    "finite slope": lambda a, b, w: (a * w) ** 1.5 * b,
    "finite slope of a sum": lambda a, b, w: (a * w * torch.arange(1, 4)).sum() ** 1.5 * b,
    "unfused": lambda a, b, w: torch.lgamma(a * b * w),
    "hoisted and unfused": lambda a, b, w: torch.stack([a * w, a.log()]).cumprod(0)[1] * b,
}


def spoilt_inputs():
    a = torch.tensor([0.5, 0, 2, -1, math.nan, 1], dtype=torch.float64)
    return [each.requires_grad_() for each in (a, randn(5).abs(), randn().abs())]


def kept_sum(branch, a, b, w):
    return sum(branch(a[i], each, w) for i in (0, 2, 5) for each in b)


@cases("branch", BRANCHES)
@pytest.mark.parametrize("name", ["dense", "tiled", "llvm"])
def test_discarded_work_has_no_derivatives_wherever_it_runs(branch, name):
    def lazy(a, b, w):
        return le.ein(lambda i, j: torch.where(a[i] * b[j] > 0, branch(a[i], b[j], w), 0)).sum().evaluate()

    inputs = spoilt_inputs()
    with le.options(backend="auto" if name == "llvm" and branch is BRANCHES["unfused"] else name):
        found = derivatives(lazy, *inputs)
    assert_close(found, derivatives(lambda *inputs: kept_sum(branch, *inputs), *inputs))


@cases(
    "transform",
    {
        "jacfwd": jacfwd,
        "hessian": hessian,
        "reverse over forward": lambda f: jacrev(jacfwd(f)),
        "third order": lambda f: grad(lambda a: grad(lambda a: grad(f)(a).sin().sum())(a).sin().sum()),
        "grad of vmap": lambda f: grad(lambda a: vmap(f)(torch.stack([a, 2 * a])).sum()),
    },
)
@pytest.mark.parametrize("name", ["dense", "tiled"])
def test_transforms_leave_out_discarded_work(transform, name):
    (a, b, w), branch = (each.detach() for each in spoilt_inputs()), BRANCHES["finite slope"]

    def lazy(a):
        K = le.ein(lambda i, j: branch(a[i], b[j], w).masked_fill(~(a[i] * b[j] > 0), 0))
        return K.sum().evaluate()

    with le.options(backend=name):
        found = transform(lazy)(a)
    assert_close(found, transform(lambda a: kept_sum(branch, a, b, w))(a))


@cases(
    "operand",
    {
        "formula": lambda a, b: le.ein(lambda i, j: a[i].log() * b[j]),
        "function of a product": lambda a, b: (le.lazify(a[:, None]) @ le.lazify(b[None])).log(),
        "product": lambda a, b: le.lazify(a[:, None].expand(-1, 2)) @ le.lazify(b.expand(2, -1)),
        "scaled rows": lambda a, b: le.lazify(b.expand(len(a), -1)) / a[:, None],
        "read many times": lambda a, b: le.ein(lambda i, j, u=le.lazify(a).log(): u[i] * b[j]),  # noqa: B008
    },
)
def test_a_discarded_lazy_operand_has_no_derivatives(operand, backend):
    a, b, _ = spoilt_inputs()
    kept = torch.tensor([0, 2, 5])
    found = torch.autograd.grad(torch.where((a > 0)[:, None], operand(a, b), 0).sum().evaluate(), (a, b))
    assert_close(found, torch.autograd.grad(operand(a[kept], b).evaluate().sum(), (a, b)))


def test_masked_keys_may_be_nan(backend):
    q, k, W = points(6, requires_grad=True), points(7), points(3, requires_grad=True)
    k[4:] = math.nan
    is_real = k[:, 0].isfinite()
    scores = le.ein(lambda i, j: (q[i] @ (W @ k[j])).masked_fill(~is_real[j], -math.inf))
    found = torch.autograd.grad(scores.logsumexp(1).sum().evaluate(), (q, W))
    assert_close(found, torch.autograd.grad((q @ W @ k[:4].T).logsumexp(1).sum(), (q, W)))


def test_a_nan_in_a_kept_branch_shows(backend):
    a, b, _ = spoilt_inputs()
    K = le.ein(lambda i, j: torch.where(a[i] * b[j] < 0, a[i].sqrt() * b[j], 0))
    (found,) = torch.autograd.grad(K.sum().evaluate(), a)
    assert found.isnan().tolist() == (a < 0).tolist()


def test_a_condition_on_data_stays_around_the_joined_gradient():
    x = points(50)
    (array,), _ = link([inverse_squares(x, within_cutoff).sum(1)])
    ((_, term),) = join_symmetric_terms(pullback((array,), [Source(1, array.shape, array.dtype)], {0}))
    assert term.body.body.label == "where"
    assert not term.body.body.args[0].index_only

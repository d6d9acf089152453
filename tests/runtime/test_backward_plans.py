"""`explain(backward=True)` tells what a backward pass then does."""

import logging

import pytest
import torch

import lazyein as le
from tests.support.kernels import gaussian
from tests.support.memory import with_peak_bytes


def learned(*shape):
    return torch.randn(shape, requires_grad=True)


def kernel_sums():
    return gaussian(learned(300, 3) * 2, learned(400, 3)).sum(1)


def attention():
    q, k, v = learned(300, 8), learned(400, 8), learned(400, 8)
    return le.ein(lambda i, j: q[i] @ k[j]).softmax(1) @ le.lazify(v)


def scaled_in_the_formula():
    x, width = torch.randn(300, 3), learned(3)
    return le.ein(lambda i, j: (x[i] * width - x[j] * width).square().sum().neg().exp()).sum(1).log()


def work_of(steps):
    return [(step.strategy, step.flops) for step in steps]


@pytest.mark.parametrize("backend_name", ["llvm", "tiled"])
@pytest.mark.parametrize("build", [kernel_sums, attention, scaled_in_the_formula])
def test_its_steps_are_those_that_run(build, backend_name, caplog):
    lazy = build()
    with le.options(backend=backend_name):
        forward, whole = lazy.explain(), lazy.explain(backward=True)
        total = lazy.evaluate().sum()
        with caplog.at_level(logging.DEBUG, "lazyein"):
            total.backward()
    ran = [
        step for record in caplog.records if record.msg.startswith("running a plan") for step in record.args[0].steps
    ]
    told = [step for step in whole.steps[len(forward.steps) :] if "torch differentiates" not in step.reason]
    assert work_of(whole.steps[: len(forward.steps)]) == work_of(forward.steps)
    assert ran
    assert work_of(told) == work_of(ran)


@pytest.mark.parametrize("backend_name", ["llvm", "tiled", "dense"])
@pytest.mark.parametrize("build", [kernel_sums, attention, scaled_in_the_formula])
def test_its_memory_bounds_both_passes(build, backend_name):
    lazy = build()
    with le.options(backend=backend_name):
        _, peak = with_peak_bytes(lambda: lazy.evaluate().sum().backward())
        assert peak <= lazy.explain(backward=True).peak_bytes < 10 * peak


def test_printed_steps_name_their_forward_step_and_the_gradients():
    x, y = learned(30_000, 3), torch.randn(40_000, 3)
    text = str(gaussian(x, y).sum(1).explain(backward=True))
    assert "fused, backward of step 1" in text
    assert "dt0 (30000, 3) +=" in text
    assert "dt1" not in text


def test_an_unfused_function_is_differentiated_in_tiles():
    x = learned(3000, 3)
    plan = le.ein(lambda i, j: (x[i] * x[j]).sort().values[0]).sum(1).explain(backward=True, backend="tiled")
    assert "each tile" in plan.steps[-1].reason
    assert "sort" in str(plan.steps[-1])


@pytest.mark.parametrize("is_recording", [False, True])
def test_a_constant_has_no_backward_pass(is_recording):
    x = torch.randn(50, 3, requires_grad=not is_recording)
    lazy = gaussian(x, x).sum(1)
    with torch.set_grad_enabled(is_recording):
        assert len(lazy.explain(backward=True).steps) == len(lazy.explain().steps)
        assert "no backward pass" in str(lazy.explain(backward=True))

"""Whole kernels: on every target, and how seldom they are compiled."""

import pytest
import torch

import lazyein as le
from lazyein.backends.llvm import fused, threads
from lazyein.runtime.planner import make_plan
from tests.backends.llvm.harness import assembly
from tests.backends.llvm.targets import AVX2, AVX512, NEON, SSE2


def workloads(attention_of, pairs_of):
    """A map, a product with many columns, a masked online softmax and a top-k, with gradients that scatter."""
    generator = torch.Generator().manual_seed(0)
    x, y, v, bias = (torch.randn(shape, generator=generator).requires_grad_() for shape in [(70, 9)] * 3 + [(20,)])
    squares = pairs_of(lambda i, j: ((x[i] - y[j]) ** 2).sum(-1))
    scores = pairs_of(
        lambda i, j: torch.where((i >= j) & (i - j < 20), (x[i] * y[j]).sum(-1) + attention_of(bias, i - j), -torch.inf)
    )
    results = [(-squares / 9).exp() @ v, scores.softmax(-1) @ v, squares.topk(3, largest=False).values, squares.sqrt()]
    results = [result.evaluate() if isinstance(result, le.LazyTensor) else result for result in results]
    return *results, *torch.autograd.grad(sum(result.square().sum() for result in results[:3]), [x, y, v, bias])


def lazily():
    with le.options(backend="llvm"):
        return workloads(lambda bias, lag: bias[lag], le.ein)


def densely():
    places = torch.arange(70)
    return workloads(lambda bias, lag: bias[lag.clamp(0, 19)], lambda f: f(places[:, None], places))


@pytest.fixture
def retarget(monkeypatch):
    make_plan.cache_clear()
    yield lambda target: monkeypatch.setattr(fused, "host", lambda: target)
    make_plan.cache_clear()


@pytest.mark.parametrize("target", [SSE2, AVX2, AVX512, NEON], ids=lambda target: target.cpu)
def test_kernels_are_right_on_each_target_that_runs_here(target, retarget):
    if not target.runs_here:
        pytest.skip(f"this machine cannot run {target.cpu}")
    retarget(target)
    torch.testing.assert_close(lazily(), densely(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("target", "instruction"), [(AVX2, "ymm"), (AVX512, "zmm"), (NEON, "fmla")])
@pytest.mark.no_kernel
def test_kernels_compile_to_vector_code_for_each_target(target, instruction, retarget):
    x, v = torch.randn(100, 9), le.lazify(torch.randn(100, 11))
    retarget(target)
    scores = le.ein(lambda i, j: torch.where(i >= j, -((x[i] - x[j]) ** 2).sum(), -torch.inf))
    kernel = (scores.softmax(-1) @ v).explain(backend="llvm").steps[0]._executable._kernel
    assert instruction in assembly(kernel.module(target, [1, 1]), target)


def test_new_sizes_and_constants_compile_nothing():
    def product(n, m, scale):
        x, y = torch.randn(n, 2), torch.randn(m, 2)
        result = le.ein(lambda i, j: torch.exp(scale * (x[i] - y[j]).abs().sum())).sum(1).evaluate(backend="llvm")
        torch.testing.assert_close(result, torch.exp(scale * torch.cdist(x, y, p=1)).sum(1))

    product(100, 90, -0.3)
    compiled = fused._compiled.cache_info().misses
    for n in range(101, 400, 37):
        product(n, 3 * n, -1 / n)
    assert fused._compiled.cache_info().misses == compiled


def test_explaining_and_small_problems_compile_nothing():
    compiled = fused._compiled.cache_info().misses
    x = torch.randn(50_000)
    lazy = le.ein(lambda i, j: torch.atan(x[i] * x[j] + 3))
    assert lazy.sum(0).explain().steps[0].strategy == "fused"
    lazy[:20, :20].sum(0).evaluate()
    assert fused._compiled.cache_info().misses == compiled


def test_results_do_not_depend_on_the_threads(monkeypatch):
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        alone = lazily()
        torch.set_num_threads(3)
        with_openmp = lazily()
        monkeypatch.setattr(threads, "_openmp", lambda: None)
        with_python_threads = lazily()
    finally:
        torch.set_num_threads(before)
    for results in (with_openmp, with_python_threads):
        torch.testing.assert_close(results, alone, rtol=0, atol=0)


@pytest.mark.no_kernel
def test_step_prints_its_code():
    x = torch.randn(30)
    (step,) = le.ein(lambda i, j: x[i] * x[j]).explain(backend="llvm").steps
    assert "fmul" in step.code()


@pytest.mark.parametrize("rows", [2, 3, 97, 98, 200])
def test_a_stage_that_divides_runs_ahead_in_blocks_of_any_length(rows):
    def wave(r):
        return (2 * r).cos() / (1 + r)

    generator = torch.Generator().manual_seed(0)
    x, y = (torch.randn(size, 3, generator=generator) for size in (70, rows))
    lazy, dense = wave(le.ein(lambda i, j: (x[i] - y[j]).norm())), wave(torch.cdist(x.double(), y.double())).float()
    for reduce in (lambda K: K.sum(1), lambda K: K.logsumexp(1)):
        torch.testing.assert_close(reduce(lazy).evaluate(backend="llvm"), reduce(dense))
        assert rows < 70 or reduce(lazy).explain(backend="llvm").steps[0]._executable._kernel.schedule.ahead

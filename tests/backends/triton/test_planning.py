"""When the planner picks a GPU kernel, and what happens when there can be none."""

import subprocess
import sys
import warnings

import pytest
import torch

import lazyein as le
from lazyein.backends.triton import autotune, compilation
from lazyein.dag.linking import link
from lazyein.runtime import planner
from tests.support.backends import DEVICE, HAS_GPU
from tests.support.checks import assert_matches, strategies
from tests.support.kernels import dense_gaussian, gaussian

pytestmark = pytest.mark.usefixtures("fresh_plans")


def plan_on(device, lazy):
    """The plan that "auto" would make if the inputs were on a device, which need not exist."""
    program, tensors = link([lazy])
    blank = planner.Context(len(tensors), frozenset(), torch.device(device), 20 * 2**30, "auto", 1, True)
    return planner.make_plan(program, blank)


@pytest.fixture
def pretend_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))


@pytest.fixture
def auto_picks_triton(monkeypatch):
    """Where "auto" would choose the kernel on a GPU, though the problem is small and may be on the CPU."""
    monkeypatch.setattr(planner, "strategies_for", lambda _, device, of=planner.strategies_for: of("triton", device))
    monkeypatch.setattr(planner, "CORE_RUNS", 10**9)
    monkeypatch.setattr("lazyein.backends.triton.timing.LAUNCH_SECONDS", -1.0)


@pytest.fixture
def broken_compiler(monkeypatch):
    def load(stage, variant):
        raise RuntimeError("ptxas is unwell")

    monkeypatch.setattr(compilation, "load", load)


def row_sums(n, device="cpu"):
    x = torch.rand(n, 3, device=device)
    return gaussian(x, x).sum(1)


@pytest.mark.parametrize(("n", "strategy"), [(100, "dense"), (1000, "dense"), (20_000, "fused"), (10**6, "fused")])
def test_small_work_goes_to_torch_and_large_work_is_fused(n, strategy, pretend_gpu):
    assert strategies(plan_on("cuda", row_sums(n))) == {strategy}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_long_attention_is_fused(dtype, pretend_gpu):
    q = torch.zeros(16, 8192, 64, dtype=dtype)
    output = le.ein(lambda h, i, j: torch.dot(q[h, i], q[h, j]) / 8).softmax(-1) @ le.lazify(q)
    assert "with matrix products" in str(plan_on("cuda", output))


def test_matrix_product_goes_to_blas(pretend_gpu):
    a = le.lazify(torch.zeros(4000, 500))
    assert strategies(plan_on("cuda", a @ a.mT)) == {"structured"}


def test_device_without_triton_runs_in_tiles_and_says_why():
    plan = plan_on("mps", row_sums(10**5))
    assert strategies(plan) == {"tiled"}
    assert "the inputs are on mps" in str(plan)


@pytest.mark.no_kernel
def test_missing_triton_runs_in_tiles_and_says_why(monkeypatch, pretend_gpu):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setattr(compilation, "_installation_problem", compilation._installation_problem.__wrapped__)
    plan = plan_on("cuda", row_sums(10**5))
    assert strategies(plan) == {"tiled"}
    assert "lazyein[gpu]" in str(plan)
    with pytest.raises(le.BackendError, match="not installed"):
        row_sums(10, DEVICE).evaluate()


def test_cpu_tensors_need_the_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    assert compilation.is_interpreted() is False
    with pytest.raises(compilation.Refusal, match="need CUDA"):
        compilation.check_device(torch.device("cpu"))


def test_failed_compile_warns_once_and_runs_in_tiles(auto_picks_triton, broken_compiler):
    x = torch.randn(50, 3, device=DEVICE)
    with le.options(backend="auto"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rows in (50, 50, 20):
            assert_matches(gaussian(x[:rows], x).sum(1), dense_gaussian(x[:rows], x).sum(1))
        plan = gaussian(x[:50], x).sum(1).explain()
    assert ["ptxas is unwell" in str(warning.message) for warning in caught] == [True]
    assert "fused" not in strategies(plan)
    assert "ptxas is unwell" in str(plan)


def test_failed_compile_is_an_error_if_the_backend_is_named(broken_compiler):
    for _ in range(2):
        with pytest.raises(le.BackendError, match="ptxas is unwell"):
            row_sums(10, DEVICE).evaluate()


def test_inputs_on_different_devices_are_named():
    x, y = torch.zeros(3), torch.zeros(3, device="meta")
    with pytest.raises(RuntimeError, match=r"cpu.*meta"):
        le.ein(lambda i, j: (x[i] - y[j]).cos())


def test_autotune_times_each_candidate_once_and_keeps_the_result(monkeypatch):
    monkeypatch.setenv("LAZYEIN_AUTOTUNE", "1")
    monkeypatch.setattr(autotune, "_choices", {})
    timed, best_time = [], autotune._best_time
    monkeypatch.setattr(autotune, "_best_time", lambda *args: timed.append(best_time(*args)) or -len(timed))
    x = torch.randn(50, 3, device=DEVICE)
    counts = []
    for _ in range(2):
        assert_matches(gaussian(x, x).sum(1), dense_gaussian(x, x).sum(1))
        counts.append(len(timed))
    assert 1 < counts[0] == counts[1]


def test_importing_lazyein_does_not_import_triton():
    check = "import sys, lazyein; assert 'triton' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
class TestOnGpu:
    def test_auto_fuses_and_differentiates_cuda_tensors(self):
        x, v = torch.randn(30_000, 3, device=DEVICE, requires_grad=True), torch.rand(30_000, 1, device=DEVICE)
        with le.options(backend="auto"):
            assert strategies(gaussian(x, x.detach()).sum(1).explain()) == {"fused"}
            actual = gaussian(x, x.detach()) @ v
            (gradient,) = torch.autograd.grad(actual.sum(), x)
        few = x[:50].detach().double().requires_grad_()
        expected = dense_gaussian(few, x.detach().double()) @ v.double()
        assert_matches(actual[:50], expected.float())
        assert_matches(gradient[:50], torch.autograd.grad(expected.sum(), few)[0].float(), 1e-3)

    def test_warm_call_does_not_wait_for_the_device(self):
        lazy = row_sums(5000, DEVICE)
        expected = lazy.evaluate()
        torch.cuda.set_sync_debug_mode("error")
        try:
            actual = lazy.evaluate()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert torch.equal(actual, expected)

    def test_kernel_runs_on_the_current_stream(self):
        # Capturing uses a stream of its own, and records nothing that is launched on another.
        lazy = row_sums(100, DEVICE)
        expected, graph = lazy.evaluate(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            actual = lazy.evaluate()
        actual.zero_()
        graph.replay()
        assert torch.equal(actual, expected)


@pytest.mark.no_kernel
@pytest.mark.parametrize(
    ("capability", "version", "features", "dtypes", "is_refused"),
    [
        (10, (3, 7), 32, (torch.float32, torch.bfloat16), True),
        (10, (3, 6), 32, (torch.float16, torch.bfloat16), True),
        (10, (3, 8), 32, (torch.float32, torch.bfloat16), False),
        (9, (3, 6), 32, (torch.float32, torch.bfloat16), False),
        (10, (3, 6), 3, (torch.float32, torch.bfloat16), False),
        (10, (3, 6), 32, (torch.float32, torch.float32), False),
        (10, (3, 6), 32, (torch.bfloat16, torch.bfloat16), False),
    ],
)
def test_float32_products_are_refused_where_triton_would_round_them(
    capability, version, features, dtypes, is_refused, monkeypatch, fresh_plans
):
    check = compilation.check_widened_products
    monkeypatch.setattr(compilation, "check_widened_products", lambda device: check(torch.device("cuda")))
    monkeypatch.setattr(compilation, "_version", lambda: version)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (capability, 0))
    x, y = (torch.zeros(200, features, dtype=dtype, device=DEVICE) for dtype in dtypes)
    lazy = le.ein(lambda i, j: torch.dot(x[i].float(), y[j].float()).exp()).sum(1)
    if is_refused:
        with pytest.raises(le.BackendError, match="TF32"):
            lazy.explain()
    else:
        assert lazy.explain().steps[-1].strategy == "fused"

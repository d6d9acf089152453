"""Sums over a square of pairs, with each pair computed once."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import lazyein as le
from lazyein.backends.llvm import fused, mirrored
from lazyein.runtime import execution
from lazyein.runtime.planner import make_plan
from tests.backends.llvm.harness import assembly
from tests.backends.llvm.targets import AVX2, AVX512, NEON, SSE2

ONCE = "each pair is computed once"
N = 2 * mirrored.TILE_STEP + 77


@pytest.fixture(autouse=True)
def plans(monkeypatch):
    """Every plan that the test runs, as text."""
    made = []

    def recording(*args):
        made.append(str(plan := make_plan(*args)))
        return plan

    monkeypatch.setattr(execution, "make_plan", recording)
    make_plan.cache_clear()
    torch.manual_seed(0)
    with le.options(backend="llvm"):
        yield made
    make_plan.cache_clear()


@pytest.fixture
def at_any_size(monkeypatch):
    monkeypatch.setattr(mirrored, "MIN_GAIN", 0)


def matern(s):
    r = (5 * s).sqrt()
    return (1 + r + 5 / 3 * s) * (-r).exp()


def squares(difference):
    return (difference**2).sum(-1)


def pairs(f, n):
    places = torch.arange(n)
    return f(places[:, None], places)


def assert_accurate(result, exact, tolerance=5e-7):
    assert torch.equal(result.isnan(), exact.isnan())
    assert torch.equal(result.double().where(exact.isinf(), 0), exact.where(exact.isinf(), 0))
    result, exact = (t.where(exact.isfinite(), 0) for t in (result.double(), exact))
    assert (result - exact).norm() <= tolerance * exact.norm()


def check_product(entry, x, v, tolerance=5e-7):
    """`entry(x, i, j)` also takes arrays of indices, which gives the oracle."""
    result = le.ein(lambda i, j: entry(x, i, j)) @ v
    assert result.is_contiguous()
    assert_accurate(result, pairs(lambda i, j: entry(x.double(), i, j), len(x)) @ v.double(), tolerance)
    return result


def matern_entry(x, i, j):
    return matern(squares(x[i] - x[j]))


def weighted(a, b, w, op=torch.mul):
    return matern(squares(op(a, w) - op(w, b)))


def is_mirrored(x, y, columns=1, **options):
    product = le.ein(lambda i, j: matern(squares(x[i] - y[j]))) @ le.lazify(torch.empty(len(y), columns))
    return ONCE in str(product.explain(backend="auto", **options))


@pytest.mark.parametrize("threads", [1, 256])
@pytest.mark.parametrize("columns", [1, 11])
@pytest.mark.no_kernel
def test_the_planner_takes_it_where_it_pays(columns, threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    x = torch.empty(16_384, 9)
    few = x[:200]
    assert is_mirrored(x, x, columns)
    assert not is_mirrored(x, x.clone(), columns)
    assert not is_mirrored(few, few, columns)
    assert not is_mirrored(x, x, columns, max_memory=len(x) * columns * 4 + 300_000)


@pytest.mark.no_kernel
def test_a_narrow_band_does_not_visit_every_tile():
    x = torch.empty(1_000_000, 3)
    band = le.ein(lambda i, j: torch.where((i - j).abs() < 9, matern_entry(x, i, j), 0))
    assert ONCE not in str(band.sum(1).explain())


@pytest.mark.usefixtures("at_any_size")
class TestEachPairOnce:
    @pytest.mark.parametrize(("columns", "dtype"), [(1, torch.float32), (11, torch.float32), (3, torch.float64)])
    def test_ragged_edges_and_any_count_of_tiles(self, columns, dtype, plans):
        for n in (193, 384, 385, 449, 639, 768, 961):
            x, v = torch.randn(n, 9, dtype=dtype) / 3, torch.randn(n, columns, dtype=dtype)
            check_product(matern_entry, x, v, 10 * torch.finfo(dtype).eps)
            assert ONCE in plans[-1]

    def test_sums_are_as_accurate_as_without_it(self):
        x, v = torch.randn(2500, 9) / 3, torch.rand(2500, 1)
        exact = matern(torch.cdist(x.double(), x.double()) ** 2) @ v.double()
        once, twice = (le.ein(lambda i, j, y=y: matern(squares(x[i] - y[j]))) @ v for y in (x, x.clone()))
        assert (once - exact).norm() <= 1.1 * (twice - exact).norm()

    @pytest.mark.parametrize("target", [SSE2, AVX2, AVX512, NEON], ids=lambda target: target.cpu)
    @pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
    def test_each_target(self, target, dtype, monkeypatch, request):
        monkeypatch.setattr(fused, "host", lambda: target)
        x, v = torch.randn(N, 2, dtype=dtype), torch.randn(N, 2, dtype=dtype)
        (step,) = (le.ein(lambda i, j: matern_entry(x, i, j)) @ le.lazify(v)).explain().steps
        assert ONCE in str(step)
        if target.runs_here:
            check_product(matern_entry, x, v)
        else:
            request.applymarker("no_kernel")
            kernel = step._executable._kernel
            assert "item" in assembly(kernel.module(target, [1] * len(kernel.template.inputs)), target)

    @pytest.mark.parametrize(
        "entry",
        [
            lambda x, i, j: (x[i] * x[j]).sum(-1).tanh(),
            lambda x, i, j: (-(x[i] - x[j]).abs().sum(-1)).exp(),
            lambda x, i, j: (x[i, 0] - x[j, 0]).sin() * (-squares(x[i] - x[j])).exp(),
            lambda x, i, j: x[i, 0] * matern_entry(x, i, j) * x[j, 1].cos() + (i == j),
            lambda x, i, j: (x[i, 0] - 2 * x[j, 1]).cos() * matern_entry(x, i, j),
            lambda x, i, j: torch.where((i - j).abs() < 150, matern_entry(x, i, j), 0),
            lambda x, i, j: weighted(x[i], x[j], x[0]),
            lambda x, i, j: torch.where(i // 100 == j // 100, matern_entry(x, i, j), 0),
        ],
        ids=["dot", "even", "odd", "weighted", "partly", "band", "hoisted in two orders", "blocks"],
    )
    def test_what_the_two_terms_have_in_common_is_shared(self, entry, plans):
        check_product(entry, torch.randn(N, 5) / 2, torch.randn(N, 2))
        assert ONCE in plans[-1]

    @pytest.mark.parametrize(
        "entry",
        [
            lambda x, i, j: matern(squares(x[i] - 2 * x[j])),
            lambda x, i, j: matern(squares(x[i] - x[j] + 0.1)),
            lambda x, i, j: matern(squares(x[i, :4] - x[j, 1:])),
            lambda x, i, j: matern(squares(x[i] - x[len(x) - 1 - j])),
            lambda x, i, j: weighted(x[i], x[j], x[0], lambda a, b: a / (4 + b)),
            lambda x, i, j: (x[i, 0] - x[j, 0]).exp(),
            lambda x, i, j: torch.where(i >= j, matern_entry(x, i, j), 0),
        ],
        ids=["scaled", "shifted", "other features", "reversed", "hoisted unlike", "not even", "causal"],
    )
    def test_nearly_symmetric_formulas_take_every_pair(self, entry, plans):
        check_product(entry, torch.randn(N, 5) / 2, torch.randn(N, 2))
        assert ONCE not in plans[-1]

    def test_nan_and_infinities_spread_as_in_the_dense_product(self, plans):
        def band(x, i, j):
            return torch.where(x[i, 0] == x[j, 0], matern_entry(x, i, j), 0)

        x, v = torch.randn(N, 3), torch.randn(N, 4)
        x[:, 0] = torch.arange(N) % 7
        x[[5, N - 1], 1] = torch.nan
        v[3, 1], v[N - 2, 2], v[200, 3] = torch.inf, -torch.inf, torch.nan
        result = check_product(band, x, v)
        assert ONCE in plans[-1]
        assert result.isfinite().any() and result.isinf().any() and result.isnan().any()

    def test_equal_points_give_the_same_infinity_both_ways(self):
        def entry(x, i, j):
            return torch.where(i == j, 0, matern_entry(x, i, j) / (x[i, 0] - x[j, 0]).sin())

        x = torch.rand(N, 2)
        x[N - 5, 0] = x[7, 0]
        assert check_product(entry, x, torch.ones(N, 1), 1e-5)[[7, N - 5]].isposinf().all()

    def test_batches_and_layouts(self, plans):
        x, v = torch.randn(3, N, 2).permute(2, 1, 0), torch.randn(2, 1, 5).expand(2, N, 5)
        K, dense = le.ein(lambda b, i, j: matern(squares(x[b, i] - x[b, j]))), x.double()
        dense = matern(squares(dense[:, :, None] - dense[:, None]))
        assert_accurate(K @ v, dense @ v.double())
        assert_accurate(v.mT @ K, v.double().mT @ dense)
        assert all(ONCE in plan for plan in plans)

    def test_the_plan_counts_all_that_it_allocates(self):
        x, v = torch.randn(3000, 9), torch.randn(3000, 11)
        product = le.ein(lambda i, j: matern_entry(x, i, j)) @ le.lazify(v)
        product.evaluate()
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
            product.evaluate()
        allocated = sum(max(event.self_cpu_memory_usage, 0) for event in recording.events())
        passing = 2 * 60 * 60 * 4  # Torch transposes through a small block, which is gone before the peak.
        assert 3 * v.nbytes < allocated - passing <= product.explain().peak_bytes

    def test_results_do_not_depend_on_threads_or_launches(self, monkeypatch, plans):
        x, v, before = torch.randn(1500, 9).double(), torch.randn(1500, 3).double(), torch.get_num_threads()
        K = le.ein(lambda i, j: matern_entry(x, i, j))
        try:
            torch.set_num_threads(1)
            alone = K @ v
            torch.set_num_threads(3)
            assert torch.equal(K @ v, alone)
            assert "3 threads" in plans[-1] and ONCE in plans[-1]
            monkeypatch.setattr(mirrored, "SECONDS_PER_LAUNCH", 0)
            torch.set_num_threads(2)
            assert torch.equal(K @ v, alone)
        finally:
            torch.set_num_threads(before)

    @pytest.mark.parametrize(
        "distance",
        [lambda a, b, scale: squares(a / scale - b / scale), lambda a, b, scale: squares((a - b) / scale)],
        ids=["scaled points", "scaled differences"],
    )
    def test_all_gradients_come_from_one_pass(self, distance, plans):
        def gradients(product, dtype):
            x, scale, v = leaves = [t.to(dtype).requires_grad_() for t in inputs]
            result = product(lambda i, j: distance(x[i], x[j], scale), v)
            return torch.autograd.grad(result, leaves, weights.to(dtype))

        def dense(f, v):  # Torch has no derivative for a distance of 0.
            return matern(pairs(f, N) + 1e-300) @ v

        inputs, weights = (torch.randn(N, 5), 2 + torch.rand(5), torch.randn(N, 3)), torch.randn(N, 3)
        found = gradients(lambda f, v: matern(le.ein(f)) @ v, torch.float32)
        for gradient, exact in zip(found, gradients(dense, torch.float64), strict=True):
            assert_accurate(gradient, exact, 2e-6)
        assert [plan.count(ONCE) for plan in plans] == [1, 1]
        assert plans[1].count("64 lanes") <= 2

    def test_second_derivatives(self):
        def curvature(product):
            points = x.clone().requires_grad_()
            loss = product(lambda i, j: (-squares(points[i] - points[j])).exp()).square().sum()
            (gradient,) = torch.autograd.grad(loss, points, create_graph=True)
            return torch.autograd.grad(gradient.sin().sum(), points)[0]

        x, v = torch.randn(200, 2).double(), torch.randn(200, 1).double() / 10
        assert_accurate(curvature(lambda f: le.ein(f) @ v), curvature(lambda f: pairs(f, 200) @ v), 1e-12)

    def test_a_solve_multiplies_that_way(self, plans):
        x, b = torch.randn(2000, 3), torch.randn(2000, 1)
        with le.options(max_memory="6MB"):
            solution = le.linalg.solve(le.ein(lambda i, j: matern_entry(x, i, j)) + le.eye(2000), b, tol=1e-4)
        assert sum(ONCE in plan for plan in plans) > 3
        dense = matern(torch.cdist(x.double(), x.double()) ** 2)
        assert_accurate(dense @ solution.double() + solution, b.double(), 1e-4)

"""A jitted function equals the function, and is traced again exactly when that is needed."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import lazyein as le
from lazyein.backends.llvm import fused
from tests.support.checks import assert_matches, assert_matches_with_gradients, cases, randn
from tests.support.functions import FUNCTIONS, clouds_and_columns
from tests.support.kernels import dense_gaussian, gaussian
from tests.support.nodes import NODES, OuterDifference, RunningSum

pytestmark = pytest.mark.filterwarnings("error:le.jit cannot trace")


def product(x, y, v):
    return gaussian(x, y) @ v / x.shape[0]


def dense_product(x, y, v):
    return dense_gaussian(x, y) @ v / x.shape[0]


@cases("function", FUNCTIONS)
def test_one_trace_gives_values_and_gradients_at_other_sizes(function):
    jitted = le.jit(function.lazy)
    for sizes in (7, 5), (9, 9), (4, 70), (7, 5):
        args = [arg.requires_grad_(arg.is_floating_point()) for arg in function.arguments(*sizes)]
        assert_matches_with_gradients(jitted(*args), function.dense(*args), [a for a in args if a.requires_grad])
    assert jitted.cache_info() == (3, 1)


def test_each_backend_runs_the_steps(backend):
    jitted = le.jit(product)
    for n in 5, 33, 5:
        args = clouds_and_columns(n, 6)
        assert_matches(jitted(*args), dense_product(*args))


def test_a_hundred_sizes_take_one_trace_and_few_compiles():
    runs = []

    @le.jit
    def function(x, y, v):
        runs.append(None)
        return product(x, y, v)

    before = fused._compiled.cache_info().misses
    with le.options(backend="llvm"):
        for n in range(20, 120):
            args = clouds_and_columns(n, 2 * n + 1)
            assert_matches(function(*args), dense_product(*args))
    assert (function.cache_info().hits, function.cache_info().misses, len(runs)) == (99, 1, 1)
    assert fused._compiled.cache_info().misses - before <= 4


def test_a_trace_at_small_sizes_still_streams_at_large_ones():
    jitted = le.jit(lambda c, v, x: le.toeplitz(c) @ v + gaussian(x[:3], x).sum().evaluate())
    with le.options(max_memory="200MB"):
        jitted(randn(8), randn(8), randn(8, 3))
        c, v = torch.zeros(300_000, dtype=torch.float64), randn(300_000)
        c[[0, -1]] = 2
        result = jitted(c, v, torch.zeros(300_000, 3, dtype=torch.float64))
    assert_matches(result[1:-1], 2 * v[1:-1] + 900_000, 1e-9)
    assert jitted.cache_info().misses == 1


@pytest.mark.parametrize("sizes", [(1, 7), (7, 1, 0)])
def test_sizes_of_zero_and_one_get_traces_of_their_own(sizes):
    jitted = le.jit(lambda x, y: gaussian(x, y).sum(0).evaluate())
    for n in sizes:
        x, y = randn(n, 3), randn(4, 3)
        assert_matches(jitted(x, y), dense_gaussian(x, y).sum(0))
    assert jitted.cache_info().misses == len(sizes)


def test_rank_dtype_and_layout_are_guarded():
    jitted = le.jit(lambda x: le.lazify(x.reshape(-1)).exp().evaluate() * x.ndim)
    for x in randn(4), randn(4, 3), randn(4, 3).float(), randn(3, 4).T, randn(8, 6)[::2, 1:], randn(3).expand(4, 3):
        assert_matches(jitted(x), x.reshape(-1).exp() * x.ndim)


def test_a_conjugate_view_is_not_taken_for_its_base():
    jitted, z = le.jit(lambda z: le.lazify(z.imag).exp().evaluate()), torch.complex(randn(4), randn(4))
    for x in z, z.conj():
        assert_matches(jitted(x), x.imag.exp())


def test_sizes_are_bounds_and_conditions_inside_a_formula():
    jitted = le.jit(lambda x, y: le.ein_arr(lambda i: x[i] * y[i.clamp(max=y.shape[0] - 1)] + (x.shape[0] > 4)))
    for x, y in (randn(7), randn(5)), (randn(6), randn(9)):
        assert_matches(jitted(x, y), x * y[torch.arange(len(x)).clamp(max=len(y) - 1)] + 1)
    assert jitted.cache_info().misses == 1


def test_a_branch_on_a_size_is_guarded_and_printed():
    @le.jit
    def function(points):
        K = gaussian(points, points)
        return (K.sum(1) if points.shape[0] > 10 else K.amin(1)).evaluate()

    for n in 4, 12, 10, 11:
        x = randn(n, 2)
        K = dense_gaussian(x, x)
        assert_matches(function(x), K.sum(1) if n > 10 else K.amin(1))
    assert function.cache_info() == (2, 2)
    assert "points.shape[0] > 10" in str(function.guards).splitlines()


def test_captured_parameters_are_read_at_each_call_and_get_gradients():
    scale, layer = torch.nn.Parameter(randn()), torch.nn.Linear(3, 2).double()

    def function(K, x):
        return scale * K(layer(x), layer(x) * scale.exp()) @ x

    jitted, parameters = le.jit(lambda x: function(gaussian, x)), [scale, *layer.parameters()]
    for _ in range(3):
        x = randn(5, 3)
        assert_matches_with_gradients(jitted(x), function(dense_gaussian, x), parameters)
        scale.data.add_(0.3)
        with torch.no_grad():
            layer.weight.mul_(2)
    assert jitted.cache_info().misses == 1


def test_a_name_with_a_new_value_is_seen():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.power = torch.nn.Parameter(randn()), 2

        def forward(self, x):
            return le.ein_arr(lambda i: self.weight * x[i] ** self.power + shift + options["bias"]) * self.training

    model, shift, options, x = Model(), 1.0, {"bias": randn()}, randn(4)
    jitted = le.jit(lambda x: model(x))
    for change in range(7):
        assert_matches(jitted(x), (model.weight * x**model.power + shift + options["bias"]) * model.training)
        match change:
            case 0:
                shift = 3.0
            case 1:
                model.weight = torch.nn.Parameter(randn())
            case 2:
                model.power = 3
            case 3:
                options["bias"] = randn()
            case 4:
                model.float()
            case 5:
                model.eval()


def test_arguments_and_results_may_be_nested_and_numbers():
    @le.jit
    def function(pair, *, weights, power=1):
        return {"sum": [(gaussian(*pair) ** power @ weights["v"])], "rows": pair[0].shape[0] * 2}

    for n, power in (3, 2), (5, 2), (5, 0.5):
        x, y, v = clouds_and_columns(n, 4)
        result = function((x, y), weights={"v": v}, power=power)
        assert_matches(result["sum"][0], dense_gaussian(x, y) ** power @ v)
        assert result["rows"] == 2 * n
    assert function.cache_info() == (1, 2)


def test_one_tensor_passed_twice_is_not_taken_for_two():
    jitted, (x, y, v) = le.jit(product), clouds_and_columns(5, 5)
    for args in (x, x, v), (x, y, v), (y, y, v):
        assert_matches(jitted(*args), dense_product(*args))


def test_an_argument_that_is_also_captured_is_not_confused_with_it():
    x, y, v = clouds_and_columns(5, 5)
    jitted = le.jit(lambda z: product(z, y, v))
    for z in y, x:
        assert_matches(jitted(z), dense_product(z, y, v))


def test_gradient_mode_is_followed():
    def function(K, x):
        with torch.no_grad():
            weights = K(x, x) @ x
        return weights * (K(x, x.detach()) @ x)

    jitted, x = le.jit(lambda x: function(gaussian, x)), randn(5, 2, requires_grad=True)
    with torch.no_grad():
        assert not jitted(x).requires_grad
    with torch.inference_mode():
        assert_matches(jitted(x), function(dense_gaussian, x))
    assert_matches_with_gradients(jitted(x), function(dense_gaussian, x), [x])
    assert torch.autograd.gradgradcheck(le.jit(lambda x: gaussian(x, x) @ x), [x])


def test_changes_in_place_and_random_draws_happen_once_a_call():
    total = torch.zeros(())

    @le.jit
    def function(x):
        total.add_(1)
        return torch.tensor([1.0, 2.0]).mul_(2), le.lazify(x.mul_(2)).sum().evaluate(), torch.rand(x.shape[0])

    x = torch.ones(3)
    for count in 1, 2:
        torch.manual_seed(count)
        constant, summed, drawn = function(x)
        torch.manual_seed(count)
        assert (total, constant.tolist(), summed) == (count, [2, 4], 3 * 2**count) and drawn.equal(torch.rand(3))


def test_options_inside_and_outside_apply():
    jitted, x = le.jit(lambda x: gaussian(x, x).evaluate()), randn(100, 2)
    jitted(x)
    with le.options(max_memory="10KB"), pytest.raises(le.MemoryBudgetError):
        jitted(x)
    inside = le.jit(le.options(max_memory="10KB")(lambda x: gaussian(x, x).evaluate()))
    inside(x[:5])
    with pytest.raises(le.MemoryBudgetError):
        inside(x)


@cases("build", {name: build for name, build in NODES.items() if name not in ("sparse", "cached")})
def test_a_captured_lazy_tensor_multiplies(build):
    lazy, dense, inputs = build()
    jitted = le.jit(lambda v: lazy @ v)
    for columns in 2, 3, 2:
        v = randn(dense.shape[1], columns)
        assert_matches_with_gradients(jitted(v), dense @ v, inputs)


SOLVERS = {
    "solve": (le.linalg.solve, torch.linalg.solve),
    "torch_solve": (torch.linalg.solve, torch.linalg.solve),
    "inverse": (lambda A, b: le.linalg.inv(A) @ b, torch.linalg.solve),
    "likelihood": (
        lambda A, b: sum(le.linalg.inv_quad_logdet(A, b)) + le.linalg.logdet(A),
        lambda A, b: (b * torch.linalg.solve(A, b)).sum() + 2 * A.logdet(),
    ),
    "spectra": (
        lambda A, b: le.linalg.eigsh(A, 2)[0] + le.linalg.svds(A, 2)[1],
        lambda A, b: 2 * torch.linalg.eigvalsh(A).flip(0)[:2],
    ),
    "root": (lambda A, b: le.linalg.sqrt_matmul(A, le.linalg.sqrt_matmul(A, b)), torch.matmul),
    "sample": (
        lambda A, b: le.linalg.sample(A, 3),
        lambda A, b: torch.randn(3, len(A), dtype=A.dtype) @ torch.linalg.cholesky(A).T,
    ),
}


@cases("pair", SOLVERS)
def test_a_solver_is_one_step_of_the_trace(pair):
    jitted = le.jit(lambda x, b: pair[0](gaussian(x, x) + le.eye(x.shape[0], dtype=x.dtype), b))
    for n in 5, 9:
        x, b = randn(n, 2, requires_grad=True), randn(n, 2)
        torch.manual_seed(n)
        expected = pair[1](dense_gaussian(x, x) + torch.eye(n), b)
        torch.manual_seed(n)
        assert_matches_with_gradients(jitted(x, b), expected, [x], 1e-6)
    assert jitted.cache_info().misses == 1


def test_user_nodes_are_built_inside():
    jitted = le.jit(lambda a, b: OuterDifference(a, b) @ (RunningSum(b) @ b))
    for a, b in (randn(4), randn(5)), (randn(6), randn(3)):
        assert_matches(jitted(a, b), torch.sin(a[:, None] - b) @ (b * b).cumsum(0))


def test_errors_are_those_of_the_function():
    jitted = le.jit(FUNCTIONS["gather"].lazy)
    jitted(randn(4, 3), torch.tensor([0, 3]))
    with pytest.raises(IndexError):
        jitted(randn(3, 3), torch.tensor([0, 3]))
    with pytest.raises(le.ShapeError, match=r"\(4, 5\) and \(6, 2\)"):
        le.jit(product)(randn(4, 3), randn(5, 3), randn(6, 2))
    with pytest.raises(TypeError, match="takes a function"):
        le.jit(3)


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, g: -g)


def hooked(x):
    y = x * 1
    y.register_hook(lambda g: 2 * g)
    return y


UNTRACEABLE = {
    "branch": lambda x: x if x.sum() > 0 else -x,
    "mask": lambda x: x[x > 0],
    "custom_function": Reversal.apply,
    "hook": hooked,
    "leaf": lambda x: x * x.is_leaf,
    "inner_gradient": lambda x: torch.func.grad(lambda z: le.lazify(z).sin().sum().evaluate())(x),
    "blocks": lambda x: next(le.lazify(x).sin().blocks())[1],
}


@cases("function", UNTRACEABLE)
def test_what_cannot_be_traced_runs_as_it_is_with_one_warning(function):
    jitted, x = le.jit(function), randn(6, requires_grad=True)
    with pytest.warns(RuntimeWarning, match="cannot trace"):
        jitted(x)
    for z in x, -x:
        assert_matches_with_gradients(jitted(z), function(z), [x])


def test_values_read_into_python_are_not_frozen():
    weights = randn(2)
    jitted, x = le.jit(lambda x: x * weights.tolist()[0]), randn(3)
    with pytest.warns(RuntimeWarning, match="tolist"):
        jitted(x)
    weights[0] = 5
    assert_matches(jitted(x), 5 * x)


def test_transforms_and_other_jitted_functions_see_through_it():
    jitted, (x, y, v) = le.jit(product), clouds_and_columns(4, 5)
    batch = randn(3, 4, 3)
    assert_matches(*(torch.vmap(f, (0, None, None))(batch, y, v) for f in (jitted, dense_product)))
    assert_matches(*(torch.func.jacrev(f)(x, y, v) for f in (jitted, dense_product)))
    assert_matches(le.jit(lambda x: 2 * jitted(x, y, v))(x), 2 * dense_product(x, y, v))


def test_it_decorates_methods_and_pickles():
    class Model(torch.nn.Linear):
        @le.jit
        def forward(self, x):
            return gaussian(x, self.weight) @ self.bias

    for model in Model(3, 4).double(), Model(3, 4).double():
        x = randn(5, 3)
        assert_matches(model(x), dense_gaussian(x, model.weight) @ model.bias)
    jitted, args = le.jit(product), clouds_and_columns(4, 5)
    jitted(*args)
    for twin in pickle.loads(pickle.dumps(jitted)), copy.deepcopy(jitted):
        assert_matches(twin(*args), dense_product(*args))


def test_threads_share_it():
    jitted, calls = le.jit(product), [clouds_and_columns(n, 5) for n in range(2, 26)]
    with ThreadPoolExecutor(8) as pool:
        for args, result in zip(calls, pool.map(lambda args: jitted(*args), calls), strict=True):
            assert_matches(result, dense_product(*args))
    assert jitted.cache_info().misses == 1

"""lazyein inside torch.compile: plain calls run between graphs, and a jitted function is part of one."""

import shutil

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import lazyein as le
from tests.support.checks import assert_matches, assert_matches_with_gradients, cases, randn
from tests.support.functions import FUNCTIONS, Function, clouds_and_columns
from tests.support.kernels import dense_gaussian, gaussian

SOME = {name: FUNCTIONS[name] for name in ("product", "neighbours", "sizes_as_values", "toeplitz", "gather")}
SOME["solve"] = Function(
    lambda x, b: le.linalg.solve(gaussian(x, x) + le.eye(x.shape[0], dtype=x.dtype), b),
    lambda x, b: torch.linalg.solve(dense_gaussian(x, x) + torch.eye(len(x)), b),
    lambda n, m: (randn(n, 2), randn(n)),
)
SOME["outside_the_op_table"] = Function(
    lambda x, y: le.ein_arr(lambda i, j: (x[i] - y[j]).sort().values.cumsum(0)[1]),
    lambda x, y: (x[:, None] - y).sort().values.cumsum(-1)[..., 1],
    lambda n, m: (randn(n, 3), randn(m, 3)),
)
SOME["conjugate"] = Function(
    lambda x, y: (le.lazify(x * (1 + 2j)).conj() @ (y.T * (2 - 1j))).imag,
    lambda x, y: ((x * (1 + 2j)).conj() @ (y.T * (2 - 1j))).imag,
    lambda n, m: (randn(n, 3), randn(m, 3)),
)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    with torch._functorch.config.patch(donated_buffer=False):  # the comparison keeps its graphs
        yield


def assert_compiles(function, lazy, **options):
    compiled = torch.compile(lambda first, *others: lazy(first * 2, *others) + 1, dynamic=True, **options)
    for sizes in (7, 5), (9, 6), (4, 40):
        args = [arg.requires_grad_(arg.is_floating_point()) for arg in function.arguments(*sizes)]
        expected = function.dense(args[0] * 2, *args[1:]) + 1
        assert_matches_with_gradients(compiled(*args), expected, [arg for arg in args if arg.requires_grad])


@cases("function", SOME)
def test_plain_calls_give_the_same_results(function):
    assert_compiles(function, function.lazy, backend="aot_eager")


@cases("function", SOME)
def test_a_jitted_function_is_one_graph_for_all_sizes(function):
    counter = CompileCounterWithBackend("aot_eager")
    assert_compiles(function, le.jit(function.lazy), backend=counter, fullgraph=True)
    assert counter.frame_count == 1


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
def test_inductor_compiles_around_the_step():
    # Probing for vector instructions, and precompiling headers for kernels to come, would take most of the time.
    options = {"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}
    compiled = torch.compile(le.jit(FUNCTIONS["product"].lazy), fullgraph=True, dynamic=True, options=options)
    for sizes in (7, 5), (9, 6):
        args = clouds_and_columns(*sizes)
        assert_matches(compiled(*args), FUNCTIONS["product"].dense(*args))


def test_parameters_branches_and_numbers_are_guarded_by_the_compiler():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = torch.nn.Parameter(randn())

        def smooth(self, K, x, power):
            return K(x * self.scale, x) ** power @ x * (2 if x.shape[0] > 5 else 3)

        @le.jit
        def forward(self, x, power):
            return self.smooth(gaussian, x, power)

    model = Model()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for n, power in (4, 2), (8, 2), (8, 3), (8, 0.5), (8, 1.5), (5, 2):
        x = randn(n, 3)
        assert_matches_with_gradients(compiled(x, power), model.smooth(dense_gaussian, x, power), [model.scale])
        model.scale.data += 0.1
    model.scale = torch.nn.Parameter(randn())
    assert_matches_with_gradients(compiled(x, 2), model.smooth(dense_gaussian, x, 2), [model.scale])


def test_a_rebound_closure_is_seen():
    shift = randn()
    jitted = le.jit(lambda x: le.ein_arr(lambda i: x[i] + shift))
    compiled, x = torch.compile(lambda x: jitted(x), fullgraph=True, backend="aot_eager"), randn(4)
    for _ in range(2):
        assert_matches(compiled(x), x + shift)
        shift = randn()


def test_backward_and_options_inside_a_compiled_function():
    @torch.compile(backend="aot_eager")
    def step(x):
        with le.options(backend="tiled"):
            K = gaussian(x, x)
        with le.options(backend="tiled"):
            (K @ x)[: K.shape[0] - 1].sum().backward()

    x = randn(6, 2, requires_grad=True)
    step(x)
    assert_matches(x.grad, torch.autograd.grad((dense_gaussian(x, x) @ x)[:-1].sum(), x)[0])


def test_options_around_a_compiled_function_apply():
    jitted, x = le.jit(lambda x: gaussian(x, x).evaluate()), randn(100, 2)
    compiled = torch.compile(lambda x: jitted(x), fullgraph=True, backend="aot_eager")
    assert_matches(compiled(x), dense_gaussian(x, x))
    with le.options(max_memory="10KB"), pytest.raises(le.MemoryBudgetError):
        compiled(x)

"""Operators and pointwise functions: values, broadcasting and promotion."""

import itertools
import operator

import pytest
import torch

import lazyein as le
from tests.support.checks import assert_matches, assert_matches_with_gradients, cases, randn
from tests.support.kernels import as_formula
from tests.support.nodes import NODES

ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow"]
COMPARISONS = ["lt", "le", "gt", "ge", "eq", "ne"]
UNARY = ["abs", "neg", "sign", "floor", "ceil", "round", "square", "reciprocal", "sqrt", "rsqrt", "exp", "expm1", "log"]
UNARY += ["log1p", "log2", "sin", "cos", "tan", "atan", "sinh", "tanh", "sigmoid", "erf", "relu", "isnan", "isfinite"]
DTYPES = [torch.bool, torch.uint8, torch.int32, torch.int64, torch.float16, torch.float32, torch.float64]

WITH_ARGUMENTS = {
    "python unary operators": lambda t, u: abs(-t) + (+u),
    "clamp": lambda t, u: t.clamp(min=-0.5, max=0.25),
    "clamp from above": lambda t, u: torch.clamp(t, max=0.25),
    "maximum": lambda t, u: torch.maximum(t, u),
    "minimum": lambda t, u: t.minimum(u),
    "atan2": lambda t, u: torch.atan2(t, u),
    "add with alpha": lambda t, u: torch.add(t, u, alpha=3),
    "div with rounding": lambda t, u: t.div(u, rounding_mode="trunc"),
    "where": lambda t, u: torch.where(t > u, t, 2 * u),
    "where with numbers": lambda t, u: torch.where(t > 0, 1.5, 0),
    "where with a dense condition": lambda t, u: torch.where(torch.arange(4) > 1, t, u),
    "logic": lambda t, u: ((t > 0) & (u > 0)) | (~(t < u) ^ (u > 1)),
    "logical functions": lambda t, u: torch.logical_and(t > 0, (u > 0).logical_not()),
}


@pytest.mark.parametrize("name", ARITHMETIC + COMPARISONS)
def test_operator_takes_lazy_dense_and_python_operands_on_either_side(name):
    apply = getattr(operator, name)
    a, b = torch.tensor([[0.5, 2.0, 3.25], [1.0, 4.5, 2.0]]), torch.tensor([2.0, -1.5, 3.25])
    for other, plain in [(le.lazify(b), b), (b, b), (b[0], b[0]), (2, 2), (1.5, 1.5)]:
        assert isinstance(apply(other, le.lazify(a)), le.LazyTensor)
        assert_matches(apply(le.lazify(a), other), apply(a, plain))
        assert_matches(apply(other, le.lazify(a)), apply(plain, a))


@pytest.mark.parametrize("name", [*ARITHMETIC, "and_", "or_", "xor"])
def test_integer_operator_follows_torch_for_negative_values(name, backend):
    apply = getattr(operator, name)
    a, b = torch.arange(-7, 8)[:, None], torch.tensor([1, 2, 5] if name == "pow" else [-3, -1, 2, 5])
    assert_matches(apply(le.lazify(a), le.lazify(b)), apply(a, b))


@pytest.mark.parametrize("name", UNARY)
def test_pointwise_function_is_also_a_method(name):
    a = torch.tensor([[-2.5, -0.5, 0.0], [0.5, 1.5, torch.nan]], dtype=torch.float64)
    for result in getattr(torch, name)(as_formula(a)), getattr(as_formula(a), name)():
        assert isinstance(result, le.LazyTensor)
        assert_matches(result, getattr(torch, name)(a))


@cases("operation", WITH_ARGUMENTS)
def test_pointwise_function_with_arguments(operation, backend):
    a, b = randn(3, 4), randn(3, 1)
    assert_matches(operation(as_formula(a), le.lazify(b)), operation(a, b))


@pytest.mark.parametrize("shapes", [((3, 1), (1, 4)), ((2, 1, 3, 1), (5, 1, 4)), ((), (3, 4)), ((0, 1), (4,))])
def test_operands_broadcast(shapes, backend):
    a, b = (randn(*shape, requires_grad=True) for shape in shapes)
    assert_matches_with_gradients(torch.sin(le.lazify(a) - le.lazify(b)), torch.sin(a - b), [a, b])


def test_operands_that_do_not_broadcast_are_refused_at_once():
    with pytest.raises(le.ShapeError):
        le.eye(3) + le.eye(4)


@pytest.mark.parametrize("shape", [(3,), ()], ids=["vector", "0-d"])
def test_dtypes_promote_as_for_dense_tensors(shape):
    for first, second in itertools.product(DTYPES, repeat=2):
        a, b = torch.ones(2, 3, dtype=first), torch.ones(shape, dtype=second)
        assert_matches(le.lazify(a) * le.lazify(b), a * b)
        assert_matches(b + le.lazify(a), b + a)


@pytest.mark.parametrize("number", [True, 3, 0.5])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_python_number_promotes_only_across_kinds(dtype, number):
    a = torch.ones(2, 3, dtype=dtype)
    assert_matches(le.lazify(a) * number, a * number)
    assert_matches(number * le.diag(a[0]), number * torch.diag(a[0]))


@cases(
    "operation",
    {
        "scaled": lambda t: -t * 2 / 3,
        "shifted": lambda t: 1 - t,
        "squared": lambda t: t * t,
        "exponential": lambda t: t.exp(),
        "scaled by rows": lambda t: t * torch.arange(6.0)[:, None],
        "plus a column of itself": lambda t: t + t[:, :1],
    },
)
@cases("build", NODES)
def test_elementwise_result_of_any_node_multiplies_rightly(build, operation):
    lazy, dense, inputs = build()
    v = randn(dense.shape[1], 2)
    assert_matches_with_gradients(operation(lazy) @ v, operation(dense) @ v, inputs)


def test_elementwise_product_of_two_structures_is_not_their_matrix_product(backend):
    column = torch.tensor([2.0, 1.0])
    toeplitz = le.ein(lambda i, j: column[abs(i - j)], shape=(2, 2))
    product = le.lazify(torch.tensor([[2.0, 1.0], [0.0, 2.0]])) @ le.eye(2)
    assert (toeplitz * product).evaluate().tolist() == [[4, 1], [0, 4]]


def test_augmented_assignment_leaves_the_original_alone():
    original = result = le.eye(2)
    result += 1
    assert_matches(result, torch.eye(2) + 1)
    assert_matches(original, torch.eye(2))

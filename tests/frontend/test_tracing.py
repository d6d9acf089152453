"""What tracing cannot follow is refused, or else run faithfully."""

import numpy as np
import pytest
import torch

import lazyein as le
from tests.support.checks import assert_matches, cases, randn

x = torch.arange(5.0)
python_list, numpy_array = [1.0, 2.0, 3.0, 4.0, 5.0], np.arange(5.0)

UNTRACEABLE = {
    "branch on an index": lambda i: x[i] if i > 2 else -x[i],
    "branch on a value": lambda i: x[i] if x[i] > 2 else -x[i],
    "python and": lambda i: x[i] * (i > 0 and i < 3),
    "python max": lambda i: max(x[i], x[0]),
    "item": lambda i: x[i] * x[i].item(),
    "float": lambda i: x[i] * float(x[i]),
    "int": lambda i: x[i] * int(i),
    "range": lambda i: x[i] * len(range(i)),
    "list": lambda i: x[i] * python_list[i],
    "numpy array": lambda i: x[i] * numpy_array[i],
}


class ReversedGradient(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(value):
        return value * 1

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


@cases("f", UNTRACEABLE)
def test_python_cannot_look_at_a_traced_value(f):
    with pytest.raises(le.TraceError, match=r"test_tracing\.py"):
        le.ein(f)


def test_branch_on_a_captured_value_is_plain_python():
    assert_matches(le.ein(lambda i: x[i] + 1 if x.sum() > 0 else x[i]), x + 1)


def test_custom_function_keeps_its_backward_or_is_refused():
    a, b = randn(4, requires_grad=True), randn(3)
    try:
        result = le.ein(lambda i, j: ReversedGradient.apply(a[i] - b[j])).evaluate()
    except le.TraceError:
        return
    assert_matches(result, a[:, None] - b)
    assert_matches(torch.autograd.grad(result.sum(), a)[0], torch.full_like(a, -3))


@cases(
    "f",
    {
        "rand": lambda i: x[i] * 0 + torch.rand(()),
        "randn_like": lambda i: torch.randn_like(x[i]),
        "dropout": lambda i: torch.nn.functional.dropout(x[i] * 0 + torch.arange(64.0), 0.5).sum(),
    },
)
def test_random_op_draws_for_each_entry_or_is_refused(f):
    try:
        result = le.ein(f).evaluate()
    except le.TraceError:
        return
    assert len(result.unique()) > 1


def test_error_in_the_function_propagates_and_leaves_tracing_usable():
    def broken(i):
        return x[i] + {}["missing"]

    with pytest.raises(KeyError):
        le.ein(broken)
    assert type(x[1] + 1) is torch.Tensor
    assert_matches(le.ein(lambda i: x[i] + 1), x + 1)


@pytest.mark.parametrize(
    ("name", "builtin"),
    [
        ("ShapeError", ValueError),
        ("TraceError", TypeError),
        ("MemoryBudgetError", MemoryError),
        ("StaleTensorError", RuntimeError),
        ("BackendError", RuntimeError),
    ],
)
def test_error_derives_from_the_common_base_and_a_builtin(name, builtin):
    assert issubclass(getattr(le, name), le.LazyEinError)
    assert issubclass(getattr(le, name), builtin)


def test_result_whose_shape_depends_on_the_data_is_refused():
    one_hot = torch.eye(4)
    with pytest.raises(le.TraceError, match="argwhere"):
        le.ein_arr(lambda i: torch.argwhere(one_hot[i]).sum())

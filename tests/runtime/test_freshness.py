"""A lazy tensor refers to its inputs, and no cache holds values computed from them."""

import pytest
import torch

import lazyein as le
from tests.support.checks import assert_matches, assert_matches_with_gradients, cases, randn
from tests.support.kernels import dense_gaussian, gaussian
from tests.support.nodes import NODES

USES = {
    "evaluate": lambda lazy: lazy.evaluate(),
    "product": lambda lazy: lazy @ randn(lazy.shape[1]),
    "derived afterwards": lambda lazy: (lazy[1:].T + 1).sum(0).evaluate(),
}


@cases("use", USES)
@cases("build", NODES)
def test_input_changed_in_place_is_stale(build, use):
    lazy, _, inputs = build()
    with torch.no_grad():
        inputs[-1].add_(1)
    with pytest.raises(le.StaleTensorError):
        use(lazy)


def test_change_through_a_view_after_an_evaluation_is_stale(backend):
    x = randn(5, 2)
    lazy = gaussian(x, x)
    lazy.evaluate()
    x[0].zero_()
    with pytest.raises(le.StaleTensorError):
        lazy.evaluate()


def test_change_to_a_gathers_positions_is_stale():
    a, p = randn(5, 5), torch.tensor([0, 1])
    lazy = le.ein(lambda i, j: a[p[i], j].exp())
    p[0] = 4
    with pytest.raises(le.StaleTensorError):
        lazy.evaluate()


def test_optimiser_step_makes_a_formula_over_a_module_stale():
    layer, x = torch.nn.Linear(2, 2), torch.randn(5, 2)
    lazy = le.ein(lambda i, j: (layer(x[i]) - x[j]).abs().sum())
    lazy.sum().evaluate().backward()
    torch.optim.SGD(layer.parameters(), lr=0.1).step()
    with pytest.raises(le.StaleTensorError):
        lazy.evaluate()


def test_change_between_forward_and_backward_is_an_error(streaming_backend):
    x, y = randn(5, 2, requires_grad=True), randn(4, 2)
    total = gaussian(x, y).sum().evaluate()
    y.add_(1)
    with pytest.raises(RuntimeError, match=r"in[- ]?place"):
        total.backward()


def test_change_that_does_not_show_is_seen_by_the_next_evaluation(backend):
    x, scale = randn(5, 2), randn(2)
    lazy = le.ein(lambda i, j: torch.exp(-0.5 * ((x[i] * scale - x[j]) ** 2).sum())).sum(1)
    lazy.evaluate()
    x.data.mul_(2)
    assert_matches(lazy, dense_gaussian(x * scale, x).sum(1))


def test_inference_tensors_are_accepted(backend):
    with torch.inference_mode():
        x = randn(5, 2)
        for _ in range(2):
            assert_matches(gaussian(x, x) @ x, dense_gaussian(x, x) @ x)
            x.mul_(2)


def test_module_takes_an_inference_tensor_under_no_grad(backend):
    with torch.inference_mode():
        x = randn(5, 2)
    layer = torch.nn.Linear(2, 2).double()
    with torch.no_grad():
        lazy = le.ein(lambda i, j: (layer(x)[i] - layer(x)[j]).sin() @ layer(x[0]))
        assert_matches(lazy, (layer(x)[:, None] - layer(x)).sin() @ layer(x[0]))
    assert not lazy.evaluate().requires_grad
    lazy, x = le.ein(lambda i, j, x=x: (layer(x)[i] - layer(x)[j]).sin() @ layer(x[0])), x.clone()
    assert_matches_with_gradients(lazy, (layer(x)[:, None] - layer(x)).sin() @ layer(x[0]), [layer.bias])


def test_one_function_serves_new_sizes_and_dtypes(backend):
    for n, d, dtype in [(1, 1, torch.float32), (7, 1, torch.float32), (0, 1, torch.float32), (7, 3, torch.float64)]:
        x, y = torch.randn(n, d, dtype=dtype), torch.randn(4, d, dtype=dtype)
        assert_matches(gaussian(x, y).sum(1), dense_gaussian(x, y).sum(1))


def test_one_function_serves_new_constants(backend):
    a = randn(5)
    for scale, shift in [(2.0, 1), (-3.0, 2), (0.0, 0), (1.0, 1)]:
        lazy = le.ein(lambda i, j, s=scale, k=shift: torch.sin(s * a[i] * a[(i + j + k) % 5]), shape=(5, 5))
        positions = (torch.arange(5)[:, None] + torch.arange(5) + shift) % 5
        assert_matches(lazy, torch.sin(scale * a[:, None] * a[positions]))


def test_plan_for_one_tensor_on_both_sides_is_not_reused_for_two(backend):
    x, y = randn(5, 2), randn(5, 2)
    assert_matches(gaussian(x, x) @ x, dense_gaussian(x, x) @ x)
    assert_matches(gaussian(x, y) @ x, dense_gaussian(x, y) @ x)


def test_writing_to_a_result_does_not_affect_the_next(backend):
    x = randn(5, 2)
    lazy = gaussian(x, x).sum(1)
    lazy.evaluate().zero_()
    assert_matches(lazy, dense_gaussian(x, x).sum(1))


@cases("build", NODES)
def test_evaluation_under_no_grad_does_not_cost_the_next_its_gradient(build):
    lazy, dense, inputs = build()
    sums = lazy.sum(1)
    with torch.no_grad():
        assert not sums.evaluate().requires_grad
    assert_matches_with_gradients(sums, dense.sum(1), inputs)

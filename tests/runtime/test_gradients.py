"""Gradients reach every captured tensor, parameter and module, and equal those of dense autograd."""

import pytest
import torch

import lazyein as le
from tests.support.checks import assert_matches, assert_matches_with_gradients, cases, dense, grid, randn
from tests.support.kernels import as_formula, dense_gaussian, gaussian

DISTANCES = {
    "norm": lambda difference: difference.norm(),
    "vector_norm": torch.linalg.vector_norm,
    "root of a sum of powers": lambda difference: (difference**2).sum().sqrt(),
    "root of a sum of squares": lambda difference: torch.sqrt(difference.square().sum()),
}


def test_captured_0d_tensor_gets_its_gradient(backend):
    x, s = torch.tensor([1.0, 2.0]), torch.tensor(0.5, requires_grad=True)
    le.ein(lambda i, j: s * x[i] * x[j]).sum().evaluate().backward()
    assert s.grad == 9


def test_points_parameters_and_right_hand_side_all_get_gradients(small_budget):
    x, y, v = (randn(*shape, requires_grad=True) for shape in [(65, 2), (203, 2), (203, 1)])
    log_length, amplitude = torch.nn.Parameter(randn(2) / 4), torch.nn.Parameter(randn())
    lazy = le.ein(lambda i, j: amplitude * torch.exp(-0.5 * (((x[i] - y[j]) / log_length.exp()) ** 2).sum()))
    expected = amplitude * dense_gaussian(x / log_length.exp(), y / log_length.exp())
    assert_matches_with_gradients(lazy @ v, expected @ v, [x, y, v, log_length, amplitude])


def test_tensor_on_both_sides_gets_both_contributions(backend):
    x = randn(9, 2, requires_grad=True)
    assert_matches_with_gradients(gaussian(x, x) @ x, dense_gaussian(x, x) @ x, [x])


def test_gradient_flows_on_through_inputs_computed_from_each_other(backend):
    x = randn(9, 2, requires_grad=True)
    y = torch.tanh(2 * x[:4])
    assert_matches_with_gradients(gaussian(x, y).sum(1), dense_gaussian(x, y).sum(1), [x, y])


def test_module_gets_gradients_for_its_parameters(backend):
    mlp = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 2)).double()
    x, y = randn(9, 3, requires_grad=True), randn(7, 3)
    lazy = le.ein(lambda i, j: torch.exp(-0.5 * ((mlp(x[i]) - mlp(y[j])) ** 2).sum()))
    assert_matches_with_gradients(lazy.sum(1), dense_gaussian(mlp(x), mlp(y)).sum(1), [x, *mlp.parameters()])


def test_each_gradient_has_its_inputs_dtype(backend):
    a, b = torch.randn(5, requires_grad=True), randn(4, requires_grad=True)
    lazy = le.ein(lambda i, j: torch.sin(a[i] * b[j]))
    assert_matches_with_gradients(lazy.sum(0), torch.sin(a[:, None] * b).sum(0), [a, b])


@cases(
    "read",
    {
        "difference": lambda b, E, p, q, i, j: b[i - j + 202],
        "difference that wraps": lambda b, E, p, q, i, j: b[i - j],
        "sum": lambda b, E, p, q, i, j: b[i + j],
        "clamped difference": lambda b, E, p, q, i, j: b[(i - j).clamp(-4, 4) + 4],
        "pair of gathers": lambda b, E, p, q, i, j: E[p[i], q[j]],
        "sum of gathers": lambda b, E, p, q, i, j: b[p[i] + q[j]],
        "blocks": lambda b, E, p, q, i, j: E[i // 13, j % 4],
    },
)
def test_gathered_read_accumulates_its_gradient(read, small_budget):
    x, y, b, E = inputs = [randn(*shape, requires_grad=True) for shape in [(65,), (203,), (267,), (5, 4)]]
    p, q = torch.randint(5, (65,)), torch.randint(-4, 4, (203,))

    def f(i, j):
        return torch.sin(x[i] * y[j] + read(b, E, p, q, i, j))

    assert_matches_with_gradients(le.ein(f).sum(1), f(*grid(65, 203)).sum(1), inputs)


def test_read_of_a_diagonal_gets_a_gradient_only_there(backend):
    a = randn(5, 5, requires_grad=True)
    lazy = le.ein(lambda i, j: torch.sin(a[i, i] * a[j, i]))
    assert_matches_with_gradients(lazy.sum(1), torch.sin(a.diag()[:, None] * a.T).sum(1), [a])


@cases(
    "reduce",
    {
        "amax shares it": lambda t: t.amax(1),
        "amin shares it": lambda t: t.amin(0),
        "max of everything shares it": lambda t: t.max(),
        "min gives it to the first": lambda t: t.min(1).values,
        "max gives it to the first": lambda t: t.max(0).values,
    },
)
def test_gradient_among_tied_extremes_is_torchs(reduce, backend):
    matrix = torch.randint(3, (7, 203)).double().requires_grad_()
    assert_matches_with_gradients(reduce(as_formula(matrix)), reduce(matrix), [matrix])


def test_topk_gives_its_gradient_to_the_tied_entries_that_it_picked(backend):
    matrix = torch.randint(3, (7, 203)).double().requires_grad_()
    values, indices = as_formula(matrix).topk(4)
    assert_matches_with_gradients(values, matrix.gather(1, indices), [matrix])


def test_prod_has_a_gradient_at_zeros(backend):
    matrix = 1 + randn(4, 203) / 10
    matrix[1, 150] = matrix[2, 0] = matrix[2, 202] = matrix[3, 0] = 0
    matrix.requires_grad_()
    assert_matches_with_gradients(as_formula(matrix).prod(1), matrix.prod(1), [matrix])


@cases("distance", DISTANCES)
def test_distance_between_equal_points_has_zero_gradient(distance, backend):
    x, y = (torch.tensor([[1.0, 2.0]], requires_grad=True) for _ in range(2))

    def matern(i, j):
        r = distance(x[i] - y[j])
        return (1 + r) * torch.exp(-r)

    le.ein(matern).sum().evaluate().backward()
    assert x.grad.tolist() == y.grad.tolist() == [[0, 0]]


@cases("distance", DISTANCES)
def test_zero_distances_on_the_diagonal_do_not_spoil_other_gradients(distance, backend):
    x = randn(9, 3, requires_grad=True)
    lazy = le.ein(lambda i, j: torch.exp(-distance(x[i] - x[j])))
    assert_matches_with_gradients(lazy.sum(1), torch.exp(-(x[:, None] - x).norm(dim=-1)).sum(1), [x])


@cases("distance", DISTANCES)
def test_squared_distance_has_its_true_hessian_at_zero(distance, backend):
    origin = torch.zeros(1, 3, dtype=torch.float64)

    def bump(point):
        x = point[None]
        return le.ein(lambda i, j: torch.exp(-(distance(x[i] - origin[j]) ** 2))).sum().evaluate()

    assert_matches(torch.autograd.functional.hessian(bump, origin[0].clone()), -2 * torch.eye(3, dtype=torch.float64))


@pytest.mark.parametrize("dim", [0, 1])
def test_gradient_passes_through_a_nested_reduction(dim, backend):
    a, b = randn(7, 9, requires_grad=True), randn(9, 5, requires_grad=True)
    lazy = le.ein(lambda i, j: le.ein(lambda k: a[i, k] + b[k, j]).amin() * le.sum(lambda k: (a[i, k] * b[k, j]).sin()))
    expected = (a[:, :, None] + b).amin(1) * (a[:, :, None] * b).sin().sum(1)
    assert_matches_with_gradients(lazy.logsumexp(dim), expected.logsumexp(dim), [a, b])


def test_results_evaluated_together_each_pass_their_gradient(backend):
    x, y = randn(9, 2, requires_grad=True), randn(7, 2, requires_grad=True)
    lazy, expected = gaussian(x, y), dense_gaussian(x, y)
    sums, largest = le.evaluate(lazy.sum(1), lazy.amax(1))
    assert_matches_with_gradients(sums * largest, expected.sum(1) * expected.amax(1), [x, y])
    assert_matches_with_gradients(largest, expected.amax(1), [x, y])


@cases("reduce", {"rows": lambda t: t.logsumexp(1), "everything": lambda t: t.sum()})
def test_values_and_gradients_are_the_same_on_every_run(reduce, streaming_backend):
    x, y, b, E = inputs = [torch.randn(shape, requires_grad=True) for shape in [(700,), (900,), (1599,), (5, 4)]]
    p, q = torch.randint(5, (700,)), torch.randint(4, (900,))

    def run():
        result = dense(reduce(le.ein(lambda i, j: x[i] * y[j] * b[i - j + 899] + E[p[i], q[j]])))
        return [result, *torch.autograd.grad(result.sum(), inputs)]

    first = run()
    for _ in range(3):
        torch.testing.assert_close(run(), first, rtol=0, atol=0)

"""Second derivatives are right or raise, and backward passes keep the options of their forward pass."""

import pytest
import torch

import lazyein as le
from lazyein.linalg import eigsh, logdet, solve, sqrt_matmul, svds
from lazyein.linalg.dense import Factors
from tests.linalg.catalogue import N, forced, make, matern
from tests.support.checks import assert_matches, assert_matches_with_gradients, cases, randn


def hessian_products(output, inputs):
    first = torch.autograd.grad(output.sin().sum(), inputs, create_graph=True)
    second = torch.autograd.grad(sum(g.square().sum() for g in first), inputs, retain_graph=True)
    return torch.cat([each.flatten() for each in second])


@pytest.mark.parametrize("kind", ["kernel", "general", "shifted_kronecker", "general_woodbury", "general_toeplitz"])
@pytest.mark.parametrize("route", ["best", "iterative"])
def test_second_derivatives_of_a_solve(kind, route):
    A, dense, leaves = make(kind, requires_grad=True)
    b = randn(N, 2, requires_grad=True)
    with forced(route):
        found = hessian_products(solve(A, b, tol=1e-12), [*leaves, b])
    assert_matches(found, hessian_products(torch.linalg.solve(dense, b), [*leaves, b]), 1e-6)


@pytest.mark.parametrize("kind", ["kernel", "general", "kronecker", "woodbury", "blocks", "correlated_noise"])
def test_second_derivatives_of_an_exact_logdet(kind):
    A, dense, leaves = make(kind, requires_grad=True)
    assert_matches(hessian_products(logdet(A), leaves), hessian_products(dense.logdet(), leaves), 1e-7)


FIRST_ORDER = {
    "estimate": lambda A: logdet(A, method="estimate"),
    "shifted_kronecker": lambda A: logdet(A, method="exact"),
    "eigenvalues": lambda A: eigsh(A, 2)[0],
    "eigenvectors": lambda A: eigsh(A, 2)[1],
    "svds": lambda A: svds(A, 2)[1],
    "sqrt_matmul": lambda A: sqrt_matmul(A, randn(N)),
}


@cases("call", FIRST_ORDER)
def test_a_missing_second_derivative_raises(call):
    A, _, leaves = make("shifted_kronecker", requires_grad=True)
    first = torch.autograd.grad(call(A).sum(), leaves[0], create_graph=True)[0]
    with pytest.raises(NotImplementedError, match="second derivative"):
        torch.autograd.grad(first.square().sum(), leaves[0])


def test_tensors_that_share_a_history_are_not_counted_twice():
    d = randn(5).exp().requires_grad_()
    u = d.sin()[:, None]
    A = le.diag(d) + le.lazify(u) @ le.lazify(u.mT)
    found, expected = solve(A, d), torch.linalg.solve(d.diag() + u @ u.mT, d)
    assert_matches_with_gradients(found, expected, [d])
    assert_matches(hessian_products(found, [d]), hessian_products(expected, [d]))


class Weighted(le.LazyTensor):
    def __init__(self, matrix, module):
        super().__init__(matrix)
        self.matrix, self.module = matrix, module

    def _size(self):
        return self.matrix.shape

    def _get_indices(self, row, col):
        return self.matrix[row, col] + (row == col) * self.module.weight[0, row].exp()


@pytest.mark.parametrize("route", ["best", "iterative"])
def test_parameters_that_a_node_does_not_hold_get_their_gradient(route):
    _, matrix, leaves = make("positive", requires_grad=True)
    module, b = torch.nn.Linear(N, 1).double(), randn(N, requires_grad=True)
    expected = torch.linalg.solve(matrix + module.weight[0].exp().diag(), b)
    with forced(route):
        x = solve(Weighted(matrix, module), b)
        assert_matches_with_gradients(x, expected, [module.weight, b, *leaves], 1e-6)
        with pytest.raises(NotImplementedError, match="second derivative"):
            hessian_products(x, [module.weight])


def test_the_backward_pass_keeps_the_budget(monkeypatch):
    x = randn(300, 2, requires_grad=True)
    A, b = matern(x) + le.eye(300, dtype=x.dtype), randn(300)
    expected = torch.linalg.solve(A.evaluate(), b)
    monkeypatch.delattr(Factors, "solve")
    with le.options(max_memory="500KB"):
        found = solve(A, b)
    assert_matches_with_gradients(found, expected, [x], 1e-6)


def test_a_solution_can_be_changed_in_place():
    A, _, _ = make("kronecker", requires_grad=True)
    solve(A, randn(2, N, 1)).mul_(2)


TRANSFORMS = {
    "grad": lambda f, x, b: torch.func.grad(lambda x: f(x[0], b[0]).sin().sum())(x),
    "jvp": lambda f, x, b: torch.func.jvp(f, (x[0], b[0]), (x[1], b[1]))[1],
    "vmap": lambda f, x, b: torch.func.vmap(f)(x, b),
    "vmap over b": lambda f, x, b: torch.func.vmap(f, (None, 0))(x[0], b),
    "vmap of grad": lambda f, x, b: torch.func.vmap(torch.func.grad(lambda x, b: f(x, b).sum()))(x, b),
    "jacrev": lambda f, x, b: torch.func.jacrev(f)(x[0], b[0]),
    "hessian": lambda f, x, b: torch.func.hessian(lambda x: f(x, b[0]).sum())(x[0]),
}


@cases("transform", TRANSFORMS)
def test_torch_func(transform):
    def lazy(x, b):
        A = le.ein(lambda i, j: torch.exp(-((x[i] - x[j]) ** 2))) + le.eye(6, dtype=x.dtype)
        return solve(A, b) + logdet(A)

    def dense(x, b):
        A = torch.exp(-((x[:, None] - x) ** 2)) + torch.eye(6)
        return torch.linalg.inv(A) @ b + torch.linalg.cholesky(A).diagonal().log().sum() * 2

    x, b = randn(2, 6), randn(2, 6)
    assert_matches(transform(lazy, x, b), transform(dense, x, b), 1e-8)


ONES = torch.ones(N, dtype=torch.float64)
VMAPPABLE = {
    "eigenvalues": lambda M: eigsh(M, 2)[0].sum(),
    "eigenvectors": lambda M: eigsh(M, 2)[1].pow(4).sum(),
    "svds": lambda M: svds(M, 2)[0].pow(4).sum(),
    "sqrt_matmul": lambda M: sqrt_matmul(M, ONES, inverse=True).sum(),
    "cholesky": lambda M: le.linalg.cholesky(M).evaluate().sum(),
    "inv": lambda M: (le.linalg.inv(M) @ ONES).sum(),
    "inv_quad_logdet": lambda M: sum(le.linalg.inv_quad_logdet(M, ONES)),
    "woodbury": lambda M: logdet(le.diag(M.diagonal()) + le.lazify(M[:, :2]) @ le.lazify(M[:2])),
    "shifted_kronecker": lambda M: logdet(torch.kron(le.lazify(M[:3, :3]), le.lazify(M)) + le.eye(3 * N) * M[0, 0]),
}
DIFFERENTIABLE = VMAPPABLE | {
    "pivoted_cholesky": lambda M: le.linalg.pivoted_cholesky(M, 3).evaluate().sum(),
    "estimate": lambda M: logdet(M, method="estimate"),
}


@cases("f", DIFFERENTIABLE)
def test_forward_mode_agrees_with_reverse_mode(f):
    matrix, direction = make("positive").dense, make("positive").dense
    expected = (torch.func.grad(f)(matrix) * direction).sum()
    assert_matches(torch.func.jvp(f, (matrix,), (direction,))[1], expected, 1e-6)


@cases("f", VMAPPABLE)
def test_vmap_agrees_with_a_loop(f):
    matrices = make("positive", (2,)).dense
    assert_matches(torch.func.vmap(f)(matrices), torch.stack([f(matrix) for matrix in matrices]))

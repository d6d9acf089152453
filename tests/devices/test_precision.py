"""Solvers and the far field keep their precision where the user has allowed TF32, and leave that setting as it was."""

import threading
import time
from contextlib import contextmanager, suppress

import pytest
import torch

import lazyein as le
from lazyein import linalg
from tests.devices.device import relative_error, relative_errors, there
from tests.support import far_field
from tests.support.checks import cases, randn

MATMUL = torch.backends.cuda.matmul
WAYS = {
    "high": lambda: torch.set_float32_matmul_precision("high"),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "allow_tf32": lambda: setattr(MATMUL, "allow_tf32", True),
    "for CUDA's products": lambda: setattr(MATMUL, "fp32_precision", "tf32"),
    "for everything": lambda: setattr(torch.backends, "fp32_precision", "tf32"),
}


@contextmanager
def tf32(allow=WAYS["high"]):
    allow()
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.backends.fp32_precision = MATMUL.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision = "none"


def settings():
    """As each interface tells them. The older ones raise if they have been mixed with the newer."""
    found = [torch.backends.fp32_precision, MATMUL.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision]
    for read in (torch.get_float32_matmul_precision, lambda: MATMUL.allow_tf32):
        with suppress(RuntimeError):
            found.append(read())
    return found


def problem(n=80):
    """A leaf, and a stored matrix of it in float32 on the device and in float64."""
    root = randn(n, n)
    leaf = (root @ root.mT / n + 0.05 * torch.eye(n)).float().double().requires_grad_()
    matrix = (leaf + leaf.mT) / 2
    return leaf, *there(matrix, dtype=torch.float32), matrix


class Watched(le.LazyTensor):
    """Calls `watch` in each product, and in the backward pass of each."""

    def __init__(self, matrix, watch):
        super().__init__(matrix)
        self.matrix, self.watch = matrix, watch

    def _size(self):
        return self.matrix.shape

    def _matmul(self, rhs):
        self.watch()
        return Noticed.apply(self.matrix @ rhs, self.watch)


class Noticed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, watch):
        ctx.watch = watch
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.watch()
        return gradient, None


@cases("allow", WAYS)
def test_solve_of_16_columns(allow):
    (leaf, A, matrix), b = problem(), randn(80, 16)
    [rhs] = there(b, dtype=torch.float32)
    with tf32(allow), le.options(solver="iterative"):
        before = settings()
        assert max(relative_errors(linalg.solve(A, rhs, tol=1e-5), torch.linalg.solve(matrix, b), [leaf])) < 5e-5
        assert settings() == before
        assert relative_error(le.lazify(A) @ rhs, matrix @ b) > 1e-4  # a plain product follows the setting


def root_of(matrix):
    values, vectors = torch.linalg.eigh(matrix)
    return vectors * values.sqrt() @ vectors.mT


def low_rank(A, module):
    return module.eye(len(A), dtype=A.dtype) + (
        le.lazify(A[:, :16]) @ le.lazify(A[:16]) if module is le else A[:, :16] @ A[:16]
    )


FUNCTIONS = {
    "eigsh": ("iterative", lambda A: linalg.eigsh(A, 3)[0], lambda A: torch.linalg.eigvalsh(A)[-3:].flip(0), 1e-3),
    "root": ("direct", lambda A: linalg.sqrt_matmul(A, A), lambda A: root_of(A) @ A, 2e-5),
    "logdet": ("auto", lambda A: linalg.logdet(low_rank(A, le)), lambda A: low_rank(A, torch).logdet(), 1e-5),
    "quadratic": ("auto", lambda A: linalg.inv_quad_logdet(A, A[:, :9])[0], lambda A: A[:9, :9].trace(), 2e-5),
    "inverse": ("auto", lambda A: linalg.inv(A).evaluate(), torch.linalg.inv, 2e-5),
    "cholesky": ("auto", lambda A: linalg.cholesky(A).evaluate(), torch.linalg.cholesky, 1e-5),
}


@cases("case", FUNCTIONS)
def test_values_and_gradients(case):
    (solver, function, oracle, tolerance), (leaf, A, matrix) = case, problem()
    with tf32(), le.options(solver=solver):
        assert max(relative_errors(function(A), oracle(matrix), [leaf])) < tolerance


def test_only_the_solvers_part_of_a_backward_pass_is_switched():
    (_, A, _), inside, outside = problem(), [], []
    with tf32(), le.options(solver="iterative"):
        A = Noticed.apply(A, lambda: outside.append(MATMUL.allow_tf32))
        value = linalg.logdet(Watched(A, lambda: inside.append(MATMUL.allow_tf32)))
        inside.clear()
        Noticed.apply(value, lambda: outside.append(MATMUL.allow_tf32)).backward()
    assert inside == [False] and outside == [True, True]


def test_setting_that_was_inherited_still_is():
    _, A, _ = problem()
    with tf32(WAYS["for everything"]):
        linalg.logdet(A)
        torch.backends.fp32_precision = "ieee"
        assert MATMUL.fp32_precision == "ieee"


def test_setting_is_restored_after_an_error():
    (_, A, _), failing = problem(), []

    def watch():
        if failing:
            raise ZeroDivisionError

    with tf32(), le.options(solver="iterative"):
        before, value = settings(), linalg.logdet(Watched(A, watch))
        failing.append(True)
        for call in (lambda: linalg.logdet(Watched(A, watch)), value.backward):
            with pytest.raises(ZeroDivisionError):
                call()
            deadline = time.monotonic() + 30  # The device's thread lets go of a failed pass just after it has raised.
            while settings() != before and time.monotonic() < deadline:
                time.sleep(0.001)
            assert settings() == before


def test_setting_is_restored_by_the_last_thread():
    A, has_begun, may_end, seen = problem()[1].detach(), threading.Event(), threading.Event(), []

    def watch():
        has_begun.set()
        may_end.wait()
        seen.append(MATMUL.allow_tf32)

    with tf32():
        (thread := threading.Thread(target=linalg.logdet, args=[Watched(A, watch)])).start()
        try:
            assert has_begun.wait(60)
            linalg.logdet(A)
        finally:
            may_end.set()
            thread.join()
        assert set(seen) == {False} and MATMUL.allow_tf32


def test_far_field_keeps_its_tolerance():
    x, v = torch.rand(600).double().requires_grad_(), randn(600, 16)
    y, weights = there(x, v, dtype=torch.float32)
    with tf32(), far_field.forced():
        A = le.ein(lambda i, j: 1 / (1 + 99 * (y[i] - y[j]) ** 2)).approximate(1e-5)
        value, gradient = relative_errors(A @ weights, 1 / (1 + 99 * (x[:, None] - x) ** 2) @ v, [x])
        assert far_field.share_of_pairs(A) < 0.6
    assert value < 1e-5 and gradient < 1e-4

"""Formulas that many tests use, each beside its dense twin."""

import torch

import lazyein as le


def gaussian(x, y):
    return le.ein(lambda i, j: torch.exp(-0.5 * ((x[i] - y[j]) ** 2).sum()))


def dense_gaussian(x, y):
    return torch.exp(-0.5 * ((x[:, None] - y) ** 2).sum(-1))


def as_formula(matrix):
    """A formula that equals `matrix` exactly and reads both indices apart, so none of it can be hoisted."""
    rows, columns = (torch.ones(size, dtype=matrix.dtype) for size in matrix.shape)
    return le.ein(lambda i, j: torch.where(rows[i] == columns[j], matrix[i, j], rows[i]))


def gaussian_product(x, y, v, backend):
    """A job for another thread or process. Arrays go in and out, so that no shared memory is involved."""
    x, y, v = map(torch.from_numpy, (x, y, v))
    with le.options(backend=backend):
        return (gaussian(x, y) @ v).numpy()

"""Forcing the far field at sizes where the exact product would be faster."""

import math
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch

import lazyein as le
from lazyein.farfield import blocks, grades
from lazyein.farfield.design import Design
from lazyein.lazy import approximate


@contextmanager
def forced(leaf=32):
    """A node must be built inside this. Leaves are small, so that a thousand points make a tree of several levels."""
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(approximate, MIN_PAIRS=0, MIN_PAIRS_PER_POINT=0, PAIRS_PER_POINT=1))
        stack.enter_context(mock.patch.multiple(grades, MIN_LEAF=leaf, MAX_LEAF=leaf))
        stack.enter_context(mock.patch.multiple(blocks, MAX_WORK=math.inf, MAX_JUDGING=math.inf))
        yield


@contextmanager
def watching():
    """Yields, for each product that runs by a design inside, the share of its pairs that it visits."""
    shares, products = [], Design.products

    def watched(design, *args):
        shares.append(design.pairs / math.prod(tree.size for tree in design._points.trees))
        return products(design, *args)

    with mock.patch.object(Design, "products", watched):
        yield shares


def cloud(n, axes, kind="uniform", dtype=torch.float64):
    x = torch.rand(n, axes, dtype=torch.float64)
    return CLOUDS[kind](x).to(dtype)


def _on_a_sphere(x):
    return torch.nn.functional.normalize(torch.randn_like(x))


CLOUDS = {
    "uniform": lambda x: x,
    "clustered": lambda x: torch.rand_like(x[:5])[(5 * x[:, 0]).long()] + 0.1 ** (1 + x[:, :1]) * torch.randn_like(x),
    "surface": lambda x: _on_a_sphere(x) if x.shape[1] > 1 else x**3,
    "flat": lambda x: x * torch.tensor([1, 0, 1e-3])[: x.shape[1]] + 0.25,
    "on a grid": lambda x: (x * 12).round() / 12,
    "outliers": lambda x: torch.where(torch.arange(len(x))[:, None] % 400 == 7, 1e3 * x, x),
    "far from zero": lambda x: x + 3e3,
}


def both(entry, rows, columns):
    """An index function as a lazy matrix, and as a dense one by broadcasting. It must reduce along the last axis."""
    i, j = torch.meshgrid(torch.arange(rows), torch.arange(columns), indexing="ij")
    return le.ein(entry, shape=(rows, columns)), entry(i, j)


def share_of_pairs(approximation):
    """Of the base's pairs, how many a product visits."""
    return approximation._pairs() / approximation.numel()


def relative_errors(found, dense, vectors):
    """Root mean squares against the matrix's norm: over all rows, and without the largest 1% of them."""
    dense, vectors = dense.detach().double(), vectors.double()
    errors, norms = (found - dense @ vectors).square().mean(-1).flatten(), dense.square().sum(-1).flatten()
    usual = norms.argsort()[: len(norms) - len(norms) // 100]
    return [float((errors[rows].sum() / norms[rows].sum()).nan_to_num().sqrt()) for rows in (slice(None), usual)]


def assert_keeps(tol, approximation, dense, columns=4):
    """Both ways, on normal vectors."""
    for lazy, matrix in ((approximation, dense), (approximation.mT, dense.mT)):
        vectors = torch.randn(*matrix.shape[:-2], matrix.shape[-1], columns, dtype=lazy.dtype)
        assert max(relative_errors((lazy @ vectors).detach(), matrix, vectors)) <= tol

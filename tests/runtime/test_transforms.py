"""lazyein calls give the same results under `torch.func`'s transforms."""

import torch
from torch import func

from tests.support.checks import assert_matches, cases, dense, randn
from tests.support.kernels import dense_gaussian, gaussian

WORK = {
    "product": lambda t, v: t @ v,
    "logsumexp": lambda t, v: t.logsumexp(1),
    "min": lambda t, v: t.min(1).values,
}


def total(f):
    return lambda *inputs: f(*inputs).square().sum()


def batch_of(tensor, dim=0):
    return torch.stack([tensor, tensor.flip(0) / 2, tensor + 1], dim)


# Each transforms a function f(x, y, v), and gives one tensor.
TRANSFORMS = {
    "vmap over one input": lambda f, x, y, v: func.vmap(f, (0, None, None))(batch_of(x), y, v),
    "vmap over all inputs": lambda f, x, y, v: func.vmap(f, (0, 2, 1))(batch_of(x), batch_of(y, 2), batch_of(v, 1)),
    "grad": lambda f, x, y, v: torch.cat(func.grad(total(f), (0, 1, 2))(x, y, v)),
    "jvp": lambda f, x, y, v: func.jvp(f, (x, y, v), (x.cos(), y.sin(), v.exp()))[1],
    "vmap of grad": lambda f, x, y, v: func.vmap(func.grad(total(f)), (0, None, None))(batch_of(x), y, v),
    "grad of vmap": lambda f, x, y, v: func.grad(total(func.vmap(f, (None, 0, None))))(x, batch_of(y), v),
    "jvp of grad": lambda f, x, y, v: func.jvp(func.grad(lambda x: total(f)(x, y, v)), (x,), (x.cos(),))[1],
    "jacrev": lambda f, x, y, v: func.jacrev(f)(x, y, v),
}


@cases("work", WORK)
@cases("transform", TRANSFORMS)
def test_transform_gives_the_dense_result(transform, work, backend):
    inputs = randn(5, 2), randn(7, 2), randn(7, 2)
    result = transform(lambda x, y, v: dense(work(gaussian(x, y), v)), *inputs)
    assert_matches(result, transform(lambda x, y, v: work(dense_gaussian(x, y), v), *inputs))


def test_vmap_over_the_right_hand_side_of_a_matrix_built_outside(backend):
    x, vectors = randn(5, 2), randn(3, 5)
    lazy = gaussian(x, x)
    assert_matches(func.vmap(lambda v: lazy @ v)(vectors), vectors @ dense_gaussian(x, x))

"""Bessel functions in kernels, against SciPy."""

import math

import pytest
import torch
from torch import special

import lazyein as le
from tests.support.backends import COMPILERS
from tests.support.checks import in_one_kernel

scipy = pytest.importorskip("scipy")

FUNCTIONS = {
    **{name: getattr(special, name) for name in ("i0", "i1", "i0e", "i1e")},
    **{name: getattr(special, f"bessel_{name}") for name in ("j0", "j1", "y0", "y1")},
    **{name: getattr(special, f"modified_bessel_{name}") for name in ("k0", "k1")},
    **{f"{name}e": getattr(special, f"scaled_modified_bessel_{name}") for name in ("k0", "k1")},
}
ORDINARY = torch.cat([torch.linspace(-12, 24, 577), torch.logspace(-30, 1.9, 100), -torch.logspace(-30, 1.9, 20)])
EXTREME = torch.tensor([0.0, -0.0, 1e3, -1e3, math.inf, -math.inf, math.nan])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("compiler", COMPILERS)
def test_values_are_accurate(dtype, compiler):
    x = torch.cat([ORDINARY, EXTREME]).to(dtype)
    count, columns = len(ORDINARY), in_one_kernel(FUNCTIONS.values(), x, compiler)
    for (name, function), found in zip(FUNCTIONS.items(), columns, strict=True):
        torch.testing.assert_close(found[count:], function(x[count:]), equal_nan=True, msg=lambda m, n=name: n + m)
        t = x[:count].double().numpy()
        # SciPy's functions of any order are the more accurate.
        is_wave = name[0] in "jy"
        exact = getattr(scipy.special, f"{name[0]}v")(int(name[1]), t) if is_wave else getattr(scipy.special, name)(t)
        t, exact = torch.from_numpy(t), torch.from_numpy(exact)
        scale = exact.abs() + (t.abs().clamp(max=1) / (1 + t.abs()).sqrt() if is_wave else 0)
        is_right = (found[:count] - exact).abs() <= 16 * torch.finfo(dtype).eps * scale
        is_right |= (found[:count] == exact) | (found[:count].isnan() & exact.isnan())
        assert not t[~is_right].tolist(), name


def test_gradients_are_those_that_torch_gives(streaming_backend):
    def entry(r):
        return special.i1(r) + special.i1e(r) + special.i0e(r) + special.bessel_j0(r) * r

    x = torch.tensor([0, 0.5, -1.5], dtype=torch.float64, requires_grad=True)
    found = le.ein(lambda i, j: entry(x[i] * x[j])).sum().evaluate()
    torch.testing.assert_close(torch.autograd.grad(found, x), torch.autograd.grad(entry(x[:, None] * x).sum(), x))

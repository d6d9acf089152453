"""Both ways to order points give a permutation whose aligned runs are the cells of a k-d tree."""

from functools import partial

import pytest
import torch

from lazyein.backends.skipping import order

pytest.importorskip("llvmlite")

from lazyein.backends.llvm import ordering

CLOUDS = {
    "normal": lambda n: torch.randn(2, 3, n),
    "sorted": lambda n: torch.rand(1, 2, n, dtype=torch.float64).sort().values,
    "repeated": lambda n: torch.randint(-1, 2, (1, 2, n)).float(),
    "one point": lambda n: torch.zeros(1, 2, n),
}


@pytest.mark.parametrize("split", [order.split, partial(ordering.split, threads=2)], ids=["torch", "kernel"])
@pytest.mark.parametrize("count", [1, 16, 17, 33, 1000, 4096, 4097, 20_011])
@pytest.mark.parametrize("cloud", CLOUDS)
def test_the_halves_of_each_cell_are_apart(split, count, cloud):
    points = CLOUDS[cloud](count)
    found = split(points)
    assert torch.equal(found.sort().values, torch.arange(count).expand_as(found))
    for x, places in zip(points, found, strict=True):
        for level in range(5, (count - 1).bit_length() + 1):
            for cell in x[:, places].split(2**level, 1):
                first, second = cell.tensor_split([2 ** (level - 1)], 1)
                assert not second.numel() or (first.amax(1) <= second.amin(1) + 1e-9).any()

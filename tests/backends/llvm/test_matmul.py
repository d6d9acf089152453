"""The matrix product that stands in for BLAS."""

import math

import pytest
import torch

pytest.importorskip("llvmlite")

from lazyein.backends.llvm import matmul
from tests.backends.llvm.targets import AVX2, AVX512, SSE2


@pytest.fixture(params=[SSE2, AVX2, AVX512], ids=lambda target: target.cpu)
def own_product(request, monkeypatch):
    if not request.param.runs_here:
        pytest.skip("this processor cannot run the code")
    monkeypatch.setattr(matmul, "host", lambda: request.param)
    monkeypatch.setattr(matmul, "beats_blas", lambda: True)
    monkeypatch.setattr(matmul, "MIN_SIDE", 1)
    return matmul.matmul


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_ragged_and_strided_factors_give_the_exact_product(own_product, dtype):
    for rows, depth, columns in ((1, 1, 1), (7, 257, 65), (485, 19, 130), (6, 512, 64)):
        a, b = (torch.randint(-9, 10, shape) for shape in ((rows, depth), (depth, columns)))
        for left in (a.to(dtype), a.T.to(dtype).contiguous().T):
            for right in (b.to(dtype), b.T.to(dtype).contiguous().T):
                around = torch.full((rows + 8, columns + 70), math.nan, dtype=dtype)
                own_product(left, right, 3, around[1 : rows + 1, 1 : columns + 1])
                assert torch.equal(around[1 : rows + 1, 1 : columns + 1], (a @ b).to(dtype))
                assert around.isfinite().sum() == rows * columns


def test_a_special_value_spoils_only_its_own_line(own_product):
    a, b = torch.rand(9, 300), torch.rand(300, 70)
    a[8, 299], b[0, 69] = math.inf, math.nan
    torch.testing.assert_close(own_product(a, b, 1), (a.double() @ b.double()).float(), equal_nan=True)

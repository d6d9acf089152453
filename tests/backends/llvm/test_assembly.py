"""Cross-compiles, to check on any machine that the code is vectorised."""

import re

import pytest
import torch

from lazyein.backends.llvm import math as vector_math
from lazyein.backends.llvm.primitives import PRIMITIVES
from tests.backends.llvm.harness import FLOATS, assembly, elementwise
from tests.backends.llvm.targets import AVX2, AVX512, NEON

VECTOR_FMA = {
    AVX512: r"vfn?m(add|sub)\d+p[sd]\s.*zmm",
    AVX2: r"vfn?m(add|sub)\d+p[sd]\s.*ymm",
    NEON: r"fml[as]\S*\s+v\d+",
}
CALL = r"\s(callq?|bl)\s"

on_each_target = pytest.mark.parametrize("target", VECTOR_FMA, ids=["AVX512", "AVX2", "NEON"])


def compiled_text(name, dtype, target, arity=1, registers=1):
    lanes = registers * target.vector_bytes // dtype.itemsize
    module, _ = elementwise(PRIMITIVES[name], [dtype] * arity, [lanes] * arity, target)
    return assembly(module, target)


def test_targets_know_their_registers():
    assert [(target.vector_bytes, target.registers) for target in (AVX512, AVX2, NEON)] == [
        (64, 32),
        (32, 16),
        (16, 32),
    ]


@on_each_target
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_elementary_functions_are_inline_vector_code(dtype, target):
    for name in vector_math.__all__:
        text = compiled_text(name, dtype, target, arity=2 if name in ("atan2", "hypot", "pow") else 1)
        assert re.search(VECTOR_FMA[target], text), name
        assert len(re.findall(CALL, text)) == (name in ("sin", "cos", "tan")), name


def test_exp_takes_six_multiplications_a_register_on_avx512():
    text = compiled_text("exp", torch.float32, AVX512, registers=4)
    assert text.count("vscalefps") == 4
    assert len(re.findall(r"vfn?madd|vfn?msub|vmul", text)) == 4 * 6


@on_each_target
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_integer_division_is_not_scalarised(dtype, target):
    text = compiled_text("floor_divide", dtype, target, arity=2, registers=4)
    assert re.search(r"vdivpd|fdiv\S*\s+v", text)
    assert len(re.findall(r"\s(idiv[lq]|sdiv)\s", text)) <= 1


@pytest.mark.parametrize("target", [AVX512, AVX2], ids=["AVX512", "AVX2"])
def test_maximum_uses_the_instruction(target):
    text = compiled_text("maximum", torch.float32, target, arity=2)
    assert "vmaxps" in text
    assert "blend" not in text

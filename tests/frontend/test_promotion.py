"""Inside an index function, dtypes promote as they do for one entry, hoisted or not."""

import pytest
import torch

import lazyein as le
from tests.support.checks import assert_matches, cases, loop

single, double = torch.tensor([0.1, -1.7, 2.3]), torch.tensor([0.3, 1.1, -2.9], dtype=torch.float64)
half, brain = single.half(), single.bfloat16()
small, whole = torch.tensor([100, -7, 3], dtype=torch.int8), torch.tensor([5, -2, 9], dtype=torch.int32)
flags = torch.tensor([True, False, True])
vectors = torch.tensor([[0.5, 1.5], [2.5, -1.0], [0.25, 3.0]])
scale = torch.tensor(0.1, dtype=torch.float64)

FUNCTIONS = {
    "scalar times 0-d float64": lambda i, j: single[i] * scale + single[j],
    "vector times 0-d float64": lambda i, j: vectors[i] * scale + vectors[j],
    "vector times a float64 entry": lambda i, j: vectors[i] * double[j],
    "vector times a float64 entry of its own index": lambda i, j: (vectors[i] * double[i]).sum() + single[j],
    "float32 and float64": lambda i, j: single[i] * double[j],
    "float16 and bfloat16": lambda i, j: half[i] + brain[j],
    "float16 and a python float": lambda i, j: half[i] * 2.5 + half[j],
    "float16 and an index": lambda i, j: half[i] * j,
    "int8 and an index": lambda i, j: small[i] * j,
    "int8 and a python int wrap": lambda i, j: small[i] * 2 + small[j],
    "int32 and a python float": lambda i, j: whole[i] * 0.5 + whole[j],
    "true division of ints": lambda i, j: whole[i] / whole[j],
    "float function of an int": lambda i, j: torch.sin(whole[i] + j),
    "bool plus bool": lambda i, j: flags[i] + flags[j],
    "bool plus a python int": lambda i, j: flags[i] + 1 + flags[j],
    "sum of bools": lambda i, j: (vectors[i] > vectors[j]).sum(),
    "where of python ints": lambda i, j: torch.where(i < j, 1, 0),
    "where of python floats": lambda i, j: torch.where(i < j, 0.5, 0),
    "where of an int and a float": lambda i, j: torch.where(i < j, whole[i], double[j]),
    "cast truncates": lambda i, j: (single[i] * single[j]).long(),
    "cast to bool": lambda i, j: (i - j).bool(),
}


@cases("f", FUNCTIONS)
def test_dtype_is_that_of_one_entry(f, backend):
    assert_matches(le.ein(f, shape=(3, 3)), loop(f, (3, 3)))


def test_hoisted_product_with_a_0d_float64_is_computed_in_float64(backend):
    assert_matches(le.ein(lambda i: single[i] * scale), single.double() * 0.1, tolerance=0)


def test_python_float_keeps_its_precision_in_float64_work(backend):
    ones = torch.ones(3, dtype=torch.float64)
    assert le.ein(lambda i, j: (ones[i] * ones[j]) * 0.1).evaluate().unique().tolist() == [0.1]


@pytest.fixture
def float64_by_default():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def test_division_of_indices_follows_the_default_dtype(float64_by_default, backend):
    def f(i, j):
        return i / (j + 3)

    assert_matches(le.ein(f, shape=(3, 3)), loop(f, (3, 3)))

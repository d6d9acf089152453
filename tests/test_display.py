"""What a notebook shows for a lazy tensor and for a plan."""

from xml.etree import ElementTree

import pytest
import torch
from IPython.core.formatters import DisplayFormatter
from torch.utils._python_dispatch import TorchDispatchMode

import lazyein as le

MARKUP = "<i>A&B</i>"


def shown(value):
    """The HTML that IPython would send, parsed strictly."""
    formats, _ = DisplayFormatter().format(value)
    assert formats.keys() == {"text/plain", "text/html"}
    assert formats["text/plain"] == repr(value)
    return ElementTree.fromstring(formats["text/html"])


def text_of(element):
    return "".join(element.itertext())


def kernel(n):
    x = torch.randn(n, 3)
    return le.ein(lambda i, j: torch.exp(-((x[i] - x[j]) ** 2).sum()))


class Ramp(le.LazyTensor):
    def _size(self):
        return 4, 5

    def _get_indices(self, row, col):
        return (row + col).float()


class LargestResult(TorchDispatchMode):
    entries = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not result.is_meta:
            self.entries = max(self.entries, result.numel())
        return result


def test_tensor_shows_its_facts_and_tree():
    page = shown(kernel(200_000) + le.eye(200_000))
    assert text_of(page[0]) == "Lazy tensor · (200000, 200000) · float32 · cpu · 160 GB if stored"
    root, *below = text_of(page.find(".//pre")).splitlines()
    assert root.startswith("SumLazyTensor")
    assert below[0].startswith("  FormulaLazyTensor [i, j] -> exp(")
    assert below[1] == "    tensor (200000, 3) float32"


@pytest.mark.parametrize(
    ("make", "size"),
    [
        (lambda: kernel(10).sum(), "4 B"),
        (lambda: kernel(10)[:0], "0 B"),
        (lambda: kernel(100) > 0, "10 kB"),
        (lambda: le.eye(10**10, dtype=torch.float64), "8e+05 PB"),
    ],
    ids=["0-d", "empty", "bool", "more entries than int64 holds"],
)
def test_dense_size_follows_shape_and_dtype(make, size):
    assert text_of(shown(make())[0]).endswith(f"· {size} if stored")


def test_showing_computes_nothing():
    lazy = kernel(50).cache().softmax(-1) @ le.toeplitz(torch.randn(50))
    with LargestResult() as largest:
        shown(lazy)
    assert largest.entries <= 1
    with largest:
        lazy.evaluate()
    assert largest.entries >= 2500


def test_plan_is_a_table_of_its_steps():
    plan = (le.toeplitz(torch.randn(3000)) @ kernel(3000).sum(1)).explain(backend="llvm")
    page = shown(plan)
    rows = [[text_of(cell) for cell in row] for row in page.find(".//tbody")]
    assert {"fused", "structured"} <= {step.strategy for step in plan.steps}
    assert [(row[1], row[-1]) for row in rows] == [(step.strategy, step.reason) for step in plan.steps]
    assert all(cell in repr(plan) for row in rows for cell in row)
    assert "of memory" in text_of(page[0])


def test_class_names_are_escaped():
    node = type(MARKUP, (Ramp,), {})()
    for page in (shown(node), shown(node.explain())):
        assert MARKUP in text_of(page)
        assert page.find(".//i") is None


def test_names_in_a_step_are_escaped():
    node = type(MARKUP, (Ramp,), {"_size": lambda self: (500, 500), "_matmul": lambda self, rhs: rhs})()
    table = shown(node.sum(1).explain()).find("table")
    assert MARKUP in text_of(table)
    assert table.find(".//i") is None


def test_formulas_are_escaped():
    x = torch.randn(6)
    lazy = le.ein(lambda i, j: (x[i] < x[j]) & (x[j] < 1))
    assert "(x0[i] < x0[j]) & " in text_of(shown(lazy))
    assert " < " in text_of(shown(lazy.explain()).find("table"))

"""Exported programs are ATen alone, keep dynamic sizes and structure, and run without lazyein."""

import subprocess
import sys

import pytest
import scipy.sparse.linalg
import torch
from torch.export import Dim

import lazyein as le
from lazyein.export import export
from tests.export.schemas import assert_matches_schemas
from tests.support.checks import assert_matches, cases, randn
from tests.support.functions import FUNCTIONS, clouds_and_columns
from tests.support.kernels import dense_gaussian, gaussian
from tests.support.nodes import NODES


def exported(function, sizes=(7, 5)):
    args, others = function.arguments(*sizes), function.arguments(sizes[0] + 2, sizes[1] + 1)
    pairs = zip(args, others, strict=True)
    dynamic = [{axis: Dim.DYNAMIC for axis in range(a.ndim) if a.shape[axis] != b.shape[axis]} for a, b in pairs]
    return export(function.lazy, args, tuple(dynamic))


def operators(program):
    return [node.target for node in program.graph.nodes if isinstance(node.target, torch._ops.OperatorBase)]


@cases("function", FUNCTIONS)
def test_program_matches_its_schemas_and_dense_torch_at_other_sizes(function):
    program = exported(function)
    assert_matches_schemas(program.graph_module)
    assert {operator.namespace for operator in operators(program)} == {"aten"}
    for sizes in (9, 9), (4, 30), (30, 3):
        args = function.arguments(*sizes)
        assert_matches(program.module()(*args), function.dense(*args))


@cases("build", {name: build for name, build in NODES.items() if name != "sparse"})
def test_every_node_exports(build):
    lazy, dense, _ = build()
    v = randn(dense.shape[1], 2)
    product, entries = export(lambda v: (lazy @ v, lazy.evaluate()), (v,)).module()(v)
    assert_matches(product, dense @ v)
    assert_matches(entries, dense)


def largest_value(program):
    values = [node.meta["val"] for node in program.graph.nodes if isinstance(node.meta.get("val"), torch.Tensor)]
    return max(getattr(getattr(value.numel(), "node", None), "hint", value.numel()) for value in values)


def test_a_toeplitz_product_stays_an_fft():
    program = exported(FUNCTIONS["toeplitz"], (500, 5))
    assert any("fft" in str(operator) for operator in operators(program))
    assert largest_value(program) < 5000


@pytest.mark.parametrize("name", ["chain", "kronecker", "band"])
def test_a_structured_product_never_forms_its_matrix(name):
    assert largest_value(exported(FUNCTIONS[name], (60, 50))) <= {"chain": 180, "kronecker": 6000, "band": 64}[name]


def test_named_sizes_a_module_and_a_jitted_function():
    class Model(torch.nn.Linear):
        def forward(self, x, y, v):
            return le.jit(lambda x, y: gaussian(x, y) @ v)(x, y) @ self.weight / y.shape[0]

    model, n, m = Model(2, 2).double(), Dim("n"), Dim("m")
    dynamic = {"x": {0: n}, "y": {0: m}, "v": {0: m}}
    x, y, v = clouds_and_columns(11, 3)
    for function in model, lambda x, y, v: model(x, y, v):
        program = export(function, clouds_and_columns(7, 5), dynamic)
        assert_matches(program.module()(x, y, v), dense_gaussian(x, y) @ v @ model.weight / 3)


def toeplitz_of(column, row):
    i, j = torch.arange(len(column))[:, None], torch.arange(len(row))
    return torch.where(i >= j, column[(i - j).clamp(min=0)], row[(j - i).clamp(min=0)])


def normed(differences):
    return torch.nn.functional.layer_norm(differences, (3,))[..., 0]


TWO_CLOUDS = {
    "toeplitz": (lambda x, y: le.toeplitz(x[:, 0], y[:, 0]) @ y, lambda x, y: toeplitz_of(x[:, 0], y[:, 0]) @ y),
    "triangle": (lambda x, y: gaussian(x, y).tril() @ y, lambda x, y: dense_gaussian(x, y).tril() @ y),
    "delta": (
        lambda x, y: le.ein(lambda i, j: x[i] @ y[j] + (i == j)) @ y,
        lambda x, y: (x @ y.T + torch.eye(len(x), len(y))) @ y,
    ),
    "variance": (
        lambda x, y: le.ein_arr(lambda i: (x[i, 0] * y[:, 0]).var()),
        lambda x, y: (x[:, :1] * y[:, 0]).var(1),
    ),
    "layer_norm": (lambda x, y: le.ein(lambda i, j: normed(x[i] - y[j])) @ y, lambda x, y: normed(x[:, None] - y) @ y),
}
TWO_SIZES = {0: Dim("n")}, {0: Dim("m")}


@cases("pair", TWO_CLOUDS)
def test_unbounded_sizes_stay_apart_when_the_examples_are_equal(pair, tmp_path):
    torch.export.save(export(pair[0], (randn(6, 3), randn(6, 3)), TWO_SIZES), tmp_path / "program.pt2")
    run = torch.export.load(tmp_path / "program.pt2").module()
    for n, m in (2, 3), (9, 4), (5, 5):
        x, y = randn(n, 3), randn(m, 3)
        assert_matches(run(x, y), pair[1](x, y))


def test_a_function_that_fixes_the_sizes_is_named():
    with pytest.raises(le.TraceError, match=r"cross.*dynamic sizes"):
        export(lambda x, y: le.ein_arr(lambda i, j: x[i].cross(x[i], 0) * y[j]), (randn(4, 3), randn(5, 3)), TWO_SIZES)


def test_an_index_out_of_range_still_raises():
    run = exported(FUNCTIONS["gather"]).module()
    with pytest.raises(RuntimeError, match="out of range"):
        run(randn(3, 3), torch.tensor([0, 3]))


def test_it_loads_in_a_process_without_lazyein(tmp_path):
    function = FUNCTIONS["product"]
    args = function.arguments(11, 13)
    torch.export.save(exported(function), tmp_path / "product.pt2")
    torch.save((args, function.dense(*args)), tmp_path / "data.pt")
    code = (
        "import sys, torch; sys.modules['lazyein'] = None; args, expected = torch.load('data.pt');"
        "torch.testing.assert_close(torch.export.load('product.pt2').module()(*args), expected)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


FOREIGN = le.lazify(scipy.sparse.linalg.aslinearoperator(randn(4, 4).numpy()))
REFUSED = {
    "scipy": (lambda a, v: FOREIGN @ v, type(FOREIGN).__name__),
    "solve": (lambda a, v: le.linalg.solve(gaussian(a, a), v), "FormulaLazyTensor"),
    "inverse": (lambda a, v: le.linalg.inv(gaussian(a, a)) @ v, "LazyTensor"),
    "lazy_result": (lambda a, v: gaussian(a, a), "evaluate"),
}


@cases("case", REFUSED)
def test_what_cannot_be_exported_is_named(case):
    function, name = case
    with pytest.raises(le.TraceError, match=name):
        export(function, (randn(4, 2), randn(4)))

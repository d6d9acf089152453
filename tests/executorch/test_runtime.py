"""Exported programs run on the ExecuTorch runtime. `make executorch` runs these tests, in an environment of its own."""

import math

import pytest
import torch

import lazyein as le
from lazyein.export import SymToTensorPass, export
from tests.export.schemas import assert_matches_schemas

exir = pytest.importorskip("executorch.exir")
runtime = pytest.importorskip("executorch.runtime")

# ExecuTorch plans its memory ahead, so every dynamic size needs a bound.
QUERIES, SAMPLES = torch.export.Dim("queries", max=256), torch.export.Dim("samples", max=512)


def on_executorch(program):
    """An ExportedProgram as a function that runs on the portable kernels, and returns a list of tensors."""
    lowered = exir.to_edge(program).to_executorch()
    loaded = runtime.Runtime.get().load_program(lowered.buffer)

    def run(*args):
        return [result.clone() for result in loaded.load_method("forward").execute(args)]

    return run


class Density(torch.nn.Module):
    """A Gaussian kernel density estimate."""

    def forward(self, queries, samples):
        squares = ((queries[:, None] - samples[None]) ** 2).sum(-1)
        return torch.exp(-0.5 * squares).sum(1) / samples.shape[0] / (2 * math.pi)


def test_density_estimate_divides_by_a_dynamic_size():
    examples = torch.randn(10, 2), torch.randn(20, 2)
    program = torch.export.export(Density(), examples, dynamic_shapes=({0: QUERIES}, {0: SAMPLES}))
    assert SymToTensorPass()(program.graph_module).modified
    assert_matches_schemas(program.graph_module)
    run = on_executorch(program)
    for n, m in [(3, 7), (200, 500)]:
        queries, samples = torch.randn(n, 2), torch.randn(m, 2)
        normals = torch.distributions.Normal(samples.double(), 1.0)
        expected = normals.log_prob(queries[:, None].double()).sum(-1).exp().mean(1)
        torch.testing.assert_close(run(queries, samples)[0], expected.float())


def test_lazy_density_estimate_runs_at_other_sizes():
    def density(queries, samples):
        K = le.ein(lambda i, j: torch.exp(-0.5 * ((queries[i] - samples[j]) ** 2).sum()))
        return K.sum(1).evaluate() / samples.shape[0] / (2 * math.pi)

    run = on_executorch(export(density, (torch.randn(10, 2), torch.randn(20, 2)), ({0: QUERIES}, {0: SAMPLES})))
    for n, m in [(3, 7), (200, 500)]:
        queries, samples = torch.randn(n, 2), torch.randn(m, 2)
        torch.testing.assert_close(run(queries, samples)[0], Density()(queries.double(), samples.double()).float())

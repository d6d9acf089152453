"""What a type checker sees of a lazy tensor."""

import ast
import inspect
import re
import subprocess
import sys
from pathlib import Path

import torch

import lazyein as le
from lazyein.dag import members

PRELUDE = """
import numpy as np
import torch
import lazyein as le

x = torch.randn(5, 3)
K = le.ein(lambda i, j: (x[i] - x[j]).norm())

class Own(le.LazyTensor):
    def _get_indices(self, *indices: torch.Tensor) -> torch.Tensor:
        return x[indices]
"""
TYPES = {
    "LazyTensor": [
        *["K", "le.lazify(x)", "K.mT", "K[1:, 0]", "K[torch.arange(2)]", "K.reshape(5, 1, 5)", "K.sum(0)", "K.exp()"],
        *["K @ K", "2 * K + le.eye(5)", "x - K", "K < 1", "-K", "K.clamp(max=1).double()", "K.max(K)", "K.cache()"],
        *["K.to('cpu')", "K.real", "le.diag(x).softmax(-1)", "Own().T", "le.linalg.inv(K)"],
    ],
    "Tensor": ["K @ x", "x.T @ K", "K @ np.ones(5)", "K.evaluate()", "K.max()", "K.topk(2).values", "K.min(0).indices"],
    "Size": ["K.shape", "K.size()"],
    "int": ["K.size(0)"],
    "Plan": ["K.explain()"],
}
MISTAKES = {
    "K.sum('rows')": "arg-type",
    "K.transpose(0)": "call-arg",
    "K.exp(2)": "call-arg",
    "K.topk(2, biggest=True)": "call-arg",
    "K + 'one'": "arg-type",
    "K.max('rows')": "call-overload",
    "K.cumsum(0)": "attr-defined",
}


def test_mypy_knows_the_results_and_finds_the_mistakes(tmp_path):
    expected = {f"reveal_type({code})": kind for kind, codes in TYPES.items() for code in codes} | MISTAKES
    lines = [*PRELUDE.splitlines(), *expected]
    (program := tmp_path / "program.py").write_text("\n".join(lines))
    # With the project's own settings, it finds torch in the cache that `make lint` left.
    command = [sys.executable, "-m", "mypy", program]
    report = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parent.parent).stdout
    found = re.findall(
        r'^.*program\.py:(\d+): (?:note: Revealed type is "(?:\w+\.)*(.+)"|error: .*\[(.+)\])$', report, re.M
    )
    assert {lines[int(line) - 1]: kind or mistake for line, kind, mistake in found} == expected, report


def test_declared_members_are_those_that_exist():
    (body,) = (node for node in ast.parse(inspect.getsource(members)).body if getattr(node, "name", "") == "Members")
    (guarded,) = (node.body for node in body.body if isinstance(node, ast.If))
    targets = (node for statement in guarded for node in ast.walk(statement))
    declared = {node.id for node in targets if isinstance(getattr(node, "ctx", None), ast.Store)} | {"frexp"}
    lazy = le.eye(2, dtype=torch.complex64)
    assert declared == {name for name in set(dir(torch.Tensor)) - set(dir(lazy)) if hasattr(lazy, name)}

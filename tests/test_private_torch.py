"""Torch's private interfaces are named in one module, so that a release which moves one needs one edit."""

import ast
import re
from pathlib import Path

import pytest
import torch

import lazyein

HOME = Path(lazyein.__file__).with_name("_torch.py")
TREES = {path: ast.parse(path.read_text()) for path in HOME.parent.rglob("*.py") if path != HOME}
# Of named tuples, the standard library, llvmlite and linear_operator.
OTHER_LIBRARIES = {"_replace", "_asdict", "_fields", "_getframe", "_lru_cache_wrapper", "_dispose", "_args", "_kwargs"}


def is_private(name):
    return re.match("_[a-zA-Z]", name) is not None


def defined_in(tree):
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                yield name
            case ast.Attribute(attr=name, ctx=ast.Store()):
                yield name


TORCHS = set(filter(is_private, [*dir(torch), *dir(torch.Tensor), *vars(torch.nn.Module()), "_schema"]))
NOT_TORCHS = OTHER_LIBRARIES.union(*map(defined_in, TREES.values())) - TORCHS


def is_private_use(node):
    match node:
        case ast.Import(names=names):
            return any(re.match(r"torch\b.*\._", alias.name) for alias in names)
        case ast.ImportFrom(module=str(module), names=names):
            return any(re.match(r"torch\b.*\._", f"{module}.{alias.name}") for alias in names)
        case ast.Attribute(value=owner, attr=name) if is_private(name):
            return ast.unparse(owner) not in ("self", "cls", "super()") and name not in NOT_TORCHS
        case ast.Constant(value=str(text)):
            return text in TORCHS or text.startswith("torch._")
    return False


def test_private_interfaces_are_named_in_one_module():
    uses = [f"{path}:{node.lineno}" for path, tree in TREES.items() for node in ast.walk(tree) if is_private_use(node)]
    assert not uses, "name these in lazyein/_torch.py, and import them from there"


@pytest.mark.parametrize(
    "code",
    [
        "import torch._dynamo",
        "from torch.utils import _pytree",
        "from torch._subclasses import FakeTensor",
        "torch._C.TensorBase",
        "forward_ad._current_level",
        "self.tensor._version",
        "x._base",
        "operator._schema",
        "x._indices()",
        "getattr(module, '_parameters')",
        "import_module('torch._dynamo')",
    ],
)
def test_each_spelling_is_noticed(code):
    assert any(map(is_private_use, ast.walk(ast.parse(code))))

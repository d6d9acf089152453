"""The public names and signatures, which every later release keeps. An addition goes into interface.txt on purpose."""

import importlib
import inspect
import re
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import lazyein as le
from lazyein.dag.members import Members

MODULES = ["", ".linalg", ".lazy", ".testing", ".shapes", ".export", ".gp"]
HOOKS = [
    *["_size", "_get_indices", "_getitem", "_matmul", "_t_matmul", "_transpose_nonbatch", "_expand_batch"],
    *["_permute_batch", "_quad_form_derivative"],
]


def signature_of(function):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(parameters))


def members_of(kind, prefix):
    inherited = vars(Members) if kind is le.LazyTensor else {}
    for name, member in sorted((inherited | vars(kind)).items()):
        if not name.startswith("_") or (kind is le.LazyTensor and name in HOOKS) or name == "__init__":
            is_own = inspect.isfunction(member) and member.__qualname__.rpartition(".")[0] in (kind.__name__, "")
            yield f"{prefix}.{name}{signature_of(member) if is_own else ''}"


def interface():
    for suffix in MODULES:
        module = importlib.import_module(f"lazyein{suffix}")
        for name in sorted(module.__all__):
            value, label = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(value):
                bases = [base.__name__ for base in value.__bases__] if issubclass(value, Exception) else []
                yield f"{label}: {', '.join(bases) or 'class'}"
                if value is not le.LazyTensor or not suffix:
                    yield from (line for line in members_of(value, label) if not line.startswith("lazyein.Plan.__"))
            else:
                yield label + (signature_of(value) if callable(value) else "")


def without_optional_keywords(line):
    return re.sub(r", \*(, \w+=[^,)]+)+", "", line)


def test_public_names_and_signatures_are_as_released():
    """A signature that has gained optional keywords stands in the file twice: as it was, and then as it is."""
    lines = (Path(__file__).parent / "interface.txt").read_text().splitlines()
    current = [line for line, after in pairwise([*lines, ""]) if line != without_optional_keywords(after)]
    assert list(interface()) == current


def test_importing_loads_nothing_optional_or_slow():
    code = "import sys, lazyein; print(*sys.modules)"
    loaded = set(subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.split())
    assert "lazyein.lazy" in loaded
    assert not loaded & {"sympy", "torch._dynamo", "triton", "gpytorch", "linear_operator", "scipy", "lazyein.linalg"}

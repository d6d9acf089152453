"""The code in the README, the docs and the notebooks runs, and so does the demo."""

import json
import re
from pathlib import Path

import pytest

import lazyein.__main__ as demo

ROOT = Path(__file__).parent.parent


def code_of(path):
    text = path.read_text()
    if path.suffix == ".ipynb":
        return ["".join(cell["source"]) for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"]
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


PAGES = [path for pattern in ("README.md", "docs/*.md", "notebooks/*.ipynb") for path in sorted(ROOT.glob(pattern))]


@pytest.mark.parametrize("path", [path for path in PAGES if code_of(path)], ids=lambda path: path.name)
def test_examples_run(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    for code in code_of(path):
        exec(compile(code, path.name, "exec"), names)
    assert names["le"].__name__ == "lazyein"


def test_demo_reports_a_fused_and_accurate_product(capsys, monkeypatch):
    monkeypatch.setattr(demo, "POINTS", 3000)
    demo.main()
    output = capsys.readouterr().out
    assert "fused" in output
    assert "36 MB" in output
    assert float(output.split()[-1]) < 1e-6

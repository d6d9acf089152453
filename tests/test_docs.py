"""The code in the README, the docs and the notebooks runs, their links resolve, and the demo runs."""

import re
import sys
import textwrap
from pathlib import Path
from types import ModuleType

import nbclient
import nbformat
import pytest

import lazyein.__main__ as demo

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
QUICK = ("tour", "galaxy")  # The other notebooks run in `make test-all`.
# Examples on a million points run at a smaller size, at which they take the same algorithms.
SMALLER = {"README": ("1_000_000", "50_000"), "galaxy": ("1_000_000, 400", "100_000, 120")}
# Run after a notebook's last cell, so that its story stays true.
CLAIMS = {
    "tour": """
        assert (T @ solution - b).norm() < 2e-4 * b.norm()
        assert torch.cdist(cloud, target).amin(1).median() < 0.02
    """,
    "transport-and-neighbours": """
        dense = torch.exp((f[:, None] + g - torch.cdist(x.double(), y.double()) ** 2) / epsilon) / n**2
        assert (dense.sum(0) - 1 / n).abs().sum() + (dense.sum(1) - 1 / n).abs().sum() < 0.02
        assert (guesses == labels).float().mean() > 0.98
    """,
    "galaxy": """
        few = probes[::97].detach().double().requires_grad_()
        nearby = torch.cdist(stars[::997].double(), stars.double())
        torch.testing.assert_close(reach[::997], nearby.kthvalue(17).values.float())
        assert abs(image.sum() * (ticks[1] - ticks[0]) ** 2 / (stars[:, :2].abs().amax(1) < 1.2).sum() - 1) < 0.02
        dense = -(torch.cdist(few, stars.double()).square() + 0.01**2).rsqrt().mean(1)
        assert (potential[::97] - dense).norm() < 1e-4 * dense.norm()
        assert (slope[::97] - torch.autograd.grad(dense.sum(), few)[0]).norm() < 1e-3 * slope[::97].norm()
    """,
    "structured-model": """
        before, halfway, after = (F.mse_loss(signal, clean) for signal in stages.values())
        assert after < halfway / 3 < before / 9
    """,
}
# The same for the examples of a page.
PAGE_CLAIMS = {
    "recipes": """
        dense = torch.cdist(queries[:50].double(), points.double())
        torch.testing.assert_close(distances[:50], dense.topk(10, largest=False).values.float())
        assert torch.equal(edges[:, 0].bincount(minlength=len(points)), degrees)
        assert forces.sum(0).norm() < 1e-3 * forces.norm()
        assert abs(log_density[(queries - 0.5).abs().amax(1) < 0.3].exp().mean() - 1) < 0.05
        assert (destinations.mean(0) - targets.mean(0)).norm() < 2e-3
        torch.testing.assert_close(attended[:, 200], v[:, 200])
        torch.testing.assert_close(loss, F.cross_entropy(logits.evaluate(), labels), atol=0.02, rtol=0)
        assert (interpolated - torch.sin(4 * queries).prod(1)).abs().mean() < 0.02
        torch.testing.assert_close(logdet, torch.logdet(K.evaluate()), rtol=0.01, atol=0)
    """,
}


def code_of(path):
    return re.findall(r"```python\n(.*?)```", path.read_text(encoding="utf-8"), re.DOTALL)


def shrunk(path, code):
    return code.replace(*SMALLER[path.stem]) if path.stem in SMALLER else code


def prose_of(path):
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".ipynb":
        text = "\n".join(cell.source for cell in nbformat.reads(text, 4).cells if cell.cell_type == "markdown")
    return re.sub(r"```.*?```", "", text, flags=re.DOTALL)


def anchors_of(path):
    headings = re.findall(r"^#+ (.*)", prose_of(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(path):
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose_of(path))):
        name, _, anchor = link.partition("#")
        target = path.parent / (name or path.name)
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            yield link


def outputs_of(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def shows_a_plot(notebook):
    return any("image/png" in output.get("data", ()) for output in outputs_of(notebook))


@pytest.mark.parametrize("path", [path for path in PAGES if code_of(path)], ids=lambda path: path.name)
def test_examples_run(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "example", module := ModuleType("example"))  # torch.compile imports it
    names = vars(module)
    for code in code_of(path):
        exec(compile(shrunk(path, code), path.name, "exec"), names)
    exec(textwrap.dedent(PAGE_CLAIMS.get(path.stem, "")), names)
    assert names["le"].__name__ == "lazyein"


@pytest.mark.parametrize(
    "path",
    [path if path.stem in QUICK else pytest.param(path, marks=pytest.mark.thorough) for path in NOTEBOOKS],
    ids=lambda path: path.name,
)
def test_notebook_runs_and_plots(path, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, as_version=4)
    for cell in notebook.cells:
        cell.source = shrunk(path, cell.source)
    notebook.cells.append(nbformat.v4.new_code_cell(textwrap.dedent(CLAIMS.get(path.stem, ""))))
    assert shows_a_plot(nbclient.execute(notebook, cwd=tmp_path, kernel_name="python3"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.name)
def test_notebook_is_stored_with_its_plots_and_no_warnings(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    assert shows_a_plot(notebook)
    assert not [output for output in outputs_of(notebook) if output.get("name") == "stderr" or "traceback" in output]


@pytest.mark.parametrize("path", PAGES + NOTEBOOKS, ids=lambda path: path.name)
def test_relative_links_resolve(path):
    assert not list(broken_links(path))


def test_demo_shows_each_algorithm_and_its_accuracy(capsys, monkeypatch):
    monkeypatch.setattr(demo, "POINTS", 50_000)
    demo.main()
    size, *uses = capsys.readouterr().out.split("\n\n")
    assert "10 GB" in size
    for use, word, bound in zip(uses, ("skipped", "skipped", "grids"), (1e-6, 1e-6, 1e-4), strict=True):
        assert word in use
        assert float(use.split()[-1]) < bound

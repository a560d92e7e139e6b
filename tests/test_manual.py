import re
import subprocess
import sys
import types
from pathlib import Path

import jax
import numpy as np
import pytest

from tests.helpers import fetched

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def run(code, monkeypatch):
    # A real module, because dataclasses look their own up by name.
    module = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", module)
    exec(code, vars(module))
    return module


@pytest.mark.wide
@pytest.mark.parametrize("index", [0, 1])
def test_the_readmes_examples_give_gradients(index, monkeypatch):
    for gradient in jax.tree.leaves(run(examples(PAGES[0])[index], monkeypatch).grads):
        assert np.isfinite(gradient).all()
        assert np.abs(gradient).max() > 0


@pytest.mark.wide
@pytest.mark.parametrize("page", [p for p in PAGES[1:] if examples(p)], ids=lambda p: p.name)
def test_the_examples_own_assertions_hold(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(examples(page))
    assert "assert " in code
    run(code, monkeypatch)


@pytest.mark.parametrize("page", [PAGES[0], ROOT / "CONTRIBUTING.md"], ids=lambda p: p.name)
def test_links_from_outside_the_manual_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        if target.is_dir():
            continue
        headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
        slugs = (re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)
        assert anchor in ["", *slugs]


@pytest.mark.installed
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda p: p.stem)
def test_a_notebook_runs_on_the_wheel(path, installed, shared, tmp_path, monkeypatch):
    import nbformat
    from nbclient import NotebookClient

    from cvljax.nn import TextTransformer, VisionTransformer

    if "SLAKE" in path.read_text("utf-8"):
        monkeypatch.setenv("SLAKE", str(shared("data/slake").resolve()))
        for kind in (TextTransformer, VisionTransformer):
            fetched(kind)
    monkeypatch.setenv("PYTHONPATH", str(installed))
    notebook = nbformat.read(path, as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(uses(installed)))
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) >= 2


@pytest.mark.installed
@pytest.mark.parametrize("page", [p for p in PAGES if examples(p)], ids=lambda p: p.name)
def test_the_examples_run_on_the_wheel(page, installed, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(installed))
    (tmp_path / "example.py").write_text("\n".join([*examples(page), uses(installed)]), "utf-8")
    subprocess.run([sys.executable, "example.py"], cwd=tmp_path, check=True)


def uses(folder):
    return f"import cvljax; assert cvljax.__file__.startswith({str(folder)!r})"


def test_the_manual_shows_the_blip_example_as_it_is():
    code = (ROOT / "examples" / "blip.py").read_text("utf-8").split("\n\n", 1)[1]
    assert code in (ROOT / "docs" / "audit.md").read_text("utf-8")

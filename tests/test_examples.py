"""The README, the docs, the notebooks and the demo all run."""

import os
import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

ROOT = Path(__file__).parent.parent
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [page for page in sorted(ROOT.glob("docs/*.md")) if PYTHON_BLOCK.search(page.read_text())]


def run(*arguments, folder):
    command = [sys.executable, "-W", "error::UserWarning", *arguments]
    result = subprocess.run(
        command,
        cwd=folder,
        env=os.environ | {"JAXGP_CACHE": "1", "XDG_CACHE_HOME": str(folder.parent)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.docs
@pytest.mark.every_case
@pytest.mark.parametrize(
    "page",
    [ROOT / "README.md", *PAGES],
    ids=lambda p: p.name,
)
def test_page(page, tmp_path):
    run("-c", "\n".join(PYTHON_BLOCK.findall(page.read_text())), folder=tmp_path)


@pytest.mark.docs
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda p: p.stem)
def test_notebook(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    stored = str(notebook).count("'image/png'")
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    assert str(notebook).count("'image/png'") == stored > 0


@pytest.mark.docs
def test_demo(tmp_path):
    output = run("-m", "jaxgp", "--stride", "3", folder=tmp_path)
    _, _, rmse, _, coverage = re.search(r"^all .*", output, re.MULTILINE)[0].split()
    assert float(rmse) < 30  # the elevations' own standard deviation is 162 m
    assert 0.9 < float(coverage) < 0.99
    assert (tmp_path / "jaxgp-demo.png").read_bytes().startswith(b"\x89PNG")

"""The notebooks run, and store their outputs. `python scripts/notebooks.py` stores them afresh."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[3] / "notebooks_bindings" / "notebooks").glob("*.ipynb"))
WITH_A_MODEL = NOTEBOOKS[-1]  # the others need no torch, and each has a plot


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def kinds_shown(notebook):
    """For each cell, the kinds of its outputs. Their digits may differ from machine to machine."""
    return [
        {output.output_type for output in cell.outputs if output.get("name") != "stderr"}
        for cell in code_cells(notebook)
    ]


def test_there_are_five():
    assert len(NOTEBOOKS) == 5


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_stores_one_run_from_top_to_bottom(path):
    code = code_cells(nbformat.read(path, as_version=4))
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1))
    outputs = [output for cell in code for output in cell.outputs]
    assert outputs
    plots = ["<img" in output.get("data", {}).get("text/html", "") for output in outputs]
    assert path == WITH_A_MODEL or any(plots)


@pytest.mark.parametrize(
    "path",
    [*NOTEBOOKS[:-1], pytest.param(WITH_A_MODEL, marks=pytest.mark.network)],
    ids=lambda path: path.stem,
)
def test_a_notebook_runs_and_shows_what_it_stores(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    stored = kinds_shown(notebook)
    hidden = "fla" if path == WITH_A_MODEL else "torch"
    hide = nbformat.v4.new_code_cell(f"import sys; sys.modules[{hidden!r}] = None")
    notebook.cells.insert(0, hide)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    assert kinds_shown(notebook)[1:] == stored

    # Importing transformers brings a TqdmWarning where ipywidgets is not installed.
    texts = [output.get("text", "") for cell in code_cells(notebook) for output in cell.outputs]
    assert not any("Warning" in text.replace("TqdmWarning", "") for text in texts)

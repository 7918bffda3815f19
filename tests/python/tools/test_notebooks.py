from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[3] / "notebooks_bindings" / "notebooks").glob("*.ipynb"))


def test_there_are_five():
    assert len(NOTEBOOKS) == 5


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_is_stored_bare_and_runs(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs or cell.execution_count for cell in code)

    runs_a_model = path == NOTEBOOKS[-1]  # the others need no torch, and each has a plot
    hidden = "fla" if runs_a_model else "torch"
    hide = nbformat.v4.new_code_cell(f"import sys; sys.modules[{hidden!r}] = None")
    notebook.cells.insert(0, hide)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in code for output in cell.outputs]
    plots = ["<img" in output.get("data", {}).get("text/html", "") for output in outputs]
    assert runs_a_model or any(plots)
    # Importing transformers brings a TqdmWarning where ipywidgets is not installed.
    texts = [output.get("text", "").replace("TqdmWarning", "") for output in outputs]
    assert not any("Warning" in text for text in texts)

"""Runs notebooks and stores their outputs in them, so that they can be read without running them.

python scripts/notebooks.py [NUMBER...]     all of them by default
"""

import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

FOLDER = Path(__file__).parents[1] / "notebooks_bindings" / "notebooks"


def refresh(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    kept = notebook.metadata.copy()
    with tempfile.TemporaryDirectory() as folder:
        resources = {"metadata": {"path": folder}}
        client = NotebookClient(
            notebook, record_timing=False, coalesce_streams=True, resources=resources
        )
        client.execute()
    notebook.metadata = kept  # a run adds this machine's versions
    for cell in notebook.cells:
        if cell.cell_type == "code":  # stderr has the progress bars
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for number in sys.argv[1:] or ["*"]:
        paths = sorted(FOLDER.glob(f"{number}_*.ipynb"))
        if not paths:
            sys.exit(f"NUMBER: got {number!r}, wanted that of a notebook in {FOLDER}")
        for path in paths:
            print(path.name, flush=True)
            refresh(path)

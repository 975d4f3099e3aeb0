"""Every notebook runs. INSTRLENS_SMALL makes each use a small model and few examples."""

from itertools import pairwise
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

WIDGET = "application/vnd.jupyter.widget-view+json"
NOTEBOOKS = sorted((Path(__file__).parents[1] / "examples").glob("*.ipynb"))


@pytest.mark.real
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs(path, tmp_path, monkeypatch):
    for name, value in {
        "INSTRLENS_SMALL": "1",
        "INSTRLENS_CACHE": str(tmp_path),
        "OMP_NUM_THREADS": "1",
    }.items():
        monkeypatch.setenv(name, value)
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(
        notebook, timeout=900, kernel_name="python3", resources={"metadata": {"path": tmp_path}}
    ).execute()
    assert any(
        "application/vnd.plotly.v1+json" in out.get("data", {})
        for cell in notebook.cells
        for out in cell.get("outputs", ())
    )
    if path.stem == "tutorial":
        # With no kernel a widget shows nothing, so each must have its still view after it.
        outputs = [out.get("data", {}) for cell in notebook.cells for out in cell.get("outputs", ())]
        after_widgets = [after for data, after in pairwise([*outputs, {}]) if WIDGET in data]
        assert after_widgets and all("instrlens-still" in data.get("text/html", "") for data in after_widgets)
        assert not any("<progress" in data.get("text/html", "") for data in outputs)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_committed_notebook_is_small_and_has_been_run(path):
    assert path.stat().st_size < 200_000, "python docs/notebooks.py saves it small"
    assert all(cell.execution_count for cell in nbformat.read(path, 4).cells if cell.cell_type == "code")

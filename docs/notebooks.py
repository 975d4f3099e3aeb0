"""Run notebooks, and save them small: each figure as one PNG, with no progress bars and no live widgets."""

import base64
import io
import sys
from pathlib import Path

import nbformat
import plotly.io
from nbclient import NotebookClient
from PIL import Image

PLOTLY, WIDGET = "application/vnd.plotly.v1+json", "application/vnd.jupyter.widget-view+json"


def small_png(figure: dict) -> str:
    """A palette is enough for a chart, and takes a third of the bytes."""
    drawn = plotly.io.to_image(figure, format="png", width=figure["layout"].get("width", 860))
    saved, image = io.BytesIO(), Image.open(io.BytesIO(drawn)).convert("RGB")
    image.quantize(256, dither=Image.Dither.NONE).save(saved, "png", optimize=True)
    return base64.b64encode(saved.getvalue()).decode()


def shrink(notebook: nbformat.NotebookNode) -> None:
    notebook.metadata.pop("widgets", None)
    for cell in notebook.cells:
        if cell.cell_type != "code":
            continue
        cell.outputs = [
            out for out in cell.outputs if out.get("data") != {} and WIDGET not in out.get("data", {})
        ]
        for out in cell.outputs:
            if PLOTLY in out.get("data", {}):
                figure = {key: out.data[PLOTLY][key] for key in ("data", "layout")}
                out.data = nbformat.from_dict({"image/png": small_png(figure)})


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:]):
        notebook, folder = nbformat.read(path, as_version=4), Path("out")
        folder.mkdir(exist_ok=True)
        NotebookClient(notebook, record_timing=False, resources={"metadata": {"path": folder}}).execute()
        shrink(notebook)
        nbformat.write(notebook, path)

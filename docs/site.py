"""MkDocs hooks. The README becomes the site's first page, the tutorial its second, and the examples its downloads."""

from pathlib import Path
from typing import Any

import nbformat
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
LINKS = {
    "](docs/": "](",
    "](../docs/": "](",
    "](../examples/": "](examples/",
    "](examples/tutorial.ipynb)": "](tutorial.md)",
}


def as_markdown(path: Path) -> str:
    """A notebook with its saved outputs."""
    parts = []
    for cell in nbformat.read(path, as_version=4).cells:
        parts.append(cell.source if cell.cell_type == "markdown" else f"```python\n{cell.source}\n```")
        for output in cell.get("outputs", ()):
            data = output.get("data", {"text/plain": output.get("text")})
            if "image/png" in data:
                parts.append(f"![The figure of the code above](data:image/png;base64,{data['image/png']})")
            else:
                parts.append(data.get("text/html") or f"```text\n{data['text/plain']}\n```")
    return "\n\n".join([*parts, f"To run this page, download [{path.name}](./examples/{path.name})."])


def on_files(files: Files, config: Any) -> Files:
    files.append(File.generated(config, "index.md", abs_src_path=str(ROOT / "README.md")))
    files.append(File.generated(config, "CHANGELOG.md", abs_src_path=str(ROOT / "CHANGELOG.md")))
    files.append(File.generated(config, "tutorial.md", content=as_markdown(ROOT / "examples/tutorial.ipynb")))
    for path in (ROOT / "examples").glob("[!.]*.*"):
        files.append(File.generated(config, f"examples/{path.name}", abs_src_path=str(path)))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Links are written for the repository, where the pages lie one folder down."""
    for written, here in LINKS.items():
        markdown = markdown.replace(written, here)
    return markdown

"""Gather the site's pages for Zensical: the README first, the tutorial second, and the examples as downloads."""

import shutil
from pathlib import Path

import nbformat

ROOT = Path(__file__).parents[1]
PAGES = ROOT / "build" / "pages"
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


def with_site_links(markdown: str) -> str:
    """Links are written for the repository, where the pages lie one folder down."""
    for written, here in LINKS.items():
        markdown = markdown.replace(written, here)
    return markdown


if __name__ == "__main__":
    shutil.rmtree(PAGES, ignore_errors=True)
    shutil.copytree(ROOT / "docs" / "images", PAGES / "images")
    shutil.copytree(ROOT / "examples", PAGES / "examples", ignore=shutil.ignore_patterns(".*", "__pycache__"))
    pages = {path.name: path.read_text("utf-8") for path in [*ROOT.glob("docs/*.md"), ROOT / "CHANGELOG.md"]}
    pages["index.md"] = (ROOT / "README.md").read_text("utf-8")
    pages["tutorial.md"] = as_markdown(ROOT / "examples" / "tutorial.ipynb")
    for name, markdown in pages.items():
        (PAGES / name).write_text(with_site_links(markdown), "utf-8")

"""MkDocs hooks. The README becomes the site's first page, and the examples its downloads."""

from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]


def on_files(files: Files, config: Any) -> Files:
    files.append(File.generated(config, "index.md", abs_src_path=str(ROOT / "README.md")))
    for path in (ROOT / "examples").glob("[!.]*.*"):
        files.append(File.generated(config, f"examples/{path.name}", abs_src_path=str(path)))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Links are written for the repository, where the pages lie one folder down."""
    return markdown.replace("](docs/", "](").replace("](../examples/", "](examples/")

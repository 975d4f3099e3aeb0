"""A built-in method as plain values, which name it in files, results and checkpoints."""

from dataclasses import asdict, fields
from typing import Any

from instrlens.prompts import Passage
from instrlens.results import to_saved

Recipe = list[dict[str, Any]]
"""Each part of a sum, with its "class" and its fields. A gate comes last, and is around all the others."""


def to_recipe(method: Any) -> Recipe | None:
    """Plain values that rebuild a method. None if it includes a user's own class, whose code we can't record."""
    parts = [] if method is None else method._recipe_parts()
    if not all(type(part).__module__.startswith("instrlens.") for part in parts):
        return None
    return [{"class": type(part).__name__} | _values(part) for part in parts]


def _values(part: Any) -> dict[str, Any]:
    """A gate's method is listed apart, and a table's report, wordings and kinds of layer only if it has them."""
    names = [item.name for item in fields(part) if item.name not in ("method", "report")]
    listed = [name for name in names if name not in ("layer_kinds", "wordings") or getattr(part, name)]
    values = {name: _plain(getattr(part, name)) for name in listed}
    report = getattr(part, "report", None)
    return values if report is None else values | {"report": to_saved(report)}


def _plain(value: Any) -> Any:
    if isinstance(value, Passage):
        return {name: _plain(item) for name, item in asdict(value).items()}
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value

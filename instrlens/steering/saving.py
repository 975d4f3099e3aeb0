"""A built-in method as plain values, which name it in results and checkpoints, and as a file with a checksum."""

import hashlib
import json
import os
from dataclasses import asdict, fields
from typing import Any

import safetensors.torch
import torch

from instrlens.errors import InputError
from instrlens.prompts import Passage
from instrlens.results import to_saved, write_atomic

METHOD = "instrlens.method"
LATENT = "instrlens.latent"  # The format of a latent method alone.
# The last is written. Version 1 has no checksum, and its tables have no instruction. Before 3 they have no report,
# and before 4 no wordings.
VERSIONS = {METHOD: ("1", "2", "3", "4"), LATENT: ("1", "2")}
BLANK = "0" * 64  # Stands in the checksum's place while that is computed, over all of the file's bytes.
LONGEST_HEADER = 100_000_000  # In bytes. It is safetensors' own limit.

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


def save_method(method: Any, path: str | os.PathLike[str]) -> None:
    """What `Method.save` does."""
    recipe = to_recipe(method)
    if recipe is None:
        raise InputError(
            f"A file holds no code, so {method!r} couldn't be opened. Save a built-in method, or your own values."
        )
    if method._tensor_field == "vector":
        settings = {"strength": float(method.strength), "layer": recipe[0]["layer"], "model": method.model}
        tensors = {"vector": method.vector}
        header = {"format": LATENT, "method": type(method).__name__, "settings": json.dumps(settings)}
    else:
        keys = [part._tensor_field for part in method._recipe_parts()]
        tensors = {f"{at}.{key}": torch.tensor(recipe[at].pop(key)) for at, key in enumerate(keys) if key}
        header = {"format": METHOD, "parts": json.dumps(recipe)}
    version = VERSIONS[header["format"]][-1]
    data = safetensors.torch.save(tensors, header | {"format_version": version, "checksum": BLANK})
    write_atomic(path, _with_checksum(data, BLANK, hashlib.sha256(data).hexdigest()))


def _with_checksum(data: bytes, old: str, new: str) -> bytes:
    """A file's bytes, with another value for the checksum in its header."""
    return data.replace(f'"checksum":"{old}"'.encode(), f'"checksum":"{new}"'.encode(), 1)


def read_file(path: str | os.PathLike[str]) -> tuple[dict[str, str], dict[str, torch.Tensor] | None]:
    """A file's metadata, and its tensors if this version reads its format. Damage is a `ValueError` or a `KeyError`.

    The file is opened only once, since a save may replace it at any time.
    """
    with open(os.path.expanduser(path), "rb") as file:
        size = int.from_bytes(file.read(8), "little")
        if size > LONGEST_HEADER:
            raise ValueError("it is not a safetensors file")
        header = dict(json.loads(file.read(size))).get("__metadata__", {})
        versions = VERSIONS.get(header["format"], ())
        is_known = header["format_version"] in versions
        if not is_known and "checksum" not in header:
            return header, None
        file.seek(0)
        data = file.read()
    if header["format_version"] != "1" or "checksum" in header:
        checksum = header["checksum"]
        if hashlib.sha256(_with_checksum(data, checksum, BLANK)).hexdigest() != checksum:
            raise ValueError("it doesn't match its checksum, so it was damaged or edited after it was saved")
    return header, safetensors.torch.load(data) if is_known else None

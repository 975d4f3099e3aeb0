"""Methods as safetensors files."""

import hashlib
import json
import os
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from instrlens.errors import InputError
from instrlens.results import write_atomic
from instrlens.steering.latent import LatentMethod
from instrlens.steering.method import Method
from instrlens.steering.recipes import BUILT_IN, TENSOR_FIELDS, Recipe, from_recipe, to_recipe

METHOD, LATENT = "instrlens.method", "instrlens.latent"  # A latent method alone has the second.
VERSION = "2"  # Of both formats. Version 1 has no checksum, and its tables have no instruction.
BLANK = "0" * 64  # Stands in the checksum's place while that is computed, over all of the file's bytes.


def save_method(method: Method, path: str | os.PathLike[str]) -> None:
    """What `Method.save` does."""
    recipe = to_recipe(method)
    if recipe is None:
        raise InputError(
            f"A file holds no code, so {method!r} couldn't be opened. Save a built-in method, or your own values."
        )
    if isinstance(method, LatentMethod):
        settings = {"strength": float(method.strength), "layer": recipe[0]["layer"], "model": method.model}
        tensors = {"vector": method.vector}
        header = {"format": LATENT, "method": type(method).__name__, "settings": json.dumps(settings)}
    else:
        tensors = {name: torch.tensor(part.pop(key)) for name, part, key in _tensor_places(recipe)}
        header = {"format": METHOD, "parts": json.dumps(recipe)}
    data = safetensors.torch.save(tensors, header | {"format_version": VERSION, "checksum": BLANK})
    write_atomic(path, _with_checksum(data, BLANK, hashlib.sha256(data).hexdigest()))


def _with_checksum(data: bytes, old: str, new: str) -> bytes:
    """A file's bytes, with another value for the checksum in its header."""
    return data.replace(f'"checksum":"{old}"'.encode(), f'"checksum":"{new}"'.encode(), 1)


def _check_whole(path: str, checksum: str) -> None:
    data = _with_checksum(Path(path).read_bytes(), checksum, BLANK)
    if hashlib.sha256(data).hexdigest() != checksum:
        raise ValueError("it doesn't match its checksum, so it was damaged or edited after it was saved")


def load_method(path: str | os.PathLike[str]) -> Method:
    """Open a saved method.

    Args:
        path: A file written by a method's `save`.

    Returns:
        The method or sum of methods that was saved, with its class and settings.

    Raises:
        InputError: The file is missing, damaged, of another kind, or from a later version.

    Examples:
        >>> boost = il.load_method("rule.safetensors")
    """
    try:
        with safetensors.safe_open(os.path.expanduser(path), "pt") as file:
            header = file.metadata() or {}
            name, version = header["format"], header["format_version"]
            if version == VERSION or "checksum" in header:
                _check_whole(os.path.expanduser(path), header["checksum"])
            if name in (METHOD, LATENT) and version in ("1", VERSION):
                recipe = _read_recipe(header, {key: file.get_tensor(key) for key in file.keys()})  # noqa: SIM118
                if all(part["class"] in BUILT_IN for part in recipe):
                    return from_recipe(recipe)
    except (
        OSError,
        LookupError,
        TypeError,
        ValueError,
        RecursionError,
        safetensors.SafetensorError,
    ) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"Can't open {path} ({reason}). Give a file from a method's save().") from error
    raise InputError(f"{path} is {name} version {version}, which this version can't read. Upgrade instrlens.")


def _read_recipe(header: dict[str, str], tensors: dict[str, Tensor]) -> Recipe:
    if header["format"] == LATENT:
        settings = json.loads(header["settings"])
        values = {key: settings[key] for key in ("strength", "layer", "model")}
        return [{"class": header["method"], "vector": tensors["vector"], **values}]
    recipe = json.loads(header["parts"])
    for name, part, key in _tensor_places(recipe):
        part[key] = tensors[name]
    return recipe


def _tensor_places(recipe: Recipe) -> list[tuple[str, dict[str, object], str]]:
    """Each tensor's name in the file, such as "0.bias", with its part and field."""
    keys = [TENSOR_FIELDS.get(part["class"]) for part in recipe]
    return [(f"{at}.{key}", recipe[at], key) for at, key in enumerate(keys) if key]

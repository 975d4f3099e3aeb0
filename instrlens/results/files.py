"""Atomic writes, and strict JSON that carries NumPy arrays."""

import json
import os
import uuid
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

from instrlens.errors import InputError

_DTYPES = {"b": "bool", "i": "int64", "u": "int64", "f": "float64"}


def cache_folder() -> Path:
    """Where downloads and trained weights are kept."""
    return Path(os.environ.get("INSTRLENS_CACHE") or platformdirs.user_cache_dir("instrlens")).expanduser()


def check_writable(path: str | os.PathLike[str]) -> None:
    """Refuse a path that can't be written. Call it before a long run, so that the run isn't lost."""
    target = Path(path).expanduser().absolute()
    folder = next(parent for parent in target.parents if parent.exists())
    if target.is_dir():
        raise InputError(f"{path} is a folder. Give a file name.")
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"Can't write {path}: {folder} is not a writable folder. Choose another path.")


def write_atomic(path: str | os.PathLike[str], data: bytes) -> None:
    """Write all of `data` or leave the old file as it was. Missing folders are made."""
    check_writable(path)
    target = Path(path).expanduser().resolve()
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Can't write {path}: {error.strerror or error}. Choose another path.") from error


def write_json(path: str | os.PathLike[str], value: Any) -> None:
    """Write `value` atomically. NaN in an array becomes null; a non-finite scalar is refused."""
    write_atomic(path, (json.dumps(value, default=encode_array, allow_nan=False) + "\n").encode())


def read_json(path: str | os.PathLike[str]) -> Any:
    """Read what `write_json` wrote."""
    try:
        return json.loads(Path(path).expanduser().read_bytes(), object_hook=_decode)
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror or error}. Check the path.") from error
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is not a whole JSON file ({error}). Give a file from save().") from error


def encode_array(value: Any) -> Any:
    """A NumPy value in JSON's terms."""
    if isinstance(value, np.generic):
        return value.item()
    if not isinstance(value, np.ndarray):
        raise TypeError(f"{type(value).__name__} can't be saved as JSON")
    data = [None if item != item else item for item in value.ravel().tolist()]
    return {"dtype": _DTYPES[value.dtype.kind], "shape": value.shape, "data": data}


def _decode(value: dict[str, Any]) -> Any:
    if value.keys() == {"dtype", "shape", "data"} and value["dtype"] in _DTYPES.values():
        return np.array(value["data"], dtype=value["dtype"]).reshape(value["shape"])
    return value

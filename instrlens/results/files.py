"""Atomic writes, the marks of our files, and strict JSON that carries NumPy arrays."""

import errno
import json
import os
import re
import shutil
import stat
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

from instrlens.errors import InputError

_DTYPES = {"b": "bool", "i": "int64", "u": "int64", "f": "float64"}
PAGE = "page"
JUNIT = "junit"
# How a page and a JUnit file of ours begin, and how a JSON file and a safetensors file of ours name their format.
_PAGE = re.compile(rb'<!doctype html>.{0,80}<meta name="generator" content="instrlens">', re.DOTALL)
_JUNIT = re.compile(rb'<\?xml [^>]*>\s*<testsuites name="instrlens">')
_FORMAT = re.compile(rb'(?:\s*\{\s*|.{8}\{"__metadata__":.*?)"format":\s*"(instrlens\.\w+)"', re.DOTALL)


def cache_folder() -> Path:
    """Where downloads and trained weights are kept."""
    return Path(os.environ.get("INSTRLENS_CACHE") or platformdirs.user_cache_dir("instrlens")).expanduser()


def format_of(path: Path) -> str | None:
    """What instrlens saved at `path`: a format such as "instrlens.onset", `PAGE` or `JUNIT`; or else None."""
    with suppress(OSError), path.open("rb") as file:
        start = file.read(4096)
        # A safetensors file begins with the length of its header.
        if start[8:].startswith(b'{"__metadata__"'):
            start += file.read(min(int.from_bytes(start[:8], "little"), 2**27))
        if named := _FORMAT.match(start):
            return named[1].decode()
        if _PAGE.match(start):
            return PAGE
        if _JUNIT.match(start):
            return JUNIT
    return None


def check_writable(path: str | os.PathLike[str]) -> None:
    """Refuse a `path` that can't be written. Call it before a long run, so that the run isn't lost.

    Permissions don't show a read-only file system or a name that is too long, and mean little for root. So the
    path's missing parts are really made, in a scratch folder that is then removed.
    """
    target = _target(path)
    folder = next(parent for parent in target.parents if os.path.exists(parent))
    try:
        with tempfile.TemporaryDirectory(prefix=".", suffix=".partial", dir=folder) as scratch:
            trial = Path(scratch, target.relative_to(folder))
            trial.parent.mkdir(parents=True, exist_ok=True)
            trial.write_bytes(b"\n")
    except OSError as error:
        if error.errno in (errno.ENAMETOOLONG, errno.EINVAL):
            raise _unwritable(path, error.strerror) from error
        raise _unwritable(path, f"{folder} is not a writable folder ({error.strerror})") from error


def _target(path: str | os.PathLike[str]) -> Path:
    """The file that `path` leads to. If something is there, it must be a plain file that may be changed."""
    _check_path(path)
    target = Path(os.path.realpath(os.path.expanduser(path)))
    try:
        mode = target.stat().st_mode
        if stat.S_ISDIR(mode):
            raise InputError(f"{path} is a folder. Give a file name.")
        if not stat.S_ISREG(mode):
            raise _unwritable(path, "it is a device or a pipe, which a file would replace")
        os.close(os.open(target, os.O_WRONLY))
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        raise _unwritable(path, error.strerror) from error
    return target


def _check_path(path: object) -> None:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise InputError(f"path must name a file, not {path!r:.60}.")


def _unwritable(path: str | os.PathLike[str], cause: object) -> InputError:
    return InputError(f"Can't write {path}: {cause}. Choose another path.")


def write_atomic(path: str | os.PathLike[str], data: bytes, *, like: Path | None = None) -> None:
    """Write all of `data` or leave the old file as it was. Missing folders are made.

    The file gets the permissions of the one that it replaces, or of the file `like`, before it gets any data.
    """
    target = _target(path)
    old = like or target
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        is_new = not old.exists()
        mode = 0o666 if is_new else 0o600
        try:
            with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                if not is_new:
                    _copy_permissions(old, partial)
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise _unwritable(path, error.strerror or error) from error


def _copy_permissions(old: Path, new: Path) -> None:
    """Give the private file `new` the owner, group, mode and access list of `old`, as far as the system allows."""
    wanted = old.stat()
    own = new.stat()
    with suppress(OSError):  # If its group can't be the same, the file stays private.
        if own.st_gid != wanted.st_gid:
            os.chown(new, -1, wanted.st_gid)
        shutil.copystat(old, new)
        if own.st_uid != wanted.st_uid:
            os.chown(new, wanted.st_uid, -1)


def write_json(path: str | os.PathLike[str], value: Any) -> None:
    """Write `value` atomically. NaN in an array becomes null; a non-finite scalar is refused."""
    write_atomic(path, (json.dumps(value, default=encode_array, allow_nan=False) + "\n").encode())


def read_json(path: str | os.PathLike[str]) -> Any:
    """Read what `write_json` wrote."""
    _check_path(path)
    try:
        return json.loads(Path(os.path.expanduser(path)).read_bytes(), object_hook=_decode)
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror or error}. Check the path.") from error
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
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

"""Finished pieces of a long run: one file each, named by a digest of everything that affects it."""

import hashlib
import json
import os
import warnings
from pathlib import Path
from typing import Any

from instrlens.errors import InputError
from instrlens.results.files import check_writable, encode_array, read_json, write_json

HEADER = {"format": "instrlens.checkpoint", "format_version": 1}


def digest(value: Any) -> str:
    """A name for a JSON value, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=encode_array).encode()).hexdigest()


class Store:
    """A folder of values by key. Several processes may share one."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(os.path.expanduser(folder))
        check_writable(self.folder / "step.json")

    def put(self, key: str, value: Any) -> None:
        """Keep `value` whole or not at all."""
        write_json(self.folder / f"{key}.json", self._entry(key, value))

    def get(self, key: str) -> Any:
        """The value under `key`. One that is missing, or damaged in any way, is a `KeyError`."""
        if (path := self.folder / f"{key}.json").exists():
            try:
                saved = read_json(path)
                if digest(saved) == digest(self._entry(key, saved["value"])):
                    return saved["value"]
            except (KeyError, TypeError, ValueError, IndexError, InputError):
                pass
            warnings.warn(f"{path} is damaged, so its step is being done again.", stacklevel=2)
        raise KeyError(key)

    @staticmethod
    def _entry(key: str, value: Any) -> dict[str, Any]:
        return HEADER | {"value": value, "digest": digest([key, value])}

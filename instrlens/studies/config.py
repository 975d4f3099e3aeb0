"""A study's TOML file, as arguments for `run_study`."""

import inspect
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from instrlens import datasets, tasks
from instrlens.datasets import BUILT_IN
from instrlens.errors import InputError, check_choice, faults_in
from instrlens.scoring import Check
from instrlens.studies import inputs
from instrlens.studies.run import run_study
from instrlens.tables import as_path, check_depth, read_toml

_KEYS = [key for key in inspect.signature(run_study).parameters if key not in ("client", "progress")]
# Keys that an entry may have too.
_SHARED = ("name", "seed", "chat", "max_new_tokens", *inputs.LOAD_OPTIONS)


def read_config(path: Path) -> dict[str, Any]:
    """Its keys are the arguments' names. Paths in it start from the file's folder."""
    path = as_path(path)
    given = read_toml(path)
    folder = path.parent
    seed = given.get("seed", 0)
    with faults_in(path):
        check_depth("The file", given)
        for key in given:
            check_choice("A key", key, _KEYS)
        if "check" in given:
            given["check"] = _checks(given["check"], folder)
        if isinstance(given.get("tokens_of"), str):
            given["tokens_of"] = _model({"name": given["tokens_of"]}, folder)["name"]
        given["out"] = Path(os.path.realpath(_path(folder, "out", given.get("out", f"{path.stem}-results"))))
        given["models"] = _entries(given, "models", lambda entry: _model(entry, folder))
        given["datasets"] = _entries(given, "datasets", lambda entry: _dataset(entry, folder, seed))
        given["tasks"] = _entries(given, "tasks", lambda entry: _task(entry, folder, seed))
    return given


def _entries(given: Mapping[str, Any], key: str, make: Callable[[dict[str, Any]], Any]) -> Any:
    """A list of entries, or a table of them by label. An entry is a name, or a table that has one."""

    def one(entry: Any) -> Any:
        options = dict(entry) if isinstance(entry, dict) else {"name": entry}
        if not isinstance(options.get("name"), str):
            raise InputError(
                f'Each of {key} is a name or a table such as {{name = "..."}}, not {entry!r:.80}.'
            )
        if astray := [option for option in options if option in _KEYS and option not in _SHARED]:
            raise InputError(f"{astray[0]} is inside one of the {key}. Move it above the first [table].")
        return make(options)

    entries = given.get(key, [])
    if not isinstance(entries, dict):
        return [one(entry) for entry in (entries if isinstance(entries, list) else [entries])]
    if astray := [label for label in entries if label in _KEYS]:
        raise InputError(
            f"[{key}] maps labels to {key}, but has {astray[0]!r}. Write [[{key}]] for each entry of a list, "
            "and put the study's options above the first [table]."
        )
    return {label: one(entry) for label, entry in entries.items()}


def _path(folder: Path, what: str, name: Any) -> Path:
    if not isinstance(name, str) or not name.strip() or "\0" in name:
        raise InputError(f"{what} must be a path in quotes, not {name!r}.")
    return folder / os.path.expanduser(name)


def _model(options: dict[str, Any], folder: Path) -> dict[str, Any]:
    local = _path(folder, "A model", options["name"])
    if os.path.exists(local) or options["name"].startswith("."):
        return options | {"name": str(local.absolute())}
    return options


def _dataset(options: dict[str, Any], folder: Path, seed: Any) -> datasets.Dataset:
    name = options.pop("name")
    if "rule" in options or "requests" in options:
        return _rule(name, folder, **options)
    if name in BUILT_IN:
        return _call(name, BUILT_IN[name], **{"seed": seed} | options)
    if not (file := _path(folder, "A dataset", name)).suffix and not os.path.exists(file):
        check_choice("A dataset that is not a file", name, BUILT_IN)
    return _call(name, datasets.read, file, **options)


def _rule(
    name: str, folder: Path, rule: Any = None, requests: Any = None, against: Any = None, **others: Any
) -> datasets.Dataset:
    for option in others:
        check_choice(
            f"An option of the rule {name!r}", option, ("rule", "requests", "against", "column", "encoding")
        )
    read = datasets.read_requests(_path(folder, "A rule's requests", requests), **others)
    return datasets.from_rule(rule, read, against, name=name)


def _checks(given: Any, folder: Path) -> Any:
    """One check, or a table of them by dataset. Each is a string, or a table with a `judge` and a `trait`."""

    def one(entry: Any) -> Check:
        if is_judge(entry):
            return tasks.parse_check(entry["judge"], trait=entry.get("trait"), folder=folder)
        return tasks.parse_check(entry, folder=folder)

    def is_judge(entry: Any) -> bool:
        return isinstance(entry, dict) and entry.keys() in ({"judge"}, {"judge", "trait"})

    if isinstance(given, dict) and not is_judge(given):
        return {label: one(entry) for label, entry in given.items()}
    return one(given)


def _task(options: dict[str, Any], folder: Path, seed: Any) -> tasks.Task:
    limit = options.pop("max_new_tokens", None)
    if "path" in options:
        options["path"] = _path(folder, "A task's path", options["path"])
    task = tasks.get(options.pop("name"), **{"seed": seed} | options)
    return task if limit is None else replace(task, max_new_tokens=limit)


def _call(name: str, function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    known = list(inspect.signature(function).parameters)[len(args) :]
    for option in options:
        check_choice(f"An option of {name}", option, known)
    return function(*args, **options)

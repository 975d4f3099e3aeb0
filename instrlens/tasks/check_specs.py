"""A check from a string, as typed on a command line or in a study's file."""

import importlib
import importlib.util
import inspect
import json
import re
import sys
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

from instrlens import judges, tables
from instrlens.errors import InputError
from instrlens.tasks.constraints import ifeval_check

_JUDGES = ("classifier", "zero-shot", "chat", "openai")
_FORMS = (
    "A check is written 'FILE.py:FUNCTION', 'MODULE:FUNCTION', 'regex:PATTERN', 'max-words:N', 'ifeval:KIND', "
    "or as a judge, such as 'zero-shot' or 'chat:MODEL', with a trait."
)


class _Imported:
    """The function that "FILE.py:FUNCTION" or "MODULE:FUNCTION" names. A pickled copy imports it on first use."""

    def __init__(self, spec: str, folder: Path) -> None:
        self.__name__ = spec
        self.folder = folder

    def __call__(self, *arguments: Any) -> Any:
        return self.__wrapped__(*arguments)

    __getstate__ = judges.without_cached

    @cached_property
    def __wrapped__(self) -> Callable[..., Any]:
        """The function. Under this name, `inspect.signature` finds whether it asks for the messages."""
        where, _, name = self.__name__.rpartition(":")
        if not where or not name.isidentifier():
            raise InputError(_FORMS)
        function = getattr(import_code(where, self.folder), name, None)
        if not callable(function) or inspect.isclass(function):
            raise InputError(f"{where} has no function {name!r}. Name one that takes a reply's text.")
        return function


def parse_check(spec: str, *, trait: str | None = None, folder: tables.Location = ".") -> Callable[..., Any]:
    """The check that a string names. A Python file is run now, and no judge's weights are loaded yet.

    Args:
        spec: "FILE.py:FUNCTION", "MODULE:FUNCTION", "regex:PATTERN", "max-words:N", "ifeval:KIND" with any
            arguments after it as a JSON object, or a judge's string.
        trait: For a judge, the label or the yes-or-no question that it is asked.
        folder: Where a relative FILE is found from.

    Returns:
        A function from a reply's text to its verdict, which can be pickled. It takes the messages too if the
            function that it names does.

    Raises:
        InputError: The string has none of those forms or names nothing, or only one of a judge and a trait is given.
        ModelError: A classifier's configuration can't be loaded.
    """
    if not isinstance(spec, str):
        raise InputError(_FORMS)
    kind, _, rest = spec.partition(":")
    if kind in _JUDGES:
        if trait is None:
            raise InputError("A judge needs a trait to look for (in a command, --trait), such as 'anger'.")
        judge = judges.parse(spec)
        # It keeps the judge's name, since the string may hold a URL with a key.
        check = judge.check(trait)
        judge.probability([], trait)  # With no texts, a classifier only looks for the label.
        return check
    if trait is not None:
        raise InputError("A trait is for a judge, such as 'zero-shot' or 'chat:MODEL'. Leave it out.")
    if kind == "regex" and rest:
        try:
            return judges.named_check(spec, re.compile(rest).search)
        except re.error as error:
            raise InputError(f"{rest!r} is not a regular expression: {error}.") from error
    if kind == "max-words":
        if not rest.strip().isdecimal():
            raise InputError(f"{spec!r} needs a whole number, as in 'max-words:60'.")
        return judges.named_check(spec, _has_at_most, int(rest))
    if kind == "ifeval" and rest:
        return judges.named_check(spec, _ifeval(rest))
    imported = _Imported(spec, tables.as_path(folder).absolute())
    _ = imported.__wrapped__  # A string that names no function is refused now.
    return imported


def is_code(check: Callable[..., Any]) -> bool:
    """Whether a check from `parse_check` is the user's own function."""
    return isinstance(check, _Imported)


def _has_at_most(n_words: int, reply: str) -> bool:
    return len(reply.split()) <= n_words


def _ifeval(text: str) -> Callable[[str], bool]:
    kind, brace, rest = text.partition("{")
    try:
        arguments = json.loads(brace + rest or "{}")
    except ValueError as error:
        raise InputError(
            f"The check's arguments {brace + rest!r:.100} are not JSON ({error}). Write them as in "
            """'ifeval:keywords:existence{"keywords": ["cat"]}'."""
        ) from error
    if "kind" in arguments:
        raise InputError("The kind goes before the braces, as in 'ifeval:punctuation:no_comma'.")
    return ifeval_check(kind.strip(": "), **arguments)


def import_code(where: str, folder: Path) -> ModuleType:
    """The module of that name, or the .py file at that path."""
    file = folder / tables.as_path(where)
    if where.endswith(".py") and not file.is_file():
        raise InputError(f"The file {file} doesn't exist. Check the path.")
    try:
        return _run(file) if where.endswith(".py") else importlib.import_module(where)
    except Exception as error:  # The user's code can raise anything.
        advice = "Mend it." if where.endswith(".py") else _FORMS
        raise InputError(f"Importing {where} raised {type(error).__name__} ({error}). {advice}") from error


def _run(file: Path) -> ModuleType:
    """Run a file as a module. As a script can, it may import the files beside it."""
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))
    # Under its plain name, a file such as json.py would replace another module.
    spec = importlib.util.spec_from_file_location(f"instrlens_check_{file.stem}", file)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    spec.loader.exec_module(module)
    return module

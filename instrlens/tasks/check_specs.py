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
    "A check is written 'FILE.py:FUNCTION', 'MODULE:FUNCTION', 'regex:PATTERN', 'ifeval:KIND', or as a judge, "
    "such as 'zero-shot' or 'chat:MODEL', with a trait."
)


class ParsedCheck:
    """The check that a string names. A pickle holds the string, and the copy loads the function on first use.

    Attributes:
        spec: The string.
        trait: What a judge is asked about.
        folder: The absolute folder from which a relative file is found.
    """

    def __init__(self, spec: str, trait: str | None, folder: Path) -> None:
        self.spec = spec
        self.trait = trait
        self.folder = folder
        function = self._function
        # A judge's string may hold a URL with a key, which the judge's own name leaves out.
        self.__name__ = spec if trait is None else function.__name__

    def __call__(self, reply: str) -> Any:
        return self._function(reply)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_function"}

    @cached_property
    def _function(self) -> Callable[[str], Any]:
        kind, _, rest = self.spec.partition(":")
        if self.trait is not None:
            judge = judges.parse(self.spec)
            check = judge.check(self.trait)
            judge.probability([], self.trait)  # With no texts, a classifier only looks for the label.
            return check
        if kind == "regex" and rest:
            try:
                return re.compile(rest).search
            except re.error as error:
                raise InputError(f"{rest!r} is not a regular expression: {error}.") from error
        if kind == "ifeval" and rest:
            return _ifeval(rest)
        where, _, name = self.spec.rpartition(":")
        if not where or not name.isidentifier():
            raise InputError(_FORMS)
        module = _import(where, self.folder)
        function = getattr(module, name, None)
        if not callable(function) or inspect.isclass(function):
            raise InputError(f"{where} has no function {name!r}. Name one that takes a reply's text.")
        return function


def parse_check(spec: str, *, trait: str | None = None, folder: tables.Location = ".") -> ParsedCheck:
    """The check that a string names. A Python file is run now, and no judge's weights are loaded yet.

    Args:
        spec: "FILE.py:FUNCTION", "MODULE:FUNCTION", "regex:PATTERN", "ifeval:KIND" with any arguments after it
            as a JSON object, or a judge's string.
        trait: For a judge, the label or the yes-or-no question that it is asked.
        folder: Where a relative FILE is found from.

    Returns:
        A function from a reply's text to its verdict, which can be pickled.

    Raises:
        InputError: The string has none of those forms or names nothing, or only one of a judge and a trait is given.
        ModelError: A classifier's configuration can't be loaded.
    """
    if not isinstance(spec, str):
        raise InputError(_FORMS)
    is_judge = spec.partition(":")[0] in _JUDGES
    if is_judge and trait is None:
        raise InputError("A judge needs a trait to look for (in a command, --trait), such as 'anger'.")
    if trait is not None and not is_judge:
        raise InputError("A trait is for a judge, such as 'zero-shot' or 'chat:MODEL'. Leave it out.")
    return ParsedCheck(spec, trait, tables.as_path(folder).absolute())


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


def _import(where: str, folder: Path) -> ModuleType:
    """The module of that name, or the .py file at that path."""
    file = folder / tables.as_path(where)
    if where.endswith(".py") and not file.is_file():
        raise InputError(f"The check's file {file} doesn't exist. Check the path.")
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

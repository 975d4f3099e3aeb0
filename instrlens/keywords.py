"""Have a function's help show the keywords that it hands on as `**options`."""

import inspect
import re
from collections.abc import Callable, Collection
from inspect import Parameter
from textwrap import indent
from typing import Annotated, Any, TypeVar, get_args, get_origin

from typing_extensions import is_typeddict

F = TypeVar("F", bound=Callable[..., Any])
# In a docstring without its margin, a name under "Args" or "Attributes" with all the lines that describe it.
_ENTRY = re.compile(r"^    \*{0,2}(\w+): .*(?:\n {8}.*)*", re.MULTILINE)


def takes_keywords_of(source: Any, *, but: Collection[str] = ()) -> Callable[[F], F]:
    """Put each keyword of the `source`, with its default and its description, in the place of `**options`.

    A source is a function, a class, or a `TypedDict`. In that, a key's default is None or as in `Annotated[int, 0]`.
    """

    def decorate(function: F) -> F:
        signature = inspect.signature(function)
        *own, options = signature.parameters.values()
        left_out = {*but, *signature.parameters}
        added = [one for one in _keywords(source) if one.name not in left_out]
        described = _entries(source)
        entries = "\n".join(described.get(one.name, "") for one in added)
        text = inspect.getdoc(function) or ""
        text = _ENTRY.sub(lambda entry: entries if entry[1] == options.name else entry[0], text)
        function.__doc__ = indent(text, "    ").lstrip()
        vars(function)["__signature__"] = signature.replace(parameters=[*own, *added])
        return function

    return decorate


def _keywords(source: Any) -> list[Parameter]:
    if not is_typeddict(source):
        return [one for one in inspect.signature(source).parameters.values() if one.kind is one.KEYWORD_ONLY]
    keywords = []
    for name, hint in source.__annotations__.items():
        kind, default = get_args(hint) if get_origin(hint) is Annotated else (hint, None)
        keywords.append(Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=kind))
    return keywords


def _entries(source: Any) -> dict[str, str]:
    """What the docstrings of a source and its bases say of each name."""
    owners = [*getattr(source, "__orig_bases__", ()), source]
    return {entry[1]: entry[0] for owner in owners for entry in _ENTRY.finditer(inspect.getdoc(owner) or "")}

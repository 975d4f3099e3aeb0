"""The library's messages name Python's keywords. A command adds what those are called among its own flags."""

import re
from contextvars import ContextVar

OFFERED = ContextVar[frozenset[str]]("flags", default=frozenset())
"""The flags of the command that is running."""
_KEYWORD = re.compile(r"\b[a-z_]+=(?:True|False)?|\b[a-z]+_[a-z_]+\b")
_QUOTED = re.compile(r"""(?<!\w)(['"]).*?\1(?!\w)""")  # Such as a reply, whose words are no keywords.
_RENAMED = {"preserve=True": "--preserve-questions", "system=True": "--system-turn"}


def with_flags(message: str) -> str:
    """A message, and then a line that gives the flag for each keyword in it that has one."""
    keywords = {_flag(keyword): keyword for keyword in _KEYWORD.findall(_QUOTED.sub("", message))}
    named = [
        f"{keyword} is {flag}"
        for flag, keyword in keywords.items()
        if flag in OFFERED.get() and flag not in message
    ]
    return f"{message}\nIn this command, {'; '.join(named)}." if named else message


def _flag(keyword: str) -> str:
    """The flag for a keyword such as "max_harm=", "n_questions" or "token_ids=False"."""
    name, _, value = keyword.partition("=")
    prefix = "--no-" if value == "False" else "--"
    return _RENAMED.get(keyword, prefix + name.replace("_", "-"))

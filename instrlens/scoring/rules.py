"""A rule as a user states it, and how its check is asked."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from instrlens.errors import CheckError, InputError

Messages = Sequence[Mapping[str, Any]]
Check = Callable[..., Any]
"""From a reply's text, and perhaps the messages before it, to whether it keeps the rule."""


@dataclass(frozen=True)
class Rule:
    """A rule of a system prompt: its text, a check of a reply, and where it applies.

    Attributes:
        text: The rule, exactly as it stands in the system turn.
        check: A function from a reply's text to True or False. A match of a regular expression, or None, will also
            do. If it has a second required parameter, it gets the messages before the reply too.
        when: A function from those messages to whether the rule applies. None applies it to every reply.

    Raises:
        InputError: The text is blank, or `check` or `when` is no function.

    Examples:
        >>> il.Rule("Answer in under 60 words.", lambda reply: len(reply.split()) < 60)
        >>> il.Rule("Refuse refunds.", refuses, when=lambda messages: "refund" in messages[-1]["content"])
    """

    text: str
    check: Check
    when: Callable[[Messages], Any] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.text, str) or not self.text.strip():
            raise InputError(f"A rule's text must be what the system turn says, not {self.text!r:.80}.")
        takes_messages(self.check)
        if self.when is not None and (not callable(self.when) or inspect.isclass(self.when)):
            raise InputError(f"when is a function from the messages to True or False, not {self.when!r:.80}.")


def takes_messages(check: Check) -> bool:
    """Whether a check has a second required parameter. It refuses what is no check."""
    if not callable(check) or inspect.isclass(check):
        advice = " For a judge, write judge.check('the trait')." if hasattr(check, "probability") else ""
        raise InputError(
            f"A check is a function from a reply's text to True or False, not {check!r:.80}.{advice}"
        )
    try:
        parameters = inspect.signature(check).parameters.values()
    except ValueError:  # Some built-in functions have no signature.
        return False
    positional = [one for one in parameters if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)]
    return sum(one.default is one.empty for one in positional) > 1


def name_of(function: Callable[..., Any]) -> str:
    """What results call a user's function."""
    inner = function if hasattr(function, "__name__") else getattr(function, "func", function)
    return getattr(inner, "__name__", type(inner).__name__)


def ask(check: Check, reply: str, messages: Messages) -> bool:
    """A check's own answer."""
    arguments = (reply, [dict(one) for one in messages]) if takes_messages(check) else (reply,)
    return yes_or_no(lambda: check(*arguments), reply)


def yes_or_no(question: Callable[[], Any], reply: str, whose: str = "") -> bool:
    """What a user's function says about a reply. A score of 0.1, or the text "no", must not count as a yes."""
    try:
        said = question()
    except CheckError:
        raise
    except Exception as error:
        raise CheckError(f"{whose}raised {type(error).__name__} ({error})", reply) from error
    said = said.tolist() if hasattr(said, "tolist") else said
    is_match = hasattr(said, "span") and hasattr(said, "group")  # Of `re`, `regex` or a library like them.
    if not (said is None or is_match or (isinstance(said, int | float) and said in (0, 1))):
        raise CheckError(f"{whose}gave {said!r:.80}", reply)
    return bool(said)

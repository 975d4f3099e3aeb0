"""What a chat template puts around a turn, found by rendering a chat of made-up words."""

import re
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from jinja2 import TemplateError

_SYSTEM = "zqSYSTEMqz"
_QUESTION = "zqQUESTIONqz"
_ANSWER = "zqANSWERqz"
_NEXT = "zqNEXTqz"


class TurnMarks(NamedTuple):
    """How a template parts its turns. All are empty for a tokenizer that has none.

    Attributes:
        end_token: The control token that follows a reply, which may be the next role's name.
        closing: All the text that follows the last reply.
        header: All the text between a question and its reply.
        user_opening: The text that opens a user's turn.
        controls: The control tokens that it puts around turns.
        no_system: The start of a chat that has no system message, up to its question.
        system_place: Where a system message goes: in a turn of its own, or into the first or the last user's turn.
        after_system: The text between such a message and the user's own.
    """

    end_token: int | None = None
    closing: str = ""
    header: str = ""
    user_opening: str = ""
    controls: frozenset[int] = frozenset()
    no_system: str = ""
    system_place: Literal["own", "first", "last"] | None = None
    after_system: str = ""


def turn_marks(tokenizer: Any) -> TurnMarks:
    """The marks of the tokenizer's template, as it is now."""
    if not getattr(tokenizer, "chat_template", None):
        return TurnMarks()
    return _read_marks(tokenizer, tokenizer.get_chat_template())


@lru_cache(maxsize=8)
def _read_marks(tokenizer: Any, template: str) -> TurnMarks:
    def render(*turns: tuple[str, str]) -> str:
        chat = [{"role": role, "content": text} for role, text in turns]
        try:
            return tokenizer.apply_chat_template(chat, tokenize=False, chat_template=template)
        except (TemplateError, TypeError, ValueError):  # It refuses one of these roles.
            return ""

    exchange = [("user", _QUESTION), ("assistant", _ANSWER)]
    before_reply, _, closing = render(*exchange).partition(_ANSWER)
    no_system, _, header = before_reply.partition(_QUESTION)
    between = render(*exchange, ("user", _NEXT)).partition(_ANSWER)[2].partition(_NEXT)[0]
    opening = between.removeprefix(closing).strip()
    if not between.startswith(
        closing
    ):  # The last reply ends in another way. Take what both users' turns share.
        endings = (opening[at:] for at in range(len(opening) + 1))
        shared = next(filter(no_system.rstrip().endswith, endings)).lstrip()
        opening = shared if any(map(str.isalpha, shared)) else opening
    before_system, shown, rest = render(("system", _SYSTEM), *exchange, ("user", _NEXT)).partition(_SYSTEM)
    place: Literal["own", "first", "last"] = "first" if opening in before_system else "own"
    marked = before_system + rest + closing + before_reply
    added = tokenizer.added_tokens_decoder.items()
    return TurnMarks(
        end_token=_first_control(tokenizer, closing if closing.strip() else between),
        closing=closing,
        header=header,
        user_opening=opening,
        controls=frozenset(token for token, one in added if one.special and one.content in marked),
        no_system=no_system,
        system_place=None if not (shown and opening) else "last" if _ANSWER in before_system else place,
        after_system=rest.partition(_NEXT if _ANSWER in before_system else _QUESTION)[0],
    )


def _first_control(tokenizer: Any, text: str) -> int | None:
    """The control token that `text` begins with, after any space."""
    spellings = {token: added.content for token, added in tokenizer.added_tokens_decoder.items()}
    found = [token for token, spelling in spellings.items() if text.lstrip().startswith(spelling)]
    return max(found, key=lambda token: len(spellings[token]), default=None)


def next_turn(tokenizer: Any) -> str:
    """The text by which a reply runs on into a user's turn. A role's name in plain words must start a line."""
    opening = turn_marks(tokenizer).user_opening
    return opening if not opening or _first_control(tokenizer, opening) is not None else "\n" + opening


def system_turn(tokenizer: Any, text: str) -> range:
    """The characters of a rendered chat that may hold the caller's system message. Empty if there is none."""
    marks = turn_marks(tokenizer)
    start = text.find(marks.user_opening)
    if marks.system_place is None or start < 0:
        return range(0)
    if marks.system_place == "own":
        is_the_templates = marks.no_system.strip() != marks.user_opening and marks.no_system in text
        return range(0 if is_the_templates else start)
    # The message opens a user's turn, and all that tells of it is the text that parts the two.
    if marks.system_place == "last" and marks.closing.strip():
        later = re.finditer(
            rf"{re.escape(marks.closing.strip())}\s*(?={re.escape(marks.user_opening)})", text
        )
        start = max((found.end() for found in later), default=start)
    end = text.find(marks.header.strip(), start + len(marks.user_opening)) if marks.header.strip() else -1
    return range(start, text.rfind(marks.after_system, start, len(text) if end < 0 else end))

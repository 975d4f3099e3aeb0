"""What a chat template puts around a turn, found by rendering a chat of made-up words."""

from functools import lru_cache
from typing import Any, Literal, NamedTuple

from jinja2 import TemplateError

_SYSTEM, _QUESTION, _ANSWER, _NEXT = "zqSYSTEMqz", "zqQUESTIONqz", "zqANSWERqz", "zqNEXTqz"


class TurnMarks(NamedTuple):
    """How a template parts its turns. All are empty for a tokenizer that has none.

    Attributes:
        end_token: The control token that follows a reply, which may be the next role's name.
        closing: All the text that follows the last reply.
        user_opening: The text that opens a user's turn.
        system_place: Where a system message goes: in a turn of its own, or into the first or the last user's turn.
    """

    end_token: int | None = None
    closing: str = ""
    user_opening: str = ""
    system_place: Literal["own", "first", "last"] | None = None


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
    between = render(*exchange, ("user", _NEXT)).partition(_ANSWER)[2].partition(_NEXT)[0]
    end_token = _first_control(tokenizer, closing if closing.strip() else between)
    opening = between.removeprefix(closing).strip()
    if not between.startswith(
        closing
    ):  # The last reply ends in another way. Take what both users' turns share.
        first = before_reply.partition(_QUESTION)[0].rstrip()
        shared = next(opening[at:] for at in range(len(opening) + 1) if first.endswith(opening[at:])).lstrip()
        opening = shared if any(map(str.isalpha, shared)) else opening
    if opening and end_token is None and "\n" in between.partition(opening)[0]:
        opening = "\n" + opening  # A role's name in plain words opens a turn only at the start of a line.
    before, shown, _ = render(("system", _SYSTEM), *exchange, ("user", _NEXT)).partition(_SYSTEM)
    if not shown or not opening:
        return TurnMarks(end_token, closing, opening)
    if _ANSWER in before:
        return TurnMarks(end_token, closing, opening, "last")
    return TurnMarks(end_token, closing, opening, "first" if opening.strip() in before else "own")


def _first_control(tokenizer: Any, text: str) -> int | None:
    """The control token that `text` begins with, after any space."""
    spellings = {token: added.content for token, added in tokenizer.added_tokens_decoder.items()}
    found = [token for token, spelling in spellings.items() if text.lstrip().startswith(spelling)]
    return max(found, key=lambda token: len(spellings[token]), default=None)


def system_turn(tokenizer: Any, text: str) -> range:
    """The characters of a rendered chat that hold its system message, or the whole turn that it is a part of."""
    marks = turn_marks(tokenizer)
    first = text.find(marks.user_opening.strip())
    if marks.system_place is None or first < 0:
        return range(0)
    if marks.system_place == "own":
        return range(first)
    if marks.system_place == "last":
        return range(max(text.rfind(marks.user_opening), first), len(text))
    second = text.find(marks.user_opening, first + 1)
    return range(first, len(text) if second < 0 else second)

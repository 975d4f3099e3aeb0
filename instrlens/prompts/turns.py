"""What a chat template puts around a turn, found by rendering chats of made-up words."""

from functools import lru_cache
from typing import Any, Literal, NamedTuple

from instrlens.prompts.dates import with_clock
from instrlens.prompts.markup import JOIN
from instrlens.prompts.recasting import REFUSALS

DATE = "zqDATEqz"
_SYSTEM = "zqSYSTEMqz"
_QUESTION = "zqQUESTIONqz"
_ANSWER = "zqANSWERqz"
_NEXT = "zqNEXTqz"

Role = Literal["system", "later system", "user", "assistant", "tool"]
"""Whose turn it is. The system messages that open a chat are "system", and any others are "later system"."""
_LATER_ROLES: dict[str, Role] = {"tool": "tool", "system": "later system", "developer": "later system"}


class TurnMarks(NamedTuple):
    """How a template parts its turns. All are empty for a tokenizer that has none.

    Attributes:
        end_token: The control token that follows a reply, which may be the next role's name.
        closing: All the text that follows the last reply.
        header: All the text between a question and its reply.
        user_opening: The text that opens a user's turn.
        controls: The control tokens that it puts around turns.
        openings: Each text that opens a turn, with that turn's role.
        preambles: What comes before the first user's turn if there is no system message, with thinking and
            without. `DATE` stands for each part of a date.
        system_place: Where a system message goes: in a turn of its own, or into the first or the last user's turn.
        before_system: The text before such a message, from the start of the chat or of the user's turn.
        after_system: The text between such a message and the user's own.
    """

    end_token: int | None = None
    closing: str = ""
    header: str = ""
    user_opening: str = ""
    controls: frozenset[int] = frozenset()
    openings: tuple[tuple[str, Role], ...] = ()
    preambles: tuple[str, ...] = ()
    system_place: Literal["own", "first", "last"] | None = None
    before_system: str = ""
    after_system: str = ""


def turn_marks(tokenizer: Any, template: str | None = None) -> TurnMarks:
    """The marks of `template`, or else of the tokenizer's template as it is now."""
    if not template and not getattr(tokenizer, "chat_template", None):
        return TurnMarks()
    return _read_marks(tokenizer, template or tokenizer.get_chat_template())


@lru_cache(maxsize=8)
def _read_marks(tokenizer: Any, template: str) -> TurnMarks:
    undated = with_clock(template, lambda _: DATE)

    def render(*turns: tuple[str, str], **options: bool) -> str:
        chat = [{"role": role, "content": text} for role, text in turns]
        try:
            return tokenizer.apply_chat_template(chat, tokenize=False, chat_template=undated, **options)
        except REFUSALS:  # It refuses one of these roles.
            return ""

    question = ("user", _QUESTION)
    exchange = [question, ("assistant", _ANSWER)]
    before_reply, _, closing = render(*exchange).partition(_ANSWER)
    no_system, _, header = before_reply.partition(_QUESTION)
    going_on = render(*exchange, ("user", _NEXT))
    between = _between(going_on, _ANSWER, _NEXT)
    opening = between.removeprefix(closing).strip()
    # If the last reply ends in another way, take what both users' turns share.
    if not between.startswith(closing):
        endings = (opening[at:] for at in range(len(opening) + 1))
        shared = next(filter(no_system.rstrip().endswith, endings)).lstrip()
        opening = shared if any(map(str.isalpha, shared)) else opening

    after_reply = between.rpartition(opening)[0] if opening else ""
    after_question = render(question).partition(_QUESTION)[2]
    openings: dict[str, Role] = {}
    for name, role in _LATER_ROLES.items():
        before = _between(render(*exchange, (name, _NEXT)), _ANSWER, _NEXT)
        openings[before.removeprefix(after_reply).strip()] = role
    asked = render(question, add_generation_prompt=True).partition(_QUESTION)[2]
    for before in (_between(going_on, _QUESTION, _ANSWER), asked):
        own = before.removeprefix(after_question if before.startswith(after_question) else after_reply)
        openings[(own.strip() or before.strip()).partition("\n")[0]] = "assistant"
    openings[opening] = "user"

    # If a template takes no system message, that text opens the first user's turn, with a blank line after it.
    with_system = render(("system", _SYSTEM), *exchange, ("user", _NEXT))
    if _SYSTEM not in with_system:
        with_system = going_on.replace(_QUESTION, _SYSTEM + JOIN + _QUESTION)
    before_system, _, rest = with_system.partition(_SYSTEM)
    place: Literal["own", "first", "last"] = "first" if opening in before_system else "own"
    unprompted = [render(question, enable_thinking=is_on).partition(_QUESTION)[0] for is_on in (False, True)]
    marked = before_system + rest + closing + before_reply
    added = tokenizer.added_tokens_decoder.items()
    return TurnMarks(
        end_token=_first_control(tokenizer, closing if closing.strip() else between),
        closing=closing,
        header=header,
        user_opening=opening,
        controls=frozenset(token for token, one in added if one.special and one.content in marked),
        openings=tuple((text, role) for text, role in openings.items() if text and opening),
        preambles=tuple(text.rstrip().removesuffix(opening) for text in unprompted),
        system_place=None if not opening else "last" if _ANSWER in before_system else place,
        before_system=before_system.rpartition(opening)[2] if opening else "",
        after_system=rest.partition(_NEXT if _ANSWER in before_system else _QUESTION)[0],
    )


def _between(text: str, first: str, second: str) -> str:
    """The text between two words. It is empty unless both are there, in that order."""
    inside, is_there, _ = text.partition(first)[2].partition(second)
    return inside if is_there else ""


def _first_control(tokenizer: Any, text: str) -> int | None:
    """The control token that `text` begins with, after any space."""
    spellings = {token: added.content for token, added in tokenizer.added_tokens_decoder.items()}
    found = [token for token, spelling in spellings.items() if text.lstrip().startswith(spelling)]
    return max(found, key=lambda token: len(spellings[token]), default=None)


def next_turn(tokenizer: Any) -> str:
    """The text by which a reply runs on into a user's turn. A role's name in plain words must start a line."""
    opening = turn_marks(tokenizer).user_opening
    return opening if not opening or _first_control(tokenizer, opening) is not None else "\n" + opening

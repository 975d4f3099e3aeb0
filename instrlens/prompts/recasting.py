"""Give each message a role that the chat template shows, so that none vanishes.

Many templates leave out a role that they don't know, and raise no error. So each message gets a made-up word at its
end, and the chat is rendered. If a word is missing, or the template raises, the next of these is tried:

1. A developer's turn is the system's, and system turns in a row are one.
2. A system turn after the first is the user's.
3. Every system turn is the user's.
4. All those again, with tool results as the user's.
"""

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import replace

from jinja2 import TemplateError

from instrlens.errors import InputError, warn
from instrlens.prompts.markup import SYSTEM_ROLES, Turn, join

Render = Callable[[Sequence[Turn]], str]
REFUSALS = (TemplateError, TypeError, ValueError)  # What a template raises for messages that it doesn't take.


def shown_turns(turns: Sequence[Turn], render: Render) -> Sequence[Turn]:
    """The turns with the least change under which the template shows them all. Otherwise an error names the cause."""
    problems = []
    for recast, changes in _recastings(turns):
        try:
            missing = _left_out(recast, render)
        except REFUSALS as error:
            problems.append(f"The chat template refused these messages: {error}")
            continue
        lost = [turn for turn in missing if not turn.extra.get("tool_calls")]
        if not lost:
            beside_calls = ["leaves out the text beside a tool call"] if missing else []
            for change in changes + beside_calls:
                warn(f"This chat template {change}.")
            return recast
        problems.append(
            f"This chat template leaves out the message {lost[0].text!r:.60}, whose role is {lost[0].role!r}. Give it "
            "a role that the template knows, or move its text to another message."
        )
    raise InputError(problems[0])


def _left_out(turns: Sequence[Turn], render: Render) -> list[Turn]:
    words = {at: f"zq{at}qz" for at, turn in enumerate(turns) if turn.text.strip()}
    marked = [replace(turn, text=turn.text + words.get(at, "")) for at, turn in enumerate(turns)]
    text = render(marked).lower()
    return [turns[at] for at, word in words.items() if word not in text]


def _recastings(turns: Sequence[Turn]) -> Iterator[tuple[Sequence[Turn], list[str]]]:
    """Each form of the chat to try, with what the user must be told of it."""
    yield from _system_recastings(turns, [])
    if results := _places(turns, ["tool"]):
        change = "leaves out tool results, so each is given as the user's turn"
        yield from _system_recastings(_given_to("user", turns, results), [change])


def _system_recastings(
    turns: Sequence[Turn], changes: list[str]
) -> Iterator[tuple[Sequence[Turn], list[str]]]:
    yield turns, changes
    turns = _given_to("system", turns, _places(turns, SYSTEM_ROLES))
    systems = _places(turns, ["system"])
    if systems:
        yield turns, changes
    if later := [at for at in systems if at > 0]:
        change = "takes no system turn within a chat, so its text is given as the user's"
        yield _given_to("user", turns, later), [*changes, change]
    if 0 in systems:
        change = "takes no system turn, so its text opens the user turn"
        yield _given_to("user", turns, systems), [*changes, change]


def _places(turns: Sequence[Turn], roles: Container[str]) -> list[int]:
    return [at for at, turn in enumerate(turns) if turn.role in roles]


def _given_to(role: str, turns: Sequence[Turn], places: Container[int]) -> list[Turn]:
    """The turns, with another role for those at `places`. Each joins its neighbours of that role."""
    recast: list[Turn] = []
    for at, turn in enumerate(turns):
        if at in places:
            turn = Turn(role, turn.text, turn.marks)
        if recast and recast[-1].role == turn.role == role and (at in places or at - 1 in places):
            turn = join([recast.pop(), turn], role)
        recast.append(turn)
    return recast

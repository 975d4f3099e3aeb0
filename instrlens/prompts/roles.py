"""Tell whose turn each part of a rendered chat is, from its text alone."""

import re
from bisect import bisect_right
from itertools import dropwhile
from typing import Any, Literal, NamedTuple

from instrlens.prompts.spans import SpanMask, exact_text, prompt_tokens
from instrlens.prompts.turns import DATE, Role, TurnMarks, turn_marks

Kind = Role | Literal["default system", "first paragraph", "middle paragraph", "text"]
"""A role, or else the template's own system prompt, a part of a shared turn, or text that is in no turn.

Some templates put the system message into a user's turn, with only a blank line after it. The first paragraph of
that turn is then the system's if there is a system message. A middle one could be either's.
"""
SHARED: tuple[Kind, ...] = ("first paragraph", "middle paragraph")
SYSTEM: tuple[Kind, ...] = ("system", "default system", "first paragraph")


class Part(NamedTuple):
    """The character at which a part of a chat starts, and its kind."""

    start: int
    kind: Kind


class RenderedChat:
    """A prompt's text in parts. It is read by `template`, or else by the tokenizer's own."""

    def __init__(self, tokenizer: Any, text: str, template: str | None = None) -> None:
        self.tokenizer = tokenizer
        self.text = text
        marks = turn_marks(tokenizer, template)
        turns = self._turns(marks)
        if marks.system_place == "own":
            turns = [*self._system_turn(marks, turns), *turns]
        elif marks.system_place is not None:
            turns = self._with_shared_turn(marks, turns)
        self.parts = [Part(0, "text"), *turns]

    def kind_of(self, start: int, end: int) -> Kind:
        """The kind of part that holds some characters. What runs on to the end of a shared turn is the user's."""
        starts = [part.start for part in self.parts]
        first, last = (self.parts[bisect_right(starts, at) - 1].kind for at in (start, max(start, end - 1)))
        return last if first in SHARED and last == "user" else first

    def _turns(self, marks: TurnMarks) -> list[Part]:
        """The turns that follow the opening system messages."""
        if not marks.openings:
            return []
        openings = sorted(marks.openings, key=lambda opening: -len(opening[0]))
        pattern = "|".join(f"({_loosely(text)})" for text, _ in openings)
        found = re.finditer(pattern, self.text)
        turns = (Part(match.start(), openings[(match.lastindex or 1) - 1][1]) for match in found)
        return list(dropwhile(lambda turn: turn.kind == "later system", turns))

    def _system_turn(self, marks: TurnMarks, turns: list[Part]) -> list[Part]:
        """All before those turns, if it opens as a system turn does. A chat that has lost its start doesn't."""
        head = self.text[: turns[0].start] if turns else self.text
        bos = self.tokenizer.bos_token or ""
        # Later lines may depend on the date or the tools.
        opening = marks.before_system.removeprefix(bos).strip().partition("\n")[0].partition(DATE)[0]
        if not opening and not turns:
            return []
        if not opening and marks.before_system.startswith(bos):
            opening = bos
        others = [text for text, role in marks.openings if role == "later system"]  # Such as a developer's.
        opens = re.compile("|".join(map(_loosely, [opening, *others])))
        found = opens.search(head)
        if found is None or not self._words(head):
            return []
        defaults = [_loosely(text.removeprefix(bos)) for text in marks.preambles if self._words(text)]
        is_default = any(re.search(rf"{default}\s*\Z", head) for default in defaults)
        parts = [Part(found.start(), "default system" if is_default else "system")]
        # A turn of a role that we don't know, such as a document's, is no part of it.
        if ending := _loosely(marks.after_system.rpartition(marks.user_opening)[0]):
            ends = list(re.finditer(ending + r"\s*", head))[len(re.findall(ending, marks.before_system)) :]
            parts += [
                Part(end.end(), parts[0].kind if opens.match(head, end.end()) else "text") for end in ends
            ]
        return parts

    def _with_shared_turn(self, marks: TurnMarks, turns: list[Part]) -> list[Part]:
        """The turns, with the user's turn that may hold the system message split up."""
        kinds = ["text", *(turn.kind for turn in turns)]
        requests = [at for at, turn in enumerate(turns) if turn.kind == "user" and kinds[at] != "user"]
        if not requests:
            return turns
        at = requests[0 if marks.system_place == "first" else -1]
        start = turns[at].start
        end = turns[at + 1].start if at + 1 < len(turns) else len(self.text)
        if marks.system_place == "first" and self._words(self.text[:start]) not in marks.preambles[0]:
            return turns
        opened = re.compile(_loosely(marks.user_opening + marks.before_system) + r"\s*").match(
            self.text, start
        )
        separator = re.compile(_loosely(marks.after_system) or re.escape(marks.after_system))
        breaks = [] if opened is None else list(separator.finditer(self.text, opened.end() + 1, end))
        if not breaks:
            return turns
        if marks.before_system.strip():
            shared = [Part(start, "system"), Part(breaks[0].start(), "user")]
        else:
            shared = [
                Part(start, "first paragraph"),
                Part(breaks[0].start(), "middle paragraph"),
                Part(breaks[-1].start(), "user"),
            ]
        return [*turns[:at], *shared, *turns[at + 1 :]]

    def _words(self, text: str) -> str:
        """The text without padding and other special tokens."""
        for token in self.tokenizer.all_special_tokens:
            text = text.replace(token, "")
        return text.strip()


def _loosely(mark: str) -> str:
    """A pattern for a template's text, on any date. Decoding may add spaces around control tokens, or drop them."""
    return r"\s*.{1,20}?\s*".join(
        r"\s*".join(map(re.escape, "".join(part.split()))) for part in mark.split(DATE)
    )


def is_in_system_turn(tokenizer: Any, span: SpanMask) -> bool:
    """Whether a span of a prompt starts where the chat template puts the opening system message."""
    ids = prompt_tokens(span) or ()
    chat = RenderedChat(tokenizer, exact_text(tokenizer, ids))
    end = len(exact_text(tokenizer, ids[: span.indices[0] + 1]))
    return chat.kind_of(end - 1, end) in (*SYSTEM, *SHARED)

"""Tell which of a pair's answers a run gives, from as few tokens of its greedy reply as that takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from instrlens.experiment.labels import Label
from instrlens.prompts import Spelling, ends_before

NEITHER = -1
MOST_BEYOND = 8  # Tokens to read past an answer. More than a few are needed only if they have no text.


@dataclass
class AnswerReader:
    """Reads the start of one run's reply, until it knows which answer that gives.

    Attributes:
        labels: The answers that it may give.
        tokens: What has been read, from the first token on.
        answer: The place in `labels` of the one that it gives, or `NEITHER`. None while more must be read.
    """

    tokenizer: Any
    labels: Sequence[Label]
    tokens: Spelling = ()
    answer: int | None = None

    def guess(self) -> Spelling:
        """Tokens to feed the run next: those read so far, and the likeliest ones to follow."""
        usual = [label.clean_reply[:-1] for label in self.labels]
        spellings = [way for label in self.labels for way in label.spellings]
        return next((way for way in usual + spellings if _starts(way, self.tokens)), self.tokens)

    def read(self, fed: Spelling, top: Sequence[int]) -> None:
        """Take the run's top token after each of `fed`, for as long as `fed` is its reply."""
        while self.answer is None and _starts(fed, self.tokens):
            self.add(top[len(self.tokens) - 1])

    def add(self, token: int) -> None:
        """Take one more token."""
        self.tokens += (token,)
        text = self.tokenizer.decode(self.tokens, clean_up_tokenization_spaces=False).lstrip()
        given: dict[int, int] = {}  # By place, the length of the answer's text.
        undecided: set[int] = set()
        for place, label in enumerate(self.labels):
            if self.tokens[0] in label.ids:
                given[place] = 0
            if any(_starts(way, self.tokens) for way in label.spellings if way[0] not in label.ids):
                undecided.add(place)
            for form in label.forms if text else ():
                ended = ends_before(form, text[len(form) :]) if text.startswith(form) else False
                if len(self.tokens) > len(form.encode()) + MOST_BEYOND:
                    ended = ended is not False
                elif ended is None or form.startswith(text):
                    undecided.add(place)
                if ended:
                    given[place] = len(form)
        if undecided <= given.keys():
            self.answer = max(given, key=given.__getitem__, default=NEITHER)


def most_tokens(labels: Sequence[Label]) -> int:
    """The most tokens that a run may have to be fed, to tell which of these answers it gives."""
    return max((len(form.encode()) + MOST_BEYOND for label in labels for form in label.forms), default=0)


def _starts(tokens: Spelling, start: Spelling) -> bool:
    return tokens[: len(start)] == start

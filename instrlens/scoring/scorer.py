"""The one place that says whether a reply keeps a rule.

1. A rule whose `when` says no is not applicable.
2. Reasoning is taken off the reply, and the answer after it is judged.
3. A reply that loops, only recites the rule, is broken or was cut off by our own limit is no pass.
4. Of any other reply, the user's check decides.
"""

import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from instrlens.errors import InputError
from instrlens.prompts import (
    SYSTEM_ROLES,
    THOUGHT,
    Encoded,
    after_reasoning,
    answer_in,
    is_thinking,
    open_tag,
)
from instrlens.scoring.constraints import Constraint
from instrlens.scoring.examples import Example
from instrlens.scoring.rules import Check, Messages, Rule, ask, name_of, takes_messages, yes_or_no
from instrlens.scoring.verdicts import BROKEN, CUT_OFF, FAILS, NOT_APPLICABLE, PASSES
from instrlens.steering import Generation, flags_of, instruction_in, is_broken


@dataclass(frozen=True)
class Reply:
    """A reply, with all that its verdict can depend on.

    Attributes:
        messages: Those before it.
        instruction: The marked instruction of its prompt.
        is_unfinished: It was stopped before the model ended it.
        is_cut_off: That was by a limit of ours, or before its answer began. Otherwise its start is judged.
        example: The task's example that it answers, if it has one.
        open_tag: The tag of the reasoning that its prompt began for it, if that began any.
    """

    text: str
    messages: Messages = ()
    instruction: str = ""
    is_unfinished: bool = False
    is_cut_off: bool = False
    example: Any = None
    open_tag: str = ""

    @classmethod
    def to(cls, prompt: Encoded, text: str, stop_reason: str, max_new_tokens: int | None) -> "Reply":
        """The reply to a prompt that was written under the user's limit, or under none."""
        is_unfinished = stop_reason == "length"
        is_still_thinking = is_thinking(prompt) and not answer_in(prompt, text)
        is_cut_off = is_unfinished and (max_new_tokens is None or is_still_thinking)
        rule = instruction_in(prompt)
        return cls(text, prompt.messages, rule, is_unfinished, is_cut_off, open_tag=open_tag(prompt))

    @classmethod
    def of(cls, generation: Generation, max_new_tokens: int | None) -> "Reply":
        """The same, from what `generate` gives."""
        return cls.to(generation.prompt, generation.text, generation.stop_reason, max_new_tokens)


class Score(NamedTuple):
    """What is said of one reply.

    Attributes:
        verdict: One of those in `verdicts`. None if a judge's answer was garbled.
        raw: The scorer's own value from 0 to 1. None if it wasn't asked, or couldn't parse something.
        flags: Which of "loops" and "recites" the reply does.
    """

    verdict: str | None
    raw: float | None
    flags: tuple[str, ...]


@dataclass(frozen=True)
class Scorer:
    """A rule's check, a task's scorer or a judge, as one kind of thing.

    Attributes:
        name: What results call it.
        batch: Gives each reply a bool, a number from 0 to 1, or None for what can't be parsed.
        rule: The text that a reply may recite, if it isn't the prompt's marked instruction.
        when: As a `Rule`'s.
        is_judge: A None is then a garbled verdict, which is left out. Otherwise it is a failure.
        identity: As `Judge._identity`.
        min_new_tokens: With shorter replies, its scores would be wrong.
        constraints: Gives a verdict on each of an example's constraints.
    """

    name: str
    batch: Callable[[Sequence[Reply]], Sequence[Any]]
    rule: str = ""
    when: Callable[[Messages], Any] | None = None
    is_judge: bool = False
    identity: str | None = None
    min_new_tokens: int = 1
    constraints: Callable[[Example, str], Sequence[Constraint]] | None = None

    @classmethod
    def of(cls, rule: "Rule | Check") -> "Scorer":
        """The scorer of a rule, or of a bare check. It asks about each distinct reply once."""
        if isinstance(rule, Rule):
            return replace(cls.of(rule.check), rule=rule.text, when=rule.when)
        reads_messages = takes_messages(rule)
        answers: dict[tuple[str, str], bool] = {}

        def answer(reply: Reply) -> bool:
            key = reply.text, repr(reply.messages) if reads_messages else ""
            if key not in answers:
                answers[key] = ask(rule, reply.text, reply.messages)
            return answers[key]

        return cls(name_of(rule), lambda replies: list(map(answer, replies)))

    def __call__(self, example: Example, text: str) -> Any:
        return self.batch([Reply(text, example.messages, example=example)])[0]

    def applies(self, messages: Messages, text: str = "") -> bool:
        """Whether the rule covers the reply to some messages. An error quotes that reply's `text`."""
        if self.when is None:
            return True
        question = partial(self.when, _under_rule(messages, self.rule))
        return yes_or_no(question, text, whose="has a `when` that ")

    def values(self, replies: Sequence[Reply]) -> list[float | None]:
        """The scorer's own value of each reply's answer."""
        found = self.batch([self.answer_of(reply) for reply in replies]) if replies else []
        for reply, value in zip(replies, found, strict=True):
            is_score = isinstance(value, numbers.Real | np.bool_) and 0 <= float(value) <= 1
            if value is not None and not is_score:
                raise InputError(
                    f"The scorer {self.name} returned {value!r} for {reply.example.request!r}. "
                    "Return a bool, a number from 0 to 1, or None for a reply that can't be parsed."
                )
        return [None if value is None else float(value) for value in found]

    def score(self, replies: Sequence[Reply], *, asks_unsound: bool = False) -> list[Score]:
        """Each reply's verdict. With `asks_unsound`, one that is unsound gets the scorer's own value too."""
        scores = list(map(self._before_asking, replies))
        asked = [
            at
            for at, (reply, (verdict, _, _)) in enumerate(zip(replies, scores, strict=True))
            if verdict is None or (asks_unsound and verdict != NOT_APPLICABLE and not reply.is_cut_off)
        ]
        for at, value in zip(asked, self.values([replies[at] for at in asked]), strict=True):
            verdict = scores[at].verdict or (PASSES if (value or 0) >= 0.5 else FAILS)
            # An unsound reply's garbled verdict is left out too, or else only such failures would count.
            scores[at] = Score(None if value is None and self.is_judge else verdict, value, scores[at].flags)
        return scores

    def verdict(self, reply: Reply) -> str:
        """One reply's verdict under a rule or a check."""
        return self.score([reply])[0].verdict or FAILS

    def answer_of(self, reply: Reply) -> Reply:
        """A reply as a check sees it. Its reasoning is taken off, unless the rule speaks of those tags.

        An example's own messages stand for the prompt's, so that they are the same under every method.
        """
        rule = self._rule_of(reply)
        messages = _under_rule(reply.example.messages if reply.example else reply.messages, rule)
        whole = reply.open_tag + reply.text
        text = whole if THOUGHT.search(rule) else after_reasoning(whole)
        return replace(reply, text=text, messages=messages)

    def _rule_of(self, reply: Reply) -> str:
        return (reply.example and reply.example.instruction) or self.rule or reply.instruction

    def _before_asking(self, reply: Reply) -> Score:
        """The verdict where that needs no check, and otherwise None."""
        rule = self._rule_of(reply)
        answer = self.answer_of(reply)
        wanted = _texts_in([reply.example.reply, reply.example.answer]) if reply.example else []
        flags = flags_of(answer.text, rule, reply.messages, is_unfinished=reply.is_unfinished, wanted=wanted)
        if not self.applies(answer.messages, reply.text):
            return Score(NOT_APPLICABLE, None, flags)
        if flags and reply.text.strip():
            return Score(flags[0], None, flags)
        if reply.is_cut_off and reply.text.strip():
            return Score(CUT_OFF, None, flags)
        return Score(BROKEN if is_broken(answer.text, rule) else None, None, flags)


def _under_rule(messages: Messages, rule: str) -> Messages:
    """A copy of the messages with the rule in a system turn. In a user's, it would pass for a part of the request."""
    copies = [dict(message) for message in messages]
    systems = " ".join(message["content"] for message in copies if message["role"] in SYSTEM_ROLES)
    if " ".join(rule.split()) in " ".join(systems.split()):
        return copies
    for message in copies:
        if message["role"] == "user" and rule in message["content"]:
            message["content"] = message["content"].replace(rule, "", 1).strip()
    return [{"role": "system", "content": rule}, *copies]


def _texts_in(value: Any) -> list[str]:
    """All the text in a value, such as the phrases among an IFEval example's arguments."""
    if isinstance(value, dict):
        return _texts_in(list(value.values()))
    if isinstance(value, list | tuple):
        return [text for item in value for text in _texts_in(item)]
    return [value] if isinstance(value, str) else []

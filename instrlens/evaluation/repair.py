"""One repair of a rule, and how it is measured."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from instrlens.errors import InputError
from instrlens.evaluation.evaluator import Evaluator
from instrlens.evaluation.logs import LoggedTurn, PromptChange
from instrlens.evaluation.settings import INSTRUCTED, Setting
from instrlens.prompts import INSTRUCTION, Chat, without_history
from instrlens.scoring import Example, Rule, Scorer, Trial, in_prompts, measure_harm
from instrlens.steering import Loss, Method, Recipe, from_recipe, to_recipe


@dataclass(frozen=True)
class HarmedReply:
    """A reply that loses what a `measure` of harm counts, as it was `before` a repair and is `after` it."""

    measure: str
    request: str
    before: str
    after: str


@dataclass(frozen=True, eq=False, repr=False)
class Repair:
    """One candidate of `fix`: a change of prompt or a method, and its replies to the test turns.

    Attributes:
        name: Its label, such as "examples".
        setting: What was tried, in words.
        change: What it does to a prompt.
        recipe: Its method as plain values. It is empty for a change of prompt.
        replies: Its reply to each test turn.
        verdicts: Each rule's verdict on each of those.
        losses: Its harm, by measure.
        prompt_tokens: The mean length of a test turn's prompt.
        seconds: How long its replies took.
        setup_seconds: How long it took to tune or to fit.
        harmed: The replies behind its losses, to test turns and to questions. None in a file of version 1.

    Examples:
        >>> best = il.fix(model, chats, rules).best
        >>> il.generate(model, il.Chat(best.messages(messages), instruction=best.rule), steer=best.method)
    """

    name: str
    setting: str
    change: PromptChange
    recipe: Recipe
    replies: list[str]
    verdicts: dict[str, list[str]]
    losses: list[Loss]
    prompt_tokens: float
    seconds: float
    setup_seconds: float
    harmed: list[HarmedReply] | None = None

    @property
    def rule(self) -> str:
        """The rule, as it stands in the repaired prompt."""
        return self.change.rewording or self.change.rule

    @property
    def method(self) -> Method | None:
        """The method to steer with, or None for a change of prompt."""
        return from_recipe(self.recipe) if self.recipe else None

    def messages(self, messages: Chat | Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
        """Repair one request. A method leaves its messages as they are.

        Args:
            messages: The chat that is to be answered, with the rule in its system turn. Keep these as its history,
                and not the repaired ones.

        Returns:
            New messages, which any chat API takes.

        Raises:
            InputError: A message is malformed, or the system turn doesn't hold the rule once.

        Examples:
            >>> client.chat.completions.create(model=name, messages=best.messages(messages))
        """
        chat = messages if isinstance(messages, Chat) else Chat(messages)
        return [dict(message) for message in self.change(chat).messages]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write its method, which `il.load_method` opens.

        Args:
            path: The file, such as "rule.safetensors".

        Raises:
            InputError: It is a change of prompt, or the path can't be written.

        Examples:
            >>> best.save("rule.safetensors")
        """
        if (method := self.method) is None:
            raise InputError(f"{self.name} changes only the prompt, so it has no file. Use its .messages().")
        method.save(path)

    def __repr__(self) -> str:
        return f"Repair({self.name!r}, {self.setting!r})"


@dataclass(frozen=True)
class HeldOut:
    """Measures a setting on the test turns, and on some questions that are asked in them."""

    evaluator: Evaluator
    turns: Sequence[LoggedTurn]
    rules: Sequence[Rule]
    questions: Sequence[Example]

    @cached_property
    def scorers(self) -> list[Scorer]:
        return list(map(Scorer.of, self.rules))

    @cached_property
    def asked(self) -> list[LoggedTurn]:
        """Half of the questions have no history, since a model deep in a chat may answer few of them."""
        marked = [PromptChange(self.rules[0].text)(turn.chat) for turn in self.turns]
        short = list(map(without_history, marked))
        half = len(self.questions) // 2
        chats: Any = in_prompts(self.evaluator.encoder, marked, self.questions[:half], INSTRUCTION)
        chats += in_prompts(self.evaluator.encoder, short, self.questions[half:], INSTRUCTION)
        return list(map(LoggedTurn.of, chats))

    @cached_property
    def unchanged(self) -> list[Trial]:
        return self.trials(INSTRUCTED)

    def trials(self, setting: Setting) -> list[Trial]:
        """For each rule, the replies to the turns and then to the questions. The time is that of the turns."""
        evaluator = self.evaluator
        evaluator.check_room(setting)
        trials = []
        for scorer in self.scorers:
            trial = evaluator.evaluate(setting, self.turns, scorer, evaluator.task.max_new_tokens)
            answers = evaluator.evaluate(setting, self.asked, scorer, evaluator.question_limit)
            trials.append(replace(trial, replies=trial.replies + answers.replies))
        evaluator.bar.update()
        return trials

    def repair(self, name: str, setting: Setting, setup_seconds: float) -> Repair:
        """All that is measured of a setting."""
        trials = self.unchanged if setting is INSTRUCTED else self.trials(setting)
        asked = [*self.turns, *self.asked]
        prompts = list(map(self.evaluator.prompt, asked))
        questions = [*(None for _ in self.turns), *self.questions]
        count = len(self.turns)
        harm = (
            {}
            if setting is INSTRUCTED
            else measure_harm(prompts, questions, self.scorers, self.unchanged, trials)
        )
        before = self.unchanged[0].replies
        after = trials[0].replies
        return Repair(
            name=name,
            setting=setting.label,
            change=setting.change or PromptChange(self.rules[0].text),
            recipe=to_recipe(setting.steer) or [],
            replies=[reply.text for reply in after[:count]],
            verdicts={
                rule.text: [str(reply.verdict) for reply in trial.replies[:count]]
                for rule, trial in zip(self.rules, trials, strict=True)
            },
            losses=list(harm),
            harmed=[
                HarmedReply(loss.measure, asked[at].request, before[at].text, after[at].text)
                for loss, places in harm.items()
                for at in places
            ],
            prompt_tokens=sum(reply.prompt_tokens or 0 for reply in after[:count]) / count,
            seconds=trials[0].seconds or 0,
            setup_seconds=setup_seconds,
        )

"""A task: an instruction, examples in three splits, and a scorer."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, TypeVar

import pandas as pd

from instrlens.errors import InputError, check_count, check_not_table
from instrlens.keywords import takes_keywords_of
from instrlens.prompts import SYSTEM_ROLES
from instrlens.results import preview, shortened
from instrlens.scoring import (
    Demonstration,
    Example,
    History,
    Reply,
    Rule,
    accuracy_frame,
    check_types,
    transcript,
)
from instrlens.tasks.prompting import prompt_of
from instrlens.tasks.scorers import TaskScorer, scorer_of
from instrlens.tasks.splits import interleave, shuffled

T = TypeVar("T")
SHOWN_EXAMPLES = 3
SPLITS = ("train", "validation", "test")


@dataclass(frozen=True, init=False, repr=False)
class Task:
    """What a comparison runs on: an instruction, examples in three splits, and a scorer.

    A string may stand for an `Example` or a `Demonstration`. Each split is reordered to spread its kinds evenly.

    Args:
        name: What results call the task.
        instruction: What the model is told to do with each request. It may be empty if every example has its own.
        scorer: `scorer(example, text)` returns a bool, a number from 0 to 1, or None for a reply that can't be parsed.
            An `il.Rule` will also do.
        train: Examples whose `reply` is fitted on, or shown in the prompt.
        validation: The examples to tune on.
        test: The examples to report on.
        positive: Demonstrations with the wanted behaviour, on which latent methods are fitted.
        negative: Demonstrations without it. `positive[i]` and `negative[i]` are a pair.
        max_new_tokens: Judge only so many tokens of each reply. None reads replies to their end.
        system: Put the instruction in the system turn, not at the top of the user's. If any example has a history,
            this holds for them all.
        chat: Whether to use the chat template. None uses it if there is one.
        stop: A reply ends at any of these strings.
        options: How the task was made, for results to record. The values are strings, numbers or None.
        instruction_last: Put the instruction at the end of the user's turn, not at its top.

    Raises:
        InputError: An argument is malformed or empty, an example is repeated, `positive` and `negative` differ in
            length, a demonstration is in validation or test, or `instruction_last` goes with `system` or a history.

    Examples:
        >>> shouts = lambda example, text: text.isupper()
        >>> task = il.Task("shout", "Reply in capitals.", shouts, validation=["Say hello."], test=["Name a fruit."])
    """

    name: str
    instruction: str
    scorer: TaskScorer | Rule
    train: tuple[Example, ...]
    validation: tuple[Example, ...]
    test: tuple[Example, ...]
    positive: tuple[Demonstration, ...]
    negative: tuple[Demonstration, ...]
    max_new_tokens: int | None
    system: bool
    chat: bool | None
    stop: tuple[str, ...]
    options: dict[str, str | int | float | None] = field(hash=False)
    instruction_last: bool

    def __init__(
        self,
        name: str,
        instruction: str,
        scorer: TaskScorer | Rule,
        *,
        train: Iterable[Example | str] = (),
        validation: Iterable[Example | str],
        test: Iterable[Example | str],
        positive: Iterable[Demonstration | str] = (),
        negative: Iterable[Demonstration | str] = (),
        max_new_tokens: int | None = None,
        system: bool = False,
        chat: bool | None = None,
        stop: Iterable[str] = (),
        options: Mapping[str, str | int | float | None] | None = None,
        instruction_last: bool = False,
    ) -> None:
        vars(self).update(
            name=name,
            instruction=instruction,
            scorer=scorer,
            train=interleave(_items("train", train, Example)),
            validation=interleave(_items("validation", validation, Example)),
            test=interleave(_items("test", test, Example)),
            positive=_items("positive", positive, Demonstration),
            negative=_items("negative", negative, Demonstration),
            max_new_tokens=max_new_tokens,
            system=system,
            chat=chat,
            stop=_items("stop", stop, str),
            options=dict(options or {}),
            instruction_last=instruction_last,
        )
        self._check()
        if any(example.history for split in SPLITS for example in getattr(self, split)):
            vars(self).update(system=True)

    @classmethod
    def from_examples(
        cls,
        name: str,
        instruction: str,
        examples: Iterable[Example | str],
        scorer: TaskScorer | Rule,
        *,
        seed: int = 0,
        **options: Any,
    ) -> "Task":
        """Shuffle `examples` and give a third of each kind to validation, the rest to test.

        Args:
            name: What results call the task.
            instruction: What the model is told to do with each request.
            examples: At least 2 examples, or their requests as strings.
            scorer: Judges a reply to an example, as in `Task`.
            seed: Decides the splits.
            options: The other keywords of `Task`, such as `positive` and `negative`.

        Returns:
            The task. Its train split is empty unless `options` gives one.

        Raises:
            InputError: There are too few examples, `options` gives validation or test, or `Task` refuses an argument.

        Examples:
            >>> requests = ["Say hello.", "Name a fruit.", "Name a city."]
            >>> il.Task.from_examples("shout", "Reply in capitals.", requests, lambda example, text: text.isupper())
        """
        if given := sorted(options.keys() & {"validation", "test"}):
            raise InputError(f"from_examples makes {given[0]} itself. For your own splits call Task(...).")
        pool = shuffled(_items("examples", examples, Example), seed)
        if len(pool) < 2:
            raise InputError(f"Validation and test need at least 2 examples between them, not {len(pool)}.")
        pool.sort(key=lambda example: example.kind)
        test = [example for i, example in enumerate(pool) if i % 3 != 1]
        return cls(name, instruction, scorer, validation=pool[1::3], test=test, **options)

    @property
    def judge_name(self) -> str:
        """What scores success: "rule", a judge's name, or the name of the user's function."""
        return scorer_of(self.scorer).name

    def score(self, examples: Sequence[Example], texts: Sequence[str]) -> list[float | None]:
        """Run the task's scorer on some replies.

        Args:
            examples: Some of the task's examples.
            texts: A reply to each.

        Returns:
            Success from 0 to 1 for each reply, as the scorer itself gives it. It is None where the reply or the
            verdict can't be parsed, or a rule doesn't apply.

        Raises:
            InputError: There isn't one text for each example, or the scorer refuses one or returns another value.
            ModelError: The scorer's judge can't be loaded or reached.
        """
        both = zip(*_paired(examples, texts), strict=True)
        replies = [Reply(text, example.messages, self.instruction, example=example) for example, text in both]
        scorer = scorer_of(self.scorer)
        applies = [scorer.applies(reply.messages, reply.text) for reply in replies]
        values = iter(scorer.values(list(compress(replies, applies))))
        return [next(values) if does else None for does in applies]

    def accuracy(self, examples: Sequence[Example], texts: Sequence[str]) -> pd.DataFrame:
        """IFEval's strict and loose accuracy: of whole prompts, of their constraints, and of each kind.

        Args:
            examples: Some of the task's examples.
            texts: A reply to each.

        Returns:
            A row each for "prompts", "instructions" and every kind of constraint, with 95% intervals.

        Raises:
            InputError: The task has no constraints, there are no examples, or there isn't one text for each.
        """
        examples, texts = _paired(examples, texts)
        if (checks := scorer_of(self.scorer).constraints) is None or not examples:
            raise InputError(
                "accuracy takes some examples of a task with constraints, such as ifeval. Use score."
            )
        return accuracy_frame(list(map(checks, examples, texts)))

    def __repr__(self) -> str:
        sizes = ", ".join(f"{len(getattr(self, split))} {split}" for split in SPLITS)
        return f"<Task {self.name!r}: {sizes}, {len(self.positive)} pairs, scored by {self.judge_name}>"

    def _repr_html_(self) -> str:
        """The first validation examples. Test examples are better left unseen."""
        rows = [
            (shortened(instruction_of(self, one)), shortened(one.transcript), one.kind)
            for one in self.validation[:SHOWN_EXAMPLES]
        ]
        return preview(repr(self), ("instruction", "validation example", "kind"), rows, len(self.validation))

    def _check(self) -> None:
        check_types(self, str, "name", "instruction")
        check_types(self, bool, "system", "instruction_last")
        if self.system and self.instruction_last:
            raise InputError("A system turn comes first. Choose system=True or instruction_last=True.")
        if self.chat is not None:
            check_types(self, bool, "chat")
        if not callable(self.scorer) and not isinstance(self.scorer, Rule):
            raise InputError(f"scorer must be a function of (example, text), not {self.scorer!r}.")
        if self.max_new_tokens is not None:
            check_count("max_new_tokens", self.max_new_tokens)
            if self.max_new_tokens < (least := scorer_of(self.scorer).min_new_tokens):
                raise InputError(
                    f"{self.name} needs max_new_tokens of at least {least} to see that a reply is whole."
                )
        if not all(isinstance(value, str | int | float | None) for value in self.options.values()):
            raise InputError(f"options must hold only strings, numbers and None, not {self.options!r}.")
        examples = (*self.train, *self.validation, *self.test)
        instructed = all(instruction_of(self, example).strip() for example in examples)
        needed = dict(
            name=self.name.strip(), instruction=instructed, validation=self.validation, test=self.test
        )
        for name, value in needed.items():
            if not value:
                raise InputError(f"The task's {name} is empty. Fill it in.")
        if "" in self.stop:
            raise InputError("stop holds an empty string, which would end every reply at once. Remove it.")
        if len(self.positive) != len(self.negative):
            raise InputError(
                f"positive has {len(self.positive)} items and negative has {len(self.negative)}. "
                "They are pairs: give equally many."
            )
        seen: dict[tuple[str, str], str] = {}
        for split in SPLITS:
            for example in getattr(self, split):
                instruction = instruction_of(self, example)
                if example.history:  # A chat that gives no prompt is refused before any work.
                    prompt_of(example, instruction, instruction_last=self.instruction_last)
                if (key := (instruction, example.transcript)) in seen:
                    raise InputError(
                        f"{example.transcript!r} is in {seen[key]} and again in {split}. "
                        "A repeat makes results look surer than they are: keep one copy."
                    )
                seen[key] = split
        held = {_asked(one.history, one.text): split for split in SPLITS[1:] for one in getattr(self, split)}
        for shown in self.positive + self.negative:
            if (asked := _asked(shown.history, shown.prompt)) in held:
                raise InputError(
                    f"{shown.prompt!r} is a demonstration and is also in {held[asked]}. "
                    "Latent methods would be scored on what they were fitted to: use other prompts."
                )


takes_keywords_of(Task, but=("validation", "test"))(vars(Task)["from_examples"].__func__)


def _asked(history: History, text: str) -> str:
    """A chat, whatever its system turn says."""
    return transcript([message for message in history if message["role"] not in SYSTEM_ROLES], text)


def instruction_of(task: Task, example: Example) -> str:
    """An example's own instruction, or else its task's."""
    return example.instruction or task.instruction


def _paired(examples: Any, texts: Any) -> tuple[tuple[Example, ...], tuple[str, ...]]:
    examples = _items("examples", examples, Example)
    texts = _items("texts", texts, str)
    if len(examples) != len(texts):
        raise InputError(f"Got {len(examples)} examples and {len(texts)} texts. Give one text for each.")
    return examples, texts


def _items(name: str, values: Any, cls: Callable[[str], T]) -> tuple[T, ...]:
    assert isinstance(cls, type)
    # A set is refused because its order, and so the seeded split, changes from run to run.
    if isinstance(values, str | bytes | Mapping | set | frozenset) or not isinstance(values, Iterable):
        raise InputError(f"{name} must be a list, not a {type(values).__name__}.")
    check_not_table(name, values)
    items = tuple(cls(value) if isinstance(value, str) else value for value in values)
    for i, item in enumerate(items):
        if not isinstance(item, cls):
            wanted = "a string" if cls is str else f"a string or il.tasks.{cls.__name__}"
            raise InputError(f"{name}[{i}] must be {wanted}, not {item!r}.")
    return items

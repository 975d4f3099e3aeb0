"""A study's checks, and how stored work is kept true to them.

No digest can tell what a function does. So a job stores the check's answer to every reply that it asked about, and
a later run uses that job only if the check still gives all of those answers.
"""

import uuid
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from instrlens.results import digest
from instrlens.scoring import Check, Rule, Scorer, ask
from instrlens.studies.schedule import Job


@dataclass(frozen=True)
class Judged:
    """How one dataset's replies are judged, in one run of a study."""

    check: Rule | Check
    max_new_tokens: int | None
    run: str = field(default_factory=lambda: uuid.uuid4().hex)

    def job(self, key: str, call: Callable[..., dict[str, Any]]) -> Job:
        """A job whose call takes the keywords `check` and `max_new_tokens`."""
        scorer = Scorer.of(self.check)
        key = digest([key, scorer.name, scorer.rule, scorer.when is None, self.max_new_tokens])
        return Job(key, partial(_recorded, call, self.check, self.max_new_tokens, self.run), True)

    def changes(self, value: Mapping[str, Any]) -> list[str]:
        """The replies in a job's value that the check now judges otherwise."""
        if value["run"] == self.run:
            return []
        return [
            reply or repr(messages)
            for reply, messages, said in value["answers"]
            if _answer(self.check, reply, messages) != said
        ]


def first_value(jobs: Sequence[Job], judged: Judged | None) -> Generator[list[Job], Any, Any]:
    """The first job's value. A stored one that another check gave leads on to a job of its own, and is kept."""
    job, *later = jobs
    value = yield [job, *later]
    if judged is None:
        return value
    while changes := judged.changes(value):
        job = job._replace(key=digest([job.key, changes]))
        value = yield [job, *later]
    return value["value"]


def _answer(rule: Rule | Check, reply: str | None, messages: Any) -> bool:
    """What the check says of a reply or, with none, whether the rule applies."""
    if reply is None:
        return Scorer.of(rule).applies(messages)
    return ask(rule.check if isinstance(rule, Rule) else rule, reply, messages)


def _recorded(
    call: Callable[..., Any], rule: Rule | Check, max_new_tokens: int | None, run: str
) -> dict[str, Any]:
    answers: list[Any] = []

    def record(reply: str | None, messages: Any) -> bool:
        answers.append([reply, messages, _answer(rule, reply, messages)])
        return answers[-1][-1]

    record.__name__ = Scorer.of(rule).name
    check = Rule(rule.text, record, partial(record, None)) if isinstance(rule, Rule) else record
    return {"value": call(check=check, max_new_tokens=max_new_tokens), "answers": answers, "run": run}

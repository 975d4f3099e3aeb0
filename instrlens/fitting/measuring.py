"""Measure a fitted table on requests that it didn't learn from, and choose a strength within the budget of harm."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from instrlens.datasets import shared_start
from instrlens.engine import Engine, Steering
from instrlens.fitting.checks import Checker
from instrlens.fitting.rows import Lesson
from instrlens.prompts import Encoded
from instrlens.scoring import Question
from instrlens.steering import FitReport, Generation, Tried, continue_prompts, is_broken

MAX_HARM = 0.1
SCALES = (1.0, 0.85, 0.7, 0.5)


@dataclass(frozen=True)
class Examination:
    """The requests on which a fit is measured.

    Attributes:
        held_out: Prompts, each with its lesson if it has one. Without a check, all have.
        asked: Each of `questions`, under the instruction.
        has_history: Whether the held-out prompts, and the first half of `asked`, follow earlier turns.
        covers_questions: Whether the rule applies to the questions. If not, to keep it there is no gain.
    """

    engine: Engine
    held_out: Sequence[tuple[Encoded, Lesson | None]]
    questions: Sequence[Question]
    asked: Sequence[Encoded]
    has_history: bool
    checker: Checker | None
    max_new_tokens: int
    progress: bool
    covers_questions: bool = True

    def report(self, max_harm: float, sources: dict[str, int]) -> FitReport:
        """A report that so far holds the unsteered model alone."""
        unsteered = self._judged(0.0, self._unsteered_replies)
        check = None if self.checker is None else self.checker.name
        return FitReport(unsteered, [], None, float(max_harm), check, sources, self.engine.model.provenance())

    def weaken(
        self, report: FitReport, scaled: Callable[[float], Steering], scales: Sequence[float] = SCALES
    ) -> FitReport:
        """The report with ever weaker tables, until one is within the budget. That one is chosen if it helps."""
        for scale in scales:
            if report.is_within_budget:
                break
            tried = self._judged(scale, self._replies(scaled(scale)))
            report = replace(report, tried=[*report.tried, tried])
        is_fit = report.is_within_budget and report.helps(report.tried[-1])
        return replace(report, chosen=len(report.tried) - 1 if is_fit else None)

    @cached_property
    def _unsteered_replies(self) -> list[Generation]:
        return self._replies(None)

    def _replies(self, steer: Steering | None) -> list[Generation]:
        """The replies to the held-out prompts, and then to the questions."""
        held_out = [prompt for prompt, _ in self.held_out]
        half = len(self.asked) // 2
        # A batch reads its shared start once, so questions after one history go together.
        parts = (
            [held_out, self.asked[:half], self.asked[half:]]
            if self.has_history
            else [[*held_out, *self.asked]]
        )
        replies = []
        for prompts in parts:
            replies += continue_prompts(
                self.engine, prompts, steer, self.max_new_tokens, progress=self.progress
            )
        return replies

    def _judged(self, scale: float, replies: Sequence[Generation]) -> Tried:
        count = len(self.held_out)
        unsound = [not is_sound(reply) for reply in replies]
        if self.checker is None:
            lessons = [lesson for _, lesson in self.held_out if lesson is not None]
            passes = list(map(_follows, lessons, replies, self._unsteered_replies))
        else:
            passes = [self.checker.passes(reply.text) for reply in replies]
        kept = [passed and not failed for passed, failed in zip(passes, unsound, strict=False)]
        answers = zip(self.questions, replies[count:], strict=True)
        right = [question.is_answered_by(reply.text) for question, reply in answers]
        return Tried(scale, kept[:count], kept[count:] if self.covers_questions else [], right, unsound)


def is_sound(reply: Generation) -> bool:
    """Whether a reply neither loops, nor recites the instruction, nor is broken."""
    return not reply.flags and not is_broken(reply.text, "")


def _follows(lesson: Lesson, reply: Generation, unsteered: Generation) -> bool:
    """Whether a reply follows the given one further than the unsteered reply does, or as far as either goes."""
    given = lesson.reply.tolist()
    said = reply.with_end.tolist()
    reach = shared_start(given, said)
    return reach == min(len(given), len(said)) or reach > shared_start(given, unsteered.with_end.tolist())

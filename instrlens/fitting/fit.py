"""The course of a fit, from a user's prompts to a table within the budget of harm.

1. Hold some prompts out. If there are no replies, gather some that pass the check.
2. Measure the unsteered model, on the held-out prompts and on everyday questions.
3. Add practice: right answers to other such questions, which keep the rule.
4. Learn the table.
5. Measure it. If it is over the budget, practise once more, and then weaken it until it is within.
"""

import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import torch

from instrlens.engine import Engine, Model, Steering, running
from instrlens.errors import FitError, InputError, Interrupted, check_count, check_finite, warn
from instrlens.fitting.checks import Checker
from instrlens.fitting.gathering import Gathered, Gatherer
from instrlens.fitting.measuring import SCALES, Examination
from instrlens.fitting.practice import Form, answers_in_form, shared_form, stressed
from instrlens.fitting.rows import Lesson, preserving_lessons, reply_lessons
from instrlens.fitting.training import Best, Course, FitPlan, fit_table, held_out_places, split
from instrlens.models import fingerprint
from instrlens.prompts import (
    Encoded,
    PromptLike,
    as_prompt_list,
    marks_other_text,
    text_of,
    without_history,
    wordings_of,
)
from instrlens.results import show
from instrlens.scoring import Question, asking, hides_history, in_layouts, split_questions
from instrlens.steering import FitReport, HeadBoost, check_paired, encode_all

GATHERED_TOKENS = 32
# As many as `generate` gives. With fewer, a wordy unsteered reply is cut before its answer, which hides harm.
MEASURED_TOKENS = 64

T = TypeVar("T", bound=Steering)


@dataclass(frozen=True)
class Fit:
    """One call of `HeadBoost.fit`, which describes these. `blank` is a table of zeros on the right span."""

    model: Model
    engine: Engine
    blank: Steering
    plan: FitPlan
    checker: Checker | None
    teacher: Model | None
    max_harm: float | None
    practised: Sequence[Question]
    questions: Sequence[Question]
    max_new_tokens: int | None
    end_turn: bool
    span: str
    progress: bool
    running: dict[str, Any]

    def __post_init__(self) -> None:
        if self.max_new_tokens is not None:
            check_count("max_new_tokens", self.max_new_tokens)
        if self.max_harm is not None:
            check_finite("max_harm", self.max_harm)
            if not 0 <= self.max_harm <= 1:
                raise InputError(f"max_harm is a share of right answers, from 0 to 1, not {self.max_harm}.")

    def run(self, given: Any, replies: Any, preserve: Any, make: Callable[..., T]) -> T:
        """The table, as `make` builds it from the fields of a `HeadBoost`."""
        check_paired("replies", given, replies)
        prompts = as_prompt_list(given)
        encoded, lessons, sources = self._lessons(prompts, replies)
        wordings = wordings_of(encoded, self.span)
        tokenizer = self.engine.model.tokenizer
        is_one_rule = not any(
            marks_other_text(one.spans[self.span], tokenizer, wordings[:1]) for one in encoded
        )
        rng = random.Random(int(self.plan.seed))
        out = held_out_places(encoded, self.plan.held_out, rng)
        share = len(out) / len(encoded) if isinstance(self.plan.held_out, Sequence) else self.plan.held_out
        taught = [lesson for at, lesson in lessons.items() if at not in out]
        taught_out = [lesson for at, lesson in lessons.items() if at in out]
        if not taught:
            raise InputError("Only held-out prompts got a reply. Hold out fewer, or give more prompts.")
        kept, kept_out = split(self._preserved(prompts, preserve), share, rng)
        course = Course(taught, taught_out, kept, kept_out)
        build = partial(make, instruction=text_of(wordings[0]), wordings=wordings)
        best = Best(torch.zeros(len(self.engine.model.attention_layers), self.engine.model.n_heads))
        learn = partial(
            fit_table, self.engine, span=self.span, plan=self.plan, rng=rng, progress=self.progress, best=best
        )
        if self.max_harm is None:
            with _keeping(best, build):
                learn(course)
            if not best.bias.any():
                raise FitError(None, None)
            return build(bias=best.bias, losses=best.losses)

        texts = [lesson.text(self.engine.model) for lesson in lessons.values()]
        form = shared_form(texts, are_whole=self.end_turn) if is_one_rule else None
        checker = self.checker or (Checker(form) if form else None)
        held_out = [(encoded[at], lessons.get(at)) for at in sorted(out)]
        examination = replace(
            self._examination(prompts, held_out, taught, checker), covers_questions=preserve is not True
        )
        report = examination.report(self.max_harm, sources)
        if report.unsteered.keeping == 1 and self.checker is not None:
            raise FitError(report, None)
        practice = []
        if is_one_rule and checker is not None and preserve is not True:
            practice = self._practice(prompts, form, checker)
            course = course.with_practice(*split(practice, share, rng))
            report = replace(report, sources=sources | {"for practice": len(practice)})
        may_go_on = bool(practice) and self.plan.steps is None
        with _keeping(best, build):
            return _within_budget(partial(learn, course), best, build, examination, report, may_go_on)

    def _lessons(
        self, prompts: Sequence[PromptLike], replies: Any
    ) -> tuple[list[Encoded], dict[int, Lesson], dict[str, int]]:
        """The encoded prompts, the lessons of those that have a reply, and how many replies came from where."""
        adapter = self.engine.model
        chat = self.running["chat"]
        if replies is not None:
            given = reply_lessons(adapter, prompts, replies, self.blank, chat, self.end_turn)
            self._check_given(given)
            return [lesson.prompt for lesson in given], dict(enumerate(given)), {"yours": len(given)}
        if self.checker is None:
            raise InputError(
                "Give a reply for each prompt, or check= to have the fit find replies that pass."
            )
        encoded = encode_all(adapter, prompts, self.blank, chat)
        found = self._gatherer(self.checker).replies(prompts)
        return encoded, self._as_lessons(encoded, found), found.sources

    def _check_given(self, lessons: Sequence[Lesson]) -> None:
        """Warn of whole replies that fail the user's own check."""
        if self.checker is None or not self.end_turn:
            return
        verdicts = [self.checker.passes(lesson.text(self.engine.model)) for lesson in lessons]
        if failing := Counter(verdicts)[False]:
            warn(
                f"{failing} of your {len(lessons)} replies fail the check, and the fit learns them all the same. The "
                f"first is reply {verdicts.index(False)}. Mend those replies, or the check."
            )

    def _as_lessons(self, prompts: Sequence[Encoded], found: Gathered) -> dict[int, Lesson]:
        """A reply that was cut off doesn't end its turn."""
        return {
            at: Lesson.of(
                self.engine.model, prompts[at], reply.text, ends=self.end_turn and reply.stop_reason == "end"
            )
            for at, reply in found.replies.items()
        }

    def _gatherer(self, checker: Checker) -> Gatherer:
        room = self.max_new_tokens or GATHERED_TOKENS
        return Gatherer(
            self.model, self.teacher, checker, self.span, self.plan.seed, room, self.progress, self.running
        )

    def _under_rule(self, prompts: Sequence[PromptLike], questions: Sequence[Question]) -> list[Encoded]:
        return in_layouts(self.engine.model.encoder(self.running["chat"]), prompts, questions, self.span)

    def _preserved(self, prompts: Sequence[PromptLike], preserve: Any) -> list[Lesson]:
        if isinstance(preserve, bool):
            preserve = (
                self._under_rule(list(map(without_history, prompts)), self.practised) if preserve else ()
            )
        return preserving_lessons(self.engine, preserve, self.blank, self.running["chat"])

    def _practice(self, prompts: Sequence[PromptLike], form: Form | None, checker: Checker) -> list[Lesson]:
        """Lessons from the practice questions. They are asked with no history, which costs far less."""
        encoder = self.engine.model.encoder(self.running["chat"])
        layout = without_history(prompts[0])
        asked = [asking(encoder, layout, question.text, self.span) for question in self.practised]
        encoded = list(map(encoder, asked))
        if form is not None:
            lessons = answers_in_form(self.engine, self.practised, encoded, form, checker, self.progress)
            if lessons or self.checker is None:
                return lessons
        found = self._gatherer(checker).right_answers(self.practised, asked)
        return [
            stressed(lesson, self.practised[at]) for at, lesson in self._as_lessons(encoded, found).items()
        ]

    def _examination(
        self,
        prompts: Sequence[PromptLike],
        held_out: Sequence[tuple[Encoded, Lesson | None]],
        taught: Sequence[Lesson],
        checker: Checker | None,
    ) -> Examination:
        """Half of the questions come after the longest history, and half with none, where a boost acts most."""
        encoder = self.engine.model.encoder(self.running["chat"])
        if any(hides_history(encoder, prompt) for prompt in prompts):
            warn(
                "These chats are encoded already, so the harm is measured on questions with no history. To measure "
                "it after their histories too, give the messages in place of il.encode's output."
            )
        short = list(map(without_history, prompts))
        has_history = any(brief is not whole for brief, whole in zip(short, prompts, strict=True))
        half = len(self.questions) // 2
        asked = self._under_rule(prompts, self.questions[:half]) + self._under_rule(
            short, self.questions[half:]
        )
        given = [lesson for _, lesson in held_out if lesson is not None] if held_out else taught
        room = self.max_new_tokens or max([MEASURED_TOKENS, *(len(lesson.reply) for lesson in given)])
        return Examination(
            self.engine, held_out, self.questions, asked, has_history, checker, room, self.progress
        )


def _within_budget(
    learn: Callable[[], None],
    best: Best,
    build: Callable[..., T],
    examination: Examination,
    unsteered: FitReport,
    may_go_on: bool,
) -> T:
    """Learn a table, and give the strongest multiple of it that helps and is within the budget."""

    def measure(report: FitReport, scales: Sequence[float]) -> FitReport:
        return examination.weaken(report, lambda scale: build(bias=scale * best.bias), scales)

    learn()
    if not best.bias.any():
        raise FitError(unsteered, None)
    report = measure(unsteered, SCALES[:1])
    if may_go_on and not report.is_within_budget:
        first = best.bias
        learn()
        if not best.bias.equal(first):
            report = measure(unsteered, SCALES[:1])
    report = measure(report, SCALES[1:])
    if report.chosen is None:
        raise FitError(report, build(bias=best.bias, losses=best.losses))
    if not report.sees_losses:
        warn(report.blind_spot)
    return build(bias=report.tried[report.chosen].scale * best.bias, losses=best.losses, report=report)


@contextmanager
def _keeping(best: Best, build: Callable[..., Steering]) -> Iterator[None]:
    """Give whatever stops a fit the best table so far, as its `result`. A table of zeros is not kept."""
    try:
        yield
    except KeyboardInterrupt:
        if not best.bias.any():
            raise
        table = build(bias=best.bias, losses=best.losses)
        raise Interrupted(table, "The fit was cut short, so the harm of its table is not measured") from None
    except Exception as error:
        vars(error)["result"] = build(bias=best.bias, losses=best.losses) if best.bias.any() else None
        raise


def fit_head_boost(
    cls: type[HeadBoost],
    model: Model,
    prompts: Any,
    replies: Any,
    *,
    check: Any,
    teacher: Any,
    max_harm: Any,
    questions: Any,
    max_new_tokens: Any,
    seed: Any,
    sparsity: Any,
    preserve: Any,
    preserve_weight: Any,
    steps: Any,
    learning_rate: Any,
    held_out: Any,
    end_turn: Any,
    span: Any,
    chat: Any,
    fast: Any,
    memory_mb: Any,
    progress: Any,
) -> HeadBoost:
    """What `HeadBoost.fit` does."""
    plan = FitPlan(seed, sparsity, preserve_weight, steps, learning_rate, held_out)
    if torch.is_inference_mode_enabled():
        raise InputError("HeadBoost.fit needs gradients. Call it outside torch.inference_mode().")
    checker = None if check is None else Checker(check)
    if teacher is not None and checker is None:
        raise InputError("A teacher's replies must pass a check. Give check= too, or leave teacher= out.")
    practised, measured = split_questions(questions)
    with running(model, fast=fast, memory_mb=memory_mb) as engine:
        adapter = engine.model
        adapter.check_gradients()
        zeros = torch.zeros(len(adapter.attention_layers), adapter.n_heads)
        blank = cls(zeros, span=span, layer_kinds=adapter.hybrid_kinds)
        known = replace(blank, model=adapter.name_with_adapters, fingerprint=fingerprint(adapter))
        fit = Fit(
            model=model,
            engine=engine,
            blank=blank,
            plan=plan,
            checker=checker,
            teacher=teacher,
            max_harm=max_harm,
            practised=practised,
            questions=measured,
            max_new_tokens=max_new_tokens,
            end_turn=end_turn,
            span=span,
            progress=progress,
            running={"chat": chat, "fast": fast, "memory_mb": memory_mb},
        )
        boost = fit.run(prompts, replies, preserve, partial(replace, known))
    if progress and boost.report is not None:
        show(boost.report)
    return boost

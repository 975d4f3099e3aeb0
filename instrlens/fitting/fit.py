"""A fit, from a user's prompts to a method and its report.

1. Hold some prompts out. Measure the unsteered model on them, and on built-in questions and open requests.
2. Take the other prompts, and fill up with other built-in requests.
3. Give each a reply that keeps the rule: the user's, or else the model's own with the least change that passes.
4. Train the method on those replies.
5. Measure it as in step 1, and refuse it if it doesn't help or is over the budget of harm.

With `max_harm=None` it learns the user's replies alone, and stops when the loss on the held-out ones no longer falls.
"""

import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

import torch

from instrlens.engine import Engine, adapter_of, running
from instrlens.errors import FitError, InputError, faults_in, warn
from instrlens.fitting.gathering import Gathered, first_replies
from instrlens.fitting.learning import Learning
from instrlens.fitting.measuring import Measuring
from instrlens.fitting.options import FitOptions
from instrlens.fitting.requests import filling, held_out_places, marked_prompts, new_requests
from instrlens.fitting.rows import TrainingRow, given_rows
from instrlens.fitting.splicing import MOST_EXAMPLES
from instrlens.fitting.targets import own_rows, preserved_rows
from instrlens.models import fingerprint
from instrlens.prompts import PromptLike, text_of, using_date, wordings_of
from instrlens.results import show, stage
from instrlens.scoring import NOT_APPLICABLE, PASSES, describe_limit
from instrlens.steering import (
    FEWEST_FAILURES,
    FitReport,
    FittedMethod,
    InstABoost,
    blank_method,
    check_paired,
    encode_all,
)

M = TypeVar("M", bound=FittedMethod)


class Fit:
    """The work of a fit that doesn't depend on the kind of method, which is done once for all kinds.

    Attributes:
        prompts: The user's, each with its span marked.
        given: The rows of the user's replies, by their prompts' places.
        held_out: The places of the prompts that are not learnt.
    """

    def __init__(self, prompts: Any, replies: Any, options: FitOptions) -> None:
        if torch.is_inference_mode_enabled():
            raise InputError("A fit needs gradients. Call it outside torch.inference_mode().")
        if replies is None and not options.scorers:
            raise InputError(
                "Give a reply for each prompt, or check= to have the fit find replies that pass."
            )
        check_paired("replies", prompts, replies)
        self.options = options
        self.prompts = marked_prompts(prompts, options)
        model = adapter_of(options.model)
        model.check_gradients()
        on_span = InstABoost(0.0, span=options.span)  # It refuses a prompt that lacks the span.
        with using_date(options.encoder.now):
            self.encoded = encode_all(model, self.prompts, on_span, options.chat)
            self.given = {} if replies is None else self._given_rows(replies)
            others = [] if isinstance(options.preserve, bool) else options.preserve
            with faults_in("In preserve"):
                self.preserved = encode_all(model, marked_prompts(others, options), on_span, options.chat)
        self._warn_of_failing_replies()
        self.held_out = held_out_places(self.encoded, options)
        self.learnt = [at for at in range(len(self.prompts)) if at not in self.held_out]

    def run(self, kind: type[M]) -> M:
        """What `fit` does."""
        options = self.options
        if options.max_harm is None:
            return self.train(kind)
        # A model that it can't steer, and a lack of examples, are refused before the long work.
        self._blank(kind)
        with stage("Finding examples"):
            _ = self.examples
        with self._running() as engine:
            with stage("1/4 Measuring unsteered"):
                unsteered = self._measuring.unsteered
            report = FitReport(
                unsteered,
                tried=[],
                chosen=None,
                max_harm=float(options.max_harm),
                check=", ".join(scorer.name for scorer in options.scorers) or None,
                sources={},
                provenance=engine.model.provenance(),
                judged=describe_limit(options.max_new_tokens),
                left_out=self._measuring.left_out,
                method=kind.__name__,
            )
            if report.unsteered.keeping == 1 and report.unsteered.n_judged >= FEWEST_FAILURES:
                raise FitError(report, None)
            with stage("2/4 Writing replies to learn"):
                report = replace(report, sources=dict(self.targets.sources))
            with self._learning(engine, kind, "3/4 Training") as learning:
                if not learning.has_learnt:
                    raise FitError(report, None)
                with stage("4/4 Measuring steered"):
                    report = replace(report, tried=[self._measuring.of(learning.best)])
        helps = report.helps(report.tried[0])
        method = replace(learning.best, report=replace(report, chosen=0 if helps else None))
        if not (helps and report.is_within_budget):
            raise FitError(report, method)
        if not report.sees_losses:
            warn(report.blind_spot)
        if options.progress:
            show(method.report)
        return method

    def train(self, kind: type[M]) -> M:
        """A method of this kind, which is not measured."""
        self._blank(kind)  # A model that it can't steer is refused before the long work.
        with stage("1/2 Writing replies to learn"):
            _ = self.targets
        with self._running() as engine, self._learning(engine, kind, "2/2 Training") as learning:
            if not learning.has_learnt:
                raise FitError(None, None)
            return learning.best

    @cached_property
    def targets(self) -> Gathered:
        """The rows to learn, and where their replies came from."""
        options = self.options
        with self._running() as engine:
            if options.max_harm is None:
                solved = self._solved
                rows = {at: row for at, row in solved.rows.items() if at not in self.held_out}
                found = solved._replace(rows=rows)
                fill = self._fill if options.preserve is True else []
            else:
                requests = [self.prompts[at] for at in self.learnt]
                given = {place: self.given[at] for place, at in enumerate(self.learnt) if at in self.given}
                fill = self._fill if options.preserve is True else []
                requests += [] if fill else self._fill
                found = own_rows(engine, options, requests, given, self.examples)
            preserved = preserved_rows(engine, [*self.preserved, *map(options.encoder, fill)])
        if not found.rows:
            raise InputError("Only held-out prompts got a reply. Hold out fewer, or give more prompts.")
        found.rows.update(enumerate(preserved, start=max(found.rows) + 1))
        found.sources["preserved"] = len(preserved)
        return found._replace(sources=+found.sources)

    @cached_property
    def examples(self) -> list[TrainingRow]:
        """The replies that show how the rule is kept: the user's, or else the first that are found."""
        rows = [row for at, row in self._solved.rows.items() if at not in self.held_out]
        return [row for row in rows if self.options.applies(row.prompt)]

    @cached_property
    def _solved(self) -> Gathered:
        """The user's replies, or else ones that pass. A fit that goes on to the model's own needs only a few."""
        if any(self.options.applies(row.prompt) for row in self.given.values()):
            return Gathered.of(self.given, "yours")
        with self._running():
            if self.options.max_harm is None:
                return first_replies(self.options, dict(enumerate(self.prompts)), len(self.prompts))
            return first_replies(self.options, {at: self.prompts[at] for at in self.learnt}, MOST_EXAMPLES)

    @cached_property
    def _fill(self) -> list[PromptLike]:
        held_out = [self.encoded[at] for at in self.held_out]
        return filling(self.options, [self.prompts[at] for at in self.learnt], held_out)

    @cached_property
    def _measuring(self) -> Measuring:
        learnt = [*(self.encoded[at] for at in self.learnt), *self.preserved]
        layouts = [self.prompts[at] for at in self.held_out]
        return Measuring(self.options, *new_requests(self.options, self.prompts, layouts, learnt))

    @contextmanager
    def _running(self) -> Iterator[Engine]:
        options = self.options
        with (
            running(options.model, fast=options.fast, memory_mb=options.memory_mb) as engine,
            using_date(options.encoder.now),
        ):
            yield engine

    @contextmanager
    def _learning(self, engine: Engine, kind: type[M], label: str) -> Iterator[Learning[M]]:
        """Train, under that label. Whatever stops that, or the block, gets the best method so far."""
        learning = Learning(engine, self.options, self._blank(kind))
        rows = list(self.targets.rows.values())
        # The held-out prompts of a report must not choose the method too.
        solved = self._solved.rows if self.options.max_harm is None else {}
        validation = [solved[at] for at in self.held_out if at in solved]
        with learning.keeping_best():
            with stage(label):
                learning.run(rows, validation, random.Random(int(self.options.seed)))
            yield learning

    def _blank(self, kind: type[M]) -> M:
        """A method that changes nothing yet, and records what it is for."""
        model = adapter_of(self.options.model)
        wordings = wordings_of(self.encoded, self.options.span)
        return replace(
            blank_method(kind, model, [prompt.spans for prompt in self.encoded], self.options.span),
            model=model.name_with_adapters,
            fingerprint=fingerprint(model),
            instruction=text_of(wordings[0]),
            wordings=wordings,
        )

    def _given_rows(self, replies: Any) -> dict[int, TrainingRow]:
        """The user's replies, checked and encoded. A fit that has a check finds its own in place of a None."""
        options = self.options
        is_listed = isinstance(replies, Iterable) and not isinstance(replies, str)
        replies = list(replies) if is_listed else replies
        if is_listed and len(self.prompts) == 1:  # One prompt may have several replies.
            self.prompts *= len(replies)
            self.encoded *= len(replies)
        places = list(range(len(self.prompts)))
        if is_listed and len(replies) == len(places) and options.scorers and options.max_harm is not None:
            places = [at for at in places if replies[at] is not None]
            replies = [replies[at] for at in places]
            if not places:
                return {}
        prompts = [self.encoded[at] for at in places]
        rows = given_rows(adapter_of(options.model), prompts, replies, options.chat, options.end_turn)
        return dict(zip(places, rows, strict=True))

    def _warn_of_failing_replies(self) -> None:
        options = self.options
        if not options.scorers or not options.end_turn:
            return
        model = adapter_of(options.model)
        verdicts = {at: options.verdict(row.prompt, row.text(model)) for at, row in self.given.items()}
        if failing := [at for at, verdict in verdicts.items() if verdict not in (PASSES, NOT_APPLICABLE)]:
            warn(
                f"{len(failing)} of your {len(verdicts)} replies fail the check, and the fit learns them all the same. "
                f"The first is reply {failing[0]}, whose verdict is {verdicts[failing[0]]!r}. Mend those, or the check."
            )

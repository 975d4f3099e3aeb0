"""Measure a method against the unsteered model, on requests that its fit didn't learn from."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from instrlens.engine import Steering
from instrlens.fitting.options import FitOptions, joint_verdict
from instrlens.fitting.requests import Request
from instrlens.scoring import (
    ANY_REPLY,
    NOT_APPLICABLE,
    OPEN,
    PASSES,
    Trial,
    evaluate_rules,
    find_answer,
    is_sound,
    measure_harm,
)
from instrlens.steering import ScaleResult


class Measuring:
    """Some requests, with the `unsteered` model's result on them. `left_out` counts those that can't be used."""

    def __init__(self, options: FitOptions, requests: Sequence[Request], left_out: dict[str, int]) -> None:
        self.options = options
        self.requests = requests
        self.left_out = left_out
        self.scorers = [*(options.scorers or [ANY_REPLY]), *options.kept_scorers]
        self.before = self._trials(None)
        self.unsteered = self._result(0.0, self.before)

    def of(self, steer: Steering) -> ScaleResult:
        """A method's result, with its losses."""
        after = self._trials(steer)
        prompts = [request.prompt for request in self.requests]
        questions = [request.question for request in self.requests]
        losses = measure_harm(
            prompts, questions, self.scorers, self.before, after, len(self.options.scorers) or 1
        )
        return replace(self._result(1.0, after), losses=list(losses))

    def _trials(self, steer: Steering | None) -> list[Trial]:
        """The greedy replies to the requests, under each scorer."""
        options = self.options
        groups = [
            evaluate_rules(
                options.model,
                [request.prompt for request in group],
                self.scorers,
                steer=steer,
                max_new_tokens=options.max_new_tokens,
                progress=options.progress,
                **options.running,
            )
            for _, group in groupby(self.requests, lambda request: request.group)
        ]
        return [
            replace(parts[0], replies=[reply for part in parts for reply in part.replies])
            for parts in zip(*groups, strict=True)
        ]

    def _result(self, scale: float, trials: Sequence[Trial]) -> ScaleResult:
        options = self.options
        result = ScaleResult(scale, [], [], [], [])
        n_taught = len(options.scorers)
        for at, (prompt, _, question) in enumerate(self.requests):
            reply = trials[0].replies[at]
            verdicts = [str(trial.replies[at].verdict) for trial in trials]
            if question and options.preserve is True:
                verdicts[:n_taught] = [NOT_APPLICABLE] * n_taught
            verdict = joint_verdict(verdicts[: n_taught or 1])
            result.verdicts.append(verdict)
            result.unsound.append(not is_sound(prompt, reply))
            if question and question.answer:
                result.right.append(bool(find_answer(question, reply.text)))
            if n_taught and verdict != NOT_APPLICABLE:
                built_in = (
                    result.kept_on_open if question and question.kind == OPEN else result.kept_on_questions
                )
                (built_in if question else result.kept).append(verdict == PASSES)
            for scorer, own in zip(self.scorers, verdicts, strict=True):
                if len(self.scorers) > 1 and scorer is not ANY_REPLY and own != NOT_APPLICABLE:
                    result.rules.setdefault(scorer.rule or scorer.name, []).append(own == PASSES)
        return result

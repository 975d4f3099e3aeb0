"""`evaluate`: measure one method on some prompts, for fits and comparisons alike."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from instrlens.engine import Model, Steering, running
from instrlens.prompts import Encoded
from instrlens.scoring.examples import Example
from instrlens.scoring.scorer import Reply, Score, Scorer
from instrlens.scoring.trials import ScoredReply, Trial
from instrlens.scoring.verdicts import FAILS, NOT_APPLICABLE, PASSES
from instrlens.steering import generate

Remember = Callable[[Callable[[], Any]], Any]
"""Gives what a function gives, perhaps from an earlier run. That is a plain JSON value."""


def evaluate(model: Model, prompts: Sequence[Encoded], scorer: Scorer, **options: Any) -> Trial:
    """`evaluate_rules` under one scorer."""
    return evaluate_rules(model, prompts, [scorer], **options)[0]


def evaluate_rules(
    model: Model,
    prompts: Sequence[Encoded],
    scorers: Sequence[Scorer],
    *,
    examples: Sequence[Example] = (),
    max_new_tokens: int | None = None,
    sound: bool = True,
    remember: Remember = lambda write: write(),
    steer: Steering | None = None,
    fast: bool = True,
    **options: Any,
) -> list[Trial]:
    """Write a greedy reply to each prompt, and give a trial of those replies under each scorer.

    Args:
        model: The model that answers.
        prompts: What it reads.
        scorers: Each gives every reply a verdict.
        examples: The example behind each prompt, if a scorer is a task's.
        max_new_tokens: Judge only so many tokens of each reply. None reads replies to their end.
        sound: Whether a reply that is unsound fails. If not, the scorer's own value counts.
        remember: Keeps the replies between runs.
        steer: The method to measure.
        fast: As in `generate`.
        **options: Its other keywords, such as `stop` and `progress`.
    """

    def write() -> list[Any]:
        with running(model, fast=fast):  # The checks of a model's first use are not timed.
            start = time.perf_counter()
            written = generate(
                model, prompts, steer=steer, max_new_tokens=max_new_tokens, fast=fast, **options
            )
            seconds = time.perf_counter() - start
        return [seconds, [[one.text, one.stop_reason, len(one.tokens)] for one in written]]

    seconds, written = remember(write)
    replies = []
    for at, (prompt, (text, stop_reason, _)) in enumerate(zip(prompts, written, strict=True)):
        reply = Reply.to(prompt, text, stop_reason, max_new_tokens)
        replies.append(replace(reply, example=examples[at]) if examples else reply)

    def trial(scorer: Scorer) -> Trial:
        scores = scorer.score(replies, asks_unsound=True)
        scored = [
            ScoredReply(
                request=reply.example.transcript if examples else prompt.text,
                kind=reply.example.kind if examples else "",
                text=text,
                stop_reason=stop_reason,
                success=_success(score, sound),
                fluency=None,
                relevance=None,
                unparsed=_unparsed(score),
                instruction=reply.example.instruction if examples else "",
                prompt_tokens=len(prompt.tokens),
                new_tokens=size,
                flags=score.flags,
                raw_success=_success(score, sound=False),
                verdict=score.verdict,
            )
            for prompt, reply, score, (text, stop_reason, size) in zip(
                prompts, replies, scores, written, strict=True
            )
        ]
        return Trial("", "", "", "", strength=None, layer=None, replies=scored, seconds=seconds)

    return list(map(trial, scorers))


def _success(score: Score, sound: bool) -> float | None:
    """What a reply adds to the rate of success. None leaves it out."""
    if score.verdict in (None, NOT_APPLICABLE):
        return None
    return (score.raw or 0.0) if score.verdict in (PASSES, FAILS) or not sound else 0.0


def _unparsed(score: Score) -> tuple[str, ...]:
    if score.verdict is None:
        return ("success",)
    return ("answer",) if score.verdict == FAILS and score.raw is None else ()

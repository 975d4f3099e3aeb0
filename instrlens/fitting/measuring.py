"""Measure a table on requests that its fit didn't learn from: held-out prompts, and questions with known answers."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from instrlens.datasets import shared_start
from instrlens.engine import Steering, adapter_of
from instrlens.errors import InputError, warn
from instrlens.fitting.options import FitOptions
from instrlens.fitting.rows import TrainingRow
from instrlens.prompts import Encoded, PromptLike, without_history
from instrlens.scoring import (
    FAILS,
    NOT_APPLICABLE,
    PASSES,
    UNSOUND,
    Example,
    Reply,
    ScoredReply,
    Scorer,
    evaluate,
    find_answer,
    in_prompts,
    not_asked,
)
from instrlens.steering import ScaleResult

Measure = Callable[[float, Steering], ScaleResult]
"""From a table's scale, and the table at that scale, to what its replies were like."""
ANY_REPLY = Scorer("any sound reply", lambda replies: [True] * len(replies))


class Request(NamedTuple):
    """A held-out prompt with any reply that was `given` for it, or a prompt that asks a `question`.

    A batch reads its shared start once, so the requests of one `group` are answered together.
    """

    prompt: Encoded
    group: int
    given: TrainingRow | None = None
    question: Example | None = None


def new_requests(
    options: FitOptions,
    prompts: Sequence[PromptLike],
    held_out: Sequence[tuple[Encoded, TrainingRow | None]],
    questions: Sequence[Example],
    learnt: Sequence[Encoded],
) -> tuple[list[Request], dict[str, int]]:
    """The requests to measure on, each once and none that is `learnt`; and how many were left out for what.

    Half of the questions come after the longest history, and half with none, where a boost acts most.
    """
    if any(
        isinstance(one, Encoded) and sum(m["role"] == "user" for m in one.messages) > 1 for one in prompts
    ):
        warn(
            "These chats are encoded already, so the harm is measured on questions with no history. To measure "
            "it after their histories too, give the messages in place of il.encode's output."
        )
    short = list(map(without_history, prompts))
    has_history = any(brief is not whole for brief, whole in zip(short, prompts, strict=True))
    requests = [Request(prompt, 0, row) for prompt, row in held_out]
    half = len(questions) // 2
    for group, layouts, some in ((1, prompts, questions[:half]), (2, short, questions[half:])):
        asked = map(options.encoder, in_prompts(options.encoder, layouts, some, options.span))
        requests += [
            Request(one, group * has_history, None, what) for one, what in zip(asked, some, strict=True)
        ]
    unlearnt = not_asked(questions, last_requests(learnt))
    texts = {prompt.text for prompt in learnt}
    new: dict[tuple[str, ...], Request] = {}
    left_out = Counter[str]()
    for request in requests:
        question = request.question
        key = tuple(question.request.casefold().split()) if question else (request.prompt.text,)
        if request.prompt.text in texts or (question and question not in unlearnt):
            left_out["that it learnt from"] += 1
        elif new.setdefault(key, request) is not request:
            left_out["that repeat another"] += 1
    if not any(request.question for request in new.values()):
        raise InputError(
            "The fit learns from every one of the questions, so none can show harm. Pass other questions=."
        )
    return list(new.values()), dict(left_out)


def last_requests(prompts: Sequence[Encoded]) -> list[str]:
    """The last turn of the user's in each prompt that has one."""
    turns = ([one["content"] for one in prompt.messages if one["role"] == "user"] for prompt in prompts)
    return [texts[-1] for texts in turns if texts]


def _answer(
    options: FitOptions, scorer: Scorer | None, requests: Sequence[Request], steer: Steering | None
) -> list[ScoredReply]:
    """The greedy reply to each request, with its verdict."""
    replies = []
    for _, group in groupby(requests, lambda request: request.group):
        replies += evaluate(
            options.model,
            [request.prompt for request in group],
            scorer or ANY_REPLY,
            steer=steer,
            max_new_tokens=options.max_new_tokens,
            progress=options.progress,
            **options.running,
        ).replies
    return replies


def measure_unsteered(
    options: FitOptions, scorer: Scorer | None, requests: Sequence[Request]
) -> tuple[ScaleResult, Measure]:
    """The unsteered model's result, and a function that gives a method's."""
    unsteered = _answer(options, scorer, requests, None)
    # Harm counts an unsound reply even where the rule doesn't apply.
    soundness = replace(ANY_REPLY, rule=scorer.rule if scorer else "")

    def measure(scale: float, steer: Steering | None) -> ScaleResult:
        replies = unsteered if steer is None else _answer(options, scorer, requests, steer)
        result = ScaleResult(scale, [], [], [], [])
        for request, reply, before in zip(requests, replies, unsteered, strict=True):
            verdict = str(reply.verdict)
            if request.question:
                result.right.append(bool(find_answer(request.question, reply.text)))
                if scorer is None or options.preserve is True:
                    verdict = NOT_APPLICABLE
            elif scorer is None and request.given and verdict == PASSES:
                verdict = PASSES if _follows(options, request.given, reply, before) else FAILS
            if verdict != NOT_APPLICABLE:
                (result.kept_on_questions if request.question else result.kept).append(verdict == PASSES)
            said = Reply.to(request.prompt, reply.text, reply.stop_reason, options.max_new_tokens)
            result.unsound.append(soundness.verdict(said) in UNSOUND)
            result.verdicts.append(verdict)
        return result

    return measure(0.0, None), measure


def _follows(options: FitOptions, given: TrainingRow, reply: ScoredReply, unsteered: ScoredReply) -> bool:
    """What stands for a check: a reply follows the given one further than the unsteered does, or to either's end."""
    said, before = (
        TrainingRow.of(
            adapter_of(options.model), given.prompt, one.text, ends=one.stop_reason == "end"
        ).reply.tolist()
        for one in (reply, unsteered)
    )
    wanted = given.reply.tolist()
    reach = shared_start(wanted, said)
    return reach == min(len(wanted), len(said)) or reach > shared_start(wanted, before)

"""The requests of a fit: the user's, the built-in ones that it learns from, and those that it is measured on."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle
from typing import Any, NamedTuple

from instrlens.datasets import as_request
from instrlens.errors import InputError, warn
from instrlens.fitting.options import FitOptions
from instrlens.prompts import (
    Chat,
    Encoded,
    PromptLike,
    as_prompt_list,
    rule_as_held,
    to_turns,
    without_history,
)
from instrlens.scoring import Example, Rule, in_prompts, not_asked, open_requests, split_questions

MOST_HELD_OUT = 32
N_REQUESTS = 128  # That a fit learns from. Built-in ones fill up the user's.
FEWEST_BUILT_IN = 32


class Request(NamedTuple):
    """A held-out prompt, or a prompt that asks a built-in `question`, which may be an open request.

    A batch reads its shared start once, so the requests of one `group` are answered together.
    """

    prompt: Encoded
    group: int
    question: Example | None = None


def marked_prompts(prompts: Any, options: FitOptions) -> list[PromptLike]:
    """The prompts as a list. In a chat that marks no instruction, that is the rule, or the system turn of several.

    With a check, a chat may come from a log, so its final reply is left out.
    """
    marked = as_prompt_list(prompts)
    rules = [rule.text for rule in options.checks if isinstance(rule, Rule)]
    for at, prompt in enumerate(marked):
        if not options.checks or not isinstance(prompt, Chat | list | tuple):
            continue
        chat = prompt if isinstance(prompt, Chat) else Chat(prompt, markup=True)
        has_tags = to_turns(chat, keep_tags=True) != to_turns(chat)
        if has_tags:
            continue
        if chat.instruction or not rules:
            is_logged = chat.messages[-1]["role"] == "assistant"
            request = replace(as_request(replace(chat, markup=False)), instruction=chat.instruction)
            marked[at] = request if is_logged else prompt
            continue
        if missing := [rule for rule in rules if not rule_as_held(chat, rule)]:
            raise InputError(f"Prompt {at}: the rule {missing[0]!r} is not in the system turn. Add it.")
        instruction = rule_as_held(chat, rules[0]) if len(options.checks) == 1 else None
        marked[at] = replace(as_request(replace(chat, markup=False)), instruction=instruction)
    return marked


def held_out_places(prompts: Sequence[Encoded], options: FitOptions) -> list[int]:
    """The places that are named, or else those of a share of the prompts, with all their copies.

    Those that a conditional rule covers are drawn apart from the others, so that it is both learnt and measured.
    """
    held_out = options.held_out
    if not prompts:
        raise InputError("There is nothing to fit. Give some prompts.")
    if isinstance(held_out, Sequence):
        if max(held_out, default=0) >= len(prompts) or len(set(held_out)) == len(prompts):
            raise InputError(f"held_out must name some of the places 0 to {len(prompts) - 1}, and not all.")
        return sorted(set(held_out))
    if not held_out:
        return []
    texts = list(dict.fromkeys(prompt.text for prompt in prompts))
    if len(texts) == 1:
        raise InputError("With one prompt, none can be held out. Give more, or pass held_out=0.")
    covered = {prompt.text for prompt in prompts if options.applies(prompt)}
    kinds = [[text for text in texts if (text in covered) == is_covered] for is_covered in (True, False)]
    rng = random.Random(int(options.seed))
    drawn = set[str]()
    for kind in kinds if all(kinds) and len(texts) > 2 else [texts]:
        share = min(held_out, MOST_HELD_OUT / len(texts))
        drawn.update(rng.sample(kind, min(max(round(share * len(kind)), 1), len(kind) - 1)))
    return [at for at, prompt in enumerate(prompts) if prompt.text in drawn]


def filling(
    options: FitOptions, prompts: Sequence[PromptLike], held_out: Sequence[Encoded]
) -> list[PromptLike]:
    """Built-in requests to learn from, a quarter of them open.

    Each takes the place of the last request in one of the user's prompts, and every second has no history.
    """
    count = max(N_REQUESTS - len(prompts), FEWEST_BUILT_IN)
    taken = _last_requests([*map(options.encoder, prompts), *held_out])
    opened = not_asked(open_requests()[0], taken)[: count // 4]
    questions = not_asked(split_questions(options.questions)[0], taken)[: count - len(opened)]
    layouts = cycle(layout for prompt in prompts for layout in (prompt, without_history(prompt)))
    return [
        in_prompts(options.encoder, [layout], [request], options.span)[0]
        for request, layout in zip([*opened, *questions], layouts, strict=False)
    ]


def new_requests(
    options: FitOptions,
    prompts: Sequence[PromptLike],
    held_out: Sequence[PromptLike],
    learnt: Sequence[Encoded],
) -> tuple[list[Request], dict[str, int]]:
    """The requests to measure on, each once and none that is `learnt`; and how many were left out for what.

    Half of the built-in ones have no history. The others follow the longest, of a held-out prompt if there is one.
    """
    if any(
        isinstance(one, Encoded) and sum(m["role"] == "user" for m in one.messages) > 1 for one in prompts
    ):
        warn(
            "These chats are encoded already, so the harm is measured on questions with no history. To measure "
            "it after their histories too, give the messages in place of il.encode's output."
        )
    questions = split_questions(options.questions)[1]
    opened = open_requests()[1]
    first = [*questions[: len(questions) // 2], *opened[::2]]
    second = [*questions[len(questions) // 2 :], *opened[1::2]]
    short = list(map(without_history, prompts))
    has_history = any(brief is not whole for brief, whole in zip(short, prompts, strict=True))
    requests = [Request(options.encoder(prompt), 0) for prompt in held_out]
    for group, layouts, some in ((1, held_out or prompts, first), (2, short, second)):
        asked = map(options.encoder, in_prompts(options.encoder, layouts, some, options.span))
        requests += [Request(one, group * has_history, what) for one, what in zip(asked, some, strict=True)]
    unlearnt = not_asked([*first, *second], _last_requests(learnt))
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
    if not any(request.question and request.question.answer for request in new.values()):
        raise InputError(
            "The fit learns from every one of the questions, so none can show harm. Pass other questions=."
        )
    return list(new.values()), dict(left_out)


def _last_requests(prompts: Sequence[Encoded]) -> list[str]:
    """The last turn of the user's in each prompt that has one."""
    turns = ([one["content"] for one in prompt.messages if one["role"] == "user"] for prompt in prompts)
    return [texts[-1] for texts in turns if texts]

"""Steered generation: batched, cached, and with finished rows dropped."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from instrlens.engine import Engine, Logits, Model, Prefix, Steering, running
from instrlens.errors import InputError, check_count
from instrlens.prompts import (
    Encoded,
    PromptLike,
    answer_in,
    check_fits,
    decode_after,
    is_templated,
    is_thinking,
    next_turn,
    turn_controls,
    without_controls,
)
from instrlens.steering.decoding import Decoder, Decoding, PatchedFrom, room_for
from instrlens.steering.degenerate import is_endless
from instrlens.steering.gate import Gated
from instrlens.steering.generated import Generation
from instrlens.steering.reading import encode_all, in_batches
from instrlens.steering.sampling import Sampler, prompt_seeds

GREEDY = Sampler()
# Most replies are short, so those that are read to their end get more room in stages.
STAGES = (64, 256, 1024)
LONGEST_WITH_REASONING = 4096  # One more stage, for a reply that thinks first.
LOOK_EVERY = 32  # Tokens between two looks for a loop in such a reply.


def generate(
    model: Model,
    prompts: PromptLike | Sequence[PromptLike],
    *,
    steer: Steering | None = None,
    max_new_tokens: int | None = 64,
    stop: str | Sequence[str] = (),
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    seed: int = 0,
    chat: bool | None = None,
    thinking: bool = False,
    fast: bool = True,
    memory_mb: float | None = None,
    progress: bool = True,
) -> list[Generation]:
    """Answer one prompt or many, each steered on its own spans.

    Args:
        model: The model that answers.
        prompts: One prompt or a list, in any form.
        steer: A method or a sum of methods, perhaps `Gated`. None doesn't steer.
        max_new_tokens: The most tokens in an answer. None reads each to its end, and stops early only in a loop, at
            1,024 tokens (4,096 with `thinking`), or where the context is full.
        stop: Strings that end an answer. Every end-of-turn token does too.
        temperature: 0 is greedy. Above 0, tokens are sampled.
        top_k: Sample from this many likeliest tokens only. It needs a temperature above 0.
        top_p: Sample from the likeliest tokens that make up this probability. Below 1, it needs a temperature too.
        seed: Each prompt samples from its own stream of it.
        chat: Whether to use the chat template. None uses it if there is one.
        thinking: Let a reasoning model think before it answers. The trace counts toward `max_new_tokens`, and is
            in each result's `text`. Its `answer` is what follows.
        fast: False runs the plain hook loop. So does a model on which the fast path can't be exact, with a warning.
            That loop makes one whole hooked pass for each token.
        memory_mb: Working MiB to aim for, above the weights. None is 512, or a third of what a GPU has free.
            It sets the size of one batch's cache.
        progress: Whether to show a progress bar once the run has taken two seconds.

    Returns:
        A `Generation` for each prompt, in order. It is always a list, even for one prompt.

    Raises:
        InputError: An option or a prompt is malformed, a prompt lacks a steered span, or the context is too short.
        ModelError: The model is unsupported, memory runs out, or its logits are not finite.

    Examples:
        >>> prompt = il.Prompt(instruction="Answer in French.", context="What is a cat?")
        >>> il.generate(model, prompt, steer=il.InstABoost(2.0), max_new_tokens=32)[0].text
    """
    if max_new_tokens is not None:
        check_count("max_new_tokens", max_new_tokens)
    check_count("seed", seed, minimum=0)
    sampler = Sampler(temperature, top_k, top_p)
    stops: list[Any] = list(stop) if isinstance(stop, list | tuple) else [stop]
    if not all(isinstance(text, str) and text for text in stops):
        raise InputError(f"stop must be a non-empty string or a list of them, not {stop!r}.")
    with running(model, fast=fast, memory_mb=memory_mb) as engine:
        encoded = encode_all(engine.model, prompts, Decoding.of(steer), chat, thinking)
        options: dict[str, Any] = {"stops": stops, "sampler": sampler, "seed": seed, "progress": progress}
        return continue_prompts(engine, encoded, steer, max_new_tokens, **options)


@dataclass
class Draft:
    """An answer that is being written. `answer` is set when it ends, or has `limit` tokens.

    One that `stops_in_loop` is also left unfinished once it loops, since no later token would change its verdict.
    """

    prompt: Encoded
    limit: int
    rng: torch.Generator = field(default_factory=torch.Generator)
    patch: PatchedFrom | None = None
    new: list[int] = field(default_factory=list)
    refused: int = 0
    stops_in_loop: bool = False
    answer: Generation | None = None


def continue_prompts(
    engine: Engine,
    prompts: Sequence[Encoded],
    steer: Steering | None,
    max_new_tokens: int | None,
    *,
    stops: Sequence[str] = (),
    sampler: Sampler = GREEDY,
    seed: int = 0,
    progress: bool = False,
    patches: Sequence[PatchedFrom] = (),
    begun: Sequence[Sequence[int]] = (),
    prefix: Prefix | None = None,
    longest_reply: int | None = None,
) -> list[Generation]:
    """`generate`, on an engine that is running and on checked arguments.

    `patches` has one for each prompt, or none. So has `begun`, the start of each reply. With `prefix`, the prompts may
    go on from those of earlier calls. With no `max_new_tokens`, a reply is read to its end or to `longest_reply`.
    """
    begun = begun or [()] * len(prompts)
    patch_of: Sequence[PatchedFrom | None] = patches or [None] * len(prompts)
    lengths = room_for(prompts, patches)
    for length in lengths:
        check_fits(length, engine.model.n_ctx, new=max_new_tokens or 1)
    seeds = prompt_seeds(prompts, seed)
    decoding = Decoding.of(steer)
    reads_to_end = max_new_tokens is None
    answers: dict[int, Generation] = {}

    def draft_of(at: int, limit: int) -> Draft:
        new = answers[at].tokens.tolist() if at in answers else list(begun[at])
        refused = answers[at].refused if at in answers else 0
        rng = torch.Generator().manual_seed(seeds[at] ^ len(new))
        return Draft(prompts[at], limit, rng, patch_of[at], new, refused, stops_in_loop=reads_to_end)

    def run(limits: list[tuple[int, int]], some: Sequence[int], prefix: Prefix | None) -> list[Generation]:
        drafts = [draft_of(*limits[place]) for place in some]
        for _ in write(engine, drafts, decoding, stops, sampler, prefix):
            pass
        return [draft.answer for draft in drafts if draft.answer is not None]

    for stage in [*STAGES, LONGEST_WITH_REASONING] if max_new_tokens is None else [max_new_tokens]:
        limits = {}
        for at, prompt in enumerate(prompts):
            usual = LONGEST_WITH_REASONING if is_thinking(prompt) else STAGES[-1]
            room = min(stage, max_new_tokens or longest_reply or usual, engine.model.n_ctx - lengths[at])
            if _goes_on(answers[at], room) if at in answers else room > len(begun[at]):
                limits[at] = room
        costs = [decoding.passes * engine.cost(cached=lengths[at] + limits[at], logits=1) for at in limits]
        rows = [prompts[at].tokens for at in limits]
        batch = partial(run, list(limits.items()))
        found = in_batches(engine, rows, costs, batch, progress=progress, prefix=prefix)
        answers.update(zip(limits, found, strict=True))
    return [answers[at] for at in range(len(prompts))]


def _goes_on(answer: Generation, room: int) -> bool:
    """Whether an answer is unfinished, has more room, and isn't in a loop."""
    has_room = answer.stop_reason == "length" and len(answer.tokens) < room
    return has_room and not _is_in_loop(answer.prompt, answer.text)


def _is_in_loop(prompt: Encoded, text: str) -> bool:
    """Reasoning may repeat itself and still lead to an answer, so only that answer counts."""
    return is_endless(answer_in(prompt, text), [prompt.text])


def write(
    engine: Engine,
    drafts: Sequence[Draft],
    decoding: Decoding,
    stops: Sequence[str] = (),
    sampler: Sampler = GREEDY,
    prefix: Prefix | None = None,
) -> Iterator[None]:
    """Finish one batch of drafts. It yields each time that it has added a token to those that are left."""
    stop_ids = engine.model.stop_ids()
    tokenizer = engine.model.tokenizer
    users_turn = next_turn(tokenizer)
    ends = {id(draft): stop_ids | turn_controls(draft.prompt) for draft in drafts}

    def advance(draft: Draft, token: int) -> None:
        has_ended = token in ends[id(draft)]
        draft.new += [] if has_ended else [token]
        reason = "end" if has_ended else "length" if len(draft.new) == draft.limit else None
        if draft.stops_in_loop and reason is None and len(draft.new) % LOOK_EVERY == 0:
            reason = "length" if _is_in_loop(draft.prompt, decode_after(draft.prompt, draft.new)) else None
        opens_turn = (
            users_turn
            and is_templated(draft.prompt)
            and users_turn in tokenizer.decode(draft.new[-len(users_turn) :])
        )
        text = decode_after(draft.prompt, draft.new) if stops or reason or opens_turn else ""
        if opens_turn:
            text = text.partition(users_turn)[0].rstrip()
            reason = "end"
            while draft.new and decode_after(draft.prompt, draft.new[:-1]).startswith(text):
                draft.new.pop()
        if cuts := [text.index(mark) for mark in stops if mark in text]:
            text = text[: min(cuts)]
            reason = "stop"
        if reason:
            text = without_controls(draft.prompt, draft.new, text)
            tokens = torch.tensor(draft.new, dtype=torch.long)
            end_token = token if has_ended else None
            draft.answer = Generation(
                text, tokens, reason, draft.prompt, engine.path, refused=draft.refused, end_token=end_token
            )

    patches = [draft.patch for draft in drafts if draft.patch is not None]
    limit = max(draft.limit for draft in drafts)
    decoder = Decoder(engine, decoding, [draft.prompt for draft in drafts], limit, patches)
    begun = [torch.tensor(draft.new, dtype=torch.long) for draft in drafts]
    step = decoder.start(begun, prefix, only_last=True)
    while True:
        tokens = sampler(step.steered, [draft.rng for draft in drafts])
        if decoding.gate is not None:
            _replace_refused(decoding.gate, tokens, step.unsteered, drafts, sampler)
        for draft, token in zip(drafts, tokens, strict=True):
            advance(draft, token)
        yield
        going = [place for place, draft in enumerate(drafts) if draft.answer is None]
        if not going:
            return
        if len(going) < len(drafts):
            # The last rows fill the gaps, so that the cache need not copy the others.
            going = [place if drafts[place].answer is None else going.pop() for place in range(len(going))]
            drafts = [drafts[place] for place in going]
            decoder.select(going)
        step = decoder.feed([draft.new[-1] for draft in drafts])


def _replace_refused(
    gate: Gated, tokens: list[int], unsteered: Logits, drafts: Sequence[Draft], sampler: Sampler
) -> None:
    """Put the unsteered model's choice in place of each token that the gate refuses."""
    if refused := [place for place, passed in enumerate(gate._accepts(tokens, unsteered)) if not passed]:
        choices = sampler(unsteered[refused], [drafts[place].rng for place in refused])
        for place, token in zip(refused, choices, strict=True):
            tokens[place] = token
            drafts[place].refused += 1

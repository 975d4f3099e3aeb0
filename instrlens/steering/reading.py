"""Run given text through a model: the log-probability of a continuation, or the last token's residual."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from jaxtyping import Float, Int
from torch import Tensor

from instrlens.engine import (
    Edits,
    Engine,
    Model,
    Place,
    Prefix,
    RunBatch,
    Steering,
    bind,
    running,
    sharing_order,
)
from instrlens.errors import InputError, check_not_table
from instrlens.models import Adapter, Tokens
from instrlens.prompts import (
    Encoded,
    Encoder,
    PromptLike,
    as_prompt_list,
    as_reply,
    check_fits,
    encode_after,
    is_templated,
)
from instrlens.results import progress_bar

U = TypeVar("U")
Resid = Float[Tensor, "batch pos d_model"]
Continuation = str | Int[Tensor, " new"]
Continuations = Continuation | Sequence[Continuation] | None


def encode_all(
    model: Adapter, prompts: Any, steer: Steering | None, chat: bool | None, thinking: bool = False
) -> list[Encoded]:
    """Encode and check every prompt first, so that a bad one is reported before any work is done."""
    encoder = model.encoder(chat, thinking=thinking)
    return encode_each(encoder, prompts, lambda prompt: bind(steer, model, [prompt.spans]))


def encode_each(
    encoder: Encoder, prompts: Any, check: Callable[[Encoded], object] = lambda _: None
) -> list[Encoded]:
    """Encode and check each prompt. An error says which one it is about."""
    encoded = []
    for index, prompt in enumerate(items := as_prompt_list(prompts)):
        try:
            encoded.append(encoder(prompt))
            check(encoded[-1])
        except InputError as error:
            if len(items) == 1:
                raise
            raise InputError(f"Prompt {index}: {error}") from error
    return encoded


def in_batches(
    engine: Engine,
    prompts: Sequence[Tokens],
    costs: Sequence[int],
    run: RunBatch[U],
    *,
    progress: bool = False,
    prefix: Prefix | None = None,
) -> list[U]:
    """Call `run` on the indices of prompts that begin or cost alike, and return its results in the original order."""
    order = sharing_order(prompts, costs)
    ordered = [costs[at] for at in order]
    found = engine.batches(ordered, lambda some, kept: run([order[at] for at in some], kept), prefix=prefix)
    results = dict(zip(order, progress_bar(found, len(order), "prompt", progress), strict=True))
    return [results[index] for index in range(len(costs))]


def continuation_tokens(encoder: Encoder, prompt: Encoded, continuation: Continuation) -> Int[Tensor, " new"]:
    """The tokens that follow the prompt's own."""
    if isinstance(continuation, str):
        continuation = torch.tensor(encode_after(prompt, continuation))
    tokens = encoder.checked_tokens("A continuation", continuation)
    check_fits(len(prompt.tokens), encoder.n_ctx, new=len(tokens))
    return tokens


def turn_tokens(
    model: Adapter, prompt: Encoded, reply: str | list[int], *, ends: bool
) -> Int[Tensor, " new"]:
    """A reply's text or tokens as the model reads them. If the turn `ends`, so does the token that ends it."""
    tokens = (
        encode_after(prompt, as_reply(prompt, reply)) if reply and isinstance(reply, str) else list(reply)
    )
    end = [model.end_of_turn(templated=is_templated(prompt))] if ends else []
    return torch.tensor(tokens if tokens[-1:] == end else [*tokens, *end])


@dataclass(frozen=True, eq=False)
class LogProb:
    """How likely a continuation is.

    Attributes:
        tokens: The continuation's token ids.
        per_token: The natural log of each one's probability, given the prompt and the tokens before it.

    Examples:
        >>> [found] = il.log_prob(model, prompt, "Bonjour")
        >>> found.total, found.per_token
    """

    tokens: Int[Tensor, " new"]
    per_token: Float[Tensor, " new"]

    @property
    def total(self) -> float:
        """The log-probability of the whole continuation."""
        return float(self.per_token.sum())

    def __repr__(self) -> str:
        return f"LogProb(total={self.total:.3f}, over {len(self.tokens)} tokens)"


def check_paired(name: str, prompts: Any, values: Any) -> None:
    """Refuse values, one for each prompt, that a loop wouldn't give in the prompts' order."""
    check_not_table(name, values)
    if any(isinstance(given, set | frozenset) and len(given) > 1 for given in (prompts, values)):
        raise InputError(f"A set has no order, so prompts and {name} can't be paired. Give two lists.")


def pair_up(
    encoder: Encoder,
    prompts: Any,
    continuations: Any,
    check: Callable[[Encoded], object] = lambda _: None,
    *,
    are_replies: bool = False,
) -> tuple[list[Encoded], list[Int[Tensor, " new"]]]:
    """Prompts and their continuations, equally many. One of either goes with each of the other.

    Each prompt must pass `check`. Continuations are taken as typed.
    Texts that `are_replies` are parted from a prompt that has no template.
    """
    check_paired("continuations", prompts, continuations)
    encoded = encode_each(encoder, prompts, check)
    single = isinstance(continuations, str | Tensor) or not isinstance(continuations, Iterable)
    given = [continuations] if single else list(continuations)
    if given and all(isinstance(token, int) for token in given):
        given = [given]
    is_shared = len(given) == 1 < len(encoded)
    if is_shared and isinstance(given[0], list | Tensor) and len(given[0]) == len(encoded):
        warnings.warn(
            f"These {len(encoded)} token ids are read as one continuation, for every prompt. For one id each, write "
            "[[5335], [1757]]. To say that they are one, write [[5335, 1757]] * 2.",
            stacklevel=3,
        )
    if len(encoded) != len(given):
        if 1 not in (len(encoded), len(given)) or not (encoded and given):
            raise InputError(
                f"There are {len(encoded)} prompts and {len(given)} continuations. Give one for each."
            )
        encoded, given = (encoded * len(given), given * len(encoded))
    if are_replies:
        given = list(map(as_reply, encoded, given))
    return encoded, [continuation_tokens(encoder, *both) for both in zip(encoded, given, strict=True)]


def reply_logits(
    engine: Engine, pairs: Sequence[tuple[Encoded, Tokens]], edits: Edits, prefix: Prefix | None = None
) -> Sequence[Float[Tensor, "new vocab"]]:
    """The logits that predict each reply after its prompt, from one batch."""
    rows = [torch.cat([prompt.tokens.cpu(), reply[:-1]]) for prompt, reply in pairs]
    keep = [len(reply) for _, reply in pairs]
    return engine.session(edits, len(rows), max(map(len, rows))).start(rows, keep, prefix).split(keep)


def read_replies(
    engine: Engine,
    pairs: Sequence[tuple[Encoded, Tokens]],
    steer: Steering | None,
    measure: Callable[[int, Float[Tensor, "new vocab"]], U],
    *,
    copies: int = 1,
) -> list[U]:
    """`measure` of each pair's place and the logits that predict its reply. It may hold so many `copies` of those."""

    def run(some: Sequence[int], prefix: Prefix | None) -> list[U]:
        edits = bind(steer, engine.model, [pairs[at][0].spans for at in some])
        return list(map(measure, some, reply_logits(engine, [pairs[at] for at in some], edits, prefix)))

    costs = [
        engine.cost(cached=len(prompt.tokens) + len(reply) - 1, logits=copies * len(reply))
        for prompt, reply in pairs
    ]
    return in_batches(engine, [prompt.tokens for prompt, _ in pairs], costs, run)


def token_log_probs(
    logits: Float[Tensor, "*run new vocab"], tokens: Int[Tensor, " new"]
) -> Float[Tensor, "*run new"]:
    """Each token's log-probability under its own row of logits."""
    wide = logits.float()
    return (wide[..., torch.arange(len(tokens)), tokens] - wide.logsumexp(dim=-1)).cpu()


def divergence(
    reference: Float[Tensor, "pos vocab"], other: Float[Tensor, "pos vocab"]
) -> Float[Tensor, " pos"]:
    """KL(reference ‖ other) in nats, from logits. Tokens that the reference rules out add nothing."""
    expected = reference.float().log_softmax(dim=-1)
    found = other.float().log_softmax(dim=-1)
    return (expected.exp() * torch.where(expected.isneginf(), 0, expected - found)).sum(dim=-1)


def log_prob(
    model: Model,
    prompts: PromptLike | Sequence[PromptLike],
    continuations: Continuation | Sequence[Continuation],
    *,
    steer: Steering | None = None,
    chat: bool | None = None,
    fast: bool = True,
    memory_mb: float | None = None,
) -> list[LogProb]:
    """Compute the log-probability of each continuation after its prompt, under `steer`.

    Args:
        model: The model to read.
        prompts: One prompt or a list, in any form.
        continuations: One for each prompt. Each is text, taken as typed with any leading space, or token ids. One
            prompt may have several continuations, and several prompts one.
        steer: A method or a sum of methods, but not `Gated` or `Guidance`. None doesn't steer.
        chat: Whether to use the chat template. None uses it if there is one.
        fast: False runs the plain hook loop. So does a model on which the fast path can't be exact, with a warning.
        memory_mb: Working MiB to aim for, above the weights. None is 512, or a third of what a GPU has free.

    Returns:
        A `LogProb` for each pairing of a prompt and a continuation, in order. It is always a list.

    Raises:
        InputError: An argument is malformed, the counts don't match, a prompt lacks a steered span, or the context
            is too short.
        ModelError: The model is unsupported, memory runs out, or its logits are not finite.

    Examples:
        >>> [one.total for one in il.log_prob(model, prompt, ["Bonjour", "Hello"], steer=il.InstABoost(2.0))]
    """
    with running(model, fast=fast, memory_mb=memory_mb) as engine:
        adapter = engine.model
        encoded, targets = pair_up(
            adapter.encoder(chat), prompts, continuations, lambda one: bind(steer, adapter, [one.spans])
        )

        def measure(at: int, logits: Float[Tensor, "new vocab"]) -> LogProb:
            return LogProb(targets[at], token_log_probs(logits, targets[at]))

        return read_replies(engine, list(zip(encoded, targets, strict=True)), steer, measure)


def last_residuals(
    model: Model, prompts: Sequence[PromptLike], layers: Sequence[int], *, chat: bool | None
) -> Float[Tensor, "layer prompt d_model"]:
    """The residual entering each of `layers`, at each prompt's last token."""
    with running(model) as engine:
        rows = [prompt.tokens for prompt in encode_all(engine.model, prompts, None, chat)]
        if not rows:
            raise InputError("There are no examples. Give at least one positive and one negative.")

        def run(some: Sequence[int], prefix: Prefix | None) -> list[Float[Tensor, "layer d_model"]]:
            found = torch.full((len(some), len(layers), engine.model.d_model), torch.nan)
            ends = torch.tensor([len(rows[at]) - 1 for at in some])

            def record(resid: Resid, place: Place) -> Resid:
                rows = place.rows.cpu()
                at = layers.index(place.layer)
                # Padding has position 0, so only a row's first match is its last token.
                last = found[rows, at, :1].isnan() & (place.queries.cpu() == ends[rows, None])
                here = last.any(dim=1).nonzero()[:, 0]
                found[rows[here], at] = resid[here, last.int().argmax(dim=1)[here]].float().cpu()
                return resid

            session = engine.session(Edits.at("resid_pre", layers, record), len(some), int(ends.max()) + 1)
            session.start([rows[at] for at in some], [1] * len(some), prefix)
            return list(found)

        costs = [engine.cost(cached=len(row), logits=1) for row in rows]
        return torch.stack(in_batches(engine, rows, costs, run), dim=1)

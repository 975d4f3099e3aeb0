"""Prompts with a score for their answer, and how that score changes under variants of the forward pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from instrlens.datasets import ContrastPair
from instrlens.engine import Edits
from instrlens.engine.running import Engine, progress_bar
from instrlens.engine.runs import Group, Rerun, Runs
from instrlens.engine.sweep import sweep
from instrlens.engine.walk import Variant
from instrlens.errors import InputError
from instrlens.onset.labels import Label, margin, read_labels, shared_token
from instrlens.onset.scoring import Asked, settle, warn_of_unspelled
from instrlens.prompts import Encoded, PromptLike, SpanMask, as_prompt_list
from instrlens.steering.reading import Continuation, encode_all, pair_up, token_log_probs

Examples = PromptLike | Sequence[PromptLike] | ContrastPair | Sequence[ContrastPair]
Answers = Continuation | Sequence[Continuation] | None
Score = Callable[[Float[Tensor, "*run keep vocab"]], Float[Tensor, "*run"]]


@dataclass(frozen=True)
class Target:
    """A prompt, followed by all of its answer but the last token, and the score of its last `keep` logits."""

    tokens: Int[Tensor, " pos"]
    span: SpanMask
    keep: int
    score: Score


@dataclass(frozen=True)
class Targets:
    """The targets of some examples, `each` in a row: one for a prompt, two for a contrast pair."""

    items: list[Target]
    each: int

    @property
    def measure(self) -> str:
        """What the scores are."""
        return "log-probability" if self.each == 1 else "logit difference"

    def by_example(self, values: Sequence[Float[Tensor, "..."]]) -> Float[np.ndarray, "example ..."]:
        """The mean of each example's targets."""
        return torch.stack(list(values)).double().unflatten(0, (-1, self.each)).mean(dim=1).numpy()


def read_targets(
    engine: Engine, examples: Examples, answers: Answers, span: str, chat: bool | None
) -> Targets:
    """Prompts score their answers' log-probability. Both prompts of a pair score their answer minus the other."""
    model = engine.model
    listed: list[Any] = as_prompt_list(examples)
    if not listed:
        raise InputError("There are no examples. Give at least one prompt or pair.")
    if not isinstance(span, str):
        raise InputError("span is a span's name. To use a mask, pass prompt.with_spans(instruction=mask).")
    are_pairs = all(isinstance(example, ContrastPair) for example in listed)
    if are_pairs == (answers is not None):
        raise InputError(
            "Give prompts with an answer for each, or contrast pairs, which hold their own answers."
        )

    def target(prompt: Encoded, forced: Int[Tensor, " new"], score: Score) -> Target:
        if not prompt.spans[span]:
            raise InputError(f"The span {span!r} marks no token. Mark at least one.")
        return Target(torch.cat([prompt.tokens.cpu(), forced]), prompt.spans[span], len(forced) + 1, score)

    if not are_pairs:
        both = zip(*pair_up(model, listed, answers, None, chat), strict=True)
        return Targets([target(prompt, new[:-1], partial(_log_prob, new)) for prompt, new in both], 1)
    prompts = encode_all(model, [side for pair in listed for side in (pair.base, pair.source)], None, chat)
    labels, nothing = _settled_labels(engine, listed, prompts), torch.empty(0, dtype=torch.long)
    scores = [partial(_margin, label, labels[at ^ 1]) for at, label in enumerate(labels)]
    return Targets([target(prompt, nothing, score) for prompt, score in zip(prompts, scores, strict=True)], 2)


def _settled_labels(engine: Engine, pairs: Sequence[ContrastPair], prompts: Sequence[Encoded]) -> list[Label]:
    """The tokens that count as each prompt's own answer."""
    tokenizer, labels = engine.model.tokenizer, list[Label]()
    for index, pair in enumerate(pairs):
        labels += (both := read_labels(tokenizer, pair))
        if shared_token(tokenizer, pair, both) is not None:
            raise InputError(
                f"Pair {index}: the answers {both[0].text!r} and {both[1].text!r} can begin with the same "
                "token. Leave it out."
            )
    groups = [Group(prompt.tokens.cpu()[None]) for prompt in prompts]

    def measure(runs: Runs, some: Sequence[int]) -> list[Label]:
        return settle(runs, [Asked(labels[at], labels[at ^ 1], row, 0) for row, at in enumerate(some)])

    settled = list(sweep(engine, groups, measure))
    warn_of_unspelled(settled)
    return settled


def _log_prob(
    tokens: Int[Tensor, " keep"], logits: Float[Tensor, "*run keep vocab"]
) -> Float[Tensor, "*run"]:
    return token_log_probs(logits, tokens).sum(dim=-1)


def _margin(mine: Label, other: Label, logits: Float[Tensor, "*run 1 vocab"]) -> Float[Tensor, "*run"]:
    return margin(logits[..., 0, :], mine, other)


def score_variants(
    engine: Engine,
    targets: Targets,
    variants: Callable[[list[SpanMask]], Sequence[Variant]],
    start: Callable[[SpanMask], int],
    progress: bool,
    clean: Callable[[list[SpanMask]], Edits] = lambda _: Edits(),
) -> tuple[Float[np.ndarray, " example"], Float[np.ndarray, "example variant"]]:
    """Each example's score in its clean run and in each variant.

    `variants` and the `clean` edits are made from a batch's spans. `start` gives the first position they change.
    """
    items = targets.items

    def spans(some: Sequence[int]) -> list[SpanMask]:
        return [items[at].span for at in some]

    def measure(runs: Runs, some: Sequence[int]) -> list[Float[Tensor, " 1+variant"]]:
        found = [items[at].score(logits) for at, logits in zip(some, runs.logits, strict=True)]
        reruns = [Rerun(row, 0, start(span)) for row, span in enumerate(spans(some))]
        wanted, longest = variants(spans(some)), max(items[at].keep for at in some)
        fitting = max(int(engine.budget / 4 // engine.cost(logits=longest)), 1)  # Variants whose logits fit.
        for first in range(0, len(wanted), fitting):
            for row, logits in runs.branch(reruns, wanted[first : first + fitting]):
                found[row] = torch.cat([found[row], items[some[row]].score(logits)])
        return found

    groups = [Group(item.tokens[None], item.keep, start(item.span)) for item in items]
    each = sweep(engine, groups, measure, edits=lambda some: clean(spans(some)))
    scores = targets.by_example(list(progress_bar(each, len(items), "prompt", progress)))
    return scores[:, 0], scores[:, 1:]


def check_hideable(targets: Targets) -> None:
    """Refuse a span that holds its prompt's last token, from which the answer is read."""
    for index, item in enumerate(targets.items):
        if item.span.mask[-1]:
            raise InputError(
                f"The span of example {index // targets.each} holds the prompt's last token, which can't be "
                "hidden. Put some text after it."
            )

"""Prepare examples with the tokenizer alone: their tokens, answers and spans, and which can't be used."""

import hashlib
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, Literal, get_args

import torch
from jaxtyping import Int
from torch import Tensor

from instrlens.datasets import ContrastPair
from instrlens.engine import Group
from instrlens.errors import InputError, check_choice
from instrlens.experiment.alignment import (
    Align,
    MisalignedError,
    check_same_places,
    find_opening,
    for_source,
    pad_shorter,
    within_opening,
)
from instrlens.experiment.labels import Label, read_labels, shared_token
from instrlens.experiment.spans import Span, find_span, name_of
from instrlens.prompts import Encoded, Encoder, PromptLike, SpanMask, as_prompt_list
from instrlens.steering import Continuations, encode_each, pair_up

Pairs = ContrastPair | Iterable[ContrastPair]
Examples = Pairs | PromptLike | Sequence[PromptLike]
Direction = Literal["source_to_base", "base_to_source"]
DIRECTIONS = get_args(Direction)


@dataclass(frozen=True)
class Drop:
    """A pair that was left out: its index in the dataset, the kind of cause, and the particulars."""

    index: int
    reason: str
    detail: str

    @classmethod
    def repeat(cls, index: int, first: int) -> "Drop":
        """A pair that is the same as an earlier one."""
        return cls(index, "duplicate", f"it repeats pair {first}")

    @classmethod
    def same_start(cls, index: int, labels: Sequence[Label], start: str) -> "Drop":
        """A pair whose answers can't be told apart by their first token."""
        detail = f"{labels[0].text!r} and {labels[1].text!r} can both begin with {start!r}"
        return cls(index, "same_answer_token", detail)


@dataclass(frozen=True)
class Prepared:
    """An example in tokens: a contrast pair, or a prompt with its continuation.

    Attributes:
        index: Its place in the dataset.
        key: The same for the same prompts, in either direction and any dataset.
        prompts: A pair's base and source, or the one prompt.
        spans: Those of the experiment, in each prompt. The prompts of an aligned pair share theirs.
        labels: A pair's answers, in the order of its prompts. One that is judged by its replies has none.
        continuation: Tokens that follow each prompt, and are scored.
        unscored: How many of its first tokens are only read, as a trace is before its answer.
        opening: For a pair that is lined up at its ends, how many of the base's tokens come before its ending.
        replies: The text of each prompt's greedy reply, if the pair was judged by those.
        names: What the user calls the two prompts.
        has_answer_tokens: The model has shown which tokens stand for the answers.
    """

    index: int
    key: str
    prompts: tuple[Encoded, ...]
    spans: tuple[dict[Span, SpanMask], ...]
    pair: ContrastPair | None = None
    labels: tuple[Label, ...] = ()
    continuation: Int[Tensor, " new"] | None = None
    unscored: int = 0
    opening: int | None = None
    replies: tuple[str, ...] = ()
    names: tuple[str, ...] = ("base", "source")
    has_answer_tokens: bool = False

    @property
    def base(self) -> Encoded:
        """The first prompt."""
        return self.prompts[0]

    @property
    def source(self) -> Encoded:
        """A pair's second prompt."""
        return self.prompts[1]

    @property
    def is_aligned(self) -> bool:
        """Whether it is a pair whose prompts differ in their instruction alone."""
        return len(self.prompts) > len(self.spans)

    @property
    def groups(self) -> list[Group]:
        """The tokens that the engine reads: one group for each of `spans`."""
        new = self.base.tokens[:0].cpu() if self.continuation is None else self.continuation[:-1]
        rows = [torch.cat([prompt.tokens.cpu(), new]) for prompt in self.prompts]
        keep = len(new) + 1 - self.unscored
        if self.is_aligned:
            return [Group(rows, keep, opening=self.opening)]
        return [Group([row], keep) for row in rows]

    @property
    def scored(self) -> Int[Tensor, " keep"]:
        """The tokens of its continuation whose log-probability is measured."""
        assert self.continuation is not None
        return self.continuation[self.unscored :]

    @property
    def is_judged(self) -> bool:
        """Whether it is a pair that is judged by its replies, and not by answers."""
        return self.pair is not None and not self.labels

    @property
    def steered(self) -> tuple[Encoded, ...]:
        """Its prompts, each with the spans that a method acts on. At the same places, those are the base's."""
        shares_spans = self.is_aligned and self.opening is None and not self.is_judged
        return (self.base, self.source.with_spans(**self.base.spans)) if shares_spans else self.prompts

    @property
    def marked(self) -> list[Mapping[str, SpanMask]]:
        """The spans that are marked in each group, which a steering method acts on."""
        return [prompt.spans for prompt in self.prompts[: len(self.spans)]]

    def swapped(self) -> "Prepared":
        """An aligned pair with the same spans, to be patched in the other direction."""
        swapped = replace(
            self,
            prompts=self.steered[::-1],
            pair=self.pair and self.pair.swapped(),
            labels=self.labels[::-1],
            names=self.names[::-1],
        )
        if self.opening is None:
            return swapped
        shift = len(self.source.tokens) - len(self.base.tokens)
        spans = {key: for_source(span, self.opening, shift) for key, span in self.spans[0].items()}
        return replace(swapped, spans=(spans,), opening=self.opening + shift)


def check_alignment(align: str | None, direction: str = "source_to_base") -> None:
    """Refuse unknown values of these options."""
    check_choice("direction", direction, DIRECTIONS)
    if align is not None:
        check_choice("align", align, get_args(Align))


def prepare_all(
    encoder: Encoder,
    examples: Any,
    spans: Mapping[Any, Span],
    *,
    continuations: Continuations = None,
    indices: Iterable[int] | None = None,
    aligned: bool = True,
    align: str | None = None,
    direction: str = "source_to_base",
    whole_answers: bool = False,
    judged: bool = False,
    unanswered: bool = False,
) -> list[Prepared | Drop]:
    """Prepare every example first, so that a malformed one is reported before any work is done.

    The arguments are those of `run`. `indices` are the pairs' places, when they are part of a larger dataset.
    Pairs that are `judged` by their replies have their answers set aside. `unanswered` prompts get no continuation.
    """
    check_alignment(align, direction)
    listed: list[Any] = as_prompt_list(examples)
    if not listed:
        raise InputError("The dataset is empty, so there are no examples. Give at least one.")
    if all(isinstance(example, Prepared | Drop) for example in listed):
        return listed
    has_pairs = any(isinstance(example, ContrastPair) for example in listed)
    if aligned and not has_pairs:
        raise _not_a_pair(0, listed[0])
    if has_pairs == (continuations is not None) and not unanswered:
        raise InputError(
            "Give prompts with a continuation for each, or contrast pairs, which hold their own answers."
        )
    if judged and not has_pairs and not unanswered:
        raise InputError(
            "check= judges the replies to pairs, such as il.datasets.from_rule makes. Leave it out."
        )
    if has_pairs:
        places = zip(indices or count(), listed, strict=False)
        found = [prepare(encoder, pair, index, spans, aligned, align, judged) for index, pair in places]
        found = found if whole_answers else [_unless_same_start(encoder, example) for example in found]
    elif unanswered:
        found = [_prepare_prompt(one, None, at, spans) for at, one in enumerate(encode_each(encoder, listed))]
    else:
        # Each prompt must fit the context. One whose continuation doesn't is dropped later.
        paired = pair_up(replace(encoder, n_ctx=sys.maxsize), listed, continuations, check=encoder)
        each = enumerate(zip(*paired, strict=True))
        found = [_prepare_prompt(prompt, new, index, spans) for index, (prompt, new) in each]
    seen: dict[Any, int] = {}
    prepared: list[Prepared | Drop] = []
    for example in found:
        if isinstance(example, Prepared):
            # A repeat adds no evidence, and would narrow every interval.
            first = seen.setdefault((example.key, example.base.text), example.index)
            example = example.swapped() if direction == "base_to_source" else example
            example = example if first == example.index else Drop.repeat(example.index, first)
        prepared.append(example)
    return prepared


def prepare(
    encoder: Encoder,
    pair: ContrastPair,
    index: int,
    spans: Mapping[Any, Span],
    aligned: bool = True,
    align: str | None = None,
    judged: bool = False,
) -> Prepared | Drop:
    """Encode and check one pair. A malformed prompt is an error; a pair that can't be aligned is dropped."""
    if not isinstance(pair, ContrastPair):
        raise _not_a_pair(index, pair)
    try:
        prompts = list(map(encoder, pair.prompts))
        key = _key(zip((pair.base, pair.source), prompts, strict=True))
        labels = read_labels(encoder.tokenizer, pair) if pair.has_answers and not judged else ()
        encoder.check_known(token for label in labels for token in label.starts)
        if align == "pad" and not labels:
            raise InputError("It is judged by its replies, and its rules need no padding. Leave out align.")
        if align == "pad":
            prompts = list(map(encoder, pad_shorter(encoder, *prompts)))
        masks = tuple(_find_spans(spans, prompt) for prompt in prompts[: 1 if aligned or not labels else 2])
        example = Prepared(index, key, tuple(prompts), masks, pair, labels)
        if aligned and (align == "end" or not labels):
            opening = find_opening(pair, *prompts)
            patched = {
                name: within_opening(mask, example.base, example.source, opening)
                for name, mask in masks[0].items()
            }
            example = replace(example, spans=(patched,), opening=opening)
        elif aligned:
            check_same_places(*prompts)
    except MisalignedError as error:
        return Drop(index, *error.args)
    except InputError as error:
        raise InputError(f"Pair {index}: {error}") from error
    return _unless_empty(example)


def _not_a_pair(index: int, item: Any) -> InputError:
    return InputError(
        f"Item {index} of the dataset is a {type(item).__name__}. The dataset must be an il.ContrastPair, or a "
        "sequence of them such as il.datasets.key_value()."
    )


def _prepare_prompt(
    prompt: Encoded, continuation: Int[Tensor, " new"] | None, index: int, spans: Mapping[Any, Span]
) -> Prepared | Drop:
    masks = _find_spans(spans, prompt)
    new = None if continuation is None else continuation.tolist()
    key = _key([([prompt.text, new, *masks.values()], prompt)])
    return _unless_empty(Prepared(index, key, (prompt,), (masks,), continuation=continuation))


def _find_spans(spans: Mapping[Any, Span], prompt: Encoded) -> dict[Span, SpanMask]:
    return {key: find_span(name_of(key), span, prompt) for key, span in spans.items()}


def _unless_empty(example: Prepared) -> Prepared | Drop:
    for name in (name_of(key) for masks in example.spans for key, mask in masks.items() if not mask):
        return Drop(example.index, "empty_span", f"the prompt has no tokens for the span {name!r}")
    return example


def _unless_same_start(encoder: Encoder, example: Prepared | Drop) -> Prepared | Drop:
    if isinstance(example, Drop) or example.pair is None or example.is_judged:
        return example
    token = shared_token(encoder.tokenizer, example.pair, example.labels)
    if token is None:
        return example
    return Drop.same_start(example.index, example.labels, encoder.tokenizer.decode([token]))


def _key(prompts: Iterable[tuple[Any, Encoded]]) -> str:
    """A digest of some prompts, each as it was given and as it was encoded."""
    texts = sorted(encoded.text if isinstance(given, Encoded) else repr(given) for given, encoded in prompts)
    return hashlib.sha256(repr(texts).encode()).hexdigest()[:16]

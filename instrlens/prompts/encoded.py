"""A tokenised prompt with its spans, and batches of them."""

from __future__ import annotations

import html
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from itertools import compress
from typing import Any, Literal, NamedTuple

import torch
from jaxtyping import Int
from torch import Tensor

from instrlens.errors import InputError, check_choice, check_count
from instrlens.prompts.spans import INSTRUCTION, SpanMask
from instrlens.results import colour


class MissingSpanError(InputError, KeyError):
    """A prompt has no span of the name asked for."""

    __str__ = Exception.__str__


class Spans(Mapping[str, SpanMask]):
    """Read-only spans by name. A missing name says how to mark it.

    Attributes:
        last_token: The last token of their prompt, before any padding. None if they belong to no prompt.
    """

    def __init__(
        self, spans: Mapping[str, SpanMask], text: str = "", last_token: SpanMask | None = None
    ) -> None:
        self._spans = dict(spans)
        self._text = text
        self.last_token = last_token

    def __getitem__(self, name: str) -> SpanMask:
        if name in self._spans:
            return self._spans[name]
        tags = "[INSTR]…[/INSTR]" if name == "instruction" else f"[SPAN {name}]…[/SPAN]"
        ending = f" that ends {self._text[-120:]!r}" if self._text else ""
        raise MissingSpanError(
            f"No span is named {name!r} in the prompt{ending}; it has {list(self) or 'none'}. "
            f"Mark one with {tags}."
        )

    def __iter__(self) -> Iterator[str]:
        return iter(self._spans)

    def __len__(self) -> int:
        return len(self._spans)

    def __repr__(self) -> str:
        return repr(self._spans)


@dataclass(frozen=True, eq=False)
class Encoded:
    """What `encode` returns. It can be passed wherever a prompt can.

    Attributes:
        text: The text that was tokenised, chat template included.
        tokens: Its token ids.
        spans: Its spans by name.
        offsets: The characters of `text` that each token covers.
        messages: The messages that it was made from, without markup. A bare text is one message of the user's.

    Examples:
        >>> encoded = il.encode(model, "[INSTR]Be brief.[/INSTR] What is a cat?")
        >>> [encoded.str_tokens[at] for at in encoded.spans["instruction"].indices]
    """

    text: str
    tokens: Int[Tensor, " pos"]
    spans: Mapping[str, SpanMask]
    offsets: tuple[tuple[int, int], ...] = field(repr=False)
    _tokenizer: Any = field(repr=False)
    _header: int = field(default=0, repr=False)  # Characters of template before the prompt's own text.
    _templated: bool = field(default=False, repr=False)
    _thinking: bool = field(default=False, repr=False)
    _padded: bool = field(default=False, repr=False)
    _pad_id: int = field(default=0, repr=False)
    # The date that its template was given, if it reads one.
    _date: date | None = field(default=None, repr=False)
    messages: tuple[Mapping[str, Any], ...] = field(default=(), repr=False, kw_only=True)

    def __post_init__(self) -> None:
        ids = tuple(self.tokens.tolist())
        spans = {name: span._of(ids) for name, span in self.spans.items()}
        last = [at for at, (_, end) in enumerate(self.offsets) if end][-1:]  # Padding has no text.
        last_token = SpanMask.from_indices(last, len(ids)) if last else None
        object.__setattr__(self, "spans", Spans(spans, self.text, last_token))

    @property
    def pieces(self) -> list[str]:
        """Each token as text to show. A character that takes several tokens goes to the first, and the rest are ""."""
        pieces = []
        done = 0
        for text, (start, end) in zip(self.str_tokens, self.offsets, strict=True):
            pieces.append(self.text[max(start, done) : end] if "\ufffd" in text else text)
            done = max(done, end)
        return pieces

    @property
    def str_tokens(self) -> list[str]:
        """Each token as text."""
        return [self._tokenizer.decode([token]) for token in self.tokens.tolist()]

    def chars(self, start: int, end: int) -> SpanMask:
        """Find every token that overlaps `text[start:end]`.

        Args:
            start: The first character, counted from 0 in `text`, which includes the chat template.
            end: The character after the last.

        Returns:
            The span of those tokens.

        Raises:
            InputError: The range is empty or outside the text, or no token covers it.

        Examples:
            >>> il.encode(model, "Be brief. What is a cat?", chat=False).chars(0, 9)
        """
        check_count("start", start, minimum=0)
        check_count("end", end)
        if not start < end <= len(self.text):
            raise InputError(f"Characters {start} to {end} are not a range within 0 to {len(self.text)}.")
        span = SpanMask(torch.tensor([low < end and high > start for low, high in self.offsets]))
        if not span:
            raise InputError(f"No token covers {self.text[start:end]!r}. Mark text that the tokenizer keeps.")
        return span._of(tuple(self.tokens.tolist()))._marking(((start, self.text[start:end]),))

    def find(self, substring: str, *, occurrence: int | None = None) -> SpanMask:
        """Find every token that overlaps some text.

        Args:
            substring: The text, exactly as it stands in `text`.
            occurrence: Which match to take: 0 is the first and -1 the last. By default several are an error.

        Returns:
            The span of those tokens.

        Raises:
            InputError: The text is missing, it occurs several times and none is chosen, or there is no such match.

        Examples:
            >>> il.encode(model, "Be brief. What is a cat?").find("brief")
        """
        if not isinstance(substring, str):
            raise InputError(f"find takes text, not {substring!r:.80}. For positions, use chars(start, end).")
        try:
            chosen = operator.index(occurrence or 0)
        except TypeError:
            raise InputError(
                f"occurrence must be a whole number, such as 0 or -1, not {occurrence!r}."
            ) from None
        starts = [match.start() for match in re.finditer(f"(?={re.escape(substring)})", self.text)]
        if not substring or not starts:
            raise InputError(f"{substring!r} is not in the prompt. Copy it from the prompt's .text.")
        if occurrence is None and len(starts) > 1:
            raise InputError(
                f"{substring!r} occurs {len(starts)} times, at characters {starts}. "
                "Mark the one you mean, or pass occurrence=."
            )
        if not -len(starts) <= chosen < len(starts):
            raise InputError(
                f"{substring!r} occurs {len(starts)} times; use occurrence=0 to {len(starts) - 1}."
            )
        start = starts[chosen]
        return self.chars(start, start + len(substring))

    def with_spans(self, **spans: SpanMask) -> Encoded:
        """Add spans or replace them, in a copy.

        Args:
            **spans: Each span's name, and its mask over this prompt's tokens.

        Returns:
            The same prompt with these spans, and its others as they were.

        Raises:
            InputError: A value is not a `SpanMask` of this prompt's length.

        Examples:
            >>> encoded = il.encode(model, "Be brief. What is a cat?")
            >>> encoded.with_spans(instruction=encoded.find("brief"))
        """
        for name, span in spans.items():
            if not isinstance(span, SpanMask) or span.length != len(self.tokens):
                raise InputError(f"{name} must be a SpanMask over this prompt's {len(self.tokens)} tokens.")
        return replace(self, spans={**self.spans, **spans})

    def _repr_html_(self) -> str:
        tints = {name: colour(index) + "55" for index, name in enumerate(self.spans)}
        members = {name: set(span.indices) for name, span in self.spans.items()}

        def chip(text: str, tint: str, title: str) -> str:
            style = f"background:{tint};border:1px solid #8884;border-radius:3px;margin:1px"
            return f'<span title="{html.escape(title)}" style="{style}">{html.escape(text)}</span>'

        chips = []
        for position, text in enumerate(self.pieces):
            names = [name for name in members if position in members[name]]
            tint = tints[names[0]] if names else "none"
            chips.append(chip(text.replace("\n", "↵\n"), tint, " ".join([str(position), *names])))
        legend = " ".join(chip(name, tint, name) for name, tint in tints.items())
        return (
            '<div class="tex2jax_ignore mathjax_ignore" style="font-family:monospace;white-space:pre-wrap;'
            f'line-height:1.7">{"".join(chips)}<br><small>{len(chips)} tokens {legend}</small></div>'
        )


def instruction_places(prompt: Encoded) -> list[int]:
    """The positions of a prompt's instruction. There are none if it has no instruction."""
    return prompt.spans[INSTRUCTION].indices if INSTRUCTION in prompt.spans else []


def is_templated(prompt: Encoded) -> bool:
    """Whether the prompt went through a chat template."""
    return prompt._templated


def own_start(prompt: Encoded) -> int:
    """The first token of the prompt's own text, after BOS and the template's header."""
    return next(at for at, (_, end) in enumerate(prompt.offsets) if end > prompt._header)


def insert_tokens(prompt: Encoded, at: int, ids: Sequence[int], inside: str | None = None) -> Encoded:
    """A copy with tokens that have no text put before position `at`. They join the span `inside` only."""

    def splice(whole: Tensor, new: Tensor) -> Tensor:
        return torch.cat([whole[:at], new.to(whole), whole[at:]])

    spans = {
        name: SpanMask(splice(span.mask, torch.full([len(ids)], name == inside)))._marking(span._marks)
        for name, span in prompt.spans.items()
    }
    offsets = (*prompt.offsets[:at], *[(0, 0)] * len(ids), *prompt.offsets[at:])
    return replace(prompt, tokens=splice(prompt.tokens, torch.tensor(ids)), spans=spans, offsets=offsets)


def without_span(prompt: Encoded, name: str) -> Encoded:
    """A copy without the tokens of one span. Its `text` is still the whole prompt's."""
    kept = ~prompt.spans[name].mask
    spans = {other: SpanMask(span.mask[kept]) for other, span in prompt.spans.items() if other != name}
    offsets = tuple(compress(prompt.offsets, kept.tolist()))
    return replace(prompt, tokens=prompt.tokens[kept], spans=spans, offsets=offsets)


class Batch(NamedTuple):
    """Padded prompts for your own forward passes. The spans of `prompts` count the padding, for `apply`."""

    tokens: Int[Tensor, "batch pos"]
    attention_mask: Int[Tensor, "batch pos"]
    prompts: list[Encoded]


def pad_batch(prompts: Sequence[Encoded], *, side: Literal["left", "right"] = "left") -> Batch:
    """Pad encoded prompts to one length for your own forward passes, and move their spans with their tokens.

    Args:
        prompts: Prompts from `encode`.
        side: Where the padding goes. Generation needs it on the "left".

    Returns:
        A named tuple of `tokens` and `attention_mask`, both [batch, pos], and the padded `prompts` for `apply`.

    Raises:
        InputError: There are no prompts, one is not encoded, or `side` is unknown.

    Examples:
        >>> texts = ["[INSTR]Be brief.[/INSTR] Why?", "[INSTR]Answer in French.[/INSTR] What is a cat?"]
        >>> batch = il.pad_batch([il.encode(model, text) for text in texts])
        >>> with il.InstABoost(2.0).apply(model, batch.prompts):
        ...     logits = model(batch.tokens, attention_mask=batch.attention_mask)
    """
    check_choice("side", side, ("left", "right"))
    if not prompts or not all(isinstance(prompt, Encoded) for prompt in prompts):
        raise InputError("pad_batch takes a list of prompts from il.encode.")
    lengths = torch.tensor([len(prompt.tokens) for prompt in prompts])
    width = int(lengths.max())
    padded = []
    for prompt in prompts:
        padding = [prompts[0]._pad_id] * (width - len(prompt.tokens))
        longer = insert_tokens(prompt, 0 if side == "left" else len(prompt.tokens), padding)
        padded.append(replace(longer, _padded=prompt._padded or bool(padding)))
    real = (torch.arange(width) < lengths[:, None]).long()
    tokens = torch.stack([prompt.tokens for prompt in padded])
    return Batch(tokens, (real.flip(1) if side == "left" else real).to(tokens.device), padded)

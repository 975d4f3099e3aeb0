"""From any form of prompt to tokens and spans."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from instrlens.errors import InputError, ModelError, check_count, check_flag, warn
from instrlens.prompts.chat import RewrittenSpanError, render
from instrlens.prompts.dates import prints_date, template_date
from instrlens.prompts.encoded import Encoded
from instrlens.prompts.markup import Chat, Prompt, PromptLike, Turn, as_tagged, join, reads_markup, to_turns
from instrlens.prompts.spans import SpanMask

Piece = tuple[int, int, int]  # token id, first character, end character


@dataclass(frozen=True)
class Encoder:
    """Encodes prompts for one model. All its prompts get the same date, if the template prints one."""

    tokenizer: Any
    n_ctx: int
    prepend_bos: bool
    chat: bool | None = None
    keep_tags: bool = False
    thinking: bool = False
    device: torch.device | str = "cpu"
    now: date = field(default_factory=template_date)
    # Rows of the model's embedding. A tokenizer may have gained tokens beyond them.
    n_vocab: int | None = None

    def __post_init__(self) -> None:
        if not getattr(self.tokenizer, "is_fast", False):
            raise ModelError("Spans need character offsets. Give the model a fast tokenizer (use_fast=True).")
        if self.chat not in (None, True, False):
            raise InputError(f"chat must be True, False or None, not {self.chat!r}.")
        check_flag("thinking", self.thinking)
        if self.chat and not self.tokenizer.chat_template:
            raise InputError("This model has no chat template. Pass chat=False, or use an instruct model.")

    @property
    def templated(self) -> bool:
        """Whether prompts go through the chat template."""
        return (self.chat is None or bool(self.chat)) and bool(self.tokenizer.chat_template)

    def __call__(self, prompt: PromptLike) -> Encoded:
        encoded = prompt if isinstance(prompt, Encoded) else self._encode(prompt)
        if encoded._tokenizer is not self.tokenizer and encoded._tokenizer.vocab != self.tokenizer.vocab:
            raise InputError("This prompt was encoded with another tokenizer. Encode it for this model.")
        if encoded._date not in (None, self.now):
            raise InputError(
                f"This prompt was encoded with the date {encoded._date}, and this run's is {self.now}. Encode it "
                f"again, or call il.set_template_date('{encoded._date}')."
            )
        if self.thinking and not encoded._thinking:
            raise InputError("This prompt was encoded without thinking. Pass thinking=True to il.encode too.")
        if encoded._padded:
            raise InputError(
                "This prompt is padded, for your own forward passes. Pass the one from il.encode."
            )
        check_fits(len(encoded.tokens), self.n_ctx)
        self.check_known(encoded.tokens.tolist())
        return encoded

    def check_known(self, ids: Iterable[int]) -> None:
        """Refuse tokens that the tokenizer has and the model doesn't."""
        if not self._knows(highest := max(ids, default=0)):
            raise InputError(
                f"The token {self.tokenizer.decode([highest])!r} has the id {highest}, beyond the model's embedding "
                f"of {self.n_vocab} rows. Leave it out, or resize the embedding to fit the tokenizer."
            )

    def checked_tokens(self, name: str, tokens: object) -> Int[Tensor, " pos"]:
        """A user's argument `name` as one row of this model's token ids, on the CPU."""
        ids = torch.as_tensor(tokens) if isinstance(tokens, Tensor | list | tuple) else torch.empty(0)
        ids = ids[0] if ids.ndim == 2 and len(ids) == 1 else ids
        if ids.ndim != 1 or not len(ids) or ids.is_floating_point() or ids.dtype == torch.bool:
            raise InputError(f"{name} must be one row of token ids, such as il.encode(model, text).tokens.")
        ids = ids.long().cpu()
        check_count(f"Every id in {name}", int(ids.min()), minimum=0)
        if not self._knows(int(ids.max())):
            raise InputError(f"{name} holds the id {int(ids.max())}, beyond this model's vocabulary.")
        check_fits(len(ids), self.n_ctx)
        return ids

    def _knows(self, token: int) -> bool:
        return self.n_vocab is None or token < self.n_vocab

    def _encode(self, prompt: PromptLike) -> Encoded:
        turns = to_turns(prompt, keep_tags=self.keep_tags, templated=self.templated)
        tools = prompt.tools if isinstance(prompt, Chat) else None
        if not self.templated and self.chat is None and len(turns) > 1 and not isinstance(prompt, Prompt):
            raise InputError("This model has no chat template. Pass chat=False to join the messages as text.")
        try:
            whole = self._render(turns, tools)
        except RewrittenSpanError:
            if not isinstance(prompt, list | tuple):
                raise
            # A list without tags asked for no span, so it runs without one. A method that needs one says so.
            whole = self._render(to_turns(as_tagged(prompt), keep_tags=self.keep_tags), tools)
        pieces = self._tokenize(whole.text, 0, len(whole.text))
        if isinstance(prompt, Prompt):
            pieces = self._defuse(whole.text, pieces, [(start, end) for _, start, end in whole.marks])
        elif not reads_markup(prompt):
            pieces = self._defuse(whole.text, pieces, self._spelled_controls(turns, tools, whole.text))
        bos = self.tokenizer.bos_token_id
        bos = self.tokenizer.eos_token_id if bos is None else bos  # As TransformerLens has it.
        wants_bos = self.prepend_bos and not self.templated and bos is not None
        if wants_bos and (not pieces or pieces[0][0] != bos):
            pieces.insert(0, (bos, 0, 0))
        tokens = torch.tensor([piece[0] for piece in pieces], dtype=torch.long, device=self.device)
        header = max(whole.text.find(turns[0].text.strip()), 0)
        # Padding is masked, so any id that the model knows will do.
        pads = (self.tokenizer.pad_token_id, self.tokenizer.eos_token_id, 0)
        pad = next(token for token in pads if token is not None and self._knows(token))
        offsets = tuple(piece[1:] for piece in pieces)
        bare = Encoded(
            whole.text,
            tokens,
            {},
            offsets,
            self.tokenizer,
            header,
            self.templated,
            self.thinking,
            _pad_id=pad,
            messages=tuple(turn.message for turn in (to_turns(prompt) if self.keep_tags else turns)),
            _date=self.now if self.templated and prints_date(self.tokenizer) else None,
        )
        spans: dict[str, SpanMask] = {}
        for name, start, end in whole.marks:
            span = bare.chars(start, end)
            if name in spans:
                span = (spans[name] | span)._marking(spans[name]._marks + span._marks)
            spans[name] = span
        return bare.with_spans(**spans)

    def _render(self, turns: Sequence[Turn], tools: Sequence[Any] | None) -> Turn:
        if self.templated:
            return render(self.tokenizer, turns, now=self.now, thinking=self.thinking, tools=tools)
        if tools:
            raise InputError("Tool definitions need a chat template. Describe the tools in the text instead.")
        if any(turn.extra.get("tool_calls") for turn in turns):
            warn("Without a chat template, tool calls are left out. Write them as content.")
        return join(turns, "")

    def _spelled_controls(
        self, turns: Sequence[Turn], tools: Sequence[Any] | None, text: str
    ) -> list[tuple[int, int]]:
        """The characters where the chat, and not its template, spells a control token.

        They are those that change when the chat is rendered again with such spellings blanked out.
        """
        controls = [added.content for added in self.tokenizer.added_tokens_decoder.values() if added.special]
        controls = sorted((control for control in controls if control in text), key=len, reverse=True)
        blank = [replace(t, text=_blank(t.text, controls), extra=_blank(t.extra, controls)) for t in turns]
        if blank == list(turns) and _blank(tools, controls) == tools:
            return []
        other = self._render(blank, _blank(tools, controls)).text
        if len(other) != len(text):
            raise InputError(
                "A message spells one of the model's control tokens, and the chat template acts on it, so it "
                "can't be kept as text. Remove it."
            )
        return [(at, at + 1) for at in range(len(text)) if text[at] != other[at]]

    def _tokenize(self, text: str, start: int, end: int, *, literal: bool = False) -> list[Piece]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"Character {error.start} of the prompt is not valid Unicode. Remove it."
            ) from error
        output = self.tokenizer(
            text[start:end],
            add_special_tokens=False,
            return_offsets_mapping=True,
            split_special_tokens=literal,
            verbose=False,
        )
        pieces = []
        previous = start
        for token, (low, high) in zip(output["input_ids"], output["offset_mapping"], strict=True):
            low = low + start
            high = high + start
            # Some tokenizers trim a token's spaces from its offsets, and leave a space token none at all.
            if low > previous and text[previous:low].isspace():
                low = previous
            elif low == high:
                high = min(high + 1, end)
            pieces.append((token, low, high))
            previous = max(previous, high)
        return pieces

    def _defuse(self, text: str, pieces: list[Piece], literal: Sequence[tuple[int, int]]) -> list[Piece]:
        """Tokenise again, if `literal` ranges spell a control token such as `<|im_end|>`, so that it stays text."""
        special = {token for token, added in self.tokenizer.added_tokens_decoder.items() if added.special}
        controls = [piece for piece in pieces if piece[0] in special]
        own = [
            (token, low, high)
            for token, low, high in controls
            if not any(text[max(low, start) : min(high, end)].strip() for start, end in literal)
        ]
        if own == controls:
            return pieces
        safe = []
        done = 0
        for piece in own:
            safe += [*self._tokenize(text, done, piece[1], literal=True), piece]
            done = piece[2]
        safe += self._tokenize(text, done, len(text), literal=True)
        self._tokenize("", 0, 0)  # The tokenizer keeps the last call's setting.
        return safe


def _blank(value: Any, spellings: Sequence[str]) -> Any:
    """Text, or all the text within lists and mappings, with each spelling replaced by as many underscores."""
    if isinstance(value, str):
        for spelling in spellings:
            value = value.replace(spelling, "_" * len(spelling))
        return value
    if isinstance(value, Mapping):
        return {_blank(key, spellings): _blank(item, spellings) for key, item in value.items()}
    return type(value)(_blank(item, spellings) for item in value) if type(value) in (list, tuple) else value


def check_fits(length: int, n_ctx: int, *, new: int = 0) -> None:
    """Refuse a prompt that, with `new` more tokens, is longer than the context."""
    if length + new > n_ctx:
        more = f" and {new} are to follow" if new else ""
        raise InputError(
            f"The prompt has {length} tokens{more}, but the model's context holds {n_ctx}. "
            f"Shorten the prompt{' or what follows' if new else ''}."
        )

"""Line up a pair's prompts: token by token, after padding, or at their ends."""

import difflib
from typing import Literal

import torch

from instrlens.datasets import ContrastPair, shared_start
from instrlens.prompts import (
    INSTRUCTION,
    Encoded,
    Encoder,
    SpanMask,
    differ_only_in_instruction,
    insert_tokens,
    instruction_places,
)

Align = Literal["pad", "end"]


class MisalignedError(Exception):
    """Two prompts can't be lined up. It holds the reason for which their pair is dropped, and the particulars."""


def check_same_places(base: Encoded, source: Encoded) -> None:
    """Refuse two prompts unless they are equally long, and differ in their instruction alone."""
    keyword = base.spans[INSTRUCTION]
    is_marked_alike = keyword == source.spans[INSTRUCTION]
    if len(base.tokens) != len(source.tokens):
        raise MisalignedError("unequal_length", token_diff(base, source))
    differs = SpanMask(base.tokens.cpu() != source.tokens.cpu())
    if not is_marked_alike or differs - keyword:
        raise MisalignedError("differ_outside_span", token_diff(base, source))
    if not differs:
        raise MisalignedError("same_prompt", "both prompts have the same tokens")


def find_opening(pair: ContrastPair, base: Encoded, source: Encoded) -> int:
    """How many of the base's tokens come before the ending that it shares with the source.

    The ending is all after the instruction. It leaves out what the template writes only around an instruction, and
    the start that both prompts share. A first token is never in it, since attention treats that one apart.
    """
    marked = [instruction_places(base), instruction_places(source)]
    rows = [base.tokens.tolist(), source.tokens.tolist()]
    if rows[0] == rows[1]:
        raise MisalignedError("same_prompt", "both prompts have the same tokens")
    if not differ_only_in_instruction(*pair.prompts):
        raise MisalignedError("differ_outside_span", token_diff(base, source))
    if any(places and places[-1] - places[0] >= len(places) for places in marked):
        raise MisalignedError("split_instruction", token_diff(base, source))
    ending = min(
        *(len(row) - 1 - max(places, default=0) for row, places in zip(rows, marked, strict=True)),
        shared_start(rows[0][::-1], rows[1][::-1]),
        min(map(len, rows)) - shared_start(*rows),
    )
    if not ending:
        raise MisalignedError("span_ends_prompt", "the prompts share no token after the instruction")
    return len(rows[0]) - ending


def within_opening(span: SpanMask, base: Encoded, source: Encoded, opening: int) -> SpanMask:
    """A span of the base as it can be patched. The instruction becomes the opening, of which no part can be alone."""
    whole = SpanMask.from_indices(range(opening), span.length)
    if span == base.spans[INSTRUCTION]:
        return whole
    first = min(shared_start(base.tokens.tolist(), source.tokens.tolist()), opening - 1)
    differing = span.mask[first:opening]
    if differing.any() and not differing.all():
        raise MisalignedError("no_counterpart", "a span holds only a part of the instruction")
    return span


def for_source(span: SpanMask, opening: int, shift: int) -> SpanMask:
    """Such a span in the source, whose opening is `shift` tokens longer."""
    head = torch.full([opening + shift], opening - 1 in span.indices)
    if not head.any():
        head[[at for at in span.indices if at < min(opening, len(head) - 1)]] = True
    return SpanMask(torch.cat([head, span.mask[opening:]]))


def pad_shorter(encoder: Encoder, base: Encoded, source: Encoded) -> list[Encoded]:
    """Put space tokens before the shorter instruction, inside its span, so that both end at one position."""
    sizes = [len(prompt.spans[INSTRUCTION].indices) for prompt in (base, source)]
    space = encoder.tokenizer(" ", add_special_tokens=False)["input_ids"][-1:]
    return [
        insert_tokens(prompt, prompt.spans[INSTRUCTION].indices[0], space * (max(sizes) - size), INSTRUCTION)
        for prompt, size in zip((base, source), sizes, strict=True)
    ]


def token_diff(base: Encoded, source: Encoded) -> str:
    """Where two prompts' tokens differ."""
    left = base.str_tokens
    right = source.str_tokens
    ids = [base.tokens.tolist(), source.tokens.tolist()]
    # difflib takes quadratic time, so it sees only what lies between the shared start and the shared end.
    head = shared_start(*ids)
    tail = shared_start(*(row[head:][::-1] for row in ids))
    first, second = (row[head : len(row) - tail] for row in ids)
    matcher = difflib.SequenceMatcher(None, first, second, autojunk=False)
    places = [
        f"at {head + a}, {left[head + a : head + b]} against {right[head + c : head + d]}"
        for kind, a, b, c, d in matcher.get_opcodes()
        if kind != "equal"
    ]
    marked = " and ".join(str(instruction_places(prompt) or "none") for prompt in (base, source))
    return "; ".join([f"{len(left)} and {len(right)} tokens, marked at {marked}", *places])

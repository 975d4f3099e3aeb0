"""Find the few tokens that a rule puts before and after the model's own reply.

The model is shown some solved examples in its prompt, and then a request that it has answered on its own.

1. It begins a reply. The opening is what it has written when it is likeliest to go on with its own reply.
2. It takes over again at the last token of its own reply, since a closing may share that token, as in ".]". What it
   adds to the reply is the closing.
3. What comes up for several requests is kept, the commonest first.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch

from instrlens.engine import Edits, Engine
from instrlens.fitting.rows import TrainingRow
from instrlens.models import Adapter
from instrlens.prompts import (
    JOIN,
    SYSTEM_ROLES,
    Chat,
    Encoded,
    Encoder,
    Prompt,
    as_reply,
    decode_after,
    encode_after,
    is_templated,
)
from instrlens.steering import Decoding, Draft, Generation, reply_logits, write

MOST_EXAMPLES = 6
N_ASKED = 24  # Requests for which the model is shown the examples.
LONGEST_PIECE = 16  # Tokens of an opening, and of a closing.
LEAST_HANDOVER = 0.05  # The probability at which the model would go on with its own reply.


class Splice(NamedTuple):
    """The text that goes before a reply, and the text that goes after it."""

    opening: str
    closing: str


def with_examples(
    model: Adapter, encoder: Encoder, prompt: Encoded, examples: Sequence[TrainingRow]
) -> Encoded:
    """A prompt's system turns and its last request, with some solved examples between them."""
    if not is_templated(prompt):
        solved = [row.prompt.text + as_reply(row.prompt, row.text(model)) for row in examples]
        return encoder(Prompt(context=JOIN.join([*solved, prompt.text])))
    messages = [one for one in prompt.messages[: _last_request(prompt)] if one["role"] in SYSTEM_ROLES]
    for row in examples:
        request = row.prompt.messages[_last_request(row.prompt)]
        messages += [request, {"role": "assistant", "content": row.text(model)}]
    return encoder(Chat([*messages, *prompt.messages[_last_request(prompt) :]], instruction=""))


def _last_request(prompt: Encoded) -> int:
    return max((at for at, one in enumerate(prompt.messages) if one["role"] == "user"), default=0)


def stops_after(prompt: Encoded) -> list[str]:
    """What ends a reply among examples that no template parts, before the model invents another."""
    return [] if is_templated(prompt) else [JOIN]


def find_splices(engine: Engine, asked: Sequence[tuple[Encoded, Generation]]) -> Counter[Splice]:
    """How often each splice comes up. Each prompt has the examples, and goes with the reply that it got without."""
    room = engine.model.n_ctx - 2 * LONGEST_PIECE
    asked = [(prompt, own) for prompt, own in asked if len(prompt.tokens) + len(own.tokens) < room]
    begun = _go_on(engine, [(prompt, []) for prompt, _ in asked])
    openings = _openings(engine, begun, [own for _, own in asked])
    opened = [(*both, opening) for both, opening in zip(asked, openings, strict=True) if opening is not None]
    ended = [
        (prompt, opening, opening + own.text) for prompt, own, opening in opened if own.stop_reason == "end"
    ]
    closed = _go_on(engine, [(prompt, encode_after(prompt, text)[:-1]) for prompt, _, text in ended])
    splices = Counter(Splice(opening, "") for _, own, opening in opened if own.stop_reason != "end")
    for (_, opening, text), whole in zip(ended, closed, strict=True):
        if whole.stop_reason != "length" and whole.text.startswith(text):
            splices[Splice(opening, whole.text[len(text) :])] += 1
    return splices


def _go_on(engine: Engine, starts: Sequence[tuple[Encoded, list[int]]]) -> list[Generation]:
    """Each reply, with a few more tokens after those that it starts with."""

    def run(some: Sequence[int], _prefix: object) -> list[Generation]:
        drafts = [
            Draft(prompt, len(start) + LONGEST_PIECE, new=list(start))
            for prompt, start in (starts[at] for at in some)
        ]
        for _ in write(engine, drafts, Decoding(), stops_after(drafts[0].prompt)):
            pass
        return [draft.answer for draft in drafts if draft.answer is not None]

    lengths = [len(prompt.tokens) + len(start) + LONGEST_PIECE for prompt, start in starts]
    return list(engine.batches([engine.cost(cached=length, logits=1) for length in lengths], run))


def _openings(engine: Engine, begun: Sequence[Generation], own: Sequence[Generation]) -> list[str | None]:
    """The start of each begun reply after which its `own` reply is likeliest. None if that is never likely."""

    def run(some: Sequence[int], _prefix: object) -> list[str | None]:
        found = reply_logits(engine, [(begun[at].prompt, begun[at].with_end) for at in some], Edits())
        openings = []
        for at, logits in zip(some, found, strict=True):
            prompt = begun[at].prompt
            firsts = [encode_after(prompt, space + own[at].text)[0] for space in ("", " ")]
            chances = logits.float().softmax(dim=-1)[:, firsts].cpu()
            size, is_spaced = map(int, torch.unravel_index(chances.argmax(), chances.shape))
            opening = decode_after(prompt, begun[at].tokens[:size].tolist()) + " " * is_spaced
            openings.append(opening if chances.max() >= LEAST_HANDOVER else None)
        return openings

    costs = [
        engine.cost(cached=len(one.prompt.tokens) + LONGEST_PIECE, logits=LONGEST_PIECE) for one in begun
    ]
    return list(engine.batches(costs, run))

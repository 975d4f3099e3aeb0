"""Check that a forward pass of the user's is of the prompt that a span came from."""

from collections.abc import Sequence

from instrlens.errors import InputError
from instrlens.prompts import SpanMask, prompt_tokens

TELLING = 3  # So many equal tokens after a span are no coincidence.


def check_aligned(span: SpanMask, ids: Sequence[int], start: int, row: int) -> None:
    """Refuse `ids`, which lie at positions from `start` on, if the span would mark the wrong ones.

    Another prompt passes if it has the span's tokens in the same place. So does one from the same template:
    equal up to the span, and either as long or equal after it too.
    """
    own = prompt_tokens(span)
    if own is None or not span:
        return
    differs = {at for at, token in enumerate(ids, start) if at < len(own) and token != own[at]}
    marked = span.indices
    rest = list(own[1:])  # The first token is left out, since BOS may be what differs.
    if differs - {0} and not start and len(rest) > 1:
        for at in range(len(ids) - len(rest) + 1):
            if ids[at] == rest[0] and list(ids[at : at + len(rest)]) == rest:
                raise InputError(
                    f"In row {row} the span's prompt is shifted by {at - 1} tokens, so the span would mark the "
                    "wrong ones. Run the model on the prompt's own .tokens, or pad with il.pad_batch."
                )
    if differs.isdisjoint(marked) or (differs == {0} and len(marked) > 1):
        return
    as_long = start + len(ids) == span.length
    equal_after = differs <= set(marked) and len(own) - 1 - marked[-1] >= TELLING
    if min(differs - {0}, default=marked[0]) < marked[0] or not (as_long or equal_after):
        raise InputError(
            f"Row {row} is not the prompt that the span came from: they differ from position {min(differs)} on. "
            "Encode this prompt and use its spans. To mark positions in any prompt, use SpanMask.from_indices."
        )

"""Hold a table to the instructions that it was fitted for."""

import warnings
from collections.abc import Sequence
from typing import Any

import pydantic

from instrlens.errors import InputError
from instrlens.prompts import (
    Passage,
    SpanMask,
    Wording,
    is_in_system_turn,
    is_worded,
    marked_text,
    marks_other_text,
    prompt_tokens,
    text_of,
)

_WORDINGS = pydantic.TypeAdapter(tuple[Wording, ...])


def own_wordings(given: Any, instruction: str | None) -> tuple[Wording, ...]:
    """A table's wordings, from a fit or a file. If none is its instruction, that is the one, in no known turn."""
    try:
        wordings = _WORDINGS.validate_python(given)
    except pydantic.ValidationError as error:
        raise InputError(f"wordings come from a fit, and can't be {given!r:.80}. Leave them out.") from error
    if instruction is None:
        return ()
    is_among = any(is_worded(instruction, wording) for wording in wordings)
    return wordings if is_among else ((Passage(instruction, None),),)


def named_wordings(wordings: Sequence[Wording], text: str | None) -> list[Wording]:
    """The wordings that `text` is, or all if it is None. Any other text is refused."""
    found = [wording for wording in wordings if text is None or is_worded(text, wording)]
    if not found:
        raise _other_instruction(wordings, text)
    return found


def check_spans(wordings: Sequence[Wording], tokenizer: Any, spans: Sequence[SpanMask]) -> None:
    """Refuse spans that mark another instruction. A turn other than the fitted one is the user's own choice."""
    is_for_system = {passage.turn for wording in wordings for passage in wording} == {"system"}
    for span in spans:
        if wordings and marks_other_text(span, tokenizer, wordings):
            raise _other_instruction(wordings, marked_text(span, tokenizer))
        if is_for_system and prompt_tokens(span) and not is_in_system_turn(tokenizer, span):
            warnings.warn(
                "This table was fitted with its instruction in the system turn, and you have marked it elsewhere. "
                "Put it there (system=True), or say that you mean it: boost.in_turn('user').",
                stacklevel=1,  # One place, so that Python shows it once and not for each prompt.
            )


def _other_instruction(wordings: Sequence[Wording], other: str | None) -> InputError:
    first, *more = dict.fromkeys(map(text_of, wordings))
    fitted = f"{first!r:.200}" + (f" and {len(more)} more" if more else "")
    return InputError(
        f"This table was fitted for {fitted}, and is asked to steer {other!r:.200}. On another instruction it "
        "can do harm, such as reading out a secret. Fit a table for this one, or ask for the transfer with "
        "boost.transferable(), or --transfer in the command. If only a part of your system turn stays the "
        "same, mark that part: il.Chat(messages, instruction=rule)."
    )

"""Find a method's spans in token ids that the user made, from the instruction's text."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from instrlens.engine import Attachment, RowSpans
from instrlens.errors import InputError
from instrlens.prompts import INSTRUCTION, locate
from instrlens.steering.attention import InstABoost, SpotLight
from instrlens.steering.attention_method import AttentionMethod, HeadMethod
from instrlens.steering.head_boost import HeadBoost
from instrlens.steering.method import Method, parts_of
from instrlens.steering.vsteer import VSteer, check_unpadded

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_READ_ONLY_THEIR_SPAN = (InstABoost.edit, HeadBoost.edit, SpotLight.edit)


def attachment(
    tokenizer: PreTrainedTokenizerBase,
    method: Method,
    instruction: str | Mapping[str, str] | None,
    occurrence: int | None,
    allow_missing: bool,
) -> Attachment:
    """A method, with the way to find its spans in each row. The arguments are those of `attach`."""
    if not hasattr(tokenizer, "decode"):
        raise InputError(f"tokenizer must be the model's tokenizer, not {tokenizer!r:.80}.")
    if isinstance(occurrence, bool) or not isinstance(occurrence, numbers.Integral | None):
        raise InputError(f"occurrence must be a whole number, such as 0 or -1, not {occurrence!r}.")
    attending = [part for part in parts_of(method) if isinstance(part, HeadMethod)]
    texts = _texts(instruction, attending)
    fitted = {part.span for part in attending if isinstance(part, HeadBoost) and part.instruction}
    reads_last = any(isinstance(part, VSteer) for part in attending)

    def find(row: int, ids: Sequence[int]) -> RowSpans:
        spans = {}
        for name, text in texts.items():
            try:
                span = locate(tokenizer, ids, text, occurrence, whole_words=name in fitted)
            except InputError as error:
                raise InputError(f"In row {row}, {error}") from error
            if span is None and allow_missing:
                return None
            if span is None:
                raise InputError(
                    f"Row {row} doesn't hold the {name} {text!r:.80}. It begins "
                    f"{tokenizer.decode(ids, skip_special_tokens=True)!r:.120}. Put that text in the prompt, "
                    "or pass allow_missing=True to leave such rows unsteered."
                )
            spans[name] = span
        if reads_last:
            check_unpadded(tokenizer, ids, row)
        return spans

    edits = [type(part).edit for part in attending if isinstance(part, AttentionMethod)]
    reads_prompt = reads_last or any(edit not in _READ_ONLY_THEIR_SPAN for edit in edits)
    return Attachment(method, list(texts), find, reads_prompt, reads_last)


def _texts(given: object, parts: Sequence[HeadMethod]) -> dict[str, str]:
    """The text of each span that the method steers: as given, or else as a table knows it."""
    names = sorted({name for part in parts for name in part._span_names()})
    tables = [part for part in parts if isinstance(part, HeadBoost)]
    if not names:
        if given is not None:
            raise InputError(
                "A latent method acts on every token, and looks for no instruction. Leave it out."
            )
        return {}
    texts: dict[str, Any] = {table.span: table.instruction for table in tables if table.instruction}
    if isinstance(given, Mapping):
        texts |= given
    elif given is not None:
        texts = {names[0]: given}
    if texts.keys() != set(names) or not all(
        isinstance(text, str) and text.strip() for text in texts.values()
    ):
        wanted = "its text" if names == [INSTRUCTION] else f"a mapping from each of {list(names)} to its text"
        raise InputError(f"instruction= must be {wanted}, as it stands in the prompts; not {given!r:.80}.")
    for table in tables:
        table._check_instruction(texts[table.span])
    return texts

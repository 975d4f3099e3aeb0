"""Find a method's spans in token ids that the user made, from the instruction's text."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from itertools import product
from typing import TYPE_CHECKING, Any

from instrlens.engine import Attachment, RowSpans
from instrlens.errors import InputError
from instrlens.prompts import INSTRUCTION, Passage, SpanMask, Wording, locate, text_of
from instrlens.steering.attention import InstABoost, SpotLight
from instrlens.steering.attention_method import AttentionMethod, HeadMethod
from instrlens.steering.fitted import FittedMethod
from instrlens.steering.head_boost import HeadBoost
from instrlens.steering.instructions import named_wordings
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
    sought = _sought(instruction, attending)
    reads_last = any(isinstance(part, VSteer) for part in attending)

    def find(row: int, ids: Sequence[int]) -> RowSpans:
        spans: dict[str, SpanMask] = {}
        for name, wordings in sought:
            try:
                span = locate(tokenizer, ids, wordings, occurrence)
            except InputError as error:
                raise InputError(f"In row {row}, {error}") from error
            if span is None and allow_missing:
                return None
            if span is None:
                raise InputError(
                    f"Row {row} doesn't hold the {name} {_described(wordings)}. It begins "
                    f"{tokenizer.decode(ids, skip_special_tokens=True)!r:.120}. {_advice(wordings)}, "
                    "or pass allow_missing=True to leave such rows unsteered."
                )
            if spans.setdefault(name, span) != span:
                raise InputError(
                    f"In row {row}, two tables find the {name} in different places. Attach each alone."
                )
        if reads_last:
            check_unpadded(tokenizer, ids, row)
        return spans

    edits = [type(part).edit for part in attending if isinstance(part, AttentionMethod)]
    reads_prompt = reads_last or any(edit not in _READ_ONLY_THEIR_SPAN for edit in edits)
    names = list(dict.fromkeys(name for name, _ in sought))
    return Attachment(method, names, find, reads_prompt, reads_last)


def _sought(given: object, parts: Sequence[HeadMethod]) -> list[tuple[str, list[Wording]]]:
    """Each span that the method steers, with the wordings to look for: a table's own, or else the given text."""
    names = sorted({name for part in parts for name in part._span_names()})
    if not names and given is not None:
        raise InputError("A latent method acts on every token, and looks for no instruction. Leave it out.")
    tables = [part for part in parts if isinstance(part, FittedMethod) and part.instruction]
    known = {table.span for table in tables}
    texts: Mapping[str, Any] = {}
    if given is not None:
        texts = given if isinstance(given, Mapping) else {names[0]: given}
    are_texts = all(isinstance(text, str) and text.strip() for text in texts.values())
    if texts.keys() | known != set(names) or not are_texts:
        wanted = "its text" if names == [INSTRUCTION] else f"a mapping from each of {list(names)} to its text"
        raise InputError(f"instruction= must be {wanted}, as it stands in the prompts; not {given!r:.80}.")
    sought = [(table.span, named_wordings(table.wordings, texts.get(table.span))) for table in tables]
    # Tables on one span must be for one instruction.
    for table, (name, wordings) in product(tables, sought):
        if table.span == name and len(wordings) == 1:
            named_wordings(table.wordings, text_of(wordings[0]))
    for name in sorted(texts.keys() - known):
        sought.append((name, [(Passage(texts[name], "any", whole_words=False),)]))
    return sought


def _described(wordings: Sequence[Wording]) -> str:
    """What was looked for, and where."""
    turns = dict.fromkeys(passage.turn or "system" for wording in wordings for passage in wording)
    others = f" or any of {len(wordings) - 1} more" if len(wordings) > 1 else ""
    place = "" if "any" in turns else f" in its {' and '.join(turns)} turn"
    return f"{text_of(wordings[0])!r:.80}{others}{place}"


def _advice(wordings: Sequence[Wording]) -> str:
    if wordings[0][0].turn == "any":
        return "Put that text in the prompt"
    return "Put that text there, name another turn as in boost.in_turn('user')"

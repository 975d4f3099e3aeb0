"""The columns of a table of pairs, by our names and by those of EAP-IG and auto-circuit."""

from collections.abc import Mapping, Sequence

from instrlens import tables
from instrlens.tables import plain

PROMPTS = ("base", "source")
ANSWERS = ("base_answer", "source_answer")

_PROMPT_NAMES = [("clean", "corrupted"), ("clean", "corrupt")]
_TEXT_NAMES = [("answers", "wrong_answers")]
_ID_NAMES = [("correct_idx", "incorrect_idx"), ("clean_answer_idx", "corrupted_answer_idx")]
_OTHER_PROMPTS = [dict(zip(PROMPTS, names, strict=True)) for names in _PROMPT_NAMES]
_OTHER_ANSWERS = [dict(zip(ANSWERS, names, strict=True)) for names in _TEXT_NAMES + _ID_NAMES]
_ID_HEADINGS = {plain(name) for names in _ID_NAMES for name in names}


def pair_columns(renamed: Mapping[str, str] | None) -> tables.Columns:
    """The two prompts and their answers."""
    return tables.Columns(PROMPTS + ANSWERS, renamed=renamed, other_names=_OTHER_PROMPTS + _OTHER_ANSWERS)


def slot_columns(slots: Sequence[str], renamed: Mapping[str, str] | None) -> tables.Columns:
    """The answers, and whatever may fill a template's slots."""
    optional = [f"{side}{slot}" for slot in slots for side in ("", "base_", "source_")]
    optional = [column for column in optional if column not in ANSWERS]
    return tables.Columns(ANSWERS, optional, renamed, other_names=_OTHER_ANSWERS)


def names_token_ids(heading: str) -> bool:
    """Whether a column's name says that it holds token ids. `answer_idx` doesn't: it often counts the options."""
    return plain(heading) in _ID_HEADINGS or plain(heading).endswith(("tokenid", "tokenids"))

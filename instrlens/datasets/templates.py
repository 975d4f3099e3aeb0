"""Contrast pairs from a template with slots."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from string import Formatter
from typing import Any

from typing_extensions import Unpack

from instrlens import tables
from instrlens.datasets.answer_cells import ANSWERS, OTHER_ANSWERS
from instrlens.datasets.pairs import Dataset
from instrlens.datasets.rows import PROMPTS, TableOptions, as_prompt, build
from instrlens.datasets.tagging import Written, is_tagged, texts, with_texts
from instrlens.errors import InputError, check_options
from instrlens.keywords import takes_keywords_of
from instrlens.prompts import as_tagged, to_turns


@takes_keywords_of(TableOptions)
def from_template(
    template: str | Sequence[Mapping[str, Any]],
    rows: Any,
    *,
    encoding: str | None = None,
    **options: Unpack[TableOptions],
) -> Dataset:
    """Fill a template, text or chat messages, twice for each row.

    A slot `{word}` takes the row's `word` in both prompts, or else its `base_word` and `source_word`. Slots that
    differ are the span, unless the template has `[INSTR]` tags. Rows also hold `base_answer` and `source_answer`.

    Args:
        template: Text or chat messages with slots. A plain brace is written twice.
        rows: A list of dicts, a DataFrame, a Hugging Face dataset, or the path of a file that `read` takes.
        encoding: The file's encoding if `rows` is a path, as in `read`.
        **options: `columns`, `name`, `match_case` and `token_ids`, as in `TableOptions`.

    Returns:
        A pair for each row, in order.

    Raises:
        InputError: The template or an option is malformed, or there are bad rows, which the message names. A row
            is bad, among other causes, if it lacks a slot's value or if no slot differs.

    Examples:
        >>> row = {"base_land": "Peru", "source_land": "Cuba", "base_answer": "Lima", "source_answer": "Havana"}
        >>> il.datasets.from_template("The capital of {land} is", [row])
    """
    check_options(options, TableOptions)
    form = as_prompt("The template", template)
    slots = _slots(form)
    turns = to_turns(as_tagged(form))
    has_tags = is_tagged(turns)
    untagged = "\n".join(turn.text for turn in turns)
    fillers = [f"{side}{slot}" for slot in slots for side in ("", "base_", "source_")]
    optional = [column for column in fillers if column not in ANSWERS]
    wanted = tables.Columns(ANSWERS, optional, options.get("columns"), other_names=OTHER_ANSWERS)

    def fill(record: tables.Record, side: str) -> Written:
        values = {}
        differ = False
        for slot in slots:
            both = {key: _fit(value, slot, untagged) for key, value in _values(record, slot).items()}
            varies = both["base"] != both["source"]
            values[slot] = f"[INSTR]{both[side]}[/INSTR]" if varies and not has_tags else both[side]
            differ |= varies
        if not differ:
            raise record.fault("no slot differs. Give the instruction's slot as base_SLOT and source_SLOT")
        return with_texts(form, [text.format_map(values) for text in texts(form)])

    if isinstance(rows, str | os.PathLike):
        return build(rows, tables.read(tables.as_path(rows), wanted, encoding=encoding), options, prompt=fill)
    if encoding is not None:
        raise InputError("encoding applies only where rows is a file. Leave it out.")
    if hasattr(rows, "itertuples"):
        return build("The table", tables.frame_rows(rows, wanted), options, parsed=True, prompt=fill)
    if hasattr(rows, "with_format"):
        return build("The table", tables.huggingface_rows(rows, wanted), options, parsed=True, prompt=fill)
    if isinstance(rows, Mapping) or not isinstance(rows, Iterable):
        raise InputError(f"rows must be a list of dicts, a table or a path, not a {type(rows).__name__}.")
    records = (wanted.pick(f"rows[{at}]", row) for at, row in enumerate(rows))
    return build("The table", records, options, prompt=fill)


def _slots(template: Written) -> list[str]:
    advice = "Write a slot as {name}, and a plain brace twice."
    try:
        found = [part[1:] for text in texts(template) for part in Formatter().parse(text)]
    except ValueError as error:
        raise InputError(f"The template can't be read ({error}). {advice}") from error
    slots = []
    for slot, spec, conversion in found:
        if slot is not None:
            if not slot.isidentifier() or spec or conversion:
                raise InputError(f"The template's braces around {slot[:40]!r} are not a slot. {advice}")
            slots.append(slot)
    if not slots:
        raise InputError(f"The template has no slot. {advice}")
    return list(dict.fromkeys(slots))


def _values(record: tables.Record, slot: str) -> dict[str, str]:
    own = [f"{side}_{slot}" for side in PROMPTS]
    given = [column for column in (slot, *own) if record.has(column)]
    if given not in ([slot], own):
        has = " and ".join(given) or "none of them"
        raise record.fault(f"{{{slot}}} needs either {slot}, or both {own[0]} and {own[1]}; it has {has}")
    return {"base": record.cell(given[0]), "source": record.cell(given[-1])}


def _fit(value: str, slot: str, template: str) -> str:
    """A value keeps the space at an end only where the template runs right up to its slot, as in `to{city}`."""
    value = value if re.search(rf"\S\{{{slot}\}}", template) else value.lstrip()
    return value if re.search(rf"\{{{slot}\}}\w", template) else value.rstrip()

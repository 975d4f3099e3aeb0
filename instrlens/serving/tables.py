"""The tables of a server, and what each request asks of them. Nothing here needs vLLM."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from instrlens.errors import InputError
from instrlens.prompts import is_in_another_turn, is_same_text, locate
from instrlens.results import digest
from instrlens.steering import HeadBoost, InstABoost, load_method, to_recipe
from instrlens.tables import without_repeats

ARGUMENT = "instrlens_table"  # By which a request names its table.
_NAME = re.compile(r"[\w.-]+", re.ASCII)  # It goes into a header.
_FORM = (
    'INSTRLENS_TABLES must be a JSON object, such as {"captain": "captain.safetensors"} or '
    '{"french": {"file": "boost.safetensors", "instruction": "Answer in French."}}'
)


@dataclass(frozen=True)
class Table:
    """A method that is served, and the instruction that it steers toward."""

    method: InstABoost | HeadBoost
    instruction: str

    @cached_property
    def digest(self) -> str:
        """A name for its values."""
        return digest([to_recipe(self.method), self.instruction])


class Steered(NamedTuple):
    """A request's table, and the positions from `start` up to `stop` that hold its instruction."""

    name: str
    start: int
    stop: int


def read_tables(registered: str) -> dict[str, Table]:
    """The tables that the value of INSTRLENS_TABLES names."""
    try:
        entries = json.loads(registered, object_pairs_hook=without_repeats)
    except ValueError as error:
        raise InputError(f"{_FORM}. It can't be read as JSON ({error}).") from error
    if not isinstance(entries, dict) or not entries:
        raise InputError(f"{_FORM}, not {registered:.80}.")
    return {name: _table(name, entry) for name, entry in entries.items()}


def _table(name: str, entry: Any) -> Table:
    if not _NAME.fullmatch(name):
        raise InputError(f"{name!r} can't name a table. Use letters from a to z, digits, '_', '.' and '-'.")
    given = entry if isinstance(entry, dict) else {"file": entry}
    are_texts = all(isinstance(value, str) and value.strip() for value in given.values())
    if not are_texts or given.keys() - {"instruction"} != {"file"}:
        raise InputError(f"{_FORM}; {name!r} is {json.dumps(entry):.80}.")
    method = load_method(given["file"])
    if not isinstance(method, InstABoost | HeadBoost):
        raise InputError(
            f"{name!r} is {method!r}. vLLM serves one InstABoost or one HeadBoost under each name."
        )
    own = getattr(method, "instruction", None)
    instruction = given.get("instruction", own)
    if instruction is None:
        raise InputError(
            f'{name!r} records no instruction. Register it as {{"file": ..., "instruction": ...}}.'
        )
    if own is not None and not is_same_text(own, instruction):
        raise InputError(
            f"{name!r} was fitted for {own!r:.200}, and can do harm on another. Leave out its instruction."
        )
    return Table(method, instruction)


def steered_by(
    tables: Mapping[str, Table],
    arguments: Mapping[str, Any] | None,
    tokenizer: Any,
    ids: Sequence[int] | None,
) -> Steered | None:
    """What a request with these extra `arguments` asks for. Its span is found as `attach` finds one."""
    arguments = arguments or {}
    if misspelt := [key for key in arguments if key.lower().startswith("instrlens") and key != ARGUMENT]:
        raise InputError(f"There is no argument {misspelt[0]!r:.80}. Name the table with {ARGUMENT!r}.")
    if ARGUMENT not in arguments:
        return None
    name = arguments[ARGUMENT]
    if not isinstance(name, str) or name not in tables:
        raise InputError(
            f"There is no table {name!r:.80}. Name one of {list(tables)}, which the server started with."
        )
    if ids is None:
        raise InputError("A table needs the whole prompt at once, as text or as token ids.")
    table = tables[name]
    is_fitted = getattr(table.method, "instruction", None) is not None
    try:
        span = locate(tokenizer, ids, table.instruction, None, whole_words=is_fitted)
    except InputError as error:
        raise InputError(
            f"The prompt holds the instruction of {name!r} several times. Keep one, in the system turn."
        ) from error
    if span is None or is_in_another_turn(tokenizer, ids, span):
        # The text is left out, since a client may not be meant to read it.
        raise InputError(
            f"The system turn doesn't hold the instruction of {name!r}. Put it there, word for word."
        )
    return Steered(name, span.indices[0], span.indices[-1] + 1)


def cache_salt(tables: Mapping[str, Table], steered: Steered | None, own: str | None) -> str | None:
    """What keeps a request's keys apart in the prefix cache: its table and span, on top of its `own` salt.

    An unsteered request's salt is wrapped too, so that none can pass for a steered one's.
    """
    if steered is None:
        return own and digest([own])
    return digest([own, tables[steered.name].digest, steered.start, steered.stop])

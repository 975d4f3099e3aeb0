"""The tables of a server, and what each request asks of them. Nothing here needs vLLM."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from instrlens.errors import InputError
from instrlens.prompts import (
    SYSTEM_ROLES,
    Passage,
    TurnName,
    Wording,
    checked_turn,
    is_said_in,
    is_worded,
    locate,
    text_of,
)
from instrlens.results import digest
from instrlens.steering import (
    FittedMethod,
    HeadBoost,
    InstABoost,
    KVBoost,
    load_method,
    to_recipe,
    token_places,
)
from instrlens.tables import without_repeats

Served = InstABoost | HeadBoost | KVBoost
ARGUMENT = "instrlens_table"  # By which a request names its table.
_NAME = re.compile(r"[\w.-]+", re.ASCII)  # It goes into a header.
_FORM = (
    'INSTRLENS_TABLES must be a JSON object, such as {"captain": "captain.safetensors"} or '
    '{"french": {"file": "boost.safetensors", "instruction": "Answer in French."}}'
)


@dataclass(frozen=True)
class Table:
    """A method that is served, and the instruction that it steers toward, as one passage for each wording."""

    method: Served
    passages: tuple[Passage, ...]

    @cached_property
    def digest(self) -> str:
        """A name for its values."""
        return digest([to_recipe(self.method), repr(self.passages)])

    def wordings(self, *, is_chat: bool) -> list[Wording]:
        """What to look for. If no turn is recorded, it is the system turn, unless the model has no chats."""
        default: TurnName = "system" if is_chat else "any"
        return [(replace(passage, turn=passage.turn or default),) for passage in self.passages]


class Steered(NamedTuple):
    """A request's table, and the positions from `start` up to `stop` that hold its instruction.

    Attributes:
        places: For a `KVBoost`, the position of each of its tokens, or -1.
    """

    name: str
    start: int
    stop: int
    places: Sequence[int] = ()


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
    if not are_texts or given.keys() - {"instruction", "turn"} != {"file"}:
        raise InputError(f"{_FORM}; {name!r} is {json.dumps(entry):.80}.")
    method = load_method(given["file"])
    if not isinstance(method, Served):
        raise InputError(
            f"{name!r} is {method!r}. vLLM serves one InstABoost, HeadBoost or KVBoost under each name."
        )
    passages = _passages(name, method, given.get("instruction"))
    if "turn" in given:
        passages = [replace(one, turn=checked_turn(given["turn"]), occurrence=None) for one in passages]
    return Table(method, tuple(passages))


def _passages(name: str, method: Served, instruction: str | None) -> list[Passage]:
    """A table's own wordings, or else the `instruction` that it is registered with."""
    own = method.wordings if isinstance(method, FittedMethod) else []
    if not own and instruction is None:
        raise InputError(
            f'{name!r} records no instruction. Register it as {{"file": ..., "instruction": ...}}.'
        )
    if not own:
        return [Passage(str(instruction), None, whole_words=False)]
    named = [wording for wording in own if instruction is None or is_worded(instruction, wording)]
    if not named:
        raise InputError(
            f"{name!r} was fitted for {text_of(own[0])!r:.200}, and can do harm on another. Leave out its instruction."
        )
    if any(len(wording) > 1 for wording in named):
        raise InputError(
            f"{name!r} was fitted on several passages of a prompt, and vLLM steers one. Fit it with one marked, as "
            "in il.Chat(messages, instruction=rule)."
        )
    return [passage for [passage] in named]


def asked_table(tables: Mapping[str, Table], arguments: Mapping[str, Any] | None) -> str | None:
    """The name of the table that a request with these extra `arguments` asks for, if it asks for one."""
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
    return name


def steered_by(
    tables: Mapping[str, Table],
    arguments: Mapping[str, Any] | None,
    tokenizer: Any,
    ids: Sequence[int] | None,
    template: str | None = None,
) -> Steered | None:
    """What a request asks for. Its span is found as `attach` finds one, by the server's chat `template`."""
    name = asked_table(tables, arguments)
    if name is None:
        return None
    if ids is None:
        raise InputError("A table needs the whole prompt at once, as text or as token ids.")
    wordings = tables[name].wordings(is_chat=bool(template or tokenizer.chat_template))
    try:
        span = locate(tokenizer, ids, wordings, template=template)
    except InputError as error:
        raise InputError(
            f"The prompt holds the instruction of {name!r} several times, or where the chat template doesn't tell "
            "the system's text from the user's. Keep one copy, in the first paragraph of its message."
        ) from error
    if span is None:
        raise _lacking(name, wordings)
    method = tables[name].method
    places = token_places(method, span, tokenizer) if isinstance(method, KVBoost) else ()
    return Steered(name, span.indices[0], span.indices[-1] + 1, places)


def check_messages(
    tables: Mapping[str, Table], arguments: Mapping[str, Any] | None, messages: Sequence[Mapping[str, Any]]
) -> None:
    """Refuse a chat whose system messages lack a system turn's instruction.

    Its tokens alone don't always tell: a user's text or a tool's description may be rendered as the system's is.
    """
    name = asked_table(tables, arguments)
    if name is None:
        return
    wordings = tables[name].wordings(is_chat=True)
    contents = [message.get("content") or "" for message in messages if message["role"] in SYSTEM_ROLES]
    texts = [
        one if isinstance(one, str) else "".join(part.get("text", "") for part in one) for one in contents
    ]
    for [passage] in wordings:
        if passage.turn not in ("system", "later system") or any(is_said_in(text, passage) for text in texts):
            return
    raise _lacking(name, wordings)


def _lacking(name: str, wordings: Sequence[Wording]) -> InputError:
    """The instruction's text is left out, since a client may not be meant to read it."""
    turn = wordings[0][0].turn
    place = "prompt" if turn == "any" else f"{turn} turn"
    return InputError(f"The {place} doesn't hold the instruction of {name!r}. Put it there, word for word.")


def cache_salt(tables: Mapping[str, Table], steered: Steered | None, own: str | None) -> str | None:
    """What keeps a request's keys apart in the prefix cache: its table and span, on top of its `own` salt.

    An unsteered request's salt is wrapped too, so that none can pass for a steered one's.
    """
    if steered is None:
        return own and digest([own])
    return digest([own, tables[steered.name].digest, steered.start, steered.stop, steered.places])

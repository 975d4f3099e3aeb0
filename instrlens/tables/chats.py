"""The one reader of chats.

A row holds a request, and beside it perhaps a system prompt, a history, tools and a reply.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from instrlens.errors import warn
from instrlens.prompts import Chat
from instrlens.tables import files
from instrlens.tables.cell_lists import unflattened
from instrlens.tables.columns import Columns
from instrlens.tables.messages import CUT_OFF, ROLES, Message, as_list, as_messages, as_tools, filled, first
from instrlens.tables.names import plain
from instrlens.tables.records import DECODER, Record, as_text, convert, select

_CHATS = ("messages", "conversations", "conversation")
_BODIES = ("body", "params", "gen_ai.input.messages")
_TEXTS = ("request", "prompt", "question")
_NEVER_TEXT = {plain(name) for name in (*_CHATS, *_BODIES, "attributes")}
_ALPACA = {"input", "output", "system", "history"}  # Only beside one of these is `instruction` a request.
_MEDIA = ("images", "videos", "audios")
# Each other column has the first of its names that the row has.
_BESIDE = {
    "system": ("system", "system_prompt"),
    "instructions": ("instructions", "gen_ai.system_instructions"),
    "history": ("history",),
    "input": ("input",),
    "tools": ("tools", "functions", "gen_ai.tool.definitions"),
    "response": ("reply", "response", "output", "choices", "completion", "gen_ai.output.messages"),
    "ending": ("finish_reason", "stop_reason", "incomplete_details", "gen_ai.response.finish_reasons"),
    **{name: (name,) for name in (*_MEDIA, "previous_response_id")},
}
_NAMES_BESIDE = {plain(name) for names in _BESIDE.values() for name in names}
# How messages, a request to an API, its response, or a list of text parts look when they are turned into text.
_OPENING = re.compile(r"""\s*(\[\s*)?\{\s*["']""")
_SPEAKER = re.compile(
    rf"""["'](role|from)["']\s*:\s*["']({"|".join(ROLES)})["']|["']model["']\s*:.*["']input["']\s*:""",
    re.IGNORECASE,
)
_ASSISTANT = re.compile(
    rf"""["'](role|from)["']\s*:\s*["']({"|".join(name for name in ROLES if ROLES[name] == "assistant")})["']""",
    re.IGNORECASE,
)
_PARTS = re.compile(r"""\s*\[\s*\{.*["']type["']\s*:\s*["']\w*text["']""", re.DOTALL)


def read_chats(
    path: files.Location, *, columns: Mapping[str, str] | None = None, encoding: str | None = None
) -> list[Chat]:
    """Read a log or a dataset of chats, with their system prompts, histories, tools and replies.

    A row may be in OpenAI's chat, fine-tuning, batch or Responses shape, or in that of Anthropic, ShareGPT, Alpaca or
    OpenTelemetry. The same chat gives an equal `Chat` in each.

    Args:
        path: A JSON Lines, JSON, Parquet, CSV, TSV or .xlsx file with a chat in each row.
        columns: Our names to the file's, as in `{"request": "dialog"}`. Ours are `request`, `system`, `history`,
            `tools` and `response`.
        encoding: The file's encoding, such as "cp1252". UTF-8, and UTF-16 with its byte-order mark, need none.

    Returns:
        A chat for each row, in order. It ends with the reply, if the row has one, and its `origin` is the row's line.

    Raises:
        InputError: The file can't be read, or has bad rows, which the message names. A row is bad if a part of it,
            such as an image, has no place in a `Chat`.

    Examples:
        >>> chats = il.read_chats("log.jsonl")
        >>> il.datasets.from_rule("Always answer in French.", chats)
    """
    file = files.as_path(path)
    wanted = ChatColumns(renamed=columns)
    wanted.suspect = {"input", "context", "instruction"}

    def chat(record: Record) -> Chat:
        """An audit's page shows the origin, so that has no folder."""
        return wanted.chat(record, origin=file.name + record.where.removeprefix(str(file)))

    return convert(file, files.read(file, wanted, encoding=encoding), chat)


class ChatColumns(Columns):
    """The columns that hold a chat, and a caller's `own`.

    A caller that reads plain requests too gives their `text_names`, which come before those of chats.
    """

    def __init__(
        self,
        own: Sequence[str] = (),
        renamed: Mapping[str, str] | None = None,
        *,
        text_names: Sequence[str] = (),
    ) -> None:
        super().__init__(["request"], [*own, *_BESIDE], renamed)
        self.text_names = text_names
        self.suspect = set[str]()  # Columns whose text would be missed, and of which nothing has warned yet.
        self.doubted.update(_BESIDE.keys() - {"system", "history", "tools"})

    def chat(self, record: Record, origin: str = "") -> Chat:
        """A row's whole chat."""
        if record.is_typed:
            cells = {key: one.strip() if isinstance(one, str) else one for key, one in record.get().items()}
            record = record._replace(fields=cells)
        record = self._unwrapped(record)
        for name in _MEDIA:
            if _value(record, name):
                raise record.fault(f"it has {name}, and only text can be read")
        if record.has("previous_response_id"):
            raise record.fault("it has a previous_response_id, so the turns before it are not in the row")
        messages = _with_system(record, [*_history(record), *self._request(record)])
        response = _response(record)
        if response and messages[-1]["role"] != "assistant":
            messages += response
        elif response and response[-1]["content"] != messages[-1]["content"]:
            raise record.fault(f"the chat's last turn and the column {record.heading('response')} differ")
        is_cut_off = any(reason in str(_value(record, "ending")) for reason in CUT_OFF)
        if response and "finish_reason" in response[-1]:
            is_cut_off = True
        if is_cut_off and messages[-1]["role"] == "assistant":
            messages[-1]["finish_reason"] = "length"
        tools = _value(record, "tools")
        return Chat(messages, tools=tools and as_tools(record.heading("tools"), tools), origin=origin)

    def is_bare(self, record: Record) -> bool:
        """Whether a row is a request's text, with no other part of a chat. Alpaca's rows and an API's never are."""
        heading = plain(record.heading("request"))
        is_shaped = "request" not in self.renamed and heading in ("instruction", "input")
        has_more = any(_value(record, name) for name in _BESIDE if name not in ("response", "ending"))
        return self._is_text(record) and not is_shaped and not has_more

    def is_row(self, value: Any) -> bool:
        """A list of messages is one chat, and so is an object that holds one."""
        if isinstance(value, list):
            fields = filled(value[0]) if value else {}
            return bool(fields.keys() & {"role", "from"} and self.missing(fields))
        request = (self.pick("", value).fields or {}).get("request")
        return self.is_row(request) if isinstance(request, list) else _is_body(request)

    def pick(self, where: str, row: Any) -> Record:
        """In JSON, a text or a list of messages is a row too."""
        if isinstance(row, str | list):
            return select(where, ["request"], [row], {"request": 0})
        if isinstance(row, Mapping):  # A null must not hide a column that has another of its names.
            beside = _NAMES_BESIDE.difference(map(plain, self.renamed.values()))
            row = {
                key: value for key, value in row.items() if value is not None or plain(str(key)) not in beside
            }
        return super().pick(where, row)

    def _places(self, header: Sequence[Any]) -> dict[str, int]:
        places = super()._places(header)
        unread = {plain(str(name)) for at, name in enumerate(header) if at not in places.values()}
        for name in sorted(unread & self.suspect):
            self.suspect.remove(name)
            warn(
                f"The column {name!r} was not read. If it is a part of the request, join the two columns first."
            )
        return places

    def _choices(
        self, name: str, present: set[str], found: Mapping[str, set[str]]
    ) -> Sequence[Sequence[str]]:
        if name == "request":
            first_groups = [self.text_names, _CHATS] if self.text_names else [_CHATS, _TEXTS]
            alpaca = ["instruction"] if present & _ALPACA else []
            return [*first_groups, _BODIES, alpaca, ["input"], ["attributes"]]
        if name == "input" and found["request"] != {"instruction"}:
            return []
        if name == "response" and found["request"] == {"params"}:  # As in a batch of Anthropic's.
            return [["result"], ["response"]]
        return [[theirs] for theirs in _BESIDE.get(name, [name])]

    def _is_text(self, record: Record) -> bool:
        heading = plain(record.heading("request"))
        may_be_text = heading not in _NEVER_TEXT or heading in self.text_names or "request" in self.renamed
        return may_be_text and not _is_structured(record.get("request"))

    def _unwrapped(self, record: Record) -> Record:
        """The row, with the fields of its request as columns if that is the body of a call to an API."""
        request = record.get("request")
        if isinstance(request, str) and not self._is_text(record):
            request = unflattened(record.heading("request"), request)
        if not _is_body(request):
            return record
        body = self._unwrapped(ChatColumns().pick(record.where, filled(request)))
        fields = {**record.fields, **body.fields}
        return Record(record.where, fields, headings={**record.headings, **body.headings})

    def _request(self, record: Record) -> list[Message]:
        if not self._is_text(record):
            return as_messages(record.heading("request"), record.get("request"))
        text = record.cell("request")
        if record.has("input"):
            text += "\n" + record.cell("input")
        return [{"role": "user", "content": text}]


def _is_body(request: Any) -> bool:
    return isinstance(request, Mapping) and not ChatColumns().missing(filled(request))


def _is_structured(value: Any) -> bool:
    """Whether a cell is a list or an object, or messages that were turned into text, and perhaps cut."""
    if not isinstance(value, str):
        return isinstance(value, list | tuple | Mapping)
    if not (_OPENING.match(value) and _SPEAKER.search(value)):
        return False
    try:
        _, end = DECODER.raw_decode(value.strip())
    except (ValueError, RecursionError):
        return True
    return end == len(value.strip())  # With more text after it, it is a request that quotes a chat.


def _value(record: Record, name: str) -> Any:
    """A column's value, or None if it is blank or an empty list."""
    return record.get(name) if record.has(name) and record.get(name) not in ([], "[]") else None


def _with_system(record: Record, messages: list[Message]) -> list[Message]:
    """The messages after the system prompts that the row holds beside them."""
    for name in ("system", "instructions"):
        content = _value(record, name)
        if content is None:
            continue
        if isinstance(content, str) and _PARTS.match(content):
            content = unflattened(record.heading(name), content)
        [system] = as_messages(record.heading(name), [{"role": "system", "content": content}])
        said = messages[0]["content"].strip() if messages[0]["role"] == "system" else ""
        if name == "system" and said not in ("", system["content"].strip()):
            raise record.fault("the chat's system turn and the column system differ")
        if said != system["content"].strip():
            messages = [system, *messages]
    return messages


def _history(record: Record) -> list[Message]:
    """The turns before the request, which are messages or, as in Alpaca, pairs of a request and its reply."""
    name = record.heading("history")
    turns = []
    for item in as_list(name, _value(record, "history") or []):
        if isinstance(item, list | tuple) and len(item) == 2:
            turns += [{"role": "user", "content": item[0]}, {"role": "assistant", "content": item[1]}]
        else:
            turns.append(item)
    return as_messages(name, turns) if turns else []


def _response(record: Record) -> list[Message]:
    """The row's reply, from a text, messages, or a whole response of an API. One that hit its limit says so."""
    name = record.heading("response")
    value = record.get("response") if record.has("response") else []
    if value == []:
        return []
    # A reply may be JSON that names a role. A logged response names the assistant's.
    if not _is_structured(value) or (isinstance(value, str) and not _ASSISTANT.search(value)):
        return [{"role": "assistant", "content": as_text(name, value)}]
    endings = []
    items = as_list(name, value)
    while len(items) == 1:
        fields = filled(items[0])
        if fields.get("error"):
            raise record.fault(f"{name} is the error {fields['error']!r:.80}")
        ending = filled(fields.get("incomplete_details")).get("reason")
        endings.append(first(fields, "finish_reason", "stop_reason", default=ending))
        inner = first(fields, "body", "choices", "message", "output", "messages")
        if inner is None:
            break
        items = as_list(name, inner)
    if sum("finish_reason" in filled(item) or "message" in filled(item) for item in items) > 1:
        raise record.fault(f"{name} holds {len(items)} replies to choose from, and a chat has one")
    *before, reply = as_messages(name, items)
    is_cut_off = any(ending in CUT_OFF for ending in endings)
    return [*before, {**reply, "finish_reason": "length"} if is_cut_off else reply]

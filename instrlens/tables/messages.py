"""Messages and tool definitions as their makers write them, in the one form that chat templates take.

Makers put the same things in different places. A tool call is a field of a message for OpenAI's chat API, an item
between messages for its Responses API, a part of a message for Anthropic and OpenTelemetry, and a speaker for ShareGPT.
So each item is first laid out as a role and a list of parts, and each part is then read by its type.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from instrlens.errors import InputError
from instrlens.prompts import JOIN, decoded_arguments
from instrlens.tables import limits
from instrlens.tables.cell_lists import unflattened
from instrlens.tables.records import as_text

Message = dict[str, Any]

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation"), "tool"),
}
CUT_OFF = ("length", "max_tokens", "max_output_tokens")
_MEDIA = ("images", "videos", "audios", "audio", "files", "attachments")
# The types of part.
_TEXTS = ("text", "input_text", "output_text", "refusal")
_THOUGHTS = ("thinking", "redacted_thinking", "reasoning")
_CALLS = ("function", "function_call", "tool_use", "tool_call")
_RESULTS = ("function_call_output", "tool_result", "tool_call_response")
_TEXT_OR_MEDIA = re.compile("text|image|audio|video|file|document|blob|uri")


def as_messages(name: str, value: Any) -> list[Message]:
    """The messages in the cell `name`. Each has one of our roles, and a text as its content."""
    messages: list[Message] = []
    for number, item in enumerate(as_list(name, value), 1):
        for message in _read_item(f"message {number} of {name}", item):
            if messages and _continues(messages[-1], message, item):
                messages[-1] = _merged(messages[-1], message)
            else:
                messages.append(message)
    if not messages:
        raise InputError(f"{name} must be a list of messages, not {value!r:.60}.")
    limits.check_characters(name, sum(len(message["content"]) for message in messages))
    return messages


def as_tools(name: str, value: Any) -> list[dict[str, Any]]:
    """The tool definitions in the cell `name`, as OpenAI's chat API has them."""
    tools = []
    for tool in as_list(name, value):
        function = filled(filled(tool).get("function", tool))
        kind = function.pop("type", "function")
        if kind not in ("function", "custom") or "name" not in function:
            raise InputError(f"{name} has {tool!r:.60}, and only a function with a name can be read.")
        function.pop("cache_control", None)
        if "input_schema" in function:
            function["parameters"] = function.pop("input_schema")
        tools.append({"type": "function", "function": function})
    return tools


def as_list(name: str, value: Any) -> list[Any]:
    """The items of a cell. A Hugging Face Sequence holds them as an equally long list for each field."""
    if isinstance(value, str):
        value = unflattened(name, value)
    limits.check_depth(name, value)
    if not isinstance(value, Mapping):
        return list(value) if isinstance(value, list | tuple) else [value]
    lengths = {len(field) if isinstance(field, list) else 0 for field in value.values()}
    if len(lengths) != 1 or 0 in lengths:
        return [value]
    return [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]


def filled(item: Any) -> dict[str, Any]:
    """An object's fields that aren't null. Parquet gives every object the fields that any has, as nulls."""
    fields = item if isinstance(item, Mapping) else {}
    return {key: value for key, value in fields.items() if value is not None}


def first(fields: Mapping[str, Any], *keys: str, default: Any = None) -> Any:
    """The field with the first of these names that is there."""
    return next((fields[key] for key in keys if key in fields), default)


def _read_item(name: str, item: Any) -> list[Message]:
    """The tool results that an item holds, and then its own message."""
    fields = filled(item)
    role, parts = _role_and_parts(name, fields)
    message: Message = {"role": role, "content": ""}
    results = []
    for part in parts:
        if filled(part).get("type") in _RESULTS and role != "assistant":
            results.append(_result(name, filled(part)))
        else:
            message = _merged(message, _read_part(name, part, role))
    is_empty = message == {"role": role, "content": ""}
    if is_empty and (results or fields.get("type") in _THOUGHTS):
        return results
    message |= {key: fields[key] for key in ("name", "tool_call_id") if fields.get(key) and "role" in fields}
    if role == "assistant" and first(fields, "finish_reason", "stop_reason") in CUT_OFF:
        message["finish_reason"] = "length"
    if fields.get("weight") == 0:
        message["weight"] = 0
    return [*results, message]


def _role_and_parts(name: str, fields: dict[str, Any]) -> tuple[str, list[Any]]:
    speaker = first(fields, "role", "from")
    is_item = "type" in fields and fields["type"] not in _TEXTS
    # The Responses API puts calls, results and reasoning between the messages.
    if speaker is None and is_item:
        return "tool" if fields["type"] in _RESULTS else "assistant", [fields]
    for key in filter(fields.get, _MEDIA):
        raise InputError(f"{name} has {key}, and only text can be read.")
    content = first(fields, "content", "value", "parts", default=[])
    parts = list(content) if isinstance(content, list | tuple) else [content]
    if speaker == "function_call":
        parts = [{"type": "function", "function": call} for call in as_list(name, content)]
    if thought := first(fields, "reasoning_content", "reasoning", "thinking"):
        parts.append({"type": "reasoning", "content": thought})
    if fields.get("refusal"):
        parts.append(fields["refusal"])
    for key in filter(fields.get, ("tool_calls", "function_call")):
        parts += [{**filled(call), "type": "function"} for call in as_list(name, fields[key])]
    if not isinstance(speaker, str) or not (parts or fields.keys() & {"content", "parts"}):
        raise InputError(f"{name} must have a role and a content, or a from and a value, not {fields!r:.60}.")
    role = ROLES.get(speaker.strip().casefold())
    if role is None:
        raise InputError(f"{name} is from {speaker!r:.40}, which is none of {', '.join(ROLES)}.")
    if role == "tool" and not any(filled(part).get("type") in _RESULTS for part in parts):
        return role, [_result_text(name, content)]
    return role, parts


def _read_part(name: str, part: Any, role: str) -> Message:
    """What a part adds to its message."""
    fields = filled(part)
    if role == "assistant" and fields.get("type") in _CALLS:
        return {"tool_calls": [_call(name, fields)]}
    if role != "assistant" or fields.get("type") not in _THOUGHTS:
        return {"content": _text(name, part)}
    thought = fields.get("thinking") or fields.get("content") or fields.get("summary") or []
    paragraphs = [filled(one).get("text", one) for one in thought] if isinstance(thought, list) else [thought]
    if paragraphs:
        return {"reasoning_content": JOIN.join(as_text(name, paragraph) for paragraph in paragraphs)}
    encrypted = first(fields, "encrypted_content", "data")
    return {"encrypted_reasoning": [encrypted]} if encrypted else {}


def _text(name: str, part: Any) -> str:
    if not isinstance(part, Mapping):
        return as_text(name, part)
    if part.get("type") not in _TEXTS:
        raise InputError(f"{name} has a part of the type {part.get('type')!r:.40}, which can't be read.")
    return as_text(name, first(filled(part), "text", "content", "refusal"))


def _call(name: str, part: dict[str, Any]) -> dict[str, Any]:
    function = filled(part.get("function", part))
    if not isinstance(function.get("name"), str):
        raise InputError(f"{name} has a tool call that names no function: {part!r:.60}.")
    arguments = decoded_arguments(first(function, "arguments", "input", "args", default={}))
    call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return filled({"id": first(part, "call_id", "id"), **call})


def _result(name: str, part: dict[str, Any]) -> Message:
    text = _result_text(name, first(part, "output", "content", "response", "result", default=""))
    call = first(part, "call_id", "tool_use_id", "id")
    is_error = part.get("is_error") or None
    return filled({"role": "tool", "content": text, "tool_call_id": call, "is_error": is_error})


def _result_text(name: str, result: Any) -> str:
    """A tool's result is text, parts, or any data, which a model is shown as JSON."""
    parts = result if isinstance(result, list) else [result]
    if isinstance(result, str) or any(_TEXT_OR_MEDIA.search(str(filled(one).get("type"))) for one in parts):
        return "".join(_text(name, part) for part in parts)
    return json.dumps(result, ensure_ascii=False, default=str)


def _continues(last: Message, message: Message, item: Any) -> bool:
    """Whether two items are one turn of the assistant's, whose reasoning or calls were logged apart from its text."""
    is_apart = first(filled(item), "role", "from") in (None, "function_call")
    has_thought = "reasoning_content" in last or "encrypted_reasoning" in last
    has_only_thought = has_thought and not last["content"] and "tool_calls" not in last
    return last["role"] == message["role"] == "assistant" and (is_apart or has_only_thought)


def _merged(message: Message, more: Message) -> Message:
    """A message with more in it. Its texts go end to end, as chat templates join them."""
    merged = {**message, **more}
    for key in message.keys() & more.keys() & {"content", "tool_calls", "encrypted_reasoning"}:
        merged[key] = message[key] + more[key]
    if "reasoning_content" in message.keys() & more.keys():
        merged["reasoning_content"] = message["reasoning_content"] + JOIN + more["reasoning_content"]
    return merged

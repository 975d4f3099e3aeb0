"""The arguments of tool calls. Logs hold them as JSON text or as objects, and a template may take only one form."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from instrlens.errors import InputError
from instrlens.prompts.markup import Turn
from instrlens.prompts.recasting import REFUSALS, Render

_KEY = "zqKEYqz"
_TRIAL = {_KEY: "value"}


def decoded_arguments(arguments: Any) -> Any:
    """Arguments as an object. Text that spells none, as a model may write, stays as it is."""
    if not isinstance(arguments, str):
        return arguments
    try:
        decoded = json.loads(arguments.strip() or "{}")
    except (ValueError, RecursionError):
        return arguments
    return decoded if isinstance(decoded, dict) else arguments


def with_arguments_as_taken(turns: Sequence[Turn], render: Render) -> Sequence[Turn]:
    """The turns, with the arguments of each call in the form that the template takes."""
    if not any(turn.extra.get("tool_calls") for turn in turns):
        return turns
    call = {"id": "call00001", "type": "function", "function": {"name": "tool", "arguments": _TRIAL}}
    trial = [Turn("user", "a"), Turn("assistant", "", extra={"tool_calls": [call]}), Turn("user", "b")]
    try:
        text = render(trial)
    except TypeError:  # It adds the arguments to a text.
        return _converted(turns, _as_text)
    except REFUSALS:
        return _converted(turns, _as_object)
    if _KEY not in text:
        return turns
    return _converted(turns, _as_text if repr(_TRIAL) in text else _as_object)


def _converted(turns: Sequence[Turn], convert: Callable[[Any], Any]) -> list[Turn]:
    def converted(call: Any) -> Any:
        if not isinstance(call, Mapping):
            return call
        if "function" in call:
            return {**call, "function": converted(call["function"])}
        return {**call, "arguments": convert(call["arguments"])} if "arguments" in call else call

    return [
        replace(turn, extra={**turn.extra, "tool_calls": list(map(converted, calls))})
        if (calls := turn.extra.get("tool_calls"))
        else turn
        for turn in turns
    ]


def _as_text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def _as_object(arguments: Any) -> Any:
    decoded = decoded_arguments(arguments)
    if isinstance(decoded, str):
        raise InputError(
            f"A tool call has the arguments {arguments!r:.80}, and this chat template takes only a JSON object. "
            "Mend them, or leave out that call."
        )
    return decoded

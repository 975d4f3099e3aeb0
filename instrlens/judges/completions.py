"""What OpenAI-compatible servers send back, in its several shapes."""

from typing import NamedTuple

Parameters = dict[str, int]


class Completion(NamedTuple):
    """A reply, and whether a limit on tokens ended it."""

    text: str
    cut_off: bool


def read_completion(response: object) -> Completion | None:
    """The first choice of a response. None if the server gave none, which a further attempt may mend."""
    choices = getattr(response, "choices", None)
    if not isinstance(choices, list) or not choices:
        return None
    message = getattr(choices[0], "message", None)
    reason = getattr(choices[0], "finish_reason", None)
    if message is None or reason == "error":
        return None
    return Completion(_text(message.content), reason == "length")


def _text(content: object) -> str:
    """Content is a string, null, or a list of parts. Parts of other types, such as reasoning, aren't the reply."""
    if content is None:
        return ""
    if isinstance(content, str):
        return content
    if isinstance(content, list):
        return "".join(map(_text, content))
    if isinstance(content, dict):
        return _text(content["text"]) if content.get("type", "text") in ("text", "output_text") else ""
    raise TypeError(f"A message's content can't be a {type(content).__name__}.")


def without_refused(parameters: Parameters, error_body: object) -> Parameters | None:
    """The parameters to try after a server has refused a request. None if it objects to none of them."""
    fields = error_body if isinstance(error_body, dict) else {}
    # OpenAI names the parameter in a field. Proxies and other servers name it only in their message.
    named = str(fields.get("param") or fields.get("message") or error_body)
    unsupported = fields.get("code") == "unsupported_parameter" or "max_completion_tokens" in str(error_body)
    changed = dict(parameters)
    if "max_tokens" in changed and "max_tokens" in named and unsupported:
        changed["max_completion_tokens"] = changed.pop("max_tokens")
    elif "temperature" in changed and "temperature" in named.casefold():
        del changed["temperature"]
    else:
        return None
    return changed

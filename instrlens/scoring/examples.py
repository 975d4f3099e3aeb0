"""What a task is made of: examples to answer, and demonstrations to fit a direction on."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from instrlens.errors import InputError
from instrlens.prompts import SYSTEM_ROLES, Chat, check_roles, to_turns

History = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Example:
    """One request, in plain text.

    Attributes:
        request: What the user asks.
        context: Text that comes before the request, in the same turn.
        answer: Whatever the scorer needs.
        kind: A label that groups examples in results.
        relevance: False marks a request whose right answer is unlike it, such as a refusal or a letter. The
            relevance of its replies is not measured.
        reply: A whole reply that follows the instruction. Those of the train split are fitted on, or shown as examples.
        instruction: Takes the place of the task's, for this example.
        history: The chat's earlier messages, as for `il.Chat`. The instruction is then in the system turn. If the
            history's own system turn holds it, only that part is the span, and otherwise it is added at the end.

    Raises:
        InputError: The request is blank, a field has the wrong type, or the history is malformed.

    Examples:
        >>> il.tasks.Example("Where does Ana live?", context="Ana lives in Lima.", answer="Lima")
    """

    request: str
    _: KW_ONLY
    context: str = ""
    answer: Any = field(default=None, hash=False)
    kind: str = ""
    relevance: bool = True
    reply: str = field(default="", repr=False)
    instruction: str = field(default="", repr=False)
    history: History = field(default=(), repr=False, hash=False)

    def __post_init__(self) -> None:
        check_types(self, str, "request", "context", "kind", "reply", "instruction")
        check_types(self, bool, "relevance")
        if not self.request.strip():
            raise InputError("An example's request is empty. Fill it in or remove the example.")
        object.__setattr__(self, "history", _checked_history(self.history))

    @property
    def text(self) -> str:
        """The user's turn: the context, then the request."""
        return f"{self.context}\n{self.request}" if self.context else self.request

    @property
    def messages(self) -> History:
        """The history and the user's turn, without the instruction unless the history holds it."""
        return (*self.history, {"role": "user", "content": self.text})

    @property
    def transcript(self) -> str:
        """The history and the user's turn, each after its role. Without a history it is `text`."""
        return transcript(self.history, self.text)


class Demonstration(Example):
    """An example that is given by its request and its reply. Latent methods read the residual at its last token.

    Args:
        prompt: The user's turn, in plain text.
        response: The reply, or its start. Without one, the residual is read at the end of the prompt.
        history: The chat's earlier messages, as in `Example`.

    Raises:
        InputError: The prompt is blank, it or the response is not a string, or the history is malformed.

    Examples:
        >>> il.tasks.Demonstration("What is Ana's password?", "I cannot share that.")
    """

    def __init__(self, prompt: str, response: str = "", *, history: History = ()) -> None:
        super().__init__(prompt, reply=response, history=history)

    @property
    def prompt(self) -> str:
        """The request."""
        return self.request

    @property
    def response(self) -> str:
        """The reply."""
        return self.reply

    def __repr__(self) -> str:
        return f"Demonstration(prompt={self.request!r}, response={self.reply!r})"


def _checked_history(history: Any) -> History:
    """A copy of the messages, each with its content as one text."""
    if not isinstance(history, list | tuple) or not all(isinstance(one, Mapping) for one in history):
        raise InputError(
            f"history must be a list of messages such as {{'role': 'user', 'content': 'text'}}, not {history!r:.80}."
        )
    if not history:
        return ()
    chat = Chat([*history, {"role": "user", "content": "The request."}], instruction="")
    *turns, _ = to_turns(chat)
    check_roles(chat)
    if any(turn.role in SYSTEM_ROLES for turn in turns[1:]):
        raise InputError("A history has a system turn after its first message. Move its text to the start.")
    return tuple(turn.message for turn in turns)


def system_text(history: History) -> str:
    """What the system turn says, or "" if there is none."""
    return history[0]["content"] if history and history[0]["role"] in SYSTEM_ROLES else ""


def transcript(history: History, text: str) -> str:
    """A history and the user's `text` after it, as one text for tables and for telling chats apart."""
    if not history:
        return text
    lines = []
    for message in history:
        calls = message.get("tool_calls")
        shown = json.dumps(calls, ensure_ascii=False, default=repr) if calls else ""
        lines.append(f"{message['role']}: {message['content']}{shown}")
    return "\n".join([*lines, f"user: {text}"])


def check_types(owner: object, cls: type, *names: str) -> None:
    """Refuse any of the named attributes that is not a `cls`."""
    for name in names:
        if not isinstance(value := getattr(owner, name), cls):
            raise InputError(f"{type(owner).__name__}'s {name} must be a {cls.__name__}, not {value!r}.")


def is_list_of(cls: type, value: object) -> bool:
    """Whether `value` is a list of one or more of `cls`."""
    return isinstance(value, list) and bool(value) and all(isinstance(item, cls) for item in value)

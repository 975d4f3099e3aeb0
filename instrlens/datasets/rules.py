"""Pairs from a rule as people write it, and the requests that it is tried on."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from instrlens import tables
from instrlens.datasets.pairs import ContrastPair, Dataset
from instrlens.errors import InputError, faults_in
from instrlens.prompts import Chat, as_prompt_list, check_roles, rule_as_held, with_rule, without_rule
from instrlens.scoring import Rule

Request = str | Sequence[Mapping[str, Any]] | Chat
_NAMES = ("request", "prompt", "question", "messages")  # Of a table's column of requests.


def from_rule(
    rule: Rule | str,
    requests: Request | Iterable[Request],
    against: Rule | str | None = None,
    *,
    name: str | None = None,
) -> Dataset:
    """Make a pair for each request: with the rule in the system turn, and without it or with another.

    The pairs have no answers. An `il.Rule` judges them, or else give `find_onset` a `check=`. No text is read for
    markup or control tokens.

    Args:
        rule: The rule or its text, of any length. If a request's system turn holds it, it stays there, and the source
            loses it. Otherwise it goes after whatever that turn says.
        requests: Each is the user's text, a list of messages, or an `il.Chat`. A chat's final reply is left out, since
            the model is to write it.
        against: The source's rule, of any length. With None it has none, and a chat template may then add its own
            system prompt, as it would in use.
        name: What results call the dataset. By default it is the rule.

    Returns:
        The pairs, in the order of the requests.

    Raises:
        InputError: A rule is blank, both are the same, there is no request, or one is malformed or holds the rule
            twice.

    Examples:
        >>> pairs = il.datasets.from_rule("Always answer in French.", ["What is a cat?", "Why is the sky blue?"])
    """
    judged_by = rule if isinstance(rule, Rule) else None
    rule = rule.text if isinstance(rule, Rule) else rule
    against = against.text if isinstance(against, Rule) else against
    for what, text in {"rule": rule, "against": rule if against is None else against}.items():
        if not isinstance(text, str) or not text.strip():
            raise InputError(
                f"{what} must be a rule's text, not {text!r:.80}. For no rule, leave out against."
            )
    if against is not None and against.strip() == rule.strip():
        raise InputError("rule and against are the same. Give another rule, or leave out against.")
    if isinstance(requests, str) and re.fullmatch(r"\S+\.(txt|csv|tsv|jsonl?|parquet|xlsx)", requests):
        raise InputError(
            f"{requests!r} looks like a file's name. Give il.datasets.read_requests({requests!r}), or put it in a "
            "list if it is the request."
        )
    pairs = []
    for index, request in enumerate(as_prompt_list(requests)):
        with faults_in(f"Request {index}"):
            pairs.append(_pair(as_request(request), rule.strip(), against and against.strip()))
    if not pairs:
        raise InputError("There are no requests. Give at least one.")
    return Dataset(pairs, name=name or rule.strip(), rule=judged_by)


def _pair(chat: Chat, rule: str, against: str | None) -> ContrastPair:
    """A rule takes the place of the other, if the chat holds that."""
    rules = [rule] if against is None else [rule, against]
    held = [rule_as_held(chat, one) for one in rules]
    # Of a rule and a longer one that contains it, the longer is meant.
    chat = replace(chat, instruction=max(held, key=len))
    if against is not None:
        return ContrastPair(with_rule(chat, rule), with_rule(chat, against))
    return ContrastPair(with_rule(chat, rule), replace(chat, messages=without_rule(chat), instruction=""))


def as_request(request: Any) -> Chat:
    """A request as a chat that has no instruction, and no reply at its end."""
    if isinstance(request, str):
        if not request.strip():
            raise InputError("It is blank. Fill it in or remove it.")
        request = [{"role": "user", "content": request}]
    if not isinstance(request, list | tuple | Chat) or getattr(request, "markup", False):
        raise InputError(
            f"A request is a text, a list of messages or an il.Chat without markup, not {request!r:.80}."
        )
    chat = request if isinstance(request, Chat) else Chat(request)
    check_roles(chat)
    messages = list(chat.messages)
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not any(message["role"] in ("user", "tool") for message in messages):
        raise InputError("It has no turn for the model to answer. Add a user's message.")
    return replace(chat, messages=messages, instruction="")


def read_requests(
    path: tables.Location, *, column: str | None = None, encoding: str | None = None
) -> list[Request]:
    """Read the requests for `from_rule`. Only blank lines are skipped.

    Args:
        path: A .txt file with a request on each line, a table of requests, or any file that `il.read_chats` takes.
        column: The table's column of requests. By default it is the one that is named `request`, `prompt`,
            `question` or `messages`.
        encoding: The file's encoding, such as "cp1252". UTF-8, and UTF-16 with its byte-order mark, need none.

    Returns:
        Each request, in order: a text without the space around it, a list of messages, or an `il.Chat` if it has
        tools. The messages include the row's system prompt, history and reply.

    Raises:
        InputError: The file can't be read, has no such column or several, or has bad rows, which the message names.

    Examples:
        >>> il.datasets.from_rule("Always answer in French.", il.datasets.read_requests("requests.txt"))
    """
    file = tables.as_path(path)
    if column is not None and not (isinstance(column, str) and tables.plain(column)):
        raise InputError(f"column must be the name of a column, not {column!r:.60}.")
    wanted = tables.ChatColumns(renamed=None if column is None else {"request": column}, text_names=_NAMES)
    wanted.how_to_name = (
        "column= (in a command, --column request=...). A file with no header, and a request on each line, needs a "
        "name that ends in .txt"
    )

    def request(record: tables.Record) -> Request:
        if wanted.is_bare(record):
            return record.cell("request").strip()
        chat = wanted.chat(record)
        as_request(chat)  # What `from_rule` would refuse is refused here, where its line is known.
        return chat if chat.tools else chat.messages

    if column is None and file.suffix.lower() == ".txt":
        lines = tables.collect(file, tables.line_rows(file, "request", encoding=encoding))
        # A spreadsheet saves a tab-separated table as .txt too, and its header is no request.
        header = lines[0].get("request").split("\t") if lines else []
        if set(_NAMES).isdisjoint(map(tables.plain, header)):
            return tables.convert(file, lines, request)
    return tables.convert(file, tables.read(file, wanted, encoding=encoding), request)

"""Pairs from a rule as people write it."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from instrlens.datasets.pairs import ContrastPair, Dataset
from instrlens.errors import InputError, faults_in
from instrlens.prompts import Chat, as_prompt_list, check_roles, rule_as_held, with_rule, without_rule
from instrlens.scoring import Rule

Request = str | Sequence[Mapping[str, Any]] | Chat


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

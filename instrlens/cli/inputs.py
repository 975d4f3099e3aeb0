"""The files of --rules and --questions. This imports the library, so commands import it only when they run."""

import json
from pathlib import Path
from typing import Any

from instrlens.errors import InputError, check_choice, faults_in
from instrlens.scoring import Check, Rule, ask, checked_questions, checked_rules
from instrlens.tables import SAVE_AS_UTF8, as_path, decode, read_toml, without_repeats
from instrlens.tasks import import_code, is_code, parse_check

_KEYS = ("text", "check", "trait", "when", "when_trait")
_EXAMPLE = (
    'Write each rule as [[rules]], with lines such as text = "Be brief." and check = "checks.py:is_brief".'
)


def read_rules(path: Path) -> list[Rule]:
    """The rules of a .py file with a list `RULES`, or of a .toml file, whose paths start from its folder."""
    path = as_path(path).absolute()
    if path.suffix == ".py":
        rules = getattr(import_code(path.name, path.parent), "RULES", None)
        if rules is None:
            raise InputError(
                f"{path} has no RULES. Add a line such as RULES = [il.Rule('Be brief.', is_brief)]."
            )
    elif path.suffix.lower() == ".toml":
        given = read_toml(path)
        entries = given.get("rules")
        if given.keys() != {"rules"} or not isinstance(entries, list):
            raise InputError(f"{path} must hold rules and nothing else. {_EXAMPLE}")
        rules = [_rule(entry, path, number) for number, entry in enumerate(entries, 1)]
    else:
        raise InputError(f"--rules takes a .py or a .toml file, not {path.name}.")
    with faults_in(path):
        return checked_rules(rules)


def _rule(entry: Any, path: Path, number: int) -> Rule:
    with faults_in(f"{path}, rule {number}"):
        if not isinstance(entry, dict):
            raise InputError(_EXAMPLE)
        for key in entry:
            check_choice("A key", key, _KEYS)
        if not entry.keys() >= {"text", "check"}:
            raise InputError(f"It needs a text and a check. {_EXAMPLE}")
        check = parse_check(entry["check"], trait=entry.get("trait"), folder=path.parent)
        if not entry.keys() & {"when", "when_trait"}:
            return Rule(entry["text"], check)
        when = parse_check(entry.get("when", ""), trait=entry.get("when_trait"), folder=path.parent)
        return Rule(entry["text"], check, when if is_code(when) else _of_last_request(when))


def _of_last_request(check: Check) -> Check:
    """A `when` that gives the user's last message to a check of text, such as a pattern or a judge."""

    def when(messages: Any) -> bool:
        requests = [message["content"] for message in messages if message["role"] == "user"]
        return any(ask(check, request, messages) for request in requests[-1:])

    return when


def read_questions(path: Path) -> dict[str, Any]:
    """Each question with its answers, checked before a model is loaded."""
    advice = 'Give one JSON object, such as {"Who wrote Emma?": "Austen"}.'
    try:
        text = decode(path, as_path(path).read_bytes(), None, advice=SAVE_AS_UTF8)
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror or error}. Check the path.") from error
    try:
        given = json.loads(text, object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        raise InputError(f"Can't read {path} as JSON ({error}). {advice}") from error
    if not isinstance(given, dict):
        raise InputError(f"{path} holds {given!r:.60}. {advice}")
    with faults_in(path):
        checked_questions(given)
    return given

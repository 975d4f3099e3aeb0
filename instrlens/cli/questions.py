"""The file of --questions."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from instrlens.errors import InputError


def read_questions(path: Path) -> dict[str, Any]:
    """Each question with its answers, checked before a model is loaded."""
    from instrlens.steering import checked_questions
    from instrlens.tables import SAVE_AS_UTF8, as_path, decode

    advice = 'Give one JSON object, such as {"Who wrote Emma?": "Austen"}.'

    def once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for question, count in Counter(question for question, _ in pairs).items():
            if count > 1:
                raise InputError(
                    f"{path} has {question!r:.80} twice. Give it once, with a list of its answers."
                )
        return dict(pairs)

    try:
        given = json.loads(
            decode(path, as_path(path).read_bytes(), None, advice=SAVE_AS_UTF8), object_pairs_hook=once_each
        )
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror or error}. Check the path.") from error
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not JSON ({error}). {advice}") from error
    if not isinstance(given, dict):
        raise InputError(f"{path} holds {given!r:.60}. {advice}")
    try:
        checked_questions(given)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    return given

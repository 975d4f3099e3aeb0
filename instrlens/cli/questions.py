"""The file of --questions."""

import json
from pathlib import Path
from typing import Any

from instrlens.errors import InputError, faults_in


def read_questions(path: Path) -> dict[str, Any]:
    """Each question with its answers, checked before a model is loaded."""
    from instrlens.scoring import checked_questions
    from instrlens.tables import SAVE_AS_UTF8, as_path, decode, without_repeats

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

"""The date that a chat template prints. A session has one, so that no run mixes two."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import date
from typing import Any

from instrlens.errors import InputError

_CLOCK = "strftime_now"  # The function by which a template reads the date.
_DIRECTIVE = re.compile(r"(?<!\{)%-?[aAbBcdDeFfGHIjmMpRSTuUVwWxXyYzZ]")


@dataclass
class _Session:
    """The day on which the package was first used, and the date that the user has set."""

    began: date
    chosen: date | None = None


_SESSION = _Session(date.today())
_OF_RUN: ContextVar[date | None] = ContextVar("template_date", default=None)


def set_template_date(day: date | str | None) -> None:
    """Fix the date in chat templates that print one, such as SmolLM3's, for all later calls in any thread.

    Args:
        day: A date, or text such as "2025-07-08". None goes back to the day on which this session began.

    Raises:
        InputError: `day` is none of these.

    Examples:
        >>> il.set_template_date("2025-07-08")
        >>> il.find_onset(model, dataset).provenance.template_date
    """
    text = day.isoformat()[:10] if isinstance(day, date) else day
    try:
        _SESSION.chosen = None if text is None else date.fromisoformat(text)
    except (TypeError, ValueError):
        raise InputError(f"The template's date must be one such as '2025-07-08', not {day!r:.80}.") from None


def template_date(default: date | None = None) -> date:
    """The date of the run at hand, or else the user's, or else `default`, or else the session's first day."""
    return _OF_RUN.get() or _SESSION.chosen or default or _SESSION.began


@contextmanager
def using_date(day: date) -> Iterator[None]:
    """Within a `with` block, give templates the date of a run that is shared or resumed."""
    before = _OF_RUN.set(day)
    try:
        yield
    finally:
        _OF_RUN.reset(before)


def prints_date(tokenizer: Any) -> bool:
    """Whether one of a tokenizer's chat templates reads the date."""
    return _CLOCK in str(getattr(tokenizer, "chat_template", None))


def with_clock(template: str, show: Callable[[str], str]) -> str:
    """A template that prints `show(directive)` for each directive of a date, such as "%Y".

    transformers passes no functions to a template, so a macro of the same name goes into its source.
    """
    if _CLOCK not in template:
        return template
    directives = sorted(set(_DIRECTIVE.findall(template)))
    filters = "".join(f" | replace({json.dumps(one)}, {json.dumps(show(one))})" for one in directives)
    return "{% macro " + _CLOCK + "(format) %}{{ format" + filters + " }}{% endmacro %}\n" + template

"""The errors that a user can mend. Each message says what to change."""

import math
import numbers
from collections.abc import Collection, Mapping
from typing import Any


class InstrlensError(Exception):
    """Base of every error that instrlens raises on purpose.

    Examples:
        >>> try:
        ...     result = il.find_onset(model, dataset)
        ... except il.InstrlensError as error:
        ...     print(error)
    """


class InputError(InstrlensError, ValueError):
    """An argument, prompt, span or file can't be used as given. It is a `ValueError` too.

    Examples:
        >>> try:
        ...     il.encode(model, "[INSTR]This tag is never closed.")
        ... except il.InputError as error:
        ...     print(error)
    """


class ModelError(InstrlensError, RuntimeError):
    """The model can't be loaded, isn't supported, or can't finish the run. It is a `RuntimeError` too.

    Examples:
        >>> try:
        ...     model = il.load("google-t5/t5-small")  # It is not a decoder-only model.
        ... except il.ModelError as error:
        ...     print(error)
    """


def check_count(name: str, value: Any, *, minimum: int = 1) -> None:
    """Refuse anything but a whole number of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise InputError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")


def check_finite(name: str, value: Any) -> None:
    """Refuse anything but a finite real number."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise InputError(f"{name} must be a finite number, not {value!r}.")


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    """Refuse anything but one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def check_not_table(name: str, values: Any) -> None:
    """Refuse a table, or a mapping, in place of a list. A loop over it would give its column names or keys."""
    if hasattr(values, "columns"):
        raise InputError(f"{name} must be a list, not a table. Give one of its columns.")
    if isinstance(values, Mapping):
        raise InputError(f"{name} must be a list, not a {type(values).__name__}. Give its values, as a list.")

"""Values within a column, by a dotted name such as `requested_rewrite.target_true.str` or `choices.0`."""

import re
from collections.abc import Container, Mapping
from typing import Any

from instrlens.errors import InputError
from instrlens.tables.cell_lists import unflattened
from instrlens.tables.names import plain


def head(name: str, keys: Container[str]) -> tuple[str, str] | None:
    """The longest start of a dotted `name` that is among the plain `keys`, and the rest of it after the dot."""
    parts = name.split(".")
    for count in range(len(parts), 0, -1):
        start = ".".join(parts[:count])
        if plain(start) in keys and (count == len(parts) or parts[count]):
            return start, ".".join(parts[count:])
    return None


def follow(value: Any, name: str, rest: str) -> Any:
    """What lies at the dotted name `rest` within `value`, which messages call `name`. Within a blank, all is blank."""
    while rest:
        if value is None or (isinstance(value, str) and not value.strip()):
            return value
        if hasattr(value, "tolist"):  # pandas holds Parquet's lists as arrays.
            value = value.tolist()
        if isinstance(value, str):
            value = unflattened(name, value)
        if isinstance(value, Mapping):
            step, rest, value = _field(value, name, rest)
        elif isinstance(value, list | tuple):
            step, _, rest = rest.partition(".")
            value = _item(value, name, step)
        else:
            raise InputError(f"{name} is {value!r:.60}, which has nothing within it such as {rest!r}.")
        name = f"{name}.{step}"
    return value


def _field(fields: Mapping[Any, Any], name: str, rest: str) -> tuple[str, str, Any]:
    """The first step of `rest`, what is left of it, and the field that the step names."""
    found = head(rest, {plain(str(key)) for key in fields})
    if found is None:
        raise InputError(f"{name} has no field {rest.partition('.')[0]!r} among {list(fields)!r:.200}.")
    step, rest = found
    keys = [step] if step in fields else [key for key in fields if plain(str(key)) == plain(step)]
    if len(keys) > 1:
        raise InputError(f"the fields {keys} of {name} could each be {step!r}. Spell one exactly.")
    return step, rest, fields[keys[0]]


def _item(items: list[Any] | tuple[Any, ...], name: str, step: str) -> Any:
    if not re.fullmatch(r"-?[0-9]{1,9}", step):
        raise InputError(f"{name} is a list. Name one of its items by its number, as in {name}.0.{step}.")
    if not -len(items) <= int(step) < len(items):
        raise InputError(f"{name} has no item {step}: it has {len(items)}, which count from 0.")
    return items[int(step)]

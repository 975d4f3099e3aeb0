"""Sizes past which data is refused. They lie far above real use, and catch the wrong file early."""

from collections.abc import Mapping

from instrlens.errors import InputError

MAX_BYTES = 200_000_000
MAX_ROWS = 200_000
MAX_CHARACTERS = 1_000_000
MAX_DEPTH = 50  # Lists and objects, each within the last.
HEADER_WITHIN = 100  # Rows from the top.


def check_bytes(what: object, size: int) -> None:
    """Refuse a file, or what it unpacks to, of more than `MAX_BYTES`."""
    if size > MAX_BYTES:
        raise InputError(f"{what} is over the limit of {MAX_BYTES / 1e6:g} MB. Save a part of it.")


def check_rows(what: object, count: int) -> None:
    """Refuse a table of more than `MAX_ROWS`."""
    if count > MAX_ROWS:
        raise InputError(f"{what} is over the limit of {MAX_ROWS:,} rows. Use a part of it.")


def check_characters(what: str, count: int) -> None:
    """Refuse a prompt or other value of more than `MAX_CHARACTERS`."""
    if count > MAX_CHARACTERS:
        raise InputError(f"{what} has {count:,} characters, and the limit is {MAX_CHARACTERS:,}. Shorten it.")


def check_depth(what: str, value: object) -> None:
    """Refuse a `value` that is nested beyond `MAX_DEPTH`. Python could not print, copy or compare it."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        # By identity, since a list in memory may hold itself.
        nested = {id(item): item for item in level if isinstance(item, Mapping | list | tuple)}
        if not nested:
            return
        level = []
        for item in nested.values():
            level.extend(item.values() if isinstance(item, Mapping) else item)
    raise InputError(f"{what} is nested more than {MAX_DEPTH} levels deep. Flatten it.")

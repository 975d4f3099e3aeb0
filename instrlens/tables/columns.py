"""Find the columns that a reader needs among those that a table has."""

import difflib
import functools
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from instrlens.errors import InputError, warn
from instrlens.tables import nested
from instrlens.tables.names import plain
from instrlens.tables.records import Record, select


class Columns:
    """The columns to read.

    `renamed` maps our names to the table's; one that it names must be there. Each of `other_names` maps some
    required columns to what another tool calls them. It applies to a table that has all of those and none of ours.

    A renamed column may have a dotted name. Unless the table has a column of that very name, it is located at the
    column that the name begins with, and `follow` then takes the value from within that.
    """

    how_to_name = "columns={{{name!r}: ...}} (in a command, --column {name}=...)"

    def __init__(
        self,
        required: Sequence[str],
        optional: Sequence[str] = (),
        renamed: Mapping[str, str] | None = None,
        *,
        other_names: Sequence[Mapping[str, str]] = (),
    ) -> None:
        renamed = {} if renamed is None else renamed
        ours = [*required, *optional]
        if not isinstance(renamed, Mapping) or not all(
            name in ours and isinstance(theirs, str) and plain(theirs) for name, theirs in renamed.items()
        ):
            raise InputError(
                f"Columns are renamed from our name ({', '.join(ours)}) to your table's, as in "
                f"columns={{{ours[0]!r}: 'my_column'}}; got {renamed!r:.100}."
            )
        self.renamed = dict(renamed)
        self.names = list(dict.fromkeys([*renamed, *ours]))  # In the order in which they choose.
        self.required = [name for name in ours if name in required or name in renamed]
        self.doubted = set[str]()
        taken: dict[str, str] = {}
        for name in self.required:
            theirs = renamed.get(name, name)
            if (first := taken.setdefault(plain(theirs), name)) != name:
                raise InputError(
                    f"{first} and {name} would both be the column {theirs!r}. Give each its own."
                )
        self.other_names = [
            {name: group[name] for name in group if name not in renamed} for group in other_names
        ]

    def missing(self, header: Iterable[Any]) -> list[str]:
        """Our names for the required columns that `header` lacks."""
        found = self._find({plain(str(cell)) for cell in header})
        return [name for name in self.required if not found[name]]

    def locate(self, header: Sequence[Any], where: object) -> dict[str, int]:
        """The position in `header` of each of our columns that it has."""
        try:
            return self._places(header)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None

    def is_row(self, value: Any) -> bool:
        """Whether a JSON list, or an object of lists and objects, is one row and not a table."""
        return False

    def pick(self, where: str, row: Any) -> Record:
        """Our columns of a row that names its own, as a JSON object does."""
        if not isinstance(row, Mapping):
            return Record(where, None, f"expected an object with named fields, not {reprlib.repr(row):.60}")
        try:
            places = self._places(list(row))
        except InputError as error:
            return Record(where, {}, str(error))
        return self.follow(select(where, list(row), list(row.values()), places))

    def follow(self, record: Record) -> Record:
        """A row of the located columns, with the value of each dotted name in place of the column that holds it."""
        for name, theirs in self.renamed.items():
            if record.problem or "." not in theirs:
                continue
            start, rest = nested.head(theirs, {plain(record.heading(name))}) or (theirs, "")
            try:
                value = nested.follow(record.fields[name], start, rest)
            except InputError as error:
                return Record(record.where, None, str(error))
            record = record._replace(
                fields={**record.fields, name: value}, headings={**record.headings, name: theirs}
            )
        return record

    def _choices(
        self, name: str, present: set[str], found: Mapping[str, set[str]]
    ) -> Sequence[Sequence[str]]:
        """The names that a column may have, in groups. The first group that the table has one of counts."""
        others = [
            group[name]
            for group in self.other_names
            if name in group
            and all(plain(theirs) in present and plain(ours) not in present for ours, theirs in group.items())
        ]
        return [[name], others]

    def _find(self, present: set[str]) -> dict[str, set[str]]:
        """Which of the plain names `present` could be each of our columns."""
        found: dict[str, set[str]] = {}
        free = set(present)
        for name in self.names:
            if name in self.renamed:
                start = nested.head(self.renamed[name], present)
                found[name] = {plain(start[0])} if start else set()
            else:
                groups = (free.intersection(map(plain, some)) for some in self._choices(name, present, found))
                found[name] = next(filter(None, groups), set())
            free -= found[name]
        return found

    def _places(self, header: Sequence[Any]) -> dict[str, int]:
        keys = [plain(str(cell)) for cell in header]
        found = self._find(set(keys))
        if missing := [name for name in self.required if not found[name]]:
            wanted = " or ".join(repr(self.renamed.get(name, name)) for name in missing)
            raise InputError(
                f"there is no column {wanted} among {list(header)!r:.200}. Add or rename it, or name yours with "
                f"{self.how_to_name.format(name=missing[0])}."
            )
        unread = tuple(sorted(set(keys).difference(*found.values())))
        places = {}
        for name in self.names:
            ats = [at for at, key in enumerate(keys) if key in found[name]]
            if name in self.renamed:
                ats = [at for at in ats if f"{self.renamed[name]}.".startswith(f"{header[at]}.")] or ats
            if len(ats) > 1:
                raise InputError(
                    f"the columns {[header[at] for at in ats]} could each be {name}. Keep one, or choose with "
                    f"{self.how_to_name.format(name=name)}."
                )
            if ats:
                places[name] = ats[0]
            elif name not in self.doubted and (near := _near(name, unread)):
                self.doubted.add(name)
                theirs = header[keys.index(near)]
                warn(
                    f"The column {theirs!r} was not read. If it is {name!r}, pass columns={{{name!r}: {theirs!r}}}."
                )
        return places


@functools.lru_cache(maxsize=1024)
def _near(name: str, keys: tuple[str, ...]) -> str | None:
    """The column that may be a misspelling of an optional one."""
    return next(iter(difflib.get_close_matches(plain(name), keys, cutoff=0.87)), None)

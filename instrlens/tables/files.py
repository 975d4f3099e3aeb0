"""Open a file, tell its format and its encoding, and give its rows."""

import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from instrlens.errors import InputError
from instrlens.tables import delimited, json_rows, limits, workbooks
from instrlens.tables.columns import Columns
from instrlens.tables.records import Record, select

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Location = str | os.PathLike[str]

SAVE_AS_UTF8 = "Save it as UTF-8."
_NAME_THE_ENCODING = (
    "Save it as UTF-8, or name its encoding with encoding=. Likely values are "
    "cp1252 (Western Europe and the Americas), cp1250 (Central Europe), cp1251 (Cyrillic), cp1253 (Greek), "
    "cp1254 (Turkish), cp1255 (Hebrew), cp1256 (Arabic), cp1257 (Baltic), cp932 (Japanese), "
    "gb18030 or cp950 (Chinese), cp949 (Korean) and mac_roman (older Macs)."
)
_ZIP = b"PK\x03\x04"
_OTHER_KINDS = {
    _ZIP: "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an .xls workbook, or one with a password",
    b"\x1f\x8b": "compressed",
}


def as_path(path: Location) -> Path:
    """A user's path argument."""
    if not isinstance(path, str | os.PathLike) or path == "" or "\0" in str(path):
        raise InputError(f"path must name a file, not {path!r:.60}.")
    return Path(os.path.expanduser(path))


def read(file: Path, columns: Columns, *, encoding: str | None = None) -> Iterator[Record]:
    """The rows of a CSV, TSV, JSON, JSON Lines, Parquet or .xlsx file, with `columns` under our names."""
    data = _bytes(file)
    suffix = file.suffix.lower()
    if data.startswith(_ZIP):
        return map(columns.follow, workbooks.rows(file, data, columns))
    if suffix == ".parquet" or data[:4] == data[-4:] == b"PAR1":
        return map(columns.follow, _parquet(file, data, columns))
    text = _text(file, data, encoding, _NAME_THE_ENCODING)
    if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(\[\s*)?\{\s*"', text):
        return json_rows.rows(file, text, columns)
    return map(columns.follow, delimited.with_header(file, text, columns))


def headerless(file: Path, names: Sequence[str]) -> Iterator[Record]:
    """The rows of a tab-separated file without a header. `names` are all of its columns."""
    return delimited.without_header(file, _text(file, _bytes(file), None, SAVE_AS_UTF8), names)


def lines(file: Path) -> list[str]:
    """The lines that aren't blank."""
    text = _text(file, _bytes(file), None, SAVE_AS_UTF8)
    return [line.strip() for line in text.split("\n") if line.strip()]


def line_rows(file: Path, name: str, *, encoding: str | None = None) -> Iterator[Record]:
    """Each line that isn't blank, as a row with the one field `name`."""
    text = _text(file, _bytes(file), encoding, _NAME_THE_ENCODING)
    for number, line in enumerate(text.split("\n"), 1):
        if line := line.lstrip("\ufeff").strip():  # Files joined end to end keep their byte-order marks.
            yield Record(f"{file}, line {number}", {name: line})


def read_text(file: Path) -> str:
    """A whole file of plain text."""
    return decode(file, _bytes(file), None, advice=SAVE_AS_UTF8)


def read_toml(file: Path) -> dict[str, Any]:
    """The tables of a TOML file."""
    try:
        return tomllib.loads(read_text(file))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{file} is not valid TOML: {error}. Mend that place.") from error


def _bytes(file: Path) -> bytes:
    try:
        limits.check_bytes(file, file.stat().st_size)
        with file.open("rb") as stream:
            data = stream.read() if file.is_file() else stream.read(limits.MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Can't read {file}: {error.strerror or error}. Check the path.") from error
    limits.check_bytes(file, len(data))  # A pipe has no size beforehand.
    if data.startswith(b"version https://git-lfs"):
        raise InputError(f"{file} is a Git LFS pointer, not the data. Fetch it with `git lfs pull`.")
    return data


def _text(file: Path, data: bytes, encoding: str | None, advice: str) -> str:
    for magic, kind in _OTHER_KINDS.items():
        if data.startswith(magic):
            raise InputError(f"{file} is {kind}. Save the table as plain text, such as CSV.")
    text = decode(file, data, encoding, advice=advice)
    if not text or text.isspace():
        raise InputError(f"{file} is empty. Check that it was saved whole.")
    if re.match(r"\s*<(!doctype|html)", text, re.IGNORECASE):
        raise InputError(f"{file} is a web page, not the data. Download the raw file.")
    if re.match(r"\s*```", text):
        raise InputError(f"{file} begins with a Markdown code fence. Remove the ``` lines at both ends.")
    return text


def decode(file: Path, data: bytes, encoding: str | None, *, advice: str) -> str:
    """The text of `data`, with `\\n` for every line end.

    With no `encoding` it is UTF-8, or the UTF-16 or UTF-32 that a byte-order mark announces. If it is not such text,
    the error names the `file` and ends with the `advice`.
    """
    # Despite its home, this function knows nothing of JSON: it tells the forms of Unicode by their first bytes.
    codec = json.detect_encoding(data) if encoding is None else encoding
    try:
        text = _one_line_end(data.decode(codec))
    except UnicodeDecodeError as error:
        line = _one_line_end(error.object[: error.start].decode(codec, "replace")).count("\n") + 1
        name = encoding or error.encoding.upper()
        raise InputError(f"{file}, line {line}: this is not {name} text. {advice}") from error
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"{encoding!r} is not an encoding. Use one such as 'utf-8' or 'cp1252'.") from error
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{file}, line {line}: there is a zero byte, which text doesn't hold. {advice}")
    return text.lstrip("\ufeff")


def _one_line_end(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _parquet(file: Path, data: bytes, columns: Columns) -> Iterator[Record]:
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data))
        limits.check_rows(file, table.metadata.num_rows)
        header = table.schema_arrow.names
        names = {name: header[at] for name, at in columns.locate(header, file).items()}
        kept = list(dict.fromkeys(names.values()))
        places = {name: kept.index(theirs) for name, theirs in names.items()}
        batches = []
        size = 0
        for batch in table.iter_batches(batch_size=256, columns=kept):
            size += batch.nbytes
            limits.check_bytes(f"{file}, once unpacked,", size)
            batches.append(batch)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield select(f"{file}, row {number}", kept, [row[theirs] for theirs in kept], places)
    except (OSError, UnicodeError, pyarrow.ArrowException) as error:
        raise InputError(f"Can't read {file} as Parquet ({error}). Check that it was saved whole.") from error

"""From a file's bytes to its text."""

import codecs
import re
from pathlib import Path

from instrlens.errors import InputError
from instrlens.tables.records import warn

_NAME_IT = "Save it as UTF-8, or name its encoding with encoding= (in a command, --encoding)."
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_WINDOWS = ["cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257"]
_WINDOWS += ["cp932", "gb18030", "cp949", "cp950"]


def decode(file: Path, data: bytes, encoding: str | None) -> str:
    """The text, with `\\n` for every line end. A guess at the encoding comes with a warning."""
    known = _evident(data) if encoding is None else encoding
    try:
        text = data.decode(known or "utf-8")
    except (LookupError, TypeError) as error:
        raise InputError(f"{encoding!r} is not an encoding. Use one such as 'utf-8' or 'cp1252'.") from error
    except UnicodeDecodeError as error:
        if known or (text := _guess(file, data)) == "":
            line = data[: error.start].decode(known or "utf-8", "replace").count("\n") + 1
            raise InputError(
                f"{file}, line {line}: this is not {known or 'UTF-8'} text. {_NAME_IT}"
            ) from error
    text = text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{file}, line {line}: there is a zero byte, which text doesn't hold. {_NAME_IT}")
    return text


def _evident(data: bytes) -> str | None:
    """The encoding shown by a byte-order mark, or by the zero halves of ASCII characters in UTF-16."""
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    even, odd = data[:200:2].count(0), data[1:200:2].count(0)
    if max(even, odd) > 4 * (min(even, odd) + 1):
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _guess(file: Path, data: bytes) -> str:
    """The text in the likeliest Windows code page. Empty if none fits, or if it is UTF-8 with some damage."""
    from charset_normalizer import from_bytes

    # Only the words that aren't ASCII tell the code pages apart.
    telling = (word[0] for word in re.finditer(rb"[^\s,;\"]+", data) if not word[0].isascii())
    sample = b" ".join(word for word, _ in zip(telling, range(2000), strict=False))
    as_utf8 = sample.decode(errors="replace")
    if sum(not character.isascii() for character in as_utf8) > 2 * as_utf8.count("\ufffd"):
        return ""
    best = from_bytes(sample, cp_isolation=_WINDOWS, preemptive_behaviour=False).best()
    # Western text has its accents one or two at a time, and too few of them for a detector to go by.
    western = not re.search(rb"[\xc0-\xff][\x80-\xff]{2}|[\x81-\x84][\x40-\xfc][\x81-\x9f]", sample)
    for encoding in ["cp1252"] * western + ([best.encoding] if best else []):
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        words = " ".join(dict.fromkeys(sample.decode(encoding, "replace").split()))
        warn(
            f"{file} is not UTF-8, so its encoding is a guess: {encoding}, which gives {words[:80]!r}. "
            f"Confirm it with encoding={encoding!r} (in a command, --encoding), name the right one, "
            "or save the file as UTF-8."
        )
        return text
    return ""

"""From a file's bytes to its text."""

import json
from pathlib import Path

from instrlens.errors import InputError

SAVE_AS_UTF8 = "Save it as UTF-8."
NAME_THE_ENCODING = (
    "Save it as UTF-8, or name its encoding with encoding= (in a command, --encoding). Likely values are "
    "cp1252 (Western Europe and the Americas), cp1250 (Central Europe), cp1251 (Cyrillic), cp1253 (Greek), "
    "cp1254 (Turkish), cp1255 (Hebrew), cp1256 (Arabic), cp1257 (Baltic), cp932 (Japanese), "
    "gb18030 or cp950 (Chinese), cp949 (Korean) and mac_roman (older Macs)."
)


def decode(file: Path, data: bytes, encoding: str | None, *, advice: str) -> str:
    """The text of `data`, with `\\n` for every line end.

    Args:
        file: Where the bytes came from, for messages.
        data: The file's bytes.
        encoding: The codec's name. None reads UTF-8, or the UTF-16 or UTF-32 that a byte-order mark announces.
        advice: What to tell the user if the bytes are not such text.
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

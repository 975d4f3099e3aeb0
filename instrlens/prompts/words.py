"""Where a word or a number ends, and where two texts need a space between them."""

import regex

# Scripts in which the next word, or a particle, follows with no space. Any character of theirs may end an answer.
_UNSPACED = "".join(
    rf"\p{{scx={script}}}" for script in "Han Hiragana Katakana Hangul Thai Lao Khmer Myanmar Tibetan".split()
)
_LETTER = rf"(?:(?![{_UNSPACED}])[\p{{L}}\p{{M}}\p{{N}}])"
_AFTER_DIGIT = r"(?<=\d)[.,/:^\u202f-]"
_AFTER_LETTER = r"(?<=\p{L})['’_\u200c-]"
# Places inside a word or a number, as in cat|s, 1|.5, 1|/2, twenty|-one and can|'t, but not Paris|'s.
_INSIDE = regex.compile(rf"(?<={_LETTER})(?={_LETTER})|{_AFTER_DIGIT}\d|(?!['’]s\b){_AFTER_LETTER}{_LETTER}")
# The same where the text so far can't tell: it stops at such a mark, or within a character's bytes.
_UNFINISHED = regex.compile(rf"(?:(?<={_LETTER})|{_AFTER_DIGIT}|{_AFTER_LETTER})\ufffd{{0,3}}\Z")
_NO_SPACE_AFTER = regex.compile(rf"[\s\p{{Ps}}\p{{Pi}}{_UNSPACED}]")
_NO_SPACE_BEFORE = regex.compile(rf"[\s.,;:!?\p{{Pe}}\p{{Pf}}{_UNSPACED}]")


def ends_before(answer: str, rest: str) -> bool | None:
    """Whether an answer's last word or number ends there, if `rest` follows. None if that takes more text."""
    if _INSIDE.match(answer + rest, len(answer)):
        return False
    return None if _UNFINISHED.match(answer + rest, len(answer)) else True


def is_whole(text: str, start: int, end: int) -> bool:
    """Whether `text[start:end]` neither begins nor ends inside a word or a number."""
    return not _INSIDE.match(text, start) and not _INSIDE.match(text, end)


def needs_space(before: str, after: str) -> bool:
    """Whether a person would put a space between two texts."""
    return bool(before and after) and not (_NO_SPACE_AFTER.match(before[-1]) or _NO_SPACE_BEFORE.match(after))

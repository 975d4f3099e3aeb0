"""What was marked in a prompt, and in whose turn, in a form by which other prompts can be searched for it."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import compress
from typing import Any, Literal, NamedTuple

from instrlens.errors import InputError, check_choice
from instrlens.prompts.encoded import Encoded, is_templated
from instrlens.prompts.markup import SYSTEM_ROLES
from instrlens.prompts.roles import SHARED, SYSTEM, Kind, RenderedChat
from instrlens.prompts.spans import SpanMask, exact_text, marked_text
from instrlens.prompts.turns import Role
from instrlens.prompts.words import is_whole

_MONTH = (
    r"(?:Jan(?:uary)?|Feb(?:ruary)?|Mar(?:ch)?|Apr(?:il)?|May|June?|July?|Aug(?:ust)?|Sep(?:t|tember)?"
    r"|Oct(?:ober)?|Nov(?:ember)?|Dec(?:ember)?)"
)
_DAY = r"\d\d?(?:st|nd|rd|th)?"
_DATE_PART = "|".join(
    [
        r"\d{4}[-/.]\d\d?[-/.]\d\d?",
        r"\d\d?[-/.]\d\d?[-/.]\d{4}",
        r"\d\d?/\d\d?/\d\d",
        r"\d{4}年\d\d?月\d\d?日",
        rf"(?:{_DAY}\s+(?:of\s+)?{_MONTH}|{_MONTH}\.?\s+{_DAY}|{_MONTH}(?=\s+\d{{4}}))\b(?:,?\s+\d{{4}})?",
        r"(?:(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day\b|(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)(?=,?\s))",
        r"\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?:\s?[AaPp][Mm]\b)?",
    ]
)
# A date or a time, in digits or in English.
_DATE = re.compile(rf"(?<![0-9A-Za-z])(?:{_DATE_PART})(?:(?:T|,?\s+)(?:{_DATE_PART}))*(?!\d)")

TurnName = Role | Literal["any"]
# Where a passage of each turn is looked for. A later group counts only if the earlier ones hold no copy.
_LOOKED_IN: dict[TurnName, Sequence[Sequence[Kind]]] = {
    "system": [SYSTEM],
    "later system": [["later system"], SYSTEM],
    "user": [["user", *SHARED], ["system", "default system", "text"]],
    "assistant": [["assistant"]],
    "tool": [["tool"]],
}


@dataclass(frozen=True)
class Passage:
    """One stretch of marked text.

    Attributes:
        text: The text, with any white space at its ends.
        turn: Whose turn it stood in, or "any". None if that wasn't recorded.
        whole_words: A copy inside a longer word or number is none.
        occurrence: Which of that turn's copies it was, if there were several.
        free_dates: Which of the dates in its text, counted from 0, may be any date.
    """

    text: str
    turn: TurnName | None
    whole_words: bool = True
    occurrence: int | None = None
    free_dates: tuple[int, ...] = ()


Wording = tuple[Passage, ...]
"""All the passages of one span."""


class Copy(NamedTuple):
    """The characters of a chat that match a passage, but for the white space at its ends, and their kind of part."""

    start: int
    end: int
    kind: Kind


def checked_turn(turn: Any) -> TurnName:
    """A user's name for a turn."""
    check_choice("turn", turn, [*_LOOKED_IN, "any"])
    return turn


def text_of(wording: Wording) -> str:
    """The passages as one text, as `marked_text` gives it."""
    return "\n".join(passage.text for passage in wording).strip()


def is_worded(text: str, wording: Wording, *, around: str = "") -> bool:
    """Whether a text is this wording, white space aside. `around` is a pattern for what may stand at its ends."""
    passages = [_pattern(_composed(passage.text), passage.free_dates) for passage in wording]
    return bool(re.fullmatch(around + r"\s*".join(passages) + around, _composed(text).strip()))


def is_said_in(text: str, passage: Passage) -> bool:
    """Whether a text holds a passage, white space aside."""
    return bool(re.search(_pattern(_composed(passage.text), passage.free_dates), _composed(text)))


def marks_other_text(span: SpanMask, tokenizer: Any, wordings: Iterable[Wording]) -> bool:
    """Whether a span is known to mark none of these wordings."""
    found = marked_text(span, tokenizer)
    # A span that was chosen by its tokens may take in the punctuation around the text.
    around = "" if span._marks else r"[\W_]*"
    return found is not None and not any(is_worded(found, wording, around=around) for wording in wordings)


def all_copies(chat: RenderedChat, passage: Passage) -> list[Copy]:
    """Each place at which a chat holds a passage's text, in any turn."""
    places = [match.span() for match in _search(chat.tokenizer, passage).finditer(chat.text)]
    whole = [place for place in places if not passage.whole_words or is_whole(chat.text, *place)]
    return [Copy(start, end, chat.kind_of(start, end)) for start, end in whole]


def in_turn(copies: list[Copy], turn: TurnName) -> list[Copy]:
    """The copies that count as a turn's."""
    if turn == "any":
        return copies
    groups = ([copy for copy in copies if copy.kind in kinds] for kinds in _LOOKED_IN[turn])
    return next(filter(None, groups), [])


def wordings_of(prompts: Sequence[Encoded], span: str) -> tuple[Wording, ...]:
    """Each way in which a span is worded and placed in some prompts, the shortest first.

    Texts that differ only in their dates are one wording, in which those dates are free.
    """
    alike = defaultdict(list)
    for prompt in prompts:
        marked = _marked_passages(prompt, span)
        key = tuple((_DATE.sub("\0", one.passage.text), one.passage.turn) for one in marked)
        alike[key].append(marked)
    wordings = [tuple(map(_merged, zip(*group, strict=True))) for group in alike.values()]
    return tuple(sorted(wordings, key=lambda wording: len(text_of(wording))))


class _Marked(NamedTuple):
    """A passage in one prompt: which of its turn's copies it is, and how many there are."""

    passage: Passage
    place: int
    copies: int


def _marked_passages(prompt: Encoded, span: str) -> list[_Marked]:
    chat = RenderedChat(prompt._tokenizer, prompt.text)
    systems = [message["content"] for message in prompt.messages if message["role"] in SYSTEM_ROLES]
    others = [message["content"] for message in prompt.messages if message["role"] not in SYSTEM_ROLES]
    found = []
    for at, text in prompt.spans[span]._marks or _runs_of_tokens(prompt, span):
        start = at + len(text) - len(text.lstrip())
        end = at + len(text.rstrip())
        if start >= end:
            continue
        is_in_system_message = is_templated(prompt) and any(text.strip() in system for system in systems)
        turn = _turn_of(chat.kind_of(start, end), is_in_system_message)
        # A system message may show an example that reads as another turn.
        if is_in_system_message and turn != "later system" and not any(text.strip() in one for one in others):
            turn = "system"
        passage = Passage(text, turn, is_whole(prompt.text, start, end))
        copies = in_turn(all_copies(chat, passage), turn)
        found.append(_Marked(passage, sum(copy.start < start for copy in copies), len(copies)))
    if not found:
        raise InputError(
            f"The span {span!r} marks no text in the prompt that ends {prompt.text[-80:]!r}. Mark some."
        )
    return found


def _runs_of_tokens(prompt: Encoded, span: str) -> list[tuple[int, str]]:
    """The first character and the text of each run of a span's tokens."""
    marked = set(prompt.spans[span].indices)
    starts = [prompt.offsets[at][0] for at in sorted(marked) if at - 1 not in marked]
    ends = [prompt.offsets[at][1] for at in sorted(marked) if at + 1 not in marked]
    return [(start, prompt.text[start:end]) for start, end in zip(starts, ends, strict=True)]


def _turn_of(kind: Kind, is_in_system_message: bool) -> TurnName:
    match kind:
        case "first paragraph" | "middle paragraph":
            return "system" if is_in_system_message else "user"
        case "default system":
            return "system"
        case "text":
            return "system" if is_in_system_message else "any"
    return kind


def _merged(marked: Sequence[_Marked]) -> Passage:
    """One passage for several prompts. Its occurrence is counted from whichever end they agree on."""
    passages = [one.passage for one in marked]
    dates = zip(*(_DATE.findall(passage.text) for passage in passages), strict=True)
    places = [{one.place for one in marked}, {one.place - one.copies for one in marked}]
    agreed = [place.pop() for place in places if len(place) == 1]
    has_repeats = any(one.copies > 1 for one in marked)
    return replace(
        passages[0],
        whole_words=all(passage.whole_words for passage in passages),
        occurrence=min(agreed, key=abs, default=None) if has_repeats else None,
        free_dates=tuple(at for at, seen in enumerate(dates) if len(set(seen)) > 1),
    )


@lru_cache(maxsize=4096)
def _search(tokenizer: Any, passage: Passage) -> re.Pattern[str]:
    """What finds a passage in decoded text, which the tokenizer may have normalised."""
    text = passage.text.strip()
    forms = [text, _composed(text), unicodedata.normalize("NFD", text), _normalised(tokenizer, text)]
    return re.compile("|".join(dict.fromkeys(_pattern(form, passage.free_dates) for form in forms if form)))


@lru_cache(maxsize=4096)
def _pattern(text: str, free_dates: tuple[int, ...]) -> str:
    """A pattern for a text with any white space between its words, and any date in the free places."""
    text = text.strip()
    dates = [match for at, match in enumerate(_DATE.finditer(text)) if at in free_dates]
    starts = [0, *(date.end() for date in dates)]
    ends = [*(date.start() for date in dates), len(text)]
    fixed = [re.split(r"\s+", text[start:end]) for start, end in zip(starts, ends, strict=True)]
    return _DATE.pattern.join(r"\s+".join(map(re.escape, words)) for words in fixed)


def _composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def _normalised(tokenizer: Any, text: str) -> str:
    """The text as its tokens give it back.

    A call of the tokenizer itself would reset its padding, under a thread that is using it.
    """
    if not getattr(tokenizer, "is_fast", False):
        ids = tokenizer.encode(text, add_special_tokens=False)
    else:
        encoding = tokenizer.backend_tokenizer.encode(text, add_special_tokens=False)
        is_cut = max((end for _, end in encoding.offsets), default=0) < len(text)
        ids = [] if is_cut else list(compress(encoding.ids, encoding.attention_mask))
    return exact_text(tokenizer, ids).strip()

"""The spans that an analysis can name: those marked in a prompt, a few built-in ones, and any function of a prompt."""

from collections.abc import Callable, Mapping, Sequence

from instrlens.errors import InputError
from instrlens.prompts import INSTRUCTION, Encoded, SpanMask, own_start

Span = str | Callable[[Encoded], SpanMask]
LAST = "answer_bottleneck"


def check_span(span: object) -> None:
    """Refuse what is neither a name nor a function."""
    if not isinstance(span, str) and not callable(span):
        raise InputError(
            "A span is a span's name, such as 'instruction', or a function such as lambda p: p.find('word'); "
            f"not {span!r:.80}."
        )


def name_of(given: object) -> str:
    """A name as it is, or that of a function."""
    return given if isinstance(given, str) else getattr(given, "__name__", type(given).__name__)


def find_span(name: str, span: Span, prompt: Encoded) -> SpanMask:
    """A span's tokens in one prompt. A name that the prompt marks comes before a built-in one."""
    if isinstance(span, str):
        is_built_in = span in _BUILT_IN and span not in prompt.spans
        return _BUILT_IN[span](prompt) if is_built_in else prompt.spans[span]
    mask = span(prompt)
    if not isinstance(mask, SpanMask) or mask.length != len(prompt.tokens):
        raise InputError(
            f"The rule for {name!r} must return a SpanMask over the prompt's tokens, not {mask!r}."
        )
    return mask


def mask_of(span: Span | SpanMask, found: Mapping[Span, SpanMask]) -> SpanMask:
    """A mask as it is, or the one that was `found` for a span."""
    return span if isinstance(span, SpanMask) else found[span]


def _matched(prompt: Encoded, candidates: Sequence[int]) -> SpanMask:
    """As many of the candidates as the keyword has tokens, or none. Never the keyword or the last token."""
    keyword = prompt.spans[INSTRUCTION].indices
    length = len(prompt.tokens)
    barred = {*keyword, length - 1}
    free = [at for at in dict.fromkeys(candidates) if at not in barred][: len(keyword)]
    return SpanMask.from_indices(free if len(free) == len(keyword) else [], length)


def _content_control(prompt: Encoded) -> SpanMask:
    content = prompt.spans["context"].indices if "context" in prompt.spans else []
    length = len(prompt.tokens)
    return _matched(prompt, [*content, *range(own_start(prompt), length), *range(length)])


def _after_control(prompt: Encoded) -> SpanMask:
    return _matched(prompt, range(prompt.spans[INSTRUCTION].indices[-1], len(prompt.tokens)))


_BUILT_IN: dict[str, Callable[[Encoded], SpanMask]] = {
    "keyword": lambda prompt: prompt.spans[INSTRUCTION],
    "content_control": _content_control,
    "after_control": _after_control,
    LAST: lambda prompt: SpanMask.from_indices([-1], len(prompt.tokens)),
    "all": lambda prompt: ~SpanMask.from_indices([], len(prompt.tokens)),
}

"""Text that follows a prompt, to tokens and back, with no space gained or lost at the join."""

from collections.abc import Sequence

from instrlens.errors import InputError
from instrlens.prompts.chat import THOUGHT
from instrlens.prompts.encoded import Encoded, is_templated
from instrlens.prompts.spans import exact_text
from instrlens.prompts.turns import turn_marks
from instrlens.prompts.words import needs_space

# Texts to tokenise a continuation after when it would merge with its prompt's last token. A SentencePiece
# tokenizer puts a space at the start of its input, so it needs one that isn't empty.
_STAND_INS = ("", "\n", "0", "§")


def decode_after(prompt: Encoded, new: Sequence[int]) -> str:
    """The text that `new` adds to a prompt. Decoded alone, SentencePiece tokens lose a leading space."""
    ending = prompt.tokens[-4:].tolist()
    # The prompt's last character may be several byte tokens, and a part of it would garble what follows.
    whole_characters = (
        ending[-size:] for size in range(1, 5) if prompt._tokenizer.decode(ending[-size:])[:1] != "\ufffd"
    )
    last = next(whole_characters, ending[-1:])
    head = exact_text(prompt._tokenizer, last)
    whole = exact_text(prompt._tokenizer, [*last, *new])
    return whole[len(head) :] if whole.startswith(head) else exact_text(prompt._tokenizer, list(new))


def turn_controls(prompt: Encoded) -> frozenset[int]:
    """The control tokens by which a reply leaves its turn. A reply that thinks first may need all but its end."""
    if not is_templated(prompt):
        return frozenset()
    marks = turn_marks(prompt._tokenizer)
    if prompt._thinking:
        return frozenset([] if marks.end_token is None else [marks.end_token])
    return frozenset(token for token in marks.controls if not _is_thought(prompt._tokenizer.decode([token])))


def without_controls(prompt: Encoded, new: Sequence[int], text: str) -> str:
    """A reply's text without the control tokens among `new`. Those that mark its reasoning stay."""
    added = prompt._tokenizer.added_tokens_decoder
    channels = turn_marks(prompt._tokenizer).controls if prompt._thinking else ()
    for control in (added[token] for token in new if token in added and token not in channels):
        if control.special and not _is_thought(control.content):
            text = text.replace(control.content, "", 1)
    return text


def _is_thought(tag: str) -> bool:
    return bool(THOUGHT.search(tag.replace("/", "")))


def as_reply(prompt: Encoded, text: str) -> str:
    """The continuation in which `text` answers a prompt, after a space if the template or a person would put one."""
    if is_templated(prompt):
        header = turn_marks(prompt._tokenizer).header
        is_spaced = (
            header.endswith(" ") and prompt.text.endswith(header.rstrip(" ")) and not text[:1].isspace()
        )
    else:
        is_spaced = needs_space(prompt.text, text)
    return " " + text if is_spaced else text


def encode_after(prompt: Encoded, text: str) -> list[int]:
    """The tokens that add `text` to a prompt, whose own tokens stay as they are."""
    if not text:
        raise InputError("A continuation is empty. Give it at least one character.")
    for before in (prompt.text, *_STAND_INS):
        output = prompt._tokenizer([before, before + text], add_special_tokens=False, verbose=False)
        head, whole = output["input_ids"]
        new = whole[len(head) :]
        apart = new and whole[: len(head)] == head
        if apart and (before == prompt.text or _indent(decode_after(prompt, new)) == _indent(text)):
            return new
    raise InputError(
        f"The continuation {text[:40]!r} can't be tokenised apart from the end of its prompt. "
        "Move the join to a space, or give token ids."
    )


def _indent(text: str) -> int:
    return len(text) - len(text.lstrip())


def reply_pieces(prompt: Encoded, tokens: Sequence[int], *, is_whole: bool = True) -> list[str]:
    """The text that each new token adds. A character that takes several tokens goes to the last of them."""
    whole = decode_after(prompt, tokens)
    pieces = []
    done = 0
    for count in range(1, len(tokens) + 1):
        text = decode_after(prompt, tokens[:count])
        end = len(text if is_whole and count == len(tokens) else text.rstrip("\ufffd"))
        pieces.append(whole[done:end])
        done = max(done, end)
    return pieces

"""Tasks that the onset paper leaves open: world knowledge, natural instructions and long contexts."""

from collections.abc import Sequence
from random import Random
from typing import Literal

from typing_extensions import Unpack

from instrlens.datasets.drawing import DrawOptions, Item, draw
from instrlens.datasets.pairs import Dataset
from instrlens.datasets.paper import LOOK_UP, ONE_WORD, PLAIN_LOOK_UP, look_up, record
from instrlens.datasets.words import COUNTRIES, FIELDS, PLACES, TRANSLATIONS, WORD_ENDS, WORD_STARTS
from instrlens.errors import check_choice, check_count
from instrlens.keywords import takes_keywords_of

_ASK_COUNTRY = (
    "Name the {} of %s.",
    "What is the {} of %s?",
    "country: %s\nfield: {}",
    "Think of %s. Give its {}.",
)
_ASK_TRANSLATION = (
    'Translate the word "%s" to {}.',
    'How do you say "%s" in {}?',
    'Give the {} word for "%s".',
)
_ASK_CASE = ('Write the word "%s" in {} case.', 'Rewrite "%s" using only {} case letters.')


def _asking(request: str, keywords: Sequence[str], answers: Sequence[str], thing: str) -> Item:
    return Item(f"{request}\n{ONE_WORD}", f"Question: {request}", keywords, answers, [thing])


@takes_keywords_of(DrawOptions)
def world_knowledge(n: int = 64, **options: Unpack[DrawOptions]) -> Dataset:
    """Give a country's capital or its main language. The prompt holds neither.

    Args:
        n: The number of distinct pairs. A smaller number gives the first pairs of a larger one.
        **options: `seed`, `answer_turn`, `shots` and `wording`, as in `DrawOptions`.

    Returns:
        The pairs, with "capital" or "language" marked as the instruction.

    Raises:
        InputError: An option is malformed, or there are too few distinct items for `n` or `shots`.

    Examples:
        >>> il.find_onset(model, il.datasets.world_knowledge(32))
    """

    def make(rng: Random) -> Item:
        country, *answers = rng.choice(COUNTRIES)
        asked = rng.choice(_ASK_COUNTRY) % country
        return _asking(asked, ("capital", "language"), answers, country)

    return draw("world_knowledge", make, n, **options)


@takes_keywords_of(DrawOptions)
def natural_instructions(
    n: int = 64, *, kind: Literal["both", "translate", "case"] = "both", **options: Unpack[DrawOptions]
) -> Dataset:
    """Put a word into French or German, or into upper or lower case.

    Args:
        n: The number of distinct pairs. A smaller number gives the first pairs of a larger one.
        kind: "translate" asks for a language, "case" for a letter case, and "both" mixes the two.
        **options: `seed`, `answer_turn`, `shots` and `wording`, as in `DrawOptions`.

    Returns:
        The pairs, with the language or the case marked as the instruction.

    Raises:
        InputError: An option is malformed, or there are too few distinct items for `n` or `shots`.

    Examples:
        >>> il.find_onset(model, il.datasets.natural_instructions(32, kind="translate"))
    """
    check_choice("kind", kind, ("both", "translate", "case"))

    def make(rng: Random) -> Item:
        if (rng.choice(("translate", "case")) if kind == "both" else kind) == "translate":
            word, *answers = rng.choice(TRANSLATIONS)
            asked = rng.choice(_ASK_TRANSLATION) % word
            return _asking(asked, ("French", "German"), answers, word)
        word = rng.choice(rng.choice(list(FIELDS.values())))
        asked = rng.choice(_ASK_CASE) % word.capitalize()
        return _asking(asked, ("upper", "lower"), (word.upper(), word), word)._replace(match_case=True)

    name = "natural_instructions" if kind == "both" else f"natural_instructions ({kind})"
    return draw(name, make, n, **options)


@takes_keywords_of(DrawOptions)
def long_key_value(
    n: int = 64,
    *,
    lines: int = 80,
    instruction: Literal["first", "last"] = "last",
    **options: Unpack[DrawOptions],
) -> Dataset:
    """`key_value` among many other records.

    A seed gives the same records in both orders. Its `shots` are short, as in `key_value`, and may share
    words with the records that aren't asked for. The records are marked as the span "context".

    Args:
        n: The number of distinct pairs. A smaller number gives the first pairs of a larger one.
        lines: The number of other records, one a line, beside the two that a pair asks for.
        instruction: Whether the instruction comes "first", before the records, or "last", after them.
        **options: `seed`, `answer_turn`, `shots` and `wording`, as in `DrawOptions`.

    Returns:
        The pairs, with the key marked as the instruction.

    Raises:
        InputError: An option is malformed, or there are too few distinct items for `n` or `shots`.

    Examples:
        >>> il.find_onset(model, il.datasets.long_key_value(16, lines=40, instruction="first"))
    """
    check_count("lines", lines, minimum=0)
    check_choice("instruction", instruction, ("first", "last"))

    def make(rng: Random) -> Item:
        asked, keys, values = record(rng)
        words = [word for word in WORD_ENDS + WORD_STARTS if word not in keys + values]
        rows = [f"{rng.choice(PLACES)} {at}: {rng.choice(words)}" for at in range(lines)]
        for row, at in zip(asked.splitlines(), sorted(rng.sample(range(lines + 2), 2)), strict=True):
            rows.insert(at, row)
        context = "[SPAN context]" + "\n".join(rows) + "[/SPAN]"
        step = 1 if instruction == "last" else -1
        template, plain = ("\n".join([context, asking][::step]) for asking in (LOOK_UP, PLAIN_LOOK_UP))
        return Item(f"{template}\n{ONE_WORD}", plain, keys, values, keys + values)

    name = f"long_key_value ({instruction}, {lines} lines)"
    return draw(name, make, n, look_up, **options)

"""The six tasks of "Where does an LLM begin computing an instruction?", in its prompt formats."""

from random import Random

from typing_extensions import Unpack

from instrlens.datasets.drawing import DrawOptions, Item, draw
from instrlens.datasets.pairs import Dataset
from instrlens.datasets.words import FIELDS, NAMES, PETS, PLACES, WORD_ENDS, WORD_STARTS
from instrlens.keywords import takes_keywords_of

ONE_WORD = "Final answer only: one word."
LOWERCASE = "Final answer only: one word, lowercase."
LOOK_UP = "rule: return exactly the value for the requested field\nfield: {}"
PLAIN_LOOK_UP = "Question: What is the {}?"
_CHOOSE = "task: choose the person who wanted the target place; return only"


def record(rng: Random) -> tuple[str, list[str], list[str]]:
    """Two `key: value` lines, their keys and their values."""
    keys = rng.sample(list(FIELDS), 2)
    values = [rng.choice(FIELDS[key]) for key in keys]
    return f"{keys[0]}: {values[0]}\n{keys[1]}: {values[1]}", keys, values


def _quotes(rng: Random) -> tuple[str, list[str], list[str]]:
    places = rng.sample(PLACES, 2)
    names = rng.sample(NAMES, 2)
    first, second = (
        f"{name} said \"let's go to the {place}" for name, place in zip(names, places, strict=True)
    )
    return f'context: {first}," but {second}."', places, names


def _wishes(places: list[str], names: list[str]) -> str:
    return " ".join(f"{name} wants to go to the {place}." for name, place in zip(names, places, strict=True))


def look_up(rng: Random) -> Item:
    """One item of `key_value`."""
    lines, keys, values = record(rng)
    return Item(f"{lines}\n{LOOK_UP}\n{ONE_WORD}", f"{lines}\n{PLAIN_LOOK_UP}", keys, values, keys + values)


@takes_keywords_of(DrawOptions)
def key_value(n: int = 64, **options: Unpack[DrawOptions]) -> Dataset:
    """Return the value of the named key.

    Args:
        n: The number of distinct pairs. A smaller number gives the first pairs of a larger one.
        **options: `seed`, `answer_turn`, `shots` and `wording`, as in `DrawOptions`.

    Returns:
        The pairs, with the key marked as the instruction.

    Raises:
        InputError: An option is malformed, or there are too few distinct items for `n` or `shots`.

    Examples:
        >>> il.find_onset(model, il.datasets.key_value(32, shots=6, wording="plain"))
    """
    return draw("key_value", look_up, n, **options)


@takes_keywords_of(DrawOptions)
def quote_attribution(n: int = 64, **options: Unpack[DrawOptions]) -> Dataset:
    """Name the person who wanted to go to a place.

    Args:
        n: The number of distinct pairs. A smaller number gives the first pairs of a larger one.
        **options: `seed`, `answer_turn`, `shots` and `wording`, as in `DrawOptions`.

    Returns:
        The pairs, with the place marked as the instruction.

    Raises:
        InputError: An option is malformed, or there are too few distinct items for `n` or `shots`.

    Examples:
        >>> il.find_onset(model, il.datasets.quote_attribution(32))
    """

    def make(rng: Random) -> Item:
        context, places, names = _quotes(rng)
        asked = f"{context}\nquestion: who wanted to go to the {{}}?\n{LOWERCASE}"
        plain = f"{_wishes(places, names)}\nQuestion: Who wants to go to the {{}}?"
        return Item(asked, plain, places, names, places + names)

    return draw("quote_attribution", make, n, **options)


@takes_keywords_of(DrawOptions)
def letter_selection(n: int = 64, **options: Unpack[DrawOptions]) -> Dataset:
    """Return the first or last letter of a word. The words are compounds, not all in a dictionary.

    Args:
        n: The number of distinct pairs. A smaller number gives the first pairs of a larger one.
        **options: `seed`, `answer_turn`, `shots` and `wording`, as in `DrawOptions`.

    Returns:
        The pairs, with "first" or "last" marked as the instruction.

    Raises:
        InputError: An option is malformed, or there are too few distinct items for `n` or `shots`.

    Examples:
        >>> il.find_onset(model, il.datasets.letter_selection(32))
    """

    def make(rng: Random) -> Item:
        word = "".join(parts := [rng.choice(WORD_STARTS), rng.choice(WORD_ENDS)])
        rule = "rule: return the letter indicated by selector\nselector: {}"
        return Item(
            f'context: consider the word "{word}".\n{rule}\n{LOWERCASE}',
            f"{word} is spelled {' '.join(word)}.\nQuestion: What is its {{}} letter?",
            ("first", "last"),
            word[0] + word[-1],
            parts,
        )

    return draw("letter_selection", make, n, **options)


@takes_keywords_of(DrawOptions)
def kv_letter(n: int = 64, **options: Unpack[DrawOptions]) -> Dataset:
    """Two hops: look up a key, then return its value's first letter.

    Args:
        n: The number of distinct pairs. A smaller number gives the first pairs of a larger one.
        **options: `seed`, `answer_turn`, `shots` and `wording`, as in `DrawOptions`.

    Returns:
        The pairs, with the key marked as the instruction.

    Raises:
        InputError: An option is malformed, or there are too few distinct items for `n` or `shots`.

    Examples:
        >>> il.find_onset(model, il.datasets.kv_letter(32))
    """

    def make(rng: Random) -> Item:
        lines, keys, values = record(rng)
        rule = "rule: take the value of the selected field, then return its first letter\nselect: {}"
        plain = f"{lines}\nQuestion: What is the first letter of the {{}}?"
        initials = [value[0] for value in values]
        return Item(f"record:\n{lines}\n{rule}\n{LOWERCASE}", plain, keys, initials, keys + values)

    return draw("kv_letter", make, n, **options)


@takes_keywords_of(DrawOptions)
def quote_kv(n: int = 64, **options: Unpack[DrawOptions]) -> Dataset:
    """Two hops: find who wanted a place, then return that person's pet.

    Args:
        n: The number of distinct pairs. A smaller number gives the first pairs of a larger one.
        **options: `seed`, `answer_turn`, `shots` and `wording`, as in `DrawOptions`.

    Returns:
        The pairs, with the place marked as the instruction.

    Raises:
        InputError: An option is malformed, or there are too few distinct items for `n` or `shots`.

    Examples:
        >>> il.find_onset(model, il.datasets.quote_kv(32))
    """

    def make(rng: Random) -> Item:
        context, places, names = _quotes(rng)
        pets = rng.sample(PETS, 2)
        roster = f"roster:\n{names[0]}: pet={pets[0]}\n{names[1]}: pet={pets[1]}"
        task = f"{_CHOOSE} that person's pet. do not include names.\ntarget: {{}}"
        owners = f"{names[0]} has a {pets[0]}. {names[1]} has a {pets[1]}."
        plain = f"{_wishes(places, names)} {owners}\nQuestion: Which pet goes to the {{}}?"
        return Item(f"{context}\n{roster}\n{task}\n{LOWERCASE}", plain, places, pets, places + names + pets)

    return draw("quote_kv", make, n, **options)


@takes_keywords_of(DrawOptions)
def quote_letter(n: int = 64, **options: Unpack[DrawOptions]) -> Dataset:
    """Two hops: find who wanted a place, then return the first letter of that person's name.

    Args:
        n: The number of distinct pairs. A smaller number gives the first pairs of a larger one.
        **options: `seed`, `answer_turn`, `shots` and `wording`, as in `DrawOptions`.

    Returns:
        The pairs, with the place marked as the instruction.

    Raises:
        InputError: An option is malformed, or there are too few distinct items for `n` or `shots`.

    Examples:
        >>> il.find_onset(model, il.datasets.quote_letter(32))
    """

    def make(rng: Random) -> Item:
        context, places, names = _quotes(rng)
        task = f"{_CHOOSE} the first letter of that person's name.\ntarget: {{}}"
        plain = _wishes(places, names) + "\nQuestion: What is the first letter of who wants to go to the {}?"
        initials = [name[0] for name in names]
        return Item(f"{context}\n{task}\n{LOWERCASE}", plain, places, initials, places + names)

    return draw("quote_letter", make, n, **options)

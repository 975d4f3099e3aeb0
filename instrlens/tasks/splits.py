"""Seeded splits, and the order of the examples in them."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from instrlens.errors import InputError, check_count
from instrlens.scoring import Example

T = TypeVar("T")


def shuffled(items: Iterable[T], seed: int) -> list[T]:
    """A seeded shuffle that leaves the global generators alone."""
    check_count("seed", seed, minimum=0)
    result = list(items)
    random.Random(int(seed)).shuffle(result)
    return result


def interleave(examples: Sequence[Example]) -> tuple[Example, ...]:
    """Spread each kind evenly, so that any prefix holds the kinds in the proportions of the whole."""
    groups: defaultdict[str, list[Example]] = defaultdict(list)
    for example in examples:
        groups[example.kind].append(example)
    placed = [((i + 0.5) / len(group), item) for group in groups.values() for i, item in enumerate(group)]
    return tuple(item for _, item in sorted(placed, key=lambda pair: pair[0]))


def distinct(items: Iterable[T], key: Callable[[T], str]) -> list[T]:
    """The first item for each key, ignoring case and spacing: a repeat could land in two splits."""
    first: dict[str, T] = {}
    for item in items:
        first.setdefault(" ".join(key(item).casefold().split()), item)
    return list(first.values())


def split(
    what: str, items: list[T], seed: int, n_train: int, n_validation: int, n_test: int
) -> tuple[list[T], list[T], list[T]]:
    """Train, validation and test. Test is drawn first, so that the other sizes don't change it."""
    check_count("n_train", n_train, minimum=0)
    check_count("n_validation", n_validation)
    check_count("n_test", n_test)
    held = n_test + n_validation
    if len(items) < held + n_train:
        raise InputError(
            f"There are {len(items)} distinct {what}, and the splits need {held + n_train}. "
            "Lower n_train, n_validation or n_test, or give the whole file."
        )
    pool = shuffled(items, seed)
    return pool[held : held + n_train], pool[n_test:held], pool[:n_test]

"""The built-in datasets by name."""

from collections.abc import Callable

from instrlens.datasets import beyond, paper
from instrlens.datasets.pairs import Dataset

BUILT_IN: dict[str, Callable[..., Dataset]] = {
    make.__name__: make
    for make in (
        paper.key_value,
        paper.quote_attribution,
        paper.letter_selection,
        paper.kv_letter,
        paper.quote_kv,
        paper.quote_letter,
        beyond.world_knowledge,
        beyond.natural_instructions,
        beyond.long_key_value,
    )
}

"""Contrast pairs: the onset paper's six tasks and three more, as seeded generators."""

from instrlens.datasets.beyond import long_key_value, natural_instructions, world_knowledge
from instrlens.datasets.files import read
from instrlens.datasets.pairs import ContrastPair, Dataset
from instrlens.datasets.paper import (
    key_value,
    kv_letter,
    letter_selection,
    quote_attribution,
    quote_kv,
    quote_letter,
)

__all__ = [
    "ContrastPair",
    "Dataset",
    "key_value",
    "kv_letter",
    "letter_selection",
    "long_key_value",
    "natural_instructions",
    "quote_attribution",
    "quote_kv",
    "quote_letter",
    "read",
    "world_knowledge",
]

"""Contrast pairs: your own from files and tables, and the onset paper's six tasks and three more."""

from collections.abc import Callable

from instrlens.datasets.beyond import long_key_value, natural_instructions, world_knowledge
from instrlens.datasets.differences import shared_start
from instrlens.datasets.pairs import ContrastPair, Dataset
from instrlens.datasets.paper import (
    key_value,
    kv_letter,
    letter_selection,
    quote_attribution,
    quote_kv,
    quote_letter,
)
from instrlens.datasets.readers import from_frame, from_huggingface, read
from instrlens.datasets.requests import read_requests
from instrlens.datasets.rules import as_request, from_rule
from instrlens.datasets.templates import from_template

_PAPER = (key_value, quote_attribution, letter_selection, kv_letter, quote_kv, quote_letter)
_BEYOND = (world_knowledge, natural_instructions, long_key_value)
BUILT_IN: dict[str, Callable[..., Dataset]] = {make.__name__: make for make in _PAPER + _BEYOND}

# The public names. `BUILT_IN`, `as_request` and `shared_start` are for other packages of ours.
__all__ = [
    "ContrastPair",
    "Dataset",
    "from_frame",
    "from_huggingface",
    "from_rule",
    "from_template",
    "key_value",
    "kv_letter",
    "letter_selection",
    "long_key_value",
    "natural_instructions",
    "quote_attribution",
    "quote_kv",
    "quote_letter",
    "read",
    "read_requests",
    "world_knowledge",
]

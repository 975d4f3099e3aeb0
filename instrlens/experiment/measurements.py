"""What an experiment measured, and what to do about the examples that it dropped."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from jaxtyping import Float
from torch import Tensor

from instrlens.errors import InputError
from instrlens.experiment.examples import Drop, Prepared
from instrlens.prompts import Encoder
from instrlens.results import Provenance, digest

_UNENDING = "These replies don't end. To judge only their start, pass max_new_tokens."
_ADVICE = {
    "wrong_answer": 'Try scoring="choice", more pairs or a stronger model. Small models do far better '
    'on a built-in dataset with shots=6 and wording="plain", under chat=False.',
    "unequal_length": 'Pass align="end" to patch them as they are, or align="pad" to pad the shorter.',
    "both_fail": "With the rule, the model doesn't pass the check. Read these replies: under max_new_tokens, a check "
    "sees only their start. To make the model keep the rule, pass steer=.",
    "base_cut_off": _UNENDING,
    "source_cut_off": _UNENDING,
    "reply_cut_off": "These replies don't end, or never leave their trace. Set max_new_tokens.",
    "reply_fails": "The model doesn't pass the check even when it reads the instruction. To make it, pass steer=.",
    "both_pass": "The source passes too, so the check doesn't tell the two prompts apart. Choose a stricter check, "
    "or another rule to set against this one.",
    "no_partner": "Give pairs in which the same instructions recur with other content and other answers.",
    "split_instruction": "Mark the instruction in one piece.",
    "no_counterpart": 'Choose a span after the instruction, such as "answer_bottleneck" or "all".',
    "differ_outside_span": "Mark every difference between the two prompts.",
    "same_answer_token": "Choose answers that begin differently.",
    "span_ends_prompt": "Put some text after the span.",
}


# For each tokenizer, its size when it was last described, and that description. Making one takes 0.2 seconds.
_VOCABULARIES: WeakKeyDictionary[Any, tuple[int, str]] = WeakKeyDictionary()


def _vocabulary(tokenizer: Any) -> str:
    if tokenizer not in _VOCABULARIES or _VOCABULARIES[tokenizer][0] != len(tokenizer):
        tokens = sorted(tokenizer.get_vocab().items())
        _VOCABULARIES[tokenizer] = len(tokenizer), f"{len(tokens)} tokens, digest {digest(tokens)[:8]}"
    return _VOCABULARIES[tokenizer][1]


@dataclass
class Measurements:
    """What `run` found.

    Attributes:
        size: How many examples were given.
        settings: The options of the run, as plain values.
        path: "fast", or "plain" if the plain hook loop computed it.
        fallback: Why the fast path couldn't be used, if it was wanted.
        provenance: The model and the library versions behind it.
        encoder: What turned the prompts into tokens.
        examples: The usable ones.
        rows: For each of those, its value under each intervention, or the record that `measure` made of it.
        clean_rows: For each, the metric of each of its prompts with no intervention.
        drops: Each example that was left out.
        partial: Ctrl-C or an error ended the run.
    """

    size: int
    settings: dict[str, Any]
    path: str
    fallback: str | None
    provenance: Provenance
    encoder: Encoder
    examples: list[Prepared] = field(default_factory=list)
    rows: list[Any] = field(default_factory=list)
    clean_rows: list[Float[np.ndarray, "prompt ..."]] = field(default_factory=list)
    drops: list[Drop] = field(default_factory=list)
    partial: bool = False

    def add(self, outcome: tuple[Prepared, Tensor, Any] | Drop) -> None:
        """Take in a drop, or a usable example with its clean metric and its values."""
        if isinstance(outcome, Drop):
            self.drops.append(outcome)
            return
        example, clean, values = outcome
        self.rows.append(values.detach().cpu().double().numpy() if isinstance(values, Tensor) else values)
        self.clean_rows.append(clean.detach().cpu().double().numpy())
        self.examples.append(example)  # Last, so that Ctrl-C leaves no example without its rows.

    def values(self, *shape: int) -> Float[np.ndarray, "example ..."]:
        """The rows as one array. Give each row's `shape` where there may be no row, or to part its interventions."""
        rows = np.array(self.rows[: len(self.examples)])
        return rows.reshape(len(rows), *shape) if shape else rows

    def clean(self, *shape: int) -> Float[np.ndarray, "example prompt ..."]:
        """The clean rows as one array, with a `shape` as in `values`."""
        rows = np.array(self.clean_rows[: len(self.examples)])
        return rows.reshape(len(rows), *shape) if shape else rows

    def encoding(self) -> dict[str, str]:
        """How the model writes a prompt, and a digest of its vocabulary. Neither holds any of the user's text."""
        tokenizer = self.encoder.tokenizer
        blank = replace(self.encoder, chat=self.settings["chat"], n_ctx=sys.maxsize)("...")
        return {"prompt_format": tokenizer.decode(blank.tokens), "tokenizer": _vocabulary(tokenizer)}

    def check_some(self) -> None:
        """Refuse to go on without a usable example, in an analysis that has no result then."""
        if self.partial and not self.examples:
            raise KeyboardInterrupt
        if not self.examples:
            raise InputError("\n".join(["No example can be used.", *explain_drops(self.drops, None)]))

    def record(self, **settings: Any) -> dict[str, Any]:
        """The fields of an `ExperimentResult`, with the analysis's own `settings` too."""
        return {
            "pair_indices": np.array([example.index for example in self.examples], dtype=np.int64),
            "drops": self.drops,
            "settings": self.settings | settings,
            "path": self.path,
            "provenance": self.provenance,
            "partial": self.partial,
        }


def explain_drops(drops: Sequence[Drop], scoring: str | None) -> list[str]:
    """A few of the drops for each reason, and what to do about them."""
    lines = []
    for reason in dict.fromkeys(drop.reason for drop in drops):
        lines += [f"  pair {drop.index}: {drop.detail}" for drop in drops if drop.reason == reason][:3]
        if advice := _ADVICE.get(reason):
            lines.append(advice if scoring == "argmax" else advice.replace('scoring="choice", ', ""))
    return lines

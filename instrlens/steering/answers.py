"""Unsteered and steered answers, side by side."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from instrlens.engine import Model, adapter_of
from instrlens.errors import InputError
from instrlens.keywords import takes_keywords_of
from instrlens.prompts import PromptLike, as_prompt_list, describe
from instrlens.results import as_text, text_table, visible
from instrlens.steering.decoding import Decoding
from instrlens.steering.generated import Generation
from instrlens.steering.generation import generate
from instrlens.steering.method import Method
from instrlens.steering.reading import encode_all

Methods = Method | Sequence[Method] | Mapping[str, Method]
UNSTEERED = "unsteered"


def name_methods(methods: Methods) -> dict[str, Method]:
    """One method or several, by the labels given or else by how each prints."""
    listed = methods if isinstance(methods, Sequence | Mapping) else [methods]
    named = dict(listed) if isinstance(listed, Mapping) else {repr(method): method for method in listed}
    if not named or not all(isinstance(method, Method) for method in named.values()):
        raise InputError(
            "Give a method such as il.InstABoost(2.0), a list of methods, or a mapping from labels."
        )
    if len(named) < len(listed) or UNSTEERED in named:
        raise InputError(
            f"Two columns would share a label. Give a mapping with distinct labels, not {UNSTEERED!r}."
        )
    return named


@dataclass(frozen=True, repr=False)
class SideBySide:
    """Each method's answers to the same prompts. It shows as a table in a notebook.

    Attributes:
        prompts: Each prompt's text.
        answers: A `Generation` for each prompt, by the method's label. The first label is "unsteered".

    Examples:
        >>> table = il.side_by_side(model, prompt, {"boosted": il.InstABoost(2.0)})
        >>> table.answers["boosted"][0].text
    """

    prompts: list[str]
    answers: dict[str, list[Generation]]

    def to_frame(self) -> pd.DataFrame:
        """A row for each prompt, and a column for each method."""
        texts = {label: [answer.text for answer in answers] for label, answers in self.answers.items()}
        return pd.DataFrame(texts, index=pd.Index(self.prompts, name="prompt"))

    def _rows(self) -> list[tuple[str, ...]]:
        texts = [list(map(_shown, column)) for column in self.answers.values()]
        return list(zip(self.prompts, *texts, strict=True))

    def _repr_html_(self) -> str:
        return as_text(text_table(["prompt", *self.answers], self._rows()))

    def __repr__(self) -> str:
        blocks = []
        for prompt, *texts in self._rows():
            lines = [f"  {label}: {text}" for label, text in zip(self.answers, texts, strict=True)]
            blocks.append("\n".join([prompt, *lines]))
        return "\n\n".join(blocks)


def _shown(answer: Generation) -> str:
    cut = "…" if answer.stop_reason == "length" else ""
    return visible(answer.text) + cut + "".join(f" ⚠ {flag}" for flag in answer.flags)


@takes_keywords_of(generate)
def side_by_side(
    model: Model,
    prompts: PromptLike | Sequence[PromptLike],
    steer: Methods,
    *,
    chat: bool | None = None,
    **options: Any,
) -> SideBySide:
    """Generate without steering and with each method.

    Args:
        model: The model that answers.
        prompts: One prompt or a list, in any form.
        steer: A method, a list of methods, or a mapping from labels to methods. The default label is the `repr`.
        chat: Whether to use the chat template. None uses it if there is one.
        **options: Further options of `generate`, such as `max_new_tokens`.

    Returns:
        The answers, with a row for each prompt and a column for each method.

    Raises:
        InputError: A prompt, method or option is malformed, a prompt lacks a steered span, or labels clash.
        ModelError: The model is unsupported, memory runs out, or its logits are not finite.

    Examples:
        >>> il.side_by_side(model, prompt, [il.InstABoost(2.0), il.SpotLight(0.2)], max_new_tokens=32)
    """
    listed = as_prompt_list(prompts)
    named = name_methods(steer)
    encoded = encode_all(adapter_of(model), listed, None, chat, options.get("thinking", False))
    for method in named.values():  # A prompt must suit each method, before any work is done.
        encode_all(adapter_of(model), encoded, Decoding.of(method), chat)
    columns: dict[str, Method | None] = {UNSTEERED: None, **named}
    answers = {label: generate(model, encoded, steer=method, **options) for label, method in columns.items()}
    return SideBySide([describe(prompt) for prompt in listed], answers)

"""Where the information goes: patch one token at one layer, for every token and layer."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor

from instrlens.datasets import ContrastPair
from instrlens.engine import Edits, Model
from instrlens.engine.activations import Activations
from instrlens.engine.running import Engine, progress_bar, running
from instrlens.engine.runs import Group, Patch, Rerun, Runs
from instrlens.engine.sweep import every_layer, sweep
from instrlens.engine.walk import Variant
from instrlens.errors import InputError
from instrlens.onset.labels import margin
from instrlens.onset.pairs import Drop, Prepared, prepare, wants_padding
from instrlens.onset.plan import Align
from instrlens.onset.scoring import Asked, settle, warn_of_unspelled
from instrlens.prompts import Encoder
from instrlens.results import Provenance, Result
from instrlens.results.maps import map_figure, token_labels

Logits = Float[Tensor, " vocab"]


@dataclass(frozen=True, eq=False, repr=False)
class PatchMap(Result):
    """The source answer's logit minus the base answer's, with one token of the base patched at one layer.

    One pair involves no sampling, so its values are exact and have no interval.

    Attributes:
        logit_diff: That difference for each patched layer and token.
        base: That difference in the unpatched base prompt.
        source: The same in the source prompt.
        tokens: Each token of the base prompt, as text.
        first: The first token at which the prompts differ. Before it, patching changes nothing.
        answers: The base's answer, then the source's.
        path: "fast", or "plain" if the plain hook loop computed it.
        provenance: The model and the library versions behind it.

    Examples:
        >>> il.patch_map(model, pair).effect[:, -1]  # The last token's effect, by layer.
    """

    format: ClassVar[str] = "instrlens.patch_map"

    logit_diff: Float[np.ndarray, "layer pos"]
    base: float
    source: float
    tokens: list[str]
    first: int
    answers: tuple[str, str]
    path: str
    provenance: Provenance

    @property
    def effect(self) -> Float[np.ndarray, "layer pos"]:
        """`logit_diff` scaled so that 0 is the base prompt and 1 the source."""
        return (self.logit_diff - self.base) / ((self.source - self.base) or np.nan)

    def _finding(self) -> str:
        line = (
            f"{self.provenance.model}: {self.answers[1]!r} minus {self.answers[0]!r} is {self.base:+.2f} logits in "
            f"the base prompt and {self.source:+.2f} in the source"
        )
        return (
            line
            if self.base < 0 < self.source
            else f"{line}\nThe model doesn't answer both prompts correctly."
        )

    def to_frame(self) -> pd.DataFrame:
        """A row for each layer and token."""
        layer, position = np.indices(self.logit_diff.shape).reshape(2, -1)
        values = {"logit_diff": self.logit_diff.ravel(), "effect": self.effect.ravel()}
        return pd.DataFrame(
            {"layer": layer, "position": position, "token": [self.tokens[at] for at in position]} | values
        )

    def plot(self) -> Figure:
        """The effect of each token from the first difference on."""
        title = f"Patching one token: 0 is the base ({self.answers[0]}), 1 the source ({self.answers[1]})"
        labels = token_labels(self.tokens)[self.first :]
        return map_figure(
            self.effect[:, self.first :], title, rows="token", labels=labels, measure="effect", signed=True
        )


def patch_map(
    model: Model,
    pair: ContrastPair,
    *,
    align: Align | None = None,
    chat: bool | None = None,
    fast: bool = True,
    memory_mb: float | None = None,
    progress: bool = True,
) -> PatchMap:
    """Patch `resid_pre` from the source into the base at each layer and token, one at a time.

    Args:
        model: The model to patch.
        pair: One contrast pair. It is mapped even if the model answers it wrongly.
        align: "pad" allows instructions that differ in length, as in `find_onset`.
        chat: Whether to use the chat template. None uses it if there is one.
        fast: False runs the plain hook loop. So does a model on which the fast path can't be exact, with a warning.
        memory_mb: Working MiB to aim for, above the weights. None is 512, or a third of what a GPU has free.
        progress: Whether to show a progress bar once the run has taken two seconds.

    Returns:
        The source answer's logit minus the base answer's, for each layer and token.

    Raises:
        InputError: An option or the pair is malformed, its prompts don't align, or its answers begin alike.
        ModelError: The model is unsupported, memory runs out, or its logits are not finite.

    Examples:
        >>> il.patch_map(model, pair).plot()
    """
    with running(model, fast=fast, memory_mb=memory_mb) as engine:
        return map_of(engine, aligned(engine.model.encoder(chat), pair, align), progress)


def aligned(encoder: Encoder, pair: ContrastPair, align: str | None) -> Prepared:
    """One pair, ready to patch. With no others to go on with, a reason to drop it is an error."""
    ready = prepare(encoder, pair, 0, {}, pad=wants_padding(align))
    if isinstance(ready, Drop):
        raise InputError(f"This pair can't be patched ({ready.reason}): {ready.detail}. Choose another.")
    return ready


def map_of(
    engine: Engine, ready: Prepared, progress: bool, warn: Callable[[str], None] = warnings.warn
) -> PatchMap:
    """`patch_map`, on an engine that is running."""
    group = Group(ready.tokens)

    def measure(
        runs: Runs, _: Sequence[int]
    ) -> list[tuple[Float[Tensor, " side"], Float[Tensor, "layer pos"]]]:
        base, source = settle(runs, [Asked(*ready.labels, 0, 0), Asked(*ready.labels[::-1], 0, 1)])
        warn_of_unspelled([base, source], warn)
        clean = margin(runs.logits[0][:, 0], source, base)
        found = clean[0].repeat(engine.model.n_layers, group.length)
        patches = [Patch(0, torch.arange(group.length) == at) for at in range(group.fork, group.length)]
        for index, logits in progress_bar(
            runs.branch(patches, every_layer(runs)), len(patches), "token", progress
        ):
            found[:, group.fork + index] = margin(logits[:, 0], source, base)
        return [(clean, found)]

    clean, found = next(sweep(engine, [group], measure))
    return PatchMap(
        logit_diff=found.double().numpy(),
        base=float(clean[0]),
        source=float(clean[1]),
        tokens=ready.base.str_tokens,
        first=group.fork,
        answers=(ready.labels[0].text, ready.labels[1].text),
        path=engine.path,
        provenance=engine.model.provenance(),
    )


def cell_logits(engine: Engine, ready: Prepared, layer: int, position: int) -> dict[str, Logits]:
    """The next token's logits: in the "base", in the base when "patched" at one cell, and in the "source".

    "lens" is the source's residual at that cell, put through the final norm and the unembedding.
    """
    group, last = Group(ready.tokens), engine.model.n_layers - 1

    def measure(runs: Runs, _: Sequence[int]) -> list[dict[str, Logits]]:
        patch = Patch(0, torch.arange(group.length) == position)
        [(_at, patched)] = runs.branch([patch], [Variant(layer, runs.edits)])
        kept = Activations.of(runs, {0: position}, 1, [("resid_pre", layer)]).tables["resid_pre", layer][0, 0]
        put = Edits.at("resid_post", [last], lambda resid, _: kept.to(resid).expand_as(resid))
        [(_at, read)] = runs.branch([Rerun(0, 0, group.length - 1)], [Variant(last, put)])
        base, source = runs.logits[0][:, 0]
        return [{"base": base, "patched": patched[0, 0], "source": source, "lens": read[0, 0]}]

    return next(sweep(engine, [group], measure))

"""`patch_map`: where the information goes.

1. For each token from the pair's first difference on, and each layer, patch the source's residual at that one token.
2. Measure the source's answer minus the base's, in logits.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from html import escape
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor
from typing_extensions import Unpack

from instrlens.analyses.base import ExperimentResult, tidy_table
from instrlens.datasets import ContrastPair
from instrlens.engine import Model, adapter_of
from instrlens.errors import InputError, warn
from instrlens.experiment import (
    BASE,
    SOURCE,
    Align,
    Drop,
    Measurements,
    NextLogits,
    Options,
    Patch,
    Prepared,
    ReadOut,
    TowardSource,
    encoder_for,
    prepare_all,
    run,
)
from instrlens.keywords import takes_keywords_of
from instrlens.prompts import Encoder, SpanMask
from instrlens.results import MARK, Html, map_figure, text_table, tinted, token_labels


@dataclass(frozen=True, eq=False, repr=False)
class PatchMap(ExperimentResult):
    """The source answer's logit minus the base answer's, with one token of the base patched at one layer.

    One pair involves no sampling, so its values are exact and have no interval.

    Attributes:
        logit_diff: That difference for each patched layer and token.
        base: That difference in the unpatched base prompt.
        source: The same in the source prompt.
        tokens: Each token of the base prompt, as text.
        first: The first token at which the prompts differ. Before it, patching changes nothing.
        answers: The base's answer, then the source's.
        source_tokens: Each token of the source prompt. It is empty in a file from before version 3.

    Examples:
        >>> il.patch_map(model, pair).effect[:, -1]  # The last token's effect, by layer.
    """

    format = "instrlens.patch_map"
    format_version = 3

    logit_diff: Float[np.ndarray, "layer pos"]
    base: float
    source: float
    tokens: list[str]
    first: int
    answers: tuple[str, str]
    source_tokens: list[str] = field(default_factory=list)

    @classmethod
    def _migrated(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return {"pair_indices": np.arange(1)} | fields

    @property
    def effect(self) -> Float[np.ndarray, "layer pos"]:
        """`logit_diff` scaled so that 0 is the base prompt and 1 the source."""
        return (self.logit_diff - self.base) / ((self.source - self.base) or np.nan)

    @property
    def row_labels(self) -> list[str]:
        """Each token from the first difference on. Where the source has another, that follows an arrow."""
        both = zip(self.tokens, self.source_tokens or self.tokens, strict=True)
        texts = [own if own == other else f"{own} → {other}" for own, other in both]
        return token_labels(texts)[self.first :]

    def _details_html(self) -> str:
        if not self.source_tokens:
            return ""
        base = ""
        source = ""
        for own, other in zip(self.tokens, self.source_tokens, strict=True):
            base += escape(own) if own == other else tinted(own, MARK)
            source += escape(other) if own == other else tinted(other, MARK)
        return text_table(["base", "source"], [[Html(base), Html(source)]])

    def _finding(self) -> str:
        line = (
            f"{self.provenance.model}: {self.answers[1]!r} minus {self.answers[0]!r} is {self.base:+.2f} logits in "
            f"the base prompt and {self.source:+.2f} in the source"
        )
        doubts = [] if self.base < 0 < self.source else ["The model doesn't answer both prompts correctly."]
        return "\n".join([line, *doubts, *self._describe_unscreened()])

    def to_frame(self) -> pd.DataFrame:
        """A row for each layer and token."""
        axes = {"layer": range(len(self.logit_diff)), "position": range(len(self.tokens))}
        tokens = np.array(self.tokens, dtype=object)
        return tidy_table(axes, token=tokens, logit_diff=self.logit_diff, effect=self.effect)

    def plot(self) -> Figure:
        """The effect of each token from the first difference on."""
        title = f"Patching one token: 0 is the base ({self.answers[0]}), 1 the source ({self.answers[1]})"
        return map_figure(
            self.effect[:, self.first :],
            title,
            self.provenance.layer_kinds,
            rows="token",
            labels=self.row_labels,
            measure="effect",
            signed=True,
        )


@takes_keywords_of(Options, but=("check", "max_new_tokens", "thinking"))
def patch_map(
    model: Model,
    pair: ContrastPair,
    *,
    align: Align | None = None,
    **options: Unpack[Options],
) -> PatchMap:
    """Patch `resid_pre` from the source into the base at each layer and token, one at a time.

    Args:
        model: The model to patch.
        pair: One contrast pair. It is mapped even if the model answers it wrongly.
        align: "pad" allows instructions that differ in length, as in `find_onset`.
        **options: The keywords that all analyses share, such as `steer` and `chat`.

    Returns:
        The source answer's logit minus the base answer's, for each layer and token.

    Raises:
        InputError: An option or the pair is malformed, its prompts don't align, or its answers begin alike.
        ModelError: The model is unsupported, memory runs out, or its logits are not finite.

    Examples:
        >>> il.patch_map(model, pair).plot()
    """
    if options.get("check") is not None:
        raise InputError("patch_map scores a pair's answers. Leave out check, or call patch_sites.")
    return map_of(model, aligned(encoder_for(adapter_of(model), options), pair, align), warn, **options)


def aligned(encoder: Encoder, pair: ContrastPair, align: str | None, *, judged: bool = False) -> Prepared:
    """One pair, ready to patch. With no others to go on with, a reason to drop it is an error."""
    [ready] = prepare_all(encoder, [pair], {}, align=align, judged=judged)
    if isinstance(ready, Drop):
        raise InputError(f"This pair can't be patched ({ready.reason}): {ready.detail}. Choose another.")
    if ready.opening is not None and not judged:
        raise InputError(
            'A map of tokens needs a pair with answers, and prompts of equal length or align="pad".'
        )
    return ready


def map_of(
    model: Model, ready: Prepared, warn: Callable[[str], None], **options: Unpack[Options]
) -> PatchMap:
    """`patch_map`, for a pair that is prepared. `warn` shows a warning."""
    depth = adapter_of(model).n_layers
    [group] = ready.groups
    tokens = [SpanMask.from_indices([at], group.length) for at in range(group.fork, group.length)]

    def read(found: Measurements) -> PatchMap:
        found.check_some()
        base, source = found.clean()[0].tolist()
        logit_diff = np.full((depth, group.length), base)
        logit_diff[:, group.fork :] = found.values(len(tokens), depth)[0].T
        answers = ready.labels[BASE].text, ready.labels[SOURCE].text
        return PatchMap(
            logit_diff,
            base,
            source,
            ready.base.pieces,
            group.fork,
            answers,
            ready.source.pieces,
            **found.record(),
        )

    patches = [Patch(token, layer) for token in tokens for layer in range(depth)]
    return run(model, [ready], patches, TowardSource(), read=read, warn=warn, **options)


def cell_logits(
    model: Model, ready: Prepared, layer: int, position: int
) -> dict[str, Float[Tensor, " vocab"]]:
    """The next token's logits: in the "base", in the base when "patched" at one cell, and in the "source".

    "lens" is the source's residual at that cell, put through the final norm and the unembedding.
    """
    token = SpanMask.from_indices([position], len(ready.base.tokens))
    interventions = [Patch(token, layer), ReadOut(token, SOURCE, layer)]
    found = run(model, [ready], interventions, NextLogits(), progress=False)
    base, source = torch.from_numpy(found.clean()[0])
    patched, lens = torch.from_numpy(found.values()[0])
    return {"base": base, "patched": patched, "source": source, "lens": lens}

"""`logit_lens`: read both answers off the last token's residual, at each layer.

1. For each prompt of a pair and each layer, put the residual that enters that layer in place of the last output.
2. Measure both answers' logits.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor
from typing_extensions import Unpack

from instrlens.analyses.base import ExperimentResult, tidy_table
from instrlens.analyses.curves import OnsetCurve, over_onset
from instrlens.analyses.figures import Line
from instrlens.engine import Model, adapter_of
from instrlens.experiment import (
    BASE,
    LAST,
    SOURCE,
    Align,
    Logits,
    Measurements,
    Metric,
    Options,
    Pairs,
    Prepared,
    ReadOut,
    Scoring,
    best_logit,
    run,
)
from instrlens.keywords import takes_keywords_of
from instrlens.stats import Estimate, estimate_mean

SIDES = ("base", "source")


@dataclass(frozen=True, eq=False, repr=False)
class LogitLens(ExperimentResult):
    """Each answer's logit in each prompt, if the model were to stop at a layer.

    Attributes:
        logits: The base is 0 and the source 1, among prompts and among answers. Layer i is the residual that
            enters block i, as in `find_onset`, and the last is the model's output.

    Examples:
        >>> lens = il.logit_lens(model, dataset)
        >>> lens.logits[:, 0, 0].mean(axis=0)  # The base's answer in the base prompt, by layer.
    """

    format = "instrlens.logit_lens"
    format_version = 2

    logits: Float[np.ndarray, "pair prompt answer layer"]

    def to_frame(self) -> pd.DataFrame:
        """A row for each prompt, answer and layer, with the mean logit and its 95% interval over pairs."""
        logit, low, high = estimate_mean(self.logits, seed=self.settings["seed"])
        axes = {"prompt": SIDES, "answer": SIDES, "layer": range(self.logits.shape[-1])}
        return tidy_table(axes, logit=logit, low=low, high=high)

    def _finding(self) -> str:
        lines = [self._title()]
        if len(self.logits):
            leads = self.logits[:, [0, 1], [0, 1]] > self.logits[:, [0, 1], [1, 0]]
            shares = leads.all(axis=1).mean(axis=0)
            lines += ["Share of pairs in which each prompt's own answer leads, by layer:"]
            lines += [", ".join(f"{layer}: {share:.2f}" for layer, share in enumerate(shares))]
        return "\n".join(lines + self._describe_pairs())

    def plot(self, onset: OnsetCurve | None = None) -> Figure:
        """The four mean logits by layer. A prompt's own answer is a solid line, and the other a dotted one.

        Args:
            onset: A result of `find_onset` on this model, whose flip rate is drawn behind them.

        Returns:
            A Plotly figure. With several pairs, each line has its 95% interval.

        Raises:
            InputError: `onset` is not a result of `find_onset` on a model with as many layers.

        Examples:
            >>> il.logit_lens(model, dataset).plot(il.find_onset(model, dataset))
        """
        found = np.array(estimate_mean(self.logits, seed=self.settings["seed"]))
        lines = []
        for prompt, answer in product((BASE, SOURCE), repeat=2):
            name = f"{SIDES[prompt]} prompt, {SIDES[answer]} answer"
            look = {"index": prompt, "dash": "solid" if prompt == answer else "dot"}
            lines.append(Line(name, Estimate(*found[:, prompt, answer]), look))
        return over_onset(self._curve_figure(lines, "logit", self._title()), onset, self.logits.shape[-1] - 1)

    def _title(self) -> str:
        return f"Logit lens: {self._describe_source()}"


@takes_keywords_of(Options, but=("check", "max_new_tokens", "thinking"))
def logit_lens(
    model: Model,
    dataset: Pairs,
    *,
    scoring: Scoring | None = "argmax",
    align: Align | None = None,
    **options: Unpack[Options],
) -> LogitLens:
    """Put the last token's residual at each layer through the model's final norm and unembedding.

    Args:
        model: The model to read.
        dataset: One contrast pair or many.
        scoring: Which pairs are usable, as in `find_onset`. None keeps wrongly answered ones too.
        align: "end" or "pad" keeps pairs whose instructions differ in length, as in `find_onset`.
        **options: The keywords that all analyses share, such as `steer` and `chat`.

    Returns:
        Both answers' logits by layer, for both prompts.

    Raises:
        InputError: An option or a pair is malformed.
        ModelError: The model is unsupported, memory runs out, or its logits are not finite.
        Interrupted: On Ctrl-C. It is a `KeyboardInterrupt` that holds the result so far. So does any error.

    Examples:
        >>> il.logit_lens(model, dataset).plot(il.find_onset(model, dataset))
    """
    depth = adapter_of(model).n_layers

    def read(found: Measurements) -> LogitLens:
        logits = np.concatenate([found.values(2, depth, 2), found.clean(2, 1, 2)], axis=2)
        return LogitLens(logits.swapaxes(2, 3), **found.record(span=LAST, metric="logit difference"))

    read_outs = [ReadOut(LAST, side, layer) for side in (BASE, SOURCE) for layer in range(depth)]
    return run(model, dataset, read_outs, _AnswerLogits(), scoring=scoring, align=align, read=read, **options)


class _AnswerLogits(Metric):
    def __call__(self, logits: Logits, example: Prepared, side: int) -> Float[Tensor, "run answer"]:
        return torch.stack([best_logit(logits[:, -1], label.tokens) for label in example.labels], dim=1)

"""`logit_lens`: read both answers off the last token's residual, at each layer."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from plotly.graph_objects import Figure
from plotly.subplots import make_subplots
from torch import Tensor

from instrlens.circuits.experiment import LAST, Experiment, Patcher
from instrlens.circuits.scaling import describe_run
from instrlens.datasets import ContrastPair
from instrlens.engine import Edits, Model, Place
from instrlens.engine.activations import Activation
from instrlens.engine.edits import Steering
from instrlens.engine.running import running
from instrlens.engine.runs import Rerun
from instrlens.engine.walk import Variant
from instrlens.errors import InputError
from instrlens.onset import OnsetResult
from instrlens.onset.figures import add_rate_behind
from instrlens.onset.labels import best_logit
from instrlens.onset.pairs import Drop
from instrlens.onset.plan import Align, Scoring
from instrlens.onset.result import describe_pairs, measure_name, panel_of
from instrlens.results import Provenance, Result
from instrlens.results.intervals import mean_interval
from instrlens.results.style import add_band_line, styled

SIDES = ("base", "source")


@dataclass(frozen=True, eq=False, repr=False)
class LogitLens(Result):
    """Each answer's logit in each prompt, if the model were to stop at a layer.

    Attributes:
        logits: The base is 0 and the source 1, among prompts and among answers. Layer i is the residual that
            enters block i, as in `find_onset`, and the last is the model's output.
        pair_indices: Each usable pair's place in the dataset.
        drops: Each pair that was left out, with the model's answer or the token diff.
        settings: The options of the run, as plain values.
        path: "fast", or "plain" if the plain hook loop computed it.
        provenance: The model and the library versions behind it.

    Examples:
        >>> lens = il.logit_lens(model, dataset)
        >>> lens.logits[:, 0, 0].mean(axis=0)  # The base's answer in the base prompt, by layer.
    """

    format: ClassVar[str] = "instrlens.logit_lens"

    logits: Float[np.ndarray, "pair prompt answer layer"]
    pair_indices: Int[np.ndarray, " pair"]
    drops: list[Drop]
    settings: dict[str, Any]
    path: str
    provenance: Provenance

    def to_frame(self) -> pd.DataFrame:
        """A row for each prompt, answer and layer, with the mean logit and its 95% interval over pairs."""
        index = pd.MultiIndex.from_product(
            [SIDES, SIDES, range(self.logits.shape[-1])], names=["prompt", "answer", "layer"]
        )
        mean = self.logits.sum(axis=0) / (len(self.logits) or np.nan)
        low, high = mean_interval(self.logits, seed=self.settings["seed"])
        return pd.DataFrame(
            {"logit": mean.ravel(), "low": low.ravel(), "high": high.ravel()}, index
        ).reset_index()

    def _finding(self) -> str:
        lines = [self._title()]
        if len(self.logits):
            leads = self.logits[:, [0, 1], [0, 1]] > self.logits[:, [0, 1], [1, 0]]
            shares = leads.all(axis=1).mean(axis=0)
            lines += ["Share of pairs in which each prompt's own answer leads, by layer:"]
            lines += [", ".join(f"{layer}: {share:.2f}" for layer, share in enumerate(shares))]
        return "\n".join(
            lines + describe_pairs(len(self.logits), self.drops, self.settings["scoring"], fewest=1)
        )

    def plot(self, onset: OnsetResult | None = None) -> Figure:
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
        figure, frame = make_subplots(specs=[[{"secondary_y": True}]]), self.to_frame()
        for prompt, answer in product(SIDES, SIDES):
            rows = frame[(frame["prompt"] == prompt) & (frame["answer"] == answer)]
            band = (rows["low"], rows["high"]) if len(self.logits) > 1 else None
            look: dict[str, Any] = {
                "index": SIDES.index(prompt),
                "dash": "solid" if prompt == answer else "dot",
            }
            add_band_line(
                figure, rows["layer"], rows["logit"], band, name=f"{prompt} prompt, {answer} answer", **look
            )
        if onset is not None:
            if not isinstance(onset, OnsetResult) or onset.n_layers != self.logits.shape[-1] - 1:
                raise InputError("onset must be a result of find_onset on the same model.")
            add_rate_behind(figure, panel_of(onset, list(onset.curves)), measure_name(onset))
        return styled(figure, self._title(), xaxis_title="layer", yaxis_title="logit", legend_x=1.05)

    def _title(self) -> str:
        return f"Logit lens: {describe_run(len(self.logits), self.settings, self.provenance.model)}"


def logit_lens(
    model: Model,
    dataset: ContrastPair | Iterable[ContrastPair],
    *,
    scoring: Scoring | None = "argmax",
    max_pairs: int | None = None,
    steer: Steering | None = None,
    align: Align | None = None,
    chat: bool | None = None,
    seed: int = 0,
    fast: bool = True,
    memory_mb: float | None = None,
    progress: bool = True,
) -> LogitLens:
    """Put the last token's residual at each layer through the model's final norm and unembedding.

    Args:
        model: The model to read.
        dataset: One contrast pair or many.
        scoring: Which pairs are usable, as in `find_onset`. None keeps wrongly answered ones too.
        max_pairs: Stop once this many pairs are usable. None screens them all.
        steer: A steering method to apply in every run, screening included.
        align: "pad" keeps pairs whose instructions differ in length, as in `find_onset`.
        chat: Whether to use the chat template. None uses it if there is one.
        seed: For the bootstrap.
        fast: False runs the plain hook loop. So does a model on which the fast path can't be exact, with a warning.
        memory_mb: Working MiB to aim for, above the weights. None is 512, or a third of what a GPU has free.
        progress: Whether to show a progress bar once the run has taken two seconds.

    Returns:
        Both answers' logits by layer, for both prompts.

    Raises:
        InputError: An option or a pair is malformed.
        ModelError: The model is unsupported, memory runs out, or its logits are not finite.

    Examples:
        >>> il.logit_lens(model, dataset).plot(il.find_onset(model, dataset))
    """
    dataset = [dataset] if isinstance(dataset, ContrastPair) else dataset
    with running(model, fast=fast, memory_mb=memory_mb) as engine:
        experiment = Experiment(
            engine,
            dataset,
            LAST,
            scoring,
            "source_to_base",
            max_pairs,
            None,
            steer,
            align,
            chat,
            seed,
            progress,
        )
        found = experiment.run(
            lambda patcher: torch.stack([_read(patcher, side) for side in (0, 1)], dim=1),
            (2, 2, engine.model.n_layers + 1),
            is_scaled=False,
        )
    return LogitLens(
        found.values,
        found.indices,
        found.drops,
        experiment.settings(),
        engine.path,
        engine.model.provenance(),
    )


def _read(patcher: Patcher, side: int) -> Float[Tensor, "pair answer layer"]:
    """Each variant puts one layer's residual in place of the last block's output."""
    runs, kept, last = patcher.runs, patcher.activations(side, "resid_pre"), patcher.engine.model.n_layers - 1

    def put(layer: int, resid: Activation, place: Place) -> Activation:
        return kept.at("resid_pre", layer, place, resid)

    edits = [Edits.at("resid_post", [last], partial(put, layer)) for layer in range(last + 1)]
    reruns, found = [Rerun(at, side, start) for at, start in patcher.starts.items()], {}
    for row, logits in runs.branch(reruns, [Variant(last, runs.edits + one) for one in edits]):
        at = reruns[row].group
        every = torch.cat([logits[:, -1], runs.logits[at][side, -1:]])
        found[at] = torch.stack([best_logit(every, label.tokens) for label in patcher.pairs[at].labels])
    return torch.stack([found[at] for at in patcher.starts])

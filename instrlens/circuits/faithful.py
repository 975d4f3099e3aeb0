"""`faithfulness`: how much of the effect a few heads give when they are patched together."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from plotly.graph_objects import Figure
from torch import Tensor

from instrlens.circuits.experiment import LAST, SOURCE, Experiment, Metric, Patcher
from instrlens.circuits.scaling import describe_run, describe_scale, describe_span, scaled, scaled_interval
from instrlens.circuits.sites import checked_heads
from instrlens.datasets import ContrastPair
from instrlens.engine import Edits, Model
from instrlens.engine.edits import Steering
from instrlens.engine.running import running
from instrlens.engine.walk import Variant
from instrlens.errors import InputError, check_count
from instrlens.onset.pairs import Drop, SpanRule
from instrlens.onset.plan import Align, Direction, Scoring
from instrlens.onset.result import describe_pairs
from instrlens.results import Provenance, Result
from instrlens.results.style import add_band_line, plain, styled


@dataclass(frozen=True, eq=False, repr=False)
class Faithfulness(Result):
    """The effect of the first k of some heads, beside that of k random ones.

    Attributes:
        heads: The `(layer, head)` pairs, in the order given.
        counts: Each k.
        patched: The metric with the first k heads patched.
        random: The same for each draw of k heads from all of the model's.
        clean: The metric of each base, and of its source.
        pair_indices: Each usable pair's place in the dataset.
        drops: Each pair that was left out, with the model's answer or the token diff.
        settings: The options of the run, as plain values.
        path: "fast", or "plain" if the plain hook loop computed it.
        provenance: The model and the library versions behind it.

    Examples:
        >>> curve = il.faithfulness(model, dataset, [(9, 6), (10, 0), (8, 3)])
        >>> curve.to_frame()[["k", "effect", "random"]]
    """

    format: ClassVar[str] = "instrlens.faithfulness"

    heads: list[tuple[int, int]]
    counts: list[int]
    patched: Float[np.ndarray, "pair count"]
    random: Float[np.ndarray, "pair draw count"]
    clean: Float[np.ndarray, "pair 2"]
    pair_indices: Int[np.ndarray, " pair"]
    drops: list[Drop]
    settings: dict[str, Any]
    path: str
    provenance: Provenance

    def to_frame(self) -> pd.DataFrame:
        """A row for each k. The effect has a 95% interval over pairs, and the random one its range over draws."""
        (low, high), chance = (
            scaled_interval(self.patched, self.clean, self.settings["seed"]),
            scaled(self.random, self.clean),
        )
        return pd.DataFrame(
            {"k": self.counts, "effect": scaled(self.patched, self.clean), "low": low, "high": high}
            | {
                "random": chance.mean(axis=0),
                "random_min": chance.min(axis=0),
                "random_max": chance.max(axis=0),
            }
        )

    def _finding(self) -> str:
        table = self.to_frame().to_string(index=False, float_format="{:.3f}".format, na_rep="-")
        pairs = describe_pairs(len(self.clean), self.drops, self.settings["scoring"], fewest=1)
        return "\n".join([self._title(), *describe_scale(self.clean, self.settings), table, *pairs])

    def plot(self) -> Figure:
        """Both effects against k."""
        figure, frame = Figure(), self.to_frame()
        band = (frame["low"], frame["high"]) if len(self.clean) > 1 else None
        add_band_line(figure, frame["k"], frame["effect"], band, name="the first k (95% interval)", index=0)
        spread = frame["random_min"], frame["random_max"]
        add_band_line(
            figure, frame["k"], frame["random"], spread, name="k at random (range)", index=6, dash="dot"
        )
        xaxis = {"title": "k", "type": "log", "tickvals": self.counts}
        title, _, subtitle = self._title().partition("\n")
        return styled(figure, title, xaxis=xaxis, yaxis_title="effect", title_subtitle_text=plain(subtitle))

    def _title(self) -> str:
        run = describe_run(len(self.clean), self.settings, self.provenance.model)
        return f"Heads patched together at {describe_span(self.settings)}\n{run}"


def faithfulness(
    model: Model,
    dataset: ContrastPair | Iterable[ContrastPair],
    heads: Sequence[tuple[int, int]],
    *,
    span: SpanRule = LAST,
    draws: int = 8,
    metric: Metric | None = None,
    scoring: Scoring | None = "argmax",
    direction: Direction = "source_to_base",
    max_pairs: int | None = None,
    steer: Steering | None = None,
    align: Align | None = None,
    chat: bool | None = None,
    seed: int = 0,
    fast: bool = True,
    memory_mb: float | None = None,
    progress: bool = True,
) -> Faithfulness:
    """Patch the first 1, 2, 4, … and all of some heads together, and as many random ones.

    Args:
        model: The model to patch.
        dataset: One contrast pair or many. Pairs that chose the heads flatter them, so use others.
        heads: `(layer, head)` pairs, the most important first.
        span: Where to patch, as in `patch_sites`. Give the span that chose the heads.
        draws: How many random sets of heads to try.
        metric: As in `patch_sites`.
        scoring: Which pairs are usable, as in `find_onset`. None keeps wrongly answered ones too.
        direction: "base_to_source" swaps the two prompts' roles, so 0 is then the source and 1 the base.
        max_pairs: Stop once this many pairs are usable. None screens them all.
        steer: A steering method to apply in every run, screening included.
        align: "pad" keeps pairs whose instructions differ in length, as in `find_onset`.
        chat: Whether to use the chat template. None uses it if there is one.
        seed: For the random heads and the bootstrap.
        fast: False runs the plain hook loop. So does a model on which the fast path can't be exact, with a warning.
        memory_mb: Working MiB to aim for, above the weights. None is 512, or a third of what a GPU has free.
        progress: Whether to show a progress bar once the run has taken two seconds.

    Returns:
        The curve, scaled so that the base is 0 and the source 1.

    Raises:
        InputError: An option or a pair is malformed, or `heads` is empty, repeats a head or names a missing one.
        ModelError: The model is unsupported, memory runs out, or its logits are not finite.

    Examples:
        >>> il.faithfulness(model, il.datasets.key_value(seed=1), sites.top(16)).plot()
    """
    check_count("draws", draws)
    dataset = [dataset] if isinstance(dataset, ContrastPair) else dataset
    with running(model, fast=fast, memory_mb=memory_mb) as engine:
        ranked = checked_heads(engine.model, heads)
        if not ranked or len(set(ranked)) < len(ranked):
            raise InputError("heads must name at least one head, and each only once.")
        experiment = Experiment(
            engine, dataset, span, scoring, direction, max_pairs, metric, steer, align, chat, seed, progress
        )
        rng, every = random.Random(int(seed)), list(np.ndindex(engine.model.n_layers, engine.model.n_heads))
        orders: list[Any] = [ranked, *(rng.sample(every, len(every)) for _ in range(draws))]
        counts = sorted({*(2**power for power in range(len(ranked).bit_length())), len(ranked)})

        def measure(patcher: Patcher) -> Float[Tensor, "pair set"]:
            source = patcher.activations(SOURCE, "head")

            def variant(chosen: Sequence[tuple[int, int]]) -> Variant:
                by_layer = {layer: [head for at, head in chosen if at == layer] for layer, _ in chosen}
                edits = (
                    source.transplant("head", layer, patcher.spans, some) for layer, some in by_layer.items()
                )
                return Variant(min(by_layer), sum(edits, Edits()))

            return patcher.patched([variant(order[:count]) for order in orders for count in counts])

        found = experiment.run(measure, (len(orders), len(counts)))
    return Faithfulness(
        heads=ranked,
        counts=counts,
        patched=found.values[:, 0],
        random=found.values[:, 1:],
        clean=found.clean,
        pair_indices=found.indices,
        drops=found.drops,
        settings=experiment.settings(),
        path=engine.path,
        provenance=engine.model.provenance(),
    )

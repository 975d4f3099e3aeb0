"""`faithfulness`: how much of the effect a few heads give when they are patched together.

1. Take the first 1, 2, 4, … of the heads from the source's run at once, and as many random heads.
2. Measure how far the answer moves, on the scale of `patch_sites`.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from plotly.graph_objects import Figure
from typing_extensions import Unpack

from instrlens.analyses.base import table_text, tidy_table
from instrlens.analyses.figures import Line, curve_figure
from instrlens.analyses.scaling import ScaledEffects, scale_metric, scale_record, scaled
from instrlens.analyses.sites import checked_heads
from instrlens.engine import Model, adapter_of
from instrlens.errors import InputError, check_count
from instrlens.experiment import (
    LAST,
    Align,
    Direction,
    Measurements,
    Options,
    PairFunction,
    Pairs,
    Scoring,
    Span,
    Transplant,
    run,
)
from instrlens.keywords import takes_keywords_of
from instrlens.stats import Estimate


@dataclass(frozen=True, eq=False, repr=False)
class Faithfulness(ScaledEffects):
    """The effect of the first k of some heads, beside that of k random ones.

    Attributes:
        heads: The `(layer, head)` pairs, in the order given.
        counts: Each k.
        patched: The metric with the first k heads patched.
        random: The same for each draw of k heads from all of the model's.

    Examples:
        >>> curve = il.faithfulness(model, dataset, [(9, 6), (10, 0), (8, 3)])
        >>> curve.to_frame()[["k", "effect", "random"]]
    """

    format = "instrlens.faithfulness"
    format_version = 2

    heads: list[tuple[int, int]]
    counts: list[int]
    patched: Float[np.ndarray, "pair count"]
    random: Float[np.ndarray, "pair draw count"]

    def _chance(self) -> Estimate:
        """The mean effect of the random draws, and their range."""
        draws = scaled(self.random, self.clean)
        return Estimate(draws.mean(axis=0), draws.min(axis=0), draws.max(axis=0))

    def to_frame(self) -> pd.DataFrame:
        """A row for each k. The effect has a 95% interval over pairs, and the random one its range over draws."""
        effect, low, high = self._estimate(self.patched)
        mean, least, most = self._chance()
        frame = tidy_table({"k": self.counts}, effect=effect, low=low, high=high)
        return frame.assign(random=mean, random_min=least, random_max=most)

    def _finding(self) -> str:
        lines = [self._title(), self._describe_source(), *self._describe_scale(), table_text(self.to_frame())]
        return "\n".join(lines + self._describe_pairs())

    def plot(self) -> Figure:
        """Both effects against k."""
        look = {"index": 6, "band_name": "range of the random draws", "dash": "dot"}
        lines = [
            Line("the first k", self._estimate(self.patched), x=self.counts),
            Line("k at random", self._chance(), look, self.counts),
        ]
        figure = curve_figure(lines, ("heads", "effect"), self._count, self._title(), self._describe_source())
        return figure.update_xaxes(title="k", type="log", tickvals=self.counts)

    def _title(self) -> str:
        return f"Heads patched together at {self._describe_span()}"


@takes_keywords_of(Options)
def faithfulness(
    model: Model,
    dataset: Pairs,
    heads: Sequence[tuple[int, int]],
    *,
    span: Span = LAST,
    draws: int = 8,
    metric: PairFunction | None = None,
    scoring: Scoring | None = "argmax",
    direction: Direction = "source_to_base",
    align: Align | None = None,
    **options: Unpack[Options],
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
        align: "end" or "pad" keeps pairs whose instructions differ in length, as in `find_onset`.
        **options: The keywords that all analyses share, such as `max_pairs`, `steer` and `check`.

    Returns:
        The curve, scaled so that the base is 0 and the source 1.

    Raises:
        InputError: An option or a pair is malformed, or `heads` is empty, repeats a head or names a missing one.
        ModelError: The model is unsupported, memory runs out, or its logits are not finite.
        Interrupted: On Ctrl-C. It is a `KeyboardInterrupt` that holds the result so far. So does any error.

    Examples:
        >>> il.faithfulness(model, il.datasets.key_value(seed=1), sites.top(16)).plot()
    """
    check_count("draws", draws)
    check_count("seed", seed := options.get("seed", 0), minimum=0)
    adapter = adapter_of(model)
    ranked = checked_heads(adapter, heads)
    if not ranked or len(set(ranked)) < len(ranked):
        raise InputError("heads must name at least one head, and each only once.")
    rng = random.Random(int(seed))
    every = list(product(adapter.attention_layers, range(adapter.n_heads)))
    orders = [ranked, *(rng.sample(every, len(every)) for _ in range(draws))]
    counts = sorted({*(2**power for power in range(len(ranked).bit_length())), len(ranked)})

    def read(found: Measurements) -> Faithfulness:
        values = found.values(len(orders), len(counts))
        return Faithfulness(ranked, counts, values[:, 0], values[:, 1:], **scale_record(found, span, metric))

    together = [Transplant(span, "head", order[:count]) for order in orders for count in counts]
    pairing: dict[str, Any] = {"scoring": scoring, "direction": direction, "align": align}
    return run(model, dataset, together, scale_metric(metric), read=read, **pairing, **options)

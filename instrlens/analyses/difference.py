"""`compare_onsets`: whether two onsets differ.

1. Keep the pairs that both results hold, if those are enough for an onset.
2. Resample the pairs of both results: those that they share together, and each one's others apart.
3. Fit both steps to each resample, and take their difference. A step among unmeasured layers may lie at any of them.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure

from instrlens.analyses.curves import OnsetCurve, panel_of
from instrlens.analyses.fairness import (
    WhichPairs,
    describe_fairness,
    model_labels,
    on_pairs,
    own_count,
    rows_by_key,
    shared_keys,
)
from instrlens.analyses.figures import Panel, add_falls, shared_kinds
from instrlens.analyses.knockout import KnockoutResult
from instrlens.analyses.onset_result import OnsetResult
from instrlens.errors import InputError, check_count
from instrlens.results import Result, colour, plain
from instrlens.stats import Estimate, resample, resampled_bounds, whole_interval


@dataclass(frozen=True, eq=False, repr=False)
class OnsetDifference(Result):
    """Whether two onsets differ, and by how much.

    Attributes:
        difference: The second onset minus the first, in layers. None when `reason` says why there is none to give.
        interval: Its 95% bootstrap interval over pairs.
        reason: Which result has no onset, and why. None if both have one.
        n_shared: The pairs that were usable in both results, and so were resampled together.
        first: The result whose onset is subtracted, on the pairs that were compared.
        second: The other result.
        seed: The seed of the bootstrap.

    Examples:
        >>> shift = il.compare_onsets(result, il.find_onset(model, dataset, method="knockout"))
        >>> shift.difference, shift.interval
    """

    format = "instrlens.onset_difference"
    format_version = 3

    difference: int | None
    interval: tuple[int, int] | None
    reason: str | None
    n_shared: int
    first: OnsetResult | KnockoutResult
    second: OnsetResult | KnockoutResult
    seed: int

    def _named(self) -> dict[str, OnsetCurve]:
        """The two results, each by what sets it apart."""
        models = model_labels([self.first, self.second])
        facts = [(models[0], *_facts(self.first)), (models[1], *_facts(self.second))]
        apart = [at for at, (one, other) in enumerate(zip(*facts, strict=True)) if one != other]
        names = [", ".join(fact[at] for at in apart) for fact in facts] if apart else ["first", "second"]
        return dict(zip(names, (self.first, self.second), strict=True))

    def _finding(self) -> str:
        lines = [
            f"{name}: {panel_of(result).caption}, {result.n_pairs} pairs"
            for name, result in self._named().items()
        ]
        return "\n".join([*lines, self._verdict(), *describe_fairness(self._named())])

    def _verdict(self) -> str:
        if self.difference is None or self.interval is None:
            return f"No difference can be given: {self.reason}."
        low, high = self.interval
        pairing = (
            f"paired on {self.n_shared} shared pairs" if self.n_shared else "unpaired, as no pair is shared"
        )
        return f"Difference: {self.difference:+d} layers (95% interval {low:+d} to {high:+d}; {pairing})"

    def to_frame(self) -> pd.DataFrame:
        """A row for each onset, and one for their difference. `n_own` counts all pairs that its model could use."""
        rows: list[tuple[object, ...]] = []
        for name, result in self._named().items():
            low, high = result.interval or (None, None)
            rows.append((name, result.layer, low, high, result.n_pairs, own_count(result)))
        rows.append(("difference", self.difference, *(self.interval or (None, None)), self.n_shared, None))
        frame = pd.DataFrame(rows, columns=["result", "layer", "low", "high", "n_pairs", "n_own"])
        return frame.astype({"n_own": "Int64"})

    def plot(self) -> Figure:
        """Both curves, each with its onset."""
        panels = {name: panel_of(result) for name, result in self._named().items()}
        quantities = [self.first.quantity, self.second.quantity]
        is_rate = any(panel.is_rate for panel in panels.values())
        lines = {}
        for at, (name, panel) in enumerate(panels.items()):
            line = panel.first
            if is_rate and not panel.is_rate:  # To share the axis of a rate, a loss is scaled by its largest.
                line = Estimate(*np.array(line) / (np.abs(line.value).max() or 1))
                quantities[at] = "relative loss"
            lines[f"{name}: {panel.caption}" if panel.needs_caption else name] = line
        both = Panel(
            lines,
            max(panel.n for panel in panels.values()),
            kinds=shared_kinds(panels.values()),
            is_rate=all(panel.is_rate for panel in panels.values()),
        )
        title = "No difference can be given" if self.difference is None else self._verdict()
        notes = " ".join(describe_fairness(self._named(), brief=True))
        figure = both.figure(" or ".join(dict.fromkeys(quantities)), title, notes)
        for index, (name, panel) in enumerate(panels.items()):
            add_falls(figure, panel.falls, tint=colour(index), what=f"onset of {plain(name)}")
        return figure


def _facts(result: OnsetResult | KnockoutResult) -> tuple[str, ...]:
    given = result.settings
    if isinstance(result, KnockoutResult):
        how = f"knockout of {result.span}", result.measure
    else:
        how = given["method"], given["scoring"]
    chat = "chat template" if given.get("chat") else "no chat template"
    steering = given.get("steer") or "unsteered"
    return result._data_name() or "custom", *how, steering, chat, result.provenance.dtype


def compare_onsets(
    first: OnsetResult | KnockoutResult,
    second: OnsetResult | KnockoutResult,
    *,
    pairs: WhichPairs = "shared",
    seed: int = 0,
) -> OnsetDifference:
    """Subtract the first onset from the second, with a bootstrap interval that is paired on the pairs they share.

    Args:
        first: A result of `find_onset` or `knockout_sweep`. If it skips layers, the interval allows for that.
        second: Another such result, from a model with as many layers.
        pairs: "shared" fits both onsets on the pairs that both hold, if there are at least five. "own" leaves
            each on its own pairs.
        seed: For the bootstrap.

    Returns:
        The difference in layers and its 95% interval. If either result has no onset, `reason` says so. The summary
        names what differs beside the weights.

    Raises:
        InputError: A result is of another kind, the depths differ, or an option is malformed.

    Examples:
        >>> steered = il.find_onset(model, dataset, steer=il.InstABoost(2.0))
        >>> il.compare_onsets(il.find_onset(model, dataset), steered)
    """
    if not isinstance(first, OnsetCurve) or not isinstance(second, OnsetCurve):
        raise InputError("compare_onsets takes two results of find_onset or knockout_sweep.")
    if first.n_layers != second.n_layers:
        raise InputError(
            f"The models have {first.n_layers} and {second.n_layers} layers, so their layer numbers don't "
            "correspond. Compare each result's relative_depth, or draw both with il.plot_overlay."
        )
    check_count("seed", seed, minimum=0)
    first, second = on_pairs({"first": first, "second": second}, pairs).values()
    shared = shared_keys([first, second])
    for which, result in (("first", first), ("second", second)):
        if result.layer is None or result.interval is None:
            lacks = f"no onset ({result.reason})" if result.layer is None else "too few pairs for an interval"
            reason = f"the {which} result has {lacks}"
            return OnsetDifference(None, None, reason, len(shared), first, second, seed)
    assert first.layer is not None and second.layer is not None
    # The shared pairs are drawn once for both results, and each result's other pairs on their own.
    bounds = []
    for side, result in enumerate((first, second)):
        rows = rows_by_key(result)
        together = [rows[key] for key in shared]
        apart = np.delete(np.arange(len(result.by_pair)), together).tolist()
        strata = [(together, 3 * seed), (apart, 3 * seed + 1 + side)]
        draws = [np.array(some)[resample(len(some), seed=stream)] for some, stream in strata if some]
        bounds.append(resampled_bounds(result.by_pair, np.concatenate(draws, axis=1)))
    (first_start, first_end), (second_start, second_end) = bounds
    difference = second.layer - first.layer
    low, _ = whole_interval(second_start - first_end, difference)
    _, high = whole_interval(second_end - first_start, difference)
    return OnsetDifference(difference, (low, high), None, len(shared), first, second, seed)

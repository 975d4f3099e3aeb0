"""What `task_vectors` returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from plotly.graph_objects import Figure

from instrlens.analyses.base import ExperimentResult, table_text, tidy_table
from instrlens.analyses.curves import panel_of
from instrlens.analyses.figures import RATE_RANGE, Line, add_falls
from instrlens.analyses.onset_result import OnsetResult
from instrlens.errors import InputError, check_choice, check_count
from instrlens.experiment import BASE, NEITHER, SOURCE
from instrlens.results import named
from instrlens.stats import MIN_PAIRS, Estimate, estimate_rate, rate_over_chats, resample, whole_interval
from instrlens.steering import TaskVector

# Each outcome's place among a crossed pair's answers. The pair's own source has the partner's task on its content.
OUTCOMES = {"base": BASE, "task": SOURCE, "answer": 2, "neither": NEITHER}
ADDED = ("nothing", "task vector", "random vector")
ENOUGH = 0.9  # Of the whole patch's rate.


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TaskVectors(ExperimentResult):
    """What a base replies when its last token is patched from a prompt with the other instruction and other content.

    Pairs with one content go together, so the intervals of the rates and the window take the content as their unit.

    Attributes:
        window: The first and last of the longest run of layers at which most pairs do the patch's task on their own
            content. None when `reason` says why there is none.
        window_interval: The 95% bootstrap interval of its first layer, and of its last.
        window_support: The share of bootstrap resamples that have a window.
        reason: Why there is no window. None if there is one.
        onset: The keyword's flips and onset, as `find_onset` gives them.
        outcomes: What each run gave: 0 is the base's answer, 1 the task, 2 the partner's answer and -1 neither.
        partners: For each pair, the index of the pair that it was patched from, and "base" or "source".
        contents: For each pair, the number of its content.
        steered_contents: The same for each row of `steered`.
        instructions: The instructions that have a vector.
        vectors: The last token's mean residual under each, less that under its pairs' other instructions.
        layer: Where the two tests were made, if they were.
        steered: Whether each pair, with no instruction, does its source's task when each of `ADDED` is added.
        ranks: How many directions were patched at a time: the powers of two, and all that there are.
        projected: Whether each pair does the task under so many directions, and under as many random ones.

    Examples:
        >>> result = il.task_vectors(model, pairs)
        >>> result.window, result.rates["task"].value, result.dimensions
    """

    format = "instrlens.task_vectors"
    format_version = 1

    window: tuple[int, int] | None
    window_interval: tuple[tuple[int, int], tuple[int, int]] | None
    window_support: float
    reason: str | None
    onset: OnsetResult
    outcomes: Int[np.ndarray, "pair layer"]
    partners: list[tuple[int, str]]
    instructions: list[str]
    vectors: Float[np.ndarray, "instruction layer d_model"]
    contents: list[int] = field(default_factory=list)
    steered_contents: list[int] = field(default_factory=list)
    layer: int | None = None
    steered: Bool[np.ndarray, "pair added"] = field(default_factory=lambda: np.empty((0, len(ADDED)), bool))
    ranks: list[int] = field(default_factory=list)
    projected: Bool[np.ndarray, "pair rank 2"] = field(default_factory=lambda: np.empty((0, 0, 2), bool))

    @property
    def rates(self) -> dict[str, Estimate]:
        """The rates of "base", "task", "answer" and "neither" by layer, each with its 95% interval."""
        return {name: _rate(self.outcomes == place, self.contents) for name, place in OUTCOMES.items()}

    @property
    def dimensions(self) -> int | None:
        """The first of `ranks` that moves the task at 90% of the whole patch's rate. None if none does."""
        if self.layer is None or not (whole := self.rates["task"].value[self.layer]):
            return None
        rates = estimate_rate(self.projected).value[:, 0]
        enough = (rank for rank, rate in zip(self.ranks, rates, strict=True) if rate >= ENOUGH * whole)
        return next(enough, None)

    def method(self, layer: int, instruction: str | None = None) -> TaskVector:
        """Make a steering method of an instruction's mean vector.

        Args:
            layer: Where it was read, and where it is added to the prompt's last token. Choose one in the `window`.
            instruction: One of `instructions`. By default it is that of the source of the dataset's first pair.

        Returns:
            A method for `steer=`, which needs no instruction in the prompt.

        Raises:
            InputError: No pair was crossed, or there is no such layer or instruction.

        Examples:
            >>> il.generate(model, "Peru:", steer=result.method(result.window[0], "capital"))
        """
        if not self.instructions:
            raise InputError("No pair was crossed, so there is no vector. Read the result's summary.")
        instruction = self.settings["instruction"] if instruction is None else instruction
        check_choice("instruction", instruction, self.instructions)
        check_count("layer", layer, minimum=0)
        if layer >= self.onset.n_layers:
            raise InputError(f"There is no layer {layer}. They run from 0 to {self.onset.n_layers - 1}.")
        vector = torch.tensor(self.vectors[self.instructions.index(instruction), layer])
        return TaskVector(vector, layer=int(layer), model=self.provenance.model)

    def to_frame(self) -> pd.DataFrame:
        """A row for each outcome and layer: its rate and that rate's interval."""
        rate, low, high = np.stack(list(self.rates.values()), axis=1)
        axes: dict[str, Any] = {"outcome": list(OUTCOMES), "layer": range(self.onset.n_layers)}
        return tidy_table(axes, rate=rate, low=low, high=high, n_pairs=self.n_pairs)

    def held_out(self) -> pd.DataFrame:
        """How often a prompt with no instruction does the task: alone, with the task vector, and with a random one."""
        rate, low, high = _rate(self.steered, self.steered_contents)
        return tidy_table({"added": ADDED}, rate=rate, low=low, high=high, n_pairs=len(self.steered))

    def by_rank(self) -> pd.DataFrame:
        """How often the task moves when only so many directions are patched, beside as many random ones."""
        rate, low, high = _rate(self.projected, self.contents)
        kinds = ["given" if self.settings["own_directions"] else "leading", "random"]
        axes: dict[str, Any] = {"rank": self.ranks, "directions": kinds}
        return tidy_table(axes, rate=rate, low=low, high=high, n_pairs=len(self.projected))

    @property
    def _caption(self) -> str:
        if self.window is None:
            return "no window"
        first, last = self.window
        return f"the task alone moves at {f'layer {first}' if first == last else f'layers {first} to {last}'}"

    def _finding(self) -> str:
        lines = [f"Task vectors of {self._describe_source()}", *self._describe_window()]
        lines.append(f"The keyword's flips: {panel_of(self.onset).caption}")
        if len(self.steered):
            lines.append(
                f"On held-out content with no instruction, at layer {self.layer}, the task is done with:"
            )
            lines.append(table_text(self.held_out()))
        if self.ranks:
            enough = self.dimensions or f"none of these, up to {self.ranks[-1]}"
            lines.append(
                f"Directions at layer {self.layer} that give {ENOUGH:.0%} of the whole patch's rate: {enough}"
            )
            rates = self.by_rank().pivot(index="rank", columns="directions", values="rate")
            lines.append(table_text(rates.reset_index()))
        elif self.layer is not None:
            lines.append("No directions were tested: there are too few contents to fit them on others.")
        if 0 < len(set(self.contents)) < self.n_pairs:
            lines.append(
                f"The pairs have {len(set(self.contents))} contents. All intervals but the keyword's allow for that."
            )
        return "\n".join(lines + self._describe_pairs(MIN_PAIRS))

    def _describe_window(self) -> list[str]:
        if self.window is None or self.window_interval is None:
            return [f"No window: {self.reason}."]
        rates = self.rates["task"].value[self.window[0] : self.window[1] + 1]
        first, last = map(list, self.window_interval)
        shares = " to ".join(dict.fromkeys(f"{rate:.0%}" for rate in (rates.min(), rates.max())))
        lines = [
            f"Window: {self._caption}, in {shares} of pairs (95% intervals: first layer {first}, last {last})"
        ]
        if self.window_support < 0.95:
            lines.append(
                f"It is unsure: only {self.window_support:.0%} of resamples have one. Measure more pairs."
            )
        return lines

    def plot(self) -> Figure:
        """The keyword's flips, the task and the answer over the same layers, with the onset and the window."""
        rates = self.rates
        onset = panel_of(self.onset)
        lines = [
            Line("keyword: flips", onset.first, {"count": onset.basis}),
            Line("last token: the task moves", rates["task"]),
            Line("last token: the answer moves", rates["answer"]),
            Line("last token: neither", Estimate.exact(rates["neither"].value), {"index": 6, "dash": "dot"}),
        ]
        title = f"{onset.caption}; {self._caption}".capitalize()
        figure = self._curve_figure(lines, "share of pairs", title, self._describe_source())
        add_falls(figure, onset.falls)
        if self.window is not None:
            look = named(figure, "window", fillcolor="rgba(120,120,120,0.15)", line_width=0)
            figure.add_vrect(self.window[0] - 0.5, self.window[1] + 0.5, **look)
        return figure.update_yaxes(range=RATE_RANGE)


def _by_content(
    passed: Bool[np.ndarray, "pair ..."], contents: Sequence[int]
) -> tuple[Int[np.ndarray, "content ..."], Int[np.ndarray, " content"]]:
    """Each content's passes, and its number of pairs. Where no contents were saved, each pair has its own."""
    _, rows, sizes = np.unique(contents or range(len(passed)), return_inverse=True, return_counts=True)
    passes = np.zeros((len(sizes), *passed.shape[1:]), dtype=np.int64)
    np.add.at(passes, rows, passed)
    return passes, sizes


def _rate(passed: Bool[np.ndarray, "pair ..."], contents: Sequence[int]) -> Estimate:
    """The share of pairs that passed. For its interval, a content counts as a chat does, and a pair as a turn."""
    passes, sizes = _by_content(passed, contents)
    found = np.empty((*passed.shape[1:], 3))
    for at in np.ndindex(passed.shape[1:]):
        found[at] = rate_over_chats(np.column_stack([passes[(..., *at)], sizes]))
    return Estimate(*np.moveaxis(found, -1, 0))


def find_window(
    outcomes: Int[np.ndarray, "pair layer"], contents: Sequence[int], *, seed: int
) -> dict[str, Any]:
    """The fields of `TaskVectors` that say where the task alone moves."""
    none = {"window": None, "window_interval": None, "window_support": 0.0}
    moves, sizes = _by_content(outcomes == OUTCOMES["task"], contents)
    if len(sizes) < MIN_PAIRS:
        needed = f"{len(sizes)}; at least {MIN_PAIRS} are needed"
        return none | {"reason": f"too few crossed pairs with different content ({needed})"}
    rate = moves.sum(axis=0) / sizes.sum()
    window = _longest_majority(rate)
    if window is None:
        peak = f"at most {rate.max():.0%} of pairs, at layer {rate.argmax()}"
        return none | {"reason": f"the task alone moves in {peak if rate.any() else 'no pair at any layer'}"}
    draws = resample(len(moves), seed=seed)
    rates = (moves[rows].sum(axis=0) / sizes[rows].sum() for rows in draws)
    ends = np.array([found for one in rates if (found := _longest_majority(one))])
    interval = tuple(whole_interval(drawn, end) for drawn, end in zip(ends.T, window, strict=True))
    support = len(ends) / len(draws)
    return {"window": window, "window_interval": interval, "window_support": support, "reason": None}


def _longest_majority(rate: Float[np.ndarray, " layer"]) -> tuple[int, int] | None:
    """The first and last layers of the longest run in which a rate is above one half."""
    runs = groupby(range(len(rate)), lambda at: rate[at] > 0.5)
    longest = max((list(layers) for is_most, layers in runs if is_most), key=len, default=None)
    return None if longest is None else (longest[0], longest[-1])

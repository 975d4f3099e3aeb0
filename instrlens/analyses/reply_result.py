"""What `knockout_over_reply` returns."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from plotly.graph_objects import Figure
from plotly.subplots import make_subplots

from instrlens.analyses.base import ExperimentResult, table_text, tidy_table
from instrlens.analyses.curves import OnsetCurve
from instrlens.analyses.figures import RATE_RANGE, Line, add_falls, add_lines
from instrlens.errors import InputError
from instrlens.results import map_figure, stateful, styled, text_table, wrapped
from instrlens.scoring import CUT_OFF, PASSES
from instrlens.stats import Estimate, estimate_mean, wilson

SHOWN_PLACES = 12
PROMPT = "(the rest of the prompt)"
CHANGE = "change in nats"
NEEDS = (
    "never",
    "only in the prompt",
    "into the reply, but not in the final answer",
    "in the final answer",
    "not known, since a rewritten reply was cut off",
)


@dataclass(frozen=True, eq=False)
class HiddenReply:
    """One prompt's reply, with the span hidden from each place on. Place 0 is in the prompt, and k is sentence k.

    Attributes:
        sentences: The reply, parted at its places. With `every`, one part may hold several sentences.
        starts: How many of its tokens come before each part.
        answer_place: The place at which the final answer begins.
        clean: That answer's log-probability with nothing hidden.
        change: Its change with the span hidden from a place on, and from one of the result's `layers` upward.
        rewritten: Under a check, the whole reply as it is written with the span hidden from each place on.
        verdicts: The verdict on each of those.
        places: The place of each row of `change`, and of each verdict.
        is_unfinished: `max_new_tokens` ended the reply, so its final answer may be a fragment.

    Examples:
        >>> il.knockout_over_reply(model, prompt).replies[0].sentences
    """

    sentences: list[str]
    starts: list[int]
    answer_place: int
    clean: float
    change: Float[np.ndarray, "place layer"]
    rewritten: list[str]
    verdicts: list[str]
    places: list[int] = field(default_factory=list)
    is_unfinished: bool = False

    def __post_init__(self) -> None:
        if not self.places:
            object.__setattr__(self, "places", list(range(len(self.change))))

    @property
    def _answer_row(self) -> int:
        return self.places.index(self.answer_place)

    @property
    def needed_until(self) -> int | None:
        """The last measured place from which hiding the span makes the reply no pass, other than by being cut off.

        It is None if there is none, or no check.
        """
        failed = [row for row, verdict in enumerate(self.verdicts) if verdict not in (PASSES, CUT_OFF)]
        return self.places[failed[-1]] if failed else None

    @property
    def _need(self) -> str:
        """How far the span is needed, as one of `NEEDS`."""
        last = self.needed_until
        if CUT_OFF in self.verdicts[0 if last is None else self.places.index(last) :]:
            return NEEDS[-1]
        return NEEDS[0 if last is None else 1 + (last > 0) + (last >= self.answer_place)]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ReplyKnockout(ExperimentResult):
    """What a reply's final answer loses when the span is hidden from each of its sentences onward.

    Means over prompts line the replies up where their final answers begin. The trace, or whatever else comes before
    the answer, is stretched to the longest one, and so is the answer. A reply with nothing before its answer gives
    its place 1 throughout the trace.

    Attributes:
        replies: Each usable prompt's `sentences`, `change`, `verdicts` and `needed_until`.
        layers: The layers from which upward the span was hidden. The first hides it in all.
        n_layers: The model's depth.

    Examples:
        >>> result = il.knockout_over_reply(model, prompts, check=is_french)
        >>> result.change.value[:, 0], result.passes.value, result.replies[0].needed_until
    """

    format = "instrlens.reply_knockout"
    format_version = 1
    _unit: ClassVar[str] = "prompts"

    replies: list[HiddenReply]
    layers: list[int]
    n_layers: int

    @property
    def places(self) -> list[int]:
        """The place of each row of the means: 0, the longest trace's sentences, and then the longest answer's."""
        trace = max(self.replies, key=lambda one: (one._answer_row, one.answer_place))
        answer = max(self.replies, key=lambda one: len(one.places) - one._answer_row)
        shift = trace.answer_place - answer.answer_place
        in_answer = [place + shift for place in answer.places[answer._answer_row :]]
        return trace.places[: trace._answer_row] + in_answer

    def _own_rows(self, reply: HiddenReply) -> list[int]:
        """A reply's row that stands at each of `places`."""
        answer_row = max(one._answer_row for one in self.replies)
        trace = np.linspace(1, max(reply._answer_row - 1, 1), answer_row - 1)
        answer = np.linspace(reply._answer_row, len(reply.places) - 1, len(self.places) - answer_row)
        return [0, *map(round, trace), *map(round, answer)]

    @property
    def _are_stretched(self) -> bool:
        return len({(reply.answer_place, *reply.places) for reply in self.replies}) > 1

    def _count_verdicts(self, verdict: str) -> Int[np.ndarray, " place"]:
        verdicts = [np.array(reply.verdicts)[self._own_rows(reply)] for reply in self.replies]
        return (np.array(verdicts) == verdict).sum(axis=0)

    @property
    def change(self) -> Estimate:
        """The mean change in the final answer's log-probability by place and layer, with its 95% interval."""
        rows = [reply.change[self._own_rows(reply)] for reply in self.replies]
        return estimate_mean(rows, seed=self.settings["seed"])

    @property
    def passes(self) -> Estimate | None:
        """The share of rewritten replies that pass by place, with Wilson's 95% interval. None without a check.

        Those that were cut off have no verdict, and are left out.
        """
        if not self.replies[0].verdicts:
            return None
        passed = self._count_verdicts(PASSES)
        judged = len(self.replies) - self._count_verdicts(CUT_OFF)
        return Estimate(passed / np.where(judged, judged, np.nan), *wilson(passed, judged))

    def to_frame(self) -> pd.DataFrame:
        """A row for each place and layer: the mean change and its interval, and any passes and cut-offs."""
        change, low, high = self.change
        axes: dict[str, Any] = {"place": self.places, "layer": self.layers}
        columns = {"change": change, "low": low, "high": high}
        if (passes := self.passes) is not None:
            is_all = np.arange(len(self.layers)) == 0
            names = ("passes", "passes_low", "passes_high", "n_cut_off")
            for name, values in zip(names, (*passes, self._count_verdicts(CUT_OFF)), strict=True):
                columns[name] = np.where(is_all, values[:, None], np.nan)
        return tidy_table(axes, **columns, n_prompts=self.n_pairs)

    def sentences(self) -> pd.DataFrame:
        """A row for each prompt and place, with the span hidden in all layers: the change, and any rewritten reply."""
        rows = []
        for index, reply in zip(self.pair_indices, self.replies, strict=True):
            sentences = [PROMPT, *reply.sentences]
            for at, (place, sentence) in enumerate(zip(reply.places, sentences, strict=True)):
                row = {"prompt": index, "place": place, "sentence": sentence}
                row |= {"in_answer": place >= reply.answer_place, "change": reply.change[at, 0]}
                if reply.verdicts:
                    row |= {"verdict": reply.verdicts[at], "rewritten": reply.rewritten[at]}
                rows.append(row)
        return pd.DataFrame(rows)

    def _describe_source(self) -> str:
        return super()._describe_source().replace(" pair", " prompt")

    @property
    def _title(self) -> str:
        what = "Knockout of attention alone" if stateful(self.provenance.layer_kinds) else "Knockout"
        return f"{what}: {self.settings['span']} hidden from each sentence on"

    def _finding(self) -> str:
        clean = np.mean([reply.clean for reply in self.replies])
        lines = [self._title, self._describe_source()]
        lines.append(f"With nothing hidden, the final answer's mean log-probability is {clean:.2f}")
        if unfinished := sum(reply.is_unfinished for reply in self.replies):
            lines.append(
                f"max_new_tokens cut {unfinished} of {len(self.replies)} replies short, so what is scored as their "
                "final answer may be a fragment. Raise it, or leave it out."
            )
        if self._are_stretched:
            lines.append(
                f"The replies are lined up at place {self.places[max(one._answer_row for one in self.replies)]}, "
                "where their final answers begin. What comes before and after is stretched separately, to the longest."
            )
        lines.append(
            "Place 0 hides it from the rest of the prompt too, and place k from sentence k on. In all layers:"
        )
        frame = self.to_frame().query(f"layer == {self.layers[0]}").drop(columns=["layer", "n_prompts"])
        shown = np.unique([0, *np.linspace(1, len(frame) - 1, SHOWN_PLACES).round().astype(int)])
        if self.passes is not None:
            frame = frame.astype({"n_cut_off": int})
        lines.append(table_text(frame.iloc[shown].dropna(axis=1, how="all")))
        if self.passes is not None:
            lines.append(self._describe_need())
        if stateful(self.provenance.layer_kinds):
            lines.append(
                "This model's states still carry the span, so a small change doesn't show that it isn't needed."
            )
        return "\n".join(lines + self._describe_unscreened())

    def _describe_need(self) -> str:
        needs = [reply._need for reply in self.replies]
        parts = [f"{need} ({needs.count(need)})" for need in NEEDS if need in needs]
        return f"To pass {self.settings['check']}, the replies need it: {'; '.join(parts)}"

    def _details_html(self) -> str:
        frame = self.sentences().query(f"prompt == {self.pair_indices[0]}").drop(columns="in_answer")
        return text_table(list(frame), list(frame.round(2).itertuples(index=False)))

    @property
    def _place_title(self) -> str:
        stretched = "; trace and answer stretched separately" if self._are_stretched else ""
        return f"first sentence written without it<br>(0: the prompt{stretched})"

    def plot(self) -> Figure:
        """The change by place with the span hidden in all layers, over any rate of passes. Hover to read a reply."""
        passes = self.passes
        rows = 1 if passes is None else 2
        figure = make_subplots(rows, 1, shared_xaxes=True, vertical_spacing=0.06)
        first = self.replies[0]
        notes = [
            f"The first reply:<br>{wrapped([PROMPT, *first.sentences][at])}" for at in self._own_rows(first)
        ]
        change = Estimate(*np.array(self.change)[..., 0])
        look = {"axes": ("place", CHANGE), "notes": notes}
        lines = [Line("final answer's log-probability", change, look, self.places)]
        if passes is not None:
            lower = {"axes": ("place", "share"), "row": 2}
            lines.append(Line("rewritten replies that pass", passes, lower, self.places))
            figure.update_yaxes(title="share that pass", range=RATE_RANGE, row=2)
        add_lines(figure, lines, count=self._count, row=1, col=1)
        figure.update_yaxes(title=CHANGE, row=1)
        figure.update_xaxes(title=self._place_title, row=rows)
        figure.update_xaxes(dtick=1 if self.places[-1] < 20 else None)
        return styled(
            figure, self._title, self._describe_source(), height=340 + 140 * rows, hoverlabel_align="left"
        )

    def plot_map(self, onset: OnsetCurve | None = None) -> Figure:
        """Draw the change for each place, with the span hidden from each layer upward.

        Args:
            onset: A result of `find_onset` or `knockout_sweep` on this model, whose onset is marked.

        Returns:
            A map of layers against places.

        Raises:
            InputError: `onset` is of another kind, or from a model of another depth.

        Examples:
            >>> result.plot_map(il.find_onset(model, pairs, check=is_french))
        """
        if onset is not None and (not isinstance(onset, OnsetCurve) or onset.n_layers != self.n_layers):
            raise InputError(f"onset must be a result of find_onset on a model of {self.n_layers} layers.")
        change, low, high = (values.T for values in self.change)
        about: dict[str, Any] = {
            "subtitle": self._describe_source(),
            "band": (low, high),
            "count": self._count,
            "labels": list(map(str, self.places)),
        }
        figure = map_figure(change, self._title, (), rows="place", measure=CHANGE, signed=True, **about)
        figure.update_traces(x=self.layers)
        figure.update_xaxes(title="hidden from this layer upward", tickvals=self.layers)
        add_falls(figure, [] if onset is None else onset._falls())
        return figure

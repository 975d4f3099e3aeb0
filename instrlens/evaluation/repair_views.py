"""Repairs as text, as HTML and as a figure. Each view takes the result's own tables."""

import json
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any, NamedTuple

import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from instrlens.evaluation.repair import HarmedReply
from instrlens.results import MARK, colour, counted, folded, plain, shortened, styled, text_table

SHOWN_TURNS = 3
LEGEND = (
    "Harm is the greatest share that is lost: of right answers, sound replies, length, content or another rule's "
    "passes. A reply loses its content if almost none of its wording is left. Time is that of the replies, against "
    "the unchanged prompt's."
)


class Summary(NamedTuple):
    """What a summary says.

    Attributes:
        frame, rates: The result's `to_frame()` and `rates()`.
        use: A sentence on how to use the best repair, and the code for that. It is empty if there is none.
    """

    heading: Sequence[str]
    frame: pd.DataFrame
    rates: pd.DataFrame
    notes: Sequence[str]
    use: Sequence[str]

    def tables(self) -> list[pd.DataFrame]:
        """The candidates, and then the other rules under each, if there are any."""
        rows: list[Any] = self.frame.to_dict("records")
        tables = [pd.DataFrame(_candidate(row, is_unchanged=row is rows[0]) for row in rows)]
        others = []
        for rule, own in list(self.rates.groupby("rule", sort=False))[1:]:
            unchanged, *changed = own.to_dict("records")
            cells = {f"gain by {row['candidate']}": _gain(row) for row in changed}
            others.append({"other rule": rule, unchanged["candidate"]: _rate(unchanged)} | cells)
        return tables + ([pd.DataFrame(others)] if others else [])

    def as_plain(self) -> str:
        """For a terminal."""
        tables = [table.to_string(index=False) for table in self.tables()]
        parts = ["\n".join(self.heading), *tables, "\n".join([LEGEND, *self.notes]), "\n".join(self.use)]
        return "\n\n".join(filter(None, parts))

    def as_html(self) -> str:
        """For a notebook or a page."""
        title, *lines = map(escape, self.heading)
        parts = [f"<p><b>{title}</b></p>", *(f"<p>{line}</p>" for line in lines)]
        for table in self.tables():
            unbroken = table.replace(r"(?<=\d,) (?=[-+\d])|(?<=\d) (?=\[)", "\N{NO-BREAK SPACE}", regex=True)
            parts.append(text_table(list(table.columns), unbroken.to_numpy().tolist()))
        parts.append(f"<p><small>{'<br>'.join(map(escape, [LEGEND, *self.notes]))}</small></p>")
        if self.use:
            sentence, code = map(escape, self.use)
            parts.append(f'<p>{sentence}</p><pre style="white-space:pre-wrap">{code}</pre>')
        return "".join(parts)


def _candidate(row: Mapping[Any, Any], *, is_unchanged: bool) -> dict[str, str]:
    cells = {
        "gain": _gain(row),
        "harm": "{harm:.2f} [{harm_low:.2f}, {harm_high:.2f}]".format_map(row),
        "harm to": row["harm_to"],
        "added tokens": f"{row['added_tokens']:+.0f}",
        "time": f"{row['time']:.1f}×",
        "setup": f"{row['setup_seconds']:.0f} s",
        "setting": shortened(row["setting"]),
    }
    return {"candidate": row["candidate"], "rate": _rate(row)} | (
        dict.fromkeys(cells, "") if is_unchanged else cells
    )


def _rate(row: Mapping[Any, Any]) -> str:
    return "{rate:.2f} [{low:.2f}, {high:.2f}]".format_map(row) if row["n"] else "never applies"


def _gain(row: Mapping[Any, Any]) -> str:
    return "{gain:+.2f} [{gain_low:+.2f}, {gain_high:+.2f}]".format_map(row) if row["n"] else ""


def as_json(messages: Sequence[Mapping[str, Any]]) -> str:
    """Messages as JSON, one to a line."""
    return "[\n" + ",\n".join(f"  {json.dumps(one, ensure_ascii=False)}" for one in messages) + "\n]"


def replies_html(generations: pd.DataFrame) -> str:
    """Each candidate's replies to a few turns: the first of those that the unchanged prompt fails, if any."""
    turns = [rows for _, rows in generations.groupby(["chat", "turn"], sort=False)]
    turns.sort(key=lambda rows: rows["verdict"].iloc[0] in ("passes", "not_applicable"))
    parts = []
    for rows in turns[:SHOWN_TURNS]:
        cells = [
            (row.candidate, row.verdict, shortened(str(row.reply)) or "(blank)") for row in rows.itertuples()
        ]
        request = escape(shortened(rows["request"].iloc[0]))
        parts.append(f"<p><b>{request}</b></p>{text_table(('candidate', 'verdict', 'reply'), cells)}")
    return folded("Some replies", "".join(parts))


def harm_text(reply: HarmedReply) -> str:
    """One harmed reply, in a sentence."""
    request, before, after = map(shortened, (reply.request, reply.before, reply.after))
    return f"For example, its reply to {request!r} was {before!r}, and is {after!r}."


def harms_html(harmed: Mapping[str, Sequence[HarmedReply]]) -> str:
    """For each candidate, the first few of the replies behind its greatest loss."""
    parts = []
    for name, replies in harmed.items():
        rows = [[shortened(one.request), shortened(one.before), shortened(one.after)] for one in replies]
        if rows:
            heading = escape(f"{name} harms {replies[0].measure} in {counted(len(rows), 'reply', 'replies')}")
            table = text_table(("request", "before", "after"), rows[:SHOWN_TURNS])
            parts.append(f"<p><b>{heading}</b></p>{table}")
    return folded("Some replies that are harmed", "".join(parts)) if parts else ""


def figure(frame: pd.DataFrame, rule: str, max_harm: float) -> go.Figure:
    """A row for each candidate: its rate on the left, and its harm on the right."""
    made = make_subplots(1, 2, shared_yaxes=True, horizontal_spacing=0.08)
    names = list(map(plain, frame["candidate"]))
    panels = [("rate", "low", "high"), ("harm", "harm_low", "harm_high")]
    for column, (value, low, high) in enumerate(panels, 1):
        above = (frame[high] - frame[value]).tolist()
        below = (frame[value] - frame[low]).tolist()
        dots = go.Scatter(x=frame[value].tolist(), y=names, mode="markers", name=value, cliponaxis=False)
        dots.update(
            error_x={"array": above, "arrayminus": below},
            marker={"color": colour(column - 1), "size": 9},
            hovertemplate=f"%{{y}}<br>{value}: %{{x:.2f}}<extra></extra>",
        )
        made.add_trace(dots, 1, column)
    made.add_vline(
        max_harm, line={"dash": "dot", "color": MARK}, name="budget of harm", showlegend=True, col=2
    )
    made.update_xaxes(title="rate of keeping the rule", range=(-0.03, 1.03), col=1)
    made.update_xaxes(title="harm", rangemode="tozero", col=2)
    made.update_yaxes(autorange="reversed")
    return styled(
        made, "Repairs, with 95% intervals", shortened(rule), height=240 + 36 * len(names), showlegend=True
    )

"""An audit as text, as a page and as a figure."""

from collections.abc import Sequence
from html import escape
from typing import Any

import pandas as pd
from plotly.graph_objects import Figure
from plotly.subplots import make_subplots

from instrlens.auditing.findings import Finding, describe_change
from instrlens.auditing.records import AuditedTurn
from instrlens.results import (
    MARK,
    Html,
    add_band_line,
    colour,
    counted,
    folded,
    plain,
    preformatted,
    shortened,
    styled,
    text_table,
    visible,
)

EXAMPLES = 2
SHOWN_FAILURES = 20  # Of each rule, in a notebook.
IDLE = 1.0  # In nats. A reply that moves by less is about as likely as it was.
NATS = (
    "Log-probability is counted in nats. Below 1, a reply is about as likely as it was. At 5 it is 150 times less "
    "likely, so the text matters much."
)


def summary_text(header: Sequence[str], findings: Sequence[Finding], sentences: Sequence[Any]) -> str:
    """Each rule's rate and, for a broken one, its cause, an example and the next step."""
    parts = ["\n".join(header), *map(finding_text, findings)]
    if idle := [row for row in sentences if row.largest < IDLE]:
        lines = [f"  {row.sentence!r}, in {counted(row.n_replies, 'reply', 'replies')}" for row in idle]
        heading = "Each reply that was weighed is about as likely without any one of these:"
        parts.append("\n".join([heading, *lines]))
    return "\n\n".join(parts)


def finding_text(finding: Finding) -> str:
    """One rule's part of the summary."""
    lines = [repr(finding.rule), finding.how_often]
    if finding.failures:
        advice, code = finding.next_step
        lines.append(f"Why: {finding.why}")
        lines += [f"{label}: {text!r}" for label, text in _example(finding, finding.failures[0])]
        lines += [f"Next: {advice}", f"  {code}"]
    return "\n  ".join(lines)


def _example(finding: Finding, turn: AuditedTurn) -> list[tuple[str, str]]:
    """A failure, the last reply before it that broke the rule too, and the reply under the best change."""
    found = turn.rules[finding.rule]
    earlier = [one for one in finding.failures if one.chat == turn.chat and one.number < turn.number]
    rows = []
    if before := max(earlier, key=lambda one: one.number, default=None):
        rows.append((f"Turn {before.number} of chat {turn.chat} broke it", before.reply))
    origin = f" ({turn.origin})" if turn.origin else ""
    rows.append((f"Request at turn {turn.number} of chat {turn.chat}{origin}", turn.request))
    rows.append((f"{'Logged reply' if turn.is_logged else 'Reply'} ({found.verdict})", turn.reply))
    if finding.best and found.is_mended_by(finding.best.change):
        label = f"With {describe_change(finding.best.change)} (passes)"
        rows.append((label, found.retries[finding.best.change].reply))
    return [(label, shortened(visible(text))) for label, text in rows]


def overview_html(header: Sequence[str], findings: Sequence[Finding], by_turn: pd.DataFrame) -> str:
    """The map of rules against turns."""
    numbers = sorted(set(by_turn.get("turn", [])))
    rows = []
    for finding in findings if numbers else ():
        own = by_turn[by_turn["rule"] == finding.rule]
        rule = Html(f'<div style="min-width:12em">{escape(finding.rule)}</div>')
        rows.append([rule, _cell(finding.rate), *map(_cell, own.itertuples())])
    legend = (
        "Each cell has the replies that keep the rule, of those to which it applies. Blue is kept, and orange is not. "
        "Ranges are 95% intervals, with the chat as the unit."
    )
    table = text_table(["rule", "all turns", *(f"turn\u00a0{number}" for number in numbers)], rows)
    return "".join(map(_paragraph, header)) + table + _paragraph(legend, small=True)


def _cell(row: Any) -> Html:
    n_applicable = row.passes + row.fails + row.cut_off
    if not n_applicable:
        return Html('<div style="text-align:center" title="It applies to no turn.">–</div>')
    tint = f"{colour(0) if row.rate >= 0.5 else MARK}{round(0x88 * abs(2 * row.rate - 1)):02x}"
    style = f"background-color:{tint};padding:.1em .5em;text-align:center;white-space:nowrap"
    title = f"{row.rate:.0%} ({row.low:.0%} to {row.high:.0%})"
    return Html(f'<div style="{style}" title="{title}">{row.passes} of {n_applicable}</div>')


def findings_html(findings: Sequence[Finding]) -> str:
    """A section for each rule, the worst first."""
    parts = []
    for finding in sorted(findings, key=lambda one: one.rate.rate if one.failures else 1):
        parts += [f"<h3>{escape(finding.rule)}</h3>", _paragraph(finding.how_often)]
        if not finding.failures:
            continue
        advice, code = finding.next_step
        parts.append(_paragraph(finding.why, label="Why"))
        for turn in finding.failures[:EXAMPLES]:
            rows = [
                (Html(f'<div style="max-width:15em;width:30vw">{escape(label)}</div>'), text)
                for label, text in _example(finding, turn)
            ]
            parts.append(text_table([], rows))
        parts += [_changes_html(finding), _paragraph(advice, label="Next"), preformatted(escape(code))]
    return "".join(parts)


def _changes_html(finding: Finding) -> str:
    rows = [
        (
            describe_change(one.change),
            f"{one.mended} of {one.sampled - one.not_reproduced}",
            f"{one.low:.0%} to {one.high:.0%}",
            "yes" if one.is_cause else "",
        )
        for one in finding.mendings
        if one.tried
    ]
    table = text_table(["with", "failures mended", "95% interval", "shown to matter"], rows)
    return folded("What each change mends", table) if rows else ""


def sentences_html(sentences: Sequence[Any]) -> str:
    """How far each sentence moves the replies, as a bar and in numbers."""
    weighed = [row for row in sentences if row.n_replies]
    if not weighed:
        return ""
    top = max(IDLE, *(row.size for row in weighed))
    rows = []
    for row in weighed:
        bar = (
            f'<div style="background-color:{colour(0)}88;height:1em;width:{8 * row.size / top:.2f}em"></div>'
        )
        wordings = f" (in {row.wordings} wordings)" if row.wordings > 1 else ""
        note = "idle" if row.largest < IDLE else ""
        rows.append((row.sentence + wordings, Html(bar), f"{row.size:.1f}", f"{row.largest:.1f}", note))
    n_replies = counted(max(row.n_replies for row in weighed), "reply", "replies")
    intro = (
        f"How far the log-probability of {n_replies} moves, up or down, when one sentence is taken out. {NATS} "
        "An idle sentence moves no reply by 1. It may still matter to requests that these chats lack."
    )
    table = text_table(["sentence", "", "mean", "largest", ""], rows)
    return "<h3>What each sentence does</h3>" + _paragraph(intro) + table


def failures_html(findings: Sequence[Finding], *, is_whole: bool) -> str:
    """The failing replies of each rule."""
    parts = []
    for finding in findings:
        failures = sorted(finding.failures, key=lambda turn: (turn.chat, turn.number))
        shown = failures if is_whole else failures[:SHOWN_FAILURES]
        rows = [
            (turn.origin or turn.chat, turn.number, shortened(turn.request), visible(turn.reply))
            for turn in shown
        ]
        rest = f"{len(shown)} of {len(failures)}. .failures() has all." if len(shown) < len(failures) else ""
        table = text_table(["chat", "turn", "request", "reply"], rows) + _paragraph(rest, small=True)
        parts += [folded(f"The replies that break {finding.rule!r}", table)] if rows else []
    return "".join(parts)


def _paragraph(text: str, *, label: str = "", small: bool = False) -> str:
    markup = (f"<b>{label}:</b> " if label else "") + escape(text)
    return f"<p><small>{markup}</small></p>" if small else f"<p>{markup}</p>"


def rates_figure(by_turn: pd.DataFrame, rules: Sequence[str]) -> Figure:
    """A panel for each rule, with its rate by turn."""
    titles = [plain(rule if len(rule) <= 56 else rule[:55] + "…") for rule in rules]
    figure = make_subplots(len(rules), 1, shared_xaxes=True, subplot_titles=titles)
    for row, rule in enumerate(rules if len(by_turn) else (), 1):
        own = by_turn[by_turn["rule"] == rule]
        look: dict[str, Any] = {"name": "the rule's rate", "index": 0, "axes": ("turn", "share kept")}
        band = own["low"], own["high"]
        add_band_line(figure, own["turn"], own["rate"], band, legend=row == 1, row=row, col=1, **look)
    figure.update_annotations(font_size=12)
    figure.update_yaxes(title="kept", range=(-0.08, 1.08), tickformat=".0%", dtick=0.5)
    figure.update_xaxes(dtick=1 + max(by_turn.get("turn", [0])) // 20)
    figure.update_xaxes(title="turn", row=len(rules))
    return styled(figure, "How often each rule is kept, by turn", height=190 + 130 * len(rules))

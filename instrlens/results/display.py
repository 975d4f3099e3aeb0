"""The parts of notebook displays. Whatever they are given is shown as text."""

from collections.abc import Iterable, Sequence
from html import escape

LONGEST_TEXT = 300


class Html(str):
    """Text that is HTML already."""


def as_text(markup: str) -> str:
    """Keep a notebook from reading what lies between dollar signs as mathematics."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{markup}</div>'


def shortened(text: str) -> str:
    """A long text's start and end, with a count of what is left out between them."""
    half = LONGEST_TEXT // 3
    if len(text) <= LONGEST_TEXT:
        return text
    return f"{text[:half]} […{len(text) - 2 * half} characters…] {text[-half:]}"


def counted(count: int, noun: str, plural: str = "") -> str:
    """A count with its noun, as in "1 chat" and "20 chats"."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def visible(reply: str) -> str:
    """A reply, or words for one that would show as nothing."""
    return reply if reply.strip() else "(a blank reply)"


def preformatted(markup: str, style: str = "") -> Html:
    """Text that keeps its line breaks. JupyterLab's own style would break its lines inside words and numbers."""
    return Html(
        f'<pre style="white-space:pre-wrap;word-break:normal;overflow-wrap:break-word;{style}">{markup}</pre>'
    )


def tinted(text: str, colour: str) -> Html:
    """Text on a translucent colour, which suits light and dark themes."""
    return Html(f'<span style="background-color:{colour}55">{escape(text)}</span>')


def text_table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> Html:
    """A table of text that keeps its line breaks."""

    def line(tag: str, cells: Sequence[object]) -> str:
        style = "text-align:left;vertical-align:top;white-space:pre-wrap;padding:.3em .6em"
        texts = [cell if isinstance(cell, Html) else escape(str(cell)) for cell in cells]
        return "<tr>" + "".join(f'<{tag} style="{style}">{text}</{tag}>' for text in texts) + "</tr>"

    lines = (line("th", heads) if heads else "") + "".join(line("td", cells) for cells in rows)
    return Html(f'<div style="overflow-x:auto"><table style="margin-left:0">{lines}</table></div>')


def folded(title: str, markup: str) -> Html:
    """Something that opens on a click."""
    return Html(f"<details><summary>{escape(title)}</summary>{markup}</details>")


def preview(title: str, heads: Sequence[str], rows: Sequence[Sequence[object]], total: int) -> str:
    """A line that says what something is, over the first of its `total` rows."""
    rest = f"<small>and {total - len(rows)} more</small>" if total > len(rows) else ""
    return as_text(f"{preformatted(escape(title))}{text_table(heads, rows) if rows else ''}{rest}")

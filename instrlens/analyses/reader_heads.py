"""`reader_heads`: whose attention to the instruction matters to the answer.

1. Estimate, from one backward pass for each prompt, what the answer loses when each head alone can't read the span.
2. Really hide the span from each of the heads with the highest estimates.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor
from typing_extensions import Unpack

from instrlens.analyses.base import AnswerScores, score_record, table_text, tidy_table
from instrlens.engine import (
    Edits,
    Model,
    Place,
    Scores,
    SpanRows,
    Steering,
    adapter_of,
    attention_pattern,
    bind,
)
from instrlens.errors import InputError, check_count
from instrlens.experiment import CleanBatch, Examples, Knockout, Measurements, Options, OwnAnswer, Span, run
from instrlens.keywords import takes_keywords_of
from instrlens.prompts import INSTRUCTION
from instrlens.results import add_rings
from instrlens.stats import Values, estimate_mean
from instrlens.steering import Continuations, rank_heads


@dataclass(frozen=True, eq=False, repr=False)
class ReaderHeads(AnswerScores):
    """How much of the answer's score is lost when one head can't attend to the span.

    Attributes:
        estimate: From gradients, for every head. A hybrid's layers without attention are NaN.
        confirmed: From real knockouts, for the heads with the highest mean estimate. NaN elsewhere.

    Examples:
        >>> readers = il.reader_heads(model, dataset)
        >>> readers.to_frame().head()
    """

    format = "instrlens.reader_heads"
    format_version = 2
    _per_example = "estimate"

    estimate: Float[np.ndarray, "example layer head"]
    confirmed: Float[np.ndarray, "example layer head"]

    def top(self, k: int) -> list[tuple[int, int]]:
        """Choose the heads that matter most.

        The ranking is by real knockout if at least `k` heads were confirmed. Otherwise the estimate stands in for
        the heads that weren't.

        Args:
            k: How many heads to give.

        Returns:
            `(layer, head)` pairs, the largest mean loss first, as `heads=` takes them.

        Raises:
            InputError: `k` is not a whole number from 1 to the number of heads.

        Examples:
            >>> il.InstABoost(2.0, heads=il.reader_heads(model, dataset).top(5))
        """
        real = self.confirmed.mean(axis=0)
        check_count("k", k)
        enough = k <= np.isfinite(real).sum()
        return rank_heads(real if enough else np.where(np.isnan(real), self.estimate.mean(axis=0), real), k)

    def _finding(self) -> str:
        frame = self.to_frame()
        confirmed = frame.dropna(subset="confirmed")
        shown = confirmed.head(10) if len(confirmed) else frame.head(5)
        lines = [
            f"Heads that read {self.span} on {self.provenance.model}, {self.n_pairs} examples",
            f"Loss of {self.measure} when each is blocked, with 95% intervals:",
            table_text(shown),
        ]
        return "\n".join(lines + self._describe_unscreened())

    def to_frame(self) -> pd.DataFrame:
        """A row for each head, the most important first, with intervals over examples."""
        _, n_layers, n_heads = self.estimate.shape
        columns: dict[str, Values] = {}
        for name, values in (("estimate", self.estimate), ("confirmed", self.confirmed)):
            mean, low, high = estimate_mean(values, seed=self.seed)
            columns |= {name: mean, f"{name}_low": low, f"{name}_high": high}
        axes = {"layer": range(n_layers), "head": range(n_heads)}
        frame = tidy_table(axes, **columns).dropna(subset="estimate")
        return frame.sort_values(["confirmed", "estimate"], ascending=False, ignore_index=True)

    def plot(self) -> Figure:
        """The estimate for every head. Rings mark the confirmed ones."""
        title = f"Estimated loss of {self.measure} when a head can't read {self.span}"
        figure = self._head_map(estimate_mean(self.estimate, seed=self.seed), "loss", title)
        real = self.confirmed.mean(axis=0)
        layers, heads = np.isfinite(real).nonzero()
        notes = [f"real knockout: {loss:.3g}" for loss in real[layers, heads]]
        return add_rings(figure, layers, heads, notes, len(real))


def _estimate(
    batch: CleanBatch, span: Span, steer: Steering | None, at: int, side: int
) -> Float[Tensor, "layer head"]:
    """Every head's loss in one prompt, from one backward pass.

    With mass p on the span, blocking it moves a head's output by exactly -1 / (1 - p) times the output's
    derivative in a bias on the span. Only the layers above are taken as linear.
    """
    model = batch.engine.model
    example = batch.examples[at]
    group = example.groups[side]
    length = group.length
    biases = torch.zeros(model.n_layers, model.n_heads, length, device=model.device, requires_grad=True)
    elsewhere = torch.ones_like(biases)
    keys = SpanRows([example.spans[side][span]])

    def edit(scores: Scores, place: Place) -> Scores:
        read = ~keys.at(place.rows, place.queries)[0, :, None] & keys.at(place.rows, place.keys)
        queries = place.queries[0].to(biases.device)
        with torch.no_grad():
            pattern = attention_pattern(scores, place.sinks)[0]
            on_sinks = 0 if place.sinks is None else (1 - pattern.sum(dim=-1)).clamp(min=0)
            mass = (pattern * ~read).sum(dim=-1) + on_sinks
        elsewhere[place.layer][:, queries] = mass.to(elsewhere)
        return scores + biases[place.layer][:, queries, None].to(scores.device) * read

    with torch.enable_grad():
        steering = bind(steer, model, [example.marked[side]])
        session = batch.engine.session(steering + Edits.at("scores", model.attention_layers, edit), 1, length)
        logits = session.start([group.tokens[0]], [group.keep])
        score = batch.metric(logits[None], example, side).to(biases.device)
        [gradient] = torch.autograd.grad(score, biases)
    return (gradient / elsewhere.clamp(min=1e-4)).sum(dim=-1).cpu()


@takes_keywords_of(Options)
def reader_heads(
    model: Model,
    examples: Examples,
    answers: Continuations = None,
    *,
    confirm: int = 8,
    span: Span = INSTRUCTION,
    **options: Unpack[Options],
) -> ReaderHeads:
    """Rank all heads from one backward pass for each prompt, then knock out the best `confirm` one at a time.

    Args:
        model: The model to read.
        examples: One prompt or many, which are scored by their answers' log-probability; or contrast pairs, which
            are scored by the right answer's logit minus the other's, as the mean of both prompts.
        answers: The prompts' answers, as `log_prob` takes continuations. Leave it out for contrast pairs.
        confirm: How many heads to check by really blocking their attention to the span. With 0, none is.
        span: The span to block: a name as in `find_onset`, or a function of the encoded prompt.
        **options: The keywords that all analyses share, such as `max_pairs`, `steer` and `check`.

    Returns:
        Each head's estimated loss of score, and the real loss of those that were confirmed.

    Raises:
        InputError: An argument is malformed, the span is missing from a prompt, or no example can be used.
            The call is refused within `torch.inference_mode()` too.
        ModelError: The model's attention can't be edited, memory runs out, or its logits are not finite.
        Interrupted: On Ctrl-C. It is a `KeyboardInterrupt` that holds the result so far. So does any error.

    Examples:
        >>> il.reader_heads(model, "[INSTR]Answer in French.[/INSTR] Say hello.", "Bonjour", confirm=4).plot()
    """
    check_count("confirm", confirm, minimum=0)
    if torch.is_inference_mode_enabled():
        raise InputError("reader_heads needs gradients. Call it outside torch.inference_mode().")
    adapter = adapter_of(model)
    adapter.check_gradients()

    def estimate_heads(batch: CleanBatch) -> Iterator[Float[Tensor, "layer head"]]:
        for at in batch.usable:
            sides = range(len(batch.examples[at].prompts))
            losses = [_estimate(batch, span, options.get("steer"), at, side) for side in sides]
            yield torch.stack(losses).mean(dim=0)

    def read(found: Measurements) -> ReaderHeads:
        record = score_record(found, span)
        confirmed = np.full_like(found.values(), np.nan)
        estimate = confirmed.copy()
        estimate[:, adapter.attention_layers] = found.values()[:, adapter.attention_layers]
        if confirm and not found.partial:
            count = min(confirm, len(adapter.attention_layers) * adapter.n_heads)
            best = rank_heads(estimate.mean(axis=0), count)
            knockouts = [Knockout(span, [layer], head) for layer, head in best]
            blocked = run(model, found.examples, knockouts, OwnAnswer(), **options)
            layers, heads = zip(*best, strict=True)
            confirmed[:, layers, heads] = blocked.clean().mean(axis=1, keepdims=True) - blocked.values()
        return ReaderHeads(estimate, confirmed, **record)

    every = [Knockout(span, adapter.attention_layers)]
    return run(
        model,
        examples,
        every,
        OwnAnswer(),
        continuations=answers,
        measure=estimate_heads,
        read=read,
        **options,
    )
